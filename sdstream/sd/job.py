"""A job has two halves: it grows new rectangles, and it rehearses the settled votes.

Either may run on another thread. Each reads only rows that had arrived when the job was posted,
and nothing that the other writes, so the result does not depend on when or where they run.
"""

from typing import Any

import numpy as np

from sdstream.native.floats import LANES, softmax
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.rng import below, bits, uniform
from sdstream.native.state import F32, I64, U16, U64, F32x2, Float, State, U64x3, opened
from sdstream.native.threads import exchange
from sdstream.native.vectors import load, maximum, store, where_less
from sdstream.rectangles.bins import Bins
from sdstream.rectangles.grow import Sketch, grow, place
from sdstream.rectangles.handover import DONE, POSTED, RUNNING, is_posted_soon, wait
from sdstream.rectangles.index import Cover, add_rectangles, clear, find_cover
from sdstream.rectangles.ring import Ring, slot_of
from sdstream.rectangles.sample import Sample, index_word, put_row
from sdstream.rectangles.tallies import add_to_cover, sum_cover

NEGLIGIBLE = 0.005  # an error that is not worth correcting
RECENT_ROWS = 1_024  # over which a new rectangle's classes are counted
YOUNG_ROWS = 512  # of a concept, after which the extra work on it has halved

LEAST_CHANCE, CHANCE_PER_MISS = 0.05, 1.5  # of a drawn row to enter the sample
SAMPLE_DRAWS, ANCHOR_DRAWS = 9, 6
# On a new or bursty stream, these shares of the draws are of the latest rows.
SAMPLE_RECENCY, REHEARSAL_RECENCY, LATEST_ROWS = 0.5, 0.2, 256

FEW_ROWS = 200  # in a sample, up to which a rectangle may hold its anchor alone
EVICTION_DRAWS = 8

RATE = 0.15  # AdaGrad's, of the settled votes
FIRST_ERRORS = 0.8
# Rehearsal is this many times more for a new concept, which has much to learn, and for a still one,
# which can use the time that growth leaves.
YOUNG_REHEARSAL, STILL_REHEARSAL = 3, 1
LEAST_CURVATURE, LEAST_SETTLED_CURVATURE = 0.1, 0.02


class Job(State):
    status: I64  # of growth
    rehearsal_status: I64
    has_worker: int
    bins: Bins
    ring: Ring
    indexes: U64x3  # the learner reads one while the job writes the other
    live: int
    # What to do
    start: int  # the round's rows
    end: int
    oldest: int
    volatility: float  # see `change.volatility`
    began: int  # the first row of the present concept
    n_classes: int
    capacity: int  # the classes that tables have room for
    growth: float  # these three are explained in `Size`
    rehearsals: int
    early_growth: int
    penalty: float  # on the settled votes' squares, as in ridge regression
    # What lasts from job to job
    rng: U64
    rehearsal_rng: U64
    strengths: F32  # per rectangle, its squared settled votes as of the last round
    settled: F32x2  # per rectangle: a vote per class, its rate, and squared errors times that rate
    rates: F32
    errors: F32  # per rectangle, the sum of squared errors that it has been corrected for
    born: I64  # the row count at which each rectangle was grown
    n_live: int
    n_installed: int  # `n_live` before this job
    n_grown: int
    sample: Sample
    recent: Sample
    counted: int  # `recent` is up to date with this many rows
    # The result, beside the index and the settled votes
    new_slots: U16
    new_counts: F32x2
    n_new: int
    # Room to work in
    fresh: U64
    sketch: Sketch
    cover: Cover
    sums: F32
    step: F32


@tight
def finish(job: Job, is_worker: bool) -> None:
    """Do here each half that no other thread has taken, and return when both are done.

    A worker starts with growth and the learner with rehearsal, whose index is in its cache.
    """
    for turn in range(2):
        if turn != is_worker:
            if exchange(job.status, POSTED, RUNNING):
                _draw_sample(job)
                _follow_recent(job)
                _grow_many(job)
                exchange(job.status, RUNNING, DONE)
        elif exchange(job.rehearsal_status, POSTED, RUNNING):
            _rehearse(job)
            exchange(job.rehearsal_status, RUNNING, DONE)
    wait(job.status)
    wait(job.rehearsal_status)


