"""Reads requests from a ROUTER socket, and sends their replies."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import msgpack
import zmq

from sdstream.protocol import codec, errors
from sdstream.protocol.codec import Message
from sdstream.protocol.limits import MAX_IN_FLIGHT, MAX_MESSAGE_BYTES
from sdstream.protocol.request import check_version, is_seq
from sdstream_daemon.dispatch import Access, Caller, Dispatcher
from sdstream_daemon.fronts.descriptors import Gate
from sdstream_daemon.fronts.endpoints import Endpoint
from sdstream_daemon.fronts.keys import Keyring
from sdstream_daemon.models import chores
from sdstream_daemon.models.pace import in_thread
from sdstream_daemon.settings import Settings

READING_SECONDS = 0.001  # before the loop gets a turn
MAX_UNREAD_BYTES = 32 << 20  # of one connection's replies
LARGE_REPLY = 64 << 10
MAX_FIELDS = 100  # among which the `seq` of a broken request is looked for

_NOW = int(zmq.NOBLOCK)
_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)

Socket = zmq.Socket[bytes]


class Peer(Caller):
    def __init__(self, front: "ZeroMQFront", identity: bytes) -> None:
        super().__init__(Access.WRITE)
        self._front, self.identity = front, identity
        self.gathers = False  # it has sent an array of requests, so it can read one of replies
        self.outbox: list[bytes] = []
        # ZeroMQ bounds its queues in messages, so large replies are followed until they have left.
        self.unread: list[tuple[zmq.MessageTracker, int]] = []

    def answer(self, seq: int, result: Message) -> None:
        self._front.reply(self, {"seq": seq, "result": result})

    def refuse(self, seq: int | None, error: Message) -> None:
        self._front.reply(self, {"seq": seq, "error": error})

    def is_reading(self) -> bool:
        return not self.unread or self.unread_bytes() <= MAX_UNREAD_BYTES

    def unread_bytes(self) -> int:
        self.unread = [entry for entry in self.unread if not entry[0].done]
        return sum(size for _, size in self.unread)


class ZeroMQFront:
    def __init__(
        self, socket: Socket, dispatcher: Dispatcher, keyring: Keyring, alone: bool
    ) -> None:
        """`alone` says that the daemon has no other front."""
        self._socket, self._dispatcher = socket, dispatcher
        self._keyring = keyring if socket.curve_server else None
        self._alone = alone
        self._loop = asyncio.get_running_loop()
        self._peers: dict[bytes, Peer] = {}
        self._with_mail: list[Peer] = []
        self._encoding: set[asyncio.Task[None]] = set()
        self._is_scheduled = False
        socket.rcvtimeo = round(READING_SECONDS * 1000)
        self._loop.add_reader(socket.fileno(), self._read)
        self._schedule()

    async def close(self) -> None:
        await asyncio.gather(*self._encoding)
        self._loop.remove_reader(self._socket.fileno())
        self._send_gathered()

    def forget_idle_peers(self) -> None:
        self._peers = {
            identity: peer
            for identity, peer in self._peers.items()
            if peer.requests or peer.unread_bytes()
        }

    def reply(self, peer: Peer, reply: Message) -> None:
        if self._dispatcher.is_replica:
            reply["stale_seconds"] = self._dispatcher.stale_seconds()
        if codec.is_long(reply.get("result") or {}):
            task = self._loop.create_task(self._reply_at_length(peer, reply))
            self._encoding.add(task)
            task.add_done_callback(self._encoding.discard)
        else:
            self._post(peer, codec.encode(reply))

    async def _reply_at_length(self, peer: Peer, reply: Message) -> None:
        try:
            self._post(peer, await in_thread(codec.encode_in_parts, reply))
        except Exception as error:
            self._dispatcher.refuse(peer, reply["seq"], error)

    def _post(self, peer: Peer, data: bytes) -> None:
        # Small replies wait for the end of the turn: in a row, they wake libzmq's thread once.
        if len(data) < LARGE_REPLY:
            if not peer.outbox:
                self._with_mail.append(peer)
            peer.outbox.append(data)
        else:
            self._send(peer, data)
        self._schedule()

    def _schedule(self) -> None:
        # The descriptor signals only changes, and any call on the socket can consume the signal.
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._read)

    def _read(self) -> None:
        self._is_scheduled = True  # the replies made here need no further turn
        try:
            drained = self._read_a_while()
        finally:
            self._is_scheduled = False
        if not drained:
            self._schedule()

    def _read_a_while(self) -> bool:
        socket, dispatcher = self._socket, self._dispatcher
        self._send_gathered()
        deadline, lingers = time.perf_counter() + READING_SECONDS, False
        while dispatcher.is_open:
            try:
                identity = socket.recv(0 if lingers else _NOW)
            except zmq.Again:
                break
            peer = self._peers.get(identity) or self._peers.setdefault(
                identity, Peer(self, identity)
            )
            frame = socket.recv(_NOW, copy=False)
            if self._keyring:
                peer.access = self._keyring.access(str(frame.get("User-Id")))
            data = None if frame.more else frame.bytes
            while frame.more:
                frame = socket.recv(_NOW, copy=False)
            self._handle(peer, data)
            self._send_gathered()
            if time.perf_counter() > deadline:
                return False
            # With nothing else to do, waiting here for a client's next request is quicker than
            # going round the loop.
            lingers = self._alone and dispatcher.is_idle
        return True

    def _handle(self, peer: Peer, data: bytes | None) -> None:
        try:
            if data is None:
                raise errors.BadRequestError("a request must be one frame, from a DEALER socket")
            messages = codec.decode_request(data)
            if type(messages) is not tuple:
                messages = (messages,)
            elif 0 < len(messages) <= MAX_IN_FLIGHT and {*map(type, messages)} == {dict}:
                peer.gathers = True
            else:
                raise errors.BadRequestError(
                    f"a frame must hold a map, or an array of 1 to {MAX_IN_FLIGHT} maps"
                )
        except Exception as error:
            return self._handle_broken(peer, data or b"", error)
        size = len(data) // len(messages)
        for message in messages:
            try:
                check_version(message)
            except errors.DaemonError as error:
                seq = message.get("seq") if type(message) is dict else None
                self._dispatcher.refuse(peer, seq if is_seq(seq) else None, error)
            else:
                self._dispatcher.dispatch(peer, message, size)

    def _handle_broken(self, peer: Peer, data: bytes, error: Exception) -> None:
        """A request that cannot be decoded must not fail those that travel with it."""
        parts = codec.split(data, MAX_IN_FLIGHT) if len(data) <= MAX_MESSAGE_BYTES else []
        if parts and None not in map(find_seq, parts):
            peer.gathers = True
            for part in parts:
                self._handle(peer, part)
        else:
            self._dispatcher.refuse(peer, find_seq(data), error)

    def _send_gathered(self) -> None:
        while self._with_mail:
            peer = self._with_mail.pop()
            for frame in [codec.join(peer.outbox)] if peer.gathers else peer.outbox:
                self._send(peer, frame)
            peer.outbox.clear()

    def _send(self, peer: Peer, data: bytes) -> None:
        """A ROUTER drops what a peer has no room for, so this never waits."""
        self._socket.send(peer.identity, _MORE)
        if len(data) < LARGE_REPLY:
            self._socket.send(data, _NOW)
        else:
            peer.unread.append((self._socket.send(data, _NOW, copy=False, track=True), len(data)))


@asynccontextmanager
async def serve_zeromq(
    settings: Settings, endpoints: list[Endpoint], dispatcher: Dispatcher, keyring: Keyring
) -> AsyncIterator[str]:
    """Listen, and give the addresses."""
    async with AsyncExitStack() as stack:
        context = stack.enter_context(zmq.Context[Socket]())
        guard = keyring.guard(context)
        stack.push_async_callback(asyncio.wait, [guard])
        stack.callback(guard.cancel)
        routers = [stack.enter_context(context.socket(zmq.ROUTER)) for _ in endpoints]
        stack.callback(Gate(routers).close)
        alone, routine = len(routers) == 1 and not settings.http, []
        for endpoint, router in zip(endpoints, routers, strict=True):
            endpoint.bind(router, settings)
            front = ZeroMQFront(router, dispatcher, keyring, alone)
            stack.push_async_callback(front.close)
            routine.append(("forgetting idle peers", 1.0, front.forget_idle_peers))
        async with chores.doing(*routine):
            yield " ".join(router.getsockopt_string(zmq.LAST_ENDPOINT) for router in routers)


def find_seq(data: bytes) -> int | None:
    """The `seq` of a request that may be wrong in any other way. Nothing else is decoded."""
    with suppress(ValueError, TypeError, OverflowError, msgpack.OutOfData):
        unpacker = msgpack.Unpacker(max_array_len=0, max_map_len=0)
        unpacker.feed(data)
        for _ in range(min(unpacker.read_map_header(), MAX_FIELDS)):
            if unpacker.unpack() == "seq":
                return seq if is_seq(seq := unpacker.unpack()) else None
            unpacker.skip()
    return None
