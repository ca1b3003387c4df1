"""The votes' scores are added with weights that an online Newton step keeps tuned."""

import numpy as np

from sdstream.native.floats import LANES
from sdstream.native.jit import inline, tight
from sdstream.native.state import F4, F8, F8x2, State
from sdstream.native.vectors import largest, load, maximum, store, total, zeros

LATEST, NEAREST, COUNTS, RECENT, SETTLED, LINEAR = range(6)
N_VOTES = 6


class Mix(State):
    weights: F8  # a vector, with a lane per vote
    spread: F8x2  # the inverse of the loss's curvature: how unsure the weights still are
    mean: F8
    gap: F8
    k: F8


def make_mix(k) -> Mix:
    weights, spread = np.zeros(8), np.zeros(8)
    weights[:N_VOTES], spread[:N_VOTES] = k[[43, 44, 40, 41, 42, 45]], k[46]
    return Mix(weights=weights, spread=np.diag(spread), mean=np.zeros(8), gap=np.zeros(8), k=k)


@inline
def combine(mix: Mix, scores: F4, stride: int) -> None:
    """Write the mixed scores after the votes' own."""
    for c in range(0, stride, LANES):
        mixed = zeros(np.float32, LANES)
        for vote in range(N_VOTES):
            mixed += load(scores, vote * stride + c, LANES) * mix.weights[vote]
        store(scores, N_VOTES * stride + c, mixed)


@tight
def tune(mix: Mix, scores: F4, stride: int, p: F4, n_classes: int, y: int, weight: float) -> None:
    spread, mean, gap = mix.spread, mix.mean, mix.gap
    for vote in range(N_VOTES):
        expected = zeros(np.float32, LANES)
        for c in range(0, stride, LANES):
            expected += load(scores, vote * stride + c, LANES) * load(p, c, LANES)
        mean[vote] = total(expected)

    for c in range(n_classes):
        if p[c] > 0.01 or c == y:
            v, length = zeros(np.float64, 8), 0.0
            for vote in range(N_VOTES):
                v += load(spread, 8 * vote, 8) * (scores[vote * stride + c] - mean[vote])
            store(gap, 0, v)
            for vote in range(N_VOTES):
                length += gap[vote] * (scores[vote * stride + c] - mean[vote])
            v *= weight * p[c] / (1 + weight * p[c] * length)
            for vote in range(N_VOTES):
                store(spread, 8 * vote, load(spread, 8 * vote, 8) - v * gap[vote])

    step = zeros(np.float64, 8)
    for vote in range(N_VOTES):
        step += load(spread, 8 * vote, 8) * (weight * (scores[vote * stride + y] - mean[vote]))
        if spread[vote, vote] < 0.1:
            spread[vote, vote] += mix.k[47] ** 2 * (mix.k[50 + vote] > 0)
    step *= mix.k[48] / max(largest(maximum(step, 0.0 - step)), mix.k[48])
    store(mix.weights, 0, maximum(load(mix.weights, 0, 8) + step, mix.k[49]) * load(mix.k, 50, 8))
