"""CSV, JSON Lines and Parquet as streams of Arrow tables, with text left as it was typed."""

import csv
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, repeat
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sdstream.errors import InputError
from sdstream_cli.files.ordering import spool, spooled
from sdstream_cli.files.storage import Storage

CHUNK_CELLS = 2**20
CHUNK_ROWS = 2**14
BLOCK_BYTES = 2**19  # also the longest line
HEAD_LINES = 50
SEPARATORS = ",;\t|"
UNDECODABLE = re.compile("[\0\udc80-\udcff]")

Wanted = Callable[[str], bool]
Record = tuple[int, int, list[str]]  # its first line, its last line and its cells


class Format(Protocol):
    def tables(self, wanted: Wanted) -> Iterator[pa.Table]:
        """The wanted columns of every row, a bounded number of cells at a time.

        The first pass runs to the end, and wants every column that a later one does.
        """

    def place(self, row: int) -> str:
        """Where a user finds the row with this index. May read the file again."""


def open_format(storage: Storage, known_names: Iterable[str]) -> Format:
    """Tell the format from the content. `known_names` help to find a header below a title."""
    if storage.is_parquet:
        return Parquet(storage)
    head = [line for _, line in islice(_lines(storage), HEAD_LINES)]
    if not head:
        raise InputError("is empty")
    if re.match(r"\s*\[\s*\{", "".join(head[:2])):
        raise InputError("is one JSON array; write one object a line, as `jq -c '.[]'` does")
    if any(re.match(r'\s*\{\s*"', line) for line in head[:2]) or head[0].strip() in ("{", "{}"):
        return JsonLines(storage)
    return Csv(storage, head, {fold(name) for name in known_names})


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip()).casefold()


