"""Votes from nearby rows, for the smooth problems on which rectangles are coarse.

Rows are dealt into 64 blocks, and the nearest row of each block votes: Devroye's sequential rule,
with a block in each lane of a vector. Two votes look at the latest rows, and the third at all.
"""

from typing import Any, ClassVar

import numpy as np

from sdstream.native.bits import lowest_bit
from sdstream.native.floats import LANES, log, padded
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import F32, I32, U32, State, aligned, opened
from sdstream.native.vectors import (
    convert,
    equal,
    less,
    load,
    minimum,
    only,
    smallest,
    square_roots,
    store,
    total,
    zeros,
)
from sdstream.persistence.modelfile import expect, expect_array
from sdstream.rectangles.ring import slot_of
from sdstream.rectangles.saving import fields_of, restore_fields, within
from sdstream.sd.change import CHANCE_BURSTINESS
from sdstream.sd.core import Change, Core, Reading, Vote
from sdstream.sd.metric import (
    FLOOR,
    MOST_AXES,
    SHARPNESS,
    Metric,
    Slopes,
    adapt,
    forget,
    make_slopes,
    next_metric,
    rate_at,
    voter_weights,
)
from sdstream.sd.sizes import Size
from sdstream.sd.window import (
    MIDDLE,
    NO_POINT,
    TAG_BITS,
    TAGS,
    TILE,
    Query,
    Window,
    add,
    clear,
    make_query,
    make_window,
    mean_squared_gap,
    no_points,
    probe,
    retag,
    scan,
)

LATEST, RECENT, ALL, N_NEIGHBOUR_VOTES = range(4)
TILES = 4, 32, 0  # of the latest rows, that each vote looks back over; the last reads leaves
SHARPNESSES = 4, 6, SHARPNESS  # fewer rows are further apart, and so share the vote more evenly
MOST_TILES = 256
NEGLIGIBLE = 0.02  # a voter's weight
ADAPT_EVERY = 4  # rows; more steps cost time and gained little
FILLED = 0.75  # of the window or the ring, by a refill, which leaves room for the rows to come


class Search(State):
    query: Query
    nearest: U32  # per vote and block, the least key
    weights: F32
    slopes: Slopes


@inline
def _locate(vote: "Neighbours", core: Core, row: int) -> int:
    """Make a row of the ring the window's point, and return its tag."""
    ring, first, point = core.ring, core.bins.first, vote.window.point
    slot, features, places = slot_of(ring, row), vote.metric.features, vote.metric.places
    for axis in range(len(features)):
        f = np.uint64(features[axis])
        point[axis] = places[np.uint64(first[f] + ring.bins[slot, f])]
    # A light row takes part that much less often.
    takes_part = (row * 0x9E3779B1 & 0xFFFF) < ring.weights[slot] * 0x10000
    return int(np.int64(ring.classes[slot])) if takes_part else NO_POINT


@tight
def _refill(vote: "Neighbours", core: Core) -> None:
    clear(vote.window)
    for row in range(vote.first, core.ring.rows):
        add(vote.window, _locate(vote, core, row))


@kernel
def _fill(address: int, core_address: int) -> None:
    _refill(opened(Neighbours, address), opened(Core, core_address))


@tight
def remember(vote: "Neighbours", core: Core, row: int) -> None:
    """Follow a change of class or weight in a row of the ring."""
    if vote.reach and 0 <= row - vote.first < vote.window.size:
        retag(vote.window, row - vote.first, _locate(vote, core, row))


@tight
def learn(vote: "Neighbours", search: Search, core: Core, reading: Reading, row: int) -> None:
    ring = core.ring
    if reading.is_old or not vote.reach:
        return
    was_asked = reading.scores[(row + ALL) * len(reading.p)] != 0
    if was_asked and ring.rows % ADAPT_EVERY == 0:
        rate = rate_at(ring.rows - core.watch.began) * reading.weight
        adapt(
            vote.metric,
            vote.window,
            search.query,
            search.slopes,
            reading.label,
            core.n_classes,
            rate,
        )
    if vote.first >= ring.oldest:
        add(vote.window, _locate(vote, core, ring.rows - 1))
        return
    # The window is never saved, so it may hold only rows from which it could be made again.
    if vote.first < core.watch.began:
        forget(vote.metric)
    vote.first = max(ring.oldest, ring.rows - vote.reach)
    _refill(vote, core)


@tight
def score(vote: "Neighbours", search: Search, core: Core, reading: Reading, row: int) -> None:
    if not vote.reach:
        return
    window, query, features = vote.window, search.query, vote.metric.features
    for axis in range(len(features)):
        f = np.uint64(features[axis])
        line = np.uint64(core.bins.first[f] + reading.row[0, f])
        query.point[axis] = MIDDLE - vote.metric.places[line]
    probe(window, query)
    newest, nearest, age = (window.size - 1) >> 6, no_points(), 0
    for k in range(N_NEIGHBOUR_VOTES):
        while age < min(vote.tiles[k], newest + 1):
            nearest = minimum(nearest, scan(window, query, (newest - age) & (window.n_recent - 1)))
            age += 1
        store(search.nearest, TILE * k, nearest)
    of_all = nearest if vote.tiles[ALL] else no_points()
    for k in range(0 if vote.tiles[ALL] else query.n_probed):
        of_all = minimum(of_all, scan(window, query, query.probed[k]))
    store(search.nearest, TILE * ALL, of_all)
    least = np.sqrt(np.float32(smallest(minimum(of_all, nearest)) >> TAG_BITS))
    for k in range(N_NEIGHBOUR_VOTES):
        _vote(vote, search, k, least, reading, row, core.n_classes)


