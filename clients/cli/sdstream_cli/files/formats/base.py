"""What the formats share."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import IO, Any

import pyarrow as pa

from sdstream.errors import InputError
from sdstream_cli.files.cells import as_column
from sdstream_cli.files.storage import Storage

CHUNK_CELLS = 2**20
CHUNK_ROWS = 2**14
LINE_BYTES = 2**19
UNDECODABLE = re.compile("[\udc80-\udcff]")

Wanted = Callable[[str], bool]


class Format:
    """Text is left as it was typed, and values that the format gives a type keep it."""

    is_quick = False  # whether reading it again costs less than keeping a copy of its tables
    nests = False  # whether a dotted name stands for a part of another column
    notes: Sequence[str] = ()  # what was left out, once the tables have been read

    def tables(self, wanted: Wanted) -> Iterator[pa.Table]:
        """The wanted columns of every row, a bounded number of cells at a time."""
        raise NotImplementedError

    def place(self, row: int) -> str:
        """Where a user finds the row with this index. May read the file again."""
        return f"row {row + 1}"


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()


def is_within(column: str, name: str) -> bool:
    """Whether the column has this name, or is a nested part of the one that has."""
    return f"{fold(column)}.".startswith(f"{fold(name)}.")


def chunk_rows(columns: int) -> int:
    return max(1, min(CHUNK_ROWS, CHUNK_CELLS // max(columns, 1)))


def table_of(columns: dict[str, pa.Array], n_rows: int) -> pa.Table:
    # The unnamed column keeps the number of rows when no other is wanted.
    return pa.table({"": pa.nulls(n_rows, pa.string())} | columns)


def tables_of_rows(
    rows: Iterable[Sequence[Any]], names: Sequence[str], wanted: Wanted
) -> Iterator[pa.Table]:
    """Tables from rows of Python values, each of which has a value for every name."""
    kept, rows = [bool(name) and wanted(name) for name in names], iter(rows)
    while part := list(islice(rows, chunk_rows(len(names)))):
        columns = zip(names, kept, zip(*part, strict=True), strict=True)
        yield table_of({name: as_column(cells) for name, keep, cells in columns if keep}, len(part))


def flattened(table: pa.Table) -> pa.Table:
    """The table with a column of a dotted name for each part of a struct."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def plain_column(column: pa.Array) -> pa.Array:
    """A column of any type as text, numbers or dates, or else as `as_column` keeps its values."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind, types = column.type, pa.types
    if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null()) or types.is_time(kind):
        return column.cast(pa.string())
    if types.is_duration(kind):
        per_second = pa.scalar(1, pa.duration("s")).cast(kind).value
        return pa.array(column.cast(pa.int64()).to_numpy(zero_copy_only=False) / per_second)
    if types.is_primitive(kind) or types.is_decimal(kind):
        return column
    return as_column(column.to_pylist(maps_as_pydicts="lossy"))


def lines(storage: Storage) -> Iterator[str]:
    with storage.text() as text:
        yield from checked_lines(text)


def checked_lines(text: IO[str], first: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LINE_BYTES), ""), first):
        if len(line) == LINE_BYTES:
            raise InputError(f"line {number} is over {LINE_BYTES:,} bytes long")
        if (number == 1 and "\0" in line) or (not line.isascii() and UNDECODABLE.search(line)):
            raise InputError(
                f"line {number} is not UTF-8 text; "
                "name the encoding, such as --encoding cp1252 or --encoding utf-16"
            )
        yield line


def filled_lines(storage: Storage) -> Iterator[tuple[int, str]]:
    return ((n, line) for n, line in enumerate(lines(storage), 1) if not line.isspace())
