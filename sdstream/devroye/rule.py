"""What every rule over stored points shares: the store, its cap, and when to look it over."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sdstream.devroye.points import TILE, UNLIMITED, Points, put
from sdstream.estimator.answers import Schedule
from sdstream.estimator.explaining import Explaining
from sdstream.estimator.hooks import Classes
from sdstream.estimator.learning import NO_CLASSES
from sdstream.estimator.settings import whole
from sdstream.explain.values import number_text, shown
from sdstream.inputs.batches import Floats
from sdstream.inputs.cells import are_among, are_categories
from sdstream.inputs.examples import Examples
from sdstream.inputs.rows import Name, Row
from sdstream.persistence.migrations import Saved
from sdstream.persistence.modelfile import expect

MAX_ROWS = 20_000
REVIEW_SHARE = 8  # a review is due when one row in this many is new


def _number_the_rows(state: Saved) -> Saved:
    """Until rows could be erased, a row's number followed from its slot."""
    if state["model"] is None:
        return state
    points, seen = state["model"]["points"], state["rows_learned"]
    slots = np.arange(len(points["classes"]))
    points = points | {"seen": seen, "numbers": seen - 1 - (seen - 1 - slots) % len(slots)}
    return state | {"model": state["model"] | {"points": points}}


class PointRule(Explaining):
    """A rule that answers from the newest `max_rows` rows."""

    migrations = (_number_the_rows,)

    def __init__(
        self, max_rows: int | None, balanced: bool, categorical: Sequence[Name], time: Name | None
    ) -> None:
        super().__init__(balanced, categorical, time)
        self.max_rows = None if max_rows is None else whole("max_rows", max_rows, 1, UNLIMITED)
        self._points = Points(limit=self.max_rows or UNLIMITED)
        self._next_review = 1

    @abc.abstractmethod
    def _review(self) -> None:
        """Rebuild whatever the rule derives from all the stored rows."""

    def _resize(self, rows: int) -> None:
        self._points.resize(self._columns.width, rows)

    def _add(self, row: Floats, number: int, weight: float) -> None:
        put(self._points.address, row, number, weight)

    def _reshape(self, width: int, n_classes: int, renamed: list[int]) -> None:
        self._resize(TILE)
        self._points.cells[:, renamed] = np.nan

    def _renew(self) -> None:
        """Derive everything anew, now that the store has lost rows or columns."""
        self._reshape(self._columns.width, len(self.classes), [])
        self._review()

    def _keep_columns(self, kept: Classes) -> None:
        self._points.cells = self._points.cells.take(kept, axis=1)
        self._renew()

    def _erase(self, slot: int, cells: Floats) -> None:
        points = self._points
        if (is_erased := are_among(points.cells[:, slot].ravel()[: points.held], cells)).any():
            points.remove(is_erased)
            self._next_review = points.seen + 1
            self._renew()

    def _learn_examples(
        self,
        examples: Examples,
        cells: Floats,
        classes: Classes,
        weights: Floats,
        out: Floats,
        schedule: Schedule | None,
    ) -> None:
        """A corrected row that is still stored takes its new class before it is learned again."""
        points, start = self._points, 0
        wrong = NO_CLASSES if examples.replaced is None else self._class_numbers(examples.replaced)
        for i in np.flatnonzero(wrong >= 0).tolist():
            self._learn(cells[start:i], classes[start:i], weights[start:i], out[start:i])
            is_wrong = points.holding(cells[i]) & (points.classes[: points.held] == wrong[i])
            points.classes[np.flatnonzero(is_wrong)[:1]], start = classes[i], i
        self._learn(cells[start:], classes[start:], weights[start:], out[start:])

    def _learn(self, cells: Floats, classes: Classes, weights: Floats, out: Floats) -> None:
        for i, (number, weight) in enumerate(zip(classes.tolist(), weights.tolist(), strict=True)):
            if len(out):
                self._predict(cells[i : i + 1], out[i : i + 1])
            self._take(cells[i : i + 1], number, weight)

    def _learn_row(self, number: int, weight: float) -> None:
        self._take(self._columns.row, number, weight)

    def _take(self, row: Floats, number: int, weight: float) -> None:
        points = self._points
        if points.is_cramped:
            with self._changing():
                self._resize(points.seen * 3 // 2)
        self._add(row, number, weight)
        if points.seen >= self._next_review:
            with self._changing():
                self._next_review = points.seen + max(points.held // REVIEW_SHARE, 1)
                self._review()

    def _decode(self, cells: Floats, texts: dict[int, str]) -> Row:
        names, bits, is_text = self._columns.names, cells.view(np.int64), are_categories(cells)
        return {
            names[j]: texts.get(int(bits[j]), "?") if is_text[j] else float(cells[j])
            for j in np.flatnonzero(is_text | ~np.isnan(cells))
        }

    def _value_text(self, name: Name, value: float | str) -> str:
        is_date = name in self._columns.dates
        return shown(value) if isinstance(value, str) else number_text(value, is_date)

    def _state(self) -> dict[str, Any]:
        return {"points": self._points.state(), "next_review": self._next_review}

    def _restore(self, state: dict[str, Any]) -> None:
        width, n_classes = self._columns.width, len(self.classes)
        self._reshape(width, n_classes, [])
        self._points.restore(state["points"], self._rows_seen, width, n_classes)
        spare = self._points.cells[:, len(self._columns.slots) :]
        expect(np.isnan(spare).all(), "a stored row holds a feature with no name")
        self._resize(self._points.held)
        self._next_review = whole("the next review", state["next_review"], 1, 2**62)

    def _held_cells(self) -> Iterable[Floats]:
        return [self._points.cells]

    def _memory_bytes(self) -> int:
        return sum(array.nbytes for array in self._points.arrays().values())

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"rows_stored": self._points.held}
