"""Decides when labelled rows are learned, and moves them to the log.

A stream model takes the order of its rows for the order of time, and labels do not come that way:
chargebacks are one file of positives. So a cursor goes through the events in order, as far as their
labels are a fair sample (`fairness`). Labels that come behind it are spread among later rows
(`mixing`). Each call does a bounded step, and says in the ledger whether more is left.
"""

import math

import numpy as np
from numpy.typing import NDArray

from sdstream.protocol.limits import MAX_BATCH_ROWS
from sdstream_daemon.labels import ageing, events, fairness, mixing, releasing
from sdstream_daemon.labels.fairness import UNFAIR, Walk
from sdstream_daemon.labels.ledger import Labelled, Ledger, Place
from sdstream_daemon.labels.stretches import Delays, Stretch
from sdstream_daemon.labels.tables import HELD, Given
from sdstream_daemon.storage.store import scalar

# Predictions with ids wait for a transaction, so one learns this many rows, or judges this many.
STEP, LOOK = 200, 512
STEP_BYTES = 4 << 20
# Each label pays for a search through this many held rows, so that a long wait costs little.
ROWS_PER_LABEL = 16
SERVED_PRIOR = 100  # labels that the served probabilities are worth, as the classes' usual shares
MIN_LABELS = 20  # fewer labels than this count for less than the whole

# With nothing to mix them with, this many late rows may be learned together: a model spreads out
# a run of that length by itself. For each, this many rows must then come in turn before it may
# happen again, unasked or on request.
MAX_OVERDRAFT = 1000
REPAYMENT, REPAYMENT_ON_REQUEST = 200, 10
NEARLY_ALL = 0.99


def advance(ledger: Ledger, thorough: bool = False) -> int:
    """Take one step. `thorough` looks at everything, whatever that costs. Returns rows learned."""
    state = ledger.state
    state.busy, state.deferred = False, None
    if state.redo:
        ageing.redo_some(ledger)
        state.busy = True
        return 0
    if ledger.record.pause is not None:  # what is in the log by then is beyond a rollback's reach
        return 0
    ledger.codes(ledger.record.classes)
    is_due = thorough or ledger.clock.now >= state.due
    if is_due:
        state.due = math.inf
        ageing.settle(ledger)
    late = _held(ledger, state.cursor)
    in_turn = _move_cursor(ledger, is_due or state.n_unseen * ROWS_PER_LABEL >= state.n_searched)
    n_rows = _mix(ledger, in_turn, late)
    if not (state.busy or ledger.n_waiting) and state.cursor == state.last:
        n_rows += _overdraw(ledger, REPAYMENT)
    ageing.close(ledger)
    if is_due and not state.busy:
        ageing.purge(ledger)
    if is_due and state.busy:
        state.due = -math.inf
    return n_rows


def after_labels(ledger: Ledger, more: bool) -> None:
    """Take a step, unless `more` labels of the same batch follow. A batch is judged as a whole."""
    if more and ledger.state.n_unseen < MAX_BATCH_ROWS:
        ledger.state.deferred = ledger.clock.uptime
    else:
        advance(ledger)


def release(ledger: Ledger) -> int:
    """Take one step in learning what can safely be learned before its turn."""
    state = ledger.state
    if state.redo or ledger.record.pause is not None:
        return 0
    reached = int(ledger.figures["reached"].max(initial=0))
    n_missing = ledger.n_waiting - (state.last - reached) * (len(ledger.record.classes) > 1)
    is_whole = n_missing <= (1 - NEARLY_ALL) * (reached - state.cursor)
    early = _oldest(ledger, _held(ledger, state.last, state.cursor)) if is_whole else []
    if early and _n_lapsed(ledger, early) <= (1 - NEARLY_ALL) * (early[-1] - early[0]):
        return releasing.log_rows(ledger, early)
    if not ledger.figures["served"].any() and not ledger.state.n_learned:
        return 0  # nothing says what a fair mix of the classes would be
    return _mix(ledger, [], _held(ledger, state.last)) or _overdraw(ledger, REPAYMENT_ON_REQUEST)


