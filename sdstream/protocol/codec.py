"""The codec that both ends use. `docs/protocol.md` is its specification.

The `pack_*` functions turn checked values into fields of a message. The `unpack_*` functions take
whatever a peer sent, and either return a checked value or raise.
"""

import os
import re
import reprlib
import struct
import zlib
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from sdstream.errors import InputError, LimitError
from sdstream.inputs.batches import Batch, Coded, Table, read_labels, read_table, read_weights
from sdstream.inputs.rows import MAX_CLASSES, MAX_FEATURES, MAX_TEXT, Label, Moment, read_row
from sdstream.protocol.errors import BadRequestError

VERSION = 1
DEFAULT_MODEL = "default"

MAX_MESSAGE_BYTES = 4 << 20
MAX_BATCH_ROWS = 10_000
MAX_ID_LENGTH = 256
MAX_MODEL_NAME = 128
MAX_IN_FLIGHT = 64
MAX_BYTES_IN_FLIGHT = 8 << 20
MAX_MODEL_FILE_BYTES = 1 << 30
# How many of a client's latest writes the daemon can recognise when they are sent again.
REPLY_WINDOW = 2 * MAX_IN_FLIGHT
# A message is decoded in one piece, so batches of about this size keep other clients' waits short.
CHUNK_BYTES = 256 << 10

LIMITS = {
    "message_bytes": MAX_MESSAGE_BYTES,
    "batch_rows": MAX_BATCH_ROWS,
    "features": MAX_FEATURES,
    "text_length": MAX_TEXT,
    "classes": MAX_CLASSES,
    "id_length": MAX_ID_LENGTH,
    "model_name_length": MAX_MODEL_NAME,
    "requests_in_flight": MAX_IN_FLIGHT,
    "bytes_in_flight": MAX_BYTES_IN_FLIGHT,
    "model_file_bytes": MAX_MODEL_FILE_BYTES,
}

Message = dict[str, Any]

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"(\d{1,12}(?:\.\d{1,9})?) ?([smhdw]?)", re.ASCII)
_MOMENT = 1
_FLOAT = struct.Struct("<d")


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "sdstream"


def default_endpoint() -> str:
    """Where a daemon listens, and a client looks, when neither is told."""
    folder = os.environ.get("XDG_RUNTIME_DIR") or default_state_dir()
    return os.environ.get("SDSTREAM_ENDPOINT") or f"ipc://{folder}/sdstream.sock"


def shard_of(model: str, n_shards: int) -> int:
    """Which writer of a cluster holds a model."""
    return zlib.crc32(model.encode()) % n_shards


def _plain(value: object) -> object:
    if isinstance(value, Moment):
        return msgpack.ExtType(_MOMENT, _FLOAT.pack(value))
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, np.generic):
        return value.item()
    raise InputError(f"a value of type {type(value).__name__} cannot be sent")


def _extension(code: int, data: bytes) -> Moment:
    if code != _MOMENT or len(data) != _FLOAT.size:
        raise ValueError(f"unknown extension type {code}")
    return Moment(*_FLOAT.unpack(data))


def encode(message: object) -> bytes:
    # Without strict types a Moment would travel as a plain float.
    packer = msgpack.Packer(strict_types=True, default=_plain, buf_size=1024)
    data: bytes = packer.pack(message)
    return data


def decode(data: bytes, *, lists: bool = False, **hooks: Any) -> Any:
    """Arrays come back as tuples, which can be feature names, unless `lists` is set."""
    try:
        return msgpack.unpackb(
            data, use_list=lists, strict_map_key=False, ext_hook=_extension, **hooks
        )
    except (ValueError, TypeError, OverflowError) as error:
        reason = str(error) or type(error).__name__
        raise BadRequestError(f"the message is not valid msgpack: {reason}") from None


def check_size(data: bytes) -> None:
    if len(data) > MAX_MESSAGE_BYTES:
        raise LimitError(
            f"a message of {len(data):,} bytes is over the message_bytes limit "
            f"of {MAX_MESSAGE_BYTES:,}"
        )


def field(message: Message, name: str, kind: type | tuple[type, ...], default: Any = ...) -> Any:
    """A field of exactly the given type. Nil counts as absent."""
    value = message.get(name)
    if value is None:
        if default is ...:
            raise BadRequestError(f"the field {name!r} is missing")
        return default
    if type(value) is not kind and not (type(kind) is tuple and type(value) in kind):
        raise BadRequestError(f"the field {name!r} cannot be of type {type(value).__name__}")
    return value


def read_model_name(name: object) -> str:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InputError(f"a model's name must be printable text, not {reprlib.repr(name)}")
    if len(name) > MAX_MODEL_NAME:
        raise LimitError(f"a model's name is over the model_name_length limit of {MAX_MODEL_NAME}")
    return name


def read_id(value: object) -> str:
    """17 and "17" are one id, since labels often come back in a text file."""
    if isinstance(value, bool) or not isinstance(value, str | Integral) or value == "":
        raise InputError(f"an id must be an integer or some text, not {reprlib.repr(value)}")
    text = str(value)
    if len(text) > MAX_ID_LENGTH:
        raise LimitError(f"an id is over the id_length limit of {MAX_ID_LENGTH}")
    return text


