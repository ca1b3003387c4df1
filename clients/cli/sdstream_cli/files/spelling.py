"""Finds how a file spells numbers and dates, and respells them as every interface reads them.

The whole file is surveyed first, so a value means the same wherever it stands. What the file
itself does not settle is refused, never guessed.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc

from sdstream.errors import InputError
from sdstream.inputs.rows import MISSING_TEXTS
from sdstream.inputs.units import CURRENCY, UNIT

GAPS = " \u00a0\u202f'"
THOUSANDS = {",": f"[.{GAPS}]", ".": f"[,{GAPS}]"}
NUMBER = {
    mark: rf"^[+-]?(({CURRENCY}) ?[+-]?)?(\d+|[1-9]\d?\d?({THOUSANDS[mark]}\d\d\d)+)"
    rf"([{mark}]\d+([eE][+-]?\d+)?)?([{GAPS}]?({UNIT}))?$"
    for mark in ",."
}
MAY_BE_NUMBER = r"^[^a-z\d]{0,12}\d[^,.]{0,20}[,.]\d"  # a quick test before those
DAYS = ("%d/%m/", "%m/%d/", "%d.%m.", "%d-%m-", "%m-%d-", "%d %b ", "%d-%b-", "%b %d, ")
TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
# With points, a short year looks too much like a version number.
DATES = (*(d + "%Y" for d in DAYS), "%Y/%m/%d", "%d/%m/%y", "%m/%d/%y", "%d-%b-%y")

Example = tuple[int, str]  # a row's index and its text


@dataclass(frozen=True)
class Spelling:
    """How one column is written. The default needs no respelling."""

    decimal: str | None = None
    date_format: str | None = None

    def standard(self, texts: pa.Array) -> pa.Array:
        texts = pc.utf8_trim_whitespace(texts)
        if self.decimal:
            bare = pc.replace_substring_regex(texts, rf"(\d){THOUSANDS[self.decimal]}(\d)", r"\1\2")
            is_number = pc.match_substring_regex(texts, NUMBER[self.decimal])
            texts = pc.if_else(is_number, pc.replace_substring(bare, ",", "."), texts)
        if self.date_format:
            texts = pc.coalesce(_dates(texts, self.date_format).cast(pa.string()), texts)
        return texts


class SpellingSurvey:
    """Gathers what each text column shows of its spelling."""

    def __init__(self, decimal: str | None, date_format: str | None) -> None:
        self._decimal, self._date_format = decimal, date_format
        self._marks: dict[str, dict[str, Example]] = defaultdict(dict)  # certain decimal marks
        self._doubts: dict[str, Example] = {}  # such as 1,234
        self._with_commas: set[str] = set()
        self._formats: dict[str, Counter[str]] = {}  # the values that each date format reads
        self._firsts: dict[str, Example] = {}

    def see(self, name: str, texts: pa.Array, raw: bytes, first_row: int) -> None:
        """`raw` is the bytes of all the texts."""
        marks = self._marks[name]
        if b"," in raw:
            self._with_commas.add(name)
        if b"," in raw or (b"." in raw and "." not in marks):
            numeric = pc.match_substring_regex(texts, MAY_BE_NUMBER)
            if pc.any(numeric).as_py():
                bare = pc.utf8_trim_whitespace(pc.if_else(numeric, texts, None))
                self._see_marks(name, bare, first_row)
        if name not in self._firsts:
            head = texts[:1] if raw and _is_present(texts[:1])[0].as_py() else texts
            if not (first := _first(_is_present(head), texts, first_row)):
                return
            self._firsts[name] = first
            self._formats[name] = Counter(dict.fromkeys(self._formats_of(first[1]), 0))
        for pattern in self._formats[name]:
            dates = _dates(pc.utf8_trim_whitespace(texts), pattern)
            self._formats[name][pattern] += len(dates) - dates.null_count

    def is_settled(self, name: str, has_points: bool) -> bool:
        """Whether plainly written numbers in this column are sure to need no respelling."""
        if self._formats.get(name):
            return False
        return not has_points or (self._decimal != "," and "." in self._marks[name])

    def conclude(self, place: Callable[[int], str]) -> dict[str, Spelling]:
        if self._date_format and not any(self._formats.values()):
            raise InputError(f"has no column that starts with a date like {self._date_format!r}")
        return {
            name: Spelling(self._decimal_of(name, place), self._date_format_of(name, place))
            for name in self._firsts
        }

    def _see_marks(self, name: str, texts: pa.Array, first_row: int) -> None:
        fits = {mark: pc.match_substring_regex(texts, NUMBER[mark]) for mark in ",."}
        for mark, other in (",.", ".,"):
            only = pc.and_not(fits[mark], fits[other])
            if mark == ",":  # 10.100.200.250 is an address, unless real commas say otherwise
                only = pc.and_(only, pc.match_substring(texts, ","))
            if example := _first(only, texts, first_row):
                self._marks[name].setdefault(mark, example)
        both = pc.and_(pc.and_(fits[","], fits["."]), pc.match_substring(texts, ","))
        both = pc.and_not(both, pc.match_substring_regex(texts, "^[+-]?[$€£¥₹]"))  # $1,200 is plain
        if example := _first(both, texts, first_row):
            self._doubts.setdefault(name, example)

    def _formats_of(self, text: str) -> list[str]:
        if self._date_format:
            patterns = [self._date_format + time for time in TIMES]
        elif re.search(r"\d[-/. ]\w+[-/. ,]+\d|^\w{3} \d", text):
            patterns = [date + time for date in DATES for time in TIMES]
        else:
            return []
        fitting = []
        for pattern in patterns:
            with suppress(ValueError, re.error):
                datetime.strptime(text, pattern)
                fitting.append(pattern)
        return fitting

    def _decimal_of(self, name: str, place: Callable[[int], str]) -> str | None:
        own = self._marks[name]
        shown = {self._decimal} if self._decimal else set(own) or set().union(*self._marks.values())
        if len(shown) != 1 and (name in self._doubts or own):
            examples = own.values() if own else [self._doubts[name]]
            seen = " and ".join(f"{text!r} ({place(row)})" for row, text in examples)
            raise InputError(
                f"column {name!r} has {seen}, so its decimal mark is unclear; "
                "give --decimal . or --decimal ,"
            )
        if shown == {","}:
            return ","
        return "." if name in self._with_commas or self._decimal else None

    def _date_format_of(self, name: str, place: Callable[[int], str]) -> str | None:
        best = self._best_formats(name)
        if len(best) > 1:
            others = map(self._best_formats, self._formats)
            settled = {found[0][:5] for found in others if len(found) == 1}
            agreeing = [pattern for pattern in best if pattern[:5] in settled]
            if len(agreeing) != 1:
                row, text = self._firsts[name]
                choices = " or ".join(f"--date-format '{pattern}'" for pattern in best)
                raise InputError(
                    f"{place(row)}: {text!r} in column {name!r} could be two dates; give {choices}"
                )
            best = agreeing
        return best[0] if best else None

    def _best_formats(self, name: str) -> list[str]:
        counts = self._formats[name]
        return [pattern for pattern, n in counts.items() if n == max(counts.values())]


def _is_present(texts: pa.Array) -> pa.Array:
    bare = pc.utf8_lower(pc.utf8_trim_whitespace(texts)).fill_null("")
    return pc.invert(pc.is_in(bare, pa.array(MISSING_TEXTS)))


def _dates(texts: pa.Array, pattern: str) -> pa.Array:
    dates = pc.strptime(texts, pattern, "s", error_is_null=True)
    return pc.if_else(pc.less(pc.year(dates), 100), None, dates)  # %Y reads 24 as the year 24


def _first(mask: pa.Array, texts: pa.Array, first_row: int) -> Example | None:
    index = pc.index(mask, True).as_py()
    return None if index < 0 else (first_row + index, texts[index].as_py().strip())
