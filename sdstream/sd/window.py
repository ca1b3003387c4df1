"""Remembered rows as points, laid out so that those near a query are found without reading all.

A *tile* holds 64 points, one in each lane of a vector. Coordinates are bytes, so a distance is the
two points' lengths and an integer dot product. The first tiles hold the latest rows in order. Every
row also goes to a *leaf*: a tile for one cell of a k-d tree, which splits when it is full or, once
the tiles have run out, drops its oldest row. The leaves' centres are points in tiles of their own,
and a search reads only the leaves whose centres are nearest.
"""

from typing import Any

import numpy as np

from sdstream.native.bits import lowest_bit, popcount
from sdstream.native.floats import padded
from sdstream.native.jit import inline, tight
from sdstream.native.state import I8, I32, I64, U8, U32, State, U8x2, U8x3, aligned
from sdstream.native.vectors import (
    add_byte_products,
    convert,
    equal,
    load,
    minimum,
    only,
    smallest,
    store,
    total,
    zeros,
)

TILE = 64
MIDDLE = 128  # of a coordinate
PROBES = 12  # leaves that a search reads; 8 cost 3% of log loss on letter, and 32 gained under 1%
RECENTRE = 16  # rows that a leaf takes before its centre is found again

# A point's key is half its squared distance, and below that a tag, which for a row is its class.
# So the least key names the nearest row's class.
TAG_BITS = 10
TAGS = (1 << TAG_BITS) - 1
NO_POINT = 1 << 31  # more than any key


class Window(State):
    tiles: U8x3  # (tile, group of four axes, lane and axis): the latest rows, centres, leaves
    words: U32  # the same memory, with a point's group in each word
    keys: U32  # per point, its key from the middle
    numbers: I32  # per point, how many were added before it
    size: int  # points added
    n_recent: int  # tiles of the latest rows; a power of two
    first_leaf: int  # its tile
    n_leaves: int
    taken: I64  # per leaf, the rows that it has been given
    # The split that made leaf n is node n. Its children are links 2n and 2n + 1, and the root is
    # link 0. A link is a node's number, or minus a leaf's.
    links: I32
    splits: U8x2  # per node, its axis and the greatest coordinate of its first child
    point: U8  # the one being stored
    moments: I32


class Query(State):
    point: I8  # negated and centred on zero
    offset: int  # its own part of every key
    probed: I32  # the tiles of the nearest leaves, nearest first
    n_probed: int


def make_window(n_axes: int, n_recent: int, n_leaves: int) -> Window:
    """It must be cleared before use."""
    n_groups, first_leaf = padded(n_axes, 4) // 4, n_recent + padded(n_leaves, TILE) // TILE
    tiles = aligned((first_leaf + n_leaves, n_groups, 4 * TILE), np.uint8)
    return Window(
        tiles=tiles,
        words=tiles.reshape(-1).view(np.uint32),
        keys=aligned(TILE * len(tiles), np.uint32),
        numbers=aligned(TILE * len(tiles), np.int32),
        n_recent=n_recent,
        first_leaf=first_leaf,
        taken=np.zeros(n_leaves, np.int64),
        links=np.zeros(2 * n_leaves, np.int32),
        splits=np.zeros((n_leaves, 2), np.uint8),
        point=aligned(4 * n_groups + 1, np.uint8, MIDDLE),
        moments=aligned(8, np.int32),
    )


def make_query(window: Window) -> Query:
    return Query(point=aligned(len(window.point), np.int8), probed=aligned(PROBES, np.int32))


@tight
def clear(window: Window) -> None:
    for tile in range(window.first_leaf + 1):
        _empty(window, tile)
    window.links[0], window.taken[0], window.n_leaves, window.size = 0, 0, 1, 0
    for axis in range(len(window.point)):
        window.point[axis] = MIDDLE
    _put(window, TILE * window.n_recent, 0)


@inline
def _empty(window: Window, tile: int) -> None:
    store(window.keys, TILE * tile, no_points())


@inline
def _group(window: Window, place: int, g: int) -> int:
    """The word that holds four coordinates of the point at this place."""
    return int(TILE * ((place >> 6) * window.tiles.shape[1] + g) + (place & 63))


@inline
def coordinate(window: Window, place: int, axis: int) -> int:
    return int(np.int64(window.words[_group(window, place, axis >> 2)]) >> 8 * (axis & 3) & 255)


@inline
def _put(window: Window, place: int, tag: int) -> None:
    """Store `window.point`. With a tag of NO_POINT it takes up room but is never found."""
    squares = zeros(np.int32, 4)
    for g in range(window.tiles.shape[1]):
        four = load(window.point, 4 * g, 4)
        store(window.tiles, 4 * _group(window, place, g), four)
        centred = convert(four, np.int32) - MIDDLE
        squares += centred * centred
    window.keys[place] = (total(squares) + 1) >> 1 << TAG_BITS | tag


@inline
def _descend(window: Window) -> int:
    """The link to the leaf whose cell holds `window.point`."""
    link, links, splits, point = 0, window.links, window.splits, window.point
    while links[np.uint64(link)] > 0:
        node = np.uint64(links[np.uint64(link)])
        link = 2 * int(np.int64(node)) + (point[splits[node, 0]] > splits[node, 1])
    return link


