"""The votes' scores are added with weights that an online Newton step keeps tuned."""

import numpy as np

from sdstream.native.floats import LANES
from sdstream.native.jit import inline, tight
from sdstream.native.state import F32, F64, F64x2, Float, State, aligned
from sdstream.native.vectors import largest, load, maximum, minimum, store, total, zeros

N_NEIGHBOUR_VOTES = 3  # they come first
COUNTS, RECENT, SETTLED, LINEAR, N_VOTES = range(N_NEIGHBOUR_VOTES, 8)

FIRST_WEIGHTS = 0.07, 0.07, 0.1, 0.4, 0.2, 0.4, 0.1
FIRST_SPREAD = 0.1
WANDER = 0.003  # per row, of the best weights
LONGEST_STEP = 0.2
MOST_RECENT = 0.45  # tuning takes every label to have come at once, which flatters this vote
FIRST_EVIDENCE, MOST_EVIDENCE = 8, 1_000
EVIDENCE_FADE = 0.9999  # per row


class Mix(State):
    weights: F64  # a vector, with a lane per vote
    spread: F64x2  # the inverse of the loss's curvature: how unsure the weights still are
    offsets: F32  # per class, added to the mix so that its mean probability matches its rate
    evidence: F32  # per class, the curvature behind its offset
    mean: F64
    gap: F64


def make_mix() -> Mix:
    mix = Mix(spread=aligned((8, 8), np.float64))
    mix.weights, mix.mean, mix.gap = aligned((3, 8), np.float64)
    mix.weights[:N_VOTES] = FIRST_WEIGHTS
    mix.spread[:N_VOTES, :N_VOTES] = FIRST_SPREAD * np.eye(N_VOTES)
    return mix


@inline
def combine(mix: Mix, scores: F32, stride: int) -> None:
    """Write the mixed scores after the votes' own."""
    for c in range(0, stride, LANES):
        mixed = load(mix.offsets, c, LANES)
        for vote in range(N_VOTES):
            mixed += load(scores, vote * stride + c, LANES) * mix.weights[vote]
        store(scores, N_VOTES * stride + c, mixed)


@inline
def calibrate(mix: Mix, p: F32, y: int, weight: Float) -> None:
    """Rehearsal learns a rare class's rows by heart, and so rates new rows too low."""
    for c in range(0, len(p), LANES):
        given = load(p, c, LANES) * weight
        evidence = load(mix.evidence, c, LANES) * EVIDENCE_FADE + given
        evidence = minimum(maximum(evidence, FIRST_EVIDENCE), MOST_EVIDENCE)
        store(mix.evidence, c, evidence)
        store(mix.offsets, c, load(mix.offsets, c, LANES) - given / evidence)
    mix.offsets[y] += weight / mix.evidence[y]


@tight
def tune(mix: Mix, scores: F32, p: F32, n_classes: int, y: int, weight: Float) -> None:
    """`p` holds the probabilities that the mix gave a row of class y."""
    spread, mean, gap, stride = mix.spread, mix.mean, mix.gap, len(p)
    miss = 1 - p[y]
    for vote in range(N_VOTES):
        expected = zeros(np.float32, LANES)
        for c in range(0, stride, LANES):
            expected += load(scores, vote * stride + c, LANES) * load(p, c, LANES)
        mean[vote] = total(expected)

    # Each likely class adds to the curvature, which Sherman and Morrison's formula inverts.
    for c in range(n_classes):
        if p[c] > 0.02 * miss or c == y:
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
        if spread[vote, vote] < FIRST_SPREAD:
            spread[vote, vote] += WANDER**2 * min(100 * miss, 1)
    step *= LONGEST_STEP / max(largest(maximum(step, 0.0 - step)), LONGEST_STEP)
    weights = mix.weights
    store(weights, 0, load(weights, 0, 8) + step)
    # A weight that left its bounds is put back, and the others make up for it.
    for vote in range(N_VOTES):
        excess = min(weights[vote], 0) + (vote == RECENT) * max(weights[vote] - MOST_RECENT, 0)
        if excess:
            back = load(spread, 8 * vote, 8) * (excess / spread[vote, vote])
            store(weights, 0, load(weights, 0, 8) - back)
    store(weights, 0, maximum(load(weights, 0, 8), 0.0))
