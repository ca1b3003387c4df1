"""The codec that both ends use. `docs/protocol.md` is its specification.

The `pack_*` functions turn checked values into fields of a message. The `unpack_*` functions take
whatever a peer sent, and either return a checked value or raise.
"""

import datetime as dt
import itertools
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgpack
import msgspec
import numpy as np
from numpy.typing import NDArray

from sdstream.errors import InputError, LimitError
from sdstream.inputs.batches import (
    Batch,
    Coded,
    Floats,
    Table,
    read_batch,
    read_labels,
    read_table,
    read_weights,
)
from sdstream.inputs.rows import (
    MAX_FEATURES,
    Label,
    Moment,
    Name,
    check_width,
    read_name,
    read_row,
    read_value,
)
from sdstream.inputs.tables import DeclaredRows
from sdstream.protocol.errors import BadRequestError
from sdstream.protocol.limits import MAX_CONTAINERS, TOO_MANY_CONTAINERS, check_rows, check_size

Message = dict[str, Any]

_FEW = 32
_LONG_BIN = 1 << 20
_BIN_32 = b"\xc6"  # msgpack's mark before a length and that many bytes
_CONTAINERS = dict, list, tuple
_MOMENT = 1  # the extension type
_FLOAT = struct.Struct("<d")
_TIMESTAMP_AS_DATETIME = 3  # a mode of msgpack


def _plain(value: object) -> object:
    if isinstance(value, Moment):
        return msgpack.ExtType(_MOMENT, _FLOAT.pack(value))
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, dt.date):
        return _plain(read_value("date", value))
    raise InputError(f"a value of type {type(value).__name__} cannot be sent")


def _extension(code: int, data: bytes | memoryview) -> Moment:
    if code != _MOMENT or len(data) != _FLOAT.size:
        raise ValueError(f"unknown extension type {code}")
    return Moment(*_FLOAT.unpack(data))


_REPLIES = msgspec.msgpack.Decoder(ext_hook=_extension)


def encode(message: object) -> bytes:
    # Without strict types a Moment would travel as a plain float.
    packer = msgpack.Packer(strict_types=True, default=_plain, buf_size=1024)
    data: bytes = packer.pack(message)
    return data


def encode_each(items: Iterable[object]) -> list[bytes]:
    return list(map(msgpack.Packer(strict_types=True, default=_plain).pack, items))


def is_long(result: Message) -> bool:
    """Whether a result holds so many maps, arrays or bytes that encoding it takes milliseconds."""
    for value in result.values():
        if (kind := type(value)) is list or kind is tuple:
            if len(value) > _FEW and type(value[0]) in _CONTAINERS:
                return True
        elif (kind is dict and is_long(value)) or (kind is bytes and len(value) > _LONG_BIN):
            return True
    return False


def encode_in_parts(value: object) -> bytes:
    """As `encode`, but other threads can run between the items of an array."""
    return b"".join(_parts(value))  # which copies a large result without holding the GIL


def _parts(value: object) -> Iterator[bytes]:
    packer = msgpack.Packer(buf_size=8)
    if type(value) is dict:
        yield packer.pack_map_header(len(value))
        for name, item in value.items():
            yield encode(name)
            yield from _parts(item)
    elif type(value) is list:
        yield packer.pack_array_header(len(value))
        yield from map(encode, value)
    elif type(value) is bytes and len(value) > _LONG_BIN:
        yield from (_BIN_32 + len(value).to_bytes(4), value)
    else:
        yield encode(value)


def join(encoded: Sequence[bytes]) -> bytes:
    """An array of messages that are already encoded."""
    return b"".join([msgpack.Packer(buf_size=8).pack_array_header(len(encoded)), *encoded])


