"""Puts a file's rows in another order without holding them all in memory."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sdstream_cli.files.cells import widened
from sdstream_cli.files.formats.base import chunk_rows

BUCKET_ROWS = 2**16
MAX_BUCKETS = 256
RANK = "\0rank"


def reordered(
    tables: Iterable[pa.Table], order: NDArray[np.intp], scratch: Path
) -> Iterator[pa.Table]:
    """Rows `order[0]`, `order[1]`, ...: dealt into files by rank, then sorted a file at a time."""
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    bucket_rows = max(BUCKET_ROWS, -(-len(order) // MAX_BUCKETS))
    paths = [scratch / f"bucket-{start}" for start in range(0, len(order), bucket_rows)]
    for path in paths:
        path.write_bytes(b"")
    for table in tables:
        own, ranks = ranks[: len(table)], ranks[len(table) :]
        ranked, buckets = table.append_column(RANK, pa.array(own)), own // bucket_rows
        for bucket in np.unique(buckets):
            spool(ranked.filter(buckets == bucket), paths[bucket])
    for path in paths:
        yield joined(list(spooled(path))).sort_by(RANK).drop_columns(RANK)
        path.unlink()


def spool(table: pa.Table, path: Path) -> None:
    """Add a table to a file, as an Arrow stream of its own: tables of JSON differ in columns."""
    with path.open("ab") as file, pa.ipc.new_stream(file, table.schema) as stream:
        stream.write(table)


def spooled(path: Path) -> Iterator[pa.Table]:
    with pa.OSFile(bytes(path)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()


def joined(tables: list[pa.Table]) -> pa.Table:
    """One table. A column whose type differs between them gets one that holds all its values."""
    types: dict[str, set[pa.DataType]] = {}
    for table in tables:
        for field in table.schema:
            types.setdefault(field.name, set()).add(field.type)
    for name in (name for name, own in types.items() if len(own) > 1):
        tables = [
            t.set_column(t.column_names.index(name), name, widened(t[name], types[name]))
            if name in t.column_names
            else t
            for t in tables
        ]
    return pa.concat_tables(tables, promote_options="default")


def regrouped(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows in contiguous tables, large enough that Python's work per column is small."""
    held: list[pa.Table] = []
    for table in tables:
        size = chunk_rows(table.num_columns)
        for start in range(0, len(table), size):
            if held and held[0].schema != table.schema:
                yield joined(held).combine_chunks()
                held = []
            held.append(table[start : start + size])
            if 2 * sum(map(len, held)) >= size:
                yield joined(held).combine_chunks()
                held = []
    if held:
        yield joined(held).combine_chunks()
