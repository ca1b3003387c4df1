"""Votes from nearby rows, for the smooth problems on which rectangles are coarse.

The last rows are dealt into 64 blocks, and the nearest row of each block votes: Devroye's
sequential rule, with a block in each lane of a vector. Coordinates are bytes, so a distance is
the two rows' lengths and an integer dot product.
"""

import numpy as np

from sdstream.native.bits import lowest_bit
from sdstream.native.floats import LANES, exp, log, padded
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import F4, F8, I1, I4, U1, State, U1x2, U1x3, aligned, opened
from sdstream.native.vectors import (
    add_byte_products,
    convert,
    less,
    load,
    minimum,
    smallest,
    square_roots,
    store,
    zeros,
)
from sdstream.rectangles.bins import Bins
from sdstream.rectangles.linear import Linear
from sdstream.rectangles.mix import N_NEIGHBOUR_VOTES
from sdstream.rectangles.recut import power_of_two
from sdstream.rectangles.ring import Ring, slot_of

MOST_FEATURES = 64
MOST_TILES = 256  # a tile's age shares a 32-bit word with a distance
TILES = 4, 16, MOST_TILES  # that each vote looks back over
SHARPNESS = 4, 6, 13

_NO_ROW = 1 << 22  # as a length; more than any distance


class Window(State):
    features: I4  # those that distances are measured on
    places: U1  # per line, the bin's coordinate, with 128 in the middle
    tiles: U1x3  # (tile, group of four features, block and feature): 64 consecutive rows each
    lengths: I4  # per row, half its squared length


class Search(State):
    query: I1  # negated and centred on zero
    nearest: I4  # per vote and block: half the squared distance, times 256, plus the tile's age
    weights: F4


def make_search(window: Window) -> Search:
    return Search(
        query=aligned(4 * window.tiles.shape[1], np.int8),
        nearest=aligned(64 * N_NEIGHBOUR_VOTES, np.int32),
        weights=aligned(64, np.float32),
    )


def choose_places(bins: Bins, linear: Linear, relevance: F8) -> tuple[I4, U1]:
    """A number's place is half its value and half its rank. Features in use count for more."""
    owners = np.repeat(np.arange(len(bins.numbers)), np.diff(bins.first))
    b, numbers = np.arange(len(owners)) - bins.first[owners], bins.numbers[owners]
    with np.errstate(all="ignore"):
        standard = np.nan_to_num((bins.middles - linear.centres[owners]) * linear.scales[owners])
    place = standard.clip(-3, 3) * 0.5 + ((b - 0.5) / numbers - 0.5) * 3**0.5
    place = np.where(b > numbers, (b * 0.618034 % 1 - 0.5) * 5, place * (b > 0))
    weights = np.sqrt(relevance / relevance.max(initial=1e-30))
    # Fewer features leave room for more rows.
    n_features = min(padded(int(np.count_nonzero(weights > 0.4)), 16), MOST_FEATURES)
    features = np.argsort(-relevance, kind="stable")[:n_features]
    return features.astype(np.int32), (128 + 42 * place * weights[owners]).round().astype(np.uint8)


def make_window(features: I4, places: U1, bins: Bins, ring: Ring, n_bytes: int) -> Window:
    most = min(max(n_bytes // (64 * max(len(features), 16)), TILES[0]), MOST_TILES)
    n_tiles = power_of_two(max(len(ring.classes) // 64, 1), most) if n_bytes else 0
    window = Window(
        features=features,
        places=places,
        tiles=aligned((n_tiles, padded(len(features), 4) // 4, 256), np.uint8),
        lengths=aligned(64 * n_tiles, np.int32),
    )
    _refill(window.address, bins.address, ring.address)
    return window


@kernel
def _refill(window_address: int, bins_address: int, ring_address: int) -> None:
    window, ring = opened(Window, window_address), opened(Ring, ring_address)
    for row in range(max(ring.rows - len(window.lengths), 0), ring.rows):
        remember(window, opened(Bins, bins_address), ring, row)


@tight
def remember(window: Window, bins: Bins, ring: Ring, row: int) -> None:
    if not len(window.tiles):
        return
    here, slot, length = row & (len(window.lengths) - 1), slot_of(ring, row), 1
    tile, features, places = window.tiles[here >> 6], window.features, window.places
    for k in range(len(features)):
        f = np.uint64(features[k])
        place = places[np.uint64(bins.first[f] + ring.bins[slot, f])]
        tile[np.uint64(k >> 2), np.uint64(4 * (row & 63) + (k & 3))] = place
        length += (place - 128) ** 2
    if row & 63 == 0:
        store(window.lengths, here, zeros(np.int32, 64) + _NO_ROW)
    window.lengths[here] = length >> 1


@tight
def neighbour_votes(
    window: Window, bins: Bins, ring: Ring, row: U1x2, search: Search, scores: F4, stride: int
) -> None:
    """Write the votes' scores `stride` apart, from that of the latest rows to that of all."""
    tiles, lengths, query, features = window.tiles, window.lengths, search.query, window.features
    length, shift = 1, 0
    for k in range(len(features)):
        f = np.uint64(features[k])
        place = window.places[np.uint64(bins.first[f] + row[0, f])] - 128
        query[k], length, shift = -place, length + place * place, shift + 128 * place

    newest, n_groups = (ring.rows - 1) >> 6, tiles.shape[1]
    n_tiles = min(len(tiles), newest - (ring.oldest >> 6) + 1)
    best, age = zeros(np.int32, 64) + (_NO_ROW << 8), 0
    for vote in range(N_NEIGHBOUR_VOTES):
        while age < min(TILES[vote], n_tiles):
            tile = (newest - age) & (len(tiles) - 1)
            distance = load(lengths, 64 * tile, 64)
            for g in range(n_groups):
                rows = load(tiles, 256 * (tile * n_groups + g), 256)
                distance = add_byte_products(distance, rows, load(query, 4 * g, 4))
            best = minimum(best, (distance << 8) + (((length >> 1) + shift << 8) + age))
            age += 1
        store(search.nearest, 64 * vote, best)
    least = np.sqrt(np.float32(smallest(best) >> 8))
    for vote in range(N_NEIGHBOUR_VOTES):
        _vote(ring, search, vote, least, scores, stride)


@inline
def _vote(ring: Ring, search: Search, vote: int, least: float, scores: F4, stride: int) -> None:
    """Each block's nearest row votes, less the further it is behind the nearest of all."""
    start, nearest, weights = vote * stride, search.nearest, search.weights
    for c in range(0, stride, LANES):
        store(scores, start + c, zeros(np.float32, LANES) + 0.1)
    sharpness = SHARPNESS[vote] / (least + 10)
    for block in range(0, 64, 16):
        distance = square_roots(convert(load(nearest, 64 * vote + block, 16) >> 8, np.float32))
        store(weights, block, exp((least - distance) * sharpness))
    voters = less(0.02, load(weights, 0, 64)) & less(load(nearest, 64 * vote, 64), _NO_ROW << 7)
    newest = (ring.rows - 1) >> 6
    while voters:
        block = lowest_bit(voters)
        voters &= voters - np.uint64(1)
        slot = slot_of(ring, 64 * (newest - (nearest[64 * vote + block] & 255)) + block)
        scores[np.uint64(start + ring.classes[slot])] += weights[block] * ring.weights[slot]
    for c in range(0, stride, LANES):
        store(scores, start + c, log(load(scores, start + c, LANES)))
