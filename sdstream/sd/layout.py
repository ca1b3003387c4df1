"""Allocate a learner's arrays, and lay them out anew as its bins, columns and classes change.

All of this happens between jobs, at points fixed by the rows alone.
"""

import numpy as np

from sdstream.native.floats import LANES, padded
from sdstream.native.state import F64, I32, U64, aligned, enlarged
from sdstream.rectangles.bins import binned_rows, blank_bins
from sdstream.rectangles.grow import make_sketch
from sdstream.rectangles.index import BLOCK, make_cover, make_index, share_by_feature
from sdstream.rectangles.recut import kept_columns, move_cells, recut, sample_rows
from sdstream.rectangles.ring import Ring
from sdstream.rectangles.sample import make_sample
from sdstream.rectangles.tallies import table_width
from sdstream.sd.change import CHANCE_BURSTINESS, make_watch
from sdstream.sd.job import RECENT_ROWS, Job
from sdstream.sd.learner import Learner, Reading
from sdstream.sd.mix import FIRST_EVIDENCE, N_VOTES, make_mix
from sdstream.sd.pairs import choose_pairs, derive_all, kept_pairs
from sdstream.sd.sizes import Size
from sdstream.sd.votes.linear import Linear, Terms, carried
from sdstream.sd.votes.neighbours import choose_places, make_search, make_window

NEIGHBOUR_MARGIN = 4.5


def make_learner(size: Size, rng: U64) -> Learner:
    """A learner with no columns or classes, whose one rectangle is the whole space."""
    bins, ring = blank_bins(0), Ring(bins=binned_rows(0, 0))
    index = make_index(bins, np.zeros((0, 0), np.uint64), BLOCK, 1)
    job = Job(ring=ring, indexes=index[None], n_live=1, n_installed=1, unrest=1.0)
    # Each has a cache line of its own, since two threads write them.
    job.status, job.rehearsal_status = aligned((2, 8), np.int64)[:, :1]
    job.rng, job.rehearsal_rng = aligned((2, 8), np.uint64)[:, :1]
    job.rng[:], job.rehearsal_rng[:] = rng, ~rng
    job.growth, job.rehearsals, job.haste = size.growth, size.rehearsals, size.haste
    model = Learner(bins=bins, ring=ring, job=job, mix=make_mix(), watch=make_watch())
    model.pairs = np.zeros((0, 3), np.int32)
    model.linear = Linear(weights=np.zeros((1, 0), np.float32))
    model.longest_round, model.round_end, model.next_recut = size.round, 1, 1
    return model


def lay_out(model: Learner, size: Size, width: int, n_classes: int, cleared: list[int]) -> None:
    """Choose bins afresh and size every array. What the `cleared` columns held is forgotten."""
    ring, job, old = model.ring, model.job, model.bins
    if ring.rows >= model.next_recut:
        # Bins go stale where values drift, and such streams are bursty.
        longest = size.recut // (4 if model.watch.burstiness > CHANCE_BURSTINESS else 1)
        model.next_recut = ring.rows + min(max(2 * ring.rows, 1), longest)
    kept = _choose_columns(model, width, cleared)
    most_grown = int((1 + size.haste) * size.growth * model.next_recut) + model.next_recut
    n_slots = max(min(size.rectangles, padded(most_grown, BLOCK)), len(job.born))
    new = recut(
        ring,
        old,
        job.indexes[job.live],
        kept,
        n_live=job.n_live,
        n_slots=n_slots,
        most_rows=size.ring,
        number_bins=size.bins,
        wanted=max(model.next_recut, model.round_end),
    )
    ring.oldest = max(ring.oldest, model.round_end - len(ring.classes))
    model.bins = job.bins = new.bins
    job.indexes = aligned((2, *new.index.shape), np.uint64)
    job.indexes[job.live] = new.index
    model.linear = carried(model.linear, old, new, kept)
    resize_tables(model, n_slots, n_classes)
    places = choose_places(new.bins, model.linear, relevance(model))
    model.window = make_window(*places, new.bins, ring, size.window)
    make_room(model, size)


def relevance(model: Learner) -> F64:
    """For each column, the strength of the rectangles that test it."""
    job = model.job
    return share_by_feature(model.bins, job.indexes[job.live], job.strengths + np.float32(1e-9))


