"""Allocate a learner's arrays, and lay them out anew as its bins, columns and classes change.

All of this happens between jobs, at points fixed by the rows alone.
"""

import hashlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sdstream.inputs.rows import Name
from sdstream.native.floats import LANES, padded
from sdstream.native.jit import kernel
from sdstream.native.state import F64, I32, U64, F64x2, State, aligned, enlarged
from sdstream.rectangles.bins import binned_rows, blank_bins
from sdstream.rectangles.grow import make_sketch
from sdstream.rectangles.index import BLOCK, make_cover, make_index, share_by_feature
from sdstream.rectangles.recut import move_cells, recut, sample_rows
from sdstream.rectangles.ring import Ring
from sdstream.rectangles.sample import make_sample
from sdstream.rectangles.tallies import table_width
from sdstream.sd.answers import Learner
from sdstream.sd.ballot import N_SCORES, VOTES
from sdstream.sd.change import CHANCE_BURSTINESS, make_watch
from sdstream.sd.core import Change, Core, Reading, Vote
from sdstream.sd.job import RECENT_ROWS, Job
from sdstream.sd.mix import FIRST_EVIDENCE, make_mix
from sdstream.sd.pairs import calendar_pairs, choose_pairs, derive_all, is_sum, kept_pairs
from sdstream.sd.runs import Runs
from sdstream.sd.sizes import Size
from sdstream.sd.unknown import choose_donors, no_donors
from sdstream.sd.votes.rectangles import Rectangles
from sdstream.sd.votes.sparse import Sparse

DOUBT_MARGIN = 4.5  # in log odds: a class further behind the best is no reason to ask neighbours
EXACT_CLASSES = 32  # with more, tables have room to spare, so that a new class seldom copies them
PAIRS_AFTER = 64  # rows
FIRST_RATE = 0.4  # of a slot's settled votes, until its rectangle is grown


class Features(NamedTuple):
    """What is known of the columns, beyond their cells."""

    names: list[Name]
    dates: list[int]
    # The events' time only grows, so a rule on it says nothing of later rows. It is used only
    # in derived columns.
    time: int | None
    declared: list[int]  # those that the user called categorical
    text_of: Callable[[], dict[int, str]]


def make_learner(size: Size, rng: U64) -> Learner:
    """A learner with no columns or classes, whose one rectangle is the whole space."""
    bins, ring = blank_bins(0), Ring(bins=binned_rows(0, 0))
    index = make_index(bins, np.zeros((0, 0), np.uint64), BLOCK, 1)
    job = Job(ring=ring, indexes=index[None], n_live=1, n_installed=1, volatility=1.0)
    # Each has a cache line of its own, since two threads write them.
    job.status, job.rehearsal_status = aligned((2, 8), np.int64)[:, :1]
    job.rng, job.rehearsal_rng = aligned((2, 8), np.uint64)[:, :1]
    job.rng[:], job.rehearsal_rng[:] = rng, ~rng
    job.growth, job.rehearsals, job.early_growth = size.growth, size.rehearsals, size.early_growth
    core = Core(bins=bins, ring=ring, job=job, watch=make_watch(), pairs=np.zeros((0, 3), np.int32))
    votes = {vote: vote() for vote in VOTES}
    core.votes = _addresses(core, list(votes.values()))
    model = Learner(core=core, mix=make_mix(), unknown=no_donors(), runs=Runs())
    model.rectangles, model.sparse = vote_of(model, Rectangles), vote_of(model, Sparse)
    model.sparse.rng[:] = rng >> np.uint64(1)
    model.longest_round, model.round_end, model.next_recut = size.round, 1, 1
    return model


def _addresses(owner: State, parts: list[Any]) -> Any:
    """The owner keeps the parts alive."""
    vars(owner)["parts"] = parts
    return np.array([part.address for part in parts], np.int64)


def votes_of(model: Learner) -> list[Vote]:
    votes: list[Vote] = vars(model.core)["parts"]
    return votes


def vote_of(model: Learner, kind: type[Vote]) -> Any:
    return votes_of(model)[VOTES.index(kind)]


