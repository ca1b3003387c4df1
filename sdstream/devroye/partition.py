"""The partitioning rule: a majority vote in the box that holds the row."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sdstream.devroye.boxes import Boxes, class_shares, cut_up, find_box
from sdstream.devroye.points import UNLIMITED
from sdstream.devroye.rule import MAX_ROWS, PointRule
from sdstream.estimator.settings import whole
from sdstream.explain.explanation import Rule
from sdstream.explain.values import feature_name
from sdstream.inputs.batches import Floats
from sdstream.inputs.rows import Name
from sdstream.native.state import enlarged


class PartitionClassifier(PointRule):
    """Recursive boxes with a majority vote in each (Friedman 1977, Gordon and Olshen 1978).

    A box is cut at the quantile that best separates its classes, if that beats chance. Otherwise,
    while it is mixed and holds more than `4 * sqrt(n)` of the n rows, it is halved at a median.
    Boxes count each new row at once, and are cut afresh whenever an eighth of the rows are new.

    Parameters
    ----------
    min_rows
        The fewest rows in a box. By default, the fourth root of n.
    max_rows, balanced, categorical, time
        As for `KNNClassifier`.

    Examples
    --------
    >>> model = PartitionClassifier()
    >>> model.learn_many([{"x": i % 10} for i in range(100)], [i % 10 > 6 for i in range(100)])
    >>> model.predict_proba_one({"x": 8})
    {False: 0.0, True: 1.0}
    """

    kind = "partition"

    def __init__(
        self,
        min_rows: int | None = None,
        max_rows: int | None = MAX_ROWS,
        balanced: bool = False,
        categorical: Sequence[Name] = (),
        time: Name | None = None,
    ) -> None:
        super().__init__(max_rows, balanced, categorical, time)
        self.min_rows = None if min_rows is None else whole("min_rows", min_rows, 1, UNLIMITED)
        self._boxes = Boxes()

    def _review(self) -> None:
        root = math.sqrt(self._points.held)
        least, most = self.min_rows or int(math.sqrt(root)), int(4 * root)
        self._boxes = cut_up(self._points, len(self._columns.slots), len(self.classes), least, most)

    def _add(self, row: Floats, number: int, weight: float) -> None:
        if self._points.seen:
            self._boxes.counts[find_box(self._boxes.address, row, 0), number] += weight
        super()._add(row, number, weight)

    def _predict(self, cells: Floats, out: Floats) -> None:
        class_shares(self._boxes.address, cells, out)

    def _reasons(self, best: int, rival: int, top: int) -> tuple[list[Rule], dict[str, float]]:
        """The one box that holds the row. Of like bounds on a column, the innermost is named."""
        boxes, tests = self._boxes, dict[tuple[int, str], str]()
        box = find_box(boxes.address, self._columns.row, 0)
        counts = boxes.counts[box]
        while box:
            (outer, *_) = np.flatnonzero((boxes.halves > 0) & np.isin(boxes.halves, (box, box - 1)))
            column = boxes.columns[outer]
            test = self._test(column, boxes.cuts[outer], boxes.halves[outer] == box)
            like = test[0] if test[0] in "<>" else test
            tests.setdefault((column, like), f"{feature_name(self.features[column])} {test}")
            box = int(outer)
        text = " and ".join(reversed(tests.values())) or "any row"
        by_class = dict(zip(self._labels, counts.tolist(), strict=True))
        vote = self._lead(counts / counts.sum(), best, rival)
        return [Rule(text, self._labels[best], by_class, vote)][:top], {}

    def _test(self, column: int, cut: float, is_first: bool) -> str:
        name, cells = self.features[column], np.full(self._columns.width, np.nan)
        cells[column] = cut
        value = self._decode(cells, self._columns.texts()).get(name)
        if value is None:
            return "is missing" if is_first else "is present"
        text = self._value_text(name, value)
        if isinstance(value, str):
            return f"in {{{text}}}" if is_first else f"not in {{{text}}}"
        if is_first:
            return f"<= {text}"
        n_numbers = np.count_nonzero(~np.isnan(self._points.cells[:, column]))
        return f"> {text}" if n_numbers == self._points.held else f"> {text} (or not a number)"

    def _held_cells(self) -> Iterable[Floats]:
        return self._points.cells, self._boxes.cuts

    def _reshape(self, width: int, n_classes: int, renamed: list[int]) -> None:
        super()._reshape(width, n_classes, renamed)
        self._boxes.counts = enlarged(self._boxes.counts, (len(self._boxes.counts), n_classes))

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"boxes": self._boxes.arrays()}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._boxes.restore(state["boxes"], len(self._columns.slots), len(self.classes))

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"boxes": int((self._boxes.halves == 0).sum())}
