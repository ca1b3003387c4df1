"""Answering, and what each labelled row changes at once: class rates, priors and sharpness."""

import math

import numpy as np

from sdstream.kleinberg.discriminant import Discriminant, class_scores, pair_scores
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import F64, I32, F64x2, I32x2, State, U8x2, U64x2, opened
from sdstream.rectangles.bins import Bins, bin_row
from sdstream.rectangles.index import Cover, find_cover
from sdstream.rectangles.ring import Ring, slot_of

SHARPEST = 20.0
PRIOR_FLOOR = 1e-3
LEAST_ODDS = -200.0  # as a logarithm, so that no probability is 0
MEMORY = 2_000  # rows, for the sharpness and for the way of combining
KEEP, COUNT, COMPARE, SHARPEN = 1, 2, 4, 8  # what `observe` does with a row


class Learner(State):
    bins: Bins
    index: U64x2
    ring: Ring
    discriminant: Discriminant
    by_least: int
    least_lead: float  # how much more often the least Y has lately been right than the mean
    # Per slot: its pair of classes, and the weight of each that it has covered.
    pairs: I32x2
    hits: F64x2
    # Per class: the weight that `hits` are shares of, and the weight seen lately.
    masses: F64
    priors: F64
    # A class's probability goes as its prior times exp(sharpness * k).
    sharpness: float
    curvature: float
    # Room to work in
    row: U8x2
    cover: Cover
    sums: F64
    scores: F64
    other_scores: F64  # by the way of combining that is not in use
    p: F64


@tight
def _read(model: Learner, cells: F64x2, i: int) -> None:
    scores, p = model.scores, model.p
    bin_row(model.bins, cells, i, model.row, 0)
    find_cover(model.bins, model.index, model.row, 0, model.cover)
    pair_scores(model.discriminant, model.cover, model.sums)
    class_scores(model.discriminant, model.sums, model.by_least != 0, scores)
    top, total = -np.inf, 0.0
    for score in scores:
        top = max(top, score)
    for c in range(len(p)):
        p[c] = (model.priors[c] + PRIOR_FLOOR) * math.exp(
            max(model.sharpness * (scores[c] - top), LEAST_ODDS)
        )
        total += p[c]
    for c in range(len(p)):
        p[c] /= total


def cover_votes(model: Learner, best: int, rival: int) -> tuple[I32, F64]:
    """For the row read last: the slots that cover it, and what each adds to the log odds of two
    classes by covering it."""
    discriminant = model.discriminant
    n_pairs = len(discriminant.norms)
    ys, weights = model.sums[:n_pairs], np.zeros(n_pairs + 1)
    for c, direction in (best, 1), (rival, -1):
        signs = (discriminant.pairs == c) @ [1, -1]
        if not model.by_least:
            weights[:-1] += direction * signs / max(discriminant.n_rivals[c], 1)
        elif signs.any():
            worst = np.where(signs, signs * ys, np.inf).argmin()
            weights[worst] += direction * signs[worst]
    weights[:-1] *= model.sharpness / discriminant.norms
    slots = model.cover.ids[: model.cover.size].astype(np.int32)
    return slots, discriminant.slopes[slots] * weights[discriminant.groups[slots]]


@tight
def _sharpen(model: Learner, y: int, weight: float) -> None:
    """One online Newton step on the log loss."""
    mean = square = 0.0
    for c in range(len(model.p)):
        mean += model.p[c] * model.scores[c]
        square += model.p[c] * model.scores[c] ** 2
    model.curvature += weight * max(square - mean * mean, 0.0) - model.curvature / MEMORY
    step = weight * (model.scores[y] - mean) / (model.curvature + 1)
    model.sharpness = min(max(model.sharpness + min(max(step, -0.5), 0.5), 0.0), SHARPEST)


@inline
def _is_best(scores: F64, y: int) -> int:
    rivals = 0
    for score in scores:
        rivals += score >= scores[y]
    return int(rivals == 1)


@tight
def _compare(model: Learner, y: int) -> None:
    class_scores(model.discriminant, model.sums, model.by_least == 0, model.other_scores)
    lead = _is_best(model.scores, y) - _is_best(model.other_scores, y)
    rate = 1 / min(max(model.ring.rows, 64), MEMORY)
    model.least_lead += rate * ((lead if model.by_least else -lead) - model.least_lead)


@kernel
def observe(address: int, cells: F64x2, classes: I32, weights: F64, out: F64x2, what: int) -> None:
    """Answer each row into `out`, unless that is empty, then do `what` with its label."""
    model = opened(Learner, address)
    ring, pairs, hits, ids = model.ring, model.pairs, model.hits, model.cover.ids
    for i in range(len(cells)):
        _read(model, cells, i)
        for c in range(out.shape[1] if len(out) else 0):
            out[i, c] = model.p[c]
        if not what:
            continue
        y, weight = classes[i], weights[i]
        if what & COMPARE:
            _compare(model, y)
        if what & SHARPEN:
            _sharpen(model, y, weight)
        if what & COUNT:
            model.masses[y] += weight
            for k in range(model.cover.size):
                hits[ids[k], 0] += weight * (pairs[ids[k], 0] == y)
                hits[ids[k], 1] += weight * (pairs[ids[k], 1] == y)
        if what & KEEP:
            model.priors[y] += weight
            slot, raw = slot_of(ring, ring.rows), ring.rows & (len(ring.cells) - 1)
            for f in range(cells.shape[1]):
                ring.bins[slot, f], ring.cells[raw, f] = model.row[0, f], cells[i, f]
            ring.classes[slot], ring.weights[slot] = y, weight
            ring.rows += 1
