"""What happens to events as they grow old, and after a rollback. All of it is done in steps."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from sdstream.errors import InputError
from sdstream.protocol.policy import DAY
from sdstream_daemon.labels import tables
from sdstream_daemon.labels.clock import STAMPS
from sdstream_daemon.labels.ledger import Labelled, Ledger, Place, stacked
from sdstream_daemon.labels.tables import EXPIRED, HELD, LEARNED
from sdstream_daemon.storage.store import scalar

STEP = 1024  # events in one transaction
KEEP_SETTLED = 30 * DAY  # so that a label can still be corrected, or told that it is too late
# Rows come of age in groups: up to this share of the age late, and never more than this long.
SLACK, MAX_SLACK = 1e-3, 600.0
RECHECK = 0.1  # of their age, after which held rows are judged again


def _older(ledger: Ledger, after: int, last: int, age: float) -> tuple[int, bool]:
    """The last of the next events that have reached an age, and whether more may have."""
    query = "SELECT key, time FROM events WHERE key > ? AND key <= ? ORDER BY key LIMIT ?"
    now = ledger.clock.now
    for most in 2 * STAMPS, STEP:
        rows = ledger.db.execute(query, (after, last, most)).fetchall()
        times = ledger.clock.in_order(np.array([time for _, time in rows]), len(rows) < most)
        n_old = int(np.searchsorted(times, now - age, "right"))
        if n_old < len(times):
            ledger.wake_at(max(float(times[n_old]) + age, now + min(age * SLACK, MAX_SLACK)))
        if not (more := n_old == len(times) and len(rows) == most):
            break
    return rows[n_old - 1][0] if n_old else after, more


def settle(ledger: Ledger) -> None:
    """Find the events that have waited long enough for a label."""
    state = ledger.state
    passed, more = _older(ledger, state.settled, state.last, ledger.policy.horizon)
    settle_up_to(ledger, passed)
    state.busy |= more


def settle_up_to(ledger: Ledger, last: int) -> None:
    """Move the end of the settled events, forward or back."""
    ledger.state.n_lapsed += _n_unlabelled(ledger, ledger.state.settled, last)
    ledger.state.settled = last


def close(ledger: Ledger) -> None:
    """Count the settled events that have had their turn. The others may yet take a default."""
    state = ledger.state
    last = min(state.cursor, state.settled)
    state.n_closed += _n_unlabelled(ledger, state.closed or ledger.start, last)
    state.closed = last


def _n_unlabelled(ledger: Ledger, start: int, end: int) -> int:
    """The events without a label between two, as a negative number if `end` is the earlier."""
    query = """SELECT count(*) FROM events LEFT JOIN labels USING (key)
        WHERE key > ? AND key <= ? AND code IS NULL"""
    n_events: int = scalar(ledger.db, query, *sorted((start, end))) if start != end else 0
    return n_events if end > start else -n_events


def with_defaults(
    ledger: Ledger,
    codes: Sequence[int | None],
    proba: Sequence[bytes],
    outcomes: Sequence[bytes | None],
) -> list[int]:
    """The classes of settled rows, with the default for those that have none, or else -1."""
    known = ledger.record.classes
    code_of = dict(zip(known, ledger.codes(known), strict=True))
    if ledger.policy.default_label is not None:
        defaults = [code_of[ledger.policy.default_label]] * len(codes)
    else:
        # The last column stands for no answer.
        answers = np.nan_to_num(stacked(proba, "<f8", len(ledger.figures) + 1, np.nan))
        answers[:, -1] = np.finfo(float).tiny
        current = [code_of.get(label, -1) for label in ledger.state.classes] + [-1]
        defaults = [current[best] for best in answers.argmax(axis=1).tolist()]
    for i, outcome in enumerate(outcomes):
        # A rollback has taken back its label. That it was reported as something else still stands.
        if outcome and any(
            not given.is_default and given.code != defaults[i]
            for given in tables.unpack_outcome(outcome).given
        ):
            defaults[i] = -1
    return [
        default if code is None else code for code, default in zip(codes, defaults, strict=True)
    ]


def expire_held(ledger: Ledger) -> tuple[int, bool]:
    """Give up on the held rows past the retention. Returns the last event, and if more are left."""
    state, policy = ledger.state, ledger.policy
    age = max(policy.retention, 2 * (policy.label_after or 0))
    passed, more = _older(ledger, state.cursor, state.settled, age)
    query = "SELECT key, outcome, code, state FROM labels WHERE key > ? AND key <= ? AND state = ?"
    found = ledger.db.execute(query, (state.cursor, passed, HELD)).fetchall()
    held = {key: Labelled.read(*row) for key, *row in found}
    for event in held.values():
        event.outcome.expired = True
    ledger.put(held)
    query = """SELECT time FROM labels CROSS JOIN events USING (key)
        WHERE key > ? AND key <= ? ORDER BY key LIMIT 1"""
    for (time,) in ledger.db.execute(query, (passed, state.last)):
        ledger.wake_at(
            ledger.clock.now + np.clip(RECHECK * (ledger.clock.now - time), 0.05, DAY / 4).item()
        )
    return passed, more


def purge(ledger: Ledger) -> None:
    """Delete the events that were settled long ago. They stay in the counts."""
    state = ledger.state
    if not ledger.clock.is_proven:
        ledger.wake_at(ledger.clock.now + MAX_SLACK)
        return
    age = ledger.policy.horizon + KEEP_SETTLED
    passed, more = _older(ledger, ledger.start, state.closed, age)
    if passed > ledger.start:
        query = f"SELECT key, code, state FROM labels WHERE key > ? AND key <= ? AND state & {HELD}"
        held = ledger.db.execute(query, (ledger.start, passed)).fetchall()
        ledger.count(held, -1)
        ledger.count([(key, code, was & LEARNED or EXPIRED) for key, code, was in held], +1)
        tables.delete(ledger.db, ledger.start, passed)
    state.busy |= more


def redo_some(ledger: Ledger) -> None:
    """Work out anew the state of some labelled rows, now that other parts of the log count."""
    state, figures, undone = ledger.state, ledger.figures, ledger.record.undone
    assert state.redo
    query = """SELECT key, outcome, code, state FROM labels
        WHERE key > ? AND key <= ? ORDER BY key LIMIT ?"""
    found = ledger.db.execute(query, (state.redo.key, state.last, STEP)).fetchall()
    changed, codes, held = {}, {}, set()
    for key, *row in found:
        event = Labelled.read(*row)
        code, now = event.outcome.summary(undone)
        if (code, now) != (event.code, event.state):
            changed[key] = event
        if code is not None:
            codes[key] = code
            held |= {code} if now & HELD else set()
        if any(taught.in_turn for taught in event.outcome.learned(undone)):
            state.redo.cursor = key
        state.redo.key = key
    ledger.put(changed)
    if codes:
        np.add.at(figures["n_labels"], list(codes.values()), 1)
        np.maximum.at(figures["reached"], list(codes.values()), list(codes))
    for code in sorted(held):
        with suppress(InputError):  # the model then refuses those rows, and counts them as skipped
            ledger.record.claim([state.classes[code]])
    if len(found) < STEP:
        _start_over(ledger, state.redo.cursor)


def _start_over(ledger: Ledger, cursor: int) -> None:
    state, walked = ledger.state, ledger.walk_from(ledger.state.walked)
    for name in "debt", "labelled", "unlabelled", "unexplained", "own", "around":
        walked[name] = 0
    state.cursor, state.walked = cursor, Place(cursor, walked.tobytes())
    state.overdraft = 0, 0
    if ledger.policy.has_default and state.settled > cursor:  # their defaults are taken back too
        settle_up_to(ledger, cursor)
    state.redo, state.due = None, -np.inf
