"""The point store: a stream's newest rows, in tiles that vector code reads straight through."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdstream.estimator.weights import CAP, FLOOR
from sdstream.inputs.batches import Floats
from sdstream.inputs.cells import are_categories
from sdstream.native.bits import is_category
from sdstream.native.jit import inline, kernel
from sdstream.native.state import F64, I32, F64x3, State, enlarged, opened
from sdstream.persistence.modelfile import expect, expect_array

TILE = 64
UNLIMITED = 2**30
GOLDEN = (5**0.5 - 1) / 2  # as a stride, it cannot fall in step with a stream's cycle


class Points(State):
    """Row number `i` of the stream is in slot `i % limit`, so a full store drops its oldest."""

    cells: F64x3  # (tile, column, lane); every missing cell has the same bits
    classes: I32
    weights: F64
    seen: int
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

    def rows(self, slots: NDArray[np.integer]) -> Floats:
        return self.cells[slots // TILE, :, slots % TILE]

    def row_number(self, slot: int) -> int:
        """Which of the learned rows is in this slot, counting from 0."""
        return self.seen - 1 - (self.seen - 1 - slot) % self.limit

    def state(self) -> dict[str, Any]:
        held = self.held
        return {
            "cells": self.rows(np.arange(held)),
            "classes": self.classes[:held],
            "weights": self.weights[:held],
        }

    def restore(self, state: dict[str, Any], seen: int, width: int, n_classes: int) -> None:
        held = min(seen, self.limit)
        cells = expect_array(state["cells"], np.float64, (held, width), "the stored rows")
        classes = expect_array(state["classes"], np.int32, (held,), "the rows' classes")
        weights = expect_array(state["weights"], np.float64, (held,), "the rows' weights")
        expect(held and 0 <= classes.min() <= classes.max() < n_classes, "the rows' classes")
        expect(FLOOR <= weights.min() <= weights.max() <= CAP, "the rows' weights")
        self.fill(cells)
        self.classes[:held], self.weights[:held], self.seen = classes, weights, seen

    def fill(self, cells: Floats) -> None:
        """Put these rows in the first slots."""
        self.resize(cells.shape[1], len(cells))
        slots = np.arange(len(cells))
        missing = np.isnan(cells) & ~are_categories(cells)
        self.cells[slots // TILE, :, slots % TILE] = np.where(missing, np.nan, cells)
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
    points.seen += 1
