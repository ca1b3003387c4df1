"""The two plain forms of a batch: a table of columns, or a list of rows."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from sdstream.errors import InputError
from sdstream.inputs.nesting import MAX_DEPTH, flatten, is_nested, part_name
from sdstream.inputs.rows import (
    Moment,
    Name,
    Row,
    check_width,
    read_name,
    read_row,
    read_value,
    read_values,
    seconds,
)

T = TypeVar("T")
Floats: TypeAlias = NDArray[np.float64]

PLAIN_NUMBERS = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, Moment})


@dataclass(frozen=True, eq=False)
class Coded(Generic[T]):
    """A column as indexes into a list of its values. A code of -1 stands for no value."""

    codes: NDArray[np.int32]
    values: list[T]

    @classmethod
    def of(cls, items: Sequence[T]) -> "Coded[T]":
        index = {item: i for i, item in enumerate(dict.fromkeys(items))}
        return cls(np.fromiter(map(index.__getitem__, items), np.int32, len(items)), list(index))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Coded[T]":
        """Some rows. A small part of a column with many values carries only its own."""
        codes = self.codes[rows]
        if len(self.values) <= len(codes):
            return Coded(codes, self.values)
        used = np.unique(codes[codes >= 0])
        codes = np.where(codes < 0, -1, np.searchsorted(used, codes)).astype(np.int32)
        return Coded(codes, [self.values[i] for i in used.tolist()])


@dataclass(frozen=True, eq=False)
class Table:
    """Rows that share their columns. Build one with `read_batch` or `read_table`."""

    names: tuple[Name, ...]
    numbers: Floats  # (rows, columns); NaN where the value is missing or a category
    texts: dict[int, Coded[str]] = field(default_factory=dict)  # categories, by column number
    dates: frozenset[Name] = frozenset()  # the columns whose numbers are dates
    # A frame or an array declares its columns, and a model checks them. A list of rows does not.
    declared: bool = True

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Table":
        texts = {j: column[rows] for j, column in self.texts.items()}
        return Table(self.names, self.numbers[rows], texts, self.dates, self.declared)

    def row(self, i: int) -> Row:
        held = np.flatnonzero(self.numbers[i] == self.numbers[i])
        values = zip(held.tolist(), self.numbers[i, held].tolist(), strict=True)
        row: Row = {self.names[j]: value for j, value in values}
        for name in self.dates & row.keys():
            row[name] = Moment(row[name])
        for j, column in self.texts.items():
            if (code := column.codes[i]) >= 0:
                row[self.names[j]] = column.values[code]
        return row


class DeclaredRows(list[Row]):
    """Rows from a frame or matrix that was too sparse for a table, with its full columns' names."""

    def __init__(self, rows: Iterable[Row], names: Sequence[Name]) -> None:
        super().__init__(rows)
        self.names = names


class Sparse(NamedTuple):
    """A column as the rows that hold it, and their values."""

    rows: Iterable[int]
    values: Iterable[Any]


Batch: TypeAlias = Table | list[Row]


def read_table(
    names: Collection[Any],
    numbers: NDArray[Any],
    texts: Mapping[int, Coded[Any]] | None = None,
    dates: Iterable[Any] = (),
    declared: bool = True,
) -> Table:
    """Check the parts of a table, and give each coded value the meaning it has in a row.

    Where a column of `texts` has a code other than -1, that value replaces the number.
    """
    check_width(len(names))
    columns = tuple(map(read_name, names))
    _check_distinct(columns)
    if numbers.ndim != 2 or numbers.shape[1] != len(columns):
        raise InputError(f"{len(columns)} columns are named, for values of shape {numbers.shape}")
    numbers = np.array(numbers, np.float64, order="C", copy=True if texts else None)
    dated = set(map(read_name, dates))
    categories = {}
    for j, column in (texts or {}).items():
        if not 0 <= j < len(columns) or not codes_fit(column, len(numbers), -1):
            raise InputError(f"the codes of text column {j} do not match the table")
        values: list[Any] = read_values(columns[j], column.values)
        if (kinds := set(map(type, values))) == {str}:
            numbers[column.codes >= 0, j] = np.nan
            categories[j] = Coded(column.codes.astype(np.int32, copy=False), values)
            continue
        if Moment in kinds:
            dated.add(columns[j])
        as_numbers = np.array([np.nan if isinstance(v, str) else v for v in values] + [np.nan])
        np.copyto(numbers[:, j], as_numbers[column.codes], where=column.codes >= 0)
        is_word = np.array([isinstance(v, str) for v in values] + [False])
        if is_word.any():
            recode = np.where(is_word, np.cumsum(is_word) - 1, -1).astype(np.int32)
            categories[j] = Coded(recode[column.codes], [v for v in values if isinstance(v, str)])
    return Table(columns, numbers, categories, frozenset(dated.intersection(columns)), declared)


