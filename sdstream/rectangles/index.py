"""The index is the rectangles: for each line, a bit for every rectangle that rejects that bin.

A row's *cover* is the rectangles that reject none of its bins. To skip the sparse features that
are in their usual bins, the index ends in a few extra lines, which hold for each rectangle the
number of usual bins that it rejects. A row must be unusual in every one of those features.
"""

import numpy as np

from sdstream.native.bits import LIST_SPARE, list_bits, lowest_bit
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import F32, F64, I64, U16, U64, State, U8x2, U64x2, aligned, opened
from sdstream.native.vectors import load, store, zeros
from sdstream.rectangles.bins import Bins, unusual

BLOCK = 512  # rectangles in one vector
MOST_SLOTS = 1 << 16  # a cover lists them in 16 bits
EXTRA_LINES = 5  # the four bits of the count, and the vacant slots
MOST_TESTS = 15  # features that one rectangle may test, for the count to fit


class Cover(State):
    """Room to find one row's cover in."""

    ids: U16
    size: int
    bits: U64
    offsets: I64


def make_cover(n_slots: int, width: int) -> Cover:
    return Cover(
        ids=aligned(n_slots + LIST_SPARE, np.uint16),
        bits=aligned(n_slots // 64, np.uint64),
        offsets=aligned(2 * width, np.int64),
    )


@tight
def find_cover(bins: Bins, index: U64x2, rows: U8x2, i: int, cover: Cover) -> None:
    """List the rectangles that cover the binned row i."""
    n_words, first, offsets, bits = index.shape[1], bins.first, cover.offsets, cover.bits
    n = n_dense = len(bins.dense)
    for k in range(n_dense):
        f = np.uint64(bins.dense[k])
        offsets[k] = (first[f] + rows[i, f]) * n_words
    for word in range(len(bins.sparse)):
        features = unusual(bins, rows, i, word)
        while features:
            f = np.uint64(64 * word + lowest_bit(features))
            features &= features - np.uint64(1)
            offsets[n] = (first[f] + rows[i, f]) * n_words
            offsets[n + 1] = (first[f] + bins.usual[f]) * n_words
            n += 2

    extra = (len(index) - EXTRA_LINES) * n_words
    whole = n_words & ~63  # reading a line from end to end is much faster than in parts
    for w in range(0, whole, 64):
        line = load(index, extra + 4 * n_words + w, 64)
        for k in range(n_dense):
            line |= load(index, offsets[k] + w, 64)
        store(bits, w, line)
    for w in range(0, n_words, 8):
        out = load(bits, w, 8) if w < whole else load(index, extra + 4 * n_words + w, 8)
        for k in range(0 if w < whole else n_dense):
            out |= load(index, offsets[k] + w, 8)
        if n_dense < rows.shape[1]:
            ones, twos = load(index, extra + w, 8), load(index, extra + n_words + w, 8)
            fours = load(index, extra + 2 * n_words + w, 8)
            eights = load(index, extra + 3 * n_words + w, 8)
            for k in range(n_dense, n, 2):
                out |= load(index, offsets[k] + w, 8)
                borrow = load(index, offsets[k + 1] + w, 8)
                ones ^= borrow
                borrow &= ones
                twos ^= borrow
                borrow &= twos
                fours ^= borrow
                eights ^= borrow & fours
            out |= ones | twos | fours | eights
        store(bits, w, ~out)

    ids, size = cover.ids, 0
    for w in range(n_words):
        size = list_bits(bits[w], 64 * w, ids, size)
    cover.size = size


@inline
def flip(index: U64x2, line: int, slot: int) -> None:
    index[np.uint64(line), np.uint64(slot >> 6)] ^= np.uint64(1) << np.uint64(slot & 63)


@tight
def clear(index: U64x2) -> None:
    for w in range(0, index.size, 8):
        store(index, w, zeros(np.uint64, 8))


@tight
def add_rectangles(bins: Bins, old: U64x2, fresh: U64, new: U64x2) -> None:
    """Make `new` the old index with new rectangles in the `fresh` slots.

    On entry `new` holds only their edges: a bit on each line where one begins or ends rejecting.
    """
    n_words, n_lines = new.shape[1], len(new) - EXTRA_LINES
    for line in range(n_lines):
        for w in range(0, n_words, 8):
            here, mask = line * n_words + w, load(fresh, w, 8)
            edges = load(new, here, 8)
            if line:
                edges ^= load(new, here - n_words, 8) & mask
            store(new, here, edges | (load(old, here, 8) & ~mask))
    for w in range(n_words):
        new[-1, w] = old[-1, w] & ~fresh[w]
    _count_usual(bins, new)


@tight
def _count_usual(bins: Bins, index: U64x2) -> None:
    n_words = index.shape[1]
    extra = (len(index) - EXTRA_LINES) * n_words
    for w in range(0, 4 * n_words, 8):
        store(index, extra + w, zeros(np.uint64, 8))
    for f in range(len(bins.numbers)):
        if bins.sparse[f >> 6] >> np.uint64(f & 63) & np.uint64(1):
            for w in range(0, n_words, 8):
                carry = load(index, (bins.first[f] + bins.usual[f]) * n_words + w, 8)
                for digit in range(4):
                    here = extra + digit * n_words + w
                    before = load(index, here, 8)
                    store(index, here, before ^ carry)
                    carry &= before


@kernel
def _finish(address: int, index: U64x2) -> None:
    _count_usual(opened(Bins, address), index)


def make_index(bins: Bins, lines: U64x2, n_slots: int, n_live: int) -> U64x2:
    """An index with these lines, and its slots from `n_live` on vacant."""
    index = aligned((len(lines) + EXTRA_LINES, n_slots // 64), np.uint64)
    index[: len(lines), : lines.shape[1]] = lines
    index[-1] = np.packbits(np.arange(n_slots) >= n_live, bitorder="little").view(np.uint64)
    _finish(bins.address, index)
    return index


def share_by_feature(bins: Bins, index: U64x2, amounts: F32) -> F64:
    """For each feature, the sum of the amounts of the rectangles that test it."""
    sums = np.zeros(len(bins.numbers))
    _share(bins.address, index, amounts, np.empty(index.shape[1], np.uint64), sums)
    return sums


@kernel
def _share(address: int, index: U64x2, amounts: F32, tested: U64, sums: F64) -> None:
    first, n_words = opened(Bins, address).first, index.shape[1]
    for f in range(len(sums)):
        for w in range(0, n_words, 8):
            rejecting = zeros(np.uint64, 8)
            for line in range(first[f], first[f + 1]):
                rejecting |= load(index, line * n_words + w, 8)
            store(tested, w, rejecting)
        for w in range(n_words):
            word = tested[w]
            while word:
                sums[f] += amounts[64 * w + lowest_bit(word)]
                word &= word - np.uint64(1)
