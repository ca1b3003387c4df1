"""The distance scan, with one vector lane for each point of a tile.

A lane adds its terms in column order, so a distance has the same bits whichever loop found it.
"""

import numpy as np

from sdstream.devroye.points import TILE, held, held_tiles
from sdstream.devroye.space import MISSING, Space
from sdstream.native.jit import inline, kernel
from sdstream.native.state import opened
from sdstream.native.vectors import (
    convert,
    load,
    maximum,
    minimum,
    multiply_add,
    store,
    view,
    where_less,
    zeros,
)


@inline
def _four_plain(space: Space, tile: int, q: int) -> None:
    """Four queries at once, where they and the points hold a number for every feature."""
    places, queries, out = space.places[tile], space.queries, space.distances
    a = b = c = d = zeros(np.float32, TILE)
    for column in range(space.n_features):
        points = load(places, column * TILE, TILE)
        gap = points - queries[q, column]
        a = multiply_add(gap, gap, a)
        gap = points - queries[q + 1, column]
        b = multiply_add(gap, gap, b)
        gap = points - queries[q + 2, column]
        c = multiply_add(gap, gap, c)
        gap = points - queries[q + 3, column]
        d = multiply_add(gap, gap, d)
    for i, total in enumerate((a, b, c, d)):
        store(out[q + i], tile * TILE, total)


@inline
def _one(space: Space, tile: int, q: int, euclidean: bool) -> None:
    """Any query. It reads only the columns that the query holds, so a sparse row is cheap."""
    places, mismatch = space.places[tile], np.float32(space.mismatch)
    total, shared = zeros(np.float32, TILE), zeros(np.uint32, TILE)
    for column in space.columns[q, : space.n_columns[q]]:
        points = load(places, column * TILE, TILE)
        codes, query = view(points, np.uint32), space.queries[q, column]
        if query == query:
            gap = view(view(points - query, np.uint32) & 0x7FFF_FFFF, np.float32)
            gap = where_less(gap, np.inf, gap, mismatch)
        else:
            unequal = minimum(codes ^ space.query_codes[q, column], 1)
            gap = convert(unequal, np.float32) * mismatch
        total = multiply_add(gap, gap, total) if euclidean else maximum(gap, total)
        shared += minimum(codes ^ MISSING, 1)
    # Each feature that only the point holds is one more mismatch.
    extra = load(space.present, tile * TILE, TILE) - convert(shared, np.float32)
    if euclidean:
        total = multiply_add(extra, mismatch * mismatch, total)
    else:
        total = maximum(total, minimum(extra, 1) * mismatch)
    store(space.distances[q], tile * TILE, total)


@kernel
def scan(address: int, n_queries: int, euclidean: bool) -> None:
    """Measure from the first queries to every point: squared distance, or the largest gap."""
    space = opened(Space, address)
    points, queries = space.points, space.queries
    plain = euclidean and space.plain_since <= points.seen - held(points)
    for q in range(n_queries):
        n = 0
        for column in range(space.n_features):
            space.columns[q, n] = column
            n += space.query_codes[q, column] != MISSING
            plain &= queries[q, column] == queries[q, column]
        space.n_columns[q] = n
    n_plain = n_queries // 4 * 4 if plain else 0
    for tile in range(held_tiles(points)):
        for q in range(0, n_plain, 4):
            _four_plain(space, tile, q)
        for q in range(n_plain, n_queries):
            _one(space, tile, q, euclidean)
    for q in range(n_queries):
        for slot in range(held(points), held_tiles(points) * TILE):
            space.distances[q, slot] = np.inf
