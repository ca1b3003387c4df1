"""Reads requests from the ROUTER sockets, decides who may do what, and replies."""

import asyncio
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import zmq
import zmq.backend

from sdstream.protocol import codec, errors
from sdstream_daemon.commands import Command
from sdstream_daemon.faults import as_refusal
from sdstream_daemon.fronts.keys import Keyring
from sdstream_daemon.meter import Meter
from sdstream_daemon.models.model import SLICE_SECONDS
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.request import Request, find_seq

MAX_QUEUED_BYTES = 256 << 20  # of all connections together
MAX_UNREAD_BYTES = 32 << 20  # of one connection's replies
LARGE_REPLY = 64 << 10
MAX_MESSAGE_LENGTH = 2000  # of an error's text, which may quote the request

_NOW = int(zmq.NOBLOCK)
_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)
_send_frame = zmq.backend.Socket.send  # the method without its Python wrapper

Socket = zmq.Socket[bytes]
Address = tuple[Socket, bytes]


@dataclass
class Peer:
    """What one connection has in flight. An idle connection has no entry."""

    requests: int = 0
    size: int = 0
    queue: asyncio.Lock = field(default_factory=asyncio.Lock)
    # ZeroMQ bounds its queues in messages, so large replies are followed until they have left.
    unread: list[tuple[zmq.MessageTracker, int]] = field(default_factory=list)

    def unread_bytes(self) -> int:
        self.unread = [entry for entry in self.unread if not entry[0].done]
        return sum(size for _, size in self.unread)