def _choose_columns(model: Learner, width: int, cleared: list[int]) -> I32:
    """Decide on the pairs, and move the ring's cells. Returns where each column was before."""
    ring, bins, old_pairs = model.ring, model.bins, model.pairs
    old_width = len(bins.numbers) - len(old_pairs)
    pairs = old_pairs[~np.isin(old_pairs[:, :2], cleared).any(axis=1)] if cleared else old_pairs
    if ring.rows >= 64 and not cleared:
        rows = np.unique(sample_rows(ring))
        usable = bins.dense[(bins.numbers[bins.dense] > 2) & (bins.dense < old_width)]
        sample, classes = ring.cells[rows % len(ring.cells)], ring.classes[rows % len(ring.classes)]
        pairs = choose_pairs(pairs, sample, classes, usable.astype(np.int64), model.n_recuts)
    model.pairs = pairs
    model.n_recuts += 1
    paired = kept_pairs(old_pairs, pairs, old_width)
    kept = np.concatenate([kept_columns(old_width, width, cleared), paired])
    move_cells(ring, kept, max(model.next_recut, model.round_end))
    derive_all(pairs, ring.cells)
    return kept


def resize_tables(model: Learner, n_slots: int, n: int) -> None:
    job, before = model.job, model.n_classes
    if (n_slots, n) != (len(job.born), before):
        votes = aligned((n_slots, table_width(max(3 * n + 1, LANES))), np.float32)
        settled = aligned((n_slots, table_width(n + 2)), np.float32)
        if old_slots := len(job.born):
            for old_start, start in (0, 0), (before, n), (2 * before + 1, 2 * n + 1):
                votes[:old_slots, start : start + before] = model.votes[:, old_start:][:, :before]
            settled[:old_slots, :before] = job.settled[:, :before]
        model.gains = enlarged(model.gains, (n_slots,), 0.5**0.5)
        model.count_gains = enlarged(model.count_gains, (n_slots,), 0.25)
        job.rates = enlarged(job.rates, (n_slots,), 0.4)
        job.strengths = enlarged(job.strengths, (n_slots,))
        job.errors, job.born = enlarged(job.errors, (n_slots,)), enlarged(job.born, (n_slots,))
        votes[:, 2 * n], settled[:, n] = model.gains, job.rates
        model.votes, job.settled = votes, settled
        model.n_classes = job.n_classes = n
        model.mix.offsets = enlarged(model.mix.offsets, (padded(n),))
        model.mix.evidence = enlarged(model.mix.evidence, (padded(n),), FIRST_EVIDENCE)
    model.linear.weights = enlarged(model.linear.weights, (len(model.linear.weights), padded(n)))


def make_room(model: Learner, size: Size) -> None:
    """Allocate what is never saved: room to work in, and what follows from the ring."""
    job, bins, n = model.job, model.bins, model.n_classes
    width, n_slots = len(bins.numbers), len(job.born)
    job.counted = 0
    needs = width, n_slots, n, len(model.window.features)
    if getattr(model, "room_for", None) != needs:
        model.room_for = needs  # type: ignore[attr-defined]
        model.reading = make_reading(model)
        model.step = aligned(model.votes.shape[1] + LANES, np.float32)
        model.p = aligned(padded(n), np.float32)
        job.sketch = make_sketch(max(size.sample, RECENT_ROWS), width)
        job.sketch.tries = size.tries
        job.cover, job.fresh = make_cover(n_slots, width), aligned(n_slots // 64, np.uint64)
        job.sums, job.step = (aligned(job.settled.shape[1] + LANES, np.float32) for _ in range(2))
        most_new = int(4 * size.growth * size.round) + 64
        job.new_slots = aligned(most_new, np.uint16)
        job.new_counts = aligned((most_new, n), np.float32)
    model.reading.is_current = 0
    job.sample, job.recent = make_sample(size.sample, bins, n), make_sample(RECENT_ROWS, bins, n)


def make_reading(model: Learner) -> Reading:
    width, stride = len(model.bins.numbers), padded(model.n_classes)
    return Reading(
        cells=aligned((1, width), np.float64),
        row=binned_rows(1, width),
        cover=make_cover(len(model.votes), width),
        sums=aligned(model.votes.shape[1] + LANES, np.float32),
        terms=Terms(lines=aligned(width + 1, np.int32), values=aligned(width + 1, np.float32)),
        margin=NEIGHBOUR_MARGIN,
        search=make_search(model.window),
        scores=aligned((N_VOTES + 1) * stride, np.float32),
        p=aligned(stride, np.float32),
    )
