"""A DEALER socket, with what is known of its connection."""

import functools
import itertools
import os
import sys
from typing import TypeAlias

import zmq

from sdstream.errors import InputError
from sdstream.protocol.errors import DaemonError, ForbiddenError
from sdstream_client.access import Access, NoDaemonError, ReplyTimeoutError

Socket: TypeAlias = "zmq.Socket[bytes]"

# A daemon that dies while greeting us looks like one with other keys, so we try again.
FAILED_HANDSHAKES = 3

_REJECTED = zmq.EVENT_HANDSHAKE_FAILED_AUTH
_MISMATCH = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_UP = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
_WATCHED = _UP | zmq.EVENT_DISCONNECTED | _REJECTED | _MISMATCH
_monitor_numbers = itertools.count()


@functools.cache
def context(pid: int) -> "zmq.Context[Socket]":
    """One context a process, because a context does not survive a fork."""
    made: zmq.Context[Socket] = zmq.Context()
    made.set(zmq.MAX_SOCKETS, 1 << 15)
    made.setsockopt(zmq.LINGER, 0)
    return made


class Dealer:
    def __init__(self, endpoint: str, access: Access, recv_ms: int) -> None:
        self.endpoint, self.access, self._recv_ms = endpoint, access, recv_ms
        self.is_connected: bool | None = None  # False once a connection has broken
        self.is_broken = False  # what was sent on this socket may have been lost
        self.was_admitted = False  # as of the last `watch`; until then nothing can have arrived
        self._failed_handshakes = 0
        self._open()

    def _open(self) -> None:
        self.socket = socket = context(os.getpid()).socket(zmq.DEALER)
        socket.sndtimeo, socket.rcvtimeo = 0, self._recv_ms
        # Under socket activation the connection is made at once, and the daemon greets when ready.
        socket.handshake_ivl = 0
        if self.endpoint.startswith("tcp:"):
            # A machine that loses power closes no connections; these notice it in about 10 s.
            socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 5, 1
            socket.tcp_maxrt = 10_000
            socket.ipv6 = "[" in self.endpoint
            for option, key in self.access.curve.items():
                socket.set(option, key)
        address = f"inproc://events-{next(_monitor_numbers)}"
        socket.monitor(address, _WATCHED)
        self._events = socket.context.socket(zmq.PAIR)
        self._events.rcvhwm = 0  # a full monitor would block ZeroMQ's thread
        self._events.connect(address)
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

    def reopen(self) -> None:
        self.close()
        self._open()
        self.is_connected = None if self.is_connected else self.is_connected
        self.is_broken = False

    def send(self, frame: bytes) -> None:
        try:
            self.socket.send(frame)
        except zmq.Again:  # ZeroMQ has given up on this connection
            self.is_broken = True

    def watch(self) -> None:
        """Take in what has happened to the connection. Raises if the daemon turned us away."""
        refusal = None
        while self._events.poll(0):
            event = int.from_bytes(self._events.recv_multipart()[0][:2], sys.byteorder)
            self.is_connected = bool(event & _UP)
            self.was_admitted |= event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            self.is_broken |= event == zmq.EVENT_DISCONNECTED
            self._failed_handshakes += bool(event & _MISMATCH)
            if event == _REJECTED:
                refusal = (
                    f"the daemon at {self.endpoint} rejected the key {self.access.key}: "
                    "it is not among the daemon's allowed client keys"
                )
        has_keys = self.endpoint.startswith("tcp:") and self.endpoint not in self.access.answered
        if has_keys and self._failed_handshakes >= FAILED_HANDSHAKES:
            refusal = refusal or f"the handshake with {self.endpoint} failed: {self._mismatch()}"
        if refusal:
            self._failed_handshakes, self.is_broken = 0, True
            raise ForbiddenError(refusal)

    def _mismatch(self) -> str:
        if self.access.curve:
            return f"the server key {self.access.server_key} is not this daemon's, or it uses none"
        return "this daemon requires keys, or it is no sdstream daemon; give key and server_key"

    @property
    def is_found(self) -> bool:
        return bool(self.is_connected) or self.endpoint in self.access.answered

    def silence(self, waited: float) -> DaemonError:
        """Why no reply has come."""
        daemon = f"the daemon at {self.endpoint}"
        if self.is_connected:
            cause = "" if self.was_admitted else "; it may still be starting"
            return ReplyTimeoutError(f"{daemon} did not answer within {waited:.1f} s{cause}")
        if self.is_found:
            return NoDaemonError(f"{daemon} is gone, and was not back within {waited:.1f} s")
        path = self.endpoint.removeprefix("ipc://")
        if os.access(path, os.F_OK) and not os.access(path, os.W_OK):
            return NoDaemonError(f"this user may not open the daemon's socket {path}")
        return NoDaemonError(
            f"no daemon is listening at {self.endpoint}; start one with `sdstream serve`"
        )
