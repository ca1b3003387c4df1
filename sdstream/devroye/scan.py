"""The distance scan, with one vector lane for each point of a tile.

A lane adds its terms in column order, so a distance has the same bits whichever loop found it.
"""

from concurrent.futures import ThreadPoolExecutor

import numba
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

THREAD_CELLS = 8_000_000  # about 0.2 ms of work, which repays starting a thread


def scan(space: Space, n_queries: int, euclidean: bool = True) -> None:
    """Measure from the first queries to every point: squared distance, or the largest gap."""
    n_parts = _prepare(space.address, n_queries) // THREAD_CELLS
    if n_parts < 2:
        _scan_part(space.address, n_queries, euclidean, 0, 1)
        return
    n_parts = min(n_parts, numba.config.NUMBA_NUM_THREADS)
    with ThreadPoolExecutor(n_parts) as pool:  # a lasting pool would not survive a fork
        for part in range(1, n_parts):
            pool.submit(_scan_part, space.address, n_queries, euclidean, part, n_parts)
        _scan_part(space.address, n_queries, euclidean, 0, n_parts)


@inline
def _one_plain(space: Space, tile: int, q: int) -> None:
    """One query, where it and the points hold a number for every feature."""
    places, total = space.places[tile], zeros(np.float32, TILE)
    for column in range(space.n_features):
        gap = load(places, column * TILE, TILE) - space.queries[q, column]
        total = multiply_add(gap, gap, total)
    store(space.distances[q], tile * TILE, total)


@inline
def _four_plain(space: Space, tile: int, q: int) -> None:
    """Four plain queries at once, so that each point is loaded a quarter as often."""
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
def _prepare(address: int, n_queries: int) -> int:
    """List the columns that each query holds, and return how many cells the scan will read."""
    space = opened(Space, address)
    points, queries = space.points, space.queries
    plain, n_columns = space.plain_since <= points.seen - held(points), 0
    for q in range(n_queries):
        n = 0
        for column in range(space.n_features):
            space.columns[q, n] = column
            n += space.query_codes[q, column] != MISSING
            plain &= queries[q, column] == queries[q, column]
        space.n_columns[q] = n
        n_columns += n
    space.is_plain = plain
    return n_columns * held(points)


@kernel
def _scan_part(address: int, n_queries: int, euclidean: bool, part: int, n_parts: int) -> None:
    space = opened(Space, address)
    plain, n_tiles = euclidean and space.is_plain != 0, held_tiles(space.points)
    n_fours = n_queries // 4 if plain else 0
    for tile in range(n_tiles * part // n_parts, n_tiles * (part + 1) // n_parts):
        for four in range(n_fours):
            _four_plain(space, tile, 4 * four)
        for q in range(4 * n_fours, n_queries):
            if plain:
                _one_plain(space, tile, q)
            else:
                _one(space, tile, q, euclidean)
    for q in range(n_queries if part == n_parts - 1 else 0):
        for slot in range(held(space.points), n_tiles * TILE):
            space.distances[q, slot] = np.inf