@kernel
def work(address: int, leave: I64, patience: int) -> None:
    job = opened(Job, address)
    while True:
        finish(job, True)
        if not is_posted_soon(job.status, leave, patience):
            return


@inline
def _youth(job: Job) -> float:
    """From 1 toward 0 as a concept ages. Work pays best early, and costs little then."""
    return YOUNG_ROWS / (YOUNG_ROWS + job.end - job.began)


@inline
def _draw_row(job: Job, word: np.uint64, n_last: int, odds: float) -> int:
    """With the given odds one of the last rows, and else any. It uses the top 48 random bits."""
    held, coin = job.end - job.oldest, np.int64(word >> np.uint64(16)) & 0xFFFF
    span = held - (coin < odds * 0x10000) * max(held - n_last, 0)
    return int(job.end - 1 - (np.int64(word >> np.uint64(32)) * span >> 32))


@tight
def _draw_sample(job: Job) -> None:
    """Rows that the model got wrong are the likeliest to be drawn."""
    ring, sample, size = job.ring, job.sample, len(job.sample.classes)
    held = job.end - job.oldest
    for block in range(size // 64):
        n = min(max(held - 64 * block, 0), 64)
        for i in range(64 * block, 64 * block + n):
            row = job.oldest + i
            for _ in range(SAMPLE_DRAWS if held > size else 0):
                word = bits(job.rng)
                row = _draw_row(job, word, RECENT_ROWS, SAMPLE_RECENCY * job.volatility)
                slot = slot_of(ring, row)
                chance = (LEAST_CHANCE + CHANCE_PER_MISS * ring.misses[slot]) * ring.weights[slot]
                if np.int64(word) & 0xFFFF < chance * 0x10000:
                    break
            put_row(sample, i, ring, row)
        index_word(sample, job.bins, block, n)


@tight
def _follow_recent(job: Job) -> None:
    n_words = job.recent.table.shape[1]
    last = (job.end - 1) // 64
    for block in range(max(job.counted // 64, last - n_words + 1), last + 1):
        word, n = block % n_words, min(job.end - 64 * block, 64)
        for i in range(n):
            put_row(job.recent, 64 * word + i, job.ring, 64 * block + i)
        index_word(job.recent, job.bins, word, n)
    job.counted = job.end


@tight
def _grow_many(job: Job) -> None:
    sample, recent, sketch, rng = job.sample, job.recent, job.sketch, job.rng
    n_rows = min(job.end - job.oldest, len(sample.classes))
    old, new = job.indexes[job.live], job.indexes[1 - job.live]
    clear(new)
    for w in range(len(job.fresh)):
        job.fresh[w] = 0
    pace = job.growth * (job.volatility + job.early_growth * _youth(job))
    job.n_new = 0
    for _ in range(min(int(pace * (job.end - job.start)) + 1, len(job.new_slots))):
        anchor = 0
        for _ in range(ANCHOR_DRAWS):
            anchor = below(rng, n_rows)
            if uniform(rng) < sample.misses[anchor]:
                break
        else:
            continue  # the model misses little, so it needs few new rectangles
        grow(sketch, sample, job.bins, anchor, 2 if n_rows > FEW_ROWS else 1, rng)
        slot = _free_slot(job) if sketch.n_features else 0
        if slot == 0:
            continue
        job.fresh[slot >> 6] |= np.uint64(1) << np.uint64(slot & 63)
        job.born[slot] = job.end
        counts = job.new_counts[job.n_new]
        for c in range(job.n_classes):
            counts[c] = 0
        for k in range(place(sketch, job.bins, new, slot, recent)):
            row = sketch.others[k]
            if job.end - 1 - ((job.end - 1 - row) & (RECENT_ROWS - 1)) >= job.oldest:
                counts[recent.classes[row]] += recent.weights[row]
        job.new_slots[job.n_new] = slot
        job.n_new += 1
    job.n_grown += job.n_new
    add_rectangles(job.bins, old, job.fresh, new)


@inline
def _free_slot(job: Job) -> int:
    """A vacant slot, or the least useful of a few. Slot 0 is the whole space, and means none."""
    if job.n_live < len(job.born):
        job.n_live += 1
        return job.n_live - 1
    least, chosen = np.inf, 0
    for _ in range(EVICTION_DRAWS):
        slot = 1 + below(job.rng, job.n_live - 1)
        age = job.end - job.born[slot]
        worth = job.strengths[slot] / np.sqrt(age + 1) + 1e9 * (age < RECENT_ROWS)  # not yet tried
        if age > 0 and worth < least:
            least, chosen = worth, slot
    return chosen


@inline
def set_rate(job: Job, slot: int) -> None:
    job.rates[slot] = np.float32(RATE) * np.sqrt(
        np.float32(job.volatility) / (job.errors[slot] + np.float32(FIRST_ERRORS))
    )
    job.settled[slot, job.capacity] = job.rates[slot]
    job.settled[slot, job.capacity + 1] = 0


@tight
def _rehearse(job: Job) -> None:
    """Stochastic gradient descent on the remembered rows' log loss, plus the penalty."""
    ring, cover, n, sums, step = job.ring, job.cover, job.n_classes, job.sums, job.step
    index, rng, first = job.indexes[job.live], job.rehearsal_rng, max(job.start, job.oldest)
    effort = 1 + YOUNG_REHEARSAL * _youth(job) + STILL_REHEARSAL * (1 - job.volatility)
    turns, recency = 1 + int(job.rehearsals * effort), REHEARSAL_RECENCY * job.volatility
    for new_row in range(first, job.end):
        for turn in range(turns):
            row = _draw_row(job, bits(rng), LATEST_ROWS, recency) if turn else new_row
            slot = slot_of(ring, row)
            find_cover(job.bins, index, ring.bins, int(np.int64(slot)), cover)
            sum_cover(job.settled, cover, sums)
            softmax(sums, 0, n, step)
            y, weight, mass = ring.classes[slot], ring.weights[slot], sums[job.capacity]
            error = correction(step, n, y, weight, np.float32(1), mass, LEAST_SETTLED_CURVATURE)
            if error > NEGLIGIBLE:
                step[job.capacity], step[job.capacity + 1] = 0, weight * error * error
                add_to_cover(job.settled, cover, job.rates, step)
    passes = turns * max(job.end - first, 0) / max(job.end - job.oldest, 1)
    _shrink(job, job.penalty * passes)


@inline
def _shrink(job: Job, penalty: float) -> None:
    """Apply the job's share of the penalty, which spares the whole space, and renew the rates.

    Rates stay fixed during a job, which keeps square roots out of the loop over a cover.
    """
    settled, n = job.settled, job.n_classes
    for slot in range(job.n_installed):
        rate = job.rates[slot]
        job.errors[slot] += settled[slot, job.capacity + 1] / rate
        kept = np.float32(1) / (np.float32(1) + rate * np.float32(penalty * (slot > 0)))
        for here in range(slot * settled.shape[1], slot * settled.shape[1] + n, 4):
            store(settled, here, flushed(load(settled, here, 4) * kept))
        set_rate(job, slot)


@inline
def flushed(vector: Any) -> Any:
    """What would become a subnormal number, which is slow, becomes zero."""
    return where_less(maximum(vector, 0.0 - vector), 1e-25, 0.0, vector)


@tight
def correction(
    p: F32, n: int, y: int, weight: Float, rate: Float, mass: Float, least: float = LEAST_CURVATURE
) -> float:
    """Turn the probabilities `p` into a step toward class y, and return their error on it.

    The step is observed minus expected counts, damped so that a total `mass` of gains moving at
    this rate does not overshoot where the loss curves by at `least` so much.
    """
    error = np.float32(1) - p[y]
    curve = max(error * (np.float32(1) - error), np.float32(least))
    scale = rate * weight / (np.float32(1) + rate * mass * weight * curve)
    for c in range(0, n, LANES):
        part = load(p, c, LANES)
        store(p, c, where_less(part, 1e-4, 0.0, part * -scale))
    p[y] = error * scale
    return float(error)
