"""Joining a Ray cluster. sdstream never starts one, so Ray's ports stay the operator's choice."""

import logging
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import ray

from sdstream.errors import InputError

NAMESPACE = "sdstream"


@contextmanager
def joined(address: str, forward_logs: bool = False) -> Iterator[None]:
    """Be a driver of the cluster at HOST:PORT, or with `auto` of the one this machine is in."""
    if address != "auto":
        _knock(address)
    try:
        with redirect_stdout(sys.stderr):  # Ray prints its warnings, which are not our output
            ray.init(
                address,
                namespace=NAMESPACE,
                logging_level=logging.ERROR,
                log_to_driver=forward_logs,
            )
            yield
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise ConnectionError(f"Ray failed: {error}") from error
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Ray itself would go on trying a wrong address for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"{address!r} is not a Ray address; give the head's HOST:PORT, or auto")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise ConnectionError(f"no Ray cluster answers at {address}: {error}") from None
