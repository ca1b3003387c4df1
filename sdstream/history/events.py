"""Events as the caller gets them: the rows that it gave, with more fields."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from sdstream.history.batches import as_rows, without
from sdstream.history.wording import EVENT_NUMBER
from sdstream.inputs.frames import as_frame
from sdstream.inputs.rows import Name
from sdstream.inputs.tables import Batch, Floats, Table


def numbered(batch: Batch, numbers: Floats) -> Batch:
    if not isinstance(batch, Table):
        return [row | {EVENT_NUMBER: n} for row, n in zip(batch, numbers.tolist(), strict=True)]
    table = without(batch, lambda name: name == EVENT_NUMBER)
    assert isinstance(table, Table)
    cells = np.column_stack([table.numbers, numbers])
    return replace(table, names=(*table.names, EVENT_NUMBER), numbers=cells)


def event_numbers(batch: Batch) -> Floats:
    """NaN for a plain row."""
    if not isinstance(batch, Table):
        return np.array(
            [n if type(n := row.get(EVENT_NUMBER)) is float else np.nan for row in batch]
        )
    if EVENT_NUMBER not in batch.names:
        return np.full(len(batch), np.nan)
    return batch.numbers[:, batch.names.index(EVENT_NUMBER)]


def as_given(X: Any, events: Batch, is_added: Callable[[Name], bool]) -> Any:
    """`X` with the fields that were added to its rows. An array, which has no names, gives rows."""
    if isinstance(X, Table):
        return events
    added = without(events, lambda name: not is_added(name))
    if isinstance(X, list | tuple) and all(hasattr(x, "items") for x in X):
        given = without([dict(x.items()) for x in X], is_added)
        return [x | fields for x, fields in zip(as_rows(given), as_rows(added), strict=True)]
    if (frame := as_frame(X)) is None:
        return as_rows(events)
    import narwhals.stable.v2 as nw

    columns = _columns(added)
    frame = frame.drop([name for name in frame.columns if is_added(name)])
    if frame.implementation.is_pandas_like():
        pandas = nw.get_native_namespace(frame)
        return pandas.concat([frame.to_native(), pandas.DataFrame(columns, X.index)], axis=1)
    backend = frame.implementation
    series = [
        nw.new_series(name, values, nw.String() if type(values) is list else None, backend=backend)
        for name, values in columns.items()
    ]
    return frame.with_columns(series).to_native()


def _columns(batch: Batch) -> dict[Any, Any]:
    """An array for each numeric field, and a list for each that holds text."""
    if isinstance(batch, Table):
        columns: dict[Any, Any] = dict(zip(batch.names, batch.numbers.T, strict=True))
        for j, column in batch.texts.items():
            columns[batch.names[j]] = np.array([*column.values, None], object)[
                column.codes
            ].tolist()
        return columns
    names = dict.fromkeys(name for row in batch for name in row)
    lists = {name: [row.get(name) for row in batch] for name in names}
    return {
        name: values if str in map(type, values) else np.array(values, np.float64)
        for name, values in lists.items()
    }
