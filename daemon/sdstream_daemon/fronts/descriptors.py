"""Keeps connections from using up the process's files.

libzmq aborts when it has no descriptor for a new ipc connection, and has no option to limit them.
"""

import os
import resource
import socket
import sys
import threading
from contextlib import suppress

import zmq

from sdstream_daemon.faults import log

MOST_SPARE_FILES = 4096
RECHECK_MS = 20

Socket = zmq.Socket[bytes]


def raise_file_limit() -> None:
    """The usual soft limit of 1,024 is there for programs that use select(), as this does not."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class Gate:
    """Turns new ZeroMQ connections away while few descriptors are left.

    It then points the descriptor on which libzmq accepts at a listener that nobody can reach,
    and itself accepts and closes what comes to the real one. It has a thread, since a crowd of
    clients can connect in less time than a turn of the event loop takes.
    """

    def __init__(self, routers: list[Socket]) -> None:
        """The routers are not bound yet."""
        self._most = file_limit() - min(file_limit() // 2, MOST_SPARE_FILES)
        self._listeners: dict[int, socket.socket] = {}  # by libzmq's descriptor
        self._routers = routers
        self._monitors = [_monitor(router, number) for number, router in enumerate(routers)]
        self._decoy = socket.socket(socket.AF_UNIX)
        self._decoy.bind("")
        self._decoy.listen(0)
        self._decoy.shutdown(socket.SHUT_RD)  # from now on it refuses everyone
        self._decoy.setblocking(False)
        _close_pending(self._decoy)
        self._is_shut, self._has_warned = False, False
        self._stop, self._stopper = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="sdstream-gate", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Call this before the sockets close, since libzmq must find its own listeners there."""
        self._stopper.close()
        self._thread.join()
        self._set(shut=False)
        for router in self._routers:
            router.disable_monitor()
        for monitor in self._monitors:
            monitor.close()
        for owned in (*self._listeners.values(), self._decoy, self._stop):
            owned.close()

    def _run(self) -> None:
        poller = zmq.Poller()
        for source in (*self._monitors, self._stop):
            poller.register(source, zmq.POLLIN)
        while self._stop.fileno() not in (ready := dict(poller.poll(self._timeout()))):
            for monitor in self._monitors:
                if monitor in ready:
                    self._note(monitor.recv_multipart()[0])
            if self._is_shut:
                self._turn_away()

    def _timeout(self) -> int | None:
        return RECHECK_MS if self._is_shut else None

    def _note(self, event: bytes) -> None:
        descriptor = int.from_bytes(event[2:], sys.byteorder)
        if int.from_bytes(event[:2], sys.byteorder) == zmq.EVENT_LISTENING:
            self._listeners[descriptor] = socket.socket(fileno=os.dup(descriptor))
            self._listeners[descriptor].setblocking(False)
        elif descriptor >= self._most:  # the lowest free one is always handed out
            self._set(shut=True)

    def _turn_away(self) -> None:
        with suppress(OSError):
            os.close(lowest_free := os.dup(self._decoy.fileno()))
            if lowest_free < self._most:
                return self._set(shut=False)
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "refusing connections: %d files are open. Raise the hard limit (LimitNOFILE)",
                self._most,
            )
        for listener in self._listeners.values():
            _close_pending(listener)

    def _set(self, shut: bool) -> None:
        self._is_shut = shut
        for descriptor, listener in self._listeners.items():
            os.dup2((self._decoy if shut else listener).fileno(), descriptor, inheritable=False)


def _monitor(router: Socket, number: int) -> Socket:
    address = f"inproc://accepted-{number}"
    router.monitor(address, zmq.EVENT_LISTENING | zmq.EVENT_ACCEPTED)
    monitor: Socket = router.context.socket(zmq.PAIR)
    monitor.rcvhwm = 0  # a full monitor would block libzmq's thread
    monitor.connect(address)
    return monitor


def _close_pending(listener: socket.socket) -> None:
    with suppress(OSError):
        for _ in range(socket.SOMAXCONN):
            listener.accept()[0].close()
