"""Each feature is cut into at most 256 bins, so that a row becomes one byte per feature.

A feature's bins are, in order: missing, the numbers from low to high, any category without a bin
of its own, and the frequent categories. All features' bins stand one after another, and a bin's
place in that sequence is its *line*.
"""

import numpy as np

from sdstream.native.bits import cell_bits, is_category, low_bits, lowest_bit, popcount
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import F64, I32, U8, U64, F64x2, State, U8x2, aligned, opened
from sdstream.native.vectors import equal, less, load, view

MISSING = 0
MOST_BINS = 256
SPARE = 64  # elements past the end of an array that a vector load may touch


class Bins(State):
    first: I32  # each feature's first line, and then the number of lines
    numbers: I32  # how many of a feature's bins hold numbers; at least one
    marks: F64  # per line: a number bin's upper end (inclusive), or a category's cell
    middles: F64  # per line: a typical cell of the bin
    # Most rows put a *sparse* feature in its usual bin. Such features cost time only when unusual.
    usual: U8
    sparse: U64  # a bit per feature
    dense: I32  # the other features


def make_bins(sizes: I32, numbers: I32, marks: F64, middles: F64, usual: I32) -> Bins:
    """`usual` is -1 for a dense feature."""
    flags = np.zeros(len(usual) // 64 * 64 + 64, np.bool_)
    flags[: len(usual)] = usual >= 0
    return Bins(
        first=np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32),
        numbers=np.array(numbers, np.int32),
        marks=np.concatenate([marks, np.zeros(SPARE)]),
        middles=np.array(middles),
        usual=np.concatenate([usual.clip(0), np.zeros(SPARE)]).astype(np.uint8),
        sparse=np.packbits(flags, bitorder="little").view(np.uint64),
        dense=np.flatnonzero(usual < 0).astype(np.int32),
    )


def blank_bins(width: int) -> Bins:
    """Bins that tell only missing values, numbers and categories apart."""
    marks, middles = np.tile([np.nan, np.inf, np.nan], width), np.tile([np.nan, 0, np.nan], width)
    ones = np.ones(width, np.int32)
    return make_bins(3 * ones, ones, marks, middles, 0 * ones)


def usual_bins(bins: Bins) -> I32:
    usual = bins.usual[: len(bins.numbers)].astype(np.int32)
    usual[bins.dense] = -1
    return usual


def binned_rows(n_rows: int, width: int) -> U8x2:
    """Room for rows of bins, and a little more for vector loads."""
    return aligned((n_rows + SPARE // max(width, 1) + 1, width), np.uint8)


@inline
def bin_of(bins: Bins, feature: int, cell: float) -> int:
    marks, start, n = bins.marks, bins.first[feature] + 1, bins.numbers[feature]
    if cell == cell:
        below = 0
        for i in range(0, n - 1, 8):
            below += popcount(less(load(marks, start + i, 8), cell) & low_bits(n - i))
        return 1 + below
    if not is_category(cell):
        return MISSING
    end = bins.first[feature + 1]
    for line in range(start + n + 1, end, 8):
        same = equal(view(load(marks, line, 8), np.int64), cell_bits(cell)) & low_bits(end - line)
        if same:
            return int(line + lowest_bit(same) - start + 1)
    return int(n + 1)


@tight
def bin_row(bins: Bins, cells: F64x2, i: int, out: U8x2, j: int) -> None:
    for feature in range(cells.shape[1]):
        out[j, feature] = bin_of(bins, feature, cells[i, feature])


@kernel
def bin_rows(address: int, cells: F64x2, out: U8x2) -> None:
    bins = opened(Bins, address)
    for i in range(len(cells)):
        bin_row(bins, cells, i, out, i)


@kernel
def match_bins(source_address: int, target_address: int, features: I32, out: U8) -> None:
    """For each line of the source, the target's bin for its typical cell.

    `features` gives the target's feature for each of the source's, or -1 for none.
    """
    source, target = opened(Bins, source_address), opened(Bins, target_address)
    for f in range(len(features)):
        other = source.first[f] + source.numbers[f] + 1
        for line in range(source.first[f], source.first[f + 1] if features[f] >= 0 else 0):
            if line == other:
                out[line] = target.numbers[features[f]] + 1
            else:
                out[line] = bin_of(target, features[f], source.middles[line])


@inline
def unusual(bins: Bins, rows: U8x2, i: int, word: int) -> np.uint64:
    """Which of 64 features are sparse, yet outside their usual bin in row i."""
    row = load(rows, i * rows.shape[1] + 64 * word, 64)
    return np.uint64(bins.sparse[word] & ~equal(row, load(bins.usual, 64 * word, 64)))
