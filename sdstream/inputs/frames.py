"""The edge between our arrays and the caller's dataframes: pandas, polars, pyarrow and the like."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sdstream.errors import InputError
from sdstream.inputs.rows import Label
from sdstream.inputs.tables import Batch, Coded, Floats, Sparse, Table, from_columns, read_table


def read_frame(X: Any) -> Batch:
    frame = as_frame(X)
    if frame is None:
        raise InputError(
            f"a batch must be a dataframe, a 2-D array or a list of rows, not a {type(X).__name__}"
        )
    if frame.implementation.is_pandas_like():
        if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in X.dtypes):
            return read_table(X.columns, X.to_numpy(np.float64))
        return from_columns(X.columns, (_pandas_column(c) for _, c in X.items()), len(X))
    return from_columns(frame.columns, map(_column, frame.iter_columns()), len(frame))


def labels_like(X: Any, classes: Sequence[Label], proba: Floats) -> Any:
    """Each row's likeliest class, as a series of `X`'s kind or else an array.

    A row of zeros, which is what a model that knows no class answers, gives None.
    """
    best = np.zeros(len(proba), np.intp)
    if classes:
        best = proba.argmax(axis=1)
        best[proba[np.arange(len(best)), best] == 0] = len(classes)
    kinds = set(map(type, classes))
    if len(kinds) == 1 and kinds != {str} and not (best == len(classes)).any():
        labels = np.array(classes)[best]
    else:
        labels = np.array([*classes, None], object)[best]
    frame = as_frame(X)
    if frame is None:
        return labels
    import narwhals.stable.v2 as nw

    if frame.implementation.is_pandas_like():
        return nw.get_native_namespace(frame).Series(labels, index=X.index)
    values: Any = labels
    if labels.dtype == object:  # other backends hold one type a column
        values = [v if v is None or len(kinds) == 1 else str(v) for v in labels.tolist()]
    return nw.new_series("", values, backend=frame.implementation).to_native()


def probabilities_like(X: Any, classes: Sequence[Label], proba: Floats) -> Any:
    """A frame of `X`'s kind with a column per class, or else the array as it is."""
    frame = as_frame(X)
    if frame is None:
        return proba
    import narwhals.stable.v2 as nw

    if frame.implementation.is_pandas_like():
        return nw.get_native_namespace(frame).DataFrame(proba, X.index, list(classes))
    columns = dict(zip(map(str, classes), np.ascontiguousarray(proba.T), strict=True))
    return nw.from_dict(columns, backend=frame.implementation).to_native()


def as_frame(X: Any) -> Any:
    """`X` as narwhals' frame, or None if it is no frame."""
    if isinstance(X, np.ndarray | list | tuple | Table) or hasattr(type(X), "tocsr"):
        return None
    import narwhals.stable.v2 as nw
    from narwhals.exceptions import DuplicateError

    try:
        frame = nw.from_native(X, eager_only=True, pass_through=True)
    except DuplicateError as error:
        raise InputError(f"a column appears twice: {error}") from None
    return frame if isinstance(frame, nw.DataFrame) else None


def _pandas_column(column: Any) -> Any:
    if column.dtype.name.startswith("Sparse"):  # its fill value is an absent key
        return Sparse(column.array.sp_index.indices.tolist(), column.array.sp_values.tolist())
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    if column.dtype.kind == "M" and "pyarrow" not in column.dtype.name:
        return column.to_numpy("datetime64[us]")
    if hasattr(column.dtype, "pyarrow_dtype") and column.dtype.type is not str:
        return _arrow_values(column.array.__arrow_array__())
    if column.dtype.type is not str and column.dtype.name != "category":
        return column.tolist()
    codes, values = column.factorize()
    return Coded(codes.astype(np.int32), values.tolist())


def _column(column: Any) -> Any:
    import narwhals.stable.v2 as nw

    if column.dtype in (nw.Int128, nw.UInt128):  # numpy has no such type
        column = column.cast(nw.Float64)
    if column.dtype.is_integer() or column.dtype.is_float() or column.dtype.is_boolean():
        numbers = column.fill_null(False if column.dtype.is_boolean() else 0).to_numpy()
        return (
            np.where(column.is_null().to_numpy(), np.nan, numbers)
            if column.null_count()
            else numbers
        )
    if column.dtype in (nw.Date, nw.Datetime) and not column.null_count():
        return column.dt.timestamp("us").to_numpy().astype("datetime64[us]")
    is_arrow = column.implementation.is_pyarrow()
    return _arrow_values(column.to_native()) if is_arrow else column.to_list()


def _arrow_values(column: Any) -> Any:
    """By default Arrow gives a map as a list of pairs."""
    return column.to_pylist(maps_as_pydicts="lossy")
