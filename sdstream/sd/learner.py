"""Predicting, and all that is learned at once from each labelled row."""

import numpy as np

from sdstream.native.bits import cell_bits, popcount
from sdstream.native.floats import LANES, leading, log, softmax
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import F32, F64, I32, F32x2, F64x2, Float, I32x2, State, U8x2, opened
from sdstream.native.threads import exchange
from sdstream.native.vectors import (
    largest,
    less,
    load,
    maximum,
    positions,
    store,
    total,
    where_less,
    zeros,
)
from sdstream.rectangles.bins import Bins, bin_row
from sdstream.rectangles.handover import DONE, IDLE, POSTED
from sdstream.rectangles.index import Cover, find_cover
from sdstream.rectangles.ring import Ring, slot_of
from sdstream.rectangles.tallies import add_to_cover, sum_cover
from sdstream.sd.change import Watch, has_changed, unrest
from sdstream.sd.job import NEGLIGIBLE, Job, correction, finish, set_rate
from sdstream.sd.mix import (
    COUNTS,
    LINEAR,
    N_NEIGHBOUR_VOTES,
    N_VOTES,
    RECENT,
    SETTLED,
    Mix,
    calibrate,
    combine,
    tune,
)
from sdstream.sd.pairs import derive
from sdstream.sd.votes.linear import Linear, Terms, linear_vote, move, squared_length
from sdstream.sd.votes.neighbours import Search, Window, neighbour_votes, remember

COUNT_FLOOR = 0.01  # shared among the classes, before the count vote's log
COUNT_FADE = 0.9995  # per row
RECENT_FADE = 0.996
RECENT_RATE = 8


class Rows(State):
    """A call's arrays. Those of a single row are bound once, which saves a microsecond a row."""

    cells: F64x2
    classes: I32
    weights: F64
    out: F64x2


class Reading(State):
    """What the model makes of one row."""

    cells: F64x2
    row: U8x2
    cover: Cover
    sums: F32  # of the cover's rows of `Learner.votes`
    terms: Terms
    scores: F32  # a padded row of classes per vote, then the mix, then room to work in
    p: F32
    search: Search
    margin: float  # neighbours are asked only if a class is this near the best one's score
    is_current: int  # nothing was learned since `cells` was read


class Learner(State):
    bins: Bins
    ring: Ring
    job: Job
    window: Window
    linear: Linear
    mix: Mix
    watch: Watch
    pairs: I32x2
    reading: Reading
    n_classes: int
    # Per rectangle, side by side so that one pass sums them: class counts times `count_gains`,
    # recent corrections, the rectangle's gain, and settled corrections.
    votes: F32x2
    gains: F32  # 1 / sqrt(count + 2), as of the last round
    count_gains: F32  # gains ** 4
    step: F32
    p: F32
    longest_round: int
    round_end: int
    faded: int  # the row count when counts last faded
    next_recut: int
    wants_worker: int
    n_recuts: int


@tight
def read(model: Learner, reading: Reading, cells: F64x2, i: int) -> None:
    n, sums, scores = model.n_classes, reading.sums, reading.scores
    stride = len(reading.p)
    for f in range(cells.shape[1]):
        reading.cells[0, f] = cells[i, f]
    derive(model.pairs, reading.cells, 0)
    bin_row(model.bins, reading.cells, 0, reading.row, 0)
    find_cover(model.bins, model.job.indexes[model.job.live], reading.row, 0, reading.cover)
    sum_cover(model.votes, reading.cover, sums)

    counted = zeros(np.float32, LANES)
    for c in range(0, n, LANES):
        counted += leading(load(sums, c, LANES), n - c, 0.0)
    scale = np.float32(1) / (total(counted) + np.float32(1e-30))
    for c in range(0, n, LANES):
        shares = leading(load(sums, c, LANES), n - c, 0.0) * scale
        store(scores, COUNTS * stride + c, log(shares + COUNT_FLOOR / n))
        store(scores, RECENT * stride + c, load(sums, n + c, LANES))
        store(scores, SETTLED * stride + c, load(sums, 2 * n + 1 + c, LANES))
    linear_vote(
        model.linear, model.bins, reading.cells, reading.row, reading.terms, scores, LINEAR * stride
    )
    for c in range(0, N_NEIGHBOUR_VOTES * stride, LANES):
        store(scores, c, zeros(np.float32, LANES))
    combine(model.mix, scores, stride)
    if len(model.window.tiles) and _is_close(scores, N_VOTES * stride, n, reading.margin):
        neighbour_votes(
            model.window, model.bins, model.ring, reading.row, reading.search, scores, n
        )
        combine(model.mix, scores, stride)
    softmax(scores, N_VOTES * stride, n, reading.p)


