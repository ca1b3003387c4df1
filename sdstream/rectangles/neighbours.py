"""Two votes from nearby rows, for the smooth problems on which rectangles are coarse.

The last rows are dealt into 64 blocks, and the nearest row of each block votes: Devroye's
sequential rule, with a block in each lane of a vector.
"""

import numpy as np

from sdstream.native.bits import lowest_bit
from sdstream.native.floats import LANES, exp, log
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import F4, F8, I4, U1, U2, State, U1x2, U1x3, opened
from sdstream.native.vectors import (
    convert,
    less,
    load,
    maximum,
    minimum,
    positions,
    saturating_add,
    smallest,
    store,
    where_less,
    zeros,
)
from sdstream.rectangles.bins import Bins
from sdstream.rectangles.ring import Ring, slot_of

FAR = 0xFFFF


class Window(State):
    features: I4  # those that distances are measured on, in groups of four
    places: U1  # per line, the bin's coordinate
    tiles: U1x3  # (tile, feature, block): the coordinates of 64 consecutive rows
    k: F8


@inline
def remember(window: Window, bins: Bins, ring: Ring, row: int) -> None:
    tile, slot = window.tiles[(row >> 6) & (len(window.tiles) - 1)], slot_of(ring, row)
    for k in range(len(window.features)):
        f = np.uint64(window.features[k])
        tile[k, row & 63] = window.places[np.uint64(bins.first[f] + ring.bins[slot, f])]


@kernel
def refill(window_address: int, bins_address: int, ring_address: int) -> None:
    window, ring = opened(Window, window_address), opened(Ring, ring_address)
    for row in range(max(ring.rows - 64 * len(window.tiles), 0), ring.rows):
        remember(window, opened(Bins, bins_address), ring, row)


@tight
def neighbour_votes(
    window: Window,
    bins: Bins,
    ring: Ring,
    row: U1x2,
    query: U1,
    nearest: U2,
    scores: F4,
    start: int,
    stride: int,
) -> None:
    """Write two votes' scores from `start`: that of the latest rows, then that of all."""
    tiles, n_features = window.tiles, len(window.features)
    for k in range(n_features):
        f = np.uint64(window.features[k])
        place = window.places[np.uint64(bins.first[f] + row[0, f])]
        store(query, 64 * k, zeros(np.uint8, 64) + place)

    newest = (ring.rows - 1) >> 6
    n_tiles = min(len(tiles), newest - (ring.oldest >> 6) + 1)
    best, age = zeros(np.uint16, 64) + FAR, zeros(np.uint16, 64)
    # The newest tile's later blocks still hold rows from a lap ago.
    unfilled = where_less(positions(np.uint16, 64), ring.rows - 64 * newest, 0, FAR)
    t = 0
    for vote in range(2):
        while t < (n_tiles if vote else min(int(window.k[20]), n_tiles)):
            here = ((newest - t) & (len(tiles) - 1)) * n_features * 64
            distance = unfilled
            for k in range(0, 64 * n_features, 256):
                a = saturating_add(_gap(tiles, here, query, k), _gap(tiles, here, query, k + 64))
                b = saturating_add(
                    _gap(tiles, here, query, k + 128), _gap(tiles, here, query, k + 192)
                )
                distance = saturating_add(distance, convert(saturating_add(a, b), np.uint16))
            age = where_less(distance, best, t, age)
            best, unfilled = minimum(best, distance), zeros(np.uint16, 64)
            t += 1
        store(nearest, 0, best)
        store(nearest, 64, age)
        _vote(
            ring,
            nearest,
            smallest(best),
            scores,
            start + vote * stride,
            stride,
            window.k[21 + vote],
            window.k[23 + vote],
            window.k[25],
            window.k[26],
        )


@inline
def _gap(tiles: U1x3, here: int, query: U1, k: int) -> object:
    a, b = load(tiles, here + k, 64), load(query, k, 64)
    return maximum(a, b) - minimum(a, b)


@tight
def _vote(
    ring: Ring,
    nearest: U2,
    least: int,
    scores: F4,
    start: int,
    n: int,
    sharp: float,
    floor: float,
    soft: float,
    aging: float,
) -> None:
    """Each block's nearest row votes, less the further it is behind the nearest of all."""
    for c in range(0, n, LANES):
        store(scores, start + c, zeros(np.float32, LANES) + floor)
    weights = len(scores) - 64
    scale = sharp / (least + soft)
    for block in range(0, 64, 16):
        behind = convert(convert(load(nearest, block, 16) - least, np.int32), np.float32)
        store(scores, weights + block, exp(behind * -scale))
    voters = less(zeros(np.float32, 64) + 0.02, load(scores, weights, 64))
    newest = (ring.rows - 1) >> 6
    while voters:
        block = lowest_bit(voters)
        voters &= voters - np.uint64(1)
        slot = slot_of(ring, 64 * (newest - nearest[64 + block]) + block)
        scores[np.uint64(start + ring.classes[slot])] += (
            scores[weights + block] * ring.weights[slot]
        )
    for c in range(0, n, LANES):
        store(scores, start + c, log(load(scores, start + c, LANES)))
