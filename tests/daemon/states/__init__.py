"""State directories that earlier releases left behind."""

import json
import sqlite3
import tarfile
import time
from contextlib import closing
from pathlib import Path

import msgpack

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "store-1.json").read_text())


def unpack_store_1(state_dir):
    """The state of a killed 0.1.0 daemon, with its times moved as if it had just been killed."""
    with tarfile.open(HERE / "store-1.tar.xz") as archive:
        archive.extractall(state_dir, filter="data")
    age = time.time() - EXPECTED["time"]
    with closing(sqlite3.connect(state_dir / "state.db")) as db, db:
        for table in ("events", "receipts", "snapshots"):
            db.execute(f"UPDATE {table} SET time = time + ?", (age,))
        # Setting `labelled` fires the trigger that keeps a replaced label.
        replaced = db.execute("SELECT n, labelled + ?, label, weight FROM old_labels", (age,))
        replaced = replaced.fetchall()
        db.execute("UPDATE events SET labelled = labelled + ?", (age,))
        db.execute("DELETE FROM old_labels")
        db.executemany("INSERT INTO old_labels VALUES (?, ?, ?, ?)", replaced)
        for model, packed in db.execute("SELECT id, record FROM models").fetchall():
            record = msgpack.unpackb(packed)
            for timed in filter(None, [record["pause"], *record["marks"].values()]):
                timed[1] += age
            db.execute("UPDATE models SET record = ? WHERE id = ?", (msgpack.packb(record), model))