def chunk_rows(columns: int) -> int:
    return max(1, min(CHUNK_ROWS, CHUNK_CELLS // max(columns, 1)))


def _decoded(storage: Storage) -> Iterator[str]:
    with storage.text() as text:
        for number, line in enumerate(iter(lambda: text.readline(BLOCK_BYTES), ""), 1):
            if len(line) == BLOCK_BYTES:
                raise InputError(f"line {number} is over {BLOCK_BYTES:,} bytes long")
            if (not line.isascii() or (number == 1 and "\0" in line)) and UNDECODABLE.search(line):
                raise InputError(
                    f"line {number} is not UTF-8 text; "
                    "name the encoding, such as --encoding cp1252 or --encoding utf-16"
                )
            yield line


def _lines(storage: Storage) -> Iterator[tuple[int, str]]:
    return ((n, line) for n, line in enumerate(_decoded(storage), 1) if not line.isspace())


class Csv:
    """Separated values. Arrow parses them; Python's slower reader knows the line numbers."""

    def __init__(self, storage: Storage, head: list[str], known_names: set[str]) -> None:
        csv.field_size_limit(BLOCK_BYTES)
        self._storage = storage
        self._separator = max(SEPARATORS, key=lambda separator: _regularity(head, separator))
        records = list(islice(self._all_records(), HEAD_LINES))
        width = _regularity(head, self._separator)[1]
        first_line, self._header_end, header = _header(records, width, known_names)
        self._names = [name.strip() for name in header]
        for name, count in Counter(filter(None, self._names)).items():
            if count > 1:
                raise InputError(f"line {first_line}, the header, has {count} columns {name!r}")
        # Arrow does not see a quote that follows a space.
        self._padded = any(
            re.search(f'{re.escape(self._separator)} +"[^"{self._separator}\\r\\n]', line)
            for line in head
        )

    def tables(self, wanted: Wanted) -> Iterator[pa.Table]:
        kept = {str(i): name for i, name in enumerate(self._names) if name and wanted(name)}
        if next(self._records(), None):
            for table in self._parse_slowly() if self._padded else self._parse():
                yield _without_blank_rows(table).select(list(kept)).rename_columns(kept)

    def place(self, row: int) -> str:
        return f"line {next(islice(self._records(), row, None))[0]}"

    def _parse(self) -> Iterator[pa.Table]:
        keys = [str(i) for i in range(len(self._names))]
        try:
            reader = pyarrow.csv.open_csv(
                self._storage.open(),
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=BLOCK_BYTES,
                    skip_rows=self._header_end,
                    column_names=keys,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._separator,
                    newlines_in_values=True,
                    invalid_row_handler=lambda row: (
                        "error" if row.text.replace(self._separator, "").strip() else "skip"
                    ),
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
            )
            last_cell = ""
            for batch in reader:
                last_cell = batch.column(keys[-1])[-1].as_py() if len(batch) else last_cell
                yield pa.table(batch)
        except pa.ArrowInvalid as error:
            self._find_fault()
            raise InputError(f"has a line of over {BLOCK_BYTES:,} bytes ({error})") from error
        if "\n" in last_cell:  # Arrow lets an open quote swallow the rest of the file
            self._find_fault()

    def _parse_slowly(self) -> Iterator[pa.Table]:
        records = self._records()
        while rows := [cells for _, cells in islice(records, chunk_rows(len(self._names)))]:
            yield pa.table({str(i): column for i, column in enumerate(zip(*rows, strict=True))})

    def _find_fault(self) -> None:
        for _ in self._records(strict=True):
            pass

    def _records(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        for line, _, cells in self._all_records(strict):
            if line > self._header_end and "".join(cells).strip():
                if len(cells) != len(self._names):
                    raise InputError(
                        f"line {line} has {len(cells)} fields separated by {self._separator!r}, "
                        f"but the header on line {self._header_end} has {len(self._names)}"
                    )
                yield line, cells

    def _all_records(self, strict: bool = False) -> Iterator[Record]:
        reader = csv.reader(
            _decoded(self._storage), delimiter=self._separator, skipinitialspace=True, strict=strict
        )
        start = 1
        try:
            for cells in reader:
                yield start, reader.line_num, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"line {start} has a stray or unclosed quote ({error})") from error


def _header(records: list[Record], width: int, known_names: set[str]) -> Record:
    """The record that names the columns, below any titles."""
    # What follows the fullest record is data, even if a cell equals a name, as in `--target fraud`.
    # The first cell does not count, since pandas leaves its index unnamed.
    sizes = [_n_filled(cells[1:]) if len(cells) == width else 0 for _, _, cells in records]
    if any(sizes):
        records = records[: sizes.index(max(sizes)) + 1]
    filled = [r for r in records if 2 * _n_filled(r[2]) > width]
    named = [r for r in filled if known_names.intersection(map(fold, r[2]))]
    named += [r for r in records if r[2] and known_names.issuperset(map(fold, r[2]))]
    return (named or filled or records)[0]


def _n_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _regularity(lines: list[str], separator: str) -> tuple[int, int]:
    """How many of the lines split into their commonest number of fields, and that number."""
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    widths: Counter[int] = Counter()
    with suppress(csv.Error):  # an open quote, which is reported later with its line
        widths.update(len(row) for row in rows if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _without_blank_rows(table: pa.Table) -> pa.Table:
    blank = None
    for column in table.columns:
        empty = pc.invert(pc.cast(pc.binary_length(pc.utf8_trim_whitespace(column)), pa.bool_()))
        blank = empty if blank is None else pc.and_(blank, empty)
        if not pc.any(blank).as_py():
            return table
    return table.filter(pc.invert(blank))


class JsonLines:
    """One object a line. Numbers are kept as typed, so a key may change its type at any line."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def tables(self, wanted: Wanted) -> Iterator[pa.Table]:
        # Parsing is slow, so later passes read what the first one kept.
        kept = self._storage.scratch / "parsed"
        if kept.exists():
            for table in spooled(kept):
                yield table.select(
                    [name for name in table.column_names if not name or wanted(name)]
                )
        else:
            for table in self._parse(wanted):
                spool(table, kept)
                yield table

    def _parse(self, wanted: Wanted) -> Iterator[pa.Table]:
        decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode
        rows: list[dict[str, Any]] = []
        numbers: list[int] = []
        keys: dict[str, Any] = {}
        for number, line in _lines(self._storage):
            try:
                row = decode(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "nested too deeply")
                raise InputError(f"line {number} is not one JSON object: {cause}") from error
            if not isinstance(row, dict):
                raise InputError(f"line {number} is not a JSON object")
            rows.append(row)
            numbers.append(number)
            keys |= row
            if len(rows) >= chunk_rows(len(keys)):
                yield _json_table(rows, numbers, filter(wanted, keys))
                rows, numbers, keys = [], [], {}
        yield _json_table(rows, numbers, filter(wanted, keys))

    def place(self, row: int) -> str:
        return f"line {next(islice(_lines(self._storage), row, None))[0]}"


def _json_table(rows: list[dict[str, Any]], lines: Sequence[int], keys: Iterable[str]) -> pa.Table:
    # The unnamed column keeps the number of rows when none of them has a wanted key.
    columns = {"": pa.nulls(len(rows), pa.string())}
    for key in keys:
        cells = list(map(dict.get, rows, repeat(key)))
        try:
            columns[key] = pa.array(cells, pa.string())
        except (pa.ArrowException, UnicodeError):
            columns[key] = pa.array(map(_json_text, cells, repeat(key), lines), pa.string())
    return pa.table(columns)


def _json_text(value: Any, key: str, line: int) -> str | None:
    if isinstance(value, bool):
        return "true" if value else "false"
    if value is None or (isinstance(value, str) and not re.search("[\ud800-\udfff]", value)):
        return value
    raise InputError(f"line {line}: {key!r} is not a number or text; leave it out with --ignore")


class Parquet:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def tables(self, wanted: Wanted) -> Iterator[pa.Table]:
        from pyarrow import parquet

        with parquet.ParquetFile(self._storage.open(), buffer_size=2**16, pre_buffer=False) as file:
            names = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]
            names = list(filter(wanted, names))
            schema = pa.schema((n, _plain_type(file.schema_arrow.field(n))) for n in names)
            for batch in file.iter_batches(chunk_rows(len(names)), columns=names):
                yield pa.table(batch).cast(schema)

    def place(self, row: int) -> str:
        return f"row {row + 1}"


def _plain_type(field: pa.Field) -> pa.DataType:
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        return pa.string()
    if not re.match("bool|u?int|halffloat|float|double|decimal|date|timestamp", str(kind)):
        raise InputError(f"column {field.name!r} holds {kind}; leave it out with --ignore")
    return kind
