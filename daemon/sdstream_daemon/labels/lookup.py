"""Decisions on record: what was served for an id, and which waiting events deserve a look."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from sdstream.protocol import codec
from sdstream_daemon.labels import tables
from sdstream_daemon.labels.ledger import State
from sdstream_daemon.labels.tables import EXPIRED, HELD, LEARNED
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.store import Db, scalar

REVIEW_STEP = 8192  # events that one query goes through

_STATES = {HELD: "held", LEARNED | HELD: "held", LEARNED: "learned", EXPIRED: "expired"}


def find(db: Db, record: Record, event: str) -> codec.Message | None:
    key = scalar(db, "SELECT key FROM events WHERE model = ? AND id = ?", record.id, event)
    return None if key is None else describe(db, record, [key])[0]


def describe(db: Db, record: Record, keys: Sequence[int]) -> list[codec.Message]:
    """The events that still exist, in the order given."""
    state = State.of(record)
    query = """SELECT key, id, x, proba, shown, revision, reasons, outcome
        FROM events LEFT JOIN labels USING (key) WHERE key"""
    found = {row[0]: _event(record, state, *row) for row in tables.select(db, query, keys)}
    return [found[key] for key in keys if key in found]


def _event(record: Record, state: State, key: int, event: str, *stored: Any) -> codec.Message:
    x, proba, time, revision, reasons, packed = stored
    pairs = zip(state.classes, np.frombuffer(proba, "<f8").tolist(), strict=False)
    served = sorted(
        ((label, p) for label, p in pairs if p == p), key=lambda c: (isinstance(c[0], str), c[0])
    )
    outcome = tables.unpack_outcome(packed)
    is_lapsed = key <= state.settled and not (packed or record.policy.has_default)
    return {
        "id": event,
        "x": codec.decode(x),
        "label": max(served, key=lambda pair: pair[1])[0] if served else None,
        "classes": [label for label, _ in served],
        "proba": [p for _, p in served],
        "reasons": codec.decode(reasons) if reasons else {},
        "time": time,
        "revision": revision,
        "labels": [
            {
                "label": state.classes[given.code],
                "weight": given.weight,
                "time": given.time,
                "default": given.is_default,
            }
            for given in outcome.labels(record.undone)
        ],
        "state": _STATES.get(outcome.summary(record.undone)[1])
        or ("expired" if is_lapsed else "waiting"),
    }


def best(
    span: tuple[int, int], by: Literal["risk", "doubt"], top: int, least: float, db: Db
) -> list[tuple[float, int]]:
    """The score and key of the unlabelled events that score highest, and over `least`.

    An event that was given no answer has no risk, and the greatest doubt.
    """
    score = {"risk": "ifnull(risk, 0)", "doubt": "ifnull(doubt, 1)"}[by]
    query = f"""SELECT {score} AS score, key FROM events WHERE key > ? AND key <= ? AND score > ?
        AND NOT EXISTS (SELECT 1 FROM labels WHERE key = events.key AND code IS NOT NULL)
        ORDER BY score DESC, key LIMIT ?"""
    return db.execute(query, (*span, least, top)).fetchall()
