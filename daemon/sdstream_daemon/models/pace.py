"""How models share the event loop: work is cut into slices, and slow work goes to a thread."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

SLICE_SECONDS = 0.001
FIRST_SLICE_ROWS = 64
# A model uses one thread at a time, so this many can be slow before any other waits for a thread.
MAX_THREADS = 256
SHORT_BATCH_ROWS = 256
SLICES_AT_ONCE = 2
LONG_SLICE_SECONDS = 0.1

_threads = ThreadPoolExecutor(MAX_THREADS, "sdstream-model")
_queues: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()
_places: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


def in_thread(work: Callable[..., T], *args: Any) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_threads, work, *args)


async def give_way() -> None:
    """Let waiting requests through. However many tasks call this, one resumes at a time."""
    async with _queues.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        await asyncio.sleep(0)  # the loop polls the sockets,
        await asyncio.sleep(0)  # and what it found goes ahead of this task


@asynccontextmanager
async def share(n_rows: int) -> AsyncIterator[None]:
    """Around each slice of a batch. Few run at once, since each thread slows the loop's turns.

    A short batch does not wait, and a slice that takes long gives up its place.
    """
    if n_rows <= SHORT_BATCH_ROWS:
        yield
        return
    loop = asyncio.get_running_loop()
    places = _places.setdefault(loop, asyncio.Semaphore(SLICES_AT_ONCE))
    await places.acquire()
    with ExitStack() as held:
        held.callback(places.release)
        held.callback(loop.call_later(LONG_SLICE_SECONDS, held.close).cancel)
        yield


class Pace:
    """Measures how many rows of some work fit in a slice."""

    def __init__(self) -> None:
        self._rate = 0.0  # rows a second of processor time; 0 until it is measured
        self._was_slow = False

    def is_quick(self, n_rows: int) -> bool:
        """Whether this many rows are known to be quick enough for the event loop."""
        return n_rows <= self._rate * 2 * SLICE_SECONDS

    def rows(self, seconds: float) -> int:
        return max(int(self._rate * seconds), 1) if self._rate else FIRST_SLICE_ROWS

    def watch(self, work: Callable[..., T], *args: Any) -> T:
        """Work on one row. Processor time costs a system call, so it is read after a slow row."""
        began = time.perf_counter()
        result = self.measure(1, work, *args) if self._was_slow else work(*args)
        self._was_slow = time.perf_counter() - began > SLICE_SECONDS / 2
        return result

    def measure(self, n_rows: int, work: Callable[..., T], *args: Any) -> T:
        began = time.thread_time()
        result = work(*args)
        seconds = max(time.thread_time() - began, 1e-6)
        rate = n_rows / seconds
        if seconds > SLICE_SECONDS / 2:
            # One slow slice is often a rare chore of the model's, so the rate falls by degrees.
            self._rate = max(rate, self._rate / 2) if seconds < 20 * SLICE_SECONDS else rate
        else:  # which is mostly the fixed cost of a call, and says little about many rows
            self._rate = max(rate, self._rate)
        return result
