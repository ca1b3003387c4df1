"""From rows to the kernel's cells, and from its features back to rows."""

import math
import warnings
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from sdstream.errors import InputError
from sdstream.history import layout
from sdstream.history.amounts import MOST_NUMBERS
from sdstream.history.batches import as_rows
from sdstream.history.settings import read_time, read_times
from sdstream.history.wording import EVENT_NUMBER, feature_name
from sdstream.inputs.cells import category_cell, category_cells
from sdstream.inputs.rows import LONG_ID, Name, Row
from sdstream.inputs.tables import Batch, Coded, Floats, Table
from sdstream.inputs.units import as_numbers, read_quantity

PATIENCE_ROWS = 100  # without some named column, after which its name is probably misspelt


class Reader:
    """Picks the time, the entities and the numeric features out of rows."""

    def __init__(self, entities: list[Name], time: Name | None, categorical: Iterable[Name]):
        self.numbers: list[Name] = []  # the features that may serve as amounts
        self._time, self._entities = time, entities
        self._counts = [feature_name(name, layout.COUNT) for name in entities]
        self._marks = {EVENT_NUMBER, *self._counts}
        self._others = {time, *entities, *categorical, EVENT_NUMBER}
        self.unmet, self._n_watched = tuple(entities), 0  # columns that no row has held yet

    def watch(self, batch: Batch) -> None:
        """Warn once of a column that never comes. Any one row may lack it, so none is refused."""
        if not self.unmet:
            return
        first = batch[: PATIENCE_ROWS - self._n_watched]
        rows = as_rows(first)
        self.unmet = tuple(name for name in self.unmet if not any(name in row for row in rows))
        self._n_watched += len(rows)
        if self._n_watched >= PATIENCE_ROWS:
            unmet, self.unmet = self.unmet, ()
            for name in unmet:
                warn_of_absence("entities", name)

    def check_events(self, batch: Batch) -> None:
        """Refuse an event that has lost its features: it would pass for one without a history."""
        if isinstance(batch, Table):
            if EVENT_NUMBER not in batch.names:
                return
            marked = ~np.isnan(batch.numbers[:, batch.names.index(EVENT_NUMBER)])
            counts = [j for j, name in enumerate(batch.names) if name in self._counts]
            bare = np.flatnonzero(marked & np.isnan(batch.numbers[:, counts]).all(axis=1))
            batch = list(map(batch.row, bare.tolist()))
        for row in batch:
            is_bare = EVENT_NUMBER in row and row.keys().isdisjoint(self._counts)
            if is_bare and not row.keys().isdisjoint(self._entities):
                raise InputError(
                    f"a row has an {EVENT_NUMBER!r} but none of its history's features; "
                    "keep the whole event as it was observed, or drop that field"
                )

    def check(self, batch: Batch) -> None:
        if self._time is not None:
            read_times(batch, self._time)
        for name in self._entities:
            if not isinstance(batch, Table):
                if any(type(v := row.get(name)) is float and abs(v) >= LONG_ID for row in batch):
                    _refuse_long_id(name)
            elif name in batch.names:
                ids = batch.numbers[:, batch.names.index(name)]
                if (abs(ids) >= LONG_ID).any():
                    _refuse_long_id(name)

    def cells(self, batch: Batch) -> Floats:
        """Of rows that have been checked."""
        first_number = layout.FIRST_ENTITY_CELL + 2 * len(self._entities)
        shape = len(batch), first_number + len(self.numbers)
        if not isinstance(batch, Table):
            return np.array(list(map(self.row_cells, batch))).reshape(shape)
        cells = np.full(shape, np.nan)
        places: dict[Name | None, int] = {name: j for j, name in enumerate(batch.names)}
        numbers = batch.numbers
        if any(places.get(name) in batch.texts for name in self.numbers):
            numbers = self._with_amounts(batch).numbers
        names = [self._time, *(n for pair in zip(self._entities, self._counts) for n in pair)]  # noqa: B905
        for k, name in enumerate((*names, *self.numbers)):
            if (j := places.get(name)) is not None:
                cells[:, k] = numbers[:, j]
        for k, name in enumerate(self._entities):
            if (column := batch.texts.get(places.get(name, -1))) is not None:
                values = np.append(category_cells(column.values), np.nan)[column.codes]
                np.copyto(
                    cells[:, layout.FIRST_ENTITY_CELL + 2 * k], values, where=column.codes >= 0
                )
        return cells

    def row_cells(self, row: Row) -> list[float]:
        """It checks the row too."""
        get, nan = row.get, math.nan
        cells = [nan if self._time is None else read_time(row, self._time)]
        for name, count in zip(self._entities, self._counts, strict=True):
            if isinstance(value := get(name, nan), str):
                value = category_cell(value)
            elif abs(value) >= LONG_ID:
                _refuse_long_id(name)
            cells += value, nan if isinstance(number := get(count, nan), str) else number
        for name in self.numbers:
            cells.append(_amount(value) if isinstance(value := get(name, nan), str) else value)
        return cells

    def is_event(self, row: Row) -> bool:
        """Whether the row has been observed."""
        return not row.keys().isdisjoint(self._marks)

    def are_events(self, batch: Batch) -> NDArray[np.bool_]:
        if not isinstance(batch, Table):
            return np.array(list(map(self.is_event, batch)), bool)
        marks = [j for j, name in enumerate(batch.names) if name in self._marks]
        return np.asarray(~np.isnan(batch.numbers[:, marks]).all(axis=1))

    def new_numbers(self, batch: Batch) -> dict[Name, int]:
        """The numeric features that are new in these rows, in order, with each one's first row."""
        if len(self.numbers) == MOST_NUMBERS:
            return {}
        firsts: dict[Name, int] = {}
        known = self._others.union(self.numbers)
        if isinstance(batch, Table):
            numbers = self._with_amounts(batch).numbers
            for j, name in enumerate(batch.names):
                if name not in known and name not in batch.dates:
                    is_held = _may_be_amount(name, numbers[:, j])
                    if is_held.any():
                        firsts[name] = int(is_held.argmax())
        else:
            for i, row in enumerate(batch):
                for name in row.keys() - known:
                    value = _amount(value) if isinstance(value := row[name], str) else value
                    if type(value) is float and _may_be_amount(name, value):
                        firsts.setdefault(name, i)
        return dict(sorted(firsts.items(), key=lambda item: (item[1], repr(item[0]))))

    def _with_amounts(self, table: Table) -> Table:
        """With text such as "$12" as a number, in the columns that may hold amounts."""
        texts = {j: c for j, c in table.texts.items() if table.names[j] not in self._others}
        read = as_numbers(Table(table.names, table.numbers, texts))
        assert isinstance(read, Table)
        return read


