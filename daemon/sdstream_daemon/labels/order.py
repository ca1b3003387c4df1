"""Puts late labels back in the order of their events.

A stream model takes the order of its rows for the order of time, and labels do not come that way:
chargebacks are one file of positives. So a labelled row is held until every earlier row is settled,
or until every class has been heard from for that row or a later one.
"""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from sdstream.protocol import codec
from sdstream_daemon.labels import events
from sdstream_daemon.labels.events import EXPIRED, HELD, LATE, LEARNED, WAITING
from sdstream_daemon.settings import DAY
from sdstream_daemon.storage import records
from sdstream_daemon.storage.entries import pack_release
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.store import Db, scalar

STEP = 2048  # rows of each sort in one transaction
STEP_BYTES = 8 << 20
LESSON_BYTES = 64 << 10  # a lesson is decoded in one piece
LOOK_AHEAD = 100_000
SILENCE = 30 * DAY  # after this a class stops holding the others back
REMEMBER_SETTLED = 30 * DAY  # so that a label that is too late is told so
RECHECK = 3600.0
PLAUSIBLE_RUN = 64.0  # in nats: 900 rows of a class with 93% of the labels, or 24 of one with 7%
LAST = 2**63 - 1

_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass
class Release:
    lessons: list[tuple[int, bytes]]
    n_rows: int
    due: float  # when to advance again; 0 means at once


def advance(db: Db, record: Record, now: float, force: bool = False) -> Release:
    """Take one step: settle the rows whose time is up, and log those whose turn has come."""
    if record.pause and not force:  # what is in the log by then is beyond a rollback's reach
        return Release([], 0, now + RECHECK)
    model, policy = record.id, record.policy
    cutoff = now - policy.horizon
    more = _settle(db, record, cutoff)
    first_waiting = _first(db, model, WAITING)

    frontier = first_waiting[0] - 1 if first_waiting else LAST
    if force:
        frontier = LAST
    elif policy.label_after:
        frontier = min(frontier, max(_older(db, model, HELD, cutoff), default=0))
    elif len(record.classes) > 1:
        frontier = max(frontier, min(_marks(record, now).values(), default=0))
    query = f"SELECT n FROM events WHERE model = ? AND state = {HELD} AND n <= ? ORDER BY n LIMIT ?"
    in_turn = [n for (n,) in db.execute(query, (model, frontier, STEP))]

    runs = [in_turn]
    if _first(db, model, LATE):
        # Late rows are shared out over all the steps that the rows in turn will take.
        ready = scalar(db, f"SELECT count(*) FROM ({query})", model, frontier, LOOK_AHEAD)
        runs += _late_runs(db, record, len(in_turn), ready, force, idle=not first_waiting)
        runs.append(sorted(set(_older(db, model, LATE, cutoff)).difference(*runs)))
    chosen = _interleave(runs)
    lessons, n_logged = _log(db, model, chosen)
    if (passed := max(chosen[:n_logged], default=0)) > record.cursor:
        record.cursor = passed
        record.save(db)

    if more or n_logged < len(chosen) or n_logged >= STEP // 2:
        return Release(lessons, n_logged, 0.0)
    firsts = first_waiting, _first(db, model, HELD), _first(db, model, LATE)
    due = min([now + RECHECK, *(first[1] + policy.horizon for first in firsts if first)])
    return Release(lessons, n_logged, max(due, now + 0.01))


def purge(db: Db, record: Record, now: float) -> bool:
    """Delete events that were settled long ago. Returns whether more are left."""
    cutoff = now - record.policy.horizon - REMEMBER_SETTLED
    old = _older(db, record.id, LEARNED, cutoff) + _older(db, record.id, EXPIRED, cutoff)
    db.executemany("DELETE FROM events WHERE n = ?", [(n,) for n in old])
    return len(old) >= STEP


def report(db: Db, record: Record, now: float) -> dict[str, Any]:
    counts = {state: count.total() for state, count in events.tally(db, record.id).items()}
    reasons = []
    if first_held := _first(db, record.id, HELD):
        behind = [codec.decode(key) for key, n in _marks(record, now).items() if n < first_held[0]]
        if record.pause:
            reasons.append("the model is paused")
        elif record.policy.label_after:
            reasons.append("rows are learned when they reach the age label_after")
        elif len(record.classes) < 2:
            reasons.append("earlier rows have no label, and only one class is known")
        else:
            names = ", ".join(map(repr, behind[:10]))
            reasons.append(f"earlier rows have no label, and the labels of {names} are behind")
    if counts[LATE]:
        reasons.append(f"{counts[LATE]:,} labels came after their turn and wait to be spread out")
    return {
        "rows_waiting": counts[WAITING],
        "rows_held": counts[HELD] + counts[LATE],
        "rows_released": counts[LEARNED],
        "rows_expired": counts[EXPIRED],
        "held_reason": "; ".join(reasons) or None,
    }


