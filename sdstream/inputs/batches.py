"""Many rows at once: any frame, array or list of rows, read into one of two plain forms."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from sdstream.errors import InputError
from sdstream.inputs.rows import (
    Label,
    Moment,
    Name,
    Row,
    check_width,
    read_label,
    read_name,
    read_row,
    read_value,
    read_weight,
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

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Table":
        texts = {j: column[rows] for j, column in self.texts.items()}
        return Table(self.names, self.numbers[rows], texts, self.dates)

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


Batch: TypeAlias = Table | list[Row]


def read_batch(X: Any) -> Batch:
    """Read a dataframe, a 2-D array (features are named 0, 1, …) or a list of rows."""
    if isinstance(X, Table):
        return X
    if isinstance(X, list | tuple):
        if not X or not isinstance(X[0], list | tuple | np.ndarray):
            return _from_rows(X)
        X = np.array(X, dtype=object)
    if not isinstance(X, np.ndarray):
        from sdstream.inputs.frames import read_frame

        return read_frame(X)
    if X.dtype.names and X.ndim == 1:
        return from_columns(X.dtype.names, (X[name] for name in X.dtype.names), len(X))
    if X.ndim != 2:
        raise InputError(f"a batch must be rows of equal length, not an array of shape {X.shape}")
    if X.dtype.kind in "biuf":
        return read_table(range(X.shape[1]), _floats(X))
    return from_columns(range(X.shape[1]), X.T, len(X))


def read_table(
    names: Collection[Any],
    numbers: NDArray[Any],
    texts: Mapping[int, Coded[Any]] | None = None,
    dates: Iterable[Any] = (),
) -> Table:
    """Check the parts of a table, and give each coded value the meaning it has in a row.

    Where a column of `texts` has a code other than -1, that value replaces the number.
    """
    check_width(len(names))
    columns = tuple(map(read_name, names))
    if len(set(columns)) < len(columns):
        raise InputError(f"column {Counter(columns).most_common(1)[0][0]!r} appears twice")
    if numbers.ndim != 2 or numbers.shape[1] != len(columns):
        raise InputError(f"{len(columns)} columns are named, for values of shape {numbers.shape}")
    numbers = np.array(numbers, np.float64, order="C", copy=True if texts else None)
    dated = set(map(read_name, dates))
    categories = {}
    for j, column in (texts or {}).items():
        if not 0 <= j < len(columns) or not _in_range(column, len(numbers), -1):
            raise InputError(f"the codes of text column {j} do not match the table")
        values = [read_value(columns[j], value) for value in column.values]
        if Moment in map(type, values):
            dated.add(columns[j])
        as_numbers = np.array([np.nan if isinstance(v, str) else v for v in values] + [np.nan])
        np.copyto(numbers[:, j], as_numbers[column.codes], where=column.codes >= 0)
        is_word = np.array([isinstance(v, str) for v in values] + [False])
        if is_word.any():
            recode = np.where(is_word, np.cumsum(is_word) - 1, -1).astype(np.int32)
            categories[j] = Coded(recode[column.codes], [v for v in values if isinstance(v, str)])
    return Table(columns, numbers, categories, frozenset(dated.intersection(columns)))


def from_columns(names: Collection[Any], columns: Iterable[Any], n_rows: int) -> Table:
    """A table from one array, list or `Coded` per name."""
    check_width(len(names))
    numbers = np.full((len(names), n_rows), np.nan)
    texts, dates = {}, []
    for j, (name, column) in enumerate(zip(names, columns, strict=True)):
        if isinstance(column, Coded):
            texts[j] = column
        elif isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
            numbers[j] = _floats(column)
        elif isinstance(column, np.ndarray) and column.dtype.kind == "M":
            numbers[j] = seconds(column)
            dates.append(name)
        elif set(map(type, column)) <= {str, type(None)}:
            texts[j] = Coded.of(column)
        else:
            texts[j] = Coded.of([read_value(name, value) for value in column])
    return read_table(names, numbers.T, texts, dates)


def read_labels(y: Any, n_rows: int) -> Coded[Label]:
    if not isinstance(y, Coded):
        y = _code_labels(_column(y, "labels"))
    if len(y.codes) != n_rows:
        raise InputError(f"there are {n_rows:,} rows but {len(y.codes):,} labels")
    if not _in_range(y, n_rows, 0):
        raise InputError("the codes of the labels do not match their values")
    return Coded(y.codes, [read_label(value) for value in y.values])


def read_weights(w: Any, n_rows: int) -> Floats | None:
    """One weight per row, or None when each is 1."""
    if w is None:
        return None
    if not hasattr(w, "__len__"):
        return None if read_weight(w) == 1 else np.full(n_rows, read_weight(w))
    column = _column(w, "weights")
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        weights = column.astype(np.float64)
        for bad in weights[~(np.isfinite(weights) & (weights >= 0))][:1].tolist():
            read_weight(bad)
    else:
        weights = np.array([read_weight(value) for value in column], np.float64)
    if len(weights) != n_rows:
        raise InputError(f"there are {n_rows:,} rows but {len(weights):,} weights")
    return weights


def _from_rows(rows: Sequence[Any]) -> Batch:
    if not rows or any(type(x) is not dict or x.keys() != rows[0].keys() for x in rows):
        return [read_row(x) for x in rows]
    names = list(rows[0])
    columns = [[x[name] for x in rows] for name in names]
    if set(map(type, chain.from_iterable(columns))) <= {float}:
        return read_table(names, np.array(columns).reshape(len(names), len(rows)).T)
    return from_columns(names, map(_as_array, columns), len(rows))


def _as_array(values: list[Any]) -> Any:
    try:
        plain = PLAIN_NUMBERS.issuperset(map(type, values)) and type(values[0]) is not Moment
        return np.array(values, np.float64) if plain else values
    except OverflowError:
        return values


def _floats(array: NDArray[Any]) -> Floats:
    if isinstance(array, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(array), np.nan, np.asarray(array, np.float64))
    return np.asarray(array, np.float64)


def _column(values: Any, what: str) -> Sequence[Any] | NDArray[Any]:
    if isinstance(values, list | tuple | range):
        return values
    column = np.asarray(values)
    if column.ndim != 1:
        raise InputError(f"{what} must be one column with a value for each row")
    return column


def _code_labels(column: Any) -> Coded[Any]:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        values, codes = np.unique(column, return_inverse=True)
        return Coded(codes.astype(np.int32), values.tolist())
    try:
        return Coded.of(column)
    except TypeError:  # something unhashable, which `read_label` names
        return Coded.of([read_label(value) for value in column])


def _in_range(column: Coded[Any], n_rows: int, lowest: int) -> bool:
    codes = column.codes
    if codes.shape != (n_rows,) or codes.dtype.kind != "i":
        return False
    return not n_rows or bool(lowest <= codes.min() and codes.max() < len(column.values))
