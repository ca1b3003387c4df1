"""All that is learned at once from each labelled row, and the rounds that hand rows to the job."""

import numpy as np

from sdstream.native.bits import cell_bits
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.rng import scrambled
from sdstream.native.state import opened
from sdstream.native.threads import exchange
from sdstream.rectangles.handover import DONE, IDLE, POSTED
from sdstream.rectangles.ring import Ring, slot_of
from sdstream.sd.answers import Learner, Rows, answer, read, read_row, take_row, write_answer
from sdstream.sd.ballot import VOTES, learn_votes
from sdstream.sd.change import has_changed, volatility
from sdstream.sd.core import NO_CLASS, Reading
from sdstream.sd.job import finish, set_rate
from sdstream.sd.mix import (
    AGEING,
    DELAY_MEMORY,
    FIRST_AGE,
    MOST_RECENT,
    calibrate,
    rows_late,
    tune,
    tune_on_served,
)
from sdstream.sd.runs import count_row, is_in_run, variety
from sdstream.sd.unknown import count_gaps
from sdstream.sd.votes.neighbours import Neighbours, remember
from sdstream.sd.votes.rectangles import fade, install
from sdstream.sd.votes.sparse import Sparse, SparseRoom, is_cramped

# What `learn` may need of Python, as bits of `Learner.needs`.
NEW_ROUND, ROOM, HOLD, RELEASE = 1, 2, 4, 8
FINISHED = -1

MANY_CORRECTIONS = 4  # in a row, from which there are no ordinary rows to balance them
CORRECTIONS_TUNED = 128  # in a row, at which one counts for half in the mix
AMPLE_VARIETY = 1 / 8
RARE_PENALTY = 4.0  # the least, where a class has too few rows to steer the penalty by
REFRESHED = 16  # old rows that are then learned again for each
KEPT_SETTLED = 0.3  # of the settled votes, after a change of concept
RECUT_AFTER_CHANGE = 512  # rows
ROWS_PER_ROUND_ROW = 32  # a round is one row longer for each this many rows of the concept

NEIGHBOURS, SPARSE = VOTES.index(Neighbours), VOTES.index(Sparse)


@kernel
def learn(address: int, rows_address: int, start: int, asked_address: int) -> int:
    """Learn the rows from `start`, and answer the asked ones, if any, as their turns come.

    Returns `FINISHED`, or else the row to go on from once Python has met `Learner.needs`.
    """
    model, rows = opened(Learner, address), opened(Rows, rows_address)
    reading, core, asked = model.reading, model.core, opened(Rows, asked_address)
    for i in range(start, len(rows.cells) + 1):
        while asked_address and asked.n_answered < len(asked.arrived):
            if asked.arrived[asked.n_answered] > i:
                break
            answer(model, reading, asked, asked.n_answered)
            asked.n_answered += 1
        if i == len(rows.cells):
            break
        if not _is_read(reading, rows, i):
            read_row(model, reading, rows, i)
        if is_cramped(model.sparse, opened(SparseRoom, reading.rooms[SPARSE]), core):
            model.needs = ROOM
            return i
        if len(rows.out):
            write_answer(model, reading, rows.out, i)
            if not reading.is_current:
                read_row(model, reading, rows, i)
        reading.is_current, model.needs = 0, _take_label(model, rows, i)
        if core.ring.rows >= model.round_end:
            finish(core.job, False)
            is_recut_due = core.ring.rows >= model.next_recut
            _next_round(model, not is_recut_due)
            if is_recut_due or (model.wants_worker and not core.job.has_worker):
                model.needs |= NEW_ROUND
        if model.needs:
            return i + 1
    return FINISHED


@inline
def _is_read(reading: Reading, rows: Rows, i: int) -> bool:
    """Usually a row is predicted and then learned."""
    is_read, cells = reading.is_current != 0, rows.cells
    for f in range(cells.shape[1] if is_read else 0):
        is_read &= cell_bits(cells[i, f]) == cell_bits(reading.cells[0, f])
    return is_read


