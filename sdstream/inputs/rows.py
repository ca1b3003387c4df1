"""What a row, a label and a weight mean. Every interface reads them here; nothing needs numba."""

import datetime as dt
import math
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from numbers import Real
from string import ascii_letters
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np

from sdstream.errors import InputError, LimitError
from sdstream.inputs.nesting import MAX_DEPTH as MAX_DEPTH
from sdstream.inputs.nesting import flatten, is_nested

Name: TypeAlias = str | int | tuple["Name", ...]
Label: TypeAlias = bool | int | str
Row: TypeAlias = dict[Name, float | str]

MAX_FEATURES = 10_000  # in one row
MAX_TEXT = 65_536  # characters in one value
MAX_NAME = 1_024  # characters in a feature name or a label
MAX_CLASSES = 1_000
LONG_ID = 2**53  # from here on, neighbouring integers share a float

MISSING_TEXTS = frozenset({"", "na", "n/a", "?", "null", "nan"})

_MOST_NAME_PARTS, _MOST_NAME_DEPTH = 64, 4  # for a name that is a tuple
# True and false are here so that a bool means the same after a trip to CSV.
_KEYWORDS = {"true": 1.0, "false": 0.0, "inf": math.inf, "infinity": math.inf}
_KEYWORDS |= dict.fromkeys(MISSING_TEXTS, math.nan)
_LONGEST_KEYWORD = max(map(len, _KEYWORDS))
_NUMBER_STARTS = frozenset("0123456789+-.")
_WORD_STARTS = frozenset(ascii_letters) - {
    start for keyword in _KEYWORDS for start in (keyword[:1], keyword[:1].upper())
}
_NUMBER = re.compile(r"[+-]?(((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.I | re.A)
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.{0,30})?", re.A)
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
_NAIVE_EPOCH, _MICROSECOND = _EPOCH.replace(tzinfo=None), dt.timedelta(microseconds=1)


class Moment(float):
    """A date as seconds since 1970 UTC. It is a number, which explanations print as a date."""

    __slots__ = ()


def read_row(x: Any) -> Row:
    """The features that `x` holds, as numbers and categories. Missing ones are left out."""
    if type(x) is not dict and not (isinstance(x, Mapping) or hasattr(x, "items")):
        raise InputError(f"a row must map feature names to values, not be a {type(x).__name__}")
    check_width(len(x))
    row: Row = {}
    for name, value in x.items():
        if type(name) is not str or len(name) > MAX_NAME or not name.isascii():
            name = read_name(name)
        if type(value) is int and -(2**63) < value < 2**63:
            value = float(value)
        elif type(value) is not float:
            if type(value) is not str and is_nested(value):
                return read_row(flatten(x))
            value = read_value(name, value)
        if value == value:
            row[name] = value
    return row


def check_width(n_features: int) -> None:
    if n_features > MAX_FEATURES:
        raise LimitError(f"a row has {n_features:,} features; the limit is {MAX_FEATURES:,}")


def read_value(name: Name, value: Any) -> float | str:
    """A number, a category, or NaN for a missing value."""
    if isinstance(value, str):
        try:
            return read_text(str.__str__(value))
        except InputError as error:
            raise type(error)(f"feature {name!r}: {error}") from None
    # Told by name, so that reading a row never imports pandas.
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return math.nan
    if (number := _number(value)) is not None:
        return number
    if isinstance(value, dt.date):
        return _moment(value)
    if isinstance(value, np.datetime64):
        return Moment(seconds(value))
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, bytes):
        return read_value(name, value.decode(errors="surrogateescape"))
    raise InputError(
        f"feature {name!r} holds {reprlib.repr(value)}, a {type(value).__name__}; "
        "a value must be a number, a string, a date, a map, a list or None"
    )


def read_values(name: Name, values: list[Any]) -> list[float | str]:
    """`read_value` for each, with a short cut for the plain words that ids and text mostly are."""
    return [
        value
        if type(value) is str
        and value[:1] in _WORD_STARTS
        and value.isascii()
        and len(value) <= MAX_TEXT
        else read_value(name, value)
        for value in values
    ]