def _marks(record: Record, now: float) -> dict[bytes, int]:
    latest = max((heard for _, heard in record.marks.values()), default=now)
    marks = record.all_marks(latest)
    return {key: n for key, (n, heard) in marks.items() if heard > now - SILENCE}


def _in_state(db: Db, model: int, state: int, limit: int) -> Any:
    query = f"SELECT n, time FROM events WHERE model = ? AND state = {state} ORDER BY n LIMIT ?"
    return db.execute(query, (model, limit))


def _first(db: Db, model: int, state: int) -> Any:
    return _in_state(db, model, state, 1).fetchone()


def _older(db: Db, model: int, state: int, cutoff: float) -> list[int]:
    return [
        n for n, _ in takewhile(lambda row: row[1] <= cutoff, _in_state(db, model, state, STEP))
    ]


def _settle(db: Db, record: Record, cutoff: float) -> bool:
    """Expire the rows that have waited long enough, or give them the default label."""
    if overdue := _older(db, record.id, WAITING, cutoff):
        default = record.policy.default_label
        change = (EXPIRED, b"") if default is None else (HELD, codec.encode(default))
        db.execute(
            f"""UPDATE events SET state = ?, label = ?
            WHERE model = ? AND state = {WAITING} AND n <= ?""",
            (*change, record.id, overdue[-1]),
        )
    return len(overdue) == STEP


def _late_runs(
    db: Db, record: Record, n_in_turn: int, n_ready: int, force: bool, idle: bool
) -> list[list[int]]:
    """For each class, the late rows to mix into this step."""
    if record.policy.label_after and not force:
        return []
    counts = events.tally(db, record.id)
    late, labelled = counts[LATE], counts[LATE] + counts[HELD] + counts[LEARNED]
    shares = {key: labelled[key] / labelled.total() for key in late}
    part = min(n_in_turn / n_ready if n_ready else 1, STEP / late.total())
    wanted = Counter({key: math.ceil(count * part) for key, count in late.items()})
    # With no row waiting, nothing will come to mix with. A run that chance could give does no harm.
    # While rows are still coming in their turn, more are likely, so less is let through.
    surprise = -sum(late[key] * math.log(shares[key]) for key in late)
    if not (force or (idle and surprise <= PLAUSIBLE_RUN / (4 if n_in_turn else 1))):
        wanted = _dilute(wanted, shares, n_in_turn, labelled.total() * _GOLDEN % 1)
    query = f"""SELECT n FROM events INDEXED BY late_events
        WHERE model = ? AND state = {LATE} AND label = ? ORDER BY n LIMIT ?"""
    return [[n for (n,) in db.execute(query, (record.id, *quota))] for quota in wanted.items()]


def _dilute(
    wanted: Counter[bytes], shares: dict[bytes, float], n_in_turn: int, dither: float
) -> Counter[bytes]:
    """The most of `wanted` that leaves no class's late rows at over twice its usual odds.

    The dither lets a rare class in now and then when rows are released one at a time.
    """
    caps = {key: 2 * share / (1 + share) for key, share in shares.items()}
    while True:
        total = n_in_turn + wanted.total()
        allowed = Counter({key: int(cap * total + dither) for key, cap in caps.items()})
        if wanted <= allowed:
            return wanted
        wanted &= allowed


def _interleave(runs: list[list[int]]) -> list[int]:
    """Merge runs so that each keeps its order and is spread evenly."""
    places = [((i + 0.5) / len(run), n) for run in runs for i, n in enumerate(run)]
    return [n for _, n in sorted(places)]


def _log(db: Db, model: int, chosen: list[int]) -> tuple[list[tuple[int, bytes]], int]:
    """Move leading events to the log. Returns the lessons, and how many rows they hold."""
    lessons: list[tuple[int, bytes]] = []
    rows, size, start = [], 0, 0
    for end, n in enumerate(chosen, 1):
        query = "SELECT x, label, weight, classes, proba FROM events WHERE n = ?"
        rows.append(row := db.execute(query, (n,)).fetchone())
        size += len(row[0]) + len(row[3]) + len(row[4])
        if size >= LESSON_BYTES or end == len(chosen):
            lesson = pack_release(rows)
            position = records.append(db, model, lesson)
            db.executemany(
                f"UPDATE events SET state = {LEARNED}, learned = ? WHERE n = ?",
                [(position, event) for event in chosen[start:end]],
            )
            lessons.append((position, lesson))
            rows, size, start = [], 0, end
            if sum(len(lesson) for _, lesson in lessons) >= STEP_BYTES:
                break
    return lessons, start
