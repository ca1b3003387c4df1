"""The recursive kernel rule, in which an old row's vote is never reconsidered."""

import math
from typing import Any

import numpy as np

from sdstream.devroye.parzen import KernelClassifier, elect_by_kernel
from sdstream.devroye.points import TILE, Points, held_tiles
from sdstream.devroye.space import SPARE, Space
from sdstream.inputs.batches import Floats
from sdstream.native.jit import kernel
from sdstream.native.state import F32x2, enlarged, opened


class RecursiveKernelClassifier(KernelClassifier):
    """Wolverton and Wagner's rule: each row keeps the bandwidth of its arrival.

    The ith row has `h = bandwidth * i ** (-1 / (d + 4))`, and at distance r a vote of
    `exp(-r² / 2h²) / h ** d`. Bandwidths stop shrinking at row `max_rows`.

    Parameters
    ----------
    bandwidth, scale, max_rows, balanced, categorical, time
        As for `KernelClassifier`.

    Examples
    --------
    >>> model = RecursiveKernelClassifier(bandwidth=1.0, scale=False)
    >>> model.learn_many([{"x": 0}, {"x": 2}], ["left", "right"])
    >>> round(model.predict_proba_one({"x": 0.5})["left"], 3)
    0.772
    """

    kind = "recursive-kernel"

    # Per slot: (bandwidth / h)², and minus the log of the peak.
    _shapes = np.zeros((2, 0), np.float32)

    def _elect(self, query: int, smoothing: float) -> None:
        spread = 2 * smoothing * smoothing
        _stretch(self._space.address, query, self._shapes, spread)
        elect_by_kernel(self._space.address, SPARE, spread)

    def _shape(self, first: int, stop: int) -> None:
        _shape_kernels(self._points.address, self._space.n_features, self._shapes, first, stop)

    def _add(self, row: Floats, number: int, weight: float) -> None:
        slot = self._points.seen % self._points.limit
        super()._add(row, number, weight)
        self._shape(slot, slot + 1)

    def _resize(self, rows: int) -> None:
        super()._resize(rows)
        self._shapes = enlarged(self._shapes, (2, len(self._points.classes)))

    def _reshape(self, width: int, n_classes: int, renamed: list[int]) -> None:
        super()._reshape(width, n_classes, renamed)
        self._shape(0, self._points.held)

    def _renew(self) -> None:
        self._shapes.fill(0)
        super()._renew()

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._shape(0, self._points.held)


@kernel
def _shape_kernels(address: int, d: int, shapes: F32x2, first: int, stop: int) -> None:
    points = opened(Points, address)
    for slot in range(first, stop):
        arrival = slot + 1 if slot + points.limit >= points.seen else points.limit
        shapes[0, slot] = arrival ** (2 / (d + 4))
        # Relative to the highest peak there can be, so that it is never negative.
        shapes[1, slot] = d / (d + 4) * math.log(points.limit / arrival)


@kernel
def _stretch(address: int, query: int, shapes: F32x2, spread: float) -> None:
    """Write the spare distances at which one common kernel gives each point its own vote."""
    space = opened(Space, address)
    distances, out = space.distances[query], space.distances[SPARE]
    narrowing, lowering, unit = shapes[0], shapes[1], np.float32(spread)
    for slot in range(held_tiles(space.points) * TILE):
        stretched = distances[slot] * narrowing[slot] + lowering[slot] * unit
        out[slot] = min(stretched, np.float32(1e37)) if narrowing[slot] else np.float32(np.inf)
