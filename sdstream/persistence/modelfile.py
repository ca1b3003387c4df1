"""The model file: a header, msgpack data with raw arrays, and a checksum. Nothing is pickled."""

import hashlib
import os
import struct
import tempfile
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from numpy.typing import DTypeLike, NDArray

from sdstream.errors import ModelFileError

MAGIC = b"sdstream"
VERSION = 1

_HEADER = struct.Struct("<8sI")
_CHECKSUM_BYTES = 32
_DTYPES = ("|b1", "|u1", "|i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8", "<f4", "<f8")


def pack(state: dict[str, Any]) -> bytes:
    body: bytes = msgpack.packb(state, default=_pack_array)
    return body


def seal(body: bytes) -> bytes:
    """A whole file from what `pack` made. It takes most of the time, and needs no lock."""
    header = _HEADER.pack(MAGIC, VERSION)
    checksum = hashlib.sha256(header)
    checksum.update(body)
    return b"".join((header, body, checksum.digest()))


def unpack(data: bytes) -> Any:
    """The state in `data`. Lists come back as tuples, and arrays read-only."""
    if len(data) < _HEADER.size + _CHECKSUM_BYTES or data[: len(MAGIC)] != MAGIC:
        raise ModelFileError("this is not an sdstream model file, or its start is damaged")
    content = memoryview(data)[:-_CHECKSUM_BYTES]
    _, version = _HEADER.unpack_from(data)
    if version > VERSION:
        raise ModelFileError(
            f"the model file has format version {version}, newer than this release's {VERSION}: "
            "upgrade sdstream"
        )
    if hashlib.sha256(content).digest() != data[-_CHECKSUM_BYTES:]:
        raise ModelFileError("the model file is damaged or cut short: its checksum does not match")
    return msgpack.unpackb(content[_HEADER.size :], use_list=False, object_hook=_unpack_array)


def expect(condition: Any, what: str) -> None:
    """Kernels check no bounds, so whatever they will rely on is checked while loading."""
    if not condition:
        raise ModelFileError(f"the model file is inconsistent: {what}")


def expect_array(array: Any, dtype: DTypeLike, shape: tuple[int, ...], what: str) -> NDArray[Any]:
    """A writable copy of a loaded array, which must have this type and shape."""
    expect(isinstance(array, np.ndarray) and array.dtype == dtype and array.shape == shape, what)
    return np.array(array)


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """After a crash at any point, `path` holds either its old contents or `data`."""
    path = Path(path).resolve()
    try:
        descriptor, draft = tempfile.mkstemp(".tmp", f".{path.name}.", path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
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


def _pack_array(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray) or value.dtype.str not in _DTYPES:
        raise TypeError(f"a model file cannot hold {value!r}")
    raw = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    return {"$array": value.dtype.str, "shape": value.shape, "data": raw}


def _unpack_array(value: dict[str, Any]) -> Any:
    if "$array" not in value:
        return value
    expect(value["$array"] in _DTYPES, "an array's type")
    return np.frombuffer(value["data"], value["$array"]).reshape(value["shape"])
