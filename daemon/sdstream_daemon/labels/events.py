"""Keeps predictions made with an id, and takes the labels that come for them."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.batches import Batch, Coded, Floats, read_batch
from sdstream.inputs.examples import Votes
from sdstream.inputs.rows import Label, Name, Row
from sdstream.protocol import codec
from sdstream.protocol.errors import ExpiredIdError, IdConflictError, UnknownIdError
from sdstream_daemon.labels.ageing import KEEP_SETTLED
from sdstream_daemon.labels.ledger import Labelled, Ledger
from sdstream_daemon.labels.tables import EXPIRED, Given
from sdstream_daemon.storage.entries import Hear, Mark
from sdstream_daemon.storage.store import Db, insert, select

OK = "ok"
INFORMED_ROWS = 50  # a model that has learned fewer says little about the classes' shares
SERVED_MEMORY = 2000  # rows, of the mean probability served
SERVED_STEP = 250  # rows that share one such mean
AGE_MEMORY = 200  # labels of a class
SHARE_MEMORY = 100_000  # labels


class Events(NamedTuple):
    """New events and the answers that they were given."""

    ids: Sequence[str]
    rows: Sequence[bytes]  # packed, with their history features
    classes: Sequence[Label]
    proba: Floats
    is_informed: bool  # whether the model knew enough for its probabilities to mean something
    stamps: Floats | None = None
    votes: Votes | None = None
    reasons: Sequence[bytes] | None = None  # packed
    revision: str | None = None

    def only(self, rows: Sequence[int]) -> "Events":
        def some(column: Any) -> Any:
            if column is None or isinstance(column, np.ndarray):
                return column if column is None else column[list(rows)]
            return [column[i] for i in rows]

        names = "ids", "rows", "proba", "stamps", "votes", "reasons"
        return self._replace(**{name: some(getattr(self, name)) for name in names})


def stored_rows(db: Db, model: int, ids: Sequence[str]) -> dict[str, bytes]:
    return dict(select(db, "SELECT id, x FROM events WHERE model = ? AND id", ids, model))


def find_new(
    ids: Sequence[str],
    rows: Sequence[Row],
    stored: dict[str, bytes],
    is_history: Callable[[Name], bool] = lambda name: False,
) -> list[int]:
    """Where each id that is not stored first appears. A repeated one must have the same row."""
    first: dict[str, int] = {}
    for i, event in enumerate(ids):
        if event in stored:
            earlier = codec.decode(stored[event])
        elif first.setdefault(event, i) < i:
            earlier = rows[first[event]]
        else:
            continue
        x = rows[i]
        if x != {name: v for name, v in earlier.items() if name in x or not is_history(name)}:
            raise IdConflictError(f"the id {event!r} was already used for another row")
    return list(first.values())


def remember(ledger: Ledger, events: Events) -> None:
    """Store the events whose ids are new."""
    state, db, model = ledger.state, ledger.db, ledger.record.id
    if not events.ids:
        return
    codes = ledger.codes(events.classes)
    served = ledger.figures["served"].copy()
    records = _records(ledger, events, codes, served)
    # Repeated ids are rare, so they are looked for only once the index has found one.
    if insert(db, "INSERT OR IGNORE INTO events", records) < len(records):
        db.execute("DELETE FROM events WHERE key BETWEEN ? AND ?", (records[0][0], records[-1][0]))
        stored = stored_rows(db, model, events.ids)
        new = find_new(events.ids, [codec.decode(x) for x in events.rows], stored)
        return remember(ledger, events.only(new))
    ledger.figures["served"] = served
    ledger.clock.follow(() if events.stamps is None else events.stamps.tolist())
    state.last += len(records)
    state.n_unlabelled += len(records)
    state.row_bytes = max(state.row_bytes * 99 // 100, *map(len, events.rows))
    ledger.wake_at(min(records[0][3], ledger.clock.now) + ledger.policy.horizon)


def _records(ledger: Ledger, events: Events, codes: list[int], served: Floats) -> list[Any]:
    """Rows for the table. `served` is brought up to date."""
    n, first = len(events.ids), ledger.state.last + 1
    proba = np.full((n, len(served)), np.nan, "<f8")
    proba[:, codes] = events.proba
    around = [b""] * n
    if events.is_informed:
        for start in range(0, n, SERVED_STEP):
            part = events.proba[start : start + SERVED_STEP]
            served *= (1 - 1 / SERVED_MEMORY) ** len(part)
            served[codes] += part.sum(axis=0)
            mean = (served / served.sum()).astype("<f4").tobytes()
            around[start : start + SERVED_STEP] = [mean] * len(part)
    times = [ledger.clock.now] * n if events.stamps is None else events.stamps.tolist()
    shown = [ledger.clock.date] * n if events.stamps is None else times
    votes = [b""] * n if events.votes is None else _blobs(events.votes.astype("<f4", copy=False))
    keys, models = range(first, first + n), [ledger.record.id] * n
    heads = keys, models, events.ids, times, shown, [events.revision] * n
    blobs = _blobs(proba), around, votes, events.reasons or [b""] * n, events.rows
    return list(zip(*heads, *blobs, strict=True))


def _blobs(matrix: NDArray[Any]) -> list[bytes]:
    if not matrix.shape[1]:
        return [b""] * len(matrix)
    rows: list[bytes] = np.ascontiguousarray(matrix).view(f"V{matrix[0].nbytes}")[:, 0].tolist()
    return rows


def read_rows(packed: Sequence[bytes]) -> Batch:
    return read_batch([codec.decode(x) for x in packed])


class Receipt(NamedTuple):
    code: str  # `OK`, or that of an error
    corrected: bool = False


_STORED, _CORRECTED = Receipt(OK), Receipt(OK, corrected=True)


def label(ledger: Ledger, labels: Sequence[tuple[str, Label, float]]) -> list[Receipt]:
    """Store each id's label and weight."""
    record, state, clock = ledger.record, ledger.state, ledger.clock
    query = """SELECT id, key, time, outcome, code, state
        FROM events LEFT JOIN labels USING (key) WHERE model = ? AND id"""
    ids = [event for event, _, _ in labels]
    found = {row[0]: row[1:] for row in select(ledger.db, query, ids, record.id)}
    cutoff = -np.inf if ledger.policy.has_default else clock.now - ledger.policy.horizon
    receipts, accepted = [], []
    for i, (event, y, weight) in enumerate(labels):
        if not (row := found.get(event)):
            receipts.append(Receipt(UnknownIdError.code))
        elif row[4] == EXPIRED or (not row[2] and row[0] <= state.settled and row[1] <= cutoff):
            receipts.append(Receipt(ExpiredIdError.code))
        else:
            receipts.append(_STORED)
            accepted.append((i, row, y, weight))
    if not accepted:
        return receipts

    record.claim(y for _, _, y, _ in accepted)
    code_of = dict(zip(record.classes, ledger.codes(record.classes), strict=True))  # True is 1 here
    events: dict[int, Labelled] = {}
    given, heard, times = [], [], []
    for i, (key, time, *stored), y, weight in accepted:
        outcome = (events.get(key) or events.setdefault(key, Labelled.read(*stored))).outcome
        code, earlier = code_of[y], outcome.labels(record.undone)
        if earlier and earlier[-1].code == code:
            if earlier[-1].weight == weight and not earlier[-1].is_default:
                continue
        else:
            heard.append((key, code, earlier[-1].code if earlier else -1))
            times.append(time)
            receipts[i] = _CORRECTED if earlier else _STORED
        outcome.given.append(Given(ledger.tx.position + 1, code, weight, clock.shown))
        given.append(key)
    if given:
        announce(ledger, heard)
        ledger.put({key: events[key] for key in given})
    if heard:
        _note_arrivals(ledger, np.array(heard), np.array(times))
    return receipts


