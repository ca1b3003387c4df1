"""Grow one rectangle: from the whole space, shrink it around a row that the model got wrong."""

import numpy as np

from sdstream.native.bits import LIST_SPARE, list_bits, low_bits, lowest_bit
from sdstream.native.jit import inline, tight
from sdstream.native.rng import bits, part
from sdstream.native.state import I32, U16, U64, I32x2, State, U8x2, U64x2, aligned
from sdstream.native.vectors import (
    convert,
    equal,
    largest,
    less,
    load,
    only,
    popcounts,
    store,
    total,
    where_less,
    zeros,
)
from sdstream.rectangles.bins import MISSING, Bins
from sdstream.rectangles.index import MOST_TESTS, flip
from sdstream.rectangles.sample import Sample

MOST_TRIES = 16  # the lanes of a vector
AGAINST = 0.25  # of its gain, for a test that leaves the anchor among fewer of its class
SMOOTHING = 0.5  # rows, so that a test that parts off very few gains less


class Sketch(State):
    """A rectangle being grown."""

    features: I32  # those that it tests
    rejected: U64x2  # for each, a bit per bin
    n_features: int
    inside: U64  # the sample's rows that it covers
    targets: U64  # those of them in the anchor's class
    others: U16  # the rest of them, listed
    tests: I32x2  # those tried in this step: feature, range of bins, and the other row's bin
    counts: I32  # for each, the rows that it keeps, and above 16 bits the targets among them
    tries: int
    differing: U16  # features on which the anchor and one of the others differ


