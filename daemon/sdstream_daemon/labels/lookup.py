"""Decisions on record: what was served for an id, and which waiting events deserve a look."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.batches import Floats
from sdstream.inputs.rows import Label, sorted_labels
from sdstream.protocol import codec
from sdstream_daemon.labels import tables
from sdstream_daemon.labels.ledger import FIGURES, State, stacked
from sdstream_daemon.labels.tables import EXPIRED, HELD, LEARNED
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.store import Db, scalar, select

REVIEW_STEP = 2048  # events that one query goes through

_STATES = {HELD: "held", LEARNED | HELD: "held", LEARNED: "learned", EXPIRED: "expired"}


def find(db: Db, record: Record, event: str) -> codec.Message | None:
    key = scalar(db, "SELECT key FROM events WHERE model = ? AND id = ?", record.id, event)
    return None if key is None else describe(db, record, [key])[0]


def describe(db: Db, record: Record, keys: Sequence[int]) -> list[codec.Message]:
    """The events that still exist, in the order given."""
    state = State.of(record)
    query = """SELECT key, id, x, proba, shown, revision, reasons, outcome
        FROM events LEFT JOIN labels USING (key) WHERE key"""
    found = {row[0]: _event(record, state, *row) for row in select(db, query, keys)}
    return [found[key] for key in keys if key in found]


def _event(record: Record, state: State, key: int, event: str, *stored: Any) -> codec.Message:
    x, proba, time, revision, reasons, packed = stored
    pairs = zip(state.classes, np.frombuffer(proba, "<f8").tolist(), strict=False)
    known = {label: p for label, p in pairs if p == p}
    served = {label: known[label] for label in sorted_labels(known)}
    outcome = tables.unpack_outcome(packed)
    is_lapsed = key <= state.settled and not (packed or record.policy.has_default)
    return {
        "id": event,
        "x": codec.decode(x),
        "label": max(served, key=served.__getitem__, default=None),
        "classes": list(served),
        "proba": list(served.values()),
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


def usual_class(record: Record, n_scored: dict[Label, int]) -> int | None:
    """The code of the outcome that is no cause for concern. Risk is the chance of any other."""
    state = State.of(record)
    if record.policy.default_label is not None:
        usual = record.policy.default_label
    elif set(record.classes) == {False, True}:
        usual = False
    else:
        served = np.frombuffer(state.figures, FIGURES)["served"].tolist()
        counts = Counter(n_scored) + Counter(dict(zip(state.classes, served, strict=True)))
        usual = max(counts, key=counts.__getitem__, default="")
    return state.classes.index(usual) if usual in state.classes else None


def scored(
    db: Db, after: int, last: int, by: Literal["risk", "doubt"], usual: int | None
) -> tuple[NDArray[np.int64], Floats]:
    """The keys and the scores of some unlabelled events.

    An event that was given no answer has no risk, and the greatest doubt.
    """
    query = """SELECT key, proba FROM events LEFT JOIN labels USING (key)
        WHERE key > ? AND key <= ? AND code IS NULL"""
    keys, blobs = list(zip(*db.execute(query, (after, last)), strict=True)) or [(), ()]
    width = max(max(map(len, blobs), default=0) // 8, (usual or 0) + 1)
    proba = np.nan_to_num(stacked(blobs, "<f8", width, 0))
    if by == "doubt":
        return np.array(keys, np.int64), 1 - proba.max(axis=1)
    if usual is not None:
        proba[:, usual] = 0
    return np.array(keys, np.int64), proba.sum(axis=1)