@tight
def _take_label(model: Learner, rows: Rows, i: int) -> int:
    """Learn the row that was read, unless it is to be held. Returns what is needed of Python."""
    reading, core, mix, runs, y = model.reading, model.core, model.mix, model.runs, rows.classes[i]
    reading.label, reading.weight = y, rows.weights[i]
    reading.replaced = old = rows.replaced[i] if len(rows.replaced) else NO_CLASS
    model.n_corrections = model.n_corrections + 1 if old != NO_CLASS else 0
    is_in_place = model.n_corrections >= MANY_CORRECTIONS
    if not (rows.is_released or is_in_place):
        if is_in_run(runs, y) and old == NO_CLASS:
            return HOLD
        count_row(runs, y)
    is_found = old != NO_CLASS and _take_back(model, is_in_place)
    if old != NO_CLASS and not is_found and (is_in_place or runs.n_held):
        return HOLD  # the row itself may be among those that are held

    delay = rows_late(rows.served[i], core.n_classes, core.ring.rows) if len(rows.served) else 0
    mix.delay += (delay - mix.delay) / DELAY_MEMORY
    mix.most_recent = MOST_RECENT * _diversity(model)
    mix.forgetting = AGEING / (core.ring.rows + FIRST_AGE)
    calibrate(mix, reading)
    # In a long block of corrections each counts for less, since no ordinary row balances it.
    weight = reading.weight / (1 + model.n_corrections / CORRECTIONS_TUNED)
    if delay:
        tune_on_served(mix, rows.served[i], y, weight)
    elif old == NO_CLASS:
        tune(mix, reading.scores, reading.p, core.n_classes, y, weight)
    if not is_in_place:
        _append(model)
    if is_in_place:
        _refresh(model)
    return RELEASE * (runs.due >= 1 and not rows.is_released)


@inline
def _diversity(model: Learner) -> float:
    """1 on most streams, and toward 0 where all classes but one are rare and come singly."""
    return min(variety(model.runs) / AMPLE_VARIETY, 1.0)


@inline
def _append(model: Learner) -> None:
    reading, core, ring, unknown = model.reading, model.core, model.core.ring, model.unknown
    slot, raw = slot_of(ring, ring.rows), np.uint64(ring.rows & (len(ring.cells) - 1))
    cells = reading.cells
    for f in range(cells.shape[1]):
        ring.bins[slot, f] = reading.row[0, f]
    for f in range(cells.shape[1]):
        ring.cells[raw, f] = cells[0, f]
    ring.classes[slot], ring.weights[slot] = reading.label, reading.weight
    ring.misses[slot] = np.float32(1) - reading.p[reading.label]
    ring.rows += 1
    if reading.n_unknown:
        count_gaps(unknown, reading.row)
    _learn_votes(model)
    if has_changed(core.watch, ring):
        ring.oldest, model.round_end = max(ring.oldest, core.watch.began), ring.rows


@tight
def _learn_votes(model: Learner) -> None:
    learn_votes(model.core, model.reading)


@tight
def _take_back(model: Learner, is_in_place: bool) -> bool:
    """Drop a corrected row from the ring, or relabel it. Returns whether it is there."""
    reading, core, ring = model.reading, model.core, model.core.ring
    row = _remembered(ring, reading)
    if row < 0:
        return False
    finish(core.job, False)  # it reads the ring
    slot, core.job.counted = slot_of(ring, row), 0
    ring.classes[slot] = reading.label if is_in_place else reading.replaced
    ring.weights[slot], ring.misses[slot] = reading.weight * is_in_place, is_in_place
    remember(opened(Neighbours, core.votes[NEIGHBOURS]), core, row)
    return True