@inline
def _is_close(scores: F32, start: int, n: int, margin: float) -> bool:
    top = np.float32(-np.inf)
    for c in range(0, n, LANES):
        top = max(top, largest(leading(load(scores, start + c, LANES), n - c, -1e30)))
    rivals = 0
    for c in range(0, n, LANES):
        rivals += popcount(
            less(top - margin, leading(load(scores, start + c, LANES), n - c, -1e30))
        )
    return rivals > 1


@tight
def _answer(reading: Reading, out: F64x2, i: int) -> None:
    mass = 0.0
    for c in range(out.shape[1]):
        mass += reading.p[c]
    for c in range(out.shape[1]):
        out[i, c] = reading.p[c] / mass


@kernel
def predict(address: int, reading_address: int, rows_address: int) -> None:
    cells, out = opened(Rows, rows_address).cells, opened(Rows, rows_address).out
    model, reading = opened(Learner, address), opened(Reading, reading_address)
    for i in range(len(cells)):
        read(model, reading, cells, i)
        _answer(reading, out, i)
    reading.is_current = len(cells) > 0


@kernel
def learn(address: int, rows_address: int, start: int) -> int:
    """Learn the rows from `start`, and return 0.

    Where Python is needed, to recut or to call a worker, stop and return the next row's number.
    """
    model, rows = opened(Learner, address), opened(Rows, rows_address)
    reading, ring, cells, out = model.reading, model.ring, rows.cells, rows.out
    for i in range(start, len(cells)):
        is_read = reading.is_current != 0
        for f in range(cells.shape[1] if is_read else 0):
            is_read &= cell_bits(cells[i, f]) == cell_bits(reading.cells[0, f])
        if not is_read:
            read(model, reading, cells, i)
        reading.is_current = 0
        if len(out):
            _answer(reading, out, i)
        _update(model, rows.classes[i], np.float32(rows.weights[i]))
        if ring.rows >= model.round_end:
            finish(model.job, False)
            _next_round(model, ring.rows < model.next_recut)
            if ring.rows >= model.next_recut or (model.wants_worker and not model.job.has_worker):
                return i + 1
    return 0


@tight
def _update(model: Learner, y: int, weight: Float) -> None:
    reading, ring, n, step, p = model.reading, model.ring, model.n_classes, model.step, model.p
    scores, stride = reading.scores, len(reading.p)
    miss = np.float32(1) - reading.p[y]

    slot, raw = slot_of(ring, ring.rows), np.uint64(ring.rows & (len(ring.cells) - 1))
    cells = reading.cells
    for f in range(cells.shape[1]):
        ring.bins[slot, f] = reading.row[0, f]
    for f in range(cells.shape[1]):
        ring.cells[raw, f] = cells[0, f]
    ring.classes[slot], ring.weights[slot], ring.misses[slot] = y, weight, miss
    remember(model.window, model.bins, ring, ring.rows)
    ring.rows += 1

    calibrate(model.mix, reading.p, y, weight)
    if miss > NEGLIGIBLE / 50:
        tune(model.mix, scores, reading.p, n, y, weight)

    step[y] = weight
    add_to_cover(model.votes, reading.cover, model.count_gains, step)
    step[y] = 0

    softmax(scores, RECENT * stride, n, p)
    mass = reading.sums[2 * n]
    if correction(p, n, y, weight, np.float32(RECENT_RATE) / mass, mass) > NEGLIGIBLE:
        for c in range(0, n, LANES):
            store(step, n + c, load(p, c, LANES))
        add_to_cover(model.votes, reading.cover, model.gains, step)
        for c in range(0, n, LANES):
            store(step, n + c, zeros(np.float32, LANES))

    softmax(scores, LINEAR * stride, n, p)
    length = np.float32(squared_length(reading.terms))
    rate = np.float32(0.05 + 4 / np.sqrt(ring.rows - model.watch.began)) / length
    if correction(p, n, y, weight, rate, length) > NEGLIGIBLE:
        move(model.linear, reading.terms, p)

    if has_changed(model.watch, ring):
        ring.oldest, model.round_end = max(ring.oldest, model.watch.began), ring.rows


