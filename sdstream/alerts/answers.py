"""Alerts about a model's answers: a jump in how often a class is given, and falling scores."""

import math
from collections import Counter, deque
from statistics import median
from typing import Any

from sdstream.alerts.blocks import BLOCK_ROWS
from sdstream.alerts.features import BLOCKS, CLEARING, NEWEST_BLOCKS, SWING, Z, settled
from sdstream.inputs.rows import Label
from sdstream.scoring.figures import Figures
from sdstream.scoring.windows import RECENT_ROWS

Shares = dict[Label, float]

LEAST_ODDS_RATIO = 2.0
ABOVE_LABELS = 1.25  # a young model that comes to flag a class as often as it occurs is not broken
FEW_POSITIVES = 30
LEAST_FALLS = {"average_precision": 0.15, "roc_auc": 0.08, "accuracy": 0.08}
SCORE_Z = 4.5


class AnswerShares:
    """How often each class was the answer in the latest blocks of served rows."""

    def __init__(self, state: Any = ()) -> None:
        self._blocks: deque[tuple[Shares, bool]] = deque(
            ((dict(shares), jumped) for shares, jumped in state), maxlen=BLOCKS
        )

    def state(self) -> list[Any]:
        return [[list(shares.items()), jumped] for shares, jumped in self._blocks]

    def learn(self, answers: list[Label], jumped: bool) -> None:
        self._blocks.append((_shares(Counter(answers)), jumped))

    def fault(self, answers: list[Label], scores: Figures, is_on: bool) -> str | None:
        """The message, if some class is the answer much more often than it was."""
        blocks = settled(list(self._blocks))
        given = Counter({c["label"]: c["answered_as"] for c in scores["per_class"]})
        if len(blocks) < NEWEST_BLOCKS and given.total() >= BLOCK_ROWS:
            blocks += [(_shares(given), False)] * (NEWEST_BLOCKS - len(blocks))
        if not blocks:
            return None
        labelled = _shares(Counter({c["label"]: c["rows"] for c in scores["per_class"]}))
        now, part = _shares(Counter(answers)), CLEARING if is_on else 1.0
        usual = {c: median(shares.get(c, 0) for shares, _ in blocks) for c in [*now, *given]}
        for label in sorted(now, key=lambda c: _angle(usual[c]) - _angle(now[c])):
            share, before = now[label], usual[label]
            highest = max((s.get(label, 0) for s, jumped in blocks if not jumped), default=before)
            if (
                _angle(share) - _angle(before) > part * Z / math.sqrt(len(answers))
                and share - before > part * SWING * (highest - before)
                and _odds(share) > part * LEAST_ODDS_RATIO * _odds(before)
                and _odds(share) > ABOVE_LABELS * _odds(labelled.get(label, 0))
            ):
                named = label if scores["positive_class"] is None else scores["positive_class"]
                return (
                    f"the answer is {named!r} for {now.get(named, 0):.1%} of the rows, "
                    f"against {usual[named]:.1%} usually"
                )
        return None


def fallen_quality(scores: Figures, earlier: Figures, is_on: bool) -> str | None:
    """The message, if a recent score is below the earlier rows' by more than chance gives."""
    if min(scores["recent_rows"], earlier["rows"]) < RECENT_ROWS:
        return None
    for key, least in LEAST_FALLS.items():
        old, new = earlier[key], scores[f"recent_{key}"]
        if old is None or new is None:
            continue
        sizes = [earlier["rows"], scores["recent_rows"]]
        if key != "accuracy":
            positives = earlier["positives"], scores["recent_positives"]
            sizes = [min(p, rows - p) for p, rows in zip(positives, sizes, strict=True)]
            # Average precision also falls when positives only become rarer.
            if min(sizes) < FEW_POSITIVES or scores["recent_roc_auc"] >= earlier["roc_auc"]:
                continue
        mean = (old + new) / 2
        chance = SCORE_Z * math.sqrt(mean * (1 - mean) * sum(1 / size for size in sizes))
        if old - new > max(least, chance) * (CLEARING if is_on else 1):
            title = "ROC AUC" if key == "roc_auc" else key.replace("_", " ")
            rows = scores["recent_rows"]
            return f"{title} has fallen to {new:.2f} over the last {rows:,} labels, from {old:.2f}"
    return None


def _shares(counts: Counter[Label]) -> Shares:
    total = counts.total()
    return {label: n / total for label, n in counts.items() if n}


def _angle(share: float) -> float:
    """On this scale a share of n rows has a standard error of 1 / sqrt(n), whatever its size."""
    return 2 * math.asin(math.sqrt(share))


def _odds(share: float) -> float:
    return share / max(1 - share, 1e-9)
