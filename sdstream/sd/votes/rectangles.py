"""The three votes of the rectangles that cover a row: counts, recent and settled corrections.

They share one table, so that one pass over the cover sums them all.
"""

from typing import Any, ClassVar

import numpy as np

from sdstream.native.bits import lowest_bit
from sdstream.native.floats import LANES, leading, log, softmax
from sdstream.native.jit import inline, tight
from sdstream.native.state import F32, I64, U8, F32x2, F64x2, I32x2, State, aligned, enlarged
from sdstream.native.vectors import load, positions, store, total, where_less, zeros
from sdstream.persistence.modelfile import expect, expect_array
from sdstream.rectangles.index import MOST_TESTS
from sdstream.rectangles.ring import slot_of
from sdstream.rectangles.saving import fields_of, restore_fields
from sdstream.rectangles.tallies import add_to_cover, sum_cover, table_width
from sdstream.sd.core import NO_CLASS, Core, Reading, Vote, expect_classes
from sdstream.sd.job import NEGLIGIBLE, Job, correction, flushed
from sdstream.sd.sizes import Size

COUNTS, RECENT, SETTLED = range(3)

COUNT_FLOOR = 0.01  # shared among the classes, before the count vote's log
COUNT_FADE = 0.9995  # per row
RECENT_FADE = 0.996
RECENT_RATE = 8
KEPT_AFTER_CHANGE = 0.05  # of the counts, when the concept changes
PRIOR_COUNT = 2  # added to a rectangle's rows in its gain
SHARING_ROWS, SHARING_STRIDE = 32, 7  # the sample that shows how much each test keeps out

# The right penalty on the settled votes is a thousand times greater on a noisy table than on a
# clean one. It is found by making them neither too sure nor too unsure of new rows.
FIRST_PENALTY, LEAST_PENALTY, MOST_PENALTY = 3.0, 0.02, 300.0
PENALTY_RATE = 0.02  # per row, falling once a concept is `PENALTY_ROWS` old, and to a tenth at most
PENALTY_ROWS = 1_000
SPREAD_ROWS, LEAST_SPREAD = 2_000, 0.01
BOLDNESS = 0.05  # by which they stay too sure, since the mix can scale them down for free
AVERAGED = 1 / 5  # of a rectangle's life, over which its served settled votes are a mean


class RectanglesRoom(State):
    sums: F32  # of the cover's rows of the table
    step: F32
    # For sharing: the columns that each rectangle tests, as of `Rectangles.n_rounds`.
    tested: I32x2
    parts: F32x2  # of its vote, for each of those
    n_tested: U8
    n_rounds: int


@tight
def score(vote: "Rectangles", room: RectanglesRoom, core: Core, reading: Reading, row: int) -> None:
    n, sums, scores, stride = core.n_classes, room.sums, reading.scores, len(reading.p)
    sum_cover(vote.table, reading.cover, sums)
    counted = zeros(np.float32, LANES)
    for c in range(0, n, LANES):
        counted += leading(load(sums, c, LANES), n - c, 0.0)
    scale = np.float32(1) / (total(counted) + np.float32(1e-30))
    for c in range(0, n, LANES):
        shares = leading(load(sums, c, LANES), n - c, 0.0) * scale
        store(scores, (row + COUNTS) * stride + c, log(shares + COUNT_FLOOR / n))
        store(scores, (row + RECENT) * stride + c, load(sums, vote.recent + c, LANES))
        store(scores, (row + SETTLED) * stride + c, load(sums, vote.settled + c, LANES))


@tight
def learn(vote: "Rectangles", room: RectanglesRoom, core: Core, reading: Reading, row: int) -> None:
    """The settled corrections are learned by the job."""
    n, y, step, table, cover = core.n_classes, reading.label, room.step, vote.table, reading.cover
    weight = np.float32(reading.weight)
    step[y] = weight
    add_to_cover(table, cover, vote.count_gains, step)
    step[y] = 0
    for k in range(cover.size if reading.replaced != NO_CLASS else 0):
        slot, old = cover.ids[k], reading.replaced
        table[slot, old] = max(table[slot, old] - weight * vote.count_gains[slot], 0)

    if reading.replaced == NO_CLASS and not reading.is_old:
        _steer_penalty(vote, core, reading, (row + SETTLED) * len(reading.p))
    expect_classes(core, reading, row + RECENT)
    mass = room.sums[vote.gain]
    if correction(reading.step, n, y, weight, np.float32(RECENT_RATE) / mass, mass) > NEGLIGIBLE:
        for c in range(0, n, LANES):
            store(step, vote.recent + c, load(reading.step, c, LANES))
        add_to_cover(table, cover, vote.gains, step)
        for c in range(0, n, LANES):
            store(step, vote.recent + c, zeros(np.float32, LANES))