def split(data: bytes, most: int) -> list[bytes]:
    """The messages of an array of up to `most`, still encoded. Anything else has none."""
    unpacker = msgpack.Unpacker()
    unpacker.feed(data)
    try:
        if (n_messages := unpacker.read_array_header()) > most:
            return []
        bounds = [unpacker.tell()]
        for _ in range(n_messages):
            unpacker.skip()
            bounds.append(unpacker.tell())
    except (ValueError, msgpack.OutOfData):
        return []
    return [data[a:b] for a, b in itertools.pairwise(bounds)] if bounds[-1] == len(data) else []


def decode(data: bytes, *, lists: bool = False, **hooks: Any) -> Any:
    """Arrays come back as tuples, which can be feature names, unless `lists` is set."""
    try:
        return msgpack.unpackb(
            data,
            use_list=lists,
            strict_map_key=False,
            ext_hook=_extension,
            timestamp=_TIMESTAMP_AS_DATETIME,
            **hooks,
        )
    except (ValueError, TypeError, OverflowError) as error:
        reason = str(error) or type(error).__name__
        raise BadRequestError(f"the message is not valid msgpack: {reason}") from None


def decode_reply(data: bytes) -> Any:
    """Arrays come back as lists, but as tuples where they are the keys of a map."""
    return _REPLIES.decode(data)


def decode_request(data: bytes) -> Any:
    """Decode what an untrusted peer sent, within the limits."""
    if len(data) <= MAX_CONTAINERS:
        return decode(data)
    check_size(len(data))
    containers = itertools.count(1)

    def count(container: Any) -> Any:
        if next(containers) > MAX_CONTAINERS:
            raise OverflowError
        return container

    try:
        return decode(data, object_hook=count, list_hook=count)
    except BadRequestError:
        if next(containers) <= MAX_CONTAINERS:
            raise
    raise LimitError(TOO_MANY_CONTAINERS)


def _field(message: Message, name: str, kind: type | tuple[type, ...], default: Any = ...) -> Any:
    """A field of exactly the given type. Nil counts as absent."""
    value = message.get(name)
    if value is None:
        if default is ...:
            raise BadRequestError(f"the field {name!r} is missing")
        return default
    if type(value) is not kind and not (type(kind) is tuple and type(value) in kind):
        raise BadRequestError(f"the field {name!r} cannot be of type {type(value).__name__}")
    return value


def _pack_array(array: NDArray[Any], dtype: str) -> bytes:
    return array.astype(dtype, copy=False).tobytes()


def _unpack_array(message: Message, name: str, dtype: str, *shape: int) -> NDArray[Any]:
    data = _field(message, name, bytes)
    size = np.dtype(dtype).itemsize * shape[0] * (shape[1] if len(shape) > 1 else 1)
    if len(data) != size or min(shape) < 0:
        raise BadRequestError(f"the field {name!r} has {len(data)} bytes instead of {size}")
    # The copy is aligned and writable, which is the only type the kernels are compiled for.
    return np.frombuffer(data, dtype).reshape(shape).copy()


def pack_coded(coded: Coded[Any]) -> Message:
    """The values in use, in the order of first use, so that equal columns give equal bytes."""
    used, first = np.unique(coded.codes, return_index=True)
    used = used[np.argsort(first)]
    used = used[used >= 0]
    recode = np.full(len(coded.values) + 1, -1, "<i4")
    recode[used] = np.arange(len(used))
    values = [coded.values[code] for code in used.tolist()]
    return {"codes": recode[coded.codes].tobytes(), "values": values}


def _unpack_coded(coded: object, n_rows: int, lowest: int) -> Coded[Any]:
    if not isinstance(coded, dict):
        raise BadRequestError("a coded column must be a map")
    codes, values = _unpack_array(coded, "codes", "<i4", n_rows), _field(coded, "values", tuple)
    if len(values) > n_rows or (n_rows and not lowest <= codes.min() <= codes.max() < len(values)):
        raise BadRequestError("the codes of a column do not match its values")
    return Coded(codes, list(values))


