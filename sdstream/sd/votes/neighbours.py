"""Votes from nearby rows, for the smooth problems on which rectangles are coarse.

The last rows are dealt into 64 blocks, and the nearest row of each block votes: Devroye's
sequential rule, with a block in each lane of a vector. Coordinates are bytes, so a distance is
the two rows' lengths and an integer dot product.
"""

import numpy as np

from sdstream.native.bits import lowest_bit
from sdstream.native.floats import LANES, exp, log, padded
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import F32, F64, I8, I32, U8, U32, State, U8x2, U8x3, aligned, opened
from sdstream.native.vectors import (
    add_byte_products,
    convert,
    equal,
    less,
    load,
    minimum,
    only,
    smallest,
    square_roots,
    store,
    total,
    zeros,
)
from sdstream.rectangles.bins import Bins
from sdstream.rectangles.recut import power_of_two
from sdstream.rectangles.ring import Ring, slot_of
from sdstream.sd.mix import N_NEIGHBOUR_VOTES
from sdstream.sd.votes.linear import Linear

MOST_FEATURES = 64
MOST_TILES = 256
TILES = 4, 16, MOST_TILES  # that each vote looks back over
SHARPNESS = 4, 6, 13
FLOOR = 0.1  # every class's vote starts from this

# A row's key is half its squared distance, and below that its class, so that the least key
# names the nearest row's class.
CLASS_BITS = 10
_NO_ROW = 1 << 31  # more than any key


class Window(State):
    features: I32  # those that distances are measured on
    places: U8  # per line, the bin's coordinate, with 128 in the middle
    tiles: U8x3  # (tile, group of four features, block and feature): 64 consecutive rows each
    keys: U32  # per row, its key from the middle


class Search(State):
    query: I8  # negated and centred on zero
    nearest: U32  # per vote and block, the least key
    weights: F32


def make_search(window: Window) -> Search:
    return Search(
        query=aligned(4 * window.tiles.shape[1], np.int8),
        nearest=aligned(64 * N_NEIGHBOUR_VOTES, np.uint32),
        weights=aligned(64, np.float32),
    )


def choose_places(bins: Bins, linear: Linear, relevance: F64) -> tuple[I32, U8]:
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


def make_window(features: I32, places: U8, bins: Bins, ring: Ring, n_bytes: int) -> Window:
    most = min(max(n_bytes // (64 * max(len(features), 16)), TILES[0]), MOST_TILES)
    n_tiles = power_of_two(max(len(ring.classes) // 64, 1), most) if n_bytes else 0
    window = Window(
        features=features,
        places=places,
        tiles=aligned((n_tiles, padded(len(features), 4) // 4, 256), np.uint8),
        keys=aligned(64 * n_tiles, np.uint32),
    )
    _refill(window.address, bins.address, ring.address)
    return window


@kernel
def _refill(window_address: int, bins_address: int, ring_address: int) -> None:
    window, ring = opened(Window, window_address), opened(Ring, ring_address)
    for row in range(max(ring.rows - len(window.keys), 0), ring.rows):
        remember(window, opened(Bins, bins_address), ring, row)


@tight
def remember(window: Window, bins: Bins, ring: Ring, row: int) -> None:
    if not len(window.tiles):
        return
    here, slot, length = row & (len(window.keys) - 1), slot_of(ring, row), 1
    tile, features, places = window.tiles[here >> 6], window.features, window.places
    for k in range(len(features)):
        f = np.uint64(features[k])
        place = places[np.uint64(bins.first[f] + ring.bins[slot, f])]
        tile[np.uint64(k >> 2), np.uint64(4 * (row & 63) + (k & 3))] = place
        length += (place - 128) ** 2
    if row & 63 == 0:
        store(window.keys, here, zeros(np.uint32, 64) + _NO_ROW)
    # A light row takes part that much less often.
    if (row * 0x9E3779B1 & 0xFFFF) < ring.weights[slot] * 0x10000:
        window.keys[here] = (length >> 1 << CLASS_BITS) + ring.classes[slot]


@tight
def neighbour_votes(
    window: Window, bins: Bins, ring: Ring, row: U8x2, search: Search, scores: F32, n_classes: int
) -> None:
    """Write a padded row of scores for each vote, from that of the latest rows to that of all."""
    tiles, keys, query, features = window.tiles, window.keys, search.query, window.features
    length, shift = 1, 0
    for k in range(len(features)):
        f = np.uint64(features[k])
        place = window.places[np.uint64(bins.first[f] + row[0, f])] - 128
        query[k], length, shift = -place, length + place * place, shift + 128 * place

    newest, n_groups = (ring.rows - 1) >> 6, tiles.shape[1]
    n_tiles = min(len(tiles), newest - (ring.oldest >> 6) + 1)
    best, age, start = (
        zeros(np.uint32, 64) + _NO_ROW,
        0,
        zeros(np.uint32, 64) + ((length >> 1) + shift),
    )
    for vote in range(N_NEIGHBOUR_VOTES):
        while age < min(TILES[vote], n_tiles):
            tile, products = (newest - age) & (len(tiles) - 1), start
            for g in range(n_groups):
                rows = load(tiles, 256 * (tile * n_groups + g), 256)
                products = add_byte_products(products, rows, load(query, 4 * g, 4))
            key = load(keys, 64 * tile, 64)
            best = minimum(best, (key + (products << CLASS_BITS)) | (key & _NO_ROW))
            age += 1
        store(search.nearest, 64 * vote, best)
    least = np.sqrt(np.float32(smallest(best) >> CLASS_BITS))
    for vote in range(N_NEIGHBOUR_VOTES):
        _vote(search, vote, least, scores, n_classes)


@inline
def _vote(search: Search, vote: int, least: float, scores: F32, n_classes: int) -> None:
    """Each block's nearest row votes, less the further it is behind the nearest of all."""
    keys, stride = load(search.nearest, 64 * vote, 64), (n_classes + LANES - 1) & -LANES
    distances = square_roots(convert(keys >> CLASS_BITS, np.float32))
    weights = exp((least - distances) * (SHARPNESS[vote] / (least + 10)))
    voters = less(0.02, weights) & less(keys, _NO_ROW)
    start, classes = vote * stride, keys & ((1 << CLASS_BITS) - 1)
    for c in range(0, stride, LANES):
        store(scores, start + c, zeros(np.float32, LANES) + FLOOR)
    if n_classes <= LANES:
        for c in range(n_classes):
            scores[start + c] = total(only(weights, voters & equal(classes, c))) + FLOOR
    else:
        store(search.weights, 0, weights)
        while voters:
            block = lowest_bit(voters)
            voters &= voters - np.uint64(1)
            c = search.nearest[np.uint64(64 * vote + block)] & ((1 << CLASS_BITS) - 1)
            scores[np.uint64(start + c)] += search.weights[np.uint64(block)]
    for c in range(0, stride, LANES):
        store(scores, start + c, log(load(scores, start + c, LANES)))