@inline
def _steer_penalty(vote: "Rectangles", core: Core, reading: Reading, start: int) -> None:
    """The penalty falls where a Newton step would scale the penalised scores up, by `growth`."""
    n, scores, p = core.n_classes, reading.scores, reading.step
    softmax(scores, start, n, p)
    # The whole space's votes are not penalised. With them a rare class would look like caution.
    own = scores[start + reading.label] - vote.table[0, vote.settled + reading.label]
    means = squares = zeros(np.float32, LANES)
    for c in range(0, n, LANES):
        penalised = load(scores, start + c, LANES) - load(vote.table, vote.settled + c, LANES)
        gaps = leading(penalised, n - c, 0.0) - own
        means += load(p, c, LANES) * gaps
        squares += load(p, c, LANES) * gaps * gaps
    mean, age = total(means), core.ring.rows - core.watch.began
    vote.spread += (total(squares) - mean * mean - vote.spread) / min(core.ring.rows, SPREAD_ROWS)
    growth = BOLDNESS - mean / (max(vote.spread, 0) + LEAST_SPREAD)
    step = growth * reading.weight * PENALTY_RATE / np.sqrt(min(1 + age / PENALTY_ROWS, 100))
    moved = vote.penalty * np.exp(min(max(-step, -1.0), 1.0))
    vote.penalty = min(max(moved, LEAST_PENALTY), MOST_PENALTY)


@tight
def share(vote: "Rectangles", room: RectanglesRoom, core: Core, reading: Reading, row: int) -> None:
    """A rectangle's part of the lead is shared among its tests, by the rows that each keeps out."""
    if room.n_rounds != vote.n_rounds:
        _list_tests(room, core)
        room.n_rounds = vote.n_rounds
    best, rival, weights, cover = reading.best, reading.rival, reading.mix_weights, reading.cover
    # The count vote is a log of sums. A rectangle's part is its part of their difference.
    gap, start = room.sums[best] - room.sums[rival], (row + COUNTS) * len(reading.p)
    lead = weights[row + COUNTS] * (reading.scores[start + best] - reading.scores[start + rival])
    slope = lead / gap if abs(gap) > 1e-4 * room.sums[best] else 0.0
    for k in range(cover.size):
        slot = cover.ids[k]
        votes, n = vote.table[slot], room.n_tested[slot]
        part = slope * (votes[best] - votes[rival])
        part += weights[row + RECENT] * (votes[vote.recent + best] - votes[vote.recent + rival])
        part += weights[row + SETTLED] * (votes[vote.settled + best] - votes[vote.settled + rival])
        for j in range(n):
            reading.shares[room.tested[slot, j]] += np.float32(part) * room.parts[slot, j]


