"""The point store: a stream's newest rows, in tiles that vector code reads straight through."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdstream.estimator.settings import whole
from sdstream.estimator.weights import CAP, FLOOR
from sdstream.inputs.batches import Floats
from sdstream.inputs.cells import are_present
from sdstream.native.bits import is_category
from sdstream.native.jit import inline, kernel
from sdstream.native.state import F64, I32, I64, F64x3, State, enlarged, opened
from sdstream.persistence.modelfile import expect, expect_array

TILE = 64
UNLIMITED = 2**30
GOLDEN = (5**0.5 - 1) / 2  # as a stride, it cannot fall in step with a stream's cycle


class Points(State):
    """The `i`th row seen is in slot `i % limit`, so a full store drops its oldest."""

    cells: F64x3  # (tile, column, lane); every missing cell has the same bits
    classes: I32
    weights: F64
    numbers: I64  # each row's place among those learned
    learned: int
    seen: int  # the rows learned, or since an erasure those that it left and the later ones
    limit: int

    @property
    def held(self) -> int:
        return min(self.seen, self.limit)

    @property
    def is_cramped(self) -> bool:
        return len(self.classes) <= self.seen < self.limit

    def resize(self, width: int, rows: int) -> None:
        """Make room for at least this many columns and rows."""
        tiles = max(-(-min(rows, self.limit) // TILE), len(self.cells))
        self.cells = enlarged(self.cells, (tiles, width, TILE), np.nan)
        self.classes = enlarged(self.classes, (tiles * TILE,))
        self.weights = enlarged(self.weights, (tiles * TILE,))
        self.numbers = enlarged(self.numbers, (tiles * TILE,))

    def rows(self, slots: NDArray[np.integer]) -> Floats:
        return self.cells[slots // TILE, :, slots % TILE]

    def holding(self, row: Floats) -> NDArray[np.bool_]:
        """Which slots hold this very row."""
        bits = np.where(are_present(row), row, np.nan).view(np.int64)
        return np.asarray(
            (self.cells.view(np.int64) == bits[:, None]).all(axis=1).ravel()[: self.held]
        )

    def remove(self, is_removed: NDArray[np.bool_]) -> None:
        """Close the ranks of the other slots' rows. A rule needs one, so a blank row may stay."""
        slots = np.flatnonzero(~is_removed)
        slots = slots[np.argsort(self.numbers[slots])]
        cells = self.rows(slots)
        if not len(slots):
            slots, cells = np.zeros(1, np.intp), np.full((1, cells.shape[1]), np.nan)
        for column in self.classes, self.weights, self.numbers:
            column[: len(slots)] = column[slots]
        self.cells.fill(np.nan)
        self.fill(cells)

    def state(self) -> dict[str, Any]:
        held = self.held
        return {
            "cells": self.rows(np.arange(held)),
            "classes": self.classes[:held],
            "weights": self.weights[:held],
            "numbers": self.numbers[:held],
            "seen": self.seen,
        }

    def restore(self, state: dict[str, Any], learned: int, width: int, n_classes: int) -> None:
        seen = whole("the rows seen", state["seen"], 1, learned)
        held = min(seen, self.limit)
        cells = expect_array(state["cells"], np.float64, (held, width), "the stored rows")
        classes = expect_array(state["classes"], np.int32, (held,), "the rows' classes")
        weights = expect_array(state["weights"], np.float64, (held,), "the rows' weights")
        expect(held and 0 <= classes.min() <= classes.max() < n_classes, "the rows' classes")
        expect(FLOOR <= weights.min() <= weights.max() <= CAP, "the rows' weights")
        self.fill(cells)
        self.classes[:held], self.weights[:held], self.seen = classes, weights, seen
        self.numbers[:held] = expect_array(state["numbers"], np.int64, (held,), "the rows' numbers")
        self.learned = learned

    def fill(self, cells: Floats) -> None:
        """Put these rows in the first slots."""
        self.resize(cells.shape[1], len(cells))
        slots = np.arange(len(cells))
        self.cells[slots // TILE, :, slots % TILE] = np.where(are_present(cells), cells, np.nan)
        self.seen = len(cells)


@inline
def held(points: Points) -> int:
    return min(points.seen, points.limit)


@inline
def held_tiles(points: Points) -> int:
    return (held(points) + TILE - 1) // TILE


@inline
def is_missing(cell: float) -> bool:
    return cell != cell and not is_category(cell)


@inline
def tidy(cell: float) -> float:
    return np.nan if is_missing(cell) else cell


@kernel
def put(address: int, row: Floats, number: int, weight: float) -> None:
    """Store the only row of `row`, of class `number`."""
    points = opened(Points, address)
    slot = points.seen % points.limit
    cells = points.cells
    for column in range(cells.shape[1]):
        cells[slot // TILE, column, slot % TILE] = tidy(row[0, column])
    points.classes[slot] = number
    points.weights[slot] = weight
    points.numbers[slot] = points.learned
    points.learned += 1
    points.seen += 1
