"""What a model's record holds about its events: counts, a clock, and how far learning has come."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.rows import Label
from sdstream_daemon.labels import tables
from sdstream_daemon.labels.clock import Clock
from sdstream_daemon.labels.fairness import WALK
from sdstream_daemon.labels.tables import EXPIRED, HELD, LEARNED, Outcome
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.store import insert, select
from sdstream_daemon.storage.transaction import Transaction

# The figures of each class. Rows refer to a class by its place here, its code.
FIGURES = np.dtype(
    [
        ("served", "<f8"),  # its probability, summed over the latest rows, fading
        ("n_labels", "<f8"),
        ("n_corrections", "<f8"),  # those of them that replaced another label
        ("reached", "<i8"),  # the latest event that has it as its label
        ("age", "<f8"),  # the mean age of the rows when it is reported, and of its square
        ("age_squared", "<f8"),
        ("n_held", "<i8"),
        ("in_turn", "<f8"),  # its rows learned in their turn, and those labelled after it, fading
        ("late", "<f8"),
        ("used", "<f8"),  # of its bucket in `mixing`
    ]
)


class Place(msgspec.Struct):
    """How far a walk of the fairness rule has come."""

    key: int  # of the last labelled row
    state: bytes = b""


class Redo(msgspec.Struct):
    """How far the rows have been brought in line with a rollback."""

    key: int
    cursor: int


class State(msgspec.Struct):
    """The ledger as it is stored. Events are named by their keys."""

    last: int
    settled: int  # events up to this one are too old to wait for a label
    cursor: int  # events up to this one have had their turn to be learned
    walked: Place
    clock: Clock = msgspec.field(default_factory=Clock)
    classes: tuple[Label, ...] = ()
    figures: bytes = b""
    row_bytes: int = 0  # the size of the largest recent rows

    n_unlabelled: int = 0
    n_lapsed: int = 0  # those of them that are settled
    closed: int = 0  # events up to this one are settled and have had their turn
    n_closed: int = 0  # those of them without a label
    n_learned: int = 0
    n_expired: int = 0  # with a label

    # Looking for a fair stretch beyond the first held rows
    scout: Place | None = None
    frontier: int = 0  # a row at which it ends
    n_unseen: int = 0  # labels since the last search began
    deferred: float | None = None  # the uptime at which more labels of a batch were promised
    n_searched: int = 0  # rows that it went through in vain
    is_expiring: bool = False  # it has ended, and held rows that are too old are being let go
    redo: Redo | None = None
    due: float = math.inf  # when age alone next changes something
    busy: bool = False  # there is more to do at once

    # Late rows learned with nothing to mix them with, and the rows in turn since
    overdraft: tuple[int, int] = (0, 0)

    # Why rows are held: the classes that are in debt. None if no row is held for want of others
    missing: tuple[int, ...] | None = None
    provisional: float = 0.0  # or else the age up to which their labels may yet be corrected
    # When rows were last learned in turn: the time, the last event, and the labels given since
    progress_time: float | None = None
    progress_event: int = 0
    n_given: int = 0
    usual_wait: float = 0.0  # in events, between such moments

    @classmethod
    def of(cls, record: Record) -> "State":
        if record.labels:
            return msgspec.convert(record.labels, cls)
        start, _ = tables.keys_of(record.id)
        return cls(start, start, start, Place(start), progress_event=start)

    def store(self, record: Record) -> None:
        record.labels = msgspec.to_builtins(self, builtin_types=(bytes,))


class Labelled(NamedTuple):
    """An event's outcome, with the class and the state under which it is counted."""

    outcome: Outcome
    code: int | None
    state: int

    @classmethod
    def read(cls, outcome: bytes | None, code: int | None, state: int | None) -> "Labelled":
        return cls(tables.unpack_outcome(outcome), code, state or 0)


class Ledger:
    """A model's `State` during one transaction."""

    def __init__(self, tx: Transaction, has_history: bool) -> None:
        self.has_history = has_history
        self.tx, self.db, self.record, self.policy = tx, tx.db, tx.record, tx.record.policy
        self.state = State.of(tx.record)
        self.clock = self.state.clock
        self.start, _ = tables.keys_of(tx.record.id)
        self.figures = np.frombuffer(bytearray(self.state.figures), FIGURES)

    def codes(self, labels: Iterable[Label]) -> list[int]:
        """The labels' codes. True and 1 differ, since a model may be replaced by another."""
        known = {(type(label), label): code for code, label in enumerate(self.state.classes)}
        codes = [known.setdefault((type(label), label), len(known)) for label in labels]
        if len(known) > len(self.figures):
            self.state.classes = tuple(label for _, label in known)
            self.figures = widened(self.figures, len(known))
        return codes

    def walk_from(self, place: Place) -> NDArray[Any]:
        return widened(np.frombuffer(place.state, WALK), len(self.figures))

    def outcomes(self, keys: Sequence[int]) -> dict[int, Labelled]:
        query = "SELECT key, outcome, code, state FROM labels WHERE key"
        return {key: Labelled.read(*row) for key, *row in select(self.db, query, keys)}

    def put(self, events: dict[int, Labelled]) -> None:
        """Store outcomes that have changed, and move each from its old count to its new one."""
        rows = [
            (key, *event.outcome.summary(self.record.undone), tables.pack_outcome(event.outcome))
            for key, event in events.items()
        ]
        self.count([(key, code, state) for key, (_, code, state) in events.items()], -1)
        self.count([row[:3] for row in rows], +1)
        insert(self.db, "REPLACE INTO labels", rows)

    def count(self, events: Iterable[tuple[int, int | None, int]], sign: int) -> None:
        """Add events to the counts, or take them away. Each is a key, a class and a state."""
        totals, held = self.state, []
        for key, code, state in events:
            if code is None:
                totals.n_unlabelled += sign
                totals.n_lapsed += sign * (key <= totals.settled)
                totals.n_closed += sign * (key <= totals.closed)
            elif state == EXPIRED:
                totals.n_expired += sign
            else:
                totals.n_learned += sign * bool(state & LEARNED)
                if state & HELD:
                    held.append(code)
        if held:
            self.figures["n_held"] += sign * np.bincount(held, minlength=len(self.figures))

    @property
    def n_held(self) -> int:
        return int(self.figures["n_held"].sum())

    @property
    def n_waiting(self) -> int:
        return self.state.n_unlabelled - self.state.n_lapsed

    def wake_at(self, time: float) -> None:
        self.state.due = min(self.state.due, time)


@contextmanager
def opened(tx: Transaction, has_history: bool = False) -> Iterator[Ledger]:
    ledger = Ledger(tx, has_history)
    ledger.clock.tick()
    yield ledger
    ledger.state.figures = ledger.figures.tobytes()
    ledger.state.store(tx.record)


def widened(figures: NDArray[Any], n_classes: int) -> NDArray[Any]:
    wide = np.zeros(n_classes, figures.dtype)
    wide[: len(figures)] = figures
    return wide


def stacked(blobs: Sequence[bytes], dtype: str, width: int, fill: float) -> NDArray[Any]:
    """Rows of numbers as a matrix. Those stored when there were fewer classes are filled out."""
    data = bytearray().join(blobs)
    if len(data) < len(blobs) * width * np.dtype(dtype).itemsize:
        filler = np.full(width, fill, dtype).tobytes()
        data = bytearray().join([blob + filler[len(blob) :] for blob in blobs])
    return np.frombuffer(data, dtype).reshape(len(blobs), width)
