"""Where each bin lies for the neighbour votes, and how much each feature counts in a distance.

A feature first counts by how much the rectangles use it. That is only a guess, which labelled rows
then correct: neighbourhood components analysis (Goldberger, Roweis, Hinton and Salakhutdinov, 2004)
stretches the axes along which a row's wrong neighbours are further off than its right ones.
"""

from typing import Any

import numpy as np

from sdstream.native.floats import exp, padded
from sdstream.native.jit import inline, tight
from sdstream.native.state import F32, F64, I32, U8, Float, State, aligned
from sdstream.native.vectors import convert, equal, load, only, smallest, square_roots, store, total
from sdstream.rectangles.recut import GOLDEN
from sdstream.sd.core import Change, Core
from sdstream.sd.window import MIDDLE, TAGS, TILE, Query, Window, squared_gaps

MOST_AXES = 64
PER_DEVIATION = 42  # so that three standard deviations fit on each side of a byte's middle
IN_USE = 0.16  # the relevance, against the greatest, from which a feature earns its bytes
RELEVANCE_POWER = 0.75

FLOOR = 0.05  # every class's vote starts from this
SOFTENING = 10  # added to the least distance, so that a duplicate does not silence all others
SHARPNESS = 10  # how fast a voter's weight falls with its distance

RATE = 0.04
EARLY_RATE, EARLY_ROWS = 0.2, 2_000  # added for a new concept, and halved after that many rows
LONGEST_STEP = 0.5
LEAVES = 2  # the nearest, whose rows a step looks at; six were no better
MOST_STRETCH = 10  # either way, since an axis that shrinks to nothing could not grow back


class Metric(State):
    features: I32  # the column of each axis
    places: U8  # per line, the bin's coordinate
    stretches: F64  # per column, what has been learned of its weight, as of the last recut
    pending: F32  # per axis, the square of what has been learned since


class Slopes(State):
    """Room for one step."""

    distances: F32
    gradient: F32
    spread: F32


def make_slopes() -> Slopes:
    gradient, spread = aligned((2, MOST_AXES), np.float32)
    return Slopes(distances=aligned(LEAVES * TILE, np.float32), gradient=gradient, spread=spread)


def next_metric(old: Metric, core: Core, change: Change) -> Metric:
    """A number's place is half its value and half its rank."""
    stretches = np.append(old.stretches, 1.0)  # so that -1 picks a new column's
    logs = np.log(old.pending, dtype=np.float64) / 2
    stretches[old.features] *= np.exp(logs - logs.sum() / max(len(logs), 1))
    stretches = stretches[change.kept].clip(1 / MOST_STRETCH, MOST_STRETCH)
    relevance = change.relevance / change.relevance.max(initial=1e-30)
    # Fewer features leave room for more rows.
    n_axes = min(padded(int(np.count_nonzero(relevance > IN_USE)), 16), MOST_AXES)
    features = np.argsort(-relevance, kind="stable")[:n_axes].astype(np.int32)
    weights = np.zeros(len(relevance))
    weights[features] = (relevance**RELEVANCE_POWER * stretches)[features]
    weights *= PER_DEVIATION / weights.max(initial=1e-30)

    bins = core.bins
    owners = np.repeat(np.arange(len(bins.numbers)), np.diff(bins.first))
    b, numbers = np.arange(len(owners)) - bins.first[owners], bins.numbers[owners]
    with np.errstate(all="ignore"):
        standard = np.nan_to_num((bins.middles - core.centres[owners]) * core.scales[owners])
    place = standard.clip(-3, 3) * 0.5 + ((b - 0.5) / numbers - 0.5) * 3**0.5
    place = np.where(b > numbers, (b * GOLDEN % 1 - 0.5) * 5, place * (b > 0))
    return Metric(
        features=features,
        places=(MIDDLE + place * weights[owners]).round().astype(np.uint8),
        stretches=stretches,
        pending=np.ones(len(features), np.float32),
    )


@inline
def forget(metric: Metric) -> None:
    """Go back to the first guess at the next recut."""
    for f in range(len(metric.stretches)):
        metric.stretches[f] = 1
    for axis in range(len(metric.pending)):
        metric.pending[axis] = 1


@inline
def rate_at(age: int) -> float:
    return RATE + EARLY_RATE * EARLY_ROWS / (EARLY_ROWS + age)


@inline
def voter_weights(distances: Any, least: Float, sharpness: Float) -> Any:
    """A voter counts for less the further it is behind the nearest of all."""
    return exp((least - distances) * (sharpness / (least + SOFTENING)))


@tight
def adapt(
    metric: Metric, window: Window, query: Query, room: Slopes, y: int, n_classes: int, rate: float
) -> None:
    """One gradient step on the log of the share of the vote that goes to the query's class y."""
    pending, n_leaves, least = metric.pending, min(LEAVES, query.n_probed), np.float32(np.inf)
    for k in range(n_leaves):
        is_empty = load(window.keys, TILE * query.probed[k], 64) >> 31
        squares = convert(is_empty, np.float32) * 1e12 + 1.0
        for axis in range(len(pending)):
            squares += squared_gaps(window, query, query.probed[k], axis) * (pending[axis] / 2)
        store(room.distances, TILE * k, square_roots(squares))
        least = min(least, smallest(square_roots(squares)))

    right, every = FLOOR, FLOOR * n_classes
    for k in range(n_leaves):
        weights = voter_weights(load(room.distances, TILE * k, 64), least, SHARPNESS)
        right += total(only(weights, _of_class(window, query.probed[k], y)))
        every += total(weights)

    gradient, spread = room.gradient, room.spread
    for axis in range(len(pending)):
        gradient[axis] = spread[axis] = 0
    for k in range(n_leaves):
        distances = load(room.distances, TILE * k, 64)
        weights = voter_weights(distances, least, SHARPNESS)
        pulls = only(weights, _of_class(window, query.probed[k], y)) * (1 / right)
        slopes = (weights * (1 / every) - pulls) / distances * (SHARPNESS / (least + SOFTENING) / 4)
        for axis in range(len(pending)):
            squares = squared_gaps(window, query, query.probed[k], axis) * pending[axis]
            gradient[axis] += total(slopes * squares)
            spread[axis] += total(weights * squares)

    # Only the axes' ratios matter, so the part that stretches them all alike is taken out.
    common, whole = 0.0, 1e-20
    for axis in range(len(pending)):
        common, whole = common + gradient[axis], whole + spread[axis]
    for axis in range(len(pending) if least < 1e6 else 0):
        step = rate * (gradient[axis] - common * spread[axis] / whole)
        moved = pending[axis] * np.exp(min(max(step, -LONGEST_STEP), LONGEST_STEP))
        pending[axis] = min(max(moved, 1 / MOST_STRETCH**2), MOST_STRETCH**2)


@inline
def _of_class(window: Window, tile: int, y: int) -> np.uint64:
    return np.uint64(equal(load(window.keys, TILE * tile, 64) & TAGS, y))
