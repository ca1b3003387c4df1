"""What people put around a table: titles, a second header row, totals and notes."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sdstream.errors import InputError
from sdstream.inputs.rows import MISSING_TEXTS
from sdstream_cli.files.formats.base import fold
from sdstream_cli.files.options import FileOptions

HEAD_ROWS = 50
FOOT_ROWS = 20
EXTRA_HEADER_ROWS = 2
PADDING = " \t\ufeff"  # a joined file brings its own byte-order mark
REPEATED_HEADER = "rows that repeat the header are left out"
FIGURE = re.compile(r"[-+(]?[$€£¥₹]? ?-?[.,]?\d[\d.,:/' \xa0\u202fTZeE+-]*(\s?\D{1,7})?")
TOTAL = re.compile(
    r"(grand |sub-?|overall )?(totals?|totale|totaal|sum|summe|somme|gesamt\w*"
    r"|итого|合計|合计|总计)\b.{0,20}",
    re.I,
)
AVERAGE = re.compile("(average|mean):?", re.I)
NOTE = re.compile(
    r"(sources?|notes?|quelle|generated|exported|printed|created|copyright|end of|data as of)\b"
    r"|[©*†#] ?\w|```$|\(?\d+ (rows?|records?)\b",
    re.I,
)


class Record(NamedTuple):
    line: int
    last_line: int
    cells: list[str]


class Header(NamedTuple):
    names: list[str]
    last_line: int  # the rows begin after it
    notes: list[str]


def find_header(records: list[Record], width: int, options: FileOptions, known: set[str]) -> Header:
    """The names of the columns, from a file's first records. `known` names are folded."""
    full = [r for r in records if len(r.cells) == width and 2 * n_filled(r.cells) > width]
    if options.no_header:
        names = [str(number) for number in range(1, width + 1)]
        names[-1] = next(iter(known & {"last", "-1"}), names[-1])
        return Header(names, full[0].line - 1 if full else 0, [])
    sample = _Sample(full)
    if options.header_row:
        header = next((r for r in records if r.line == options.header_row), None)
        if header is None or not n_filled(header.cells):
            raise InputError(f"no row of names starts on line {options.header_row}")
    else:
        header = _likeliest(records, width, known, sample)
        if header in full and sample.is_data(header, known):
            raise InputError(
                f"line {header.line} looks like data, not like the names of columns; give "
                f"--no-header, which names them 1 to {width}, or else --header-row {header.line}"
            )
    names = [name.strip() for name in header.cells]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(f"line {header.line}, the header, has {count} columns {name!r}")
    last, notes = header, []
    below = [r for r in records if r.line > header.line and n_filled(r.cells)]
    for record in below[:EXTRA_HEADER_ROWS]:
        if len(record.cells) != width or not sample.is_second_header(record):
            break
        last = record
        notes.append(f"line {record.line} is left out as part of the header")
    return Header(names, last.last_line, notes)


def _likeliest(records: list[Record], width: int, known: set[str], sample: "_Sample") -> Record:
    # Past the fullest record, a cell that equals a name may well be data, as in `--target fraud`.
    # The first cell does not count, since pandas leaves its index unnamed.
    sizes = [n_filled(r.cells[1:]) if len(r.cells) == width else 0 for r in records]
    if any(sizes):
        end = sizes.index(max(sizes)) + 1
        for record in records[end : end + EXTRA_HEADER_ROWS]:
            if len(record.cells) != width or not sample.may_be_names(record):
                break
            end += 1
        records = records[:end]
    filled = [r for r in records if 2 * n_filled(r.cells) > width]
    named = [r for r in filled if known.intersection(map(fold, r.cells))]
    # A name that spans two header rows stands in both, and the lower has the other names.
    named.sort(key=lambda r: (-len(set(r.cells) - {""}), r.line))
    named += [r for r in records if r.cells and known.issuperset(map(fold, r.cells))]
    return (named or filled or records)[0]


