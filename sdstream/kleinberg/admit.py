"""A job: find enriched rectangles that even out how the rows of some pairs of classes are covered.

It may run on another thread. It reads only what stays fixed during a round, and writes only to its
own `Job`, so its result does not depend on when or where it runs.
"""

import math

import numpy as np

from sdstream.kleinberg.discriminant import Discriminant, pair_scores
from sdstream.native.bits import low_bits
from sdstream.native.floats import LANES, exp, leading
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.rng import bits, uniform
from sdstream.native.state import (
    F32,
    F64,
    I32,
    I64,
    U8,
    U64,
    F32x2,
    F64x2,
    I32x2,
    State,
    U64x2,
    U64x3,
    opened,
)
from sdstream.native.threads import exchange
from sdstream.native.vectors import (
    equal,
    largest,
    load,
    maximum,
    minimum,
    popcounts,
    store,
    total,
    where_less,
    zeros,
)
from sdstream.rectangles.bins import Bins
from sdstream.rectangles.grow import Sketch, differing_feature, place, propose, reject
from sdstream.rectangles.handover import DONE, POSTED, RUNNING, wait
from sdstream.rectangles.index import Cover, add_rectangles, clear, find_cover
from sdstream.rectangles.ring import Ring
from sdstream.rectangles.sample import Sample, index_word, put_row

PLANES = 4  # bits in a row's need
FOCUS = 4.0  # a row's need is 1 / (1 + exp(FOCUS * Y))
CAUTION = 0.5  # how much the variance that a rectangle adds to Y counts against it


class Job(State):
    status: I64
    has_worker: int
    bins: Bins
    ring: Ring
    old: U64x2
    enrichment: float
    depth: int
    tries: int
    # The plan. A *member* is a class in the sample; each starts on a word of its own.
    discriminant: Discriminant  # without the rectangles that may be replaced
    members: I32  # per class: which member it is, or -1
    starts: I32  # per member: its first row in the sample
    sizes: I32
    rows: I64  # the sample's rows, by their number in the stream
    tasks: I32x2  # two members, and how many rectangles to find for them
    slots: I32  # to put rectangles in, in order
    rng: U64
    # The result
    new: U64x2
    fresh: U64
    found: I32  # per new rectangle: its task
    rates: F64x2
    n_new: int
    # Room to work in
    sample: Sample
    sketch: Sketch
    cover: Cover
    sums: F64
    margins: F32x2  # (other member, row): Y, signed so that the row's own class is positive
    norms: F64x2  # (member, member)
    levels: U8
    needs: F32  # per row: running sums of how badly the rows of its class are covered
    units: F64  # per side: what one unit of the planes adds to the class's mean need
    planes: U64x3  # (side, plane, word): the bits of each row's need, and last the rows themselves


@kernel
def work(address: int, leave: I64, patience: int) -> None:
    """Do the posted job here unless another thread has taken it, and return when it is done.

    Jobs are too far apart for a worker to wait for the next, whatever its `patience`.
    """
    job = opened(Job, address)
    if exchange(job.status, POSTED, RUNNING):
        _draw_sample(job)
        clear(job.new)
        for task in range(len(job.tasks)):
            for _ in range(job.tasks[task, 2]):
                _admit_one(job, task)
        add_rectangles(job.bins, job.old, job.fresh, job.new)
        exchange(job.status, RUNNING, DONE)
    wait(job.status)


