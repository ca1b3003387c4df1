"""A request whose envelope has been checked."""

import itertools
import reprlib
from contextlib import suppress
from typing import Any, TypeGuard

import msgpack

from sdstream.protocol import codec
from sdstream.protocol.errors import BadRequestError, OverLimitError, VersionError

MAX_CLIENT_BYTES = 64
MAX_CONTAINERS = 250_000  # one byte on the wire can become seventy in memory


def _is_seq(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 2**63


def find_seq(data: bytes) -> int | None:
    """The `seq` of a request that may be wrong in any other way. Nothing else is decoded."""
    with suppress(ValueError, TypeError, OverflowError, msgpack.OutOfData):
        unpacker = msgpack.Unpacker(max_array_len=0, max_map_len=0)
        unpacker.feed(data)
        for _ in range(min(unpacker.read_map_header(), 100)):
            if unpacker.unpack() == "seq":
                return seq if _is_seq(seq := unpacker.unpack()) else None
            unpacker.skip()
    return None


def _decode_large(data: bytes) -> Any:
    codec.check_size(data)
    containers = itertools.count(1)

    def count(container: Any) -> Any:
        if next(containers) > MAX_CONTAINERS:
            raise OverflowError
        return container

    try:
        return codec.decode(data, object_hook=count, list_hook=count)
    except BadRequestError:
        if next(containers) <= MAX_CONTAINERS:
            raise
    raise OverLimitError(
        f"a message may hold {MAX_CONTAINERS:,} maps and arrays; "
        f"the batch_rows limit is {codec.MAX_BATCH_ROWS:,}"
    )


class Request:
    __slots__ = ("after", "client", "data", "fields", "model", "op", "seq")

    def __init__(self, data: bytes) -> None:
        fields = codec.decode(data) if len(data) <= MAX_CONTAINERS else _decode_large(data)
        if type(fields) is not dict:
            raise BadRequestError("a request must be a map")
        get = fields.get
        if type(version := get("v")) is not int or version != codec.VERSION:
            raise VersionError(
                f"this daemon speaks protocol {codec.VERSION}, not {reprlib.repr(version)}"
            )
        seq, op, name, client, after = map(get, ("seq", "op", "model", "client", "after"))
        if not _is_seq(seq):
            raise BadRequestError("'seq' must be an integer from 0 to 2^63 - 1")
        if type(op) is not str:
            raise BadRequestError("'op' must be the name of an operation")
        if client is not None and (type(client) is not bytes or len(client) > MAX_CLIENT_BYTES):
            raise BadRequestError(f"'client' must be a bin of at most {MAX_CLIENT_BYTES} bytes")
        if after is not None and not (client and _is_seq(after)):
            raise BadRequestError("'after' must be the 'seq' of a write by the same 'client'")
        self.fields: codec.Message = fields
        self.data = data
        self.seq: int = seq
        self.op = op
        self.model = codec.DEFAULT_MODEL if name is None else codec.read_model_name(name)
        self.client = client or b""
        self.after: int | None = after
