"""The store's versions, and the steps from each to the next.

A step is one transaction that also sets the new version, and it touches no file but the database.
So a daemon that is killed in the middle leaves the old version whole, and the next one starts over.
"""

import zlib
from importlib.resources import files
from typing import Any

import numpy as np

from sdstream.inputs.batches import Coded, Floats
from sdstream.inputs.examples import Examples
from sdstream.inputs.rows import Label, read_label, read_row
from sdstream.protocol import codec
from sdstream.protocol.policy import Policy
from sdstream.scoring.columns import aligned
from sdstream_daemon.faults import StartError
from sdstream_daemon.faults import log as logger
from sdstream_daemon.labels import migration, tables
from sdstream_daemon.storage import entries, log, receipts
from sdstream_daemon.storage.entries import Asker, Learn, Served
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.store import Db, run_script, scalar


def upgrade(db: Db) -> None:
    """Bring a database to this release's version. An empty one gets the whole schema."""
    while (version := scalar(db, "PRAGMA user_version")) != VERSION:
        if version > VERSION:
            raise StartError(
                f"the state directory has version {version}, from a newer sdstream; this release "
                f"opens up to {VERSION}, so upgrade it"
            )
        if version:
            logger.info("upgrading the state directory from version %d", version)
        with db:
            db.execute("BEGIN")
            (STEPS[version] if version else _create)(db)
            db.execute(f"PRAGMA user_version = {version + 1 if version else VERSION}")


def _create(db: Db) -> None:
    schema = files("sdstream_daemon.storage").joinpath("schema.sql").read_text("utf-8")
    run_script(db, schema + receipts.SCHEMA + tables.SCHEMA)


def _from_1(db: Db) -> None:
    """Release 0.1.0 logged raw requests, and timed its pauses."""
    run_script(
        db,
        """CREATE TABLE dropped (id INTEGER PRIMARY KEY);
        ALTER TABLE snapshots ADD COLUMN undone BLOB NOT NULL DEFAULT x'90';
        ALTER TABLE log RENAME TO requests;
        CREATE TABLE log (
            model INTEGER NOT NULL,
            position INTEGER NOT NULL,
            checksum INTEGER NOT NULL,
            entry BLOB NOT NULL,
            UNIQUE (model, position)
        );
        """
        + receipts.SCHEMA,
    )
    for (packed,) in db.execute("SELECT record FROM models").fetchall():
        record = _record_from_1(codec.decode(packed))
        record.save(db)
        query = "SELECT position, checksum, lesson FROM requests WHERE model = ?"
        for position, checksum, data in db.execute(query, (record.id,)):
            if zlib.crc32(data) == checksum:
                entry = _entry_from_1(codec.decode(data), record.policy)
                log.put(db, record.id, position, entries.pack(entry))
            else:  # it stays damaged, and costs no other model
                db.execute("INSERT INTO log VALUES (?, ?, -1, ?)", (record.id, position, data))
    db.execute("DROP TABLE requests")
    migration.migrate(db)


def _record_from_1(fields: dict[str, Any]) -> Record:
    position, since = fields["pause"] or (None, None)
    kept = {name: fields[name] for name in ("id", "name", "kind", "settings", "base", "floor")}
    return Record(
        **kept,
        policy=Policy(**fields["policy"]),
        classes=list(fields["classes"]),
        pause=position,
        labels={"cursor": fields["cursor"], "marks": fields["marks"], "paused_at": since},
    )


def _entry_from_1(fields: dict[str, Any], policy: Policy) -> Learn:
    if fields["op"] == "release":
        rows, labels, weights, classes, proba = zip(*fields["events"], strict=True)
        examples = Examples(
            [codec.decode(x) for x in rows],
            Coded.of([codec.decode(y) for y in labels]),
            _weights_from_1(weights),
            observed=True,
        )
        return Learn(examples, _served_from_1([codec.decode(c) for c in classes], proba))
    if fields["op"] == "learn":
        w = fields.get("w")
        fields = fields | {"X": (fields["x"],), "y": (fields["y"],), "w": w if w is None else (w,)}
    X, y = fields["X"], fields["y"]
    batch = [read_row(x) for x in X] if isinstance(X, tuple) else codec.unpack_batch(X)
    coded: Coded[Any] = (
        Coded.of(y)
        if isinstance(y, tuple)
        else Coded(np.frombuffer(y["codes"], "<i4"), list(y["values"]))
    )
    coded = Coded(coded.codes, [read_label(label) for label in coded.values])
    asker = None
    if fields["op"] == "predict_then_learn":
        asker = Asker(fields.get("client") or b"", fields["seq"], bool(fields.get("proba")))
    times = np.full(len(batch), np.nan) if policy.score or asker else None
    return Learn(Examples(batch, coded, _weights_from_1(fields.get("w"))), None, times, asker)


def _weights_from_1(w: Any) -> Floats | None:
    if w is None:
        return None
    weights = np.frombuffer(w, "<f8") if isinstance(w, bytes) else np.array(w, np.float64)
    return None if (weights == 1).all() else weights


def _served_from_1(known: list[list[Label]], proba: tuple[bytes, ...]) -> Served:
    classes = list(dict.fromkeys(label for labels in known for label in labels))
    rows = [
        aligned(np.frombuffer(row, "<f8")[None], labels, classes)
        for labels, row in zip(known, proba, strict=True)
    ]
    return Served(classes, np.concatenate(rows), np.full(len(rows), np.nan))


STEPS = {1: _from_1}
VERSION = max(STEPS) + 1
