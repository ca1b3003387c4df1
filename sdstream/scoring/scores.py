"""Running scores of a classifier's answers, in bounded memory.

Every sum is an integer, so the figures do not depend on how the rows were sliced.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.integer[Any]]
Counts = NDArray[np.int64]

RECENT_ROWS = 1000
STATE_VERSION = 1
UNIT = 2**24  # fixed-point scale of losses and probabilities
SMALLEST_PROBABILITY = 1e-15  # as in river's LogLoss
BUFFER_ROWS = 256
PIECE_ROWS = 16384  # keeps the temporaries of a large batch in cache
CALIBRATION_BINS = 10
ODDS_BINS = 2048  # of equal width in log odds, which keeps rare events apart
MAX_LOG_ODDS = 16.0
NO_ANSWER = -1


@dataclass
class Baselines:
    """Two classifiers that ignore the features: the commonest label so far, and the last."""

    counts: list[int] = field(default_factory=list)
    majority: int = NO_ANSWER
    last: int = NO_ANSWER

    def learn(self, truth: Integers) -> Counts:
        """Learn n labels; return both guesses after 0, 1, ... n of them, shape (2, n + 1)."""
        n = len(truth)
        added = np.bincount(truth, minlength=len(self.counts))
        before = _padded(np.array(self.counts, np.int64), added.shape)
        # Sorting by class turns "how often has this row's class come so far" into a position.
        order = np.argsort(truth.astype(np.min_scalar_type(len(added))), kind="stable")
        so_far = np.empty(n + 1, np.int64)
        so_far[0] = before.max(initial=0)
        so_far[1:][order] = np.arange(1, n + 1) + np.repeat(before + added - added.cumsum(), added)
        records = np.flatnonzero(np.diff(np.maximum.accumulate(so_far), prepend=-1))

        guesses = np.empty((2, n + 1), np.int64)
        guesses[:, 0] = self.majority, self.last
        guesses[:, 1:] = truth
        guesses[0] = np.repeat(guesses[0, records], np.diff(records, append=n + 1))
        self.counts = (before + added).tolist()
        self.majority, self.last = guesses[:, -1].tolist()
        return guesses


@dataclass
class DriftAlarm:
    """Page's CUSUM test for a rise in the number of errors per block of rows."""

    BLOCK = 100
    MEMORY = 50  # blocks that make up the usual error rate
    SETTLE = 5  # blocks before the usual rate is trusted
    SLACK = 1.0  # this and the threshold are in standard deviations
    THRESHOLD = 6.0

    alarms: int = 0
    last_alarm_row: int | None = None
    open_errors: int = 0
    blocks: int = 0
    mean: float = 0.0
    variance: float = 0.0
    excess: float = 0.0

    def watch(self, wrong: NDArray[np.bool_], rows_before: int) -> None:
        errors = self.open_errors + wrong.cumsum()
        ends = np.arange(self.BLOCK - rows_before % self.BLOCK, len(wrong) + 1, self.BLOCK)
        closed = 0
        for end, total in zip(ends.tolist(), errors[ends - 1].tolist(), strict=True):
            self._close_block(total - closed, rows_before + end)
            closed = total
        self.open_errors = int(errors[-1]) - closed

    def _close_block(self, errors: int, row: int) -> None:
        surprise = errors - self.mean
        if self.blocks >= self.SETTLE:
            binomial = self.mean * (1 - self.mean / self.BLOCK)
            deviation = math.sqrt(max(self.variance, binomial) + 1)
            self.excess = max(0.0, self.excess + surprise / deviation - self.SLACK)
        if self.excess > self.THRESHOLD:
            self.alarms += 1
            self.last_alarm_row = row
            self.blocks, self.excess = 0, 0.0
            return
        self.blocks += 1
        rate = 1 / min(self.blocks, self.MEMORY)
        self.mean += rate * surprise
        self.variance = (1 - rate) * (self.variance + rate * surprise**2)


