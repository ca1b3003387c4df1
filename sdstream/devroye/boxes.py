"""Cut the space into boxes, again and again, at quantiles of the stored rows."""

import math
from typing import Any

import numpy as np

from sdstream.devroye.points import GOLDEN, TILE, Points, held, tidy
from sdstream.inputs.batches import Floats
from sdstream.native.bits import cell_bits
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import F64, I32, F64x2, State, opened
from sdstream.persistence.modelfile import expect, expect_array

CUTS = 32  # tried on each column of each box


class Boxes(State):
    """A binary tree. A box that is cut has its halves at `halves[box]` and the next number."""

    columns: I32
    cuts: F64  # the first half holds the numbers up to this, or this very category, or the missing
    halves: I32  # 0 for a box that is whole
    counts: F64x2  # (box, class)

    def restore(self, state: dict[str, Any], width: int, n_classes: int) -> None:
        n = len(state["halves"])
        self.columns = expect_array(state["columns"], np.int32, (n,), "the boxes")
        self.cuts = expect_array(state["cuts"], np.float64, (n,), "the boxes")
        self.halves = expect_array(state["halves"], np.int32, (n,), "the boxes")
        self.counts = expect_array(state["counts"], np.float64, (n, n_classes), "the boxes")
        cut = np.flatnonzero(self.halves)
        halves, columns, counts = self.halves[cut], self.columns[cut], self.counts
        expect(n and ((halves > cut) & (halves < n - 1)).all(), "the boxes' order")
        expect(((columns >= 0) & (columns < width)).all(), "the boxes' columns")
        expect(((counts >= 0) & (counts < 1e200)).all() and counts.any(axis=1).all(), "the counts")


class _Work(State):
    points: Points
    boxes: Boxes
    slots: I32  # each box owns a range of these
    starts: I32
    stops: I32
    turns: I32  # per box: the column whose turn it is to be cut at its median
    tried: F64  # the cuts being tried
    sizes: F64  # rows in the first half, per cut
    firsts: F64x2  # (class, cut): weight in the first half
    n_features: int
    least: int  # rows in a box
    most: int


