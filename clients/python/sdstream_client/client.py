"""The blocking client."""

import time
from collections.abc import Callable
from typing import Any, Self

import zmq

from sdstream_client.learning import Learning
from sdstream_client.link import PAUSE, Plan
from sdstream_client.managing import Managing
from sdstream_client.writer import BufferedWriter


class Client(Learning, Managing):
    """A model in a daemon, with the methods of a model in this process.

    Threads may share a client, and a forked child may go on using it. Calls ride out a restart of
    the daemon, and no write is applied twice.
    """

    def _run(self, plan: Plan[Any]) -> Any:
        try:
            socket = next(plan)
            while True:
                frame = None
                try:
                    if socket is None:
                        time.sleep(PAUSE)
                    else:
                        frame = socket.recv()
                except zmq.Again:
                    pass
                except BaseException as error:  # an interrupt: the plan says how far it got
                    plan.throw(error)
                socket = plan.send(frame)
        except StopIteration as end:
            return end.value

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
