"""Hold back a run of one class on a stream that has none, and mix its rows into later ones.

Such a run is far more likely a file of chargebacks than a change in the world, and learned as it
comes it would make the model give that class to every row. A CUSUM statistic weighs "nearly all
rows are now of this class" against how often the class has followed itself so far.
"""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from sdstream.native.jit import inline, tight
from sdstream.native.state import F64, I32, F64x2, State
from sdstream.persistence.modelfile import expect, expect_array

LEAST_ROWS = 1_000  # learned, before anything is known of the stream's habits
LEAST_OF_CLASS = 4  # a class with fewer rows is new, and has no rate to keep to
MEMORY = 65_536  # rows, at which the counts are halved
PRIOR_ROWS = 8  # with which a class is taken to follow itself by chance alone
HABIT = 0.25  # of the way from chance to always: a class that repeats more does come in runs
LONG_TAIL = 20  # a class with a slight habit has far longer runs than its repeats would suggest
SURPRISE, MOST_SURPRISE = 12.0, 18.0  # in nats: the first holds a run back
LONGEST_RUN = 1_200  # rows held, after which the run is believed
PACE = 0.4  # held rows that are learned for each row of their class that comes in its turn
BACKLOG_ROWS = 8_192  # over which the held rows beyond `LONGEST_RUN` are worked off


class Runs(State):
    counts: F64  # per class, of the rows that were not held
    repeats: F64  # those of them that followed a row of the same class
    total: float
    previous: int
    label: int  # the class that may be in a run
    surprise: float
    length: int  # the rows of this run that were held
    n_repeats: int  # those that were not held, which join `repeats` once the run is over
    n_held: int
    next_label: int  # that of the first held row
    due: float  # how many held rows should now be learned


@tight
def is_in_run(runs: Runs, y: int) -> bool:
    """Take in a row's class. If the row is to be held, the caller must add it to the `Held`."""
    if runs.surprise == 0:
        if not 0 < runs.length < LONGEST_RUN:  # the start of a held run is no habit
            runs.repeats[runs.label] += runs.n_repeats
        runs.label, runs.length, runs.n_repeats = y, 0, 0
    count = runs.counts[runs.label]
    share = (count + 0.5) / (runs.total + 1)
    usual = max((runs.repeats[runs.label] + PRIOR_ROWS * share) / (count + PRIOR_ROWS), share)
    habit = (usual - share) / (1 - share)
    if runs.total < LEAST_ROWS or count < LEAST_OF_CLASS or habit > HABIT:
        runs.surprise = 0
        return False
    others = min(0.1, (1 - share) / 16)  # their share in a run
    odds = (1 - others) / usual if y == runs.label else others / (1 - usual)
    evidence = np.log(odds) / (1 + LONG_TAIL * habit)
    runs.surprise = min(max(runs.surprise + evidence, 0.0), MOST_SURPRISE)
    if y != runs.label or runs.surprise < SURPRISE:
        return False
    runs.length += 1
    if runs.length == LONGEST_RUN:
        runs.due = runs.n_held
    return runs.length < LONGEST_RUN


@inline
def count_row(runs: Runs, y: int) -> None:
    """Count a row that is learned in its turn. It makes room for a part of a held one."""
    runs.counts[y] += 1
    if y == runs.label:
        runs.n_repeats += y == runs.previous
    else:
        runs.repeats[y] += y == runs.previous
    runs.previous, runs.total = y, runs.total + 1
    if runs.total >= MEMORY:
        runs.total /= 2
        for c in range(len(runs.counts)):
            runs.counts[c], runs.repeats[c] = runs.counts[c] / 2, runs.repeats[c] / 2
    if runs.n_held:
        runs.due += PACE * (runs.counts[runs.next_label] + LEAST_OF_CLASS) / runs.total
        runs.due += max(runs.n_held - LONGEST_RUN, 0) / BACKLOG_ROWS


@inline
def variety(runs: Runs) -> float:
    """How much a row outside the commonest class says of the next rows, from 0 to 1.

    It is small where such rows are rare and come singly.
    """
    top, repeats = 0, 0.0
    for c in range(len(runs.counts)):
        repeats += runs.repeats[c]
        if runs.counts[c] > runs.counts[top]:
            top = c
    others = runs.total - runs.counts[top]
    habit = (repeats - runs.repeats[top]) / (others + PRIOR_ROWS)
    return float(max((others + 1) / (runs.total + 2), habit))


class HeldRow(NamedTuple):
    cells: F64
    texts: list[tuple[int, str]]  # by column
    label: int
    weight: float


class Held:
    """The rows that wait to be mixed in, oldest first."""

    def __init__(self, runs: Runs) -> None:
        self._runs, self.rows = runs, deque[HeldRow]()

    def add(self, *rows: HeldRow) -> None:
        self.rows.extend(rows)
        self._runs.n_held = len(self.rows)
        self._runs.next_label = self.rows[0].label if self.rows else 0
        if not self.rows:
            self._runs.due = 0

    def correct(self, row: HeldRow, old_label: int) -> None:
        """Relabel the held row that this one corrects, or else hold this one."""
        cells = row.cells.tobytes()
        for k, held in enumerate(self.rows):
            if held.label == old_label and held.cells.tobytes() == cells:
                self.rows[k] = row
                return self.add()
        self.add(row)

    def take(self) -> HeldRow:
        row = self.rows.popleft()
        self._runs.due -= 1
        self.add()
        return row

    def keep(self, is_kept: Any) -> None:
        self.rows = deque(row for row, kept in zip(self.rows, is_kept, strict=True) if kept)
        self.add()

    def move_columns(self, kept: I32) -> None:
        """`kept` has, for each column, the old one that it continues or -1."""
        places = {old: new for new, old in enumerate(kept.tolist())} if self.rows else {}
        self.rows = deque(
            row._replace(
                cells=np.append(row.cells, np.nan)[kept],
                texts=[(places[f], text) for f, text in row.texts if f in places],
            )
            for row in self.rows
        )

    def cells(self, width: int) -> F64x2:
        return np.array([row.cells for row in self.rows]).reshape(len(self.rows), width)

    def state(self, width: int) -> dict[str, Any]:
        return {"cells": self.cells(width), "rows": [list(row[1:]) for row in self.rows]}

    def restore(self, saved: dict[str, Any], width: int, n_classes: int) -> None:
        shape = len(saved["rows"]), width
        rows = []
        for cells, (texts, label, weight) in zip(
            expect_array(saved["cells"], np.float64, shape, "the held rows"),
            saved["rows"],
            strict=True,
        ):
            expect(all(0 <= f < width and type(text) is str for f, text in texts), "a held row")
            expect(
                type(label) is int and 0 <= label < n_classes and 0 < weight < np.inf, "a held row"
            )
            rows.append(HeldRow(cells, [(int(f), text) for f, text in texts], label, weight))
        self.add(*rows)