@tight
def add(window: Window, tag: int) -> None:
    """Store `window.point` as the latest."""
    number, place = window.size, window.size & (TILE * window.n_recent - 1)
    window.size += 1
    if place & 63 == 0:
        _empty(window, place >> 6)
    _put(window, place, tag)

    link = _descend(window)
    leaf = -window.links[link]
    place = TILE * (window.first_leaf + leaf) + (window.taken[leaf] & 63)
    _put(window, place, tag)
    window.numbers[place] = number
    window.taken[leaf] += 1
    if window.taken[leaf] % RECENTRE == 0:
        axis = _centre(window, leaf)
        if axis >= 0 and window.taken[leaf] >= TILE and window.n_leaves < len(window.taken):
            _split(window, link, axis)


@tight
def retag(window: Window, number: int, tag: int) -> None:
    """Give an earlier point, which is in `window.point`, another tag, wherever it is still held."""
    leaf = -window.links[_descend(window)]
    start = TILE * (window.first_leaf + leaf)
    for place in range(start, start + min(window.taken[leaf], TILE)):
        if window.numbers[place] == number:
            _put(window, place, tag)
    if ((window.size - 1) >> 6) - (number >> 6) < window.n_recent:
        _put(window, number & (TILE * window.n_recent - 1), tag)


@tight
def _centre(window: Window, leaf: int) -> int:
    """Store the leaf's centre and leave it in `window.point`. Returns its widest axis, or -1."""
    start, n, moments = (
        TILE * (window.first_leaf + leaf),
        min(window.taken[leaf], TILE),
        window.moments,
    )
    widest, most = -1, 0
    for g in range(window.tiles.shape[1]):
        sums = squares = zeros(np.int32, 4)
        for lane in range(n):
            four = convert(load(window.tiles, 4 * (_group(window, start, g) + lane), 4), np.int32)
            sums, squares = sums + four, squares + four * four
        store(moments, 0, sums)
        store(moments, 4, squares * n - sums * sums)
        for k in range(4):
            window.point[4 * g + k] = np.uint32(moments[k]) // np.uint32(n)
            if moments[4 + k] > most:
                widest, most = 4 * g + k, moments[4 + k]
    _put(window, TILE * window.n_recent + leaf, leaf >> 6)
    return widest


@tight
def _split(window: Window, link: int, axis: int) -> None:
    """Move the points beyond a full leaf's centre to a new leaf. Neither is left empty."""
    old, new, cut = -window.links[link], window.n_leaves, window.point[axis]
    window.n_leaves += 1
    window.splits[new, 0], window.splits[new, 1] = axis, cut
    window.links[link], window.links[2 * new], window.links[2 * new + 1] = new, -old, -new
    _empty(window, window.first_leaf + new)
    words, keys, numbers = window.words, window.keys, window.numbers
    start, n_moved = TILE * (window.first_leaf + old), 0
    for lane in range(TILE):
        source = start + lane
        is_moved = coordinate(window, source, axis) > cut
        target = start + (TILE * (new - old) + n_moved if is_moved else lane - n_moved)
        n_moved += is_moved
        for g in range(window.tiles.shape[1]):
            words[np.uint64(_group(window, target, g))] = words[
                np.uint64(_group(window, source, g))
            ]
        key, keys[source] = keys[source], NO_POINT
        keys[target], numbers[target] = key, numbers[source]
    window.taken[old], window.taken[new] = TILE - n_moved, n_moved
    _centre(window, old)
    _centre(window, new)


@inline
def no_points() -> Any:
    return zeros(np.uint32, 64) + NO_POINT


@inline
def scan(window: Window, query: Query, tile: int) -> Any:
    """The keys of a tile's points, from the query."""
    tiles, products = window.tiles, zeros(np.uint32, 64) + query.offset
    for g in range(tiles.shape[1]):
        points = load(tiles, 4 * TILE * (tile * tiles.shape[1] + g), 256)
        products = add_byte_products(products, points, load(query.point, 4 * g, 4))
    keys = load(window.keys, TILE * tile, 64)
    return (keys + (products << TAG_BITS)) | (keys & NO_POINT)


@tight
def probe(window: Window, query: Query) -> None:
    """Choose the leaves to read for `query.point`: the nearest few of each lane's nearest."""
    length = shift = 0
    for axis in range(4 * window.tiles.shape[1]):
        length += query.point[axis] * query.point[axis]
        shift -= MIDDLE * query.point[axis]
    query.offset = ((length + 1) >> 1) + shift
    nearest = no_points()
    for tile in range((window.n_leaves + TILE - 1) >> 6):
        nearest = minimum(nearest, scan(window, query, window.n_recent + tile))
    query.n_probed = min(PROBES, window.n_leaves)
    for k in range(query.n_probed):
        key = smallest(nearest)
        lane = lowest_bit(equal(nearest, key))
        query.probed[k] = window.first_leaf + TILE * (key & TAGS) + lane
        nearest |= only(no_points(), np.uint64(1) << np.uint64(lane))


@inline
def squared_gaps(window: Window, query: Query, tile: int, axis: int) -> Any:
    """Along one axis, between the query and each of a tile's points."""
    words = load(window.words, _group(window, TILE * tile, axis >> 2), 64)
    gaps = convert(words >> 8 * (axis & 3) & 255, np.float32) + (query.point[axis] - MIDDLE)
    return gaps * gaps


@tight
def mean_squared_gap(window: Window, query: Query, tag: int, axis: int) -> float:
    """Along one axis, to the points with this tag in the probed leaves; -1 if there is none."""
    squares, n = zeros(np.float32, 64), 0
    for k in range(query.n_probed):
        keys = load(window.keys, TILE * query.probed[k], 64)
        tagged = equal(keys & TAGS, tag) & equal(keys >> 31, 0)
        squares += only(squared_gaps(window, query, query.probed[k], axis), tagged)
        n += popcount(tagged)
    return total(squares) / n if n else -1.0
