"""Running scores of a classifier's answers, in bounded memory.

Every sum is an integer. So the figures do not depend on how the rows were sliced, and a label that
is corrected can be taken back exactly.
"""

import itertools
import threading
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple, Self

import numpy as np

from sdstream.errors import ModelFileError
from sdstream.inputs.batches import Coded, Floats
from sdstream.inputs.rows import Label, sorted_labels
from sdstream.scoring import figures, migrations
from sdstream.scoring.baselines import Baselines
from sdstream.scoring.columns import aligned
from sdstream.scoring.drift import DriftAlarm
from sdstream.scoring.figures import (
    CALIBRATION_BINS,
    NO_ANSWER,
    ODDS_BINS,
    THRESHOLDS,
    UNIT,
    Counts,
    Figures,
    ratio,
)
from sdstream.scoring.windows import (
    OUTCOME,
    Days,
    Outcomes,
    Recent,
    is_of_pair,
    odds_counts,
    outcome_sums,
)

DAYS_KEPT = 90
BUFFER_ROWS = 256  # single rows wait to be scored together
PIECE_CELLS = 1 << 17  # keeps the temporaries of a large batch in cache
STRAY_SHARE = 0.05  # a few mistyped labels, beside the rarer of two classes, make no third class
MARK_MULTIPLIER = np.uint64(0x9E37_79B9_7F4A_7C15)


class Answered(NamedTuple):
    """Rows on their way to be scored. Classes are the board's numbers, and -1 is none."""

    proba: Floats
    truth: Counts
    replaced: Counts
    times: Floats

    def take(self, rows: Any) -> "Answered":
        return Answered(self.proba[rows], self.truth[rows], self.replaced[rows], self.times[rows])


