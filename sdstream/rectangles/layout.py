"""Allocate a learner's arrays, and lay them out anew as its bins, columns and classes change.

All of this happens between jobs, at points fixed by the rows alone.
"""

from dataclasses import dataclass

import numpy as np

from sdstream.native.floats import LANES, padded
from sdstream.native.state import F8, I4, U8, aligned, enlarged
from sdstream.rectangles.bins import binned_rows, blank_bins
from sdstream.rectangles.change import make_watch
from sdstream.rectangles.grow import make_sketch
from sdstream.rectangles.index import BLOCK, EXTRA_LINES, make_cover, make_index, share_by_feature
from sdstream.rectangles.job import RECENT_ROWS, YOUNG_PACE, Job
from sdstream.rectangles.learner import Learner, Reading
from sdstream.rectangles.linear import Linear, Terms, carried
from sdstream.rectangles.mix import N_VOTES, make_mix
from sdstream.rectangles.neighbours import choose_places, make_search, make_window
from sdstream.rectangles.pairs import choose_pairs, derive_all, kept_pairs
from sdstream.rectangles.recut import kept_columns, move_cells, recut, sample_rows
from sdstream.rectangles.ring import Ring
from sdstream.rectangles.sample import make_sample
from sdstream.rectangles.tallies import table_width

K = np.zeros(128)
for i, v in {
    0: 16,
    1: 1024,
    2: 0.5,
    3: 2,
    4: 0.1,
    5: 8,
    6: 7,
    7: 2,
    8: 8,
    9: 1024,
    10: 0.2,
    11: 0.2,
    12: 256,
    13: 0.2,
    14: 0.005,
    15: 0.01,
    16: 0.0,
    17: 8,
    18: 0.999,
    19: 0.996,
    20: 4,
    21: 4,
    22: 8,
    23: 0.1,
    24: 0.1,
    25: 2,
    28: 5,
    30: 0.05,
    31: 4,
    32: 0.05,
    33: 6,
    34: 1000,
    35: 14,
    36: 8192,
    37: 0.1,
    38: 0.05,
    39: 0.3,
    40: 0.4,
    41: 0.2,
    42: 0.4,
    43: 0.1,
    44: 0.1,
    45: 0.1,
    46: 0.1,
    47: 0.005,
    48: 0.2,
    49: 0,
    50: 1,
    51: 1,
    52: 1,
    53: 1,
    54: 1,
    55: 1,
    60: 4096,
    63: 0.5,
    71: 64,
    73: 0.5,
    75: 24,
    76: 1,
    77: 512,
    79: 8,
    84: 640,
    85: 32,
    78: 2,
    81: 100,
    82: 1.25,
    83: 5,
}.items():
    K[i] = v
K[[49,18,19,11,22,47,84,86,87,88,89,90,91]] = -.3,.9995,.998,.8,13,.003,1024,32768,.2,.3,3,0,.15


@dataclass(frozen=True)
class Size:
    rectangles: int
    growth: float  # new rectangles per row
    rehearsals: int  # old rows trained on per row
    sample: int  # rows that rectangles are grown on
    round: int
    ring: int
    window: int  # bytes that the neighbour votes scan


SIZES = {
    "small": Size(1_024, 1 / 16, 0, 512, 512, 8_192, 0),
    "default": Size(4_096, 1 / 4, 2, 1_024, 256, 131_072, 131_072),
    "large": Size(16_384, 1, 6, 2_048, 256, 524_288, 524_288),
}

RECUT_ROWS = 4_096


def make_learner(size: Size, rng: U8) -> Learner:
    """A learner with no columns or classes, whose one rectangle is the whole space."""
    bins, ring = blank_bins(0), Ring(bins=binned_rows(0, 0))
    index = make_index(bins, np.zeros((0, 0), np.uint64), BLOCK, 1)
    job = Job(status=aligned(1, np.int64), ring=ring, rng=rng, indexes=index[None], n_live=1, k=K)
    job.growth, job.rehearsals = size.growth, size.rehearsals
    model = Learner(bins=bins, ring=ring, job=job, mix=make_mix(K), watch=make_watch(K), k=K)
    model.pairs = np.zeros((0, 3), np.int32)
    model.linear = Linear(weights=np.zeros((1, 0), np.float32))
    model.longest_round, model.round_end, model.next_recut = size.round, 1, 1
    return model


