"""The sequential nearest-neighbour rule: one neighbour from each block of the stream."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sdstream.devroye.neighbours import EuclideanRule
from sdstream.devroye.points import held
from sdstream.devroye.rule import MAX_ROWS
from sdstream.devroye.space import Space
from sdstream.estimator.settings import real
from sdstream.inputs.rows import Name
from sdstream.native.jit import kernel
from sdstream.native.state import F64x2, opened

BLOCK_LENGTHS = (1.0, 8.0, 64.0, 512.0, 4096.0)


class SequentialNNClassifier(EuclideanRule):
    """Cut the stream into growing blocks; the nearest row of each votes (Devroye and Wise).

    Block j has `ceil(block_length * j ** block_growth)` rows and the weight `j ** weight_growth`.
    Any `block_growth` above 0 meets the conditions for both weak and strong consistency.

    The unfinished block votes with the part of its weight that it has filled. Of equally near rows
    in a block the first votes, and of classes with equal votes the first seen wins. Past
    `max_rows`, each new row takes the oldest row's place in its block.

    Parameters
    ----------
    block_length
        Short blocks give many voters and smooth out noise; long ones follow fine detail. By
        default the model chooses among 1, 8, 64, 512 and 4,096 by trial on the stream.
    block_growth
        How fast blocks lengthen. At 0 they are all alike.
    weight_growth
        How much more a later block counts. At 0 all count the same.
    scale, max_rows, balanced, categorical, time
        As for `KNNClassifier`.

    Examples
    --------
    >>> model = SequentialNNClassifier(block_length=2, block_growth=0, weight_growth=0)
    >>> model.learn_many([{"x": x} for x in (1, 9, 2, 8, 7, 6)], list("abab" "bb"))
    >>> [(n.row_number, n.y) for n in model.neighbours({"x": 1})]
    [(0, 'a'), (2, 'a'), (5, 'b')]
    """

    kind = "sequential-nn"

    def __init__(
        self,
        block_length: float | None = None,
        block_growth: float = 1.0,
        weight_growth: float = 1.0,
        scale: bool = True,
        max_rows: int | None = MAX_ROWS,
        balanced: bool = False,
        categorical: Sequence[Name] = (),
        time: Name | None = None,
    ) -> None:
        self.block_length = (
            None if block_length is None else real("block_length", block_length, 1e-3, 1e9)
        )
        self.block_growth = real("block_growth", block_growth, 0, 4)
        self.weight_growth = real("weight_growth", weight_growth, -1, 4)
        smoothings = (self.block_length,) if self.block_length else BLOCK_LENGTHS
        super().__init__(smoothings, scale, max_rows, balanced, categorical, time)
        self._blocks: dict[float, F64x2] = {}

    def _block(self, block_length: float, j: Any) -> tuple[Any, Any]:
        """The length and the weight of block `j`, which counts from 1."""
        length = np.ceil(block_length * np.power(j, self.block_growth))
        return length, np.power(j, self.weight_growth)

    def _elect(self, query: int, smoothing: float) -> None:
        _elect_by_block(self._space.address, query, self._blocks[smoothing])

    def _resize(self, rows: int) -> None:
        super()._resize(rows)
        slots = len(self._points.classes)
        for smoothing in self._smoothings:
            if smoothing not in self._blocks or self._blocks[smoothing][:, 0].sum() < slots:
                blocks = np.column_stack(self._block(smoothing, np.arange(1.0, slots + 1)))
                n_blocks = blocks[:, 0].cumsum().searchsorted(slots) + 1
                self._blocks[smoothing] = blocks[:n_blocks].copy()


@kernel
def _elect_by_block(address: int, query: int, blocks: F64x2) -> None:
    space = opened(Space, address)
    n = held(space.points)
    start = j = 0
    while start < n:
        length, weight = blocks[j, 0], blocks[j, 1]
        keys = space.keys[query, start : start + int(min(length, n - start))]
        nearest = np.int64(2**63 - 1)  # a key above a position, so one minimum finds both
        for i in range(len(keys)):
            nearest = min(nearest, np.int64(keys[i]) << 32 | i)
        space.voters[j] = start + (nearest & 0xFFFF_FFFF)
        space.votes[j] = weight * len(keys) / length
        start += len(keys)
        j += 1
    space.n_voters = j
