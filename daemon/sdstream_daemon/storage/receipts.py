"""Exactly once: a write and its receipt are committed together, so a resend is recognised.

A receipt lasts a day. The parts of a batch that was sent with `once` are kept with the model.
"""

import sqlite3
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from sdstream.protocol import codec
from sdstream.protocol.errors import AbortedError, BadInputError, StaleRequestError
from sdstream.protocol.limits import MAX_BATCH_ROWS, REPLY_WINDOW
from sdstream.protocol.operations import LearnMany
from sdstream.protocol.policy import DAY
from sdstream.protocol.request import Request
from sdstream_daemon.storage.store import Db, insert

IDLE_SECONDS = DAY
MAX_CACHED_CLIENTS = 10_000
CLIENTS_PER_STEP = 500

SCHEMA = """
-- The rows from `start` to `stop` of a batch named by `once` are the log's entry at `position`.
CREATE TABLE named_batches (
    model INTEGER NOT NULL,
    name TEXT NOT NULL,
    start INTEGER NOT NULL,
    stop INTEGER NOT NULL,
    position INTEGER NOT NULL,
    digest TEXT NOT NULL,
    PRIMARY KEY (model, name, start, position)
) WITHOUT ROWID;
"""


class Receipts:
    """Looks receipts up without waiting for the store's thread, and mostly without a query."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, isolation_level=None)
        self._latest: dict[bytes, int] = {}  # the largest `seq` among the client's receipts

    def close(self) -> None:
        self._db.close()

    def latest(self, client: bytes) -> int:
        """-1 for a client without receipts."""
        if (seq := self._latest.get(client)) is None:
            if len(self._latest) >= MAX_CACHED_CLIENTS:
                self._latest.clear()
            query = "SELECT coalesce(max(seq), -1) FROM receipts WHERE client = ?"
            [(seq,)] = self._db.execute(query, (client,)).fetchall()
            self._latest[client] = seq
        return int(seq)

    def refresh(self) -> None:
        """Receipts have expired, so their clients are new again."""
        self._latest.clear()

    def finished(self, request: Request, succeeded: bool) -> None:
        if not succeeded:  # it may have left a receipt or not
            self._latest.pop(request.client, None)
        elif self._latest.get(request.client, request.seq) < request.seq:
            self._latest[request.client] = request.seq

    def has(self, client: bytes, seq: int) -> bool:
        """Whether this write was committed. Raises if it is too old to tell."""
        if seq > self.latest(client):
            return False
        later = self._db.execute(
            "SELECT seq FROM receipts WHERE client = ? AND seq >= ? ORDER BY seq LIMIT ?",
            (client, seq, REPLY_WINDOW),
        ).fetchall()
        if (seq,) not in later and len(later) == REPLY_WINDOW:
            raise StaleRequestError(f"this write is older than the client's last {REPLY_WINDOW}")
        return (seq,) in later


def result_of(db: Db, request: Request) -> Any:
    """The result that a committed write got."""
    query = "SELECT result FROM receipts WHERE client = ? AND seq = ? AND result IS NOT NULL"
    if not (found := db.execute(query, (request.client, request.seq)).fetchone()):
        raise StaleRequestError("this write was applied, but its reply could not be kept")
    return codec.decode(found[0])


def add(db: Db, results: Iterable[tuple[Request, Any]]) -> None:
    """Store each request's result. A result of None is filled in by `complete`."""
    query = "SELECT 1 FROM receipts WHERE client = ? AND seq = ?"
    now, rows = time.time(), []
    for request, result in results:
        after = request.after
        if after is not None and not db.execute(query, (request.client, after)).fetchone():
            raise AbortedError(f"write {after}, which this one follows, was not committed")
        if request.client:
            packed = None if result is None else codec.encode(result)
            rows.append((request.client, request.seq, now, packed))
    insert(db, "INSERT INTO receipts", rows)


def complete(db: Db, client: bytes, seq: int, result: Any) -> None:
    db.execute(
        "UPDATE receipts SET result = ? WHERE client = ? AND seq = ? AND result IS NULL",
        (codec.encode(result), client, seq),
    )


def trim(db: Db, clients: set[bytes]) -> None:
    db.executemany(
        """DELETE FROM receipts WHERE client = :client AND seq < (
            SELECT seq FROM receipts WHERE client = :client ORDER BY seq DESC LIMIT 1 OFFSET :kept)
        """,
        ({"client": client, "kept": REPLY_WINDOW - 1} for client in clients),
    )


def expire(db: Db, now: float, after: bytes) -> bytes | None:
    """Forget the idle clients among the next few. Returns where to go on, or None at the end."""
    clients = db.execute(
        "SELECT client, max(time) FROM receipts WHERE client > ? GROUP BY 1 ORDER BY 1 LIMIT ?",
        (after, CLIENTS_PER_STEP),
    ).fetchall()
    idle = [(client,) for client, last in clients if last < now - IDLE_SECONDS]
    db.executemany("DELETE FROM receipts WHERE client = ?", idle)
    return clients[-1][0] if clients else None


def has_learned(db: Db, model: int, request: LearnMany, undone: Sequence[Sequence[int]]) -> bool:
    """Whether the model holds these rows of a named batch.

    `undone` has the spans of the log that a rollback took back, each as `(after, last)`.
    """
    if not (once := request.once):
        return False
    start, stop = once.offset, once.offset + len(request.X)
    where = "FROM named_batches WHERE model = ? AND name = ?"
    digest = db.execute(f"SELECT digest {where} LIMIT 1", (model, once.name)).fetchone()
    overlapping = {
        (first, last)
        for first, last, position in db.execute(
            f"SELECT start, stop, position {where} AND start BETWEEN ? AND ? AND stop > ?",
            (model, once.name, start - MAX_BATCH_ROWS, stop - 1, start),
        )
        if not any(after < position <= until for after, until in undone)
    }
    if digest not in (None, (once.digest,)) or overlapping - {(start, stop)}:
        raise BadInputError(
            f"this model was given other rows under the name once={once.name!r}, so none of these "
            "were learned; repeat that batch exactly, or give new rows a new name"
        )
    return bool(overlapping)


def note_learned(db: Db, model: int, request: LearnMany, position: int) -> None:
    if once := request.once:
        row = model, once.name, once.offset, once.offset + len(request.X), position, once.digest
        db.execute("INSERT INTO named_batches VALUES (?, ?, ?, ?, ?, ?)", row)


def forget(db: Db, model: int) -> None:
    """The model was dropped or replaced, so it holds no named batch."""
    db.execute("DELETE FROM named_batches WHERE model = ?", (model,))
