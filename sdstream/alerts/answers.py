"""Alerts about a model's answers: a jump in how often a class is given, and falling scores."""

import math
from collections import Counter, deque
from statistics import median
from typing import Any

from sdstream.alerts.blocks import BLOCK_ROWS
from sdstream.alerts.features import BLOCKS, CLEARING, NEWEST_BLOCKS, SWING, settled
from sdstream.inputs.rows import Label
from sdstream.scoring.figures import Figures
from sdstream.scoring.scores import Scoreboard
from sdstream.scoring.windows import RECENT_ROWS

Shares = dict[Label, float]

LEAST_ODDS_RATIO = 1.75
ABOVE_LABELS = 1.25  # a young model that comes to flag a class as often as it occurs is not broken
FEW_POSITIVES = 30
LEAST_FALLS = {"average_precision": 0.15, "roc_auc": 0.08, "accuracy": 0.08}
SCORE_Z = 4.5  # standard errors
SHARE_Z = 4.5  # in each of two blocks


class AnswerShares:
    """How often each class was the answer in the latest blocks of served rows."""

    def __init__(self, state: Any = ()) -> None:
        # With each block, whether it was part of a jump.
        self._blocks = deque(((dict(shares), jumped) for shares, jumped in state), maxlen=BLOCKS)
        self._latest: list[Label] = []
        self._unchecked = self._unlearned = 0

    def state(self) -> list[Any]:
        return [[list(shares.items()), jumped] for shares, jumped in self._blocks]

    def add(self, answers: list[Label]) -> None:
        self._latest = (self._latest + answers)[-2 * BLOCK_ROWS :]
        self._unchecked += len(answers)

    def check(self, board: Scoreboard, message: str | None, has_cause: bool) -> str | None:
        """The message, if a class is the answer far more often than it was, in two blocks running.

        A new level becomes the usual one in time, unless an alert about a feature explains it.
        """
        if not self._unchecked or len(self._latest) < 2 * BLOCK_ROWS:
            return message
        halves = self._latest[:BLOCK_ROWS], self._latest[BLOCK_ROWS:]
        before, now = (_shares(Counter(half)) for half in halves)
        scores, part = board.summary(), CLEARING if message else 1.0
        jump = self._jump(now, scores, part)
        self._unlearned, self._unchecked = self._unlearned + self._unchecked, 0
        if self._unlearned >= BLOCK_ROWS and not (jump and has_cause):
            self._blocks.append((now, bool(jump)))
            self._unlearned = 0
        return jump if message or self._jump(before, scores, part) else None

    def _jump(self, now: Shares, scores: Figures, part: float) -> str | None:
        blocks = settled(list(self._blocks))
        given = Counter({c["label"]: c["answered_as"] for c in scores["per_class"]})
        if given.total() >= BLOCK_ROWS:  # the answers to the learned rows stand in at first
            blocks += [(_shares(given), False)] * (NEWEST_BLOCKS - len(blocks))
        if not blocks:
            return None
        labelled = _shares(Counter({c["label"]: c["rows"] for c in scores["per_class"]}))
        usual = {c: median(shares.get(c, 0) for shares, _ in blocks) for c in [*now, *given]}
        for label in sorted(now, key=lambda c: _angle(usual[c]) - _angle(now[c])):
            share, before = now[label], usual[label]
            highest = max((s.get(label, 0) for s, jumped in blocks if not jumped), default=before)
            if (
                _angle(share) - _angle(before) > part * SHARE_Z / math.sqrt(BLOCK_ROWS)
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


def fallen_quality(board: Scoreboard, is_on: bool) -> str | None:
    """The message, if a recent score is below the earlier rows' by more than chance gives."""
    for n_rows in dict.fromkeys([board.summary()["recent_rows"], RECENT_ROWS]):
        earlier, recent = parts = board.split(n_rows)
        if min(earlier["rows"], recent["rows"]) < RECENT_ROWS:
            continue
        for key, least in LEAST_FALLS.items():
            old, new, sizes = earlier[key], recent[key], [part["rows"] for part in parts]
            if old is None or new is None:
                continue
            if key != "accuracy":
                sizes = [min(p["positives"], p["rows"] - p["positives"]) for p in parts]
                # Average precision also falls when positives only become rarer.
                if min(sizes) < FEW_POSITIVES or recent["roc_auc"] >= earlier["roc_auc"]:
                    continue
            mean = (old + new) / 2
            chance = SCORE_Z * math.sqrt(mean * (1 - mean) * sum(1 / size for size in sizes))
            if old - new > max(least, chance) * (CLEARING if is_on else 1):
                title = "ROC AUC" if key == "roc_auc" else key.replace("_", " ")
                return f"{title} is {new:.2f} over the last {n_rows:,} labels, down from {old:.2f}"
    return None


def _shares(counts: Counter[Label]) -> Shares:
    total = counts.total()
    return {label: n / total for label, n in counts.items() if n}


def _angle(share: float) -> float:
    """On this scale a share of n rows has a standard error of 1 / sqrt(n), whatever its size."""
    return 2 * math.asin(math.sqrt(share))


def _odds(share: float) -> float:
    return share / max(1 - share, 1e-9)