@tight
def _draw_sample(job: Job) -> None:
    sample, discriminant, members = job.sample, job.discriminant, job.members
    for member in range(len(job.sizes)):
        start, end = np.int64(job.starts[member]), job.starts[member] + job.sizes[member]
        for row in range(start, end):
            put_row(sample, row, job.ring, job.rows[row])
            find_cover(job.bins, job.old, sample.bins, row, job.cover)
            pair_scores(discriminant, job.cover, job.sums)
            for pair in range(len(discriminant.norms)):
                a, b = members[discriminant.pairs[pair, 0]], members[discriminant.pairs[pair, 1]]
                if a == member and b >= 0:
                    job.margins[b, row], job.norms[a, b] = job.sums[pair], discriminant.norms[pair]
                elif b == member and a >= 0:
                    job.margins[a, row] = -job.sums[pair]
        for row in range(start, end, 64):
            index_word(sample, job.bins, row // 64, min(end - row, 64))


@tight
def _weigh(job: Job, task: int, side: int) -> None:
    """Set the needs of one class's rows: high where its own pair's Y is low."""
    member, other = job.tasks[task, side], job.tasks[task, 1 - side]
    start, size, planes = job.starts[member], job.sizes[member], job.planes[side]
    margins, needs, levels, end = job.margins[other], job.needs, job.levels, start + size
    greatest = zeros(np.float32, LANES) + 1e-20
    for row in range(start, end, LANES):
        z = load(margins, row, LANES) * FOCUS
        odds = exp(minimum(z, z * -1))
        need = leading(where_less(z, 0, 1, odds) / (odds + 1), end - row, 0.0)
        store(needs, row, need)
        greatest = maximum(greatest, need)
    # Rounding the running sum, not each need, leaves no run of small needs out.
    unit = largest(greatest) / (2**PLANES - 1.001)
    running, before, phase, scale = 0.0, 0, uniform(job.rng), 1 / unit
    for row in range(start, end):
        running += needs[row]
        after = int(running * scale + phase)
        needs[row], levels[row], before = running, after - before + (1 << PLANES), after
    for plane in range(PLANES + 1):
        for w in range(planes.shape[1]):
            planes[plane, w] = 0
        for row in range(start, end, 64):
            unset = equal(load(levels, row, 64) & (1 << plane), 0)
            planes[plane, row >> 6] = ~unset & low_bits(end - row)
    job.units[side] = unit / size


@inline
def _needy_row(job: Job, member: int) -> int:
    """One of a class's rows, drawn by need."""
    low, high = np.int64(job.starts[member]), np.int64(job.starts[member] + job.sizes[member] - 1)
    mark = uniform(job.rng) * job.needs[high]
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if job.needs[middle] < mark else (low, middle)
    return int(low)


@inline
def _count(job: Job, task: int, side: int, low: int, high: int, keep: bool) -> tuple[float, float]:
    """If the sketch kept (or lost) the rows on lines `low` to `high`: the share of a class that
    it would cover, and those rows' part of its mean need."""
    member, table, planes = job.tasks[task, side], job.sample.table, job.planes[side]
    n_words, start, size = table.shape[1], job.starts[member], job.sizes[member]
    counts, flip = zeros(np.uint64, 8), np.uint64(0) if keep else ~np.uint64(0)
    for w in range(start >> 6, (start + size + 63) >> 6, 8):
        rows = load(table, low * n_words + w, 8) ^ load(table, (high + 1) * n_words + w, 8) ^ flip
        rows &= load(job.sketch.inside, w, 8)
        for plane in range(PLANES):
            counts += popcounts(rows & load(planes, plane * n_words + w, 8)) << plane
        counts += popcounts(rows & load(planes, PLANES * n_words + w, 8)) << 32
    both = int(np.int64(total(counts)))
    return (both >> 32) / size, (both & 0xFFFF_FFFF) * job.units[side]


@inline
def _worth(a: float, b: float, met: float, need: float, noise: float, least: float) -> float:
    """Of a rectangle that covers shares `a` and `b` of two classes, and `met` of their signed need.

    It is the sum of need times X, less a charge for the variance of X, times the enrichment to the
    power 3/4: without that factor faint rectangles win, whose X is mostly noise. One that is too
    faint is worth less than any other, yet can still be a step toward a better one.
    """
    enrichment = abs(a - b)
    if enrichment < least:
        return enrichment - 1e9
    gain = met - need * (a + b) / 2
    return ((gain if a > b else -gain) - noise / enrichment) / math.sqrt(math.sqrt(enrichment))


@tight
def _shrink(job: Job, task: int) -> tuple[float, float]:
    """Shrink the sketch around a badly covered row. Returns its share of each class."""
    sketch, rows, bins = job.sketch, job.sample.bins, job.bins
    first, second = job.tasks[task, 0], job.tasks[task, 1]
    for side in range(2):
        _weigh(job, task, side)
    need_first = job.needs[job.starts[first] + job.sizes[first] - 1] / job.sizes[first]
    need_second = job.needs[job.starts[second] + job.sizes[second] - 1] / job.sizes[second]
    share = 1 / (job.norms[first, second] + 1)  # the new rectangle's, in Y
    noise = CAUTION * (need_first + need_second + share) * share
    if uniform(job.rng) * (need_first + need_second) > need_first:
        first, second = second, first
    anchor = _needy_row(job, first)
    for w in range(len(sketch.inside)):
        sketch.inside[w] = ~np.uint64(0)
    sketch.n_features = 0

    worth, shares = -np.inf, (1.0, 1.0)
    for _ in range(job.depth):
        best, is_better = (0, 0, 0, False), False
        for attempt in range(job.tries):
            for _ in range(8 if attempt % 4 == 0 else 0):
                other = _needy_row(job, second)
                if sketch.inside[other >> 6] >> np.uint64(other & 63) & np.uint64(1):
                    break
            random_bits = bits(job.rng)
            f = differing_feature(sketch, rows, anchor, other, random_bits)
            if f < 0:
                continue
            mine = int(np.int64(rows[anchor, f]))
            low, high = propose(mine, int(np.int64(rows[other, f])), bins.numbers[f], random_bits)
            low, high = (low, high) if low <= high else (mine, mine)
            keep, line = low <= mine <= high, bins.first[f]
            a, met_a = _count(job, task, 0, line + low, line + high, keep)
            b, met_b = _count(job, task, 1, line + low, line + high, keep)
            gain = _worth(a, b, met_a - met_b, need_first - need_second, noise, job.enrichment)
            if gain > worth:
                worth, shares, best, is_better = gain, (a, b), (f, low, high, keep), True
        if not is_better:
            continue
        f, low, high, keep = best
        if keep:
            reject(sketch, job.sample, bins, f, 0, low - 1)
            low, high = high + 1, bins.first[f + 1] - bins.first[f] - 1
        reject(sketch, job.sample, bins, f, low, high)
    return shares


@tight
def _admit_one(job: Job, task: int) -> None:
    a, b = _shrink(job, task)
    if abs(a - b) < job.enrichment:
        return
    slot = job.slots[job.n_new]
    job.found[job.n_new], job.rates[job.n_new, 0], job.rates[job.n_new, 1] = task, a, b
    job.fresh[slot >> 6] |= np.uint64(1) << np.uint64(slot & 63)
    job.n_new += 1

    first, second, inside = job.tasks[task, 0], job.tasks[task, 1], job.sketch.inside
    slope = math.copysign(1, a - b) if job.discriminant.is_type_u else 2 / (a - b)
    before = job.norms[first, second]
    job.norms[first, second] = norm = before + slope * (a - b) / 2
    for member, other, sign in (first, second, 1.0), (second, first, -1.0):
        margins, step = job.margins[other], sign * slope / norm
        for row in range(job.starts[member], job.starts[member] + job.sizes[member]):
            covers = np.int64(inside[row >> 6] >> np.uint64(row & 63)) & 1
            margins[row] = margins[row] * (before / norm) + step * (covers - (a + b) / 2)
    place(job.sketch, job.bins, job.new, slot, job.sample)
