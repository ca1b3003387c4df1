"""Derived columns, which rectangles test like any other: sums, differences, hours and weekdays.

Rectangles can only approach `a + b > 8` or `a == b` in many small steps. A pair gets a column of
its own, after the model's features, when it tells more about the class than both of its parts.
"""

import numpy as np
from numpy.typing import NDArray

from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import F64, I32, I64, U16, F32x2, F64x2, I32x2

MOST_PAIRS = 16
MOST_PARTS = 24  # the most telling features, among which pairs are sought
MOST_TRIED = 96  # pairs in one recut
SCALES_WITHIN = 8  # columns whose spreads differ more are not in one unit
EVIDENCE = 5  # standard deviations of a useless pair's score

# A derived column is two columns and one of these. The last two take one date, twice.
KINDS_OF_PAIR = DIFFERENCE, SUM, HOUR, WEEKDAY = -1, 1, 2, 3
MOST_DATES = 8  # that give their hour and weekday, in UTC

_DAY, _THURSDAY = 86_400, 3  # the weekday of 1970-01-01
_BINS = 17  # a quarter of a standard deviation wide


@inline
def derive(pairs: I32x2, cells: F64x2, i: int) -> None:
    """Fill in the last columns of row i."""
    first = cells.shape[1] - len(pairs)
    for k in range(len(pairs)):
        value, kind = cells[i, pairs[k, 0]], pairs[k, 2]
        if kind == HOUR:
            value = np.floor(value / 3_600) % 24
        elif kind == WEEKDAY:
            value = (np.floor(value / _DAY) + _THURSDAY) % 7
        else:
            value += kind * cells[i, pairs[k, 1]]
        cells[i, first + k] = value if value == value else np.nan  # never a part's category


@kernel
def derive_all(pairs: I32x2, cells: F64x2) -> None:
    for i in range(len(cells)):
        derive(pairs, cells, i)


def is_sum(pairs: I32x2) -> NDArray[np.bool_]:
    return np.asarray(pairs[:, 2] <= SUM)


def calendar_pairs(dates: list[int]) -> I32x2:
    pairs = [(f, f, kind) for f in dates[:MOST_DATES] for kind in (HOUR, WEEKDAY)]
    return np.array(pairs, np.int32).reshape(-1, 3)


def choose_pairs(pairs: I32x2, sample: F64x2, classes: U16, usable: I64, turn: int) -> I32x2:
    """The pairs to use from now on, given the present ones. Each `turn` tries other new ones."""
    shares = np.bincount(classes) / len(classes)
    impurity, n_classes = 1 - shares @ shares, np.count_nonzero(shares)
    if n_classes < 2 or len(usable) < 2:
        return pairs
    columns = np.ascontiguousarray(sample.T)
    noise = impurity * np.sqrt(2 * (_BINS - 1) / (n_classes - 1))

    def scores(candidates: I32x2) -> F64x2:
        out, counts = np.empty((2, len(candidates))), np.empty((_BINS + 1, len(shares)), np.float32)
        _score(columns, classes, shares, candidates, counts, np.empty(len(classes)), out)
        return out

    parts = np.union1d(usable, pairs[:, :2]).astype(np.int32)
    alone, spread = np.zeros((2, len(columns)))
    alone[parts], spread[parts] = scores(np.column_stack([parts, parts, 0 * parts]))
    best = np.sort(usable[np.argsort(-alone[usable], kind="stable")[:MOST_PARTS]])
    a, b = (best[side] for side in np.triu_indices(len(best), 1))
    alike = (spread[a] < SCALES_WITHIN * spread[b]) & (spread[b] < SCALES_WITHIN * spread[a])
    new = np.vstack([np.column_stack([a, b, 0 * a + sign])[alike] for sign in (DIFFERENCE, SUM)])
    new = np.roll(new, -turn * MOST_TRIED, axis=0)[:MOST_TRIED]
    new = new[~(new[:, None] == pairs).all(axis=2).any(axis=1)]

    both = np.vstack([pairs, new]).astype(np.int32)
    gains = (scores(both)[0] - 1.25 * alone[both[:, :2]].clip(0).sum(axis=1)) / noise
    # Rectangles rely on a pair that is in use, so it goes only to make room for a better one.
    gains[: len(pairs)] = gains[: len(pairs)].clip(0) + 2 * EVIDENCE
    ranked = np.argsort(-gains, kind="stable")[:MOST_PAIRS]
    return both.take(np.sort(ranked[gains[ranked] > EVIDENCE]), axis=0)


def kept_pairs(old: I32x2, new: I32x2, old_width: int) -> I32:
    """For each new pair, the column that it had, or -1."""
    places = {tuple(pair): old_width + k for k, pair in enumerate(old.tolist())}
    return np.array([places.get(tuple(pair), -1) for pair in new.tolist()], np.int32)


@kernel
def _score(
    columns: F64x2, classes: U16, shares: F64, pairs: I32x2, counts: F32x2, values: F64, out: F64x2
) -> None:
    """For each pair, how much binning it lowers the Gini impurity beyond chance, and its spread."""
    for k in range(len(pairs)):
        left, right = columns[pairs[k, 0]], columns[pairs[k, 1]]
        for i in range(len(values)):
            values[i] = left[i] + pairs[k, 2] * right[i]
        centre, spread = _centre_and_spread(values)
        # Zero is the middle of a bin, so that equal parts stand out.
        scale = 4 / spread
        offset = _BINS / 2 - np.rint(centre * scale)
        for b in range(_BINS + 1):
            for c in range(len(shares)):
                counts[b, c] = 0
        for i in range(len(values)):
            place = values[i] * scale + offset
            b = int(min(max(place, 0.0), _BINS - 1.0)) if place == place else _BINS
            counts[np.uint64(b), classes[i]] += 1
        out[0, k], out[1, k] = _gain(counts, shares), spread


@tight
def _centre_and_spread(values: F64) -> tuple[float, float]:
    """Of every fourth value. Each pass leaves out what the last found to be far away."""
    centre, reach = 0.0, np.inf
    for _ in range(3):
        n, mean, distance = 0, 0.0, 0.0
        for i in range(0, len(values), 4):
            if abs(values[i] - centre) < reach:
                n, mean = n + 1, mean + values[i]
        for i in range(0, len(values), 4):
            if abs(values[i] - centre) < reach:
                distance += abs(values[i] - mean / n)
        centre, reach = mean / n, 16 * distance / n
    return centre, reach / 16 * 1.25


@tight
def _gain(counts: F32x2, shares: F64) -> float:
    gain = chance = 0.0
    for c in range(len(shares)):
        chance += shares[c] * (1 - shares[c])
    for b in range(len(counts)):
        n = 0.0
        for c in range(len(shares)):
            n += counts[b, c]
        for c in range(len(shares)):
            gain += (counts[b, c] - n * shares[c]) ** 2 / (n + 1)
        gain -= chance * n / (n + 1)
    return gain + chance