def _n_lapsed(ledger: Ledger, keys: list[int]) -> int:
    """The events among these that expired without a label, and so no longer count as waiting."""
    first, last = keys[0], min(keys[-1], ledger.state.settled)
    query = "SELECT count(code) FROM labels WHERE key BETWEEN ? AND ?"
    return max(last - first + 1 - int(scalar(ledger.db, query, first, last)), 0)


def _step(ledger: Ledger) -> int:
    return min(max(STEP_BYTES // (ledger.state.row_bytes + 1), ROWS_PER_LABEL), STEP)


def _move_cursor(ledger: Ledger, may_search: bool) -> list[tuple[int, int]]:
    """Pass the next fair stretch. Returns the key and class of each row to learn in it."""
    state = ledger.state
    if state.is_expiring:
        _wait(ledger)
        return []
    if state.scout:
        _scout(ledger, state.scout)
        return []
    is_known = state.frontier > state.cursor
    most = _step(ledger) if is_known else LOOK if may_search else ROWS_PER_LABEL
    stretch = Stretch(ledger, state.cursor, state.walked.key, most)
    verdicts = stretch.walk(walked := ledger.walk_from(state.walked))
    n_passed = max(stretch.n_fair(verdicts), int((stretch.keys <= state.frontier).sum()))
    is_blocked = n_passed < len(stretch.keys)
    state.missing = _missing(walked) if is_blocked else None
    state.provisional = stretch.provisional if is_blocked else 0.0
    if may_search or stretch.is_last:
        state.n_unseen, state.n_searched = 0, len(stretch.keys) - n_passed
    if n_passed > _step(ledger):
        state.frontier = max(state.frontier, int(stretch.keys[n_passed - 1]))
        state.busy, state.n_searched = True, 0
        return _pass(ledger, stretch, verdicts[: _step(ledger)])
    in_turn = _pass(ledger, stretch, verdicts[:n_passed]) if n_passed else []
    if not is_blocked:
        state.cursor = max(state.cursor, min(stretch.end, state.settled))
    if stretch.is_last:
        if is_blocked:
            _wait(ledger)
    elif is_known or 2 * n_passed >= len(stretch.keys):  # the next step may well get further
        state.busy, state.n_searched = True, 0
    elif may_search:
        state.scout, state.busy = Place(int(stretch.keys[-1]), walked.tobytes()), True
    return in_turn


def _scout(ledger: Ledger, place: Place) -> None:
    """Look further for the end of a fair stretch, without moving the cursor."""
    state = ledger.state
    stretch = Stretch(ledger, place.key, place.key, LOOK)
    verdicts = stretch.walk(walked := ledger.walk_from(place))
    state.scout, state.busy = None, True
    state.n_searched += len(stretch.keys)
    if n_fair := stretch.n_fair(verdicts):
        state.frontier = int(stretch.keys[n_fair - 1])
    elif stretch.is_last:
        state.busy = False
        _wait(ledger)
    else:
        state.scout = Place(stretch.end, walked.tobytes())


def _wait(ledger: Ledger) -> None:
    """No more is fair for now. Let the oldest held rows expire, and look again later."""
    state = ledger.state
    passed, state.is_expiring = ageing.expire_held(ledger)
    state.busy |= state.is_expiring
    if passed > state.cursor:
        stretch = Stretch(ledger, state.cursor, state.walked.key, ageing.STEP, passed)
        if len(stretch.keys):  # the debts go on, so that the next rows are not taken for fair
            walked = ledger.walk_from(state.walked)
            stretch.walk(walked)
            state.walked = Place(int(stretch.keys[-1]), walked.tobytes())
        state.cursor = passed


def _missing(walked: Walk) -> tuple[int, ...]:
    debts = walked["debt"]
    return tuple(c for c in np.argsort(-debts)[:10].tolist() if debts[c] > fairness.LIMIT)


def _pass(ledger: Ledger, stretch: Stretch, verdicts: NDArray[np.int8]) -> list[tuple[int, int]]:
    """Move the cursor over leading rows. Those in an unfair part stay held, as late rows."""
    state, n_rows = ledger.state, len(verdicts)
    stretch.walk(walked := ledger.walk_from(state.walked), n_rows)
    keys, codes = stretch.keys[:n_rows].tolist(), stretch.codes[:n_rows].tolist()
    state.walked, state.cursor = Place(keys[-1], walked.tobytes()), keys[-1]
    rows = list(zip(keys, codes, stretch.states, verdicts.tolist(), strict=False))
    if unlabelled := [(key, code, -1) for key, code, was, _ in rows if not was]:
        events.announce(ledger, unlabelled)
        outcomes = ledger.outcomes([key for key, _, _ in unlabelled])
        for key, code, _ in unlabelled:
            event = outcomes.setdefault(key, Labelled.read(None, None, None))
            event.outcome.given.append(Given(ledger.tx.position, code, 1, ledger.clock.shown, True))
        ledger.put(outcomes)
    in_turn = [
        (key, code)
        for key, code, was, verdict in rows
        if (was or HELD) & HELD and verdict != UNFAIR
    ]
    state.busy |= bool((verdicts == UNFAIR).any())
    events.note_shares(ledger, "in_turn", [code for _, code in in_turn])
    wait = state.last - state.progress_event
    state.usual_wait = max(wait, state.usual_wait - wait / 10)
    state.progress_time, state.progress_event, state.n_given = ledger.clock.now, state.last, 0
    state.overdraft = state.overdraft[0], state.overdraft[1] + len(in_turn)
    return in_turn


def _held(ledger: Ledger, last: int, after: int = 0) -> dict[int, list[int]]:
    """For each class, the first of its held rows between two events."""
    codes = np.flatnonzero(ledger.figures["n_held"]).tolist()
    query = f"""SELECT key FROM labels INDEXED BY held_labels
        WHERE state & {HELD} AND code = ? AND key > ? AND key <= ? ORDER BY key LIMIT ?"""
    bounds = after or ledger.start, last, _share_of_step(ledger)
    found = {code: ledger.db.execute(query, (code, *bounds)).fetchall() for code in codes}
    return {code: [key for (key,) in rows] for code, rows in found.items() if rows}


def _share_of_step(ledger: Ledger) -> int:
    n_classes = int(np.count_nonzero(ledger.figures["n_held"]))
    return max(_step(ledger) // max(n_classes, 1), ROWS_PER_LABEL)


def _oldest(ledger: Ledger, held: dict[int, list[int]]) -> list[int]:
    """These held rows in event order, as far as no other can come between them."""
    most = _share_of_step(ledger)
    last = min((keys[-1] for keys in held.values() if len(keys) == most), default=math.inf)
    return sorted(key for keys in held.values() for key in keys if key <= last)


def _mix(ledger: Ledger, in_turn: list[tuple[int, int]], late: dict[int, list[int]]) -> int:
    """Learn the rows in turn, with as many of the late ones as fit among them."""
    if not (in_turn or late):
        return 0
    figures = ledger.figures
    usual = figures["in_turn"] + SERVED_PRIOR * figures["served"] / (figures["served"].sum() or 1)
    if late:  # a slow class's late labels may be all of its rows, beside a sample of the others
        usual += figures["late"] * ~Delays(ledger).is_slow
    order = mixing.mix(in_turn, late, usual / max(usual.sum(), MIN_LABELS), figures["used"])
    if len(order) - len(in_turn) >= _share_of_step(ledger):
        ledger.state.busy = True
    return releasing.log_rows(ledger, order, {key for key, _ in in_turn})


def _overdraw(ledger: Ledger, repayment: int) -> int:
    """Learn late rows that have nothing to be mixed with, if that has not been done lately."""
    state = ledger.state
    owed, n_since = state.overdraft
    if n_since >= repayment * owed:
        owed = 0
    elif n_since:
        return 0
    if not ledger.n_held or owed >= MAX_OVERDRAFT:
        return 0
    if keys := _oldest(ledger, _held(ledger, state.cursor))[: MAX_OVERDRAFT - owed]:
        state.overdraft, state.busy = (owed + len(keys), 0), True
    return releasing.log_rows(ledger, keys)
