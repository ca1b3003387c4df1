"""From rows to the kernel's cells, and from its features back to rows."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from sdstream.history import layout
from sdstream.history.amounts import MOST_NUMBERS
from sdstream.history.settings import read_time, read_times
from sdstream.history.wording import EVENT_NUMBER, feature_name
from sdstream.inputs.batches import Batch, Coded, Floats, T, Table
from sdstream.inputs.cells import category_cell
from sdstream.inputs.examples import Examples
from sdstream.inputs.rows import Label, Name, Row


class Reader:
    """Picks the time, the entities and the numeric features out of rows."""

    def __init__(self, entities: list[Name], time: Name | None, categorical: Iterable[Name]):
        self.numbers: list[Name] = []  # the features that may serve as amounts
        self._time = time
        self._pairs = [(name, feature_name(name, layout.COUNT)) for name in entities]
        self._marks = {EVENT_NUMBER, *(count for _, count in self._pairs)}
        self._others = {time, *entities, *categorical, EVENT_NUMBER}

    def cells(self, batch: Batch) -> Floats:
        width = layout.FIRST_ENTITY_CELL + 2 * len(self._pairs) + len(self.numbers)
        if not isinstance(batch, Table):
            if self._time is not None and len(batch) > 1:
                read_times(batch, self._time)  # its error says which row
            return np.array(list(map(self.row_cells, batch))).reshape(len(batch), width)
        cells, places = np.full((len(batch), width), np.nan), _places(batch)
        if self._time is not None:
            cells[:, layout.TIME_CELL] = read_times(batch, self._time)
        for k, name in enumerate(chain(*self._pairs, self.numbers), layout.FIRST_ENTITY_CELL):
            if (j := places.get(name)) is not None:
                cells[:, k] = batch.numbers[:, j]
        for k, (name, _) in enumerate(self._pairs):
            if (column := batch.texts.get(places.get(name, -1))) is not None:
                values = np.array([*map(category_cell, column.values), np.nan])
                ids = cells[:, layout.FIRST_ENTITY_CELL + 2 * k]
                np.copyto(ids, values[column.codes], where=column.codes >= 0)
        return cells

    def row_cells(self, row: Row) -> list[float]:
        get, nan = row.get, math.nan
        cells = [nan if self._time is None else read_time(row, self._time)]
        for name, count in self._pairs:
            value, number = get(name, nan), get(count, nan)
            cells.append(category_cell(value) if isinstance(value, str) else value)
            cells.append(nan if isinstance(number, str) else number)
        for name in self.numbers:
            cells.append(nan if isinstance(value := get(name, nan), str) else value)
        return cells

    def is_event(self, row: Row) -> bool:
        """Whether the row has been observed."""
        return not self._marks.isdisjoint(row)

    def are_events(self, batch: Batch) -> NDArray[np.bool_]:
        if not isinstance(batch, Table):
            return np.array(list(map(self.is_event, batch)), bool)
        marks = [j for j, name in enumerate(batch.names) if name in self._marks]
        return np.asarray(~np.isnan(batch.numbers[:, marks]).all(axis=1))

    def has_new_numbers(self, row: Row) -> bool:
        if len(self.numbers) == MOST_NUMBERS:
            return False
        others = (row.keys() - self._others).difference(self.numbers)
        return bool(others) and any(type(row[name]) is float for name in others)

    def new_numbers(self, batch: Batch) -> list[list[Name]]:
        """The numeric features that are new in these rows, grouped by the row that brings them."""
        if len(self.numbers) == MOST_NUMBERS:
            return []
        firsts: dict[Name, int] = {}
        known = self._others.union(self.numbers)
        if isinstance(batch, Table):
            for j, name in enumerate(batch.names):
                if name not in known and name not in batch.dates:
                    is_held = ~np.isnan(batch.numbers[:, j])
                    if is_held.any():
                        firsts[name] = int(is_held.argmax())
        else:
            for i, row in enumerate(batch):
                for name in row.keys() - known:
                    if type(row[name]) is float:
                        firsts.setdefault(name, i)
        groups: dict[int, list[Name]] = {}
        for name in sorted(firsts, key=lambda name: (firsts[name], repr(name))):
            groups.setdefault(firsts[name], []).append(name)
        return list(groups.values())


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
        return Table((*batch.names, *self.names), numbers, texts, batch.dates)

    def added_to_row(self, row: Row, figures: list[float]) -> Row:
        event = row | {n: value for n, value in zip(self.names, figures) if value == value}  # noqa: B905
        for j in self._labels:
            if figures[j] == figures[j]:
                event[self.names[j]] = self._class_texts[int(figures[j])]
        return event


def without(batch: Batch, is_unwanted: Callable[[Name], bool]) -> Batch:
    if not isinstance(batch, Table):
        return [
            {k: v for k, v in row.items() if not is_unwanted(k)}
            if any(map(is_unwanted, row))
            else row
            for row in batch
        ]
    kept = [j for j, name in enumerate(batch.names) if not is_unwanted(name)]
    if len(kept) == len(batch.names):
        return batch
    texts = {k: batch.texts[j] for k, j in enumerate(kept) if j in batch.texts}
    names = tuple(batch.names[j] for j in kept)
    return Table(names, batch.numbers.take(kept, axis=1), texts, batch.dates.intersection(names))


def weighty_labels(examples: Examples) -> Coded[Label]:
    """A row of weight 0 is an event like any other, but its label is not heard."""
    labels = examples.labels
    if examples.weights is None:
        return labels
    return Coded(np.where(examples.weights > 0, labels.codes, -1).astype(np.int32), labels.values)


def as_rows(batch: Batch) -> list[Row]:
    return list(map(batch.row, range(len(batch)))) if isinstance(batch, Table) else batch


def joined(batches: Sequence[Batch]) -> Batch:
    """One batch after another. Tables need not have the same columns."""
    if len(batches) == 1:
        return batches[0]
    tables = [batch for batch in batches if isinstance(batch, Table)]
    if len(tables) < len(batches):
        return list(chain.from_iterable(map(as_rows, batches)))
    names = tuple(dict.fromkeys(chain.from_iterable(table.names for table in tables)))
    places = {name: j for j, name in enumerate(names)}
    numbers = np.full((sum(map(len, tables)), len(names)), np.nan)
    columns: dict[int, list[tuple[int, Coded[str]]]] = {}
    start = 0
    for table in tables:
        own = [places[name] for name in table.names]
        numbers[start : start + len(table), slice(None) if table.names == names else own] = (
            table.numbers
        )
        for j, column in table.texts.items():
            columns.setdefault(own[j], []).append((start, column))
        start += len(table)
    texts = {j: joined_codes(parts, len(numbers)) for j, parts in columns.items()}
    return Table(names, numbers, texts, frozenset().union(*(table.dates for table in tables)))


def joined_codes(parts: Iterable[tuple[int, Coded[T]]], n_rows: int) -> Coded[T]:
    """A column from parts that each start at some row."""
    codes = np.full(n_rows, -1, np.int32)
    index: dict[T, int] = {}
    for start, part in parts:
        own = [index.setdefault(value, len(index)) for value in part.values]
        codes[start : start + len(part)] = np.array([*own, -1], np.int32)[part.codes]
    return Coded(codes, list(index))


def _places(table: Table) -> dict[Name, int]:
    return {name: j for j, name in enumerate(table.names)}
