"""Clients of the sdstream daemon. They import no numba."""

import importlib
from typing import TYPE_CHECKING, Any

from sdstream.protocol.errors import DaemonError
from sdstream_client.access import NoDaemonError, ReplyTimeoutError
from sdstream_client.client import Client
from sdstream_client.writer import BufferedWriter

if TYPE_CHECKING:
    from sdstream_client.async_client import AsyncClient
    from sdstream_client.remote import RemoteClassifier

__all__ = [
    "AsyncClient",
    "BufferedWriter",
    "Client",
    "DaemonError",
    "NoDaemonError",
    "RemoteClassifier",
    "ReplyTimeoutError",
]

# asyncio and river would add half again to the start of every script that needs neither.
_ON_DEMAND = {"AsyncClient": "async_client", "RemoteClassifier": "remote"}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)
