"""Alerts about a model's answers: a jump in how often a class is given, and falling scores."""

import math
from collections import Counter, deque
from statistics import median
from typing import Any, NamedTuple

from sdstream.alerts.blocks import BLOCK_ROWS
from sdstream.alerts.features import BLOCKS, CLEARING, NEWEST_BLOCKS, SWING, settled
from sdstream.inputs.rows import Label
from sdstream.scoring.figures import Figures
from sdstream.scoring.scores import Scoreboard
from sdstream.scoring.windows import RECENT_ROWS

Shares = dict[Label, float]

LEAST_ODDS_RATIO = 1.75
ABOVE_LABELS = 1.25  # a young model that comes to flag a class as often as it occurs is not broken
SAME_AGE, GROWN_ROWS = 0.9, 5_000
FEW_POSITIVES = 30
LEAST_FALLS = {"average_precision": 0.15, "roc_auc": 0.08, "accuracy": 0.08}
SCORE_Z = 4.5  # standard errors
SHARE_Z = 4.5  # in each of two blocks


class Served(NamedTuple):
    shares: Shares
    rows_learned: int
    jumped: bool


class AnswerShares:
    """How often each class was the answer in the latest blocks of served rows."""

    def __init__(self, state: Any = ()) -> None:
        self._blocks = deque((Served(dict(pairs), *rest) for pairs, *rest in state), maxlen=BLOCKS)
        self._latest: list[Label] = []
        self._unchecked = self._unlearned = 0

    def state(self) -> list[Any]:
        return [[list(shares.items()), *rest] for shares, *rest in self._blocks]

    def add(self, answers: list[Label]) -> None:
        self._latest = (self._latest + answers)[-2 * BLOCK_ROWS :]
        self._unchecked += len(answers)

    def check(
        self, board: Scoreboard, rows_learned: int, message: str | None, has_cause: bool
    ) -> str | None:
        """The message, if a class is the answer far more often than it was, in two blocks running.

        A new level becomes the usual one in time, unless an alert about a feature explains it.
        """
        if not self._unchecked or len(self._latest) < 2 * BLOCK_ROWS:
            return message
        halves = self._latest[:BLOCK_ROWS], self._latest[BLOCK_ROWS:]
        before, now = (_shares(Counter(half)) for half in halves)
        scores, part = board.summary(), CLEARING if message else 1.0
        usual = self._usual(scores, rows_learned)
        jump = _jump(now, usual, scores, part)
        self._unlearned, self._unchecked = self._unlearned + self._unchecked, 0
        if self._unlearned >= BLOCK_ROWS and not (jump and has_cause):
            self._blocks.append(Served(now, rows_learned, bool(jump)))
            self._unlearned = 0
        return jump if message or _jump(before, usual, scores, part) else None

    def _usual(self, scores: Figures, rows_learned: int) -> list[Served]:
        """A young model's answers change as it learns, so they are usual only for its own age."""
        least_rows = min(SAME_AGE * rows_learned, GROWN_ROWS)
        blocks = settled([block for block in self._blocks if block.rows_learned >= least_rows])
        given = Counter({c["label"]: c["answered_as"] for c in scores["per_class"]})
        if given.total() >= max(BLOCK_ROWS, least_rows):
            # The answers to the learned rows stand in until enough rows have been served.
            blocks += [Served(_shares(given), rows_learned, False)] * (NEWEST_BLOCKS - len(blocks))
        return blocks


def _jump(now: Shares, blocks: list[Served], scores: Figures, part: float) -> str | None:
    if not blocks:
        return None
    labelled = _shares(Counter({c["label"]: c["rows"] for c in scores["per_class"]}))

    def usual(label: Label) -> float:
        return median(block.shares.get(label, 0) for block in blocks)

    for label in sorted(now, key=lambda label: _angle(usual(label)) - _angle(now[label])):
        share, before = now[label], usual(label)
        highest = max((b.shares.get(label, 0) for b in blocks if not b.jumped), default=before)
        if (
            _angle(share) - _angle(before) > part * SHARE_Z / math.sqrt(BLOCK_ROWS)
            and share - before > part * SWING * (highest - before)
            and _odds(share) > part * LEAST_ODDS_RATIO * _odds(before)
            and _odds(share) > ABOVE_LABELS * _odds(labelled.get(label, 0))
        ):
            named = label if scores["positive_class"] is None else scores["positive_class"]
            shares = f"{now.get(named, 0):.1%} of the rows, against {usual(named):.1%} usually"
            return f"the answer is {named!r} for {shares}"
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