@inline
def _vote(
    vote: "Neighbours", search: Search, k: int, least: float, reading: Reading, row: int, n: int
) -> None:
    scores, start = reading.scores, (row + k) * len(reading.p)
    keys, stride = load(search.nearest, TILE * k, 64), (n + LANES - 1) & -LANES
    distances = square_roots(convert(keys >> TAG_BITS, np.float32))
    weights = voter_weights(distances, least, vote.sharpnesses[k])
    voters = less(NEGLIGIBLE, weights) & less(keys, NO_POINT)
    for c in range(0, stride, LANES):
        store(scores, start + c, zeros(np.float32, LANES) + vote.floor)
    if n <= LANES:
        for c in range(n):
            scores[start + c] = total(only(weights, voters & equal(keys & TAGS, c))) + vote.floor
    else:
        store(search.weights, 0, weights)
        while voters:
            block = lowest_bit(voters)
            voters &= voters - np.uint64(1)
            c = search.nearest[np.uint64(TILE * k + block)] & TAGS
            scores[np.uint64(start + c)] += search.weights[np.uint64(block)]
    for c in range(0, stride, LANES):
        store(scores, start + c, log(load(scores, start + c, LANES)))


@tight
def share(vote: "Neighbours", search: Search, core: Core, reading: Reading, row: int) -> None:
    """A feature's part is how much nearer it brings the favoured class's rows than the other's."""
    lead, stride = 0.0, len(reading.p)
    for k in range(row, row + N_NEIGHBOUR_VOTES):
        gap = reading.scores[k * stride + reading.best] - reading.scores[k * stride + reading.rival]
        lead += reading.mix_weights[k] * gap
    if lead == 0:
        return
    window, query, features = vote.window, search.query, vote.metric.features
    favoured, other = (reading.best, reading.rival) if lead > 0 else (reading.rival, reading.best)
    whole = 0.0
    for axis in range(len(features)):
        ours = max(mean_squared_gap(window, query, favoured, axis), 0.0)
        theirs = mean_squared_gap(window, query, other, axis)
        if theirs < 0:  # no such row is near, so one in the middle of the space stands in
            theirs = float(query.point[axis]) ** 2
        search.weights[axis] = max(theirs - ours, 0.0)
        whole += search.weights[axis]
    for axis in range(len(features)):
        part = search.weights[axis] / whole if whole else 1 / len(features)
        reading.shares[features[axis]] += lead * part


class Neighbours(Vote):
    name: ClassVar = "neighbours"
    first_weights: ClassVar = {"latest rows": 0.07, "recent rows": 0.07, "all rows": 0.1}
    is_costly: ClassVar = True
    Room: ClassVar = Search
    steps: ClassVar = {"score": score, "learn": learn, "share": share}

    metric: Metric
    window: Window
    first: int  # the window was given the ring's rows from this one on
    reach: int  # the most rows that it is refilled with; none if the size has no window
    # These are saved, so that a model from another release answers as it did until its next recut.
    tiles: I32
    sharpnesses: I32
    floor: float

    def __init__(self) -> None:
        super().__init__(metric=Metric(), window=make_window(0, 0, 0))

    def recut(self, core: Core, change: Change) -> None:
        self.metric = next_metric(self.metric, core, change)
        self.tiles, self.sharpnesses = np.array([TILES, SHARPNESSES], np.int32)
        self.floor = FLOOR
        self._allocate(core, change.size)
        # A bursty stream is recut oftener, and has less use for its old rows.
        reach = self.reach // (2 if core.watch.burstiness > CHANCE_BURSTINESS else 1)
        self.first = max(core.ring.oldest, core.ring.rows - reach)
        if self.reach:
            _fill(self.address, core.address)

    def _allocate(self, core: Core, size: Size) -> None:
        n_axes, n_rows = len(self.metric.features), len(core.ring.classes)
        n_leaves = min(size.window // (TILE * max(n_axes, 16)), padded(2 * n_rows, TILE) // TILE)
        self.window = make_window(n_axes, int(self.tiles.max()) * (n_leaves > 0), n_leaves)
        self.reach = int(np.ceil(FILLED * min(TILE * n_leaves, n_rows)))

    def make_room(self, core: Core) -> Search:
        return Search(
            query=make_query(self.window),
            nearest=aligned(TILE * N_NEIGHBOUR_VOTES, np.uint32),
            weights=aligned(max(TILE, MOST_AXES), np.float32),
            slopes=make_slopes(),
        )

    def state(self, core: Core) -> dict[str, Any]:
        metric = fields_of(self.metric, "features places stretches pending")
        return metric | fields_of(self, "first tiles sharpnesses floor")

    def restore(self, core: Core, size: Size, saved: dict[str, Any]) -> None:
        n_axes, width, ring = min(len(saved["features"]), MOST_AXES), len(core.names), core.ring
        self.metric = metric = Metric(
            features=expect_array(saved["features"], np.int32, (n_axes,), "the metric"),
            places=np.zeros(core.bins.first[-1], np.uint8),
            stretches=np.zeros(width),
            pending=np.zeros(n_axes, np.float32),
        )
        restore_fields(metric, "places stretches pending", saved)
        expect(within(metric.features, width) and (metric.pending > 0).all(), "the metric")
        self.tiles, self.sharpnesses = np.zeros((2, N_NEIGHBOUR_VOTES), np.int32)
        restore_fields(self, "first tiles sharpnesses floor", saved)
        n_recent = int(self.tiles.max())
        expect(
            n_recent.bit_count() == 1 and n_recent <= MOST_TILES and self.floor > 0, "the window"
        )
        self._allocate(core, size)
        if self.reach:
            expect(max(ring.rows - len(ring.classes), 0) <= self.first <= ring.rows, "the window")
            _fill(self.address, core.address)
