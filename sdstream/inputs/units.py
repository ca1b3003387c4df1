"""Amounts that are written with a unit, such as `$1,200`, `7.69%` or `5 kg`.

They travel as text. A model reads them as numbers, one unit to a feature (see `Columns`), since
only it can know that `500 g` has come where `5 kg` is usual.
"""

import re
from typing import Any

from sdstream.inputs.rows import Row
from sdstream.inputs.tables import Batch, Coded, Table, read_table

CURRENCY = r"(?:US|[ACR])?\$|[€£¥₹]"
UNIT = (
    rf"{CURRENCY}|%|°[CF]?|USD|EUR|GBP|CHF|JPY|INR|[mk]?g|lbs?|oz|[mck]?m|m[²³2]|ft|mi|sqft|m[lL]"
    r"|cc|km/h|kmpl|mp[hg]|rpm|b?hp|[kM]?Wh?|[kMG]?Hz|[kKMGT]B|kcal|ms"
    r"|(?:sec|min|hr|hour|day|week|month|yr|year)s?"
)
STARTS = frozenset("0123456789+-.$€£¥₹UACR ")  # most text is ruled out by its first character

_LONGEST = 40
_QUANTITY = re.compile(rf" *([+-]?)(?:({CURRENCY}) ?)?([+-]?[0-9.][0-9.,]*)\s?({UNIT})? *")
_WITH_POINT = re.compile(r"[+-]?((0|[1-9]\d*|[1-9]\d?\d?(,\d{3})+)(\.\d+)?|\.\d+)")
_WITH_COMMA = re.compile(r"[+-]?(0|[1-9]\d*|[1-9]\d?\d?(\.\d{3})+)(,\d+)?")


def read_quantity(text: str) -> tuple[float, str] | None:
    """The number as it is written and its unit, or None for any other text.

    >>> [read_quantity(text) for text in ("-$1,200.50", "7,5 %", "2 days", "12B")]
    [(-1200.5, '$'), (7.5, '%'), (2.0, 'day'), None]
    """
    match = len(text) <= _LONGEST and _QUANTITY.fullmatch(text)
    if not match or bool(match[2]) == bool(match[4]):
        return None
    digits, unit = match[1] + match[3], match[2] or match[4]
    if unit != "ms":
        unit = unit.removesuffix("s")
    if _WITH_POINT.fullmatch(digits):
        return float(digits.replace(",", "")), unit
    if _WITH_COMMA.fullmatch(digits):
        return float(digits.replace(".", "").replace(",", ".")), unit
    return None


def quantities(texts: list[str]) -> dict[int, tuple[float, str]]:
    """Those of the texts that are amounts, by position."""
    return {
        i: q for i, text in enumerate(texts) if text[:1] in STARTS and (q := read_quantity(text))
    }


def as_numbers(batch: Batch) -> Batch:
    """The batch with every amount as a number, whatever its unit; itself if it has none."""
    if not isinstance(batch, Table):
        rows = list(map(_row_as_numbers, batch))
        return batch if all(a is b for a, b in zip(rows, batch, strict=True)) else rows
    mixed: dict[int, Coded[Any]] = {
        j: Coded(column.codes, [found.get(i, [v])[0] for i, v in enumerate(column.values)])
        for j, column in batch.texts.items()
        if (found := quantities(column.values))
    }
    if not mixed:
        return batch
    texts: dict[int, Coded[Any]] = {**batch.texts, **mixed}
    return read_table(batch.names, batch.numbers, texts, batch.dates, batch.declared)


def _row_as_numbers(row: Row) -> Row:
    found = {
        name: quantity[0]
        for name, value in row.items()
        if isinstance(value, str) and value[:1] in STARTS and (quantity := read_quantity(value))
    }
    return row | found if found else row