@tight
def _list_tests(room: RectanglesRoom, core: Core) -> None:
    index, first = core.job.indexes[core.job.live], core.bins.first
    ring, newest = core.ring, core.job.end  # rows from before this round, whenever this is called
    oldest = max(newest - SHARING_ROWS * SHARING_STRIDE, 0)
    stride = max((newest - oldest) // SHARING_ROWS, 1)
    for slot in range(len(room.n_tested)):
        room.n_tested[slot] = 0
    for f in range(len(first) - 1):
        for w in range(index.shape[1]):
            word = np.uint64(0)
            for line in range(first[f], first[f + 1]):
                word |= index[line, w]
            rows = range(oldest, newest if word else oldest, stride)
            while word:
                slot = 64 * w + lowest_bit(word)
                word &= word - np.uint64(1)
                n = min(room.n_tested[slot], MOST_TESTS - 1)
                room.tested[slot, n], room.parts[slot, n], room.n_tested[slot] = f, 0.5, n + 1
            for row in rows:
                word = index[first[f] + ring.bins[slot_of(ring, row), f], w]
                while word:
                    slot = 64 * w + lowest_bit(word)
                    word &= word - np.uint64(1)
                    room.parts[slot, room.n_tested[slot] - 1] += 1
    for slot in range(len(room.n_tested)):
        whole = np.float32(0)
        for j in range(room.n_tested[slot]):
            whole += room.parts[slot, j]
        for j in range(room.n_tested[slot]):
            room.parts[slot, j] /= whole


@inline
def install(vote: "Rectangles", job: Job) -> None:
    """Take over a finished job's new rectangles, and move toward its settled corrections."""
    table, settled, n = vote.table, job.settled, job.n_classes
    vote.n_rounds += 1
    for k in range(job.n_new):
        slot = job.new_slots[k]
        vote.count_gains[slot] = 1
        for c in range(n):
            table[slot, c], table[slot, vote.recent + c] = job.new_counts[k, c], 0
    # The job's votes jitter with the last rows that it drew, and their mean over time does not.
    pace, since = np.float32((job.end - job.start) / AVERAGED), max(job.oldest, job.began)
    for slot in range(job.n_live):
        source, target = slot * settled.shape[1], slot * table.shape[1] + vote.settled
        age = np.float32(job.end - max(job.born[slot], since))
        kept = max(np.float32(1) - pace / (age + np.float32(1e-9)), np.float32(0)) * (age > 0)
        last, squares = load(settled, source + n - 1, 1), zeros(np.float32, 2)
        last = flushed(last + (load(table, target + n - 1, 1) - last) * kept)
        for c in range(0, n - 1, 2):
            pair = load(settled, source + c, 2)
            pair = flushed(pair + (load(table, target + c, 2) - pair) * kept)
            store(table, target + c, pair)
            squares += pair * pair
        store(table, target + n - 1, last)
        job.strengths[slot] = total(squares) + total(last * last) * (n & 1)


@tight
def fade(vote: "Rectangles", n_live: int, n_rows: int, is_new: bool) -> None:
    """Fade the counts and the recent corrections, and bring the gains up to date."""
    table, gains, count_gains, n = vote.table, vote.gains, vote.count_gains, vote.recent
    lasting, fresh = KEPT_AFTER_CHANGE if is_new else COUNT_FADE**n_rows, RECENT_FADE**n_rows
    for slot in range(n_live):
        here, counted = slot * table.shape[1], zeros(np.float32, 4)
        for c in range(0, n, 4):
            counted += where_less(positions(np.float32, 4), n - c, load(table, here + c, 4), 0.0)
        unscale = np.float32(lasting) / count_gains[slot]
        inverse = np.float32(1) / (total(counted) * unscale + np.float32(PRIOR_COUNT))
        gains[slot], count_gains[slot] = np.sqrt(inverse), inverse * inverse
        for c in range(0, vote.gain, LANES):
            column, row = positions(np.float32, LANES) + c, load(table, here + c, LANES)
            faded = row * where_less(column, n, unscale * inverse * inverse, fresh)
            store(table, here + c, where_less(column, vote.gain, flushed(faded), row))
        table[slot, vote.gain] = gains[slot]


class Rectangles(Vote):
    name: ClassVar = "rectangles"
    first_weights: ClassVar = {"counts": 0.4, "recent": 0.2, "settled": 0.4}
    Room: ClassVar = RectanglesRoom
    steps: ClassVar = {"score": score, "learn": learn, "share": share}

    # Per rectangle: class counts times `count_gains`, and from these three columns on its recent
    # corrections, its gain and its settled corrections.
    table: F32x2
    recent: int
    gain: int
    settled: int
    gains: F32  # 1 / sqrt(count + PRIOR_COUNT), as of the last round
    count_gains: F32  # gains ** 4
    n_rounds: int
    penalty: float
    spread: float  # the usual variance of the settled scores, under their own probabilities

    def __init__(self) -> None:
        super().__init__(penalty=FIRST_PENALTY)

    def parts(self, n_classes: int) -> dict[str, F32x2]:
        starts = {"counts": 0, "recent": self.recent, "settled": self.settled}
        return {name: self.table[:, start : start + n_classes] for name, start in starts.items()}

    def votes_of(self, slots: I64, n_classes: int) -> list[F64x2]:
        """These rectangles' weighted counts, recent corrections and settled corrections."""
        return [part[slots].astype(np.float64) for part in self.parts(n_classes).values()]

    def resize(self, core: Core, old_capacity: int) -> None:
        n_slots, n, old = len(core.job.born), core.capacity, self.parts(old_capacity)
        if (n_slots, n) == (len(self.table), old_capacity):
            return
        self.recent, self.gain, self.settled = n, 2 * n, 2 * n + 1
        self.table = aligned((n_slots, table_width(max(self.settled + n, LANES))), np.float32)
        for name, part in self.parts(old_capacity).items():
            part[: len(old[name])] = old[name]
        self.gains = enlarged(self.gains, (n_slots,), PRIOR_COUNT**-0.5)
        self.count_gains = enlarged(self.count_gains, (n_slots,), PRIOR_COUNT**-2)
        self.table[:, self.gain] = self.gains

    def make_room(self, core: Core) -> RectanglesRoom:
        n_slots, width = self.table.shape
        return RectanglesRoom(
            sums=aligned(width + LANES, np.float32),
            step=aligned(width + LANES, np.float32),
            tested=np.empty((n_slots, MOST_TESTS), np.int32),
            parts=np.empty((n_slots, MOST_TESTS), np.float32),
            n_tested=np.empty(n_slots, np.uint8),
            n_rounds=-1,
        )

    def state(self, core: Core) -> dict[str, Any]:
        return self.parts(core.n_classes) | fields_of(self, "gains count_gains penalty spread")

    def restore(self, core: Core, size: Size, saved: dict[str, Any]) -> None:
        self.resize(core, 0)
        restore_fields(self, "gains count_gains penalty spread", saved)
        for name, part in self.parts(core.n_classes).items():
            part[:] = expect_array(saved[name], np.float32, part.shape, f"the rectangles' {name}")
        self.table[:, self.gain] = self.gains
        expect(np.isfinite(self.table).all(), "the rectangles' votes")
        expect(min(self.gains.min(), self.count_gains.min()) > 0, "the gains")
        expect(self.penalty > 0, "the penalty")
