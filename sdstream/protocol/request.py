"""What every request has, and how a message becomes a checked request."""

import reprlib
from typing import Any, ClassVar, TypeGuard

import msgspec

from sdstream.errors import InputError
from sdstream.protocol import results
from sdstream.protocol.addresses import DEFAULT_MODEL
from sdstream.protocol.codec import Message
from sdstream.protocol.errors import AbortedError, BadRequestError, VersionError
from sdstream.protocol.limits import MAX_CLIENT_BYTES, VERSION, VERSIONS
from sdstream.protocol.policy import Policy
from sdstream.protocol.values import Wire, read_model_name, wires

POLICY_FIELDS = wires(Policy)


class Request(msgspec.Struct, kw_only=True, eq=False):
    op: ClassVar[str]
    result: ClassVar[Any] = results.Nothing
    writes: ClassVar[bool] = False  # it needs write access, and a replica refuses it
    bulky: ClassVar[bool] = False  # its reply can be large, so a connection runs one at a time
    slow: ClassVar[bool] = False  # it may have to compile, copy a whole state or learn a backlog
    transfer: ClassVar[bool] = False  # a step in moving a file, which is safe to repeat

    model: str = DEFAULT_MODEL
    client: bytes = b""
    seq: int = 0
    after: int | None = None
    sent: Any = None  # the row `x` as it came, with the nulls that the checked one lacks
    prediction: Any = None  # its answer so far, which goes with the error if it is not stored
    previous: Any = None  # the future of the write named by `after`, if that was in progress

    def check_order(self) -> None:
        """Refuse early what a commit would refuse: a write that follows a failed one."""
        if self.previous and self.previous.done() and self.previous.exception():
            raise AbortedError(f"write {self.after}, which this one follows, was not committed")


class WithPolicy(Request, kw_only=True):
    """A request that takes the fields of `Policy`."""

    policy: Message  # only those given, for `Policy.changed`


class Form:
    """The fields of one kind of request."""

    def __init__(self, kind: type[Request]) -> None:
        self.kind = kind
        common = WithPolicy.__struct_fields__
        own = [field for field in msgspec.structs.fields(kind) if field.name not in common]
        found = wires(kind)
        self.fields = {field.name: found[field.name] for field in own}
        self.defaults = {field.name: field.default for field in own if not field.required}
        self.required = self.fields.keys() - self.defaults.keys()
        self.has_policy = issubclass(kind, WithPolicy)

    def read(self, message: Message) -> Request:
        get = message.get
        seq, model, client, after = get("seq"), get("model"), get("client"), get("after")
        if not is_seq(seq):
            raise BadRequestError("'seq' must be an integer from 0 to 2^63 - 1")
        if client is not None and (type(client) is not bytes or len(client) > MAX_CLIENT_BYTES):
            raise BadRequestError(f"'client' must be a bin of at most {MAX_CLIENT_BYTES} bytes")
        if after is not None and not (client and is_seq(after)):
            raise BadRequestError("'after' must be the 'seq' of a write by the same 'client'")
        model = DEFAULT_MODEL if model is None else read_model_name(model)
        values: Message = {"policy": read_policy(message)} if self.has_policy else {}
        for name, wire in self.fields.items():
            if (value := get(name)) is not None:
                values[name] = _read(name, wire, value)
            elif name in self.required:
                raise BadRequestError(f"the field {name!r} is missing")
        return self.kind(
            model=model, client=client or b"", seq=seq, after=after, sent=get("x"), **values
        )


def is_seq(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 2**63


def check_version(message: object) -> None:
    if type(message) is not dict:
        raise BadRequestError("a request must be a map")
    if type(version := message.get("v")) is not int or version not in VERSIONS:
        raise VersionError(
            f"this daemon speaks protocols up to {VERSION}, not {reprlib.repr(version)}"
        )


def read_policy(message: Message) -> Message:
    """The policy's fields that a message has. One that is nil stays, as None."""
    try:
        return {
            name: None if message[name] is None else _read(name, wire, message[name])
            for name, wire in POLICY_FIELDS.items()
            if name in message
        }
    except BadRequestError as error:
        raise InputError(str(error)) from None


def _read(name: str, wire: Wire, value: object) -> Any:
    try:
        return wire.read(value)
    except (msgspec.ValidationError, BadRequestError) as error:
        raise BadRequestError(f"the field {name!r} is wrong: {error}") from None
    except InputError as error:
        raise type(error)(f"{name}: {error}") from None