def cut_up(points: Points, n_features: int, n_classes: int, least: int, most: int) -> Boxes:
    """Boxes of at least `least` rows, and of at most `most` where their rows can be told apart."""
    room = 2 * (points.held // least) + 1
    columns, halves, starts, stops, turns = np.zeros((5, room), np.int32)
    counts = np.zeros((room, n_classes))
    boxes = Boxes(columns=columns, cuts=np.zeros(room), halves=halves, counts=counts)
    work = _Work(points=points, boxes=boxes, n_features=n_features, least=least, most=most)
    work.slots = np.arange(points.held, dtype=np.int32)
    work.starts, work.stops, work.turns = starts, stops, turns
    work.tried, work.sizes = np.zeros((2, CUTS))
    work.firsts = np.zeros((n_classes, CUTS))
    n = _cut_up(work.address)
    return Boxes(**{name: array[:n].copy() for name, array in boxes.arrays().items()})


@inline
def _in_first_half(cell: float, cut: float) -> bool:
    return bool((cell <= cut) | (cell_bits(cell) == cell_bits(cut)))


@inline
def _cell(points: Points, slot: int, column: int) -> float:
    return float(points.cells[np.uint32(slot // TILE), column, np.uint32(slot % TILE)])


@tight
def _try_column(work: _Work, slots: I32, n_minority: int, column: int) -> bool:
    """Count the halves for cuts at CUTS of the rows, a third of them outside the largest class."""
    points, tried, sizes = work.points, work.tried, work.sizes
    varied = False
    for k in range(CUTS):
        among = n_minority if k % 3 == 0 and n_minority else len(slots)
        tried[k] = _cell(points, slots[int(k * GOLDEN % 1 * among)], column)
        varied |= cell_bits(tried[k]) != cell_bits(tried[0])
        sizes[k] = 0
        for c in range(len(work.firsts)):
            work.firsts[c, k] = 0
    for slot in slots[: len(slots) if varied else 0]:
        cell, weight = _cell(points, slot, column), points.weights[slot]
        firsts = work.firsts[points.classes[slot]]
        for k in range(len(tried)):
            first = _in_first_half(cell, tried[k])
            sizes[k] += 1.0 if first else 0.0
            firsts[k] += weight if first else 0.0
    return varied


@tight
def _gain(counts: F64, firsts: F64x2, k: int) -> float:
    """How much cut `k` lowers the Gini impurity, summed over the box's rows."""
    total = first = squares = 0.0
    for c in range(len(counts)):
        total += counts[c]
        first += firsts[c, k]
    for c in range(len(counts)):
        squares += (firsts[c, k] - counts[c] * first / total) ** 2
    return squares * total / max(first * (total - first), 1e-9 * total * total)


@tight
def _choose_cut(work: _Work, box: int) -> bool:
    """The cut that best separates the classes, if it beats chance. Failing that, a box that is
    too large is halved at a median, of each column in turn."""
    boxes, points = work.boxes, work.points
    slots, counts = work.slots[work.starts[box] : work.stops[box]], boxes.counts[box]
    total = squares = 0.0
    largest = n_classes = n_minority = 0
    for c in range(len(counts)):
        total, squares = total + counts[c], squares + counts[c] ** 2
        n_classes += counts[c] > 0
        largest = c if counts[c] > counts[largest] else largest
    if n_classes < 2 or len(slots) < 2 * work.least:
        return False
    for i in range(len(slots)):
        if points.classes[slots[i]] != largest:
            slots[i], slots[n_minority] = slots[n_minority], slots[i]
            n_minority += 1
    # Without signal, a gain is about the impurity times a chi-square over its degrees of freedom.
    chance = 1 + 2 * math.log(4 * work.n_features + 4) / math.sqrt(n_classes - 1)
    best = chance * (1 - squares / total**2) * total / len(slots)
    found, median, median_column, unevenness = False, 0.0, -1, len(slots) * 1.0
    for step in range(work.n_features):
        column = (work.turns[box] + step) % work.n_features
        for k in range(CUTS if _try_column(work, slots, n_minority, column) else 0):
            if not work.least <= work.sizes[k] <= len(slots) - work.least:
                continue
            gain, uneven = _gain(counts, work.firsts, k), abs(2 * work.sizes[k] - len(slots))
            if gain > best:
                found, best = True, gain
                boxes.columns[box], boxes.cuts[box] = column, work.tried[k]
            if median_column in (-1, column) and uneven < unevenness:
                median, median_column, unevenness = work.tried[k], column, uneven
    if found or median_column < 0 or len(slots) <= work.most:
        return found
    boxes.columns[box], boxes.cuts[box] = median_column, median
    work.turns[box] = median_column + 1
    return True


@kernel
def _cut_up(address: int) -> int:
    work = opened(_Work, address)
    boxes, points, slots = work.boxes, work.points, work.slots
    work.stops[0] = held(points)
    n_boxes = 1
    for box in range(len(boxes.halves)):
        if box == n_boxes:
            break
        start, stop = work.starts[box], work.stops[box]
        for slot in slots[start:stop]:
            boxes.counts[box, points.classes[slot]] += points.weights[slot]
        if _choose_cut(work, box):
            middle = start
            for i in range(start, stop):
                if _in_first_half(_cell(points, slots[i], boxes.columns[box]), boxes.cuts[box]):
                    slots[i], slots[middle] = slots[middle], slots[i]
                    middle += 1
            boxes.halves[box] = n_boxes
            work.starts[n_boxes], work.stops[n_boxes] = start, middle
            work.starts[n_boxes + 1], work.stops[n_boxes + 1] = middle, stop
            work.turns[n_boxes] = work.turns[n_boxes + 1] = work.turns[box]
            n_boxes += 2
    return n_boxes


@kernel
def find_box(address: int, cells: Floats, row: int) -> int:
    """The whole box that holds a row of `cells`."""
    boxes = opened(Boxes, address)
    box = 0
    while boxes.halves[box]:
        first = _in_first_half(tidy(cells[row, boxes.columns[box]]), boxes.cuts[box])
        box = boxes.halves[box] + (not first)
    return box


@kernel
def class_shares(address: int, cells: Floats, out: Floats) -> None:
    boxes = opened(Boxes, address)
    for row in range(len(cells)):
        counts, total = boxes.counts[find_box(address, cells, row)], 0.0
        for count in counts:
            total += count
        for c in range(len(counts)):
            out[row, c] = counts[c] / total
