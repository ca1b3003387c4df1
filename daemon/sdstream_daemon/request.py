"""A request whose envelope has been checked."""

import reprlib

from sdstream_client import wire
from sdstream_client.errors import BadRequestError, VersionError

MAX_CLIENT_BYTES = 64


def is_seq(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


class Request:
    __slots__ = ("after", "client", "data", "fields", "model", "op", "seq")

    def __init__(self, fields: wire.Message, data: bytes) -> None:
        get = fields.get
        if type(version := get("v")) is not int or version != wire.VERSION:
            raise VersionError(
                f"this daemon speaks protocol {wire.VERSION}, not {reprlib.repr(version)}"
            )
        self.fields = fields
        self.data = data
        self.seq: int = get("seq", -1)
        self.after: int | None = get("after")
        self.op: str = wire.field(fields, "op", str)
        self.client: bytes = wire.field(fields, "client", bytes, b"")
        name = get("model")
        self.model = wire.DEFAULT_MODEL if name is None else wire.read_model_name(name)
        if not is_seq(self.seq):
            raise BadRequestError("'seq' must be an integer from 0 to 2^63 - 1")
        if len(self.client) > MAX_CLIENT_BYTES:
            raise BadRequestError(f"'client' must be at most {MAX_CLIENT_BYTES} bytes")
        if self.after is not None and not (self.client and is_seq(self.after)):
            raise BadRequestError("'after' must be the 'seq' of a write by the same 'client'")
