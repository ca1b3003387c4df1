"""The model file: a header, a msgpack map, its arrays and a checksum. Nothing is pickled."""

import hashlib
import math
import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgpack
import numpy as np
from numpy.typing import DTypeLike, NDArray

from sdstream.errors import ModelFileError
from sdstream.errors import expect as expect
from sdstream.persistence.migrations import FILE_STEPS, Saved, check_version, migrated, newest

MAGIC = b"sdstream"
VERSION = newest(FILE_STEPS)

_HEADER = struct.Struct("<8sI")
_MAP_LENGTH = struct.Struct("<Q")
_CHECKSUM_BYTES = 32
_DTYPES = ("|b1", "|u1", "|i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8", "<f2", "<f4", "<f8")


def dumps(state: Saved) -> bytes:
    """A whole file. A function in `state` stands for its result."""
    return b"".join(_sealed(_body(state)))


def dump(state: Saved, file: IO[bytes]) -> None:
    """Write `dumps(state)`. Arrays are not copied, and other threads run while they are written."""
    file.writelines(_sealed(_body(state)))


def save(state: Saved, path: str | os.PathLike[str]) -> None:
    """`dump`, replacing the file atomically."""
    write_atomically(path, _sealed(_body(state)))


def unpack(data: bytes) -> Saved:
    """The state in a file of any release. Lists come back as tuples, and arrays read-only."""
    if len(data) < _HEADER.size + _CHECKSUM_BYTES or data[: len(MAGIC)] != MAGIC:
        raise ModelFileError("this is not an sdstream model file, or its start is damaged")
    content = memoryview(data)[:-_CHECKSUM_BYTES]
    _, version = _HEADER.unpack_from(data)
    check_version(version, FILE_STEPS, "the model file")
    if hashlib.sha256(content).digest() != data[-_CHECKSUM_BYTES:]:
        raise ModelFileError("the model file is damaged or cut short: its checksum does not match")
    packed = arrays = content[_HEADER.size :]
    if version > 1:  # in the first, arrays lay inside the map
        expect(len(packed) >= _MAP_LENGTH.size, "the length of its map")
        end = _MAP_LENGTH.size + _MAP_LENGTH.unpack_from(packed)[0]
        packed, arrays = packed[_MAP_LENGTH.size : end], packed[end:]
    state = msgpack.unpackb(packed, use_list=False, object_hook=partial(_unpack_array, arrays))
    return migrated(state, version, FILE_STEPS, "the model file")


def expect_array(array: Any, dtype: DTypeLike, shape: tuple[int, ...], what: str) -> NDArray[Any]:
    """A writable copy of a loaded array, which must have this type and shape."""
    expect(isinstance(array, np.ndarray) and array.dtype == dtype and array.shape == shape, what)
    return np.array(array)


def write_atomically(path: str | os.PathLike[str], data: bytes | Iterable[bytes]) -> None:
    """After a crash at any point, `path` holds either its old contents or `data`."""
    path = Path(path).resolve()
    try:
        descriptor, draft = tempfile.mkstemp(".tmp", f".{path.name}.", path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines([data] if isinstance(data, bytes | bytearray) else data)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    except BaseException:
        Path(draft).unlink(missing_ok=True)
        raise
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _body(state: Saved) -> list[Any]:
    arrays: list[memoryview] = []
    size = 0

    def plain(value: Any) -> Any:
        nonlocal size
        if callable(value):
            return value()
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray) or value.dtype.str not in _DTYPES:
            raise TypeError(f"a model file cannot hold {value!r}")
        arrays.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        size += value.nbytes
        return {"$array": value.dtype.str, "shape": value.shape, "start": size - value.nbytes}

    packed = msgpack.packb(state, default=plain)
    return [_MAP_LENGTH.pack(len(packed)), packed, *arrays]


def _sealed(body: Iterable[Any]) -> Iterator[Any]:
    checksum = hashlib.sha256()
    for piece in _HEADER.pack(MAGIC, VERSION), *body:
        checksum.update(piece)
        yield piece
    yield checksum.digest()


def _unpack_array(arrays: memoryview, value: dict[str, Any]) -> Any:
    if "$array" not in value:
        return value
    expect(value["$array"] in _DTYPES, "an array's type")
    data = value["data"] if "data" in value else arrays[value["start"] :]
    return np.frombuffer(data, value["$array"], math.prod(value["shape"])).reshape(value["shape"])
