"""One connection to a daemon, which all of a client's calls share.

It numbers requests, sends those that wait together as one frame, keeps within the daemon's limits,
and sends again what a break may have lost. Nothing here waits: `Client` and `AsyncClient` each add
their own way to do that.
"""

import copy
import os
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import zmq

from sdstream.protocol import codec, limits
from sdstream.protocol.codec import Message
from sdstream.protocol.errors import AbortedError, BusyError, DaemonError, error_from
from sdstream.protocol.operations import OPERATIONS
from sdstream_client.access import Access
from sdstream_client.dealer import Dealer

TICK = 0.05  # how often a connection that is in use looks for breaks and timeouts
GATHERED_BYTES = 64 << 10

_ID_BYTES = 16
_BLANK_ID = bytes(_ID_BYTES)
_SLOW = {op for op, form in OPERATIONS.items() if form.kind.slow}
# `aborted` alone is no verdict: the write before it was lost, or is itself refused.
_TRY_AGAIN = (BusyError.code, AbortedError.code)
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


def new_client_id() -> bytes:
    return os.urandom(_ID_BYTES)


@dataclass(slots=True, eq=False)
class Call:
    """A request, and in the end its reply or the reason why none came."""

    connection: "Connection"
    seq: int
    data: bytes
    writes: bool
    slow: bool
    since: float  # when it was first sent, or else made
    needs_id: bool  # its last bytes are yet to become the connection's client id
    failover: float | None  # if another daemon could answer instead: how long this one may take
    outcome: Message | Exception | None = None
    put_off: Message | None = None  # the error that asked for it to be sent again
    waiter: Any = None

    def result(self) -> Any:
        if not isinstance(self.outcome, dict):
            raise self.outcome or RuntimeError("the call has not ended")
        if "error" in self.outcome:
            raise error_from(self.outcome["error"])
        return self.outcome["result"]


