"""The sequential rule's low-storage form, for query points that are known in advance."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sdstream.devroye.neighbours import Neighbour
from sdstream.devroye.points import UNLIMITED, Points
from sdstream.devroye.scale import MISMATCH, locate, place_all
from sdstream.devroye.scan import scan
from sdstream.devroye.sequential import SequentialNNClassifier
from sdstream.devroye.space import Space
from sdstream.errors import InputError
from sdstream.estimator.settings import whole
from sdstream.inputs.batches import Floats, Table, read_batch
from sdstream.inputs.rows import Name, Row
from sdstream.native.state import enlarged
from sdstream.persistence.modelfile import expect, expect_array

BLOCK_LENGTH = 2.0


class RegisteredNNClassifier(SequentialNNClassifier):
    """`SequentialNNClassifier` over the whole stream in constant memory, at given query points.

    For each query it keeps the votes of the finished blocks and the nearest row's class in the
    current one. Nothing is forgotten, so these answers keep the guarantee of consistency. A short
    window of rows remains, to set the scale and to answer rows that were not registered.

    Parameters
    ----------
    queries
        The rows that will be asked about: a list of dicts, a dataframe or a 2-D array.
    block_length
        As for `SequentialNNClassifier`, but running votes cannot be recut: for them the default
        is 2.
    max_rows
        The length of the window.
    block_growth, weight_growth, scale, balanced, categorical, time
        As for `SequentialNNClassifier`.

    Examples
    --------
    >>> model = RegisteredNNClassifier([{"x": 1}, {"x": 8}], max_rows=16)
    >>> model.learn_many([{"x": i % 10} for i in range(500)], [i % 10 > 4 for i in range(500)])
    >>> model.predict_one({"x": 1}), model.predict_one({"x": 8})
    (False, True)
    """

    kind = "registered-nn"

    def __init__(
        self,
        queries: Any = (),
        block_length: float | None = None,
        block_growth: float = 1.0,
        weight_growth: float = 1.0,
        scale: bool = True,
        max_rows: int | None = 2_048,
        balanced: bool = False,
        categorical: Sequence[Name] = (),
        time: Name | None = None,
    ) -> None:
        super().__init__(
            block_length, block_growth, weight_growth, scale, max_rows, balanced, categorical, time
        )
        rows = _read_queries(queries)
        # As pairs, because a model file's maps have only text for keys.
        self.queries = [sorted(row.items(), key=repr) for row in rows]
        self._asked = Space(points=Points(limit=UNLIMITED), mismatch=MISMATCH)
        self._finished = np.zeros((len(rows), 0))  # the votes of finished blocks
        self._nearest = np.full(len(rows), np.inf, np.float32)  # in the current block
        self._leading = np.zeros((len(rows), 0))  # that row's weight, under its class
        self._block_number, self._block_rows = 1, 0

    def _current_block(self) -> tuple[float, float]:
        return self._block(self.block_length or BLOCK_LENGTH, float(self._block_number))

    def _to_queries(self, row: Floats) -> Any:
        locate(self._asked.address, self._scale.address, row)
        scan(self._asked, 1)
        return self._asked.distances[0, : len(self.queries)]

    def _registered(self, row: Floats) -> int | None:
        """Which query this row is, if any."""
        if not self.queries:
            return None
        distances = self._to_queries(row)
        query = int(distances.argmin())
        return None if distances[query] else query

    def _predict(self, cells: Floats, out: Floats) -> None:
        length, weight = self._current_block()
        so_far = weight * self._block_rows / length
        for i in range(len(cells)):
            query = self._registered(cells[i : i + 1])
            if query is None:
                super()._predict(cells[i : i + 1], out[i : i + 1])
            else:
                votes = self._finished[query] + self._leading[query] * so_far
                out[i] = votes / votes.sum()

    def _voters(self, top: int, classes: Sequence[int]) -> list[Neighbour]:
        """The rows behind running votes are gone."""
        return super()._voters(top, classes) if self._registered(self._columns.row) is None else []

    def _take(self, row: Floats, number: int, weight: float) -> None:
        super()._take(row, number, weight)
        if not self.queries:
            return
        distances = self._to_queries(row)
        nearer = np.flatnonzero(distances < self._nearest)
        self._nearest[nearer] = distances[nearer]
        self._leading[nearer] = 0
        self._leading[nearer, number] = weight
        self._block_rows += 1
        length, block_weight = self._current_block()
        if self._block_rows >= length:
            self._finished += block_weight * self._leading
            self._nearest.fill(np.inf)
            self._block_number, self._block_rows = self._block_number + 1, 0

    def _review(self) -> None:
        super()._review()
        place_all(self._asked.address, self._scale.address)

    def _reshape(self, width: int, n_classes: int, renamed: list[int]) -> None:
        super()._reshape(width, n_classes, renamed)
        self._finished = enlarged(self._finished, (len(self.queries), n_classes))
        self._leading = enlarged(self._leading, (len(self.queries), n_classes))
        self._asked.points.fill(self._encode([dict(query) for query in self.queries]))
        self._asked.follow()
        self._asked.n_features = self._space.n_features
        place_all(self._asked.address, self._scale.address)
        self._asked.recount()

    def _renew(self) -> None:
        self._asked = Space(points=Points(limit=UNLIMITED), mismatch=MISMATCH)
        super()._renew()

    def _state(self) -> dict[str, Any]:
        return super()._state() | {
            "finished": self._finished,
            "nearest": self._nearest,
            "leading": self._leading,
            "block": [self._block_number, self._block_rows],
        }

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        place_all(self._asked.address, self._scale.address)
        shape = self._finished.shape
        self._finished = expect_array(state["finished"], np.float64, shape, "the running votes")
        self._leading = expect_array(state["leading"], np.float64, shape, "the running votes")
        self._nearest = expect_array(state["nearest"], np.float32, shape[:1], "the running votes")
        self._block_number = whole("the block", state["block"][0], 1, 2**62)
        self._block_rows = whole("the block", state["block"][1], 0, 2**62)
        votes = np.stack([self._finished, self._leading])
        expect(((votes >= 0) & (votes < 1e200)).all(), "the running votes")
        expect(votes[int(self._block_rows > 0)].any(axis=1).all(), "the running votes")

    def _memory_bytes(self) -> int:
        queries = self._asked.points.cells.nbytes + self._asked.places.nbytes
        return super()._memory_bytes() + queries + 2 * self._finished.nbytes


def _read_queries(queries: Any) -> list[Row]:
    """Any batch of rows, or the lists of (name, value) pairs that the setting is kept as."""
    if isinstance(queries, list | tuple):
        queries = [dict(query) if _is_pairs(query) else query for query in queries]
    try:
        batch = read_batch(queries)
    except InputError as error:
        raise InputError(f"queries: {error}") from None
    return [batch.row(i) for i in range(len(batch))] if isinstance(batch, Table) else batch


def _is_pairs(query: Any) -> bool:
    return isinstance(query, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in query
    )
