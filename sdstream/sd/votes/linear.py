"""A linear vote, for the slanted boundaries that rectangles can only follow in steps."""

import numpy as np

from sdstream.native.bits import lowest_bit
from sdstream.native.floats import LANES
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import F32, F64, I32, F32x2, F64x2, Int, State, U8x2, aligned
from sdstream.native.vectors import load, store, zeros
from sdstream.rectangles.bins import Bins, unusual
from sdstream.rectangles.recut import Recut


class Linear(State):
    """Numbers are standardised and share their feature's first number line; other bins count 1."""

    weights: F32x2  # per line and class; the last line is the intercept
    centres: F64
    scales: F64


class Terms(State):
    """The lines that one row touches, with their values."""

    lines: I32
    values: F32
    size: int


def carried(old: Linear, old_bins: Bins, new: Recut, kept: I32) -> Linear:
    """The same weights on new bins, with each column standardised anew."""
    sources = new.sources.copy()
    sources[new.bins.first[:-1] + 1] = np.where(kept < 0, -1, old_bins.first[kept] + 1)
    weights = aligned((len(sources) + 1, old.weights.shape[1]), np.float32)
    weights[:-1], weights[-1] = old.weights[sources] * (sources >= 0)[:, None], old.weights[-1]
    linear = Linear(weights=weights, centres=np.zeros(len(kept)), scales=np.zeros(len(kept)))
    _standardise(new.sorted_columns, linear.centres, linear.scales)
    return linear


@kernel
def _standardise(columns: F64x2, centres: F64, scales: F64) -> None:
    """Each sorted column's mean and 1 / standard deviation, with its extremes clipped."""
    for f in range(len(columns)):
        values, start, end = columns[f], 0, 0
        for value in values:
            start, end = start + (value == -np.inf), end + (value < np.inf)
        if start == end:
            continue
        trim = (end - start + 45) // 50
        low, high = values[start + trim], values[end - 1 - trim]
        if low == high:
            low, high = values[start], values[end - 1]
        mean = square = 0.0
        for i in range(start, end):
            unit = (min(max(values[i], low), high) - low) / (high - low)
            mean, square = mean + unit / (end - start), square + unit * unit / (end - start)
        scale = 1 / (np.sqrt(square - mean * mean) * (high - low))
        if 0 < scale < np.inf:
            centres[f], scales[f] = low + mean * (high - low), scale
        elif abs(low) > 1e-300:  # a constant, which then counts by being present
            scales[f] = 1 / abs(low)


@inline
def _add_term(
    linear: Linear, bins: Bins, f: Int, cell: float, b: int, terms: Terms, n: int
) -> None:
    if cell == cell:
        terms.lines[n] = bins.first[f] + 1
        standard = (cell - linear.centres[f]) * linear.scales[f]
        terms.values[n] = max(-3.0, min(3.0, standard)) if standard == standard else 0.0
    else:
        terms.lines[n], terms.values[n] = bins.first[f] + b, 1


@tight
def linear_vote(
    linear: Linear, bins: Bins, cells: F64x2, row: U8x2, terms: Terms, scores: F32, start: int
) -> None:
    weights, n = linear.weights, len(bins.dense)
    for k in range(n):
        f = np.uint64(bins.dense[k])
        _add_term(linear, bins, f, cells[0, f], row[0, f], terms, k)
    for word in range(len(bins.sparse)):
        features = unusual(bins, row, 0, word)
        while features:
            f = np.uint64(64 * word + lowest_bit(features))
            features &= features - np.uint64(1)
            _add_term(linear, bins, f, cells[0, f], row[0, f], terms, n)
            n += 1
    terms.lines[n], terms.values[n], terms.size = len(weights) - 1, 1, n + 1
    for c in range(0, weights.shape[1], LANES):
        score = zeros(np.float32, LANES)
        for k in range(n + 1):
            score += load(weights, terms.lines[k] * weights.shape[1] + c, LANES) * terms.values[k]
        store(scores, start + c, score)


@inline
def squared_length(terms: Terms) -> float:
    length = np.float32(0)
    for k in range(terms.size):
        length += terms.values[k] * terms.values[k]
    return float(length)


@tight
def move(linear: Linear, terms: Terms, step: F32) -> None:
    weights = linear.weights
    for c in range(0, weights.shape[1], LANES):
        part = load(step, c, LANES)
        for k in range(terms.size):
            here = terms.lines[k] * weights.shape[1] + c
            store(weights, here, load(weights, here, LANES) + part * terms.values[k])
