"""One connection to one daemon: numbering, resending, and saying why no reply came.

Nothing here waits. What has to wait is a `Plan`: a generator that yields a socket and is sent that
socket's next frame, or None after a `TICK` of silence. Yielding None asks for a `PAUSE`. The
blocking and the async client differ only in how they run plans.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import sys
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import zmq

from sdstream.errors import InputError
from sdstream.protocol import codec
from sdstream.protocol.codec import Message
from sdstream.protocol.errors import (
    AbortedError,
    BusyError,
    DaemonError,
    ForbiddenError,
    error_from,
)

T = TypeVar("T")
Socket: TypeAlias = "zmq.Socket[bytes]"
Plan: TypeAlias = Generator["Socket | None", bytes | None, T]
File: TypeAlias = str | os.PathLike[str]

TICK = 0.05
PAUSE = 0.002
TIMEOUT = 30.0
FIRST_TIMEOUT = 3.0
# These may have to compile a kind of model, copy a whole state or learn a whole backlog.
LONG_TIMEOUT = 3600.0
LONG_OPERATIONS = {"create", "import", "backup", "resume", "rollback", "release", "drop"}

_KEY_LENGTH = 40
_REJECTED = zmq.EVENT_HANDSHAKE_FAILED_AUTH
_MISMATCH = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_UP = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
_EVENTS = _UP | zmq.EVENT_DISCONNECTED | _REJECTED | _MISMATCH
_monitor_numbers = itertools.count()


class NoDaemonError(DaemonError, ConnectionError):
    """No daemon could be reached."""


class ReplyTimeoutError(DaemonError, TimeoutError):
    """A daemon is there, but it did not answer in time."""


@dataclass
class Access:
    """What all the links of one client share."""

    timeout: float | None
    key: File | None
    server_key: File | None
    answered: set[str] = field(default_factory=set)  # the endpoints that have ever replied

    def __post_init__(self) -> None:
        if self.timeout is not None and not self.timeout > 0:
            raise InputError(f"timeout must be above 0 seconds, not {self.timeout!r}")
        self.curve: dict[int, bytes] = {}
        if self.key is None and self.server_key is None:
            return
        if self.key is None or self.server_key is None:
            raise InputError("an encrypted connection needs both key and server_key")
        public, secret = _read_keys(self.key)
        if secret is None:
            raise InputError(f"{self.key} holds no secret key; give the .key_secret file")
        self.curve = {
            zmq.CURVE_PUBLICKEY: public,
            zmq.CURVE_SECRETKEY: secret,
            zmq.CURVE_SERVERKEY: _read_keys(self.server_key)[0],
        }

    def patience(self, found: bool, long: bool = False) -> float:
        """A restart is worth waiting for; a daemon that was never there most likely is not."""
        return self.timeout or (LONG_TIMEOUT if long else TIMEOUT if found else FIRST_TIMEOUT)


def _read_keys(path: File) -> tuple[bytes, bytes | None]:
    from zmq.auth import load_certificate

    with contextlib.suppress(ValueError):
        public, secret = load_certificate(path)
        if len(public) == len(secret or public) == _KEY_LENGTH:
            return public, secret
    raise InputError(f"{path} is not a key file from `sdstream keygen`")


@functools.cache
def _context(pid: int) -> "zmq.Context[Socket]":
    """One context a process, because a context does not survive a fork."""
    context: zmq.Context[Socket] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 1 << 15)
    context.setsockopt(zmq.LINGER, 0)
    return context


class Link:
    """A socket with its own client id. One operation uses it at a time."""

    def __init__(self, endpoint: str, access: Access) -> None:
        self.endpoint = endpoint
        self.access = access
        self.client = os.urandom(16)
        self.seq = 0
        self.unanswered: dict[int, bytes] = {}
        self.replies: dict[int, Message] = {}
        self.stale_seconds: float | None = 0.0  # None from a replica that has no copy yet
        self.reconnections = 0
        self.was_admitted = False  # as of the last `mend`; until then nothing can have arrived
        # Set while another daemon could answer instead: how long this one may stay silent.
        self.haste: float | None = None
        self._connected: bool | None = None  # False once a connection has broken
        self._failed_handshakes = 0
        self._long = False  # whether the latest request is one of the LONG_OPERATIONS
        self._open()

    def _open(self) -> None:
        context = _context(os.getpid())
        self.socket = socket = context.socket(zmq.DEALER)
        socket.sndtimeo, socket.rcvtimeo = 0, int(TICK * 1000)
        if self.endpoint.startswith("tcp:"):
            # A machine that loses power closes no connections; these notice it in about 10 s.
            socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 5, 1
            socket.tcp_maxrt = 10_000
            socket.ipv6 = "[" in self.endpoint
            for option, key in self.access.curve.items():
                socket.set(option, key)
        address = f"inproc://events-{next(_monitor_numbers)}"
        socket.monitor(address, _EVENTS)
        self._events = context.socket(zmq.PAIR)
        self._events.rcvhwm = 0  # a full monitor would block ZeroMQ's thread
        self._events.connect(address)
        self._must_resend = False
        try:
            socket.connect(self.endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise InputError(
                f"{self.endpoint!r} is not an endpoint such as ipc:///path or tcp://host:port "
                f"({os.strerror(error.errno or 0)})"
            ) from None

    def close(self) -> None:
        """Also discards what is still queued, so that a write given up on is not sent later."""
        self.socket.disable_monitor()
        self.socket.close()
        self._events.close()

    @contextlib.contextmanager
    def posing_as(self, token: bytes) -> Iterator[None]:
        """Number requests from 1 under an id made from `token`, so that a rerun is a resend."""
        own = self.client, self.seq
        self.client, self.seq = hashlib.blake2b(token, digest_size=16).digest(), 0
        try:
            yield
        finally:
            self.client, self.seq = own

    def call(self, message: Message, writes: bool = False) -> Plan[Any]:
        return self.result(self.send(message, writes))

    def send(self, message: Message, writes: bool = False) -> int:
        """Queue a request, and return its number."""
        if writes:
            message["client"] = self.client
        self._long = message["op"] in LONG_OPERATIONS
        message["v"] = codec.VERSION
        message["seq"] = self.seq = seq = self.seq + 1
        data = codec.encode(message)
        codec.check_size(len(data))
        self.unanswered[seq] = data
        try:
            self.socket.send(data)
        except zmq.Again:  # ZeroMQ has given up on this connection
            self._must_resend = True
        return seq

    def result(self, seq: int) -> Plan[Any]:
        """Wait for a request's result. Requests are awaited in the order they were sent."""
        silent_since = None
        while seq not in self.replies:
            data = yield self.socket
            if data is not None:
                self.receive(data)
                continue
            silent_since = silent_since or time.monotonic() - TICK
            self.mend()
            self._check_patience(time.monotonic() - silent_since)
        return self.take(seq)

    def take(self, seq: int) -> Any:
        reply = self.replies.pop(seq)
        if "error" in reply:
            raise error_from(reply["error"])
        self.stale_seconds = reply.get("stale_seconds", 0.0)
        return reply["result"]

    def receive(self, data: bytes) -> None:
        reply = codec.decode(data, lists=True)
        seq = reply["seq"]
        if "error" in reply:
            if seq is None:
                raise error_from(reply["error"])
            # `aborted` alone is no verdict: the write before it was lost, or is itself refused.
            if reply["error"]["code"] in (BusyError.code, AbortedError.code):
                self._must_resend = True
                return
        if self.unanswered.pop(seq, None):
            self.replies[seq] = reply
        self.access.answered.add(self.endpoint)

    def mend(self) -> None:
        """Act on what happened to the connection: resend after a break, raise if turned away."""
        while self._events.poll(0):
            event = int.from_bytes(self._events.recv_multipart()[0][:2], sys.byteorder)
            self._connected = bool(event & _UP)
            self.was_admitted |= event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            self._must_resend |= event == zmq.EVENT_DISCONNECTED
            self._failed_handshakes += bool(event & _MISMATCH)
            if event == _REJECTED:
                raise ForbiddenError(
                    f"the daemon at {self.endpoint} rejected the key {self.access.key}: "
                    "it is not among the daemon's allowed client keys"
                )
        # A daemon that dies while greeting us looks the same, so one failure proves nothing.
        if self._failed_handshakes >= 3 and self.endpoint not in self.access.answered:
            raise ForbiddenError(f"the handshake with {self.endpoint} failed: {self._mismatch()}")
        if self._must_resend:
            # On a new socket, nothing left in the old one's queues can overtake these.
            self.close()
            self._open()
            self._connected = None if self._connected else self._connected
            self.reconnections += 1
            try:
                for data in self.unanswered.values():
                    self.socket.send(data)
            except zmq.Again:
                self._must_resend = True

    def _mismatch(self) -> str:
        if self.access.curve:
            return f"the server key {self.access.server_key} is not this daemon's, or it uses none"
        return "this daemon requires keys, or it is no sdstream daemon; give key and server_key"

    def _check_patience(self, waited: float) -> None:
        found = self._connected or self.endpoint in self.access.answered
        if self.haste is None:
            if waited < self.access.patience(found, self._long and bool(self._connected)):
                return
        elif waited < self.haste and self._connected is not False:
            return
        if self._connected:
            raise ReplyTimeoutError(
                f"the daemon at {self.endpoint} did not answer within {waited:.1f} s"
            )
        if found:
            raise NoDaemonError(
                f"the daemon at {self.endpoint} is gone, and was not back within {waited:.1f} s"
            )
        path = self.endpoint.removeprefix("ipc://")
        if os.access(path, os.F_OK) and not os.access(path, os.W_OK):
            raise NoDaemonError(f"this user may not open the daemon's socket {path}")
        raise NoDaemonError(
            f"no daemon is listening at {self.endpoint}; start one with `sdstream serve`"
        )
