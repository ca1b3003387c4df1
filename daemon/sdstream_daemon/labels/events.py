"""Predictions made with an id, and the labels that come for them. `order.py` releases them."""

from collections import Counter
from collections.abc import Sequence

from sdstream.inputs.rows import Label
from sdstream.protocol import codec
from sdstream.protocol.errors import (
    AlreadyLearnedError,
    ExpiredIdError,
    IdConflictError,
    UnknownIdError,
)
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.store import Db, scalar

# HELD has a label and waits for its turn. LATE has a label that came after its turn.
WAITING, HELD, LATE, LEARNED, EXPIRED = range(5)
OK = "ok"


def remember(
    db: Db, model: int, now: float, classes: bytes, rows: Sequence[tuple[str, bytes, bytes]]
) -> None:
    """Store each id with its packed row and its probabilities."""
    added = db.executemany(
        """INSERT INTO events (model, time, classes, id, x, proba) VALUES (?, ?, ?, ?, ?, ?)
        ON CONFLICT (model, id) DO NOTHING""",
        [(model, now, classes, *row) for row in rows],
    ).rowcount
    if added < len(rows):
        for event, x, _ in rows:
            stored = scalar(db, "SELECT x FROM events WHERE model = ? AND id = ?", model, event)
            if stored != x and codec.decode(stored) != codec.decode(x):
                raise IdConflictError(f"the id {event!r} was already used for another row")


def label(
    db: Db, record: Record, now: float, labels: Sequence[tuple[str, Label, float]]
) -> list[str]:
    """Store each id's label and weight. Returns, for each, `OK` or the code of its error."""
    expires = record.policy.default_label is None and not record.pause
    results, accepted = [], []
    for event, y, weight in labels:
        query = "SELECT n, state, time FROM events WHERE model = ? AND id = ?"
        if not (found := db.execute(query, (record.id, event)).fetchone()):
            results.append(UnknownIdError.code)
            continue
        n, state, time = found
        overdue = state == WAITING and expires and time <= now - record.policy.horizon
        if state == LEARNED:
            results.append(AlreadyLearnedError.code)
        elif state == EXPIRED or overdue:
            results.append(ExpiredIdError.code)
        else:
            results.append(OK)
            accepted.append((n, y, weight))
    if not accepted:
        return results

    record.claim(y for _, y, _ in accepted)
    packed = {known: codec.encode(known) for known in record.classes}  # True and 1 become one
    db.executemany(
        "UPDATE events SET state = ?, label = ?, weight = ?, labelled = ? WHERE n = ?",
        [(LATE if n <= record.cursor else HELD, packed[y], w, now, n) for n, y, w in accepted],
    )
    marks = record.marks = record.all_marks(now)
    for n, y, _ in accepted:
        marks[packed[y]] = max(marks[packed[y]][0], n), now
    record.save(db)
    return results


def forget(db: Db, record: Record, positions: tuple[int, int], times: tuple[float, float]) -> None:
    """Undo the lessons and the labels of a period, so that its rows can be labelled again.

    Each pair is the bound before the period and its last value.
    """
    db.execute(
        f"""UPDATE events SET state = {HELD}, learned = NULL
        WHERE model = ? AND state = {LEARNED} AND learned > ? AND learned <= ?""",
        (record.id, *positions),
    )
    _take_back_labels(db, record.id, times)
    query = f"SELECT max(n) FROM events WHERE model = ? AND state = {LEARNED}"
    record.cursor = scalar(db, query, record.id) or 0
    db.execute(
        f"""UPDATE events SET state = CASE WHEN n <= ? THEN {LATE} ELSE {HELD} END
        WHERE model = ? AND state IN ({HELD}, {LATE})""",
        (record.cursor, record.id),
    )
    marks = db.execute(
        """SELECT label, max(n), max(labelled) FROM events
        WHERE model = ? AND labelled IS NOT NULL GROUP BY label""",
        (record.id,),
    )
    record.marks = {key: (n, time) for key, n, time in marks}


def _take_back_labels(db: Db, model: int, times: tuple[float, float]) -> None:
    """Each row not yet learned gets the label it had before the period, or waits for one."""
    unlearned = f"model = ? AND state IN ({HELD}, {LATE})"
    in_period = "labelled > ? AND labelled <= ?"
    for statement in (
        f"""DELETE FROM old_labels
        WHERE n IN (SELECT n FROM events WHERE {unlearned}) AND {in_period}""",
        f"""UPDATE events SET (label, weight, labelled) = (
            SELECT label, weight, labelled FROM old_labels WHERE n = events.n ORDER BY labelled DESC
        ) WHERE {unlearned} AND {in_period} AND n IN (SELECT n FROM old_labels)""",
        f"""UPDATE events SET state = {WAITING}, label = x'', weight = 1, labelled = NULL
        WHERE {unlearned} AND (labelled IS NULL OR {in_period})""",
    ):
        db.execute(statement, (model, *times))


def tally(db: Db, model: int) -> dict[int, Counter[bytes]]:
    """For each state, how many events have each packed label."""
    counts: dict[int, Counter[bytes]] = {state: Counter() for state in range(EXPIRED + 1)}
    query = "SELECT state, label, count FROM tally WHERE model = ? AND count > 0"
    for state, key, count in db.execute(query, (model,)):
        counts[state][key] = count
    return counts


def held_labels(db: Db, model: int) -> list[Label]:
    counts = tally(db, model)
    return [codec.decode(key) for key in counts[HELD] + counts[LATE]]