def make_sketch(sample_size: int, width: int) -> Sketch:
    return Sketch(
        features=aligned(MOST_TESTS, np.int32),
        rejected=aligned((MOST_TESTS, 5), np.uint64),
        inside=aligned(sample_size // 64, np.uint64),
        targets=aligned(sample_size // 64, np.uint64),
        others=aligned(sample_size + LIST_SPARE, np.uint16),
        tests=aligned((MOST_TRIES, 4), np.int32),
        counts=aligned(MOST_TRIES, np.int32),
        differing=aligned(width + 64 + LIST_SPARE, np.uint16),
    )


@tight
def grow(sketch: Sketch, sample: Sample, bins: Bins, anchor: int, least: int, rng: U64) -> None:
    """Shrink until only the anchor's class is left, keeping at least `least` rows inside."""
    inside, targets, n_words = sketch.inside, sketch.targets, sample.table.shape[1]
    for w in range(n_words):
        inside[w], targets[w] = sample.members[-1, w], sample.members[sample.classes[anchor], w]
    sketch.n_features = 0

    for _ in range(MOST_TESTS):
        n_others, counts = 0, zeros(np.uint64, 8)
        for w in range(n_words):
            n_others = list_bits(inside[w] & ~targets[w], 64 * w, sketch.others, n_others)
        if n_others == 0:
            return
        for w in range(0, n_words, 8):
            counts += popcounts(load(targets, w, 8))
        p = int(np.int64(total(counts)))
        n_tests = _draw_tests(sketch, sample.bins, bins, anchor, n_others, rng)
        best = _best_test(sketch, sample, bins, anchor, n_tests, p + n_others, p, least)
        if best < 0:
            return

        f, low, high = sketch.tests[best, 0], sketch.tests[best, 1], sketch.tests[best, 2]
        mine, theirs = sample.bins[anchor, f], sketch.tests[best, 3]
        if low > high:
            _count_likely(sketch, sample, bins, f, mine, theirs, p / (p + n_others), True)
        elif low <= mine <= high:
            reject(sketch, sample, bins, f, 0, low - 1)
            reject(sketch, sample, bins, f, high + 1, bins.first[f + 1] - bins.first[f] - 1)
        else:
            reject(sketch, sample, bins, f, low, high)


@inline
def _draw_tests(
    sketch: Sketch, rows: U8x2, bins: Bins, anchor: int, n_others: int, rng: U64
) -> int:
    """Random tests that each part the anchor from a row of another class. Returns how many."""
    tests, others, numbers, n, has_subset = sketch.tests, sketch.others, bins.numbers, 0, False
    for _ in range(sketch.tries):
        word = bits(rng)
        other = others[np.uint64(part(word, 0, n_others))]
        f = differing_feature(sketch, rows, anchor, other, word)
        if f >= 0:
            mine, theirs = rows[np.uint64(anchor), np.uint64(f)], rows[other, np.uint64(f)]
            low, high = propose(mine, theirs, numbers[np.uint64(f)], word)
            if low <= high or not has_subset:  # a subset of categories is slow to count
                k = np.uint64(n)
                tests[k, 0], tests[k, 1], tests[k, 2], tests[k, 3] = f, low, high, theirs
                n, has_subset = n + 1, has_subset | (low > high)
    return n


@inline
def _best_test(
    sketch: Sketch, sample: Sample, bins: Bins, anchor: int, n: int, t: int, p: int, least: int
) -> int:
    """The test that best enriches the t rows inside, p of which are targets; or -1."""
    tests, counts, rate = sketch.tests, sketch.counts, p / t
    for k in range(n):
        f, low, high = np.uint64(tests[k, 0]), tests[k, 1], tests[k, 2]
        mine = sample.bins[anchor, f]
        if low > high:
            kept, hits = _count_likely(
                sketch, sample, bins, tests[k, 0], mine, tests[k, 3], rate, False
            )
        else:
            kept, hits = _count(sketch, sample, bins.first[f] + low, bins.first[f] + high)
            is_outside = (mine < low) | (mine > high)
            kept, hits = kept + is_outside * (t - 2 * kept), hits + is_outside * (p - 2 * hits)
        counts[k] = kept | hits << 16
    n_kept = convert(load(counts, 0, MOST_TRIES) & 0xFFFF, np.float32)
    excess = convert(load(counts, 0, MOST_TRIES) >> 16, np.float32) - n_kept * rate
    gains = excess * excess / (n_kept * (t - n_kept) * (1 / t) + SMOOTHING)
    gains = where_less(excess, 0.0, gains * AGAINST, gains)
    allowed = less(least - 0.5, n_kept) & low_bits(n)
    return int(lowest_bit(allowed & equal(gains, largest(only(gains, allowed))))) if allowed else -1


@inline
def differing_feature(sketch: Sketch, rows: U8x2, i: int, j: int, word: np.uint64) -> int:
    """A random feature on which two rows fall in different bins, or -1 if there is none."""
    width, n = rows.shape[1], 0
    for f in range(0, width, 64):
        same = equal(load(rows, i * width + f, 64), load(rows, j * width + f, 64))
        n = list_bits(~same & low_bits(width - f), f, sketch.differing, n)
    return int(np.int64(sketch.differing[np.uint64(part(word, 1, n))])) if n else -1


@inline
def propose(mine: int, theirs: int, n_numbers: int, word: np.uint64) -> tuple[int, int]:
    """A range of bins that holds just one of the two. An empty one asks for `_count_likely`."""
    low, high = min(mine, theirs), max(mine, theirs)
    if high <= n_numbers:
        if low == MISSING:
            return MISSING, MISSING
        return part(word, 2, 2), low + part(word, 3, high - low)
    if low <= n_numbers:
        return (MISSING, MISSING) if low == MISSING else (1, n_numbers)
    choice = part(word, 2, 3)
    return (mine, mine) if choice == 0 else (theirs, theirs) if choice == 1 else (1, 0)


@inline
def _count(sketch: Sketch, sample: Sample, low: int, high: int) -> tuple[int, int]:
    """The rows inside that are on these lines, and how many of them are targets."""
    table, counts = sample.table, zeros(np.uint64, 8)
    n_words = table.shape[1]
    for w in range(0, n_words, 8):
        rows = load(table, low * n_words + w, 8) ^ load(table, (high + 1) * n_words + w, 8)
        counts += popcounts(rows & load(sketch.inside, w, 8))
        counts += popcounts(rows & load(sketch.targets, w, 8)) << 32
    both = int(np.int64(total(counts)))
    return both & 0xFFFFFFFF, both >> 32


@tight
def _count_likely(
    sketch: Sketch,
    sample: Sample,
    bins: Bins,
    f: int,
    mine: int,
    theirs: int,
    rate: float,
    is_applied: bool,
) -> tuple[int, int]:
    """The test that keeps every bin in which the target class is at least as likely as now."""
    kept = hits = 0
    for b in range(bins.first[f + 1] - bins.first[f]):
        t, p = _count(sketch, sample, bins.first[f] + b, bins.first[f] + b)
        if b == mine or (b != theirs and t > 0 and p >= t * rate):
            kept, hits = kept + t, hits + p
        elif is_applied:
            reject(sketch, sample, bins, f, b, b)
    return kept, hits


@tight
def reject(sketch: Sketch, sample: Sample, bins: Bins, f: int, low: int, high: int) -> None:
    if low > high:
        return
    k = 0
    while k < sketch.n_features and sketch.features[k] != f:
        k += 1
    if k == sketch.n_features:
        sketch.features[k], sketch.n_features = f, k + 1
        for w in range(4):
            sketch.rejected[k, w] = 0
    for w in range(low >> 6, (high >> 6) + 1):
        sketch.rejected[k, w] |= low_bits(high + 1 - 64 * w) & ~low_bits(max(low - 64 * w, 0))
    table, n_words, first = sample.table, sample.table.shape[1], bins.first[f]
    for w in range(0, n_words, 8):
        start = load(table, (first + low) * n_words + w, 8)
        kept = ~(start ^ load(table, (first + high + 1) * n_words + w, 8))
        store(sketch.inside, w, load(sketch.inside, w, 8) & kept)
        store(sketch.targets, w, load(sketch.targets, w, 8) & kept)


@tight
def place(sketch: Sketch, bins: Bins, edges: U64x2, slot: int, recent: Sample) -> int:
    """Mark the rectangle's edges for `add_rectangles`, and list the `recent` rows that it covers.

    They go in `sketch.others`, and their number is returned.
    """
    table, n_words = recent.table, recent.table.shape[1]
    inside, outside = sketch.inside, sketch.targets
    for w in range(n_words):
        inside[w] = recent.members[-1, w]
    for k in range(sketch.n_features):
        for w in range(0, n_words, 8):
            store(outside, w, zeros(np.uint64, 8))
        carry = np.uint64(0)
        for j in range(5):
            word = sketch.rejected[k, j]
            changes, carry = word ^ (word << np.uint64(1) | carry), word >> np.uint64(63)
            while changes:
                line = bins.first[sketch.features[k]] + 64 * j + lowest_bit(changes)
                changes &= changes - np.uint64(1)
                flip(edges, line, slot)
                for w in range(0, n_words, 8):
                    store(outside, w, load(outside, w, 8) ^ load(table, line * n_words + w, 8))
        for w in range(0, n_words, 8):
            store(inside, w, load(inside, w, 8) & ~load(outside, w, 8))
    n = 0
    for w in range(n_words):
        n = list_bits(inside[w], 64 * w, sketch.others, n)
    return n
