"""Many rows at once: any frame, array, matrix or list of rows, with their labels and weights."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdstream.errors import InputError
from sdstream.inputs.frames import read_frame
from sdstream.inputs.rows import Label, Moment, read_label, read_row, read_weight
from sdstream.inputs.tables import (
    Batch,
    Coded,
    DeclaredRows,
    Floats,
    Table,
    as_floats,
    codes_fit,
    from_columns,
    read_table,
)

__all__ = [
    "Batch",
    "Coded",
    "Floats",
    "Table",
    "from_columns",
    "read_batch",
    "read_labels",
    "read_table",
    "read_weights",
]


def read_batch(X: Any) -> Batch:
    """Read a dataframe, a list of rows, or a 2-D array or matrix with features 0, 1, …"""
    if isinstance(X, Table | DeclaredRows):
        return X
    if isinstance(X, list | tuple):
        if not X or not isinstance(X[0], list | tuple | np.ndarray):
            return _from_rows(X)
        X = np.array(X, dtype=object)
    if not isinstance(X, np.ndarray):
        return _from_sparse_matrix(X) if hasattr(type(X), "tocsr") else read_frame(X)
    if X.dtype.names and X.ndim == 1:
        return from_columns(X.dtype.names, (X[name] for name in X.dtype.names), len(X))
    if X.ndim != 2:
        raise InputError(f"a batch must be rows of equal length, not an array of shape {X.shape}")
    X = X.A if isinstance(X, np.matrix) else X
    if X.dtype.kind in "biuf":
        return read_table(range(X.shape[1]), as_floats(X))
    return from_columns(range(X.shape[1]), X.T, len(X))


def read_labels(y: Any, n_rows: int) -> Coded[Label]:
    if not isinstance(y, Coded):
        y = _code_labels(_column(y, "labels"))
    if len(y.codes) != n_rows:
        raise InputError(f"there are {n_rows:,} rows but {len(y.codes):,} labels")
    if not codes_fit(y, n_rows, 0):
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
        numbers = np.array(columns).reshape(len(names), len(rows)).T
        return read_table(names, numbers, declared=False)
    batch = from_columns(names, columns, len(rows), declared=False)
    if isinstance(batch, Table):
        # A table takes all of a column's numbers for dates, and a model minds which came first.
        for name in batch.dates:
            first = np.isnan(batch.numbers[:, batch.names.index(name)]).argmin()
            if type(read_row(rows[int(first)]).get(name)) is not Moment:
                return [read_row(x) for x in rows]
    return batch


def _from_sparse_matrix(X: Any) -> Batch:
    """One of scipy's. A zero, whether stored or not, is an absent key."""
    if X.ndim != 2:
        raise InputError(f"a batch must be rows of equal length, not an array of shape {X.shape}")
    matrix = X.tocsr(copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    names, values = matrix.indices.tolist(), matrix.data.tolist()
    spans = pairwise(matrix.indptr.tolist())
    rows = (read_row(dict(zip(names[a:b], values[a:b], strict=True))) for a, b in spans)
    return DeclaredRows(rows, range(X.shape[1]))


def _column(values: Any, what: str) -> Sequence[Any] | NDArray[Any]:
    if isinstance(values, list | tuple | range):
        return values
    column = np.asarray(values)
    if column.shape[1:] == (1,):
        column = column[:, 0]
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