def room_of(reading: Reading, kind: type[Vote]) -> Any:
    return vars(reading)["parts"][VOTES.index(kind)]


def n_features(model: Learner) -> int:
    """The columns that are not derived from others."""
    return len(model.core.bins.numbers) - len(model.core.pairs)


def lay_out(model: Learner, size: Size, features: Features, kept: I32, n_classes: int) -> None:
    """Choose bins afresh and size every array.

    `kept` has, for each feature's column, the old column that it continues or -1.
    """
    core, ring, job, old = model.core, model.core.ring, model.core.job, model.core.bins
    if ring.rows >= model.next_recut:
        # Bins go stale where values drift, and such streams are bursty.
        longest = size.recut // (4 if core.watch.burstiness > CHANCE_BURSTINESS else 1)
        model.next_recut = ring.rows + min(max(2 * ring.rows, 1), longest)
    kept = _choose_columns(model, features, kept)
    most_grown = int((1 + size.early_growth) * size.growth * model.next_recut) + model.next_recut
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
        hidden=features.time,
    )
    ring.oldest = max(ring.oldest, model.round_end - len(ring.classes))
    core.bins = job.bins = new.bins
    job.indexes = aligned((2, *new.index.shape), np.uint64)
    job.indexes[job.live] = new.index
    name_columns(core, features.names)
    core.centres, core.scales = np.zeros((2, len(kept)))
    _standardise(new.sorted_columns, core.centres, core.scales)
    resize(model, n_slots, n_classes)
    change = Change(size, old, new, kept, relevance(model), features.text_of, features.declared)
    for vote in votes_of(model):
        vote.recut(core, change)
    model.unknown = choose_donors(ring, new.bins, len(features.names))
    make_room(model, size)


def name_columns(core: Core, names: list[Name]) -> None:
    """Hashed terms go by their columns' names, so they stay right when columns move."""
    width = len(core.bins.numbers) - len(core.pairs)
    hashes = [*map(_hashed, names), *[0] * (width - len(names))]
    hashes += [_hashed((hashes[a], hashes[b], kind)) for a, b, kind in core.pairs.tolist()]
    core.names = np.array(hashes, np.uint64)


@lru_cache(maxsize=16_384)
def _hashed(name: Name) -> int:
    return int.from_bytes(hashlib.blake2b(repr(name).encode(), digest_size=8).digest())


def relevance(model: Learner) -> F64:
    """For each column, the strength of the rectangles that test it."""
    job = model.core.job
    return share_by_feature(job.bins, job.indexes[job.live], job.strengths + np.float32(1e-9))


def _choose_columns(model: Learner, features: Features, kept: I32) -> I32:
    """Decide on the derived columns, and move the ring's cells. Returns where each column was."""
    core, ring, bins, old_width = model.core, model.core.ring, model.core.bins, n_features(model)
    places = np.full(old_width, -1, np.int32)
    places[kept[kept >= 0]] = np.flatnonzero(kept >= 0)
    pairs = core.pairs[is_sum(core.pairs)]
    if ring.rows >= PAIRS_AFTER and (places >= 0).all():
        rows = np.unique(sample_rows(ring))
        usable = bins.dense[(bins.numbers[bins.dense] > 2) & (bins.dense < old_width)]
        if features.time in places:
            usable = np.union1d(usable, kept[features.time])
        sample, classes = ring.cells[rows % len(ring.cells)], ring.classes[rows % len(ring.classes)]
        pairs = choose_pairs(pairs, sample, classes, usable.astype(np.int64), model.n_recuts)
    pairs, before = pairs.copy(), core.pairs.copy()
    pairs[:, :2], before[:, :2] = places[pairs[:, :2]], places[before[:, :2]]
    core.pairs = np.vstack([pairs[(pairs[:, :2] >= 0).all(axis=1)], calendar_pairs(features.dates)])
    model.n_recuts += 1
    kept = np.concatenate([kept, kept_pairs(before, core.pairs, old_width)])
    move_cells(ring, kept, max(model.next_recut, model.round_end))
    if len(core.pairs):
        derive_all(core.pairs, ring.cells)
    return kept


