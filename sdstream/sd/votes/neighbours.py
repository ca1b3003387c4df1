"""Votes from nearby rows, for the smooth problems on which rectangles are coarse.

The last rows are dealt into 64 blocks, and the nearest row of each block votes: Devroye's
sequential rule, with a block in each lane of a vector. Coordinates are bytes, so a distance is
the two rows' lengths and an integer dot product.
"""

from typing import Any, ClassVar

import numpy as np

from sdstream.native.bits import lowest_bit
from sdstream.native.floats import LANES, exp, log, padded
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import F32, I8, I32, U8, U32, State, U8x3, aligned, opened
from sdstream.native.vectors import (
    add_byte_products,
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
from sdstream.rectangles.recut import GOLDEN, power_of_two
from sdstream.rectangles.ring import slot_of
from sdstream.rectangles.saving import fields_of, within
from sdstream.sd.core import Change, Core, Reading, Vote
from sdstream.sd.sizes import Size

N_NEIGHBOUR_VOTES = 3
MOST_FEATURES = 64
MOST_TILES = 256
TILES = 4, 16, MOST_TILES  # that each vote looks back over
SHARPNESS = 4, 6, 13
FLOOR = 0.1  # every class's vote starts from this

# A row's key is half its squared distance, and below that its class, so that the least key
# names the nearest row's class.
CLASS_BITS = 10
_NO_ROW = 1 << 31  # more than any key


MIDDLE = 128  # of a coordinate, which is a byte
PER_DEVIATION = 42  # so that three standard deviations fit on each side
IN_USE = 0.4  # the weight, against the strongest feature's, from which a feature earns its bytes


class Search(State):
    query: I8  # negated and centred on zero
    nearest: U32  # per vote and block, the least key
    weights: F32
    offset: int  # the query's own part of every key


@kernel
def _refill(address: int, core_address: int) -> None:
    window, core = opened(Neighbours, address), opened(Core, core_address)
    for row in range(max(core.ring.rows - len(window.keys), 0), core.ring.rows):
        remember(window, core, row)


@tight
def learn(window: "Neighbours", search: Search, core: Core, reading: Reading, row: int) -> None:
    if not reading.is_old:
        if (core.ring.rows - 1) & 63 == 0 and len(window.keys):
            start = (core.ring.rows - 1) & (len(window.keys) - 1)
            store(window.keys, start, zeros(np.uint32, 64) + _NO_ROW)
        remember(window, core, core.ring.rows - 1)


@tight
def remember(window: "Neighbours", core: Core, row: int) -> None:
    """Bring the window up to date with a row of the ring, if it is recent enough to be there."""
    bins, ring = core.bins, core.ring
    if row >> 6 <= ((ring.rows - 1) >> 6) - len(window.tiles):
        return
    here, slot, length = row & (len(window.keys) - 1), slot_of(ring, row), 1
    tile, features, places = window.tiles[here >> 6], window.features, window.places
    for k in range(len(features)):
        f = np.uint64(features[k])
        place = places[np.uint64(bins.first[f] + ring.bins[slot, f])]
        tile[np.uint64(k >> 2), np.uint64(4 * (row & 63) + (k & 3))] = place
        length += (place - MIDDLE) ** 2
    # A light row takes part that much less often.
    takes_part = (row * 0x9E3779B1 & 0xFFFF) < ring.weights[slot] * 0x10000
    window.keys[here] = (length >> 1 << CLASS_BITS) + ring.classes[slot] if takes_part else _NO_ROW


@tight
def score(window: "Neighbours", search: Search, core: Core, reading: Reading, row: int) -> None:
    """Write a padded row of scores for each vote, from that of the latest rows to that of all."""
    if not len(window.tiles):
        return
    bins, ring = core.bins, core.ring
    tiles, keys, query, features = window.tiles, window.keys, search.query, window.features
    length, shift = 1, 0
    for k in range(len(features)):
        f = np.uint64(features[k])
        place = window.places[np.uint64(bins.first[f] + reading.row[0, f])] - MIDDLE
        query[k], length, shift = -place, length + place * place, shift + MIDDLE * place

    newest, n_groups = (ring.rows - 1) >> 6, tiles.shape[1]
    n_tiles = min(len(tiles), newest - (ring.oldest >> 6) + 1)
    search.offset = (length >> 1) + shift
    best, age, start = zeros(np.uint32, 64) + _NO_ROW, 0, zeros(np.uint32, 64) + search.offset
    for vote in range(N_NEIGHBOUR_VOTES):
        while age < min(TILES[vote], n_tiles):
            tile, products = (newest - age) & (len(tiles) - 1), start
            for g in range(n_groups):
                rows = load(tiles, 256 * (tile * n_groups + g), 256)
                products = add_byte_products(products, rows, load(query, 4 * g, 4))
            key = load(keys, 64 * tile, 64)
            best = minimum(best, (key + (products << CLASS_BITS)) | (key & _NO_ROW))
            age += 1
        store(search.nearest, 64 * vote, best)
    least = np.sqrt(np.float32(smallest(best) >> CLASS_BITS))
    for vote in range(N_NEIGHBOUR_VOTES):
        _vote(search, vote, least, reading.scores, (row + vote) * len(reading.p), core.n_classes)


@inline
def _vote(search: Search, vote: int, least: float, scores: F32, start: int, n_classes: int) -> None:
    """Each block's nearest row votes, less the further it is behind the nearest of all."""
    keys, stride = load(search.nearest, 64 * vote, 64), (n_classes + LANES - 1) & -LANES
    distances = square_roots(convert(keys >> CLASS_BITS, np.float32))
    weights = exp((least - distances) * (SHARPNESS[vote] / (least + 10)))
    voters = less(0.02, weights) & less(keys, _NO_ROW)
    classes = keys & ((1 << CLASS_BITS) - 1)
    for c in range(0, stride, LANES):
        store(scores, start + c, zeros(np.float32, LANES) + FLOOR)
    if n_classes <= LANES:
        for c in range(n_classes):
            scores[start + c] = total(only(weights, voters & equal(classes, c))) + FLOOR
    else:
        store(search.weights, 0, weights)
        while voters:
            block = lowest_bit(voters)
            voters &= voters - np.uint64(1)
            c = search.nearest[np.uint64(64 * vote + block)] & ((1 << CLASS_BITS) - 1)
            scores[np.uint64(start + c)] += search.weights[np.uint64(block)]
    for c in range(0, stride, LANES):
        store(scores, start + c, log(load(scores, start + c, LANES)))


@tight
def nearest_row(window: "Neighbours", search: Search, core: Core, label: int) -> int:
    """The number of the nearest voter of a class for the row that was scored, or -1 if none."""
    block, least, last = -1, _NO_ROW, 64 * (N_NEIGHBOUR_VOTES - 1)
    for k in range(64):
        key = search.nearest[last + k]
        if key & ((1 << CLASS_BITS) - 1) == label and key < least:
            block, least = k, key
    newest, tiles = (core.ring.rows - 1) >> 6, window.tiles
    for age in range(min(len(tiles), newest + 1) if block >= 0 else 0):
        tile = (newest - age) & (len(tiles) - 1)
        key = window.keys[64 * tile + block]
        if key & (_NO_ROW | (1 << CLASS_BITS) - 1) == label:
            products = search.offset
            for k in range(len(window.features)):
                products += _place(window, 64 * tile + block, k) * search.query[k]
            if (key + (products << CLASS_BITS)) & 0xFFFFFFFF == least:
                return int(64 * (newest - age) + block)
    return -1


@inline
def _place(window: "Neighbours", row: int, k: int) -> int:
    tile = window.tiles[(row >> 6) & (len(window.tiles) - 1)]
    return int(np.int64(tile[np.uint64(k >> 2), np.uint64(4 * (row & 63) + (k & 3))]))


@tight
def share(window: "Neighbours", search: Search, core: Core, reading: Reading, row: int) -> None:
    """A feature's part is how much nearer it brings the favoured class's voter than the other's."""
    lead, stride = 0.0, len(reading.p)
    for k in range(row, row + N_NEIGHBOUR_VOTES):
        gap = reading.scores[k * stride + reading.best] - reading.scores[k * stride + reading.rival]
        lead += reading.mix_weights[k] * gap
    if lead == 0:
        return
    near = nearest_row(window, search, core, reading.best if lead > 0 else reading.rival)
    far = nearest_row(window, search, core, reading.rival if lead > 0 else reading.best)
    whole, n = 0.0, len(window.features)
    for k in range(n):
        here = MIDDLE - search.query[k]
        ours = _place(window, near, k) if near >= 0 else here
        theirs = _place(window, far, k) if far >= 0 else MIDDLE
        search.weights[k] = max((theirs - here) ** 2 - (ours - here) ** 2, 0)
        whole += search.weights[k]
    for k in range(n if whole > 0 else 0):
        reading.shares[window.features[k]] += lead * search.weights[k] / whole


class Neighbours(Vote):
    name: ClassVar = "neighbours"
    first_weights: ClassVar = {"latest rows": 0.07, "recent rows": 0.07, "all rows": 0.1}
    is_costly: ClassVar = True
    Room: ClassVar = Search
    steps: ClassVar = {"score": score, "learn": learn, "share": share}

    features: I32  # those that distances are measured on
    places: U8  # per line, the bin's coordinate
    tiles: U8x3  # (tile, group of four features, block and feature): 64 consecutive rows each
    keys: U32  # per row, its key from the middle

    def recut(self, core: Core, change: Change) -> None:
        """A number's place is half its value and half its rank. Features in use count for more."""
        bins, relevance = core.bins, change.relevance
        owners = np.repeat(np.arange(len(bins.numbers)), np.diff(bins.first))
        b, numbers = np.arange(len(owners)) - bins.first[owners], bins.numbers[owners]
        with np.errstate(all="ignore"):
            standard = np.nan_to_num((bins.middles - core.centres[owners]) * core.scales[owners])
        place = standard.clip(-3, 3) * 0.5 + ((b - 0.5) / numbers - 0.5) * 3**0.5
        place = np.where(b > numbers, (b * GOLDEN % 1 - 0.5) * 5, place * (b > 0))
        weights = np.sqrt(relevance / relevance.max(initial=1e-30))
        # Fewer features leave room for more rows.
        n_features = min(padded(int(np.count_nonzero(weights > IN_USE)), 16), MOST_FEATURES)
        self.features = np.argsort(-relevance, kind="stable")[:n_features].astype(np.int32)
        self.places = (MIDDLE + PER_DEVIATION * place * weights[owners]).round().astype(np.uint8)
        self._fill(core, change.size)

    def _fill(self, core: Core, size: Size) -> None:
        n = len(self.features)
        most = min(max(size.window // (64 * max(n, 16)), TILES[0]), MOST_TILES)
        n_tiles = power_of_two(max(len(core.ring.classes) // 64, 1), most) if size.window else 0
        self.tiles = aligned((n_tiles, padded(n, 4) // 4, 256), np.uint8)
        self.keys = aligned(64 * n_tiles, np.uint32, _NO_ROW)
        _refill(self.address, core.address)

    def make_room(self, core: Core) -> Search:
        return Search(
            query=aligned(4 * self.tiles.shape[1], np.int8),
            nearest=aligned(64 * N_NEIGHBOUR_VOTES, np.uint32),
            weights=aligned(64, np.float32),
        )

    def state(self, core: Core) -> dict[str, Any]:
        return fields_of(self, "features places")

    def restore(self, core: Core, size: Size, saved: dict[str, Any]) -> None:
        n, n_lines = min(len(saved["features"]), MOST_FEATURES), int(core.bins.first[-1])
        self.features = expect_array(saved["features"], np.int32, (n,), "the window")
        self.places = expect_array(saved["places"], np.uint8, (n_lines,), "the window")
        expect(within(self.features, len(core.names)), "the window")
        self._fill(core, size)
