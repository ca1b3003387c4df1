"""Exactly once: a write and its receipt are committed together, so a resend is recognised."""

import time
from typing import Any

from sdstream.protocol import codec
from sdstream.protocol.errors import AbortedError, StaleRequestError
from sdstream_daemon.request import Request
from sdstream_daemon.settings import DAY
from sdstream_daemon.storage.store import Db, scalar

IDLE_SECONDS = DAY


def earlier_result(db: Db, request: Request) -> Any:
    """The result that this write got before. None means that it is new and may go ahead."""
    if not (client := request.client):
        return None
    query = "SELECT seq FROM receipts WHERE client = ? AND seq >= ? ORDER BY seq LIMIT 1 OFFSET ?"
    nearest = scalar(db, query, client, request.seq, 0)
    if nearest == request.seq:
        result = scalar(
            db, "SELECT result FROM receipts WHERE client = ? AND seq = ?", client, nearest
        )
        if result is None:
            raise StaleRequestError("this write was applied, but its reply could not be kept")
        return codec.decode(result)
    if nearest is not None and scalar(db, query, client, request.seq, codec.REPLY_WINDOW - 1):
        raise StaleRequestError(f"this write is older than the client's last {codec.REPLY_WINDOW}")
    if request.after is not None and scalar(db, query, client, request.after, 0) != request.after:
        raise AbortedError(f"write {request.after}, which this one follows, was not committed")
    return None


def add(db: Db, request: Request, result: Any) -> None:
    """A result of None is filled in by `complete`."""
    if request.client:
        packed = None if result is None else codec.encode(result)
        row = request.client, request.seq, time.time(), packed
        db.execute("INSERT INTO receipts VALUES (?, ?, ?, ?)", row)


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
        ({"client": client, "kept": codec.REPLY_WINDOW - 1} for client in clients),
    )


def expire(db: Db, now: float) -> None:
    db.execute(
        """DELETE FROM receipts WHERE client IN (
            SELECT client FROM receipts GROUP BY client HAVING max(time) < ?)""",
        (now - IDLE_SECONDS,),
    )
