"""A sheet of an Excel or OpenDocument workbook, read by calamine."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from sdstream.errors import InputError
from sdstream_cli.failures import listed
from sdstream_cli.files.cells import as_text
from sdstream_cli.files.formats.base import Format, Wanted, fold, tables_of_rows
from sdstream_cli.files.formats.heading import (
    FOOT_ROWS,
    HEAD_ROWS,
    REPEATED_HEADER,
    Record,
    find_header,
    is_footer,
    left_out,
    repeats_header,
)
from sdstream_cli.files.options import FileOptions
from sdstream_cli.files.storage import Storage


class Workbook(Format):
    def __init__(self, storage: Storage, options: FileOptions, known: set[str]) -> None:
        notes: list[str] = []
        rows = _read_sheet(storage, options.sheet, known, notes)
        used = [j for j, cells in enumerate(zip(*rows, strict=True)) if not _is_blank(cells)]
        if len(used) < len(rows[0]):
            rows = [[row[j] for j in used] for row in rows]
        head = rows[: HEAD_ROWS + (options.header_row or 0)]
        records = [Record(n, n, _texts(row)) for n, row in enumerate(head, 1)]
        self._names, end, header_notes = find_header(records, len(used), options, known)
        filled = [n for n, row in enumerate(rows[end:], end + 1) if not _is_blank(row)]
        self._numbers = [n for n in filled if not self._is_header(rows[n - 1])]
        if len(self._numbers) < len(filled):
            notes.append(REPEATED_HEADER)
        self._rows = [rows[n - 1] for n in self._numbers]

        def above(j: int) -> list[str]:
            return [row[j] for row in self._rows[:-1] if isinstance(row[j], str)]

        for _ in range(min(FOOT_ROWS, len(self._rows) - 1)):
            if not is_footer(_texts(self._rows[-1]), above):
                break
            notes.append(left_out(_texts(self._rows.pop())))
        self.notes = header_notes + notes

    def tables(self, wanted: Wanted) -> Iterator[pa.Table]:
        rows = ([None if cell == "" else cell for cell in row] for row in self._rows)
        return tables_of_rows(rows, self._names, wanted)

    def _is_header(self, row: list[Any]) -> bool:
        return all(type(cell) is str for cell in row) and repeats_header(row, self._names)

    def place(self, row: int) -> str:
        return f"row {self._numbers[row]}"


def _read_sheet(
    storage: Storage, chosen: str | None, known: set[str], notes: list[str]
) -> list[list[Any]]:
    """The named sheet, or else the first of those that hold most of the `known` names."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with storage.path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        names = [name for name in book.sheet_names if not chosen or fold(name) == fold(chosen)]
        if not names:
            raise InputError(f"has no sheet {chosen!r}, only {listed(book.sheet_names)}")
        every = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
    except CalamineError as error:
        raise InputError(f"cannot be read as a workbook: {error}") from error
    if not (sheets := {name: sheet for name, sheet in every.items() if sheet.height}):
        raise InputError("is empty")

    def n_known(name: str) -> int:
        head = sheets[name].to_python(nrows=HEAD_ROWS)
        return len(known.intersection(fold(text) for row in head for text in _texts(row)))

    best = max(sheets, key=n_known)
    if len(sheets) > 1:
        notes.append(f"only its sheet {best!r} is read; --sheet names another")
    return sheets[best].to_python(skip_empty_area=False)


def _texts(row: list[Any]) -> list[str]:
    return [as_text(cell) or "" for cell in row]


def _is_blank(cells: Any) -> bool:
    return all(isinstance(cell, str) and not cell.strip() for cell in cells)