def announce(ledger: Ledger, heard: Sequence[tuple[int, int, int]]) -> None:
    """Take the log's next position for some labels, and pass them to the history if there is one.

    Each is an event, its class, and the class that this replaces or -1.
    """
    if not heard or not ledger.has_history:
        ledger.tx.append(Mark())
        return
    keys, codes, replaced = zip(*heard, strict=True)
    rows = dict(select(ledger.db, "SELECT key, x FROM events WHERE key", keys))
    batch = read_rows([rows[key] for key in keys])
    ledger.tx.append(Hear(batch, coded(ledger, codes), coded(ledger, replaced)))


def coded(ledger: Ledger, codes: Sequence[int]) -> Coded[Label]:
    """A column of labels that names only the classes in it."""
    used = sorted(set(codes) - {-1})
    places = {code: place for place, code in enumerate(used)} | {-1: -1}
    column = np.array([places[code] for code in codes], np.int32)
    return Coded(column, [ledger.state.classes[code] for code in used])


def _note_arrivals(ledger: Ledger, heard: NDArray[np.int64], times: Floats) -> None:
    """Keep up the figures that say how each class's labels come."""
    state, figures = ledger.state, ledger.figures
    keys, codes, replaced = heard.T
    ages = (ledger.clock.now - times).clip(0)
    # A row that seems older than any is kept has a wrong stamp, and says nothing about delays.
    ages = np.where(ages > ledger.policy.horizon + KEEP_SETTLED, figures["age"][codes], ages)
    counts = np.bincount(codes, minlength=len(figures))
    figures["n_labels"] += counts
    figures["n_corrections"] += np.bincount(codes[replaced >= 0], minlength=len(figures))
    memory = np.maximum(np.minimum(figures["n_labels"], AGE_MEMORY), counts).clip(1)
    for name, values in ("age", ages), ("age_squared", ages**2):
        total = np.bincount(codes, values, len(figures))
        figures[name] += (total - counts * figures[name]) / memory
    np.maximum.at(figures["reached"], codes, keys)
    note_shares(ledger, "late", codes[(replaced < 0) & (keys <= state.cursor)])
    state.n_unseen += len(keys)
    state.n_given += len(keys)
    if state.progress_time is None:
        state.progress_time = ledger.clock.now


def note_shares(ledger: Ledger, figure: Literal["in_turn", "late"], codes: Any) -> None:
    """Count labels toward the classes' usual shares."""
    if len(codes):
        figures = ledger.figures
        for name in "in_turn", "late":
            figures[name] *= (1 - 1 / SHARE_MEMORY) ** len(codes)
        figures[figure] += np.bincount(codes, minlength=len(figures))
