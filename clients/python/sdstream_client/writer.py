"""Batching for a producer that has one row at a time."""

import atexit
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from sdstream.errors import InputError
from sdstream.inputs.rows import Label, Row, check_classes, read_label, read_row, read_weight

if TYPE_CHECKING:
    from sdstream_client.client import Client


class BufferedWriter:
    """Checks each row at once, and sends the rows in order from a thread of its own.

    A batch leaves when it has `max_rows` rows or is `max_delay` seconds old. `learn_one` waits only
    while a full batch is queued behind the one being sent.

    The first `acknowledged` rows are on the daemon's disk, and `on_acknowledged` is called with
    that number as it grows. If a batch fails, the writer stops: each later call raises the error,
    and `unacknowledged()` hands the remaining rows back.
    """

    def __init__(
        self,
        client: "Client",
        max_rows: int,
        max_delay: float,
        on_acknowledged: Callable[[int], object] | None,
    ) -> None:
        if not (max_rows >= 1 and 0 <= max_delay <= threading.TIMEOUT_MAX):
            raise InputError("max_rows must be at least 1, and max_delay finite and not negative")
        self.acknowledged = 0
        self._client = client
        self._max_rows, self._max_delay = max_rows, max_delay
        self._on_acknowledged = on_acknowledged
        self._classes = set(client.classes())
        self._rows: list[tuple[Row, Label, float]] = []  # all that are not acknowledged
        self._sending = 0  # how many of those are on their way
        self._flush_until = 0
        self._closed = False
        self._error: BaseException | None = None
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._send_all, name="sdstream-writer", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def learn_one(self, x: Any, y: Any, w: float = 1.0) -> None:
        """Queue a row. A bad one is refused here, and costs no other row."""
        row, label, weight = read_row(x), read_label(y), read_weight(w)
        self._check_caller()
        with self._changed:
            while len(self._rows) - self._sending >= self._max_rows and not self._error:
                self._changed.wait()
            if self._error:
                raise self._error
            if self._closed:
                raise ValueError("the writer is closed")
            if label not in self._classes:
                check_classes([*self._classes, label])
                self._classes.add(label)
            self._rows.append((row, label, weight))
            if len(self._rows) - self._sending in (1, self._max_rows):
                self._changed.notify_all()

    def flush(self) -> int:
        """Wait until every row given so far is acknowledged, and return `acknowledged`."""
        self._check_caller()
        with self._changed:
            goal = self._flush_until = self.acknowledged + len(self._rows)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.acknowledged >= goal or self._error)
            if self._error:
                raise self._error
            return self.acknowledged

    def unacknowledged(self) -> list[tuple[Row, Label, float]]:
        """The rows after the first `acknowledged`, each as `(x, y, w)`."""
        with self._changed:
            return list(self._rows)

    def close(self) -> None:
        """Flush and stop. A writer that is left open is closed when the interpreter exits."""
        atexit.unregister(self.close)
        if self._pid == os.getpid():  # a forked child's copy of the rows is the parent's to send
            with self._changed:
                self._closed = True
            self.flush()
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_caller(self) -> None:
        if self._pid != os.getpid():
            raise RuntimeError("a writer cannot cross a fork; call client.writer() in the child")
        if threading.current_thread() is self._thread:
            raise RuntimeError("on_acknowledged cannot call its writer, which is waiting for it")

    def _send_all(self) -> None:
        try:
            while batch := self._next_batch():
                X, y, w = zip(*batch, strict=True)
                try:
                    self._client.learn_many(X, y, None if set(w) == {1.0} else w)
                except Exception as error:
                    self._acknowledge(getattr(error, "acknowledged", 0))
                    raise
                self._acknowledge(len(batch))
        except BaseException as error:  # even an exit, or the callers would wait forever
            error.add_note(f"the writer stopped after {self.acknowledged:,} acknowledged rows")
            vars(error).update(
                acknowledged=self.acknowledged, in_doubt=getattr(error, "in_doubt", 0)
            )
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _next_batch(self) -> list[tuple[Row, Label, float]]:
        with self._changed:
            # Rows that queued up behind the last batch have waited already.
            if not self._rows:
                self._changed.wait_for(lambda: self._rows or self._closed)
                self._changed.wait_for(self._is_due, self._max_delay)
            self._sending = len(self._rows)
            self._changed.notify_all()
            return list(self._rows)

    def _is_due(self) -> bool:
        wanted = self._closed or self._flush_until > self.acknowledged
        return wanted or len(self._rows) >= self._max_rows

    def _acknowledge(self, n_rows: int) -> None:
        if n_rows and self._on_acknowledged:  # first, so that `flush` returns only after it
            try:
                self._on_acknowledged(self.acknowledged + n_rows)
            except BaseException as error:
                self._error = error
        with self._changed:
            del self._rows[:n_rows]
            self.acknowledged += n_rows
            self._sending = 0
            self._changed.notify_all()
        if self._error:
            raise self._error
