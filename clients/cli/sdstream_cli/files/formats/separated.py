"""Separated values. Arrow parses them; Python's slower reader knows the line numbers."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sdstream.errors import InputError
from sdstream_cli.files.cells import text_bytes
from sdstream_cli.files.formats.base import LINE_BYTES, Format, Wanted, chunk_rows, fold, lines
from sdstream_cli.files.formats.heading import (
    FOOT_ROWS,
    HEAD_ROWS,
    PADDING,
    REPEATED_HEADER,
    Record,
    find_header,
    is_footer,
    is_note,
    left_out,
    repeats_header,
)
from sdstream_cli.files.options import FileOptions
from sdstream_cli.files.storage import Storage

SEPARATORS = ",;\t|"
SPACES = " "  # as a separator, any run of spaces and tabs
BLOCK_BYTES = 4 * LINE_BYTES
QUOTED = r'^"((?:[^"]|"")*)"$'


class Separated(Format):
    def __init__(
        self, storage: Storage, head: list[str], options: FileOptions, known: set[str]
    ) -> None:
        csv.field_size_limit(LINE_BYTES)
        self._storage = storage
        self._separator = _separator(head, known)
        self._quotes_are_text = self._separator == "\t" and _quotes_join_nothing(storage, head)
        width = _regularity(head, self._separator, self._quotes_are_text)[1]
        records = list(islice(self._all_records(), HEAD_ROWS + (options.header_row or 0)))
        self._names, self._header_end, self._notes = find_header(records, width, options, known)
        self.notes = self._notes
        # Arrow knows neither runs of spaces, nor a quote that follows a space.
        padded = f'{re.escape(self._separator)} +"[^"{self._separator}\\r\\n]'
        self._is_padded = self._separator == SPACES or any(re.search(padded, s) for s in head)

    def tables(self, wanted: Wanted) -> Iterator[pa.Table]:
        kept = {str(i): name for i, name in enumerate(self._names) if name and wanted(name)}
        if next(self._records(), None):
            tables = self._parse_slowly() if self._is_padded else self._parse()
            tables = map(self._without_headers, map(_without_blank_rows, tables))
            for table in self._without_footer(tables):
                yield table.select(list(kept)).rename_columns(kept)

    def place(self, row: int) -> str:
        return f"line {next(islice(self._records(), row, None)).line}"

    def _parse(self) -> Iterator[pa.Table]:
        keys = [str(i) for i in range(len(self._names))]
        ragged: list[str] = []

        def pass_over(row: pyarrow.csv.InvalidRow) -> str:
            if row.text.replace(self._separator, "").strip():
                ragged.append(row.text)
            return "error" if len(ragged) > FOOT_ROWS else "skip"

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
                    quote_char=False if self._quotes_are_text else '"',
                    newlines_in_values=True,
                    invalid_row_handler=pass_over,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
            )
            last_cell = ""
            for batch in reader:
                last_cell = batch.column(keys[-1])[-1].as_py() if len(batch) else last_cell
                columns = map(_unquoted, batch.columns) if self._quotes_are_text else batch.columns
                yield pa.table(list(columns), keys)
        except pa.ArrowInvalid as error:
            self._find_fault()
            raise InputError(f"has a line of over {LINE_BYTES:,} bytes ({error})") from error
        if ragged or "\n" in last_cell:  # Arrow lets an open quote swallow the rest of the file
            self._find_fault(strict="\n" in last_cell)

    def _parse_slowly(self) -> Iterator[pa.Table]:
        records = self._records()
        while rows := [r.cells for r in islice(records, chunk_rows(len(self._names)))]:
            yield pa.table({str(i): column for i, column in enumerate(zip(*rows, strict=True))})

    def _without_headers(self, table: pa.Table) -> pa.Table:
        if not repeats_header(self._names, self._names):
            return table
        rest = _without_rows(table, self._names, lambda texts: pc.utf8_trim(texts, PADDING))
        if len(rest) < len(table):
            self._notes.append(REPEATED_HEADER)
        return rest

    def _without_footer(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        held = None
        for table in tables:
            if held is not None and len(table) <= FOOT_ROWS:
                table = pa.concat_tables([held, table])
            elif held is not None:
                yield held
            held = table
        if held is None:
            return
        last = held

        def above(j: int) -> list[str]:
            return list(last[j][:-1].unique().to_pylist())

        for _ in range(min(FOOT_ROWS, len(last) - 1)):
            if not is_footer(cells := [column[-1].as_py() for column in last.columns], above):
                break
            self._notes.append(left_out(cells))
            last = last[:-1]
        yield last

    def _find_fault(self, strict: bool = True) -> None:
        for _ in self._records(strict):
            pass

    def _records(self, strict: bool = False) -> Iterator[Record]:
        """The records of the header's width. Others may only be notes under the table."""
        footer: list[Record] = []
        end = self._header_end  # of the last line with something on it
        for record in self._all_records(strict):
            if record.line <= self._header_end or not "".join(record.cells).strip():
                continue
            if repeats_header(record.cells, self._names):
                self._notes.append(REPEATED_HEADER)
            elif len(record.cells) == len(self._names):
                if footer and not is_footer(record.cells, lambda j: ()):
                    raise self._ragged(footer[0])
                yield record
            elif len(footer) < FOOT_ROWS and is_note(
                record.cells, record.line > end + 1 or bool(footer)
            ):
                footer.append(record)
            else:
                raise self._ragged([*footer, record][0])
            end = record.last_line
        self._notes += [left_out(record.cells) for record in footer]

    def _ragged(self, record: Record) -> InputError:
        above = f"the header on line {self._header_end}" if self._header_end else "the first row"
        return InputError(
            f"line {record.line} has {len(record.cells)} fields separated by {self._separator!r}, "
            f"but {above} has {len(self._names)}"
        )

    def _all_records(self, strict: bool = False) -> Iterator[Record]:
        reader = _reader(lines(self._storage), self._separator, self._quotes_are_text, strict)
        start = 1
        try:
            for cells in reader:
                if self._quotes_are_text:
                    cells = [_unquote(cell) for cell in cells]
                yield Record(start, reader.line_num, cells)
                start = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"line {start} has a stray or unclosed quote ({error})") from error


