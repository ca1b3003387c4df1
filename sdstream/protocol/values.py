"""The types of a request's fields: what each is once checked, and how it is checked and described.

A field of a plain type, such as `bool`, is checked by msgspec. Every other type names a `Wire`.
"""

import datetime as dt
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from sdstream.errors import InputError, LimitError
from sdstream.inputs import batches, rows
from sdstream.protocol import codec
from sdstream.protocol.errors import BadRequestError
from sdstream.protocol.limits import (
    MAX_BATCH_ROWS,
    MAX_ID_LENGTH,
    MAX_MODEL_NAME,
    MAX_TOP,
    check_rows,
)

USUAL_REASONS = 5

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"(\d{1,12}(?:\.\d{1,9})?) ?([smhdw]?)", re.ASCII)


@dataclass(frozen=True)
class Wire:
    read: Callable[[Any], Any]  # from whatever a peer sent to a checked value
    json: Any  # the type that describes it in JSON


def wires(owner: type) -> dict[str, Wire]:
    """The `Wire` of each field of a class."""
    hints = get_type_hints(owner, include_extras=True)
    return {name: _wire(hint) for name, hint in hints.items()}


def _wire(hint: Any) -> Wire:
    if get_origin(hint) in (Union, UnionType):  # with None, which stands for an absent field
        hint = get_args(hint)[0]
    if isinstance(last := getattr(hint, "__metadata__", [None])[-1], Wire):
        return last
    return Wire(partial(msgspec.convert, type=hint, builtin_types=(bytes,)), hint)


def read_model_name(name: object) -> str:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InputError(f"a model's name must be printable text, not {reprlib.repr(name)}")
    if len(name) > MAX_MODEL_NAME:
        raise LimitError(f"a model's name is over the model_name_length limit of {MAX_MODEL_NAME}")
    return name


def read_id(value: object) -> str:
    """17 and "17" are one id, since labels often come back in a text file."""
    if isinstance(value, bool) or not isinstance(value, (str, int, Integral)) or value == "":
        raise InputError(f"an id must be an integer or some text, not {reprlib.repr(value)}")
    text = str(value)
    if len(text) > MAX_ID_LENGTH:
        raise LimitError(f"an id is over the id_length limit of {MAX_ID_LENGTH}")
    return text


def read_duration(value: object, what: str = "this") -> float:
    """Seconds, from a number or from text such as "90d"."""
    seconds = value.total_seconds() if isinstance(value, dt.timedelta) else value
    if isinstance(value, str) and (match := _DURATION.fullmatch(value)):
        seconds = float(match[1]) * _UNITS[match[2]]
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < 1e10:
        raise InputError(f"{what} must be a duration such as 90d or 30s, not {reprlib.repr(value)}")
    return float(seconds)


def read_top(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) <= MAX_TOP:
        raise InputError(
            f"how many to list must be a number from 0 to {MAX_TOP:,}, not {reprlib.repr(value)}"
        )
    return int(value)


def read_reasons(value: object) -> int:
    """How many reasons to give. True asks for the usual number."""
    return USUAL_REASONS * value if isinstance(value, bool) else read_top(value)


def _read_array(values: object) -> list[Any]:
    if not isinstance(values, list | tuple):
        raise BadRequestError(f"expected an array, not {reprlib.repr(values)}")
    check_rows(len(values))
    return list(values)


def _read_ids(values: object) -> list[str]:
    return list(map(read_id, _read_array(values)))


def _array_of(item: Any, description: str) -> Any:
    return Annotated[list[item], Meta(max_length=MAX_BATCH_ROWS, description=description)]


def _described(json: Any, description: str, example: Any) -> Any:
    return Annotated[json, Meta(description=description, examples=[example])]


_ROW = _described(
    dict[str, Any],
    "Features by name: numbers, booleans, strings, ISO dates, null, and maps or lists of those.",
    {"amount": 12.5, "country": "FR"},
)
_LABEL = _described(bool | int | str, "A class.", "fraud")
_ID = _described(
    int | Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)],
    'Names an event until its label comes. 17 and "17" are one id.',
    "order-17",
)
_TOP = Annotated[int, Meta(ge=0, le=MAX_TOP)]
_WEIGHT = Annotated[float, Meta(ge=0, description="How much the row counts.")]
_DURATION_JSON = _described(
    Annotated[float, Meta(gt=0)] | Annotated[str, Meta(pattern=f"^{_DURATION.pattern}$")],
    "Seconds, or a number with the unit s, m, h, d or w.",
    "90d",
)

Row = Annotated[rows.Row, Wire(rows.read_row, _ROW)]
Label = Annotated[rows.Label, Wire(rows.read_label, _LABEL)]
Name = Annotated[rows.Name, Wire(rows.read_name, str | int)]
Weight = Annotated[float, Wire(rows.read_weight, _WEIGHT)]
Id = Annotated[str, Wire(read_id, _ID)]
Duration = Annotated[float, Wire(read_duration, _DURATION_JSON)]
Top = Annotated[int, Wire(read_top, _TOP)]
Reasons = Annotated[int, Wire(read_reasons, _TOP | bool)]
Batch = Annotated[
    batches.Batch,
    Wire(codec.unpack_batch, _array_of(_ROW | list[Any], "Rows, as maps or as arrays of values.")),
]
Labels = Annotated[
    batches.Coded[rows.Label], Wire(codec.unpack_labels, _array_of(_LABEL, "One a row."))
]
Weights = Annotated[batches.Floats, Wire(codec.unpack_weights, _array_of(_WEIGHT, "One a row."))]
Ids = Annotated[list[str], Wire(_read_ids, _array_of(_ID, "One a row."))]
Values = Annotated[list[Any], Wire(_read_array, _array_of(float | bool | str, "Of the feature."))]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
ShortText = Annotated[str, Meta(max_length=rows.MAX_NAME)]