class _Sample:
    """The first rows of a table, against which a record is seen to be data or not."""

    def __init__(self, records: list[Record]) -> None:
        self._records = records

    def _columns(self, record: Record) -> list[tuple[str, list[str], bool]]:
        """Each cell with the values below it, and whether those are mostly figures."""
        below = [r.cells for r in self._records if r.line > record.line and r.cells != record.cells]
        columns = []
        for j, cell in enumerate(record.cells):
            values = [cells[j].strip() for cells in below if not _is_missing(cells[j])]
            columns.append((cell.strip(), values, 2 * sum(map(is_figure, values)) > len(values)))
        return columns

    def is_unlike_data(self, record: Record) -> bool:
        columns = self._columns(record)
        return any(len(values) > 1 for _, values, _ in columns) and not any(
            cell in values or is_figure(cell) for cell, values, _ in columns
        )

    def may_be_names(self, record: Record) -> bool:
        """Words above all the figures show it, even if the target is named like a class."""
        above = [cell for cell, _, has_figures in self._columns(record) if has_figures]
        is_words = not any(map(is_figure, record.cells)) and not any(map(_is_missing, above))
        return (bool(above) and is_words) or self.is_unlike_data(record)

    def is_second_header(self, record: Record) -> bool:
        """Such as units above figures, or a survey's questions above its few answers."""
        columns = self._columns(record)
        above = [cell for cell, _, has_figures in columns if has_figures]
        is_words = 2 * sum(not _is_missing(cell) for cell in above) >= len(above) > 0
        questions = sum(_is_prose(c) and 4 * len(set(v)) <= len(v) for c, v, _ in columns if v)
        return self.is_unlike_data(record) and (is_words or questions > 1)

    def is_data(self, record: Record, known: set[str]) -> bool:
        counting = [list(map(str, range(n, n + len(record.cells)))) for n in (0, 1)]
        if record.cells in counting:  # as pandas names the columns of an array
            return False
        alike = 0
        for cell, values, has_figures in self._columns(record):
            if cell in values or (has_figures and is_figure(cell)):
                alike += 1
            elif fold(cell) in known or (has_figures and not _is_missing(cell)):
                return False
        return 2 * alike >= len(record.cells)


def repeats_header(cells: Sequence[str], names: Sequence[str]) -> bool:
    """As where files were joined end to end. Names that are figures could be a row's values."""
    is_same = len(cells) == len(names) > 1 and all(
        cell.strip(PADDING) == name for cell, name in zip(cells, names, strict=True)
    )
    return is_same and not all(map(is_figure, filter(None, names)))


def is_footer(cells: Sequence[str], above: Callable[[int], Sequence[str]]) -> bool:
    """Whether a last row is a total or a note. `above` gives a column's texts higher up."""
    words = {j: cell.strip() for j, cell in enumerate(cells) if not _is_missing(cell)}
    figures = {j for j, cell in words.items() if is_figure(cell) and not NOTE.match(cell)}
    if len(cells) < 2 or not (texts := {j: words[j] for j in words.keys() - figures}):
        return False
    j, first = min(texts.items())
    if all(map(TOTAL.fullmatch, texts.values())) or (AVERAGE.fullmatch(first) and len(texts) == 1):
        # "Average" may well be a class, so it counts only at the start of the row.
        is_one = j == min(words) or not AVERAGE.fullmatch(first)
    elif len(words) > 1:
        is_one = False
    else:
        is_one = bool(NOTE.match(first)) or (_is_prose(first) and not any(map(_is_prose, above(j))))
    return is_one and first not in map(str.strip, above(j))


def is_note(cells: Sequence[str], follows_gap: bool) -> bool:
    """Whether a line with the wrong number of fields is a note, rather than a row cut short."""
    first = cells[0].strip()
    if NOTE.match(first) or TOTAL.fullmatch(first) or AVERAGE.fullmatch(first):
        return True
    return (follows_gap and not is_figure(first)) or (len(cells) == 1 and _is_prose(first))


def left_out(cells: Sequence[str]) -> str:
    text = " ".join(filter(None, map(str.strip, cells)))
    return f"left out as a total or a note under the table: {text[:60]!r}"


def is_figure(text: str) -> bool:
    """Loosely: a number in any spelling, with or without a unit, or a date."""
    return bool(FIGURE.fullmatch(text.strip()))


def n_filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_missing(text: str) -> bool:
    return text.strip().lower() in MISSING_TEXTS


def _is_prose(text: str) -> bool:
    return bool(re.search(r"[^\W\d]{2}.* \S.* \S", text))
