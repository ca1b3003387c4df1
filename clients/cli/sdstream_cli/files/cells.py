"""Arrow columns as the numbers, categories and labels of `sdstream.inputs.rows`.

A column is text, numbers, dates or `NESTED`.
"""

import datetime as dt
import math
import pickle
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sdstream.inputs.nesting import is_nested
from sdstream.inputs.rows import LONG_ID, MISSING_TEXTS, Label, read_label, read_text, seconds
from sdstream.inputs.tables import Batch, Coded, Floats, Table, from_columns, read_table
from sdstream_cli.files.spelling import Spelling

# Only a shortcut: Arrow reads these as `read_text` does, and all other text goes to `read_text`.
PLAIN_NUMBER = r"^-?(0|[1-9]\d{0,14})(\.\d{1,30})?([eE][+-]?\d\d?)?$"
PLAIN_DATE = r"^(19|2[01])\d\d-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?Z?)?$"
NUMBER_BYTES = b"0123456789.eE+-"
USUAL_GAPS = ["", "NA", "?"]
# What a spreadsheet would run. In a CSV file, an apostrophe before it keeps it text.
FORMULA = r"[=@\t\r]|[+-].*[^\d.]"
BOOLEANS = {"true": True, "false": False}
NESTED = pa.binary()  # Python's values, pickled by `as_column`; a file's own bytes become text
ARROW_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}


def as_column(cells: Sequence[Any], kinds: Collection[type] | None = None) -> pa.Array:
    """Python's values as a column. If their types differ, they become text."""
    present = set(map(type, cells) if kinds is None else kinds) - {type(None)} or {str}
    with suppress(KeyError, OverflowError, UnicodeError, pa.ArrowInvalid):
        if len(present) == 1 or present == {int, float}:
            return pa.array(cells, ARROW_TYPES[float if float in present else present.pop()])
    with suppress(UnicodeError):  # which the rules for rows will name
        if not any(map(is_nested, cells)):
            return pa.array(map(as_text, cells), pa.string())
    return pa.array([pickle.dumps(cell) for cell in cells], NESTED)


def as_text(value: Any) -> str | None:
    """A value as text that means the same."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            return value.hex()
    if isinstance(value, dt.timedelta):
        value = value.total_seconds()
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return None if value is None else str(value)


def python_values(column: pa.Array) -> list[Any]:
    cells: list[Any] = column.to_pylist()
    return [cell and pickle.loads(cell) for cell in cells] if column.type == NESTED else cells


def widened(column: pa.Array, types: Collection[pa.DataType]) -> pa.Array:
    """The column in the one type that can hold the values of all these types."""
    if NESTED in types:
        return pa.array([pickle.dumps(cell) for cell in python_values(column)], NESTED)
    if set(types) == {pa.uint8(), pa.float64()}:  # the two that `plain_numbers` gives
        return column.cast(pa.float64())
    if pa.types.is_floating(column.type):  # Arrow's own cast writes long ids with exponents
        return pa.array(map(as_text, column.to_pylist()), pa.string())
    return column.cast(pa.string())


def text_bytes(texts: pa.Array) -> bytes:
    """All the texts, end to end."""
    starts, data = _layout(texts)
    return data[starts[0] : starts[-1]].tobytes()


def plain_numbers(texts: pa.Array, raw: bytes) -> pa.Array | None:
    """The column as numbers, if each text is a gap or a number that `read_text` reads alike."""
    if raw.translate(None, NUMBER_BYTES + "".join(USUAL_GAPS).encode()):
        return None
    starts, data = _layout(texts)
    lengths = np.diff(starts)
    if len(raw) == len(texts) and lengths.all() and raw.isdigit():  # flags and ratings
        return pa.array(np.frombuffer(raw, np.uint8) - np.uint8(ord("0")))
    if not lengths.all() or b"N" in raw or b"?" in raw:
        texts = pc.if_else(pc.is_in(texts, pa.array(USUAL_GAPS)), None, texts)
    try:
        texts[:16].cast(pa.float64())  # a column of dates fails far sooner this way
        numbers = texts.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    values = numbers.fill_null(0.0).to_numpy()
    if not raw or not np.abs(values).max() < LONG_ID:
        return None
    digit = starts[:-1] + np.isin(data.take(starts[:-1], mode="clip"), list(b"+-"))
    first, second = (data.take(digit + step, mode="clip") for step in (0, 1))
    is_code = (first == ord("0")) & (second - np.uint8(ord("0")) < 10) & (digit + 1 < starts[1:])
    return None if is_code.any() else numbers


def _layout(texts: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Where each text starts, with the end of the last one, and the bytes."""
    _, offsets, data = texts.buffers()
    starts = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    return starts, np.frombuffer(data or b"", np.uint8)


