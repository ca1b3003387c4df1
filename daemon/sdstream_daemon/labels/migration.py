"""Brings the events of store version 1 into the present tables."""

import math
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from sdstream.protocol import codec
from sdstream_daemon.labels import ageing, events, tables
from sdstream_daemon.labels.clock import Clock
from sdstream_daemon.labels.ledger import Labelled, Ledger, Place, opened
from sdstream_daemon.labels.tables import Given, Outcome, Taught
from sdstream_daemon.storage import log, records
from sdstream_daemon.storage.entries import Mark
from sdstream_daemon.storage.store import Db, run_script, scalar, select
from sdstream_daemon.storage.transaction import Transaction

STEP = 2048
_WAITING, _HELD, _LATE, _LEARNED, _EXPIRED = range(5)


def migrate(db: Db) -> None:
    run_script(
        db,
        """DROP TRIGGER keep_old_label;
        DROP TRIGGER delete_old_labels;
        DROP TRIGGER count_new_event;
        DROP TRIGGER count_changed_event;
        DROP INDEX late_events;
        DROP INDEX events_by_state;
        ALTER TABLE events RENAME TO old_events;
        CREATE INDEX old_events_by_model ON old_events (model);
        """
        + tables.SCHEMA,
    )
    for record in records.load_all(db):
        old, record.labels = record.labels, {}
        if scalar(db, "SELECT 1 FROM tally WHERE model = ?", record.id):
            with opened(Transaction(db, record, log.last_position(db, record.id))) as ledger:
                _move(ledger, old["cursor"], old["paused_at"])
        record.save(db)
    run_script(db, "DROP TABLE old_events; DROP TABLE old_labels; DROP TABLE tally;")


def _move(ledger: Ledger, cursor: int, paused_at: float | None) -> None:
    db, state, model = ledger.db, ledger.state, ledger.record.id
    position_at, settled, n_expired = _positions(ledger, paused_at), ledger.start, 0
    query = """SELECT n, id, time, state, label, weight, labelled, learned, classes, proba, x
        FROM old_events WHERE model = ? ORDER BY n LIMIT ?"""
    while rows := db.execute(query, (model, STEP)).fetchall():
        first = state.last + 1
        _remember(ledger, rows)
        query_earlier = "SELECT labelled, label, weight, n FROM old_labels WHERE n"
        earlier = defaultdict(list)
        for *label, n in sorted(select(db, query_earlier, [row[0] for row in rows])):
            earlier[n].append(label)
        labelled = {}
        for key, (n, _, _, was, y, weight, at, learned, *_) in enumerate(rows, first):
            if n <= cursor:
                state.cursor = key
            if was == _EXPIRED:
                settled, n_expired = key, n_expired + 1
            elif was != _WAITING:
                labels = [*earlier[n], (at, y, weight)]
                outcome = _outcome(
                    ledger, labels, learned if was == _LEARNED else None, position_at
                )
                labelled[key] = Labelled(outcome, None, 0)
        ledger.put(labelled)
        # The new rows take the old ones' place on the disk.
        db.execute("DELETE FROM old_events WHERE model = ? AND n <= ?", (model, rows[-1][0]))
    _count(ledger, settled, n_expired)
    state.clock = Clock()  # those stamps were the machine's, and no event time
    state.clock.tick()
    state.walked, state.due = Place(state.cursor), -math.inf


def _remember(ledger: Ledger, rows: list[Any]) -> None:
    # A row keeps the classes that it was served with, so each run of them is stored by itself.
    for packed, run in groupby(rows, itemgetter(8)):
        _, ids, times, *_, proba, x = zip(*run, strict=True)
        classes = list(codec.decode(packed))
        served = np.frombuffer(b"".join(proba), "<f8").reshape(len(ids), len(classes))
        # A row stamped ahead of the present, by a clock that was wrong, counts as new.
        stamps = np.minimum(times, time.time())
        events.remember(ledger, events.Events(ids, x, classes, served, len(classes) > 1, stamps))


def _positions(ledger: Ledger, paused_at: float | None) -> Callable[[float], int]:
    """Version 1 placed a label by its time. It gets the position of the next snapshot or pause."""
    query = "SELECT time, position FROM snapshots WHERE model = ?"
    marks = ledger.db.execute(query, (ledger.record.id,)).fetchall()
    if paused_at is not None:
        marks = [mark for mark in marks if mark[0] < paused_at] + [(paused_at, ledger.record.pause)]
    marks = [*sorted(marks), (math.inf, ledger.tx.append(Mark()))]
    return lambda at: int(marks[bisect_left(marks, (at,))][1])


def _outcome(
    ledger: Ledger, labels: list[Any], learned: int | None, position_at: Callable[[float], int]
) -> Outcome:
    """Each label is its time, which a default one lacks, its packed class, and its weight."""
    outcome = Outcome()
    for at, packed, weight in labels:
        [code] = ledger.codes([codec.decode(packed)])
        position = min(ledger.tx.position if at is None else position_at(at), learned or math.inf)
        outcome.given.append(Given(int(position), code, weight, at, at is None))
    if learned:
        outcome.taught.append(Taught(learned, code, weight, True))
    return outcome


def _count(ledger: Ledger, settled: int, n_expired: int) -> None:
    """Fill in the figures of each class, and count the events that were deleted long ago."""
    db, state, figures = ledger.db, ledger.state, ledger.figures
    query = """SELECT code, count(*), max(key), sum(state = ?) FROM labels
        WHERE key > ? AND key <= ? GROUP BY code"""
    for code, *values in db.execute(query, (tables.LEARNED, ledger.start, state.last)):
        for name, value in zip(("n_labels", "reached", "in_turn"), values, strict=True):
            figures[name][code] = value
    query = "SELECT state, sum(count) FROM tally WHERE model = ? GROUP BY state"
    tally = dict(db.execute(query, (ledger.record.id,)).fetchall())
    n_deleted = tally.get(_EXPIRED, 0) - n_expired
    ageing.settle_up_to(ledger, settled)
    state.n_learned, state.n_expired = tally.get(_LEARNED, 0), n_deleted
    state.n_given, state.progress_time = ledger.n_held, time.time()