class Server:
    def __init__(
        self, registry: Registry, commands: dict[str, Command], meter: Meter, keyring: Keyring
    ) -> None:
        self._registry, self._commands = registry, commands
        self._meter, self._keyring = meter, keyring
        self._is_replica = bool(registry.settings.follow)
        self._loop = asyncio.get_running_loop()
        self._sockets: dict[Socket, bool] = {}  # whether each has keys
        self._scheduled: set[Socket] = set()
        self._peers: dict[Address, Peer] = {}
        self._queued_bytes = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._writing: dict[tuple[bytes, int], Address] = {}  # where each write's reply is to go

    def listen(self, socket: Socket) -> None:
        socket.rcvtimeo = round(SLICE_SECONDS * 1000)
        self._sockets[socket] = bool(socket.curve_server)
        self._loop.add_reader(socket.fileno(), self._read, socket)
        self._schedule(socket)

    async def drain(self) -> None:
        """Read no more, and answer what has been read."""
        for socket in self._sockets:
            self._loop.remove_reader(socket.fileno())
        self._sockets.clear()
        await asyncio.gather(*self._tasks)

    def forget_idle_peers(self) -> None:
        self._peers = {
            address: peer
            for address, peer in self._peers.items()
            if peer.requests or peer.unread_bytes()
        }

    def _schedule(self, socket: Socket) -> None:
        # The descriptor signals only changes, and any call on the socket can consume the signal.
        if socket not in self._scheduled:
            self._scheduled.add(socket)
            self._loop.call_soon(self._read_again, socket)

    def _read_again(self, socket: Socket) -> None:
        self._scheduled.discard(socket)
        self._read(socket)

    def _read(self, socket: Socket) -> None:
        if (has_keys := self._sockets.get(socket)) is None:
            return
        began = now = time.perf_counter()
        while now - began < SLICE_SECONDS:
            # With nothing else to do, waiting here for a client's next request is quicker than
            # going round the loop.
            lingers = now > began and not self._tasks and len(self._sockets) == 1
            try:
                identity = socket.recv(0 if lingers else _NOW)
            except zmq.Again:
                return
            frame = socket.recv(_NOW, copy=False)
            key = str(frame.get("User-Id")) if has_keys else None
            data = None if frame.more else frame.bytes
            while frame.more:
                frame = socket.recv(_NOW, copy=False)
            self._handle((socket, identity), data, key, time.perf_counter())
            now = time.perf_counter()
        self._schedule(socket)

    def _handle(self, address: Address, data: bytes | None, key: str | None, began: float) -> None:
        op = "invalid"
        try:
            if data is None:
                raise errors.BadRequestError("a request must be one frame, from a DEALER socket")
            request = Request(data)
            command = self._find(request, key)
            op = request.op
            if not command.instant:
                return self._start(address, command, request, began)
            if self._peers:
                self._check_reading(address)
            reply = self._encode(request.seq, "result", command.handler(self._registry, request))
        except Exception as error:
            reply = self._refuse(find_seq(data or b""), error)
        self._send(address, reply)
        self._meter.record(op, time.perf_counter() - began)

    def _find(self, request: Request, key: str | None) -> Command:
        if not (command := self._commands.get(request.op)):
            known = ", ".join(self._commands)
            raise errors.BadRequestError(
                f"{request.op!r:.60} is not one of the operations: {known}"
            )
        if command.variant and request.fields.get(command.variant[0]) is not None:
            command = command.variant[1]
        if key is not None:
            self._keyring.check(key, command.write)
        if command.write and self._is_replica:
            raise errors.ReadOnlyError(
                "this daemon is a read-only replica; send writes to its writer"
            )
        return command

    def _check_reading(self, address: Address) -> None:
        peer = self._peers.get(address)
        if peer and peer.unread and peer.unread_bytes() > MAX_UNREAD_BYTES:
            raise errors.BusyError("this connection is not reading its replies")

    def _start(self, address: Address, command: Command, request: Request, began: float) -> None:
        ticket, size = (request.client, request.seq), len(request.data)
        tracked = command.write and bool(request.client)
        if tracked and ticket in self._writing:
            self._writing[ticket] = address
            return
        peer = self._peers.get(address) or self._peers.setdefault(address, Peer())
        if peer.requests >= codec.MAX_IN_FLIGHT:
            raise errors.BusyError(f"over the requests_in_flight limit of {codec.MAX_IN_FLIGHT}")
        if peer.size + size > codec.MAX_BYTES_IN_FLIGHT:
            raise errors.BusyError(
                f"over the bytes_in_flight limit of {codec.MAX_BYTES_IN_FLIGHT:,}"
            )
        if self._queued_bytes + size > MAX_QUEUED_BYTES and peer.requests:
            raise errors.BusyError("the daemon's queue is full")
        if tracked:
            self._writing[ticket] = address

        def count(sign: int) -> None:
            peer.requests += sign
            peer.size += sign * size
            self._queued_bytes += sign * size
            self._meter.queue_depth += sign

        async def run() -> None:
            async with peer.queue if command.queued else nullcontext():
                try:
                    self._check_reading(address)
                    result = await command.handler(self._registry, request)
                    reply = self._encode(request.seq, "result", result)
                except Exception as error:
                    reply = self._refuse(request.seq, error)
                destination = self._writing.pop(ticket) if tracked else address
                self._send(destination, reply)
            count(-1)
            self._schedule(destination[0])
            self._meter.record(command.name or request.op, time.perf_counter() - began)

        count(+1)
        task = self._loop.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _encode(self, seq: int | None, name: str, content: Any) -> bytes:
        reply = {"seq": seq, name: content}
        if self._is_replica:
            reply["stale_seconds"] = self._meter.stale_seconds()
        return codec.encode(reply)

    def _refuse(self, seq: int | None, cause: Exception) -> bytes:
        error = as_refusal(cause)
        self._meter.errors[error.code] += 1
        content = {"code": error.code, "message": str(error)[:MAX_MESSAGE_LENGTH], **error.details}
        return self._encode(seq, "error", content)

    def _send(self, address: Address, reply: bytes) -> None:
        """A ROUTER drops what a peer has no room for, so this never waits."""
        socket, identity = address
        _send_frame(socket, identity, _MORE)
        if len(reply) < LARGE_REPLY:
            _send_frame(socket, reply, _NOW)
        else:
            tracker = socket.send(reply, _NOW, copy=False, track=True)
            self._peers.setdefault(address, Peer()).unread.append((tracker, len(reply)))
