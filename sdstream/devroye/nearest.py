"""Find the k nearest points without sorting. Points at the same distance share their votes."""

import math

import numpy as np

from sdstream.devroye.points import TILE, UNLIMITED, held, held_tiles
from sdstream.devroye.space import Space, enlist
from sdstream.estimator.settings import whole
from sdstream.native.jit import kernel, tight
from sdstream.native.state import F64, I32, opened

ROOT_FACTORS = (1.5, 1 / 2, 1 / 6, 1 / 18, 1 / 54)  # k is one of these times the root of n
FINITE = 0x7F7F_FFFF  # the key of the largest float32


def check_k(k: int | None) -> int | None:
    return None if k is None else whole("k", k, 1, UNLIMITED)


def how_many(k: int | None, factor: float, n: int) -> int:
    return min(k or math.ceil(factor * math.sqrt(n)), n)


@tight
def _count_up_to(keys: I32, bound: int) -> int:
    count, limit = np.int32(0), np.int32(bound)
    for i in range(len(keys)):
        count = np.int32(count + (keys[i] <= limit))
    return int(count)


@tight
def _kth_least(keys: I32, k: int) -> int:
    """By bisection on the value: each step is a vectorised count with no branch to mispredict."""
    low, high = 0, FINITE
    while low < high:
        middle = (low + high) // 2
        if _count_up_to(keys, middle) >= k:
            high = middle
        else:
            low = middle + 1
    return low


@kernel
def elect_nearest(address: int, query: int, k: int) -> float:
    """Give each of the k nearest points one vote. Returns the distance of the kth."""
    space = opened(Space, address)
    keys, scratch, voters = space.keys[query], space.scratch, space.voters
    # Fold the keys into a few times k minima. The kth of those is a bound that few points pass.
    n_folded = min(1 + 2 * k // TILE, held_tiles(space.points)) * TILE
    for i in range(n_folded):
        scratch[i] = keys[i]
    for start in range(n_folded, held(space.points), n_folded):
        part = keys[start : min(start + n_folded, held(space.points))]
        for i in range(len(part)):
            scratch[i] = min(scratch[i], part[i])
    n = enlist(space, keys, _kth_least(scratch[:n_folded], k))
    radius = _kth_least(scratch[:n], k)
    inside = _count_up_to(scratch[:n], radius - 1)
    share = (k - inside) / (_count_up_to(scratch[:n], radius) - inside)
    kept = edge = 0
    for i in range(n):
        key = scratch[i]
        edge = voters[i] if key == radius else edge
        voters[kept], scratch[kept] = voters[i], key
        space.votes[kept] = 1.0 if key < radius else share
        kept += key <= radius
    space.n_voters = kept
    return float(space.distances[query, edge])


@kernel
def vote_by_order(address: int, running_sums: F64) -> None:
    """After `elect_nearest`, give the ith nearest `running_sums[i] - running_sums[i - 1]`."""
    space = opened(Space, address)
    keys, k = space.scratch[: space.n_voters], len(running_sums) - 1
    radius = _kth_least(keys, k)
    inside = _count_up_to(keys, radius - 1)
    for i in range(len(keys)):
        first, last = inside, len(keys)
        if keys[i] < radius:
            first, last = _count_up_to(keys, keys[i] - 1), _count_up_to(keys, keys[i])
        space.votes[i] = (running_sums[min(last, k)] - running_sums[first]) / (last - first)
