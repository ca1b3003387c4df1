"""One operation's use of a connection.

An operation is a `Plan`: a generator that yields each `Call` that it waits for, and is resumed when
that has ended. Yielding None asks for a `PAUSE`. The blocking and the async client differ only in
how they run plans.
"""

from collections.abc import Generator
from typing import Any, TypeAlias, TypeVar

from sdstream.protocol.codec import Message
from sdstream_client.connection import Call, Connection

T = TypeVar("T")
Plan: TypeAlias = Generator[Call | None, None, T]

PAUSE = 0.002


class Link:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        # Set while another daemon could answer instead: how long this one may stay silent.
        self.failover: float | None = None
        self.stale_seconds: float | None = 0.0  # None from a replica that has no copy yet

    def send(self, message: Message, writes: bool = False) -> Call:
        return self.connection.send(message, writes, self.failover)

    def result(self, call: Call) -> Plan[Any]:
        yield call
        if isinstance(call.outcome, dict):
            self.stale_seconds = call.outcome.get("stale_seconds", 0.0)
        return call.result()

    def call(self, message: Message, writes: bool = False) -> Plan[Any]:
        return self.result(self.send(message, writes))
