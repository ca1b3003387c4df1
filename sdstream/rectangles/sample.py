"""Some of the ring's rows as bitsets, so that counting the rows in a rectangle is a popcount.

Line l + 1 of a sample's table is the XOR of the bitsets of all bins up to line l. The rows in any
range of one feature's bins are then the XOR of two lines.
"""

import numpy as np

from sdstream.native.jit import tight
from sdstream.native.state import F32, U16, U64, State, U8x2, U64x2, aligned
from sdstream.native.vectors import load, store
from sdstream.rectangles.bins import Bins, binned_rows
from sdstream.rectangles.ring import Ring, slot_of


class Sample(State):
    table: U64x2
    members: U64x2  # the rows of each class, and last all rows
    bins: U8x2
    classes: U16
    weights: F32
    misses: F32
    column: U64  # room to build one word of every line


def make_sample(size: int, bins: Bins, n_classes: int) -> Sample:
    n_lines = int(bins.first[-1])
    return Sample(
        table=aligned((n_lines + 1, size // 64), np.uint64),
        members=aligned((n_classes + 1, size // 64), np.uint64),
        bins=binned_rows(size, len(bins.numbers)),
        classes=aligned(size, np.uint16),
        weights=aligned(size, np.float32),
        misses=aligned(size, np.float32),
        column=aligned(n_lines, np.uint64),
    )


@tight
def put_row(sample: Sample, i: int, ring: Ring, row: int) -> None:
    slot, source, target = slot_of(ring, row), ring.bins, sample.bins
    width = source.shape[1]
    for f in range(0, width - 7, 8):
        store(target, i * width + f, load(source, np.int64(slot) * width + f, 8))
    for f in range(width & ~7, width):
        target[i, f] = source[slot, f]
    sample.classes[i] = ring.classes[slot]
    sample.weights[i] = ring.weights[slot]
    sample.misses[i] = ring.misses[slot]


@tight
def index_word(sample: Sample, bins: Bins, word: int, n_rows: int) -> None:
    """Rebuild one word of every bitset from the n rows that `put_row` left there."""
    table, members, column, first, rows = (
        sample.table,
        sample.members,
        sample.column,
        bins.first,
        sample.bins,
    )
    for c in range(len(members)):
        members[c, word] = 0
    for i in range(n_rows):
        bit, row = np.uint64(1) << np.uint64(i), np.uint64(64 * word + i)
        members[sample.classes[row], word] |= bit
        members[-1, word] |= bit
        for f in range(rows.shape[1]):
            column[np.uint64(first[f] + rows[row, f])] |= bit
    running = np.uint64(0)
    for line in range(len(column)):
        running ^= column[line]
        column[line] = 0
        table[line + 1, word] = running
