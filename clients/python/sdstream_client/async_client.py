"""The client for asyncio."""

import asyncio
import threading
from typing import Any, Self

from sdstream_client.access import Access
from sdstream_client.connection import TICK, Call, Connection
from sdstream_client.learning import Learning
from sdstream_client.link import PAUSE, Plan
from sdstream_client.managing import Managing


class LoopConnection(Connection):
    """Driven by one event loop. The calls made in a turn of the loop leave together."""

    def __init__(self, endpoint: str, access: Access) -> None:
        super().__init__(endpoint, access)
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._watched: int | None = None  # the socket's descriptor
        self._timer: asyncio.TimerHandle | None = None
        self._is_scheduled = False

    @staticmethod
    def scope() -> object:
        return asyncio.get_running_loop()

    @property
    def is_obsolete(self) -> bool:
        return self._loop.is_closed()

    def wait(self, call: Call) -> "asyncio.Future[None]":
        call.waiter = ended = self._loop.create_future()
        if call.outcome is not None:
            self.wake(call)
        self._schedule()
        return ended

    def abandon(self, call: Call) -> None:
        super().abandon(call)
        if not self.is_obsolete:
            self._schedule()

    def wake(self, call: Call) -> None:
        if call.waiter and not call.waiter.done():
            call.waiter.set_result(None)

    def socket_changed(self) -> None:
        if self._watched is not None and not self.is_obsolete:
            self._loop.remove_reader(self._watched)
        self._watched = None

    def close(self) -> None:
        if self._loop.is_running() and threading.get_ident() != self._thread:
            self._loop.call_soon_threadsafe(self.close)
            return
        if self.is_obsolete:
            self.discard()
        elif self._dealer:
            if self._abandoned:
                self.flush()
            super().close()

    def _schedule(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._work)

    def _work(self) -> None:
        self._is_scheduled = False
        if self.is_idle and not self._dealer:
            return
        try:
            dealer = self.pump()
        except Exception as error:
            self._fail_all(error)
            return
        if self._watched is None:
            self._watched = dealer.socket.fileno()
            self._loop.add_reader(self._watched, self._work)
        self._timer = self._timer or self._loop.call_later(TICK, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if self.is_idle:
            self.socket_changed()
        else:
            self._work()


class AsyncClient(Learning, Managing):
    """`Client` for asyncio: the same methods, awaited. Any number of tasks may share one."""

    _connection_type = LoopConnection

    async def _run(self, plan: Plan[Any]) -> Any:
        try:
            while True:
                call = next(plan)
                try:
                    await (asyncio.sleep(PAUSE) if call is None else call.connection.wait(call))
                except BaseException as error:  # cancelled: the plan says how far it got
                    if call:
                        call.connection.abandon(call)
                    plan.throw(error)
        except StopIteration as end:
            return end.value

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