def lay_out(model: Learner, size: Size, width: int, n_classes: int, cleared: list[int]) -> None:
    """Choose bins afresh and size every array. What the `cleared` columns held is forgotten."""
    ring, job, old = model.ring, model.job, model.bins
    if ring.rows >= model.next_recut:
        model.next_recut = ring.rows + min(max(int(K[78]) * ring.rows, 1), int(K[60]))
    kept = _choose_columns(model, width, cleared)
    import sdstream.rectangles.recut as R

    R.NUMBER_BINS, R.LEAST = int(K[84]), int(K[85])
    n_slots = max(
        min(size.rectangles, padded(int((1 + K[75]) * size.growth * model.next_recut) + 64, BLOCK)),
        len(job.born),
    )
    new = recut(
        ring,
        old,
        job.indexes[job.live],
        kept,
        n_live=job.n_live,
        n_slots=n_slots,
        most_rows=size.ring,
        wanted=max(model.next_recut, model.round_end),
    )
    ring.oldest = max(ring.oldest, model.round_end - len(ring.classes))
    model.bins = job.bins = new.bins
    job.indexes = aligned((2, *new.index.shape), np.uint64)
    job.indexes[job.live] = new.index
    model.linear = carried(model.linear, old, new, kept)
    resize_tables(model, n_slots, n_classes)
    places = choose_places(new.bins, model.linear, relevance(model), K)
    model.window = make_window(*places, new.bins, ring, size.window, K)
    make_room(model, size)


def relevance(model: Learner) -> F8:
    """For each column, the strength of the rectangles that test it."""
    job = model.job
    strengths = np.square(job.settled[:, : model.n_classes]).sum(axis=1) + np.float32(1e-9)
    return share_by_feature(model.bins, job.indexes[job.live], strengths)


def _choose_columns(model: Learner, width: int, cleared: list[int]) -> I4:
    """Decide on the pairs, and move the ring's cells. Returns where each column was before."""
    ring, bins, old_pairs = model.ring, model.bins, model.pairs
    old_width = len(bins.numbers) - len(old_pairs)
    pairs = old_pairs[~np.isin(old_pairs[:, :2], cleared).any(axis=1)] if cleared else old_pairs
    if ring.rows >= 64 and not cleared and K[76]:
        rows = np.unique(sample_rows(ring))
        usable = bins.dense[(bins.numbers[bins.dense] > 2) & (bins.dense < old_width)]
        sample, classes = ring.cells[rows % len(ring.cells)], ring.classes[rows % len(ring.classes)]
        pairs = choose_pairs(pairs, sample, classes, usable.astype(np.int64), model.n_recuts, K)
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
        votes = aligned((n_slots, table_width(3 * n + 1)), np.float32)
        settled = aligned((n_slots, table_width(n + 2)), np.float32)
        if old_slots := len(job.born):
            for old_start, start in (0, 0), (before, n), (2 * before + 1, 2 * n + 1):
                votes[:old_slots, start : start + before] = model.votes[:, old_start:][:, :before]
            settled[:old_slots, :before] = job.settled[:, :before]
        model.gains = enlarged(model.gains, (n_slots,), 0.5**0.5)
        model.count_gains = enlarged(model.count_gains, (n_slots,), 0.25)
        job.rates = enlarged(job.rates, (n_slots,), 0.4)
        job.errors, job.born = enlarged(job.errors, (n_slots,)), enlarged(job.born, (n_slots,))
        votes[:, 2 * n], settled[:, n] = model.gains, job.rates
        model.votes, job.settled = votes, settled
        model.n_classes = job.n_classes = n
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
        job.sketch.k = K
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
        margin=K[28],
        search=make_search(model.window),
        scores=aligned((N_VOTES + 1) * stride, np.float32),
        p=aligned(stride, np.float32),
    )