def read_text(text: str) -> float | str:
    """What a string means: a number, a date, NaN for a missing value, or else a category.

    >>> [read_text(text) for text in ("3.5", "02139", "N/A", "1970-01-02", "red")]
    [3.5, '02139', nan, 86400.0, 'red']
    """
    _check_text(text, MAX_TEXT, "a string")
    bare = text.strip()
    if bare[:1] not in _NUMBER_STARTS:
        if len(bare) <= _LONGEST_KEYWORD and bare.lower() in _KEYWORDS:
            return _KEYWORDS[bare.lower()]
    elif _NUMBER.fullmatch(bare):
        number = float(bare)
        if abs(number) < LONG_ID or not bare.lstrip("+-").isdigit():  # or else an identifier
            return number
    elif _DATE.fullmatch(bare):
        try:
            return _moment(dt.datetime.fromisoformat(bare))
        except ValueError:
            pass
    if not text.isascii():  # an accent may be saved as part of its letter, or after it
        text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
        _check_text(text, MAX_TEXT, "a string")  # a few letters grow
    return text


def read_name(name: Any, depth: int = 0) -> Name:
    if isinstance(name, str):
        return _check_text(str.__str__(name), MAX_NAME, "a feature name")
    if isinstance(name, int | np.integer):
        return _check_integer(int(name), "a feature name")
    if isinstance(name, tuple) and depth < _MOST_NAME_DEPTH and len(name) <= _MOST_NAME_PARTS:
        return tuple(read_name(part, depth + 1) for part in name)
    raise InputError(
        f"feature name {reprlib.repr(name)} must be a string, an integer or a short tuple of those"
    )


def read_label(y: Any) -> Label:
    if isinstance(y, bool | np.bool_):
        return bool(y)
    if isinstance(y, str):
        return _check_text(str.__str__(y), MAX_NAME, "a label")
    if isinstance(y, int | np.integer) and not isinstance(y, np.timedelta64):
        return _check_integer(int(y), "a label")
    if (number := _number(y)) is not None and number.is_integer():
        return _check_integer(int(number), "a label")
    raise InputError(f"label {reprlib.repr(y)} is not a class: give a bool, an integer or a string")


def read_weight(w: Any) -> float:
    number = _number(w)
    if number is None or not 0 <= number < math.inf:
        raise InputError(f"weight {reprlib.repr(w)} must be a finite number, zero or more")
    return number


def label_rank(label: Label) -> tuple[bool, Any]:
    """The key of `sorted_labels`."""
    return isinstance(label, str), label


def sorted_labels(labels: Iterable[Label]) -> list[Label]:
    """In the order of a model's `classes`: numbers and bools by value, and then text."""
    return sorted(labels, key=label_rank)


def check_classes(labels: list[Label]) -> None:
    """Refuse a set of labels that one model cannot hold."""
    distinct = dict.fromkeys(labels)
    if len(distinct) > MAX_CLASSES:
        raise LimitError(f"that makes {len(distinct):,} classes; the limit is {MAX_CLASSES:,}")
    kinds = set(map(type, distinct))
    for label in distinct if str in kinds and len(kinds) > 1 else ():
        if isinstance(label, str):
            continue
        spellings = {str(int(label)), f"{int(label)}.0"}
        if label in (0, 1):
            spellings.add(str(bool(label)))
        if clash := sorted(spellings & distinct.keys()):
            raise InputError(
                f"labels {label!r} and {clash[0]!r} differ only in type; use one type throughout"
            )


def seconds(times: Any) -> Any:
    """numpy dates as seconds since 1970, to the microsecond. NaT becomes NaN."""
    return (times.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def _number(value: Any) -> float | None:
    if isinstance(value, np.timedelta64):  # numpy counts it among the integers
        return None
    if not isinstance(value, int | float | np.bool_ | Decimal | Real):
        return None
    try:
        return value if isinstance(value, Moment) else float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf
    except ValueError:  # a signalling Decimal NaN
        return math.nan


def _moment(when: dt.date) -> Moment:
    if not isinstance(when, dt.datetime):
        when = dt.datetime(when.year, when.month, when.day)
    epoch = _NAIVE_EPOCH if when.tzinfo is None else _EPOCH
    # The subtraction of pandas' own subclass is many times slower.
    since = dt.datetime.__sub__(when, epoch) if when.year <= dt.MAXYEAR else when - epoch
    return Moment(since // _MICROSECOND / 1e6)


def _check_text(text: str, limit: int, what: str) -> str:
    if len(text) > limit:
        raise LimitError(f"{what} has {len(text):,} characters; the limit is {limit:,}")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{what} is not valid Unicode: {reprlib.repr(text)}") from None
    return text


def _check_integer(value: int, what: str) -> int:
    if not -(2**63) <= value < 2**63:
        raise LimitError(f"{what} is an integer beyond 64 bits")
    return value
