"""Put numbers of any size on one scale, by a rising map that no outlier can flatten.

A column's map is a broken line through quantiles of the stored rows. A knot's height is the mean
of its rank and of its position between the outer knots, both from 0 to 1. Past the outer knots
the map keeps rising, by less than TAIL in all.
"""

from typing import Any

import numpy as np

from sdstream.devroye.points import GOLDEN, TILE, Points, held_tiles
from sdstream.devroye.space import Space, code_of
from sdstream.inputs.batches import Floats
from sdstream.native.jit import inline, kernel
from sdstream.native.state import F64, I64, F64x2, State, enlarged, opened
from sdstream.persistence.modelfile import expect, expect_array

KNOTS = 32
SAMPLE = 1_024
TAIL = 1.0
MISMATCH = 0.75  # what the two values of a yes-or-no column are apart
LARGEST = 1e300  # differences of numbers stay finite
LARGEST_PLACE = 1e15  # and so do sums of squared float32 gaps


class Scale(State):
    knots: F64x2  # per column, rising
    heights: F64x2
    n_knots: I64  # 0 for a column with no number yet
    spans: F64
    is_identity: int

    def resize(self, width: int, renamed: list[int]) -> None:
        self.knots = enlarged(self.knots, (width, KNOTS))
        self.heights = enlarged(self.heights, (width, KNOTS))
        self.n_knots = enlarged(self.n_knots, (width,))
        self.spans = enlarged(self.spans, (width,), 1)
        self.n_knots[renamed] = 0

    def fit(self, points: Points) -> None:
        slots = np.arange(min(points.held, SAMPLE))
        if points.held > SAMPLE:
            slots = (slots * GOLDEN % 1 * points.held).astype(np.int64)
        sample = np.ascontiguousarray(points.rows(slots).T).clip(-LARGEST, LARGEST)
        sample.sort()
        _fit(self.address, sample)

    def restore(self, state: dict[str, Any]) -> None:
        for name, array in self.arrays().items():
            setattr(self, name, expect_array(state[name], array.dtype, array.shape, "the scale"))
        expect(((self.n_knots >= 0) & (self.n_knots <= KNOTS)).all(), "the scale")
        expect((abs(self.knots) <= LARGEST).all() and (abs(self.heights) <= 1).all(), "the scale")
        unused = np.arange(1, KNOTS) >= self.n_knots[:, None]
        expect((unused | (np.diff(self.knots) > 0)).all() and (self.spans > 0).all(), "the scale")


@kernel
def _fit(address: int, sample: Floats) -> None:
    """Take the knots from each row of `sample`: a column's cells, sorted with NaNs last."""
    scale = opened(Scale, address)
    for column in range(len(sample)):
        values, knots, heights = sample[column], scale.knots[column], scale.heights[column]
        n = 0
        for value in values:
            n += value == value
        k = end = 0
        for quantile in range(KNOTS if n else 0):
            start = (2 * quantile + 1) * n // (2 * KNOTS)
            if start >= end:
                knots[k], end = values[start], start
                while start and values[start - 1] == knots[k]:
                    start -= 1
                while end < n and values[end] == knots[k]:
                    end += 1
                heights[k] = (start + end) / (2 * n)
                k += 1
        scale.n_knots[column] = k
        if k:
            span = knots[k - 1] - knots[0] if k > 1 else values[n - 1] - values[0]
            scale.spans[column] = span = span if span > 0 else 1.0
            for i in range(k):
                heights[i] = (heights[i] + (knots[i] - knots[0]) / span) / 2


@inline
def _place(scale: Scale, column: int, number: float) -> float:
    if scale.is_identity:
        return min(max(number, -LARGEST_PLACE), LARGEST_PLACE)
    knots, heights, n = scale.knots[column], scale.heights[column], scale.n_knots[column]
    if n == 0:
        return 0.5
    i = 0
    for k in range(KNOTS):
        i += (knots[k] <= number) & (k < n)
    if 0 < i < n:
        part = (number - knots[i - 1]) / (knots[i] - knots[i - 1])
        return float(heights[i - 1] + part * (heights[i] - heights[i - 1]))
    outer = max(i - 1, 0)
    rise = TAIL - TAIL / (1 + min(abs(number - knots[outer]), LARGEST) / scale.spans[column])
    return float(heights[outer] + (rise if i else -rise))


@kernel
def locate(address: int, scale_address: int, cells: Floats) -> None:
    """Make these rows the space's queries."""
    space, scale = opened(Space, address), opened(Scale, scale_address)
    for q in range(len(cells)):
        for column in range(cells.shape[1]):
            cell = cells[q, column]
            if cell == cell:
                space.queries[q, column] = _place(scale, column, cell)
            else:
                space.query_codes[q, column] = code_of(cell)


@kernel
def place_all(address: int, scale_address: int) -> None:
    space, scale = opened(Space, address), opened(Scale, scale_address)
    cells, places, codes = space.points.cells, space.places, space.codes
    for tile in range(held_tiles(space.points)):
        for column in range(cells.shape[1]):
            for lane in range(TILE):
                cell = cells[tile, column, lane]
                if cell == cell:
                    places[tile, column, lane] = _place(scale, column, cell)
                else:
                    codes[tile, column, lane] = code_of(cell)