def _reader(
    source: Iterable[str], separator: str, quotes_are_text: bool, strict: bool = False
) -> Any:
    if separator == SPACES:
        source = (line.strip().replace("\t", " ") + "\n" for line in source)
    quoting: Any = csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL
    return csv.reader(
        source, delimiter=separator, skipinitialspace=True, strict=strict, quoting=quoting
    )


def _separator(head: list[str], known: set[str]) -> str:
    def regularity(separator: str) -> tuple[int, int]:
        return max(_regularity(head, separator), _regularity(head, separator, separator == "\t"))

    best = max(SEPARATORS, key=regularity)
    spaced = _regularity(head, SPACES)
    if 2 * spaced[0] <= len(head) or fold(head[0]) in known:
        return best
    # Any text has spaces, so they must split more lines alike, or be lined up in runs.
    is_aligned = best == "\t" and spaced > regularity(best) and "  " in head[-1]
    return SPACES if is_aligned or spaced[0] > 2 * regularity(best)[0] else best


def _regularity(head: list[str], separator: str, quotes_are_text: bool = False) -> tuple[int, int]:
    """How many of the lines split into their commonest number of fields, and that number."""
    widths: Counter[int] = Counter()
    with suppress(csv.Error):  # an open quote, which is reported later with its line
        widths.update(len(row) for row in _reader(head, separator, quotes_are_text) if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _quotes_join_nothing(storage: Storage, head: list[str]) -> bool:
    """Many programs write tabs without quoting, and a cell may then start with a quote.

    A file that needs its quotes, for a tab or a line break in a cell, has a line with quotes and
    another number of tabs than the rest.
    """
    tabs = _regularity(head, "\t", quotes_are_text=True)[1] - 1
    return all(line.count("\t") == tabs for line in lines(storage) if '"' in line)


def _unquote(cell: str) -> str:
    return match[1].replace('""', '"') if (match := re.match(QUOTED, cell)) else cell


def _unquoted(texts: pa.Array) -> pa.Array:
    if b'"' not in text_bytes(texts):
        return texts
    inside = pc.replace_substring(pc.utf8_slice_codeunits(texts, 1, -1), '""', '"')
    return pc.if_else(pc.match_substring_regex(texts, QUOTED), inside, texts)


def _without_blank_rows(table: pa.Table) -> pa.Table:
    return _without_rows(table, [""] * table.num_columns, pc.utf8_trim_whitespace)


def _without_rows(table: pa.Table, cells: list[str], trim: Callable[[Any], Any]) -> pa.Table:
    """The table without the rows that have these cells, once trimmed."""
    same = None
    for column, cell in zip(table.columns, cells, strict=True):
        equal = pc.equal(trim(column), cell)
        same = equal if same is None else pc.and_(same, equal)
        if not pc.any(same).as_py():
            return table
    return table.filter(pc.invert(same))
