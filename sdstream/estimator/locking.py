"""Keeps a model whole when Ctrl-C, a failure or a fork comes in the middle of a change."""

import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_STOPPING = signal.SIGINT, signal.SIGTERM, signal.SIGALRM

_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()
_registering = threading.Lock()
_held_for_fork: list[Any] = []


def model_lock() -> Any:
    """A reentrant lock that a fork waits for, so that the child gets a whole model."""
    lock = threading.RLock()
    with _registering:
        _locks.add(lock)
    return lock


class Broken:
    """Takes the place of a model's lock once a change has failed half way."""

    def __init__(self, cause: BaseException) -> None:
        self._cause = repr(cause)

    def __enter__(self) -> None:
        raise RuntimeError(f"{self._cause} left this model half changed; load a saved one")

    def __exit__(self, *exception: object) -> None:
        pass


@contextmanager
def signals_held() -> Iterator[None]:
    """Python's handlers for the signals that stop a program run only once the block has ended."""
    handlers: dict[int, Callable[..., Any]] = {}
    arrived: list[tuple[int, Any]] = []
    try:
        if threading.current_thread() is threading.main_thread():
            for number in _STOPPING:
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, lambda n, frame: arrived.append((n, frame)))
        yield
    finally:
        for held, handler in handlers.items():
            signal.signal(held, handler)
        for call in arrived:
            handlers[call[0]](*call)


def _before_fork() -> None:
    with _registering:
        locks = list(_locks)
    for lock in locks:
        lock.acquire()
    _registering.acquire()
    _held_for_fork[:] = locks


def _after_fork() -> None:
    for lock in _held_for_fork:
        lock.release()
    _held_for_fork.clear()
    _registering.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