def read_columns(
    columns: Mapping[str, pa.Array], spellings: Mapping[str, Spelling], n_rows: int
) -> Batch:
    nested = {name: python_values(c) for name, c in columns.items() if c.type == NESTED}
    table = _read_flat({n: c for n, c in columns.items() if n not in nested}, spellings, n_rows)
    if not nested:
        return table
    parts = from_columns(nested, nested.values(), n_rows, declared=False)
    if not isinstance(parts, Table):
        return [table.row(i) | row for i, row in enumerate(parts)]
    texts = table.texts | {len(table.names) + j: column for j, column in parts.texts.items()}
    numbers = np.hstack([table.numbers, parts.numbers])
    return read_table(table.names + parts.names, numbers, texts, table.dates | parts.dates, False)


def _read_flat(
    columns: Mapping[str, pa.Array], spellings: Mapping[str, Spelling], n_rows: int
) -> Table:
    numbers = np.empty((len(columns), n_rows))
    texts, dates = {}, []
    for j, (name, column) in enumerate(columns.items()):
        if column.type != pa.string():
            numbers[j], is_date = _typed_numbers(column)
        else:
            coded = column.dictionary_encode(null_encoding="encode")
            codes = coded.indices.to_numpy()
            distinct = spellings.get(name, Spelling()).standard(coded.dictionary)
            plain, is_date = _plain_values(distinct)
            plain.take(codes, out=numbers[j], mode="clip")
            if (rest := np.isnan(plain)).any():
                recode = np.where(rest, rest.cumsum() - 1, -1).astype(np.int32)
                texts[j] = Coded(recode[codes], distinct.filter(rest).to_pylist())
        if is_date:
            dates.append(name)
    # The columns of JSON come and go, so the commands compare a whole file with the model.
    return read_table(list(columns), numbers.T, texts, dates, declared=False)


def read_numbers(column: pa.Array, spelling: Spelling) -> tuple[Floats, bool]:
    """A column of weights or times, with NaN for all else, and whether they are dates."""
    if column.type == NESTED:
        column = as_column([None if is_nested(c) else c for c in python_values(column)])
    if column.type not in (pa.string(), NESTED):
        return _typed_numbers(column)
    table = _read_flat({"": column}, {"": spelling}, len(column))
    return table.numbers[:, 0], bool(table.dates)


def read_ids(column: pa.Array) -> pa.Array:
    texts = pc.utf8_trim_whitespace(widened(column, ())).fill_null("")
    return pc.replace_substring_regex(texts, f"^'({FORMULA})", r"\1")


def with_exact_ids(column: pa.Array) -> pa.Array:
    """A column of integers, as text if a float would round some of them together."""
    is_wide = column.type in (pa.int64(), pa.uint64())
    return column.cast(pa.string()) if is_wide and has_long_numbers(column) else column


def has_long_numbers(column: pa.Array) -> bool:
    return bool((abs(_typed_numbers(column)[0]) >= LONG_ID).any())


def text_id(value: Any) -> str:
    """One id as `read_ids` reads it, or an empty text if there is none."""
    text = "" if is_nested(value) else as_text(value) or ""
    return re.sub(f"^'(?={FORMULA})", "", text.strip())


def distinct_values(column: pa.Array) -> Coded[Any]:
    coded = column.dictionary_encode(null_encoding="encode")
    return Coded(coded.indices.to_numpy(), python_values(coded.dictionary))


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


def _plain_values(texts: pa.Array) -> tuple[Floats, bool]:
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