class Scoreboard:
    """Scores answers against the labels that followed them. Any thread may use it.

    >>> board = Scoreboard()
    >>> board.update(["ham", "spam"], np.array([[0.9, 0.1], [0.6, 0.4]]), Coded.of(["ham", "spam"]))
    >>> report = board.report()
    >>> report["accuracy"], report["roc_auc"], report["confusion"]
    (0.5, 1.0, [[1, 0], [1, 0]])
    """

    def __init__(self, days_kept: int = DAYS_KEPT) -> None:
        self._numbers: dict[Label, int] = {}  # in the order first seen
        self._counts = {name: np.zeros(shape, np.int64) for name, shape in _shapes(0).items()}
        self._baselines, self._drift = Baselines(), DriftAlarm()
        self._recent, self._days = Recent(), Days(days_kept)
        self._waiting: list[tuple[Sequence[Label], Answered]] = []
        self._waiting_rows = 0
        self._summary: Figures | None = None
        self._lock = threading.RLock()

    def update(
        self,
        classes: Sequence[Label],
        proba: Floats,
        labels: Coded[Label],
        times: Floats | float | None = None,
        replaced: Coded[Label] | None = None,
        guesses: Sequence[Coded[Label]] | None = None,
    ) -> None:
        """Score some rows.

        Parameters
        ----------
        classes, proba
            The answers as they were given. A row of zeros is no answer, and is counted apart.
        times
            When the events happened, in seconds since 1970.
        replaced
            For a row that was scored before, with the same answer and time, the label it had then.
        guesses
            What the two `Baselines` said, for a caller that withholds labels for a while.
            By default they know every label scored earlier.
        """
        if not (n := len(labels)):
            return
        with self._lock:
            for label in classes:
                self._numbers.setdefault(label, len(self._numbers))
            rows = Answered(
                proba,
                self._numbered(labels),
                np.full(n, -1) if replaced is None else self._numbered(replaced),
                np.full(n, np.nan if times is None else times, np.float64),
            )
            if n < BUFFER_ROWS and guesses is None:
                self._waiting.append((classes, rows._replace(proba=proba.copy())))
                self._waiting_rows += n
                if self._waiting_rows >= BUFFER_ROWS:
                    self._flush()
                return
            guessed = None if guesses is None else np.stack(list(map(self._numbered, guesses)))
        step = max(PIECE_CELLS // (len(classes) + 6), 1)
        for start in range(0, n, step):
            piece = slice(start, start + step)
            with self._lock:  # by the piece, so that a reader never waits long
                self._flush()
                self._score(
                    classes, rows.take(piece), None if guessed is None else guessed[:, piece]
                )

    def summary(self) -> Figures:
        """The figures that are cheap to give again. One that is not defined yet is None."""
        with self._lock:
            self._flush()
            self._summary = self._summary or self._summarise()
            return self._summary

    def report(self, by: str = "day") -> Figures:
        """The summary and the tables, with scores `by` day or week, as plain data."""
        with self._lock:
            summary, positive, order = self.summary(), self._positive(), self._order()
            confusion = self._counts["confusion"][:, 1:][np.ix_(order, order)]
            thresholds = self._counts["thresholds"]
            tables = {
                "thresholds": [] if positive is None else figures.flagging(thresholds[positive]),
                "deferral": figures.deferring(thresholds[2]),
                f"{by}s": self._days.report(positive, by),
            }
        return summary | tables | {"confusion": [row.tolist() for row in confusion]}

    def split(self, n_rows: int) -> tuple[Figures, Figures]:
        """The main scores before the last `n_rows` recent answers, and over those."""
        with self._lock:
            self._flush()
            confusion, last = self._counts["confusion"][:, 1:], self._recent.outcomes[-n_rows:]
            rows, right, _ = outcome_sums(last)
            odds, positive = odds_counts(last), self._positive()
            earlier = int(confusion.sum()) - rows, confusion.trace() - right
            earlier_odds = np.maximum(self._counts["odds"] - odds, 0)

        def scores(rows: int, right: int, odds: Counts) -> Figures:
            ranking = figures.ranking_of_odds(odds, positive)
            return {"rows": rows, "accuracy": ratio(right, rows), **ranking}

        return scores(*earlier, earlier_odds), scores(rows, right, odds)

    def state(self) -> dict[str, Any]:
        """A copy of everything needed to go on, as data that msgpack can write."""
        with self._lock:
            self._flush()
            return {
                "version": migrations.VERSION,
                "classes": list(self._numbers),
                "baselines": asdict(self._baselines),
                "drift": asdict(self._drift),
                "counts": {name: _packed(counts) for name, counts in self._counts.items()},
                "recent": self._recent.outcomes.tobytes(),
                "days": [[day, _packed(sums)] for day, sums in sorted(self._days.sums.items())],
            }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Go on from the `state` of this release, or of an earlier one."""
        board = cls()
        try:
            state = migrations.migrated(state)
            board._numbers = {label: number for number, label in enumerate(state["classes"])}
            board._baselines = Baselines(**state["baselines"])
            board._drift = DriftAlarm(**state["drift"])
            for name, shape in _shapes(len(board._numbers)).items():
                board._counts[name] = _unpacked(state["counts"][name]).reshape(shape)
            board._recent = Recent(np.frombuffer(state["recent"], OUTCOME).copy())
            board._days.sums = {day: _unpacked(sums) for day, sums in state["days"]}
        except (KeyError, TypeError, ValueError) as error:
            raise ModelFileError(f"the saved scores cannot be read: {error}") from None
        return board

    def _numbered(self, labels: Coded[Label]) -> Counts:
        numbers, values = self._numbers, labels.values
        if not all(label in numbers for label in values):
            codes, firsts = np.unique(labels.codes, return_index=True)
            for code in codes[firsts.argsort()].tolist():
                if code >= 0:
                    numbers.setdefault(values[code], len(numbers))
        return np.array([*(numbers.get(label, -1) for label in values), -1])[labels.codes]

    def _flush(self) -> None:
        if len(self._counts["confusion"]) < len(self._numbers):
            self._summary = None
            for name, shape in _shapes(len(self._numbers)).items():
                self._counts[name] = figures.padded(self._counts[name], shape)
        waiting, self._waiting, self._waiting_rows = self._waiting, [], 0
        for classes, group in itertools.groupby(waiting, key=lambda item: item[0]):
            columns = zip(*(rows for _, rows in group), strict=True)
            self._score(classes, Answered(*map(np.concatenate, columns)))

    def _score(
        self, classes: Sequence[Label], rows: Answered, guesses: Counts | None = None
    ) -> None:
        self._summary = None
        if (is_correction := rows.replaced >= 0).any():
            self._score(classes, rows.take(~is_correction))
            return self._correct(classes, rows.take(is_correction))
        rows_before = int(self._counts["confusion"].sum())
        outcomes = self._count(classes, rows, rows.truth, 1)
        answered = outcomes["answer"] != NO_ANSWER
        if guesses is None:
            guesses = self._baselines.learn(rows.truth)[:, :-1]
        right = ((guesses == rows.truth) & answered).sum(axis=1)
        self._counts["baselines"] += [*right, answered.sum()]
        self._recent.add(outcomes if answered.all() else outcomes[answered])
        if len(outcomes):
            # Rows without an answer count as errors here, or the first answers would be a rise.
            self._drift.watch(outcomes["answer"] != rows.truth, rows_before)

    def _correct(self, classes: Sequence[Label], rows: Answered) -> None:
        after = self._count(classes, rows, rows.truth, 1)
        before = self._count(classes, rows, rows.replaced, -1)
        self._recent.correct(before, after)
        # What the baselines guessed for these rows was not kept. The commonest class stands in.
        guess, answered = self._baselines.majority, after["answer"] != NO_ANSWER
        change = (rows.truth[answered] == guess).sum() - (rows.replaced[answered] == guess).sum()
        baselines = self._counts["baselines"]
        baselines[:2] = np.minimum(baselines[:2] + change, baselines[2])
        for counts in self._counts.values():  # a row from before an import was never counted here
            np.maximum(counts, 0, out=counts)

    def _count(
        self, classes: Sequence[Label], rows: Answered, truth: Counts, sign: int
    ) -> Outcomes:
        """Add the rows to every table of sums or, with a `sign` of -1, take them back."""
        counts, index = self._counts, np.arange(len(truth))
        proba = rows.proba if classes else np.zeros((len(truth), 1))
        numbers = np.array([self._numbers[label] for label in classes] or [NO_ANSWER])
        best = proba.argmax(axis=1)
        confidence = proba[index, best]
        answered = confidence > 0
        answer = np.where(answered, numbers[best], NO_ANSWER)
        right = answer == truth
        column = np.full(len(self._numbers), -1)
        column[numbers] = np.arange(len(numbers))
        given = proba[index, column[truth]] * (column[truth] >= 0)
        pair = figures.padded(
            aligned(rows.proba, classes, list(self._numbers)[:2]), (len(truth), 2)
        )

        outcomes = np.empty(len(truth), OUTCOME)
        outcomes["truth"], outcomes["answer"] = truth, answer
        outcomes["odds_bin"] = figures.odds_bins(pair)
        outcomes["loss"] = loss = figures.fixed(figures.log_losses(given)) * answered
        bits = rows.times.view(np.uint64) ^ confidence.astype(np.float32).view(np.uint32)
        outcomes["mark"] = bits * MARK_MULTIPLIER >> np.uint64(32)

        def tally(tables: Any, cells: Counts, *columns: Any) -> None:
            for table, values in zip(tables, columns, strict=True):
                np.add.at(table.reshape(-1), cells, sign * values.astype(np.int64))

        width = len(counts["confusion"]) + 1
        np.add.at(counts["confusion"].reshape(-1), truth * width + answer + 1, sign)
        tenth = np.minimum((confidence * CALIBRATION_BINS).astype(np.int64), CALIBRATION_BINS - 1)
        cells = np.maximum(answer, 0) * CALIBRATION_BINS + tenth
        tally(counts["calibration"], cells, answered, right, figures.fixed(confidence))
        tally(counts["thresholds"][2], figures.threshold_bins(confidence), answered, right)
        ranked = is_of_pair(outcomes)
        for side in (0, 1):
            cells = figures.threshold_bins(pair[:, side])
            tally(counts["thresholds"][side], cells, ranked, ranked & (truth == side))
        counts["odds"] += sign * odds_counts(outcomes)
        counts["loss"] += sign * loss.sum()
        self._days.add(outcomes, rows.times, sign)
        return outcomes

    def _order(self) -> list[int]:
        return [self._numbers[label] for label in sorted_labels(self._numbers)]

    def _positive(self) -> int | None:
        """Of two classes, the one to look for: `True` or 1, or else the rarer."""
        support, pair = self._counts["confusion"].sum(axis=1), list(self._numbers)[:2]
        if len(pair) < 2:
            return None
        if len(support) > 2:
            ranked = self._counts["odds"].sum(axis=1).min()
            if support[2:].sum() >= STRAY_SHARE * ranked:
                return None
        return pair.index(1) if set(pair) == {0, 1} else int(support[1] <= support[0])

    def _summarise(self) -> Figures:
        counts, labels, positive = self._counts, list(self._numbers), self._positive()
        confusion = counts["confusion"][:, 1:]
        support, predicted = confusion.sum(axis=1), confusion.sum(axis=0)
        rows, answered = int(counts["confusion"].sum()), int(support.sum())
        recent_rows, recent_right, recent_loss = outcome_sums(self._recent.outcomes)
        recent = figures.ranking_of_odds(odds_counts(self._recent.outcomes), positive)
        majority, repeated, guessed = counts["baselines"]
        # Calibration is of the positive class's probability, or else of the answer's.
        table = counts["calibration"].sum(axis=1)
        if positive is not None:
            n, right, confidence = counts["calibration"][:, 1 - positive, ::-1]
            table = counts["calibration"][:, positive] + [n, n - right, n * UNIT - confidence]
        return {
            "rows": rows,
            "unanswered": rows - answered,
            "accuracy": ratio(confusion.trace(), answered),
            "log_loss": ratio(counts["loss"][0] / UNIT, answered),
            "majority_accuracy": ratio(majority, guessed),
            "repeat_last_accuracy": ratio(repeated, guessed),
            "positive_class": None if positive is None else labels[positive],
            **figures.ranking_of_odds(counts["odds"], positive),
            "mean_probability": (
                None if positive is None else ratio(table[2].sum() / UNIT, table[0].sum())
            ),
            **figures.calibration(table),
            "recent_rows": recent_rows,
            "recent_accuracy": ratio(recent_right, recent_rows),
            "recent_log_loss": ratio(recent_loss / UNIT, recent_rows),
            **{f"recent_{name}": value for name, value in recent.items()},
            "drift_alarms": self._drift.alarms,
            "last_drift_row": self._drift.last_alarm_row,
            "per_class": [
                {
                    "label": labels[c],
                    "rows": int(support[c]),
                    "precision": ratio(confusion[c, c], predicted[c]),
                    "recall": ratio(confusion[c, c], support[c]),
                    "answered_as": int(predicted[c]),
                }
                for c in self._order()
            ],
        }


def _shapes(n_classes: int) -> dict[str, tuple[int, ...]]:
    return {
        "confusion": (n_classes, 1 + n_classes),  # by truth; column 0 is "no answer"
        "calibration": (3, n_classes, CALIBRATION_BINS),  # rows, right, confidence; by answer
        "odds": (2, ODDS_BINS),  # by truth, for the first two classes
        # Rows and hits, by the probability of the first class, of the second, and of the answer.
        "thresholds": (3, 2, len(THRESHOLDS)),
        "loss": (1,),
        "baselines": (3,),  # the right guesses of each, and the rows that they guessed
    }


def _packed(counts: Counts) -> bytes:
    return counts.astype("<i8").tobytes()


def _unpacked(data: bytes) -> Counts:
    return np.frombuffer(data, "<i8").astype(np.int64)
