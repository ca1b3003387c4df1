"""Users' names and values as they are printed."""

import datetime as dt

from sdstream.inputs.rows import Label, Name

_EXCERPT = 60  # characters
_PRINTABLE_SECONDS = 6e10  # from 1970, within which a date has a year of four digits


def shown(value: Name | Label) -> str:
    """A user's name, category or label, quoted where it could be misread or control a terminal."""
    if isinstance(value, str) and value.isprintable() and value == value.strip() != "":
        return value if set(value).isdisjoint(",{}") else repr(value)
    return repr(value)


def excerpt(text: str, quoted: bool = False) -> str:
    text = text if len(text) <= _EXCERPT else f"{text[:_EXCERPT]}…"
    return repr(text) if quoted else shown(text)


def feature_name(name: Name) -> str:
    return f"x[{name}]" if isinstance(name, int) else shown(name)


def number_text(value: float, is_date: bool) -> str:
    if is_date and abs(value) < _PRINTABLE_SECONDS:
        when = dt.datetime(1970, 1, 1) + dt.timedelta(seconds=value)
        return when.isoformat().removesuffix("T00:00:00")
    return repr(float(value)).removesuffix(".0")