def read_duration(value: object, what: str = "this") -> float:
    """Seconds, from a number or from text such as "90d"."""
    seconds = value
    if isinstance(value, str) and (match := _DURATION.fullmatch(value)):
        seconds = float(match[1]) * _UNITS[match[2]]
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < 1e10:
        raise InputError(f"{what} must be a duration such as 90d or 30s, not {reprlib.repr(value)}")
    return float(seconds)


def check_rows(n_rows: int) -> None:
    if n_rows > MAX_BATCH_ROWS:
        raise LimitError(f"{n_rows:,} rows are over the batch_rows limit of {MAX_BATCH_ROWS:,}")


def _pack_array(array: NDArray[Any], dtype: str) -> bytes:
    return array.astype(dtype, copy=False).tobytes()


def _unpack_array(message: Message, name: str, dtype: str, *shape: int) -> NDArray[Any]:
    data = field(message, name, bytes)
    size = np.dtype(dtype).itemsize * shape[0] * (shape[1] if len(shape) > 1 else 1)
    if len(data) != size or min(shape) < 0:
        raise BadRequestError(f"the field {name!r} has {len(data)} bytes instead of {size}")
    # The copy is aligned and writable, which is the only type the kernels are compiled for.
    return np.frombuffer(data, dtype).reshape(shape).copy()


def pack_coded(coded: Coded[Any]) -> Message:
    """Only the values in use are sent, so a slice of a column costs no more than its rows."""
    used, codes = np.unique(coded.codes, return_inverse=True)
    values = [coded.values[code] for code in used.tolist() if code >= 0]
    return {"codes": _pack_array(codes - (len(used) - len(values)), "<i4"), "values": values}


def _unpack_coded(coded: object, n_rows: int, lowest: int) -> Coded[Any]:
    if not isinstance(coded, dict):
        raise BadRequestError("a coded column must be a map")
    codes, values = _unpack_array(coded, "codes", "<i4", n_rows), field(coded, "values", tuple)
    if len(values) > n_rows or (n_rows and not lowest <= codes.min() <= codes.max() < len(values)):
        raise BadRequestError("the codes of a column do not match its values")
    return Coded(codes, list(values))


def pack_batch(batch: Batch) -> Any:
    if not isinstance(batch, Table):
        return batch
    return {
        "rows": len(batch),
        "names": batch.names,
        "numbers": _pack_array(batch.numbers, "<f8"),
        "texts": {column: pack_coded(coded) for column, coded in batch.texts.items()},
        "dates": list(batch.dates),
    }


def unpack_batch(packed: Any) -> Batch:
    if isinstance(packed, tuple):
        check_rows(len(packed))
        return [read_row(x) for x in packed]
    if not isinstance(packed, dict):
        raise BadRequestError("a batch must be a table or an array of rows")
    n_rows, names = field(packed, "rows", int), field(packed, "names", tuple)
    check_rows(n_rows)
    numbers = _unpack_array(packed, "numbers", "<f8", n_rows, len(names))
    texts = field(packed, "texts", dict, {})
    if not all(type(column) is int and 0 <= column < len(names) for column in texts):
        raise BadRequestError("the keys of 'texts' must be column numbers")
    coded = {column: _unpack_coded(text, n_rows, -1) for column, text in texts.items()}
    return read_table(names, numbers, coded, field(packed, "dates", tuple, ()))


def unpack_labels(message: Message, n_rows: int) -> Coded[Label]:
    y = field(message, "y", (tuple, dict))
    return read_labels(y if isinstance(y, tuple) else _unpack_coded(y, n_rows, 0), n_rows)


def pack_weights(weights: NDArray[np.float64] | None) -> bytes | None:
    return None if weights is None else _pack_array(weights, "<f8")


def unpack_weights(message: Message, n_rows: int) -> NDArray[np.float64] | None:
    w = field(message, "w", (tuple, bytes), None)
    if isinstance(w, bytes):
        w = _unpack_array(message, "w", "<f8", n_rows)
    return None if w is None else read_weights(w, n_rows)


def unpack_ids(message: Message) -> list[str]:
    ids = field(message, "ids", tuple)
    check_rows(len(ids))
    return [read_id(value) for value in ids]


def pack_predictions(classes: Sequence[Label], proba: NDArray[np.float64], full: bool) -> Message:
    """A row of zeros, from a model that knew no class yet, has the best class -1."""
    best = np.where(proba.any(1), proba.argmax(1), -1) if classes else np.full(len(proba), -1)
    packed = {"rows": len(proba), "classes": list(classes), "best": _pack_array(best, "<i4")}
    return packed | {"proba": _pack_array(proba, "<f8")} if full else packed


def unpack_predictions(result: Message) -> tuple[list[Label], NDArray[np.float64]]:
    """Classes and probabilities. If those were not asked for, the best class has them all."""
    classes, n_rows = list(result["classes"]), result["rows"]
    if "proba" in result:
        return classes, _unpack_array(result, "proba", "<f8", n_rows, len(classes))
    best = _unpack_array(result, "best", "<i4", n_rows)
    return classes, (best[:, None] == np.arange(len(classes))).astype(np.float64)
