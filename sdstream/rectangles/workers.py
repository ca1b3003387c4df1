"""A few threads, shared by all models, that do jobs in the background.

They only ever help: a learner whose job no worker has started does that job itself. So a forked
child, an exiting interpreter and a busy pool all need nothing more than to be left alone.
"""

import atexit
import os
import queue
import threading
from collections.abc import Callable
from typing import Protocol, TypeAlias

import numpy as np

from sdstream.native.state import I64
from sdstream.rectangles.handover import PATIENCE

MOST_THREADS = 4

# A kernel that finishes the job at an address, then does later ones while they come soon enough
# (see `is_posted_soon`).
Work: TypeAlias = Callable[[int, I64, int], None]


class Job(Protocol):
    address: int
    has_worker: int


class _Pool:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Work, Job]] = queue.SimpleQueue()
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Also for a forked child, where the threads are gone."""
        while not self._queue.empty():
            self._queue.get()[1].has_worker = 0
        self._queue = queue.SimpleQueue()
        self._busy: list[threading.Lock] = []  # one for each thread, held while it is in a kernel
        self._starting = threading.Lock()
        self._leave = np.zeros(1, np.int64)

    def call(self, work: Work, job: Job) -> None:
        job.has_worker = 1
        self._queue.put((work, job))
        is_short = len(self._busy) < n_threads() and all(lock.locked() for lock in self._busy)
        if is_short and self._starting.acquire(blocking=False):  # else we fork or exit
            try:
                self._busy.append(busy := threading.Lock())
                threading.Thread(None, self._serve, "sdstream", [busy], daemon=True).start()
            finally:
                self._starting.release()

    def _serve(self, busy: threading.Lock) -> None:
        while True:
            work, job = self._queue.get()
            with busy:
                work(job.address, self._leave, PATIENCE if self._queue.empty() else 0)
                job.has_worker = 0
            del job  # an idle thread must not keep a dropped model alive

    def _pause(self) -> None:
        """Return once no job is half done. None starts until `_resume`."""
        self._starting.acquire()
        self._leave[0] = 1
        for busy in self._busy:
            busy.acquire()

    def _resume(self) -> None:
        self._leave[0] = 0
        for busy in self._busy:
            busy.release()
        self._starting.release()


def n_threads() -> int:
    """One processor is left to the caller; with only one, there are no workers."""
    affinity = getattr(os, "sched_getaffinity", None)
    return min((len(affinity(0)) if affinity else os.cpu_count() or 1) - 1, MOST_THREADS)


def finish_here(work: Work, job: Job) -> None:
    """Return once the job is done, by this thread if no worker has started it."""
    work(job.address, np.zeros(1, np.int64), 0)


pool = _Pool()
atexit.register(pool._pause)
os.register_at_fork(
    before=pool._pause, after_in_parent=pool._resume, after_in_child=pool._start_afresh
)
