"""The protocol's messages as JSON: arrays in place of packed numbers, and base64 for files."""

import codecs
import datetime as dt
import re
from typing import Any

import msgspec
import numpy as np

from sdstream.errors import LimitError
from sdstream.inputs.nesting import MAX_DEPTH
from sdstream.inputs.rows import Moment
from sdstream.protocol import codec
from sdstream.protocol.codec import Message, unpack_predictions
from sdstream.protocol.errors import BadRequestError
from sdstream.protocol.limits import MAX_CONTAINERS, TOO_MANY_CONTAINERS
from sdstream.protocol.operations import OPERATIONS, all_fields

_QUICK_CELLS = 4096
_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_TAKEN = {op: {"v", "seq", *all_fields(op)} for op in OPERATIONS}


def decode(op: str, body: bytes) -> Message:
    """A request's own fields. Any other is a slip, such as `ids` for `id`, and is refused.

    >>> decode("upload", b'{"offset": 0, "data": "c2Q="}')
    {'offset': 0, 'data': b'sd'}
    """
    # Brackets in strings are no containers, but it seldom takes looking for those to tell.
    if _has_too_many_brackets(body) and _has_too_many_brackets(_STRING.sub(b"", body)):
        raise LimitError(TOO_MANY_CONTAINERS)
    try:
        fields = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8) or b"{}")
        if type(fields) is not dict:
            raise BadRequestError("the body must be a JSON object")
        if fields.get("data") is not None:
            fields["data"] = msgspec.convert(fields["data"], bytes)
    except RecursionError:
        raise LimitError(f"the body is over the nesting limit of {MAX_DEPTH}") from None
    except ValueError as error:
        hint = "; JSON has no NaN, so give null" if b"NaN" in body else ""
        raise BadRequestError(f"the body cannot be read: {error}{hint}") from None
    if not fields.keys() <= _TAKEN[op]:
        raise BadRequestError(
            f"{op} has no field {min(fields.keys() - _TAKEN[op])!r:.60}; "
            f"it takes {', '.join(all_fields(op)) or 'none'}"
        )
    return fields


def _has_too_many_brackets(text: bytes) -> bool:
    return len(text) > MAX_CONTAINERS and text.count(b"{") + text.count(b"[") > MAX_CONTAINERS


def unpacked(result: Message) -> Message:
    """A result whose predictions, if it is about many rows, are plain arrays."""
    if type(result.get("best")) is not bytes:
        return result
    best, labels = np.frombuffer(result["best"], "<i4").tolist(), [*result["classes"], None]
    plain = result | {"best": best, "labels": [labels[index] for index in best]}
    if "proba" in result:
        plain["proba"] = list(unpack_predictions(result)[1])
    return plain


def is_long(result: Message) -> bool:
    """Whether unpacking and encoding a result may take milliseconds."""
    n_cells = result["rows"] * len(result["classes"]) if "best" in result else 0
    return n_cells > _QUICK_CELLS or codec.is_long(result)


def encode_in_parts(result: Message) -> bytes:
    """Unpack and encode a result, letting other threads run between the items of an array."""
    return encode(_with_encoded_items(unpacked(result)))


def _with_encoded_items(value: Any) -> Any:
    if type(value) is dict:
        return {name: _with_encoded_items(item) for name, item in value.items()}
    return [msgspec.Raw(_ENCODER.encode(item)) for item in value] if type(value) is list else value


def encode(message: Message) -> bytes:
    """Keys become text and dates ISO strings.

    >>> encode({"x": {("a", 1): Moment(0)}})
    b'{"x":{"(\\'a\\', 1)":"1970-01-01T00:00:00Z"}}'
    """
    return _ENCODER.encode(message)


def _plain(value: Any) -> Any:
    if not isinstance(value, Moment):
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)  # a key
    try:
        return _EPOCH + dt.timedelta(seconds=value)
    except (OverflowError, ValueError):
        return float(value)


_ENCODER = msgspec.json.Encoder(enc_hook=_plain)