@tight
def _next_round(model: Learner, is_posted: bool) -> None:
    """Take over the finished job's result, if there is one, and perhaps post the next job."""
    job, votes, n = model.job, model.votes, model.n_classes
    n_live, is_installed = job.n_live, exchange(job.status, DONE, IDLE)
    is_new = is_installed and job.began != model.watch.began
    if is_installed:
        job.rehearsal_status[0], job.n_installed = IDLE, n_live
        job.live, model.reading.is_current = 1 - job.live, 0
        if is_new:
            _start_over(model)
        for k in range(job.n_new):
            slot = job.new_slots[k]
            model.count_gains[slot], job.errors[slot] = 1, 0
            set_rate(job, slot)
            for c in range(n):
                votes[slot, c], votes[slot, n + c] = job.new_counts[k, c], 0
                job.settled[slot, c] = 0
        _copy_settled(job, votes, n)
    if is_posted:  # as early as can be, since the worker is waiting
        _post(model)
    if is_installed:
        rows, model.faded = model.ring.rows - model.faded, model.ring.rows
        _fade(model, n_live, 0.05 if is_new else COUNT_FADE**rows, RECENT_FADE**rows)


@inline
def _copy_settled(job: Job, votes: F32x2, n: int) -> None:
    settled, strengths = job.settled, job.strengths
    for slot in range(job.n_live):
        source, target = slot * settled.shape[1], slot * votes.shape[1] + 2 * n + 1
        last = load(settled, source + n - 1, 1)
        store(votes, target + n - 1, last)
        squares = zeros(np.float32, 2)
        for c in range(0, n - 1, 2):
            pair = load(settled, source + c, 2)
            store(votes, target + c, pair)
            squares += pair * pair
        strengths[slot] = total(squares) + total(last * last) * (n & 1)


@inline
def _fade(model: Learner, n_live: int, lasting: float, fresh: float) -> None:
    """Fade the counts and the recent corrections, and bring the gains up to date."""
    votes, gains, count_gains, n = model.votes, model.gains, model.count_gains, model.n_classes
    for slot in range(n_live):
        here, counted = slot * votes.shape[1], zeros(np.float32, 4)
        for c in range(0, n, 4):
            counted += where_less(positions(np.float32, 4), n - c, load(votes, here + c, 4), 0.0)
        unscale = np.float32(lasting) / count_gains[slot]
        inverse = np.float32(1) / (total(counted) * unscale + np.float32(2))
        gains[slot], count_gains[slot] = np.sqrt(inverse), inverse * inverse
        for c in range(0, 2 * n, LANES):
            column, row = positions(np.float32, LANES) + c, load(votes, here + c, LANES)
            faded = row * where_less(column, n, unscale * inverse * inverse, fresh)
            # What would become a subnormal number, which is slow, becomes zero.
            faded = where_less(maximum(faded, 0.0 - faded), 1e-25, 0.0, faded)
            store(votes, here + c, where_less(column, 2 * n, faded, row))
        votes[slot, 2 * n] = gains[slot]


@inline
def _start_over(model: Learner) -> None:
    """After a change of concept, trust the settled votes less and let them move fast again."""
    job = model.job
    job.began = model.watch.began
    model.next_recut = min(model.next_recut, model.ring.rows + 512)
    for slot in range(job.n_live):
        job.errors[slot] = 0
        for c in range(model.n_classes):
            job.settled[slot, c] *= 0.3


@tight
def _post(model: Learner) -> None:
    job, ring = model.job, model.ring
    length = min(model.longest_round, 1 + (ring.rows - job.began) // 32)
    model.round_end = min(ring.rows + length, model.next_recut)
    # The next round's rows will overwrite the oldest while the job runs.
    ring.oldest = max(ring.oldest, model.round_end - len(ring.classes))
    job.start, job.end, job.oldest = job.end, ring.rows, ring.oldest
    job.unrest = unrest(model.watch, ring.rows)
    exchange(job.rehearsal_status, IDLE, POSTED)
    exchange(job.status, IDLE, POSTED)


@kernel
def next_round(address: int, is_posted: bool) -> None:
    _next_round(opened(Learner, address), is_posted)
