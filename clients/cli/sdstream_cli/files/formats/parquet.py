"""Parquet, whose structs become columns with dotted names."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from sdstream_cli.files.cells import as_column
from sdstream_cli.files.formats.base import (
    Format,
    Wanted,
    chunk_rows,
    flattened,
    plain_column,
    table_of,
)
from sdstream_cli.files.storage import Storage

TRAILER_BYTES = 8  # the length of the footer, and the magic number


class Parquet(Format):
    is_quick = nests = True

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._has_wide_integers = False

    def tables(self, wanted: Wanted) -> Iterator[pa.Table]:
        with self._open() as file:
            leaves = {
                field.name: flattened(pa.schema([field]).empty_table()).column_names
                for field in file.schema_arrow
                if not field.name.startswith("__index_level_")
            }
            kept = {top: list(filter(wanted, names)) for top, names in leaves.items()}
            names = [name for own in kept.values() for name in own]
            tops = [top for top, own in kept.items() if own]
            for batch in file.iter_batches(chunk_rows(len(names)), columns=tops):
                table = flattened(pa.table(batch))
                columns = {name: self._plain(table[name].combine_chunks()) for name in names}
                yield table_of(columns, len(batch))

    def _open(self, metadata: Any = None) -> Any:
        from pyarrow import parquet

        try:
            return parquet.ParquetFile(
                self._storage.open(),
                metadata=metadata,
                buffer_size=2**16,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",  # in nanoseconds, dates past 2262 wrap around
            )
        except pa.ArrowNotImplementedError as error:
            if metadata or "more than 64 bits" not in str(error):
                raise
        # Arrow stops at polars' Int128 in the copy of the schema that polars adds to the footer.
        # With that copy's key renamed, it reads such a column as 16 bytes.
        file = self._storage.open()
        length = int.from_bytes(file.read_at(4, file.size() - TRAILER_BYTES), "little")
        footer = file.read_at(length + TRAILER_BYTES, file.size() - TRAILER_BYTES - length)
        footer = b"PAR1" + footer.replace(b"ARROW:schema", b"other:schema")
        self._has_wide_integers = True
        return self._open(parquet.read_metadata(pa.BufferReader(footer)))

    def _plain(self, column: pa.Array) -> pa.Array:
        if self._has_wide_integers and column.type == pa.binary(16):
            cells = column.to_pylist()
            return as_column([c and int.from_bytes(c, "little", signed=True) for c in cells])
        return plain_column(column)
