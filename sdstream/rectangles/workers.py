"""A few threads, shared by all models, that do jobs in the background.

They only ever help: a learner whose job no worker has started does that job itself. So a forked
child, an exiting interpreter and a busy pool all need nothing more than to be left alone.
"""

import atexit
import os
import queue
import threading

import numpy as np

from sdstream.rectangles.job import work
from sdstream.rectangles.learner import Learner

MOST_THREADS = 4
PATIENCE = 420  # turns that a worker waits for a model's next job: a millisecond or two


class _Pool:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Learner] = queue.SimpleQueue()
        self._busy: list[threading.Lock] = []  # one for each thread, held while it is in a kernel
        self._starting = threading.Lock()
        self._leave = np.zeros(1, np.int64)

    def call(self, model: Learner) -> None:
        model.has_worker = 1
        self._queue.put(model)
        if len(self._busy) < n_threads() and all(lock.locked() for lock in self._busy):
            with self._starting:
                self._busy.append(lock := threading.Lock())
                threading.Thread(
                    target=self._serve, args=[lock], name="sdstream", daemon=True
                ).start()

    def _serve(self, busy: threading.Lock) -> None:
        while True:
            model = self._queue.get()
            with busy:
                work(model.job.address, self._leave, PATIENCE if self._queue.empty() else 0)
                model.has_worker = 0
            del model

    def pause(self) -> None:
        """Return once no job is half done. None starts until `resume`."""
        self._starting.acquire()
        self._leave[0] = 1
        for lock in self._busy:
            lock.acquire()

    def resume(self) -> None:
        self._leave[0] = 0
        for lock in self._busy:
            lock.release()
        self._starting.release()

    def restart(self) -> None:
        """In a forked child, where the threads are gone."""
        while not self._queue.empty():
            self._queue.get().has_worker = 0
        self.__init__()  # type: ignore[misc]


def n_threads() -> int:
    """One processor is left to the caller; with only one, there are no workers."""
    affinity = getattr(os, "sched_getaffinity", None)
    return min((len(affinity(0)) if affinity else os.cpu_count() or 1) - 1, MOST_THREADS)


pool = _Pool()
atexit.register(pool.pause)
os.register_at_fork(before=pool.pause, after_in_parent=pool.resume, after_in_child=pool.restart)
