"""What one write to a model may do in the database."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from sdstream_daemon.storage import entries, log
from sdstream_daemon.storage.entries import Entry
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.store import Db


class Logged(NamedTuple):
    position: int
    entry: Entry
    size: int  # in bytes


class Transaction:
    """Lives on the store's thread. `record` is a copy, which is saved if it has changed."""

    def __init__(self, db: Db, record: Record, position: int) -> None:
        self.db, self.record = db, record
        self.position = position  # of the log's last entry
        self.logged: list[Logged] = []
        self.callbacks: list[Callable[[], object]] = []

    def append(self, entry: Entry, packed: bytes | None = None) -> int:
        """Add an entry to the model's log, and return its position."""
        data = packed or entries.pack(entry)
        self.position += 1
        log.put(self.db, self.record.id, self.position, data)
        self.logged.append(Logged(self.position, entry, len(data)))
        return self.position

    def after(self, callback: Callable[[], object]) -> None:
        """Have the event loop call this after the commit, and before the model's next write."""
        self.callbacks.append(callback)


# It may be run twice, so it must change nothing but its transaction.
Change: TypeAlias = Callable[[Transaction], Any]
