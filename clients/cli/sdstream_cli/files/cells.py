"""Arrow columns as the numbers, categories and labels of `sdstream.inputs.rows`."""

import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sdstream.inputs.batches import Coded, Floats, Table, read_table
from sdstream.inputs.rows import MISSING_TEXTS, Label, read_label, read_text, seconds
from sdstream_cli.files.spelling import Spelling

# Only a shortcut: Arrow reads these as `read_text` does, and all other text goes to `read_text`.
PLAIN_NUMBER = r"^-?(0|[1-9]\d{0,14})(\.\d{1,30})?([eE][+-]?\d\d?)?$"
PLAIN_DATE = r"^(19|2[01])\d\d-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?Z?)?$"
# What a spreadsheet would run. In a CSV file, an apostrophe before it keeps it text.
FORMULA = r"[=@\t\r]|[+-].*[^\d.]"
BOOLEANS = {"true": True, "false": False}


def read_columns(
    columns: Mapping[str, pa.Array], spellings: Mapping[str, Spelling], n_rows: int
) -> Table:
    numbers = np.empty((len(columns), n_rows))
    texts, dates = {}, []
    for j, (name, column) in enumerate(columns.items()):
        if column.type != pa.string():
            numbers[j], is_date = _typed_numbers(column)
        elif (digits := _single_digits(column)) is not None:
            numbers[j], is_date = digits, False
        else:
            coded = column.dictionary_encode(null_encoding="encode")
            codes = coded.indices.to_numpy()
            distinct = spellings.get(name, Spelling()).standard(coded.dictionary)
            plain, is_date = _plain_numbers(distinct)
            plain.take(codes, out=numbers[j], mode="clip")
            if (rest := np.isnan(plain)).any():
                recode = np.where(rest, rest.cumsum() - 1, -1).astype(np.int32)
                texts[j] = Coded(recode[codes], distinct.filter(rest).to_pylist())
        if is_date:
            dates.append(name)
    return read_table(list(columns), numbers.T, texts, dates)


def read_ids(column: pa.Array) -> pa.Array:
    texts = pc.utf8_trim_whitespace(column.cast(pa.string())).fill_null("")
    return pc.replace_substring_regex(texts, f"^'({FORMULA})", r"\1")


def distinct_values(column: pa.Array) -> Coded[Any]:
    coded = column.dictionary_encode(null_encoding="encode")
    return Coded(coded.indices.to_numpy(), coded.dictionary.to_pylist())


def read_class(value: Any, known: Mapping[str, Label]) -> Label | None:
    """The class that a cell names, or None if it is missing.

    A file cannot tell `1` from `"1"`, so a class in `known`, by its text, keeps its own type.
    """
    if isinstance(value, str):
        text = re.sub(f"^'(?={FORMULA})", "", value.strip())
        if text in known or text.lower() in MISSING_TEXTS:
            return known.get(text)
        if text.lower() in BOOLEANS:
            value = BOOLEANS[text.lower()]
        else:
            number = read_text(text)
            value = number if type(number) is float else unicodedata.normalize("NFC", text)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    label = read_label(value)
    return known.get(str(label), label)


def _single_digits(texts: pa.Array) -> NDArray[np.uint8] | None:
    """The values of a column of flags or ratings, read straight from Arrow's bytes."""
    n = len(texts)
    _, offsets, data = texts.buffers()
    starts = np.frombuffer(offsets, np.int32, n + 1, 4 * texts.offset)
    if texts.null_count or starts[-1] - starts[0] != n or (starts[1:] == starts[:-1]).any():
        return None
    digits = np.frombuffer(data, np.uint8, n, starts[0]) - np.uint8(ord("0"))
    return digits if (digits < 10).all() else None


def _plain_numbers(texts: pa.Array) -> tuple[Floats, bool]:
    """The plainly written numbers and dates, NaN for the rest, and whether any is a date."""
    numbers = _matching(texts, PLAIN_NUMBER).cast(pa.float64())
    values: Floats = numbers.to_numpy(zero_copy_only=False)
    if numbers.null_count:
        dates = _matching(texts, PLAIN_DATE)
        if dates.null_count < len(dates):
            with suppress(pa.ArrowInvalid):  # such as 30 February
                moments, _ = _typed_numbers(pc.utf8_rtrim(dates, "Z").cast(pa.timestamp("us")))
                return np.fmax(values, moments), True
    return values, False


def _matching(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(texts, pattern), texts, None)


def _typed_numbers(column: pa.Array) -> tuple[Floats, bool]:
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return seconds(column.to_numpy(zero_copy_only=False)), True
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.string())  # Arrow's direct cast is not correctly rounded
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), False
