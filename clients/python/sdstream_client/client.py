"""The blocking client."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import zmq

from sdstream_client.access import Access
from sdstream_client.connection import TICK, Call, Connection
from sdstream_client.learning import Learning
from sdstream_client.link import PAUSE, Plan
from sdstream_client.managing import Managing
from sdstream_client.writer import BufferedWriter

_TICK_MS = round(TICK * 1000)
_RINGS = 4096  # of the bell, which are taken in at once


class _Thread(threading.local):
    depth = 0  # how many of its calls are in progress

    def __init__(self) -> None:
        self.is_main = threading.current_thread() is threading.main_thread()


_thread = _Thread()


class SharedConnection(Connection):
    """One of the waiting threads drives the socket for all, until its own call has ended."""

    def __init__(self, endpoint: str, access: Access) -> None:
        super().__init__(endpoint, access)
        self._driving = threading.Lock()
        self._sleepers: dict[Call, threading.Lock] = {}
        self._bell: tuple[socket.socket, socket.socket] | None = None  # wakes the driver
        self._poller: zmq.Poller | None = None
        self._is_polling = False
        self._is_shared = False  # whether two threads have ever waited at once
        # Calls whose threads are about to run. Their next calls should leave in one frame and
        # share a sync, so nobody starts to drive before the last of them.
        self._woken: set[Call] = set()
        if _thread.is_main:  # it shares with nobody, and a short timer is costly to set
            self.recv_ms = _TICK_MS

    @staticmethod
    def scope() -> object:
        """A signal's handler may interrupt the main thread's call, and make or await others."""
        return _thread.is_main, _thread.depth

    def wait(self, call: Call) -> None:
        try:
            while call.outcome is None:
                if not self._woken and self._driving.acquire(blocking=False):
                    self._drive(call)
                else:
                    self._sleep(call)
        except BaseException:
            self.abandon(call)
            raise
        finally:
            self._sleepers.pop(call, None)
            self._woken.discard(call)
            if self._sleepers and not (self._woken or self._driving.locked()):
                with suppress(KeyError):  # another thread was quicker
                    self._sleepers.popitem()[1].release()

    def abandon(self, call: Call) -> None:
        super().abandon(call)
        if self._driving.acquire(blocking=False):
            try:
                if self._dealer:
                    self.flush()
            finally:
                self._driving.release()
        else:
            self._ring()

    def wake(self, call: Call) -> None:
        self._woken.add(call)  # first, since its thread may be leaving already
        if alarm := self._sleepers.pop(call, None):
            alarm.release()
        else:
            self._woken.discard(call)

    def socket_changed(self) -> None:
        self._poller = None

    def close(self) -> None:
        if self._driving.acquire(blocking=False):
            super().close()
            for end in self._bell or ():
                end.close()
            self._bell = self._poller = None
            self._driving.release()

    def _drive(self, call: Call) -> None:
        try:
            dealer = self.flush()
            if call.outcome is None and not self._is_shared:
                with suppress(zmq.Again):
                    self.receive(dealer.socket.recv())  # which is quicker than polling first
            while call.outcome is None:
                bell = (self._bell or self._make_bell())[0]
                poller = self._poller or self._make_poller(dealer.socket, bell)
                self._is_polling = True
                ready = poller.poll(0 if self.has_work else _TICK_MS)
                self._is_polling = False
                for source, _ in ready:
                    if source is dealer.socket:
                        self.receive(source.recv())
                    else:
                        bell.recv(_RINGS)
                self.flush()
        except BaseException:
            if self._dealer:  # an interrupt may have lost a reply that another thread waits for
                self._dealer.is_broken = True
            raise
        finally:
            self._is_polling = False
            self._driving.release()

    def _make_bell(self) -> tuple[socket.socket, socket.socket]:
        self._bell = socket.socketpair()
        return self._bell

    def _make_poller(self, *sources: Any) -> zmq.Poller:
        self._poller = zmq.Poller()
        for source in sources:
            self._poller.register(source, zmq.POLLIN)
        return self._poller

    def _sleep(self, call: Call) -> None:
        self._is_shared = True
        alarm = threading.Lock()
        alarm.acquire()
        self._sleepers[call] = alarm
        self._ring()
        if call.outcome is None and (self._woken or self._driving.locked()):
            alarm.acquire(timeout=TICK)

    def _ring(self) -> None:
        if self._is_polling and self.has_work and (bell := self._bell):
            self._is_polling = False
            with suppress(OSError):  # closed meanwhile
                bell[1].send(b"!")


class Client(Learning, Managing):
    """A model in a daemon, with the methods of a model in this process.

    Threads may share a client, and a forked child may go on using it. Calls ride out a restart of
    the daemon, and no write is applied twice.

    >>> Client("tcp://127.0.0.1:7400", "fraud").for_model("churn")
    Client('tcp://127.0.0.1:7400', model='churn')
    """

    _connection_type = SharedConnection

    def _run(self, plan: Plan[Any]) -> Any:
        _thread.depth += 1
        try:
            while True:
                call = next(plan)
                try:
                    if call is None:
                        time.sleep(PAUSE)
                    else:
                        call.connection.wait(call)
                except BaseException as error:  # an interrupt: the plan says how far it got
                    plan.throw(error)
        except StopIteration as end:
            return end.value
        finally:
            _thread.depth -= 1

    def writer(
        self,
        max_rows: int = 2000,
        max_delay: float = 0.1,
        on_acknowledged: Callable[[int], object] | None = None,
    ) -> BufferedWriter:
        """A writer that takes one row at a time and sends them in batches."""
        return BufferedWriter(self, max_rows, max_delay, on_acknowledged)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
