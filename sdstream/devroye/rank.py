"""The nearest-neighbour rule on ranks, which no monotone change of an axis can affect."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sdstream.devroye.nearest import ROOT_FACTORS, check_k, elect_nearest, how_many
from sdstream.devroye.neighbours import NeighbourRule
from sdstream.devroye.points import TILE, held_tiles
from sdstream.devroye.rule import MAX_ROWS
from sdstream.devroye.scale import Scale, place_all
from sdstream.devroye.scan import scan
from sdstream.devroye.space import GROUP, SPARE, Space, code_of
from sdstream.inputs.batches import Floats
from sdstream.inputs.rows import Name
from sdstream.native.bits import popcount
from sdstream.native.jit import inline, kernel
from sdstream.native.state import F32, enlarged, opened
from sdstream.native.vectors import convert, equal, less, load, store, where_less


class RankKNNClassifier(NeighbourRule):
    """The k nearest rows vote, by the largest gap in rank over the columns (Olshen, Devroye).

    Ranks are exact at all times, and equal values share the mean of theirs. So answers stay the
    same to the bit under any strictly rising or falling map of a column. Unequal categories are
    half of the rows apart. Of rows with the same largest gap, those with the least sum of squared
    gaps come first. Learning a row costs about as much as answering one.

    Parameters
    ----------
    k, max_rows, balanced, categorical, time
        As for `KNNClassifier`.

    Examples
    --------
    >>> model = RankKNNClassifier(k=1)
    >>> for size, kind in [(1e-9, "small"), (1e-8, "small"), (1e-7, "large"), (1e30, "large")]:
    ...     model.learn_one({"size": size}, kind)
    >>> model.predict_one({"size": 1e-6})
    'large'
    """

    kind = "rank-knn"

    def __init__(
        self,
        k: int | None = None,
        max_rows: int | None = MAX_ROWS,
        balanced: bool = False,
        categorical: Sequence[Name] = (),
        time: Name | None = None,
    ) -> None:
        self.k = check_k(k)
        super().__init__((1.0,) if self.k else ROOT_FACTORS, max_rows, balanced, categorical, time)
        self._squares = np.zeros((GROUP, 0), np.float32)

    def _locate(self, cells: Floats) -> None:
        _rank(self._space.address, cells)

    def _measure(self, cells: Floats) -> None:
        space, n, held = self._space, len(cells), self._points.held
        space.mismatch = held / 2
        super()._measure(cells)
        self._squares[:n, :held] = space.distances[:n, :held]
        scan(space, n, euclidean=False)

    def _elect(self, query: int, smoothing: float) -> None:
        address, k = self._space.address, how_many(self.k, smoothing, self._points.held)
        radius = elect_nearest(address, query, k)
        if self._space.n_voters > k:
            _order_ties(address, query, radius, self._squares[query])
            elect_nearest(address, SPARE, k)

    def _distances(self) -> Floats:
        return self._space.distances[0, : self._points.held].astype(np.float64)

    def _add(self, row: Floats, number: int, weight: float) -> None:
        _shift_ranks(self._space.address, row)
        super()._add(row, number, weight)

    def _resize(self, rows: int) -> None:
        super()._resize(rows)
        self._squares = enlarged(self._squares, (GROUP, len(self._points.classes)))

    def _review(self) -> None:
        """Ranks are never out of date."""

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._place_all()

    def _renew(self) -> None:
        self._squares = np.zeros((GROUP, 0), np.float32)
        super()._renew()

    def _place_all(self) -> None:
        space, unscaled = self._space, Scale(is_identity=1)
        place_all(space.address, unscaled.address)  # for the categories
        for column in range(space.n_features):
            cells = self._points.cells[:, column]
            numbers = cells[~np.isnan(cells)]
            order = np.sort(numbers)
            ranks = (order.searchsorted(numbers, "left") + order.searchsorted(numbers, "right")) / 2
            space.places[:, column][~np.isnan(cells)] = ranks
        space.recount()


@kernel
def _rank(address: int, cells: Floats) -> None:
    space = opened(Space, address)
    stored = space.points.cells
    for q in range(len(cells)):
        for column in range(cells.shape[1]):
            cell = cells[q, column]
            if cell != cell:
                space.query_codes[q, column] = code_of(cell)
                continue
            halves = 0
            for tile in range(held_tiles(space.points)):
                lanes = load(stored[tile], column * TILE, TILE)
                halves += 2 * popcount(less(lanes, cell)) + popcount(equal(lanes, cell))
            space.queries[q, column] = halves / 2


@kernel
def _shift_ranks(address: int, row: Floats) -> None:
    """Correct every rank for `row` coming, and for the row that it will replace."""
    space = opened(Space, address)
    stored, slot = space.points.cells, space.points.seen % space.points.limit
    for column in range(stored.shape[1]):
        new, old = row[0, column], stored[slot // TILE, column, slot % TILE]
        for tile in range(held_tiles(space.points) if new == new or old == old else 0):
            for start in range(column * TILE, (column + 1) * TILE, 16):
                lanes = load(stored[tile], start, 16)
                change = convert(_above(lanes, new) - _above(lanes, old), np.float32)
                ranks = load(space.places[tile], start, 16)
                store(space.places[tile], start, where_less(ranks, np.inf, ranks + change, ranks))


@inline
def _above(lanes: Any, cell: float) -> Any:
    """For numbers in `lanes`: 1 above `cell`, 1/2 at it, and 0 below it or if it is no number."""
    level = where_less(lanes, cell, 0, 0.5 if cell == cell else 0.0)
    return where_less(lanes * -1, -cell, 1, level)


@kernel
def _order_ties(address: int, query: int, radius: float, squares: F32) -> None:
    """Write spare distances that keep points on their side of `radius`, and order those on it."""
    space = opened(Space, address)
    gaps, out, edge = space.distances[query], space.distances[SPARE], np.float32(radius)
    for slot in range(held_tiles(space.points) * TILE):
        tied = squares[slot] + np.float32(1)
        beyond = tied if gaps[slot] == edge else np.float32(np.inf)
        out[slot] = np.float32(0) if gaps[slot] < edge else beyond
