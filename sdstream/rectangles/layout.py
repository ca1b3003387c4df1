"""Allocate a learner's arrays, and lay them out anew as its bins, columns and classes change.

All of this happens between jobs, at points fixed by the rows alone.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdstream.native.floats import LANES, padded
from sdstream.native.state import F8x2, aligned
from sdstream.rectangles.bins import Bins, bin_rows, binned_rows, blank_bins, match_bins
from sdstream.rectangles.cuts import recut
from sdstream.rectangles.grow import make_sketch
from sdstream.rectangles.index import BLOCK, EXTRA_LINES, make_cover, make_index
from sdstream.rectangles.job import RECENT_ROWS, Job
from sdstream.rectangles.learner import Learner, Reading
from sdstream.rectangles.linear import Linear, Terms
from sdstream.rectangles.mix import N_VOTES, make_mix
from sdstream.rectangles.neighbours import Window, refill
from sdstream.rectangles.ring import Ring
from sdstream.rectangles.sample import make_sample
from sdstream.rectangles.tallies import table_width

K = np.zeros(128)
for i, v in {
    0: 8,
    1: 1024,
    2: 0.5,
    3: 2,
    4: 0.1,
    5: 6,
    6: 9,
    7: 4,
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
    21: 8,
    22: 8,
    23: 0.1,
    24: 0.1,
    25: 4,
    30: 0.05,
    31: 4,
    32: 0.15,
    33: 1e9,
    34: 1000,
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
    61: 64,
    62: 131072,
    63: 0.5,
    64: 0.02,
    65: 1,
    66: 3,
    67: 128,
    68: 32768,
    69: 4096,
    70: 1024,
    71: 64,
    72: 0,
}.items():
    K[i] = v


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
    "small": Size(1_024, 0.125, 1, 512, 256, 8_192, 16_384),
    "default": Size(4_096, 1, 3, 1_024, 128, 32_768, 131_072),
    "large": Size(16_384, 2, 6, 2_048, 128, 131_072, 524_288),
}

RING_BYTES = 8 << 20  # wide rows get shorter rings
CELL_BYTES = 2 << 20
RECUT_ROWS = 4_096


def make_learner(size: Size, rng: Any) -> Learner:
    """A learner with no columns or classes, whose one rectangle is the whole space."""
    bins = blank_bins(0)
    ring = Ring(bins=binned_rows(0, 0))
    index = make_index(bins, np.zeros((0, 0), np.uint64), BLOCK, 1)
    job = Job(status=aligned(1, np.int64), ring=ring, rng=rng, indexes=index[None], n_live=1, k=K)
    job.growth, job.rehearsals = size.growth, size.rehearsals
    model = Learner(bins=bins, ring=ring, job=job, mix=make_mix(K), k=K)
    model.linear = Linear(weights=np.zeros((1, 0), np.float32))
    model.longest_round, model.round_end, model.next_recut = size.round, 1, 1
    return model


def lay_out(model: Learner, size: Size, width: int, n_classes: int, cleared: list[int]) -> None:
    """Choose bins afresh and size every array. What the `cleared` columns held is forgotten."""
    ring, job, old = model.ring, model.job, model.bins
    rows, old_width = ring.rows, len(old.numbers)
    if rows >= model.next_recut:
        model.next_recut = rows + min(max(rows, 1), int(K[60]))
    _resize_cells(ring, width, model.next_recut)
    ring.cells[:, cleared] = np.nan
    sample = _cut_sample(ring)
    kept = np.arange(width, dtype=np.int32)
    kept[old_width:] = kept[cleared] = -1
    if rows:
        bins = recut(old, sample, int(K[61]), rows <= 1_024)
    else:
        bins = blank_bins(width)

    # Each new line starts as a copy of the old line that its typical value fell on.
    n_lines = int(bins.first[-1])
    owners = np.repeat(np.arange(width), np.diff(bins.first))
    sources = old.first[kept[owners].clip(0)] + _matched(bins, old, kept)
    is_new = kept[owners] < 0
    old_index = job.indexes[job.live]
    lines = old_index[sources]
    lines[is_new] = 0
    n_slots = min(size.rectangles, padded(4 * model.next_recut, BLOCK))
    n_slots = max(n_slots, len(job.born))
    job.indexes = aligned((2, n_lines + EXTRA_LINES, n_slots // 64), np.uint64)
    job.indexes[job.live] = make_index(bins, lines, n_slots, job.n_live)

    _rebin_ring(ring, old, bins, kept[:old_width], size, model.next_recut)
    model.bins = job.bins = bins
    _carry_linear(model, old, sample, sources, is_new)
    resize_tables(model, n_slots, n_classes)
    _choose_window(model, size, sample)
    make_room(model, size)


def resize_tables(model: Learner, n_slots: int, n: int) -> None:
    job, before = model.job, model.n_classes
    if (n_slots, n) != (len(job.born), before):
        votes = aligned((n_slots, table_width(3 * n + 1)), np.float32)
        settled = aligned((n_slots, table_width(n + 2)), np.float32)
        if old_slots := len(job.born):
            for old_start, start in (0, 0), (before, n), (2 * before + 1, 2 * n + 1):
                votes[:old_slots, start : start + before] = model.votes[:, old_start:][:, :before]
            settled[:old_slots, :before] = job.settled[:, :before]
        model.gains = _resized(model.gains, (n_slots,), 0.5**0.5)
        model.count_gains = _resized(model.count_gains, (n_slots,), 0.25)
        job.rates = _resized(job.rates, (n_slots,), 0.4)
        job.errors, job.born = _resized(job.errors, (n_slots,)), _resized(job.born, (n_slots,))
        votes[:, 2 * n], settled[:, n] = model.gains, job.rates
        model.votes, job.settled = votes, settled
        model.n_classes = job.n_classes = n
    model.linear.weights = _resized(model.linear.weights, (len(model.linear.weights), padded(n)))


def make_room(model: Learner, size: Size) -> None:
    """Allocate what is never saved: room to work in, and what follows from the ring."""
    job, bins, n = model.job, model.bins, model.n_classes
    width, n_slots = len(bins.numbers), len(job.born)
    model.reading = make_reading(model)
    model.step = aligned(model.votes.shape[1] + LANES, np.float32)
    model.p = aligned(padded(n), np.float32)
    job.sample = make_sample(size.sample, bins, n)
    job.recent, job.counted = make_sample(RECENT_ROWS, bins, n), 0
    job.sketch = make_sketch(max(size.sample, RECENT_ROWS), width)
    job.sketch.k = K
    job.cover, job.fresh = make_cover(n_slots, width), aligned(n_slots // 64, np.uint64)
    job.sums, job.step = (aligned(job.settled.shape[1] + LANES, np.float32) for _ in range(2))
    most_new = int(4 * size.growth * size.round) + 1
    job.new_slots = aligned(most_new, np.uint16)
    job.new_counts = aligned((most_new, n), np.float32)


def make_reading(model: Learner) -> Reading:
    width, stride = len(model.bins.numbers), padded(model.n_classes)
    return Reading(
        cells=aligned((1, width), np.float64),
        row=binned_rows(1, width),
        cover=make_cover(len(model.votes), width),
        sums=aligned(model.votes.shape[1] + LANES, np.float32),
        terms=Terms(lines=aligned(width + 1, np.int32), values=aligned(width + 1, np.float32)),
        scores=aligned((N_VOTES + 1) * stride + 64, np.float32),
        p=aligned(stride, np.float32),
        query=aligned(64 * len(model.window.features), np.uint8),
        nearest=aligned(128, np.uint16),
    )


def _resized(array: NDArray[Any], shape: tuple[int, ...], fill: float = 0) -> NDArray[Any]:
    if array.shape == shape:
        return array
    larger = aligned(shape, array.dtype, fill)
    larger[tuple(map(slice, array.shape))] = array
    return larger


def _power_of_two(wanted: int, most: int) -> int:
    return min(1 << (wanted - 1).bit_length(), 1 << most.bit_length() - 1)


def _last_rows(ring: Ring, *lengths: int) -> NDArray[np.int64]:
    return np.arange(max(ring.rows - min(lengths), 0), ring.rows)


def _resize_cells(ring: Ring, width: int, wanted: int) -> None:
    length = _power_of_two(wanted, min(8_192, max(CELL_BYTES // (8 * width + 1), 512)))
    if ring.cells.shape != (length, width):
        cells, rows = (
            aligned((length, width), np.float64, np.nan),
            _last_rows(ring, len(ring.cells), length),
        )
        cells[rows % length, : ring.cells.shape[1]] = ring.cells[rows % max(len(ring.cells), 1)]
        ring.cells = cells


def _cut_sample(ring: Ring) -> F8x2:
    """Rows spread over the recent past, and some from each class so that rare ones get cuts."""
    rows = _last_rows(ring, len(ring.cells), len(ring.classes))
    if len(rows) > 1_280:
        classes = ring.classes[rows % len(ring.classes)]
        counts = np.bincount(classes)
        odds = np.cumsum(1 / counts[classes])
        by_class = np.searchsorted(odds, np.linspace(0, odds[-1], 256, endpoint=False))
        spread = np.arange(1_024) * 0.6180339887 % 1 * len(rows)  # in step with no daily cycle
        rows = rows[np.concatenate([spread.astype(np.int64), by_class])]
    return ring.cells[rows % len(ring.cells)]


def _matched(source: Bins, target: Bins, features: NDArray[np.int32]) -> NDArray[np.uint8]:
    out = np.zeros(source.first[-1], np.uint8)
    match_bins(source.address, target.address, features, out)
    return out


def _rebin_ring(
    ring: Ring, old: Bins, bins: Bins, kept: NDArray[np.int32], size: Size, wanted: int
) -> None:
    width, old_length = len(bins.numbers), len(ring.classes)
    length = _power_of_two(wanted, min(size.ring, max(RING_BYTES // (width + 1), 2_048)))
    if (length, width) != (old_length, ring.bins.shape[1]):
        rows = _last_rows(ring, old_length, length)
        for name in "bins", "classes", "weights", "misses":
            before = getattr(ring, name)
            after = binned_rows(length, width) if name == "bins" else aligned(length, before.dtype)
            after[(rows % length, *map(slice, before.shape[1:]))] = before[
                rows % max(old_length, 1)
            ]
            setattr(ring, name, after)
        ring.oldest = max(ring.oldest, ring.rows - len(rows))

    # Older rows follow their bin's typical value; those whose cells are still held are exact.
    moves = _matched(old, bins, kept)
    owners = np.repeat(np.arange(len(kept)), np.diff(old.first))
    moved = np.unique(owners[moves != np.arange(len(moves)) - old.first[owners]])
    rows = _last_rows(ring, len(ring.cells), length)
    if ring.rows > len(rows):
        for f in moved.tolist():
            ring.bins[:length, f] = moves[old.first[f] :].take(ring.bins[:length, f])
    if not np.array_equal(old.marks.view(np.int64), bins.marks.view(np.int64)):
        exact = binned_rows(len(ring.cells), width)
        bin_rows(bins.address, ring.cells, exact)
        ring.bins[rows % length] = exact[rows % len(ring.cells)]


def _carry_linear(
    model: Learner, old: Bins, sample: F8x2, sources: NDArray[Any], is_new: NDArray[Any]
) -> None:
    bins, before = model.bins, model.linear
    width = len(bins.numbers)
    weights = aligned((len(sources) + 1, before.weights.shape[1]), np.float32)
    weights[:-1], weights[-1] = (
        before.weights[sources.clip(max=len(before.weights) - 1)],
        before.weights[-1],
    )
    n_old = len(old.numbers)
    weights[bins.first[:n_old] + 1] = before.weights[old.first[:n_old] + 1]
    weights[:-1][is_new] = 0
    centres, scales = _standardise(sample, width)
    model.linear = Linear(weights=weights, centres=centres, scales=scales)


def _standardise(sample: F8x2, width: int) -> Any:
    """Each column's mean and 1 / standard deviation, with its extremes clipped."""
    if not len(sample):
        return np.zeros(width), np.zeros(width)
    with np.errstate(all="ignore"):
        values = np.sort(np.where(np.isfinite(sample.T), sample.T, np.nan))
        n = (values == values).sum(axis=1)
        trim = (n * K[64]).astype(int)
        columns = np.arange(width)
        low, high = values[columns, trim], values[columns, n - 1 - trim]
        flat = low == high
        low, high = np.where(flat, values[:, 0], low), np.where(flat, values[columns, n - 1], high)
        unit = np.nan_to_num(
            (values.clip(low[:, None], high[:, None]) - low[:, None]) / (high - low)[:, None]
        )
        mean = unit.sum(axis=1) / n
        deviation = np.sqrt((unit * unit).sum(axis=1) / n - mean * mean) * (high - low)
        varies = deviation > 0
        centres = np.where(varies, low + mean * (high - low), 0)
        scales = np.where(varies, 1 / deviation, 1 / np.abs(low))
        return np.nan_to_num(centres, posinf=0, neginf=0), np.nan_to_num(scales, posinf=0)