class Scoreboard:
    """Scores predictions against the labels that followed them.

    >>> board = Scoreboard()
    >>> board.update(["ham", "spam"], np.array([[0.9, 0.1], [0.6, 0.4]]), np.array([0, 1]))
    >>> report = board.report()
    >>> report["accuracy"], report["roc_auc"], report["confusion"]
    (0.5, 1.0, [[1, 0], [1, 0]])
    """

    def __init__(self) -> None:
        self._classes: list[Any] = []
        self._rows = 0
        self._loss = 0
        self._baselines = Baselines()
        self._drift = DriftAlarm()
        self._counts = {name: np.zeros(shape, np.int64) for name, shape in _shapes(0).items()}
        self._waiting = 0
        self._waiting_proba = np.zeros((BUFFER_ROWS, 0))
        self._waiting_truth = np.zeros(BUFFER_ROWS, np.int64)

    def update(
        self,
        classes: Sequence[Any],
        proba: Floats,
        truth: Integers,
        guesses: Counts | None = None,
    ) -> None:
        """Score n rows.

        Parameters
        ----------
        classes
            Every class so far. Later calls may only add to the end.
        proba
            Shape (n, at most len(classes)). A row of zeros is no answer, and counts as wrong.
        truth
            Shape (n,): indexes into `classes`.
        guesses
            Shape (2, n): what `Baselines` said, for a caller that withholds labels for a while.
            By default the baselines know every label scored earlier.
        """
        if len(classes) > len(self._classes):
            self._grow(classes)
        n, width = proba.shape
        if self._waiting + n > BUFFER_ROWS or guesses is not None:
            self._flush()
        if n <= BUFFER_ROWS and guesses is None:
            start, self._waiting = self._waiting, self._waiting + n
            self._waiting_proba[start : start + n, :width] = proba
            self._waiting_truth[start : start + n] = truth
            return
        for start in range(0, n, PIECE_ROWS):
            piece = slice(start, start + PIECE_ROWS)
            wide = _padded(proba[piece], (len(truth[piece]), len(self._classes)))
            self._score(wide, truth[piece], None if guesses is None else guesses[:, piece])

    def report(self) -> dict[str, Any]:
        """Every figure, as plain data. One that is not defined yet is None."""
        self._flush()
        counts = self._counts
        confusion = counts["confusion"][:, 1:]
        support, predicted = counts["confusion"].sum(axis=1), confusion.sum(axis=0)
        answered = int(predicted.sum())
        recent_right, recent_answered, recent_loss = counts["recent"].sum(axis=1).tolist()
        recent_rows = min(self._rows, RECENT_ROWS)
        return {
            "rows": self._rows,
            "unanswered": self._rows - answered,
            "accuracy": _ratio(confusion.trace(), self._rows),
            "log_loss": _ratio(self._loss / UNIT, answered),
            "recent_rows": recent_rows,
            "recent_accuracy": _ratio(recent_right, recent_rows),
            "recent_log_loss": _ratio(recent_loss / UNIT, recent_answered),
            "majority_accuracy": _ratio(counts["baselines"][0], self._rows),
            "repeat_last_accuracy": _ratio(counts["baselines"][1], self._rows),
            "drift_alarms": self._drift.alarms,
            "last_drift_row": self._drift.last_alarm_row,
            "per_class": [
                {
                    "label": label,
                    "rows": int(support[c]),
                    "precision": _ratio(confusion[c, c], predicted[c]),
                    "recall": _ratio(confusion[c, c], support[c]),
                }
                for c, label in enumerate(self._classes)
            ],
            "confusion": confusion.tolist(),
            **self._probability_figures(support),
        }

    def state(self) -> dict[str, Any]:
        """Everything needed to go on, as data that msgpack can write."""
        self._flush()
        return {
            "version": STATE_VERSION,
            "classes": list(self._classes),
            "rows": self._rows,
            "loss": self._loss,
            "baselines": asdict(self._baselines),
            "drift": asdict(self._drift),
            "counts": {name: a.astype("<i8").tobytes() for name, a in self._counts.items()},
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Scoreboard:
        if state["version"] != STATE_VERSION:
            raise ValueError(f"scores of version {state['version']} need a newer sdstream")
        board = cls()
        board._grow(state["classes"])
        board._rows, board._loss = state["rows"], state["loss"]
        board._baselines = Baselines(**state["baselines"])
        board._drift = DriftAlarm(**state["drift"])
        for name, array in board._counts.items():
            array[...] = np.frombuffer(state["counts"][name], "<i8").reshape(array.shape)
        return board

    def _grow(self, classes: Sequence[Any]) -> None:
        self._classes = list(classes)
        self._waiting_proba = _padded(self._waiting_proba, (BUFFER_ROWS, len(classes)))
        for name, shape in _shapes(len(classes)).items():
            self._counts[name] = _padded(self._counts[name], shape)

    def _flush(self) -> None:
        if n := self._waiting:
            self._waiting = 0
            self._score(self._waiting_proba[:n], self._waiting_truth[:n], None)
            self._waiting_proba[:n] = 0

    def _score(self, proba: Floats, truth: Integers, guesses: Counts | None) -> None:
        counts, n = self._counts, len(truth)
        rows = np.arange(n)
        truth = truth.astype(np.int64, copy=False)
        best = proba.argmax(axis=1)
        confidence = proba[rows, best]
        answered = confidence > 0
        right = (best == truth) & answered
        loss = _fixed(-np.log(np.maximum(proba[rows, truth], SMALLEST_PROBABILITY))) * answered

        np.add.at(
            counts["confusion"].reshape(-1), truth * (proba.shape[1] + 1) + best + answered, 1
        )
        bins = np.minimum((confidence * CALIBRATION_BINS).astype(np.int64), CALIBRATION_BINS - 1)
        bins += best * CALIBRATION_BINS
        for table, values in zip(
            counts["calibration"], (answered, right, _fixed(confidence)), strict=True
        ):
            np.add.at(table.reshape(-1), bins, values.astype(np.int64, copy=False))
        if len(self._classes) <= 2:
            np.add.at(counts["odds"].reshape(-1), truth * ODDS_BINS + _odds_bins(proba), 1)

        last = slice(-RECENT_ROWS, None)
        slots = (self._rows + rows[last]) % RECENT_ROWS
        counts["recent"][:, slots] = right[last], answered[last], loss[last]
        if guesses is None:
            guesses = self._baselines.learn(truth)[:, :-1]
        counts["baselines"] += (guesses == truth).sum(axis=1)
        self._drift.watch(~right, self._rows)
        self._loss += int(loss.sum())
        self._rows += n

    def _probability_figures(self, support: Counts) -> dict[str, Any]:
        """Calibration of the top answer or, with two classes, of the positive class."""
        by_answer = self._counts["calibration"]
        if len(self._classes) != 2:
            undefined = ("positive_class", "roc_auc", "average_precision", "mean_probability")
            return dict.fromkeys(undefined) | _calibration(by_answer.sum(axis=1))
        zero_and_one = set(self._classes) == {0, 1}
        positive = self._classes.index(1) if zero_and_one else int(support[1] <= support[0])
        rows, right, confidence = by_answer[:, 1 - positive, ::-1]
        table = by_answer[:, positive] + [rows, rows - right, rows * UNIT - confidence]
        odds = self._counts["odds"]
        misses, hits = odds[:, ::-1] if positive else odds[::-1]
        return {
            "positive_class": self._classes[positive],
            **_ranking(hits.astype(np.float64), misses.astype(np.float64)),
            "mean_probability": _ratio(table[2].sum() / UNIT, table[0].sum()),
            **_calibration(table),
        }


def _shapes(n_classes: int) -> dict[str, tuple[int, ...]]:
    return {
        "confusion": (n_classes, 1 + n_classes),  # by truth; column 0 is "no answer"
        "calibration": (3, n_classes, CALIBRATION_BINS),  # rows, right, confidence; by answer
        "odds": (2 if n_classes <= 2 else 0, ODDS_BINS),  # by truth
        "recent": (3, RECENT_ROWS),  # a ring of right, answered, loss
        "baselines": (2,),
    }


def _padded(array: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """`array` cut or filled with zeros to `shape`."""
    if array.shape == shape:
        return array
    padded = np.zeros(shape, array.dtype)
    shared = tuple(slice(min(sizes)) for sizes in zip(array.shape, shape, strict=True))
    padded[shared] = array[shared]
    return padded


def _fixed(values: Floats) -> Counts:
    return np.rint(values * UNIT).astype(np.int64)


def _ratio(part: Any, whole: Any) -> float | None:
    return float(part / whole) if whole else None


def _odds_bins(proba: Floats) -> Counts:
    """The bin of each row's log odds in favour of the second class."""
    both = _padded(proba, (len(proba), 2)) + SMALLEST_PROBABILITY
    position = (np.log(both[:, 1] / both[:, 0]) / MAX_LOG_ODDS + 1) * (ODDS_BINS / 2)
    bins: Counts = position.clip(0, ODDS_BINS - 1).astype(np.int64)
    return bins


def _ranking(hits: Floats, misses: Floats) -> dict[str, float | None]:
    """Areas under the ROC and precision curves, from counts in order of falling score."""
    found, false = hits.cumsum(), misses.cumsum()
    return {
        "roc_auc": _ratio((misses * (found - hits / 2)).sum(), found[-1] * false[-1]),
        "average_precision": _ratio((hits * found / np.maximum(found + false, 1)).sum(), found[-1]),
    }


def _calibration(table: Counts) -> dict[str, Any]:
    rows, happened, promised = table
    return {
        "calibration_error": _ratio(np.abs(promised / UNIT - happened).sum(), rows.sum()),
        "calibration": [
            {"rows": n, "predicted": p / UNIT / n, "observed": h / n}
            for n, h, p in table.T.tolist()
            if n
        ],
    }