def warn_of_absence(setting: str, name: Name | None) -> None:
    warnings.warn(
        f"{setting} names {name!r}, but {PATIENCE_ROWS} rows have come without such a field, "
        "so it has had no effect; check its spelling",
        stacklevel=2,
    )


def _may_be_amount(name: Name, values: Any) -> Any:
    """A 1 under a dotted name may be a tag, whose text must not be kept out of erasure's reach."""
    return (values == values) & ((values != 1) | ("." not in str(name)))


def _amount(text: str) -> float:
    return quantity[0] if (quantity := read_quantity(text)) else math.nan


def _refuse_long_id(name: Name) -> NoReturn:
    raise InputError(
        f"entity {name!r} holds a number too large to tell from its neighbours; "
        "give ids of 16 digits or more as text"
    )


class Features:
    """The names of the kernel's output columns. Those in `labels` hold the numbers of classes."""

    def __init__(self, names: list[str], labels: list[int], class_texts: list[str]) -> None:
        self.names, self._labels, self._class_texts = names, labels, class_texts
        self.blank = np.full((1, len(names)), np.nan)

    def added(self, batch: Batch, values: Floats) -> Batch:
        if not isinstance(batch, Table):
            rows = values.tolist()
            return [
                self.added_to_row(row, figures) for row, figures in zip(batch, rows, strict=True)
            ]
        texts = dict(batch.texts)
        for j in self._labels:
            codes = np.nan_to_num(values[:, j], nan=-1).astype(np.int32)
            texts[len(batch.names) + j], values[:, j] = Coded(codes, self._class_texts)[:], np.nan
        numbers = np.concatenate([batch.numbers, values], axis=1)
        return Table((*batch.names, *self.names), numbers, texts, batch.dates, declared=False)

    def added_to_row(self, row: Row, figures: list[float]) -> Row:
        event = row | {n: value for n, value in zip(self.names, figures) if value == value}  # noqa: B905
        for j in self._labels:
            if figures[j] == figures[j]:
                event[self.names[j]] = self._class_texts[int(figures[j])]
        return event