class Connection:
    """Any thread may `send` and `abandon`. The other methods are for one thread at a time."""

    recv_ms = 1  # how long `recv` waits, during which no other thread's call can be sent

    def __init__(self, endpoint: str, access: Access) -> None:
        self.endpoint, self.access = endpoint, access
        self.transfer_id = new_client_id()
        self.reconnections = 0
        self.was_admitted = False
        self._dealer: Dealer | None = None
        self._numbering = threading.Lock()
        self._seq = 0
        self._client_id, self._n_writes = new_client_id(), 0
        self._write_numbers: dict[int, int] = {}  # of the unanswered writes with that id, by `seq`
        self._outbox: deque[Call] = deque()
        self._abandoned: deque[Call] = deque()
        self._unanswered: dict[int, Call] = {}  # oldest first
        self._bytes_in_flight = 0
        self._next_tick = self._last_heard = 0.0

    def send(self, message: Message, writes: bool = False, failover: float | None = None) -> Call:
        """Queue a request. A write gets the connection's client id, unless it brings its own."""
        with self._numbering:
            message["v"] = limits.VERSION
            message["seq"] = self._seq = seq = self._seq + 1
            if needs_id := writes and "client" not in message:
                message["client"] = _BLANK_ID
            data = codec.encode(message)
            limits.check_size(len(data))
            slow = message["op"] in _SLOW
            call = Call(self, seq, data, writes, slow, time.monotonic(), needs_id, failover)
            self._outbox.append(call)
        return call

    def abandon(self, call: Call) -> None:
        """Nobody waits for the call any more, so it must not be sent from now on."""
        if call.outcome is None:
            call.outcome = DaemonError("the call was given up")
            self._abandoned.append(call)

    @staticmethod
    def scope() -> object:
        """Calls share a connection only within one scope."""
        return None

    @property
    def is_obsolete(self) -> bool:
        """Whether its scope has ended."""
        return False

    def wait(self, call: Call) -> Any:
        """Block until the call has ended, or return something to await for that."""
        raise NotImplementedError

    def wake(self, call: Call) -> None:
        """The call has ended."""

    def socket_changed(self) -> None:
        """The socket is about to close, and another may follow."""

    @property
    def is_idle(self) -> bool:
        return not (self._unanswered or self._outbox or self._abandoned)

    @property
    def has_work(self) -> bool:
        try:
            return bool(self._abandoned) or self._has_room(self._outbox[0])
        except IndexError:
            return False

    def close(self) -> None:
        """Calls in progress go on, and a later one opens a new socket."""
        if self._dealer and self.is_idle:
            self.socket_changed()
            self._dealer.close()
            self._dealer = None

    def discard(self) -> None:
        """Close, and forget the calls in progress."""
        self._discard_all()
        Connection.close(self)

    def pump(self) -> Dealer:
        """Do all that can be done without waiting."""
        dealer = self.flush()
        socket = dealer.socket
        while int(socket.get(_EVENTS)) & _READABLE:
            self.receive(socket.recv())
            if self._outbox:
                self._send_waiting(dealer)
        return dealer

    def flush(self) -> Dealer:
        """Send what is waiting, and now and then look for breaks and timeouts."""
        dealer = self._dealer = self._dealer or Dealer(self.endpoint, self.access, self.recv_ms)
        if time.monotonic() >= self._next_tick:
            self._tick(dealer)
        while self._abandoned:
            self._drop(dealer, self._abandoned.popleft())
        if dealer.is_broken:
            # On a new socket, nothing left in the old one's queues can overtake these.
            self.socket_changed()
            dealer.reopen()
            self.reconnections += 1
            self._transmit(dealer, list(self._unanswered.values()))
        if self._outbox:
            self._send_waiting(dealer)
        return dealer

    def receive(self, frame: bytes) -> None:
        replies = codec.decode_reply(frame)
        self._last_heard, self.was_admitted = time.monotonic(), True
        self.access.answered.add(self.endpoint)
        for reply in replies if type(replies) is list else (replies,):
            if reply["seq"] is None:
                self._fail_all(error_from(reply["error"]))
            elif call := self._unanswered.get(reply["seq"]):
                if "error" in reply and reply["error"]["code"] in _TRY_AGAIN:
                    call.put_off = reply["error"]
                else:
                    self._forget(call)
                    self._end(call, reply)

    def _send_waiting(self, dealer: Dealer) -> None:
        outbox, unanswered, calls, now = self._outbox, self._unanswered, [], time.monotonic()
        while outbox and self._has_room(outbox[0]):
            if (call := outbox.popleft()).outcome is None:
                unanswered[call.seq] = call
                self._bytes_in_flight += len(call.data)
                call.since = now
                if call.needs_id:
                    self._give_id(call)
                calls.append(call)
        self._transmit(dealer, calls)

    def _give_id(self, call: Call) -> None:
        """The daemon remembers an id's latest writes only, so a slow one must stay among those."""
        self._n_writes += 1
        oldest = next(iter(self._write_numbers.values()), self._n_writes)
        if self._n_writes - oldest >= limits.REPLY_WINDOW:
            self._client_id, self._write_numbers = new_client_id(), {}
        self._write_numbers[call.seq] = self._n_writes
        call.data = call.data[:-_ID_BYTES] + self._client_id

    def _has_room(self, call: Call) -> bool:
        return (
            len(self._unanswered) < limits.MAX_IN_FLIGHT
            and self._bytes_in_flight + len(call.data) <= limits.MAX_BYTES_IN_FLIGHT
        )

    def _transmit(self, dealer: Dealer, calls: list[Call]) -> None:
        frame: list[bytes] = []
        size = 0
        for call in calls:
            if frame and size + len(call.data) > GATHERED_BYTES:
                dealer.send(_framed(frame))
                frame, size = [], 0
            call.put_off = None
            frame.append(call.data)
            size += len(call.data)
        if frame:
            dealer.send(_framed(frame))

    def _tick(self, dealer: Dealer) -> None:
        now = time.monotonic()
        self._next_tick = now + TICK
        try:
            dealer.watch()
        except DaemonError as refusal:
            self._fail_all(refusal)
        self.was_admitted |= dealer.was_admitted
        # A reply that has arrived is in time, however long this process was held up.
        while int(dealer.socket.get(_EVENTS)) & _READABLE:
            self.receive(dealer.socket.recv())
        waiting = [(call, call.since) for call in self._unanswered.values()]
        if waiting and now - self._last_heard > TICK and self._outbox:
            with self._numbering:
                if not self._has_room(self._outbox[0]):
                    waiting += [(call, max(call.since, self._last_heard)) for call in self._outbox]
        for call, since in waiting:
            if now - since >= self._patience(dealer, call):
                self._drop(dealer, call)
                cause = error_from(call.put_off) if call.put_off else dealer.silence(now - since)
                self._end(call, cause)
        if not dealer.is_broken:
            again = [call for call in self._unanswered.values() if call.outcome is None]
            self._transmit(dealer, [call for call in again if call.put_off])

    def _patience(self, dealer: Dealer, call: Call) -> float:
        if call.failover is not None:
            return 0.0 if dealer.is_connected is False else call.failover
        return self.access.patience(dealer.is_found, call.slow and bool(dealer.is_connected))

    def _drop(self, dealer: Dealer, call: Call) -> None:
        if call.seq in self._unanswered:
            self._forget(call)
            # It may still be in the socket's queue, and only closing the socket empties that.
            dealer.is_broken |= not call.put_off and (call.writes or not dealer.is_connected)

    def _forget(self, call: Call) -> None:
        del self._unanswered[call.seq]
        self._write_numbers.pop(call.seq, None)
        self._bytes_in_flight -= len(call.data)

    def _end(self, call: Call, outcome: Message | Exception) -> None:
        if call.outcome is None:
            call.outcome = outcome
            self.wake(call)

    def _fail_all(self, error: Exception) -> None:
        for call in self._discard_all():
            self._end(call, copy.copy(error))

    def _discard_all(self) -> list[Call]:
        with self._numbering:
            calls = [*self._unanswered.values(), *self._outbox]
            self._outbox.clear()
        for call in list(self._unanswered.values()):
            self._forget(call)
        self._abandoned.clear()
        return calls


def _framed(requests: list[bytes]) -> bytes:
    return requests[0] if len(requests) == 1 else codec.join(requests)
