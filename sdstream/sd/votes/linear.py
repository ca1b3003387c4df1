"""A linear vote, for the slanted boundaries that rectangles can only follow in steps."""

from typing import Any, ClassVar

import numpy as np

from sdstream.native.bits import lowest_bit
from sdstream.native.floats import LANES, padded
from sdstream.native.jit import inline, tight
from sdstream.native.state import F32, I32, F32x2, Int, State, aligned, enlarged
from sdstream.native.vectors import load, store, zeros
from sdstream.persistence.modelfile import expect, expect_array
from sdstream.rectangles.bins import unusual
from sdstream.sd.core import Change, Core, Reading, Vote, expect_classes
from sdstream.sd.job import NEGLIGIBLE, correction
from sdstream.sd.sizes import Size

CLIP = 3.0  # standard deviations
LAST_RATE, FIRST_RATE = 0.05, 4  # the second fades as the root of the concept's age


class LinearRoom(State):
    """The lines that one row touches, with their values and columns. The intercept comes last."""

    lines: I32
    values: F32
    columns: I32
    size: int


@inline
def _add_term(room: LinearRoom, core: Core, reading: Reading, f: Int, n: int) -> None:
    cell, room.columns[n] = reading.cells[0, f], f
    if cell == cell:
        room.lines[n] = core.bins.first[f] + 1
        standard = (cell - core.centres[f]) * core.scales[f]
        room.values[n] = max(-CLIP, min(CLIP, standard)) if standard == standard else 0.0
    else:
        room.lines[n], room.values[n] = core.bins.first[f] + reading.row[0, f], 1


@tight
def score(vote: "Linear", room: LinearRoom, core: Core, reading: Reading, row: int) -> None:
    weights, bins, n = vote.weights, core.bins, len(core.bins.dense)
    for k in range(n):
        _add_term(room, core, reading, np.uint64(bins.dense[k]), k)
    for word in range(len(bins.sparse)):
        features = unusual(bins, reading.row, 0, word)
        while features:
            _add_term(room, core, reading, np.uint64(64 * word + lowest_bit(features)), n)
            features &= features - np.uint64(1)
            n += 1
    room.lines[n], room.values[n], room.size = len(weights) - 1, 1, n + 1
    for c in range(0, core.n_classes, LANES):
        total = zeros(np.float32, LANES)
        for k in range(n + 1):
            total += load(weights, room.lines[k] * weights.shape[1] + c, LANES) * room.values[k]
        store(reading.scores, row * len(reading.p) + c, total)


@tight
def learn(vote: "Linear", room: LinearRoom, core: Core, reading: Reading, row: int) -> None:
    weights, step, n, length = vote.weights, reading.step, core.n_classes, np.float32(0)
    for k in range(room.size):
        length += room.values[k] * room.values[k]
    age = core.ring.rows - core.watch.began
    rate = np.float32(LAST_RATE + FIRST_RATE / np.sqrt(age)) / length
    expect_classes(core, reading, row)
    if correction(step, n, reading.label, np.float32(reading.weight), rate, length) > NEGLIGIBLE:
        for c in range(0, n, LANES):
            part = load(step, c, LANES)
            for k in range(room.size):
                here = room.lines[k] * weights.shape[1] + c
                store(weights, here, load(weights, here, LANES) + part * room.values[k])


@tight
def share(vote: "Linear", room: LinearRoom, core: Core, reading: Reading, row: int) -> None:
    for k in range(room.size - 1):
        weights = vote.weights[room.lines[k]]
        lead = (weights[reading.best] - weights[reading.rival]) * room.values[k]
        reading.shares[room.columns[k]] += reading.mix_weights[row] * lead


class Linear(Vote):
    """Numbers are standardised and share their feature's first number line; other bins count 1."""

    name: ClassVar = "linear"
    first_weights: ClassVar = {"linear": 0.1}
    Room: ClassVar = LinearRoom
    steps: ClassVar = {"score": score, "learn": learn, "share": share}

    weights: F32x2  # per line and class; the last line is the intercept

    def __init__(self) -> None:
        super().__init__(weights=np.zeros((1, 0), np.float32))

    def recut(self, core: Core, change: Change) -> None:
        old, kept, sources = self.weights, change.kept, change.new.sources.copy()
        sources[core.bins.first[:-1] + 1] = np.where(kept < 0, -1, change.old_bins.first[kept] + 1)
        self.weights = aligned((len(sources) + 1, old.shape[1]), np.float32)
        self.weights[:-1], self.weights[-1] = old[sources] * (sources >= 0)[:, None], old[-1]

    def resize(self, core: Core, old_capacity: int) -> None:
        self.weights = enlarged(self.weights, (len(self.weights), padded(core.capacity)))

    def make_room(self, core: Core) -> LinearRoom:
        lines, columns = aligned((2, len(core.names) + 1), np.int32)
        return LinearRoom(lines=lines, columns=columns, values=aligned(len(lines), np.float32))

    def state(self, core: Core) -> dict[str, Any]:
        return {"weights": self.weights[:, : core.n_classes]}

    def restore(self, core: Core, size: Size, saved: dict[str, Any]) -> None:
        shape = int(core.bins.first[-1]) + 1, core.n_classes
        self.weights = expect_array(saved["weights"], np.float32, shape, "the linear weights")
        expect(np.isfinite(self.weights).all(), "the linear weights")
        self.resize(core, 0)