def pack_batch(whole: Batch, rows: slice) -> Any:
    batch = whole[rows]
    if isinstance(whole, DeclaredRows) and isinstance(whole.names, range):
        return {"sparse": batch, "width": len(whole.names)}
    if isinstance(whole, DeclaredRows) and 0 < len(whole.names) <= MAX_FEATURES:
        return {"sparse": batch, "names": list(whole.names)}
    if not isinstance(batch, Table):
        return batch
    return {
        "rows": len(batch),
        "names": batch.names,
        "numbers": _pack_array(batch.numbers, "<f8"),
        "texts": {column: pack_coded(coded) for column, coded in batch.texts.items()},
        "declared": batch.declared,
        "dates": [name for name in batch.names if name in batch.dates],
    }


def unpack_batch(packed: Any) -> Batch:
    if isinstance(packed, tuple | list):
        check_rows(len(packed))
        return read_batch(packed)
    if not isinstance(packed, dict):
        raise BadRequestError("a batch must be a table or an array of rows")
    if "sparse" in packed:
        check_rows(len(sparse := _field(packed, "sparse", tuple)))
        check_width(len(names := _field(packed, "names", tuple, ())))
        positions = range(min(_field(packed, "width", int, 0), sys.maxsize))
        return DeclaredRows(map(read_row, sparse), tuple(map(read_name, names)) or positions)
    n_rows, names = _field(packed, "rows", int), _field(packed, "names", tuple)
    check_rows(n_rows)
    numbers = _unpack_array(packed, "numbers", "<f8", n_rows, len(names))
    texts = _field(packed, "texts", dict, {})
    if not all(type(column) is int and 0 <= column < len(names) for column in texts):
        raise BadRequestError("the keys of 'texts' must be column numbers")
    coded = {column: _unpack_coded(text, n_rows, -1) for column, text in texts.items()}
    dates, declared = _field(packed, "dates", tuple, ()), _field(packed, "declared", bool, False)
    return read_table(names, numbers, coded, dates, declared=declared)


def unpack_labels(y: Any) -> Coded[Label]:
    if isinstance(y, dict):
        y = _unpack_coded(y, len(_field(y, "codes", bytes)) // 4, 0)
    elif not isinstance(y, tuple | list):
        raise BadRequestError("labels must be an array, or coded")
    check_rows(len(y))
    return read_labels(y, len(y))


def unpack_weights(w: Any) -> Floats | None:
    if isinstance(w, bytes):
        w = _unpack_array({"w": w}, "w", "<f8", len(w) // 8)
    elif not isinstance(w, tuple | list):
        raise BadRequestError("weights must be an array, or a bin of float64")
    check_rows(len(w))
    return read_weights(w, len(w))


def pack_weights(weights: NDArray[np.float64] | None) -> bytes | None:
    return None if weights is None else _pack_array(weights, "<f8")


def pack_predictions(
    classes: Sequence[Label],
    proba: Floats,
    full: bool,
    reasons: Sequence[Mapping[Name, float]] | None = None,
) -> Message:
    """A row of zeros, from a model that knew no class yet, has the best class -1."""
    best = np.where(proba.any(1), proba.argmax(1), -1) if classes else np.full(len(proba), -1)
    packed = {"rows": len(proba), "classes": list(classes), "best": _pack_array(best, "<i4")}
    if reasons is not None:
        packed["reasons"] = list(reasons)
    return packed | {"proba": _pack_array(proba, "<f8")} if full else packed


def unpack_predictions(result: Message) -> tuple[list[Label], NDArray[np.float64]]:
    """Classes and probabilities. If those were not asked for, the best class has them all."""
    classes, n_rows = list(result["classes"]), result["rows"]
    if "proba" in result:
        return classes, _unpack_array(result, "proba", "<f8", n_rows, len(classes))
    best = _unpack_array(result, "best", "<i4", n_rows)
    return classes, (best[:, None] == np.arange(len(classes))).astype(np.float64)
