"""Accepts HTTP connections, and ends those that keep the daemon waiting."""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from sdstream_daemon.fronts.descriptors import file_limit

BACKLOG = 1024
MAX_CONNECTIONS = 10_000
# To send a request or to take a reply. It is also how long an idle connection is kept, so it is
# above the 60 s for which common proxies count on one.
PATIENCE_SECONDS = 75.0
RETRY_SECONDS = 0.1


class _Accepted(socket.socket):
    on_close: Callable[[], None]

    def close(self) -> None:
        self.on_close()
        super().close()


class Listener:
    """When full, it makes room by ending the connection that it has waited for the longest."""

    def __init__(
        self, address: tuple[str, int], tls: ssl.SSLContext | None, make: Callable[[], Any]
    ) -> None:
        """`make` makes the asyncio protocol that stands for a connection."""
        family, *_, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        self.socket = socket.create_server(resolved, family=family, backlog=BACKLOG)
        self.socket.setblocking(False)
        self._tls, self._make = tls, make
        self._most = min(file_limit() // 4, MAX_CONNECTIONS)
        self._sockets: dict[Any, socket.socket] = {}
        self._waiting: dict[Any, float] = {}  # since when, longest first
        self._handshakes: set[asyncio.Task[None]] = set()

    def work_for(self, connection: Any) -> None:
        """The connection now waits for the daemon, which may take any time."""
        self._waiting.pop(connection, None)

    def wait_for(self, connection: Any) -> None:
        self._waiting.pop(connection, None)
        if connection in self._sockets:
            self._waiting[connection] = time.monotonic()

    def end_silent(self) -> None:
        oldest = time.monotonic() - PATIENCE_SECONDS
        while self._waiting and next(iter(self._waiting.values())) < oldest:
            self._end_longest_waiting()

    async def accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                accepted, _ = await loop.sock_accept(self.socket)
            except OSError:  # out of files, or the peer has already gone
                await asyncio.sleep(RETRY_SECONDS)
                continue
            if len(self._sockets) >= self._most and self._waiting:
                self._end_longest_waiting()
            if len(self._sockets) >= self._most:
                accepted.close()
            else:
                self._admit(_Accepted(accepted.family, accepted.type, fileno=accepted.detach()))
            await asyncio.sleep(0)

    def _admit(self, accepted: _Accepted) -> None:
        loop, connection = asyncio.get_running_loop(), self._make()
        accepted.on_close = partial(self._forget, connection)
        self._sockets[connection] = accepted
        self.wait_for(connection)

        async def greet() -> None:
            with suppress(OSError):  # of which a failed TLS handshake is one
                await loop.connect_accepted_socket(lambda: connection, accepted, ssl=self._tls)

        self._handshakes.add(task := loop.create_task(greet()))
        task.add_done_callback(self._handshakes.discard)

    def _end_longest_waiting(self) -> None:
        """Its transport sees the end, and closes the socket."""
        connection = next(iter(self._waiting))
        with suppress(OSError):
            self._sockets[connection].shutdown(socket.SHUT_RDWR)
        self._forget(connection)

    def _forget(self, connection: Any) -> None:
        self._sockets.pop(connection, None)
        self._waiting.pop(connection, None)