@inline
def _remembered(ring: Ring, reading: Reading) -> int:
    """The latest row of the replaced class like the one read. Recuts may have moved its bins."""
    found, least, width = -1, 2 + ring.bins.shape[1] // 2, ring.bins.shape[1]
    for row in range(ring.rows - 1, ring.oldest - 1, -1):
        slot, distance = slot_of(ring, row), 0
        if ring.classes[slot] == reading.replaced and ring.weights[slot] > 0:
            for f in range(width):
                distance += (np.int64(ring.bins[slot, f]) - reading.row[0, f]) ** 2
                if distance >= least:
                    break
            if distance == 0:
                return row
            if distance < least:
                found, least = row, distance
    return found


@tight
def _refresh(model: Learner) -> None:
    """Learn some remembered rows again, so that the fast votes come to agree with the ring."""
    reading, ring, pairs = model.reading, model.core.ring, model.core.pairs
    span = min(len(ring.cells), ring.rows - ring.oldest)
    for k in range(REFRESHED):
        draw = scrambled(np.uint64((ring.rows << 20) + REFRESHED * model.n_corrections + k))
        row = int(ring.rows - 1 - (np.int64(draw >> np.uint64(32)) * span >> 32))
        weight = ring.weights[slot_of(ring, row)]
        if weight > 0:
            take_row(
                reading, ring.cells, row & (len(ring.cells) - 1), ring.cells.shape[1] - len(pairs)
            )
            reading.label, reading.weight = ring.classes[slot_of(ring, row)], weight
            reading.replaced, reading.is_old = NO_CLASS, 1
            read(model, reading)
            calibrate(model.mix, reading)
            _learn_votes(model)
    model.n_refreshed += REFRESHED
    model.round_end = max(model.round_end - REFRESHED, ring.rows)


@tight
def _next_round(model: Learner, is_posted: bool) -> None:
    """Take over the finished job's result, if there is one, and perhaps post the next job."""
    core, job = model.core, model.core.job
    n_live, is_installed = job.n_live, exchange(job.status, DONE, IDLE)
    is_new, n_refreshed = is_installed and job.began != core.watch.began, model.n_refreshed
    if is_installed:
        job.rehearsal_status[0], job.n_installed = IDLE, n_live
        job.live, model.reading.is_current = 1 - job.live, 0
        if is_new:
            _start_over(model)
        for k in range(job.n_new):
            slot = job.new_slots[k]
            job.errors[slot] = 0
            set_rate(job, slot)
            for c in range(core.n_classes):
                job.settled[slot, c] = 0
        install(model.rectangles, job)
    if is_posted:  # as early as can be, since the worker is waiting
        _post(model)
    if is_installed:
        n_rows, model.faded = core.ring.rows - model.faded, core.ring.rows
        fade(model.rectangles, n_live, n_rows + n_refreshed, is_new)


@inline
def _start_over(model: Learner) -> None:
    """After a change of concept, trust the settled votes less and let them move fast again."""
    core, job = model.core, model.core.job
    job.began = core.watch.began
    model.next_recut = min(model.next_recut, core.ring.rows + RECUT_AFTER_CHANGE)
    for slot in range(job.n_live):
        job.errors[slot] = 0
        for c in range(core.n_classes):
            job.settled[slot, c] *= KEPT_SETTLED


@tight
def _post(model: Learner) -> None:
    job, ring = model.core.job, model.core.ring
    length = min(model.longest_round, 1 + (ring.rows - job.began) // ROWS_PER_ROUND_ROW)
    model.round_end = min(ring.rows + length, model.next_recut)
    # The next round's rows will overwrite the oldest while the job runs.
    ring.oldest = max(ring.oldest, model.round_end - len(ring.classes))
    job.start, job.end = max(job.end - model.n_refreshed, 0), ring.rows
    job.oldest, model.n_refreshed = ring.oldest, 0
    job.volatility = volatility(model.core.watch, ring.rows)
    job.penalty = max(model.rectangles.penalty, RARE_PENALTY * (1 - _diversity(model)))
    exchange(job.rehearsal_status, IDLE, POSTED)
    exchange(job.status, IDLE, POSTED)


@kernel
def next_round(address: int, is_posted: bool) -> None:
    _next_round(opened(Learner, address), is_posted)
