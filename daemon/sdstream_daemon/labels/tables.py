"""The tables of events and of their labels."""

from collections.abc import Sequence

import msgspec

from sdstream_daemon.storage.records import Span
from sdstream_daemon.storage.store import Db

# A row's state is made of these bits. With none of them it waits for a label.
WAITING, HELD, LEARNED, EXPIRED = 0, 1, 2, 4

SCHEMA = f"""
-- Predictions made with an id. Only erasure changes a row. Its key is the model's id and then
-- the event's number, so that the table itself keeps each model's events in order.
CREATE TABLE events (
    key INTEGER PRIMARY KEY,
    model INTEGER NOT NULL,
    id TEXT NOT NULL,
    time REAL NOT NULL,  -- on the model's clock
    shown REAL NOT NULL,  -- its time as users know it
    revision TEXT,
    proba BLOB NOT NULL,  -- as served: float64 by class code, NaN for a class not known then
    around BLOB NOT NULL,  -- the mean served about then: float32, empty if the model knew little
    votes BLOB NOT NULL,  -- float32
    reasons BLOB NOT NULL,  -- msgpack, or empty
    x BLOB NOT NULL,  -- msgpack: the row as served, with its history features
    UNIQUE (model, id)
);

-- The events that have had a label. `code` and `state` follow from `outcome`.
CREATE TABLE labels (
    key INTEGER PRIMARY KEY,
    code INTEGER,
    state INTEGER NOT NULL,
    outcome BLOB NOT NULL  -- msgpack
);
CREATE INDEX held_labels ON labels (code, key) WHERE state & {HELD};
"""

NUMBER_BITS = 40


def keys_of(model: int) -> tuple[int, int]:
    """The key before a model's first event, and the last key that it can have."""
    return model << NUMBER_BITS, ((model + 1) << NUMBER_BITS) - 1


def delete(db: Db, after: int, last: int) -> None:
    for table in "events", "labels":
        db.execute(f"DELETE FROM {table} WHERE key > ? AND key <= ?", (after, last))


class Given(msgspec.Struct, array_like=True):
    """A label, and the position in the log at which it was stored."""

    position: int
    code: int
    weight: float
    time: float | None
    is_default: bool = False


class Taught(msgspec.Struct, array_like=True):
    """An entry of the log in which the row was learned."""

    position: int
    code: int
    weight: float
    in_turn: bool


class Outcome(msgspec.Struct, array_like=True):
    """Everything that has happened to an event.

    Nothing is ever removed from it. A rollback says which parts of the log are `undone`, and what
    happened in those does not count, so that undoing the rollback brings it back.
    """

    given: list[Given] = []
    taught: list[Taught] = []
    expired: bool = False  # its label was still held at the end of the retention

    def labels(self, undone: Sequence[Span]) -> list[Given]:
        return [given for given in self.given if _counts(given.position, undone)]

    def learned(self, undone: Sequence[Span]) -> list[Taught]:
        return [taught for taught in self.taught if _counts(taught.position, undone)]

    def to_take_back(self, undone: Sequence[Span]) -> int:
        """The class with which the present model has learned the row, or -1."""
        imported = max((after for after, last in undone if after == last), default=-1)
        # A row of weight 0 teaches nothing, so there is nothing of it to take back.
        codes = [t.code for t in self.learned(undone) if t.weight and t.position > imported]
        return codes[-1] if codes else -1

    def summary(self, undone: Sequence[Span]) -> tuple[int | None, int]:
        """The class of its label, and its state."""
        labels = self.labels(undone) if undone else self.given
        entries = self.learned(undone) if undone else self.taught
        if not labels:
            return None, WAITING
        label = labels[-1]
        if not entries:
            return label.code, EXPIRED if self.expired else HELD
        entry = entries[-1]
        is_known = entry.code == label.code and (entry.weight or not label.weight)
        return label.code, LEARNED if is_known else LEARNED | HELD


pack_outcome = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Outcome).decode


def unpack_outcome(data: bytes | None) -> Outcome:
    return _decode(data) if data else Outcome()


def _counts(position: int, undone: Sequence[Span]) -> bool:
    return not any(after < position <= last for after, last in undone)
