"""Cutting and joining batches."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import numpy as np

from sdstream.inputs.examples import Examples
from sdstream.inputs.rows import Label, Name, Row
from sdstream.inputs.tables import Batch, Coded, T, Table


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
    return Table(
        names,
        batch.numbers.take(kept, axis=1),
        texts,
        batch.dates.intersection(names),
        batch.declared,
    )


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
    return Table(
        names, numbers, texts, frozenset().union(*(table.dates for table in tables)), declared=False
    )


def joined_codes(parts: Iterable[tuple[int, Coded[T]]], n_rows: int) -> Coded[T]:
    """A column from parts that each start at some row."""
    codes = np.full(n_rows, -1, np.int32)
    index: dict[T, int] = {}
    for start, part in parts:
        own = [index.setdefault(value, len(index)) for value in part.values]
        codes[start : start + len(part)] = np.array([*own, -1], np.int32)[part.codes]
    return Coded(codes, list(index))
