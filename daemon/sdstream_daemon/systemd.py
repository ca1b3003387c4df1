"""The service's side of sd_notify(3) and sd_listen_fds(3). Without a manager, both do nothing."""

import os
import socket
from contextlib import suppress

FIRST_DESCRIPTOR = 3
PATIENCE_SECONDS = 30.0


def notify(*lines: str, patience: float = PATIENCE_SECONDS) -> None:
    """A busy manager's queue can be full, and a lost READY=1 would fail the start."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, suppress(OSError):
            manager.settimeout(patience)
            manager.connect("\0" + address[1:] if address.startswith("@") else address)
            manager.send("\n".join(lines).encode())


def feed_watchdog() -> None:
    notify("WATCHDOG=1", patience=0)  # the next one will do, and requests must not wait


def ask_for_time(status: str) -> None:
    notify(f"STATUS={status}", "EXTEND_TIMEOUT_USEC=3600000000")


def watchdog_seconds() -> float | None:
    """How often to send WATCHDOG=1, if the manager expects that of this process."""
    micros, pid = os.environ.get("WATCHDOG_USEC"), os.environ.get("WATCHDOG_PID")
    return int(micros) / 2e6 if micros and pid in (None, str(os.getpid())) else None


def listeners() -> range:
    ours = os.environ.get("LISTEN_PID") == str(os.getpid())
    count = int(os.environ.get("LISTEN_FDS", 0)) if ours else 0
    return range(FIRST_DESCRIPTOR, FIRST_DESCRIPTOR + count)
