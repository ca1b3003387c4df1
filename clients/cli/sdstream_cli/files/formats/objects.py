"""JSON objects, one to a line or in one array. A key may change its type at any row.

An integer too long for a float is an id, as in any other text file, so it is kept as text.
"""

import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, repeat
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.json

from sdstream.errors import InputError
from sdstream_cli.files.cells import as_column, has_long_numbers, with_exact_ids
from sdstream_cli.files.formats.base import (
    LINE_BYTES,
    Format,
    Wanted,
    checked_lines,
    chunk_rows,
    filled_lines,
    flattened,
    plain_column,
    table_of,
)
from sdstream_cli.files.storage import Storage

FIRST_BLOCK, BLOCK_CHARACTERS = 2**16, 2**21
# Beyond these an object stays one cell, which the rules for rows flatten or refuse.
MOST_DOTS = 4
MOST_KEYS = 256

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
    """Arrow parses each block of lines whose keys and types are like those before it.

    The first block, and any that is unlike them, is read an object at a time.
    """

    nests = True

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def tables(self, wanted: Wanted) -> Iterator[pa.Table]:
        schema, first, size = None, 1, FIRST_BLOCK
        with self._storage.text() as text:
            while block := text.read(size) + text.readline(LINE_BYTES):
                if schema and (table := _parse_like(schema, block)):
                    names = filter(wanted, filter(None, table.column_names))
                    columns = {name: plain_column(table[name].combine_chunks()) for name in names}
                    yield _with_exact_ids(columns, len(table))
                    first += len(table)
                else:
                    texts = list(checked_lines(io.StringIO(block, newline=""), first))
                    rows = list(_objects(texts, first))
                    yield from _tables(rows, wanted)
                    schema, first = _schema_of(rows, schema), first + len(texts)
                size = min(4 * size, BLOCK_CHARACTERS)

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


def _objects(texts: list[str], first: int) -> Iterator[Object]:
    for number, line in enumerate(texts, first):
        try:
            if not line.isspace():
                yield read_object(line)
        except InputError as error:
            raise InputError(f"line {number} {error}") from error


def _schema_of(rows: list[Object], earlier: pa.Schema | None) -> pa.Schema | None:
    """The types of these rows and the earlier ones, if they agree and are not too many."""
    with suppress(pa.ArrowException, OverflowError, UnicodeError, TypeError):
        schemas = [pa.schema(pa.infer_type(rows)), earlier or pa.schema([])]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        names = flattened(schema.empty_table()).column_names if len(schema) <= MOST_KEYS else []
        if len(set(names)) == len(names) <= MOST_KEYS and names:
            return schema
    return None


def _parse_like(schema: pa.Schema, block: str) -> pa.Table | None:
    n_lines = block.count("\n") + (block[-1] != "\n")
    with suppress(pa.ArrowException, UnicodeError):
        data = block.encode()
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(schema, unexpected_field_behavior="error"),
        )
        if "\\u" in block:  # which may stand for half a character
            table.validate(full=True)
        table = flattened(table)
        floats = (column for column in table.columns if column.type == pa.float64())
        # Arrow also takes an object of several lines, and rounds an integer among floats.
        if len(table) == n_lines and not any(map(has_long_numbers, floats)):
            return table
    return None


def _tables(objects: Iterable[Object], wanted: Wanted) -> Iterator[pa.Table]:
    rows: list[Object] = []
    keys: dict[str, Any] = {}
    for row in objects:
        rows.append(row)
        keys |= row
        if len(rows) >= chunk_rows(len(keys)):
            yield _table(rows, keys, wanted)
            rows, keys = [], {}
    yield _table(rows, keys, wanted)


def _table(rows: list[Object], keys: Iterable[str], wanted: Wanted) -> pa.Table:
    columns: dict[str, pa.Array] = {}
    for key in keys:
        _add(columns, key, list(map(dict.get, rows, repeat(key))), wanted)
    return _with_exact_ids(columns, len(rows))


def _with_exact_ids(columns: dict[str, pa.Array], n_rows: int) -> pa.Table:
    return table_of({name: with_exact_ids(column) for name, column in columns.items()}, n_rows)


def _add(columns: dict[str, pa.Array], name: str, cells: Sequence[Any], wanted: Wanted) -> None:
    """Objects within objects become columns with dotted names, so that options can name them."""
    kinds = set(map(type, cells))
    if dict in kinds and name.count(".") < MOST_DOTS:
        inner = [cell if type(cell) is dict else {} for cell in cells]
        keys = dict.fromkeys(key for cell in inner for key in cell)
        if len(keys) <= MOST_KEYS:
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