def _choose_window(model: Learner, size: Size, sample: F8x2) -> None:
    bins, job, linear = model.bins, model.job, model.linear
    width, n = len(bins.numbers), model.n_classes
    sizes = np.diff(bins.first)
    owners = np.repeat(np.arange(width), sizes)
    relevance = np.ones(width)
    if width:
        tested = np.bitwise_or.reduceat(job.indexes[job.live, :-EXTRA_LINES], bins.first[:-1])
        strength = (
            (job.settled[:, :n] ** 2).sum(axis=1) if K[72] else np.ones(len(job.born), np.float32)
        )
        relevance = (
            np.einsum(
                "fr,r->f", np.unpackbits(tested.view(np.uint8), axis=1, bitorder="little"), strength
            )
            + 1e-9
        )
        relevance /= relevance.max()
    number = np.arange(len(owners)) - bins.first[owners]
    is_number = (number >= 1) & (number <= bins.numbers[owners])
    with np.errstate(all="ignore"):
        z = np.nan_to_num((bins.middles - linear.centres[owners]) * linear.scales[owners]).clip(
            -3, 3
        )
    rank = (number - 0.5) / bins.numbers[owners] * 3.46 - 1.73
    z = z * (1 - K[73]) + rank * K[73]
    z = np.where(is_number, z, np.where(number == 0, 0, (number * 0.618034 % 1) * 5 - 2.5))
    places = 128 + z * K[74] * relevance[owners] ** K[63]
    features = np.argsort(-relevance, kind="stable")[: int(K[71])]
    features = np.resize(features, padded(len(features), 4))
    n_tiles = _power_of_two(
        len(model.ring.classes) // 64 or 1, max(size.window // (64 * max(len(features), 16)), 8)
    )
    model.window = Window(
        features=np.sort(features[: min(width, len(features))]).astype(np.int32)
        if False
        else features.astype(np.int32),
        places=places.clip(0, 255).round().astype(np.uint8),
        tiles=aligned((n_tiles, len(features), 64), np.uint8),
        k=K,
    )
    refill(model.window.address, bins.address, model.ring.address)


K[74] = 25
