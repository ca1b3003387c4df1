"""Whole numbers in columns that are declared to hold codes. Long ones are read as their digits."""

from collections.abc import Collection
from typing import Any

import numpy as np

from sdstream.inputs.frames import as_frame
from sdstream.inputs.rows import LONG_ID, Name


def with_long_ids_as_text(X: Any, names: Collection[Name]) -> Any:
    """A row or any batch. As numbers, long ids would lose their last digits.

    >>> with_long_ids_as_text({"card": 2**60, "shop": 17, "size": 2**60}, {"card", "shop"})
    {'card': '1152921504606846976', 'shop': 17, 'size': 1152921504606846976}
    """
    if not names:
        return X
    if isinstance(X, dict):
        long = {name: str(X[name]) for name in names if _is_long(X.get(name))}
        return X | long if long else X
    if type(X) in (list, tuple):
        if X and isinstance(X[0], list | tuple | np.ndarray):
            return _in_array(np.array(X, dtype=object), names)
        return [with_long_ids_as_text(x, names) if isinstance(x, dict) else x for x in X]
    return _in_array(X, names) if isinstance(X, np.ndarray) else _in_frame(X, names)


def _is_long(value: Any) -> bool:
    return isinstance(value, int | np.integer) and abs(int(value)) >= LONG_ID


def _as_texts(values: Any) -> list[Any]:
    return [str(value) if _is_long(value) else value for value in values]


def _in_array(X: Any, names: Collection[Name]) -> Any:
    for j in range(X.shape[1]) if X.ndim == 2 and X.dtype.kind in "iuO" else ():
        if j in names and any(map(_is_long, X[:, j].tolist())):
            X = X.astype(object)
            X[:, j] = _as_texts(X[:, j])
    return X


def _in_frame(X: Any, names: Collection[Name]) -> Any:
    if (frame := as_frame(X)) is None:
        return X
    import narwhals.stable.v2 as nw

    long = []
    for column in (frame.get_column(name) for name in frame.columns if name in names):
        if column.dtype.is_integer():
            if _is_long(column.max()) or _is_long(column.min()):
                long.append(column.cast(nw.String()))
        elif frame.implementation.is_pandas_like() and column.dtype in (nw.Object, nw.Categorical):
            native = column.to_native()
            if any(map(_is_long, native.unique() if column.dtype == nw.Categorical else native)):
                texts = type(native)(_as_texts(native), native.index, object, native.name)
                long.append(nw.from_native(texts, series_only=True))
    return frame.with_columns(long).to_native() if long else X
