"""Each model's log: what it has been told since its base snapshot, at rising positions."""

import zlib

from sdstream.protocol.errors import StorageError
from sdstream_daemon.storage import entries
from sdstream_daemon.storage.entries import Entry
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.store import Db, scalar

READ_BYTES = 1 << 20


def last_position(db: Db, model: int) -> int:
    last = scalar(db, "SELECT max(position) FROM log WHERE model = ?", model)
    return int(last or Record.load(db, model).floor)


def append(db: Db, model: int, entry: Entry) -> int:
    position = last_position(db, model) + 1
    put(db, model, position, entries.pack(entry))
    return position


def put(db: Db, model: int, position: int, data: bytes) -> None:
    db.execute("REPLACE INTO log VALUES (?, ?, ?, ?)", (model, position, zlib.crc32(data), data))


def read(db: Db, model: int, after: int, last: int) -> list[bytes]:
    """The packed entries from position `after + 1` on: about `READ_BYTES` of them, at least one."""
    found: list[bytes] = []
    size = 0
    for position, checksum, data in db.execute(
        """SELECT position, checksum, entry FROM log
        WHERE model = ? AND position > ? AND position <= ? ORDER BY position""",
        (model, after, last),
    ):
        if zlib.crc32(data) != checksum or position != after + len(found) + 1:
            break
        found.append(data)
        if (size := size + len(data)) >= READ_BYTES:
            break
    if not found:
        raise StorageError(f"entry {after + 1} of the model's log is damaged or missing")
    return found


def trim(db: Db, record: Record) -> None:
    db.execute("DELETE FROM log WHERE model = ? AND position <= ?", (record.id, record.floor))


def delete_some(db: Db, model: int) -> bool:
    """Delete a few entries of a dropped model. Returns whether there were any."""
    query = "DELETE FROM log WHERE rowid IN (SELECT rowid FROM log WHERE model = ? LIMIT 16)"
    return db.execute(query, (model,)).rowcount > 0