def from_columns(
    names: Collection[Any], columns: Iterable[Any], n_rows: int, declared: bool = True
) -> Batch:
    """A batch from one array, list, `Coded` or `Sparse` per name.

    It is a table unless some column is sparse, or holds tags or other parts that vary by row.
    """
    _check_distinct(names)
    dense, ragged = list[tuple[Any, Any]](), list[tuple[Any, Sparse]]()
    for pair in zip(names, columns, strict=True):
        for name, column in _unnested(*pair, 0):
            (ragged if isinstance(column, Sparse) else dense).append((name, column))
            check_width(len(dense))
    table = _dense_table(dense, n_rows, declared)
    if not ragged:
        return table
    rows: list[dict[Any, Any]] = [table.row(i) if dense else {} for i in range(n_rows)]
    for name, column in ragged:
        for i, value in zip(column.rows, column.values, strict=True):
            rows[i][name] = value
    return DeclaredRows(map(read_row, rows), table.names if declared else ())


def _unnested(name: Any, column: Any, depth: int) -> Iterator[tuple[Any, Any]]:
    """The column, or one for each of its parts if all its maps or lists of numbers are alike."""
    if getattr(column, "ndim", 1) > 1:  # a field of a structured array
        column = list(column)
    if isinstance(column, Coded | Sparse) or getattr(column, "dtype", object) != np.dtype(object):
        yield name, column
        return
    kinds = set(map(type, column)) - {type(None)}
    if kinds <= {str}:
        yield name, Coded.of(column)
    elif kinds <= PLAIN_NUMBERS - {Moment} and (numbers := _as_array(column)) is not None:
        yield name, numbers
    elif not any(map(is_nested, dict(zip(map(type, column), column, strict=True)).values())):
        yield name, Coded.of([read_value(name, value) for value in column])
    elif depth < MAX_DEPTH and (keys := _common_keys(kinds, column)) is not None:
        for key in keys:
            parts = [None if value is None else value[key] for value in column]
            yield from _unnested(part_name(name, key), parts, depth + 1)
    else:
        for value in column if depth else ():  # later on, the depth so far is no longer known
            flatten({name: value}, depth)
        yield name, Sparse(range(len(column)), column)


def _common_keys(kinds: set[type], column: Any) -> Iterable[Any] | None:
    held = [value for value in column if value is not None]
    if kinds == {dict}:
        return held[0].keys() if all(value.keys() == held[0].keys() for value in held) else None
    if kinds == {np.ndarray}:
        alike = all(v.shape == held[0].shape[:1] != () and v.dtype.kind in "biuf" for v in held)
    else:
        alike = kinds <= {list, tuple} and all(
            len(v) == len(held[0]) and PLAIN_NUMBERS.issuperset(map(type, v)) for v in held
        )
    return range(len(held[0])) if alike else None


def _as_array(values: Any) -> Floats | None:
    try:
        return np.array(values, np.float64)
    except OverflowError:
        return None


def _dense_table(columns: list[tuple[Any, Any]], n_rows: int, declared: bool) -> Table:
    numbers = np.full((len(columns), n_rows), np.nan)
    texts, dates = {}, []
    for j, (name, column) in enumerate(columns):
        if isinstance(column, Coded):
            texts[j] = column
        elif column.dtype.kind in "biuf":
            numbers[j] = as_floats(column)
        elif column.dtype.kind == "M":
            numbers[j] = seconds(column)
            dates.append(name)
        else:
            texts[j] = Coded.of(column.tolist() if column.dtype.kind in "SUT" else list(column))
    return read_table([name for name, _ in columns], numbers.T, texts, dates, declared)


def _check_distinct(names: Collection[Any]) -> None:
    if len(set(names)) < len(names):
        raise InputError(f"column {Counter(names).most_common(1)[0][0]!r} appears twice")


def as_floats(array: NDArray[Any]) -> Floats:
    if isinstance(array, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(array), np.nan, np.asarray(array, np.float64))
    return np.asarray(array, np.float64)


def codes_fit(column: Coded[Any], n_rows: int, lowest: int) -> bool:
    codes = column.codes
    if codes.shape != (n_rows,) or codes.dtype.kind != "i":
        return False
    return not n_rows or bool(lowest <= codes.min() and codes.max() < len(column.values))
