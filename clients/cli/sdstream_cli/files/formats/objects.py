"""JSON objects, one to a line or in one array. A key may change its type at any row."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, repeat
from typing import Any

import msgspec
import pyarrow as pa

from sdstream.errors import InputError
from sdstream_cli.files.cells import as_column
from sdstream_cli.files.formats.base import (
    CHUNK_ROWS,
    Format,
    Wanted,
    chunk_rows,
    filled_lines,
    table_of,
)
from sdstream_cli.files.storage import Storage

# Beyond these an object stays one cell, which the rules for rows flatten or refuse.
MOST_DOTS = 4
MOST_INNER_KEYS = 256

Object = dict[str, Any]

_decode = msgspec.json.Decoder(dict).decode


def read_object(line: str | bytes) -> Object:
    """The object on a line of JSON Lines. An `InputError` says what the line is instead."""
    try:
        return _decode(line)
    except (ValueError, msgspec.DecodeError, RecursionError):
        pass  # Python's own reader takes the NaN that it writes, and has the plainer messages
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = "nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"is not one JSON object: {getattr(error, 'msg', cause)}") from error
    if not isinstance(row, dict):
        raise InputError("is not a JSON object")
    return row


class JsonLines(Format):
    nests = True

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def tables(self, wanted: Wanted) -> Iterator[pa.Table]:
        return _tables(self._objects(), wanted)

    def _objects(self) -> Iterator[Object]:
        for number, line in filled_lines(self._storage):
            try:
                yield read_object(line)
            except InputError as error:
                raise InputError(f"line {number} {error}") from error

    def place(self, row: int) -> str:
        return f"line {next(islice(filled_lines(self._storage), row, None))[0]}"


class JsonArray(Format):
    nests = True

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def tables(self, wanted: Wanted) -> Iterator[pa.Table]:
        try:
            rows = json.loads(self._storage.open().read())
        except json.JSONDecodeError as error:
            raise InputError(f"line {error.lineno} is not JSON: {error.msg}") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"cannot be read as JSON: {error}") from error
        for index, row in enumerate(rows):
            if not isinstance(row, dict):
                raise InputError(f"{self.place(index)} is not a JSON object")
        return _tables(rows, wanted)


def _tables(objects: Iterable[Object], wanted: Wanted) -> Iterator[pa.Table]:
    rows: list[Object] = []
    keys: list[str] = []
    every_key: dict[str, Any] = {}
    is_regular, most = True, CHUNK_ROWS
    for row in objects:
        if (own := list(row)) != keys:
            keys, is_regular = own, not rows
            every_key |= row
            most = chunk_rows(4 * len(every_key))  # few enough to stay in the processor's cache
        rows.append(row)
        if len(rows) >= most:
            yield _table(rows, every_key, is_regular, wanted)
            rows, keys, every_key, is_regular = [], [], {}, True
    yield _table(rows, every_key, is_regular, wanted)


def _table(rows: list[Object], keys: Iterable[str], is_regular: bool, wanted: Wanted) -> pa.Table:
    if is_regular:
        cells: Iterable[Sequence[Any]] = zip(*map(dict.values, rows), strict=True)
    else:
        cells = (list(map(dict.get, rows, repeat(key))) for key in keys)
    columns: dict[str, pa.Array] = {}
    for key, column in zip(keys, cells, strict=True):
        _add(columns, key, column, wanted)
    return table_of(columns, len(rows))


def _add(columns: dict[str, pa.Array], name: str, cells: Sequence[Any], wanted: Wanted) -> None:
    """Objects within objects become columns with dotted names, so that options can name them."""
    kinds = set(map(type, cells))
    if dict in kinds and name.count(".") < MOST_DOTS:
        inner = [cell if type(cell) is dict else {} for cell in cells]
        keys = dict.fromkeys(key for cell in inner for key in cell)
        if len(keys) <= MOST_INNER_KEYS:
            for key in keys:
                _add(columns, f"{name}.{key}", [cell.get(key) for cell in inner], wanted)
            cells, kinds = [None if type(c) is dict else c for c in cells], kinds - {dict}
            if kinds <= {type(None)}:
                return
    if name in columns:  # both {"a.b": 1} and {"a": {"b": 2}}
        earlier = columns[name].to_pylist()
        if any(a is not None and b is not None for a, b in zip(earlier, cells, strict=True)):
            raise InputError(f"a row has two values for {name!r}, one of them nested")
        columns[name] = as_column(
            [b if a is None else a for a, b in zip(earlier, cells, strict=True)]
        )
    elif name and wanted(name):
        columns[name] = as_column(cells, kinds)
