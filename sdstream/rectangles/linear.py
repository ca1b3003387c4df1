"""A linear vote, for the slanted boundaries that rectangles can only follow in steps."""

import numpy as np

from sdstream.native.bits import lowest_bit
from sdstream.native.floats import LANES
from sdstream.native.jit import inline, tight
from sdstream.native.state import F4, F8, I4, F4x2, F8x2, State, U1x2
from sdstream.native.vectors import load, store, zeros
from sdstream.rectangles.bins import Bins, unusual


class Linear(State):
    """Numbers are standardised and share their feature's first number line; other bins count 1."""

    weights: F4x2  # per line and class; the last line is the intercept
    centres: F8
    scales: F8


class Terms(State):
    """The lines that one row touches, with their values."""

    lines: I4
    values: F4
    size: int
    norm: float


@inline
def _add_term(
    linear: Linear, bins: Bins, f: int, cell: float, b: int, terms: Terms, n: int
) -> None:
    if cell == cell:
        terms.lines[n] = bins.first[f] + 1
        terms.values[n] = max(-3.0, min(3.0, (cell - linear.centres[f]) * linear.scales[f]))
    else:
        terms.lines[n], terms.values[n] = bins.first[f] + b, 1


@tight
def linear_vote(
    linear: Linear, bins: Bins, cells: F8x2, i: int, row: U1x2, terms: Terms, scores: F4, start: int
) -> None:
    weights, n = linear.weights, len(bins.dense)
    for k in range(n):
        f = np.uint64(bins.dense[k])
        _add_term(linear, bins, f, cells[i, f], row[0, f], terms, k)
    for word in range(len(bins.sparse)):
        features = unusual(bins, row, 0, word)
        while features:
            f = np.uint64(64 * word + lowest_bit(features))
            features &= features - np.uint64(1)
            _add_term(linear, bins, f, cells[i, f], row[0, f], terms, n)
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
def move(linear: Linear, terms: Terms, step: F4) -> None:
    weights = linear.weights
    for c in range(0, weights.shape[1], LANES):
        part = load(step, c, LANES)
        for k in range(terms.size):
            here = terms.lines[k] * weights.shape[1] + c
            store(weights, here, load(weights, here, LANES) + part * terms.values[k])