@kernel
def _standardise(columns: F64x2, centres: F64, scales: F64) -> None:
    """Each sorted column's mean and 1 / standard deviation, with its extremes clipped."""
    for f in range(len(columns)):
        values, start, end = columns[f], 0, 0
        for value in values:
            start, end = start + (value == -np.inf), end + (value < np.inf)
        if start == end:
            continue
        trim = (end - start + 45) // 50
        low, high = values[start + trim], values[end - 1 - trim]
        if low == high:
            low, high = values[start], values[end - 1]
        mean = square = 0.0
        for i in range(start, end):
            unit = (min(max(values[i], low), high) - low) / (high - low)
            mean, square = mean + unit / (end - start), square + unit * unit / (end - start)
        scale = 1 / (np.sqrt(square - mean * mean) * (high - low))
        if 0 < scale < np.inf:
            centres[f], scales[f] = low + mean * (high - low), scale
        elif abs(low) > 1e-300:  # a constant, which then counts by being present
            scales[f] = 1 / abs(low)


def class_capacity(n_classes: int) -> int:
    capacity = min(n_classes, EXACT_CLASSES)
    while capacity < n_classes:
        capacity = padded(capacity * 5 // 4)
    return capacity


def resize(model: Learner, n_slots: int, n_classes: int) -> None:
    core, job, old, n = model.core, model.core.job, model.core.capacity, class_capacity(n_classes)
    core.n_classes = job.n_classes = n_classes
    if (n_slots, n) == (len(job.born), old):
        return
    settled = aligned((n_slots, table_width(n + 2)), np.float32)
    settled[: len(job.born), :old] = job.settled[:, :old]
    job.rates = enlarged(job.rates, (n_slots,), FIRST_RATE)
    job.strengths = enlarged(job.strengths, (n_slots,))
    job.errors, job.born = enlarged(job.errors, (n_slots,)), enlarged(job.born, (n_slots,))
    settled[:, n] = job.rates
    job.settled, core.capacity, job.capacity = settled, n, n
    mix, runs = model.mix, model.runs
    mix.offsets = enlarged(mix.offsets, (padded(n),))
    mix.evidence = enlarged(mix.evidence, (padded(n),), FIRST_EVIDENCE)
    runs.counts, runs.repeats = enlarged(runs.counts, (n,)), enlarged(runs.repeats, (n,))
    for vote in votes_of(model):
        vote.resize(core, old)


def make_room(model: Learner, size: Size) -> None:
    """Allocate what is never saved: room to work in, and what follows from the ring."""
    job, bins, n = model.core.job, model.core.bins, model.core.capacity
    width, n_slots = len(bins.numbers), len(job.born)
    job.counted = 0
    if vars(model).get("room_for") != (needs := (width, n_slots, n)):
        vars(model)["room_for"] = needs
        job.sketch = make_sketch(max(size.sample, RECENT_ROWS), width)
        job.sketch.tries = size.tries
        job.cover, job.fresh = make_cover(n_slots, width), aligned(n_slots // 64, np.uint64)
        job.sums, job.step = (aligned(job.settled.shape[1] + LANES, np.float32) for _ in range(2))
        most_new = max(int(4 * size.growth * size.round) + 64, job.n_new)
        job.new_slots = aligned(most_new, np.uint16)
        job.new_counts = aligned((most_new, n), np.float32)
    model.reading = make_reading(model)
    job.sample, job.recent = make_sample(size.sample, bins, n), make_sample(RECENT_ROWS, bins, n)


def make_reading(model: Learner) -> Reading:
    core = model.core
    width, stride = len(core.bins.numbers), padded(core.capacity)
    reading = Reading(
        cells=aligned((1, width), np.float64),
        row=binned_rows(1, width),
        cover=make_cover(len(core.job.born), width),
        margin=DOUBT_MARGIN,
        scores=aligned((N_SCORES + 1) * stride, np.float32),
        mix_weights=model.mix.weights,
        shares=np.zeros(width, np.float32),
    )
    reading.p, reading.step = aligned((2, stride), np.float32)
    reading.rooms = _addresses(reading, [vote.make_room(core) for vote in votes_of(model)])
    return reading
