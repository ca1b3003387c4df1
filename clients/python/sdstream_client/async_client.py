"""The client for asyncio."""

import asyncio
from typing import Any, Self

import zmq

from sdstream_client.learning import Learning
from sdstream_client.link import PAUSE, TICK, Plan, Socket
from sdstream_client.managing import Managing

MAX_CALLS = 32  # each has a connection of its own; further calls wait their turn

_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


class AsyncClient(Learning, Managing):
    """`Client` for asyncio: the same methods, awaited. Any number of tasks may share one."""

    _turns: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None

    async def _run(self, plan: Plan[Any]) -> Any:
        owner = self._origin or self  # clients from `for_model` share its connections
        loop, turns = asyncio.get_running_loop(), owner._turns
        if turns is None or turns[0] is not loop:  # a semaphore belongs to one loop
            turns = owner._turns = loop, asyncio.Semaphore(MAX_CALLS)
        async with turns[1]:
            try:
                socket = next(plan)
                while True:
                    try:
                        frame = await _receive(loop, socket)
                    except BaseException as error:  # cancelled: the plan says how far it got
                        plan.throw(error)
                    socket = plan.send(frame)
            except StopIteration as end:
                return end.value

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


async def _receive(loop: asyncio.AbstractEventLoop, socket: "Socket | None") -> bytes | None:
    if socket is None:
        await asyncio.sleep(PAUSE)
        return None
    if _has_frame(socket):
        await asyncio.sleep(0)  # a fast daemon must not starve the other tasks
    else:
        woken = asyncio.Event()
        # The descriptor signals any change in the socket, and asking for its events rearms it.
        descriptor = socket.fileno()
        loop.add_reader(descriptor, lambda: woken.set() if _has_frame(socket) else None)
        timer = loop.call_later(TICK, woken.set)
        try:
            await woken.wait()
        finally:
            timer.cancel()
            loop.remove_reader(descriptor)
    return socket.recv() if _has_frame(socket) else None


def _has_frame(socket: Socket) -> bool:
    return bool(int(socket.get(_EVENTS)) & _READABLE)
