"""A learner's part of the model file. Kernels check no bounds, so loading checks them all."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdstream.native.floats import padded
from sdstream.native.state import State, aligned
from sdstream.persistence.modelfile import expect, expect_array
from sdstream.rectangles.bins import MOST_BINS, Bins, binned_rows, make_bins, usual_bins
from sdstream.rectangles.handover import DONE, IDLE
from sdstream.rectangles.index import BLOCK, EXTRA_LINES
from sdstream.rectangles.recut import SHORTEST_RING
from sdstream.rectangles.ring import Ring
from sdstream.sd.layout import make_learner, make_room, resize_tables
from sdstream.sd.learner import Learner
from sdstream.sd.pairs import MOST_PAIRS
from sdstream.sd.sizes import Size
from sdstream.sd.votes.linear import Linear
from sdstream.sd.votes.neighbours import MOST_FEATURES, make_window

# Fields whose shapes follow from the bins, the slots and the classes.
_FIELDS = {
    "learner": "votes gains count_gains round_end faded next_recut n_recuts",
    "job": "status indexes live start end oldest began rng settled rates errors born n_live "
    "unrest rehearsal_status rehearsal_rng strengths n_installed n_grown "
    "new_slots new_counts n_new",
    "linear": "weights centres scales",
    "mix": "weights spread offsets evidence",
    "watch": "usual_miss burstiness surprise level threshold calm began",
}


def state_of(model: Learner) -> dict[str, Any]:
    """The job must be done. Its result is stored as it is, not installed."""
    state = {part: fields_of(_part(model, part), names) for part, names in _FIELDS.items()}
    return state | {
        "rows": model.ring.rows,
        "bins": bins_state(model.bins),
        "ring": ring_state(model.ring),
        "pairs": model.pairs,
        "window": fields_of(model.window, "features places"),
    }


def restore(state: dict[str, Any], size: Size, width: int, n_classes: int) -> Learner:
    rows = state["rows"]
    expect(type(rows) is int and 0 <= rows < 2**62, "the row count")
    model = make_learner(size, np.zeros(1, np.uint64))
    job = model.job
    model.pairs = pairs = expect_array(state["pairs"], np.int32, (len(state["pairs"]), 3), "pairs")
    expect(len(pairs) <= MOST_PAIRS and _within(pairs[:, :2], width), "the pairs")
    width += len(pairs)
    model.bins = job.bins = bins = restore_bins(state["bins"], width)
    model.ring = job.ring = ring = restore_ring(state["ring"], bins, n_classes, rows)
    n_lines, n_slots = int(bins.first[-1]), len(state["job"]["born"])
    expect(0 < n_slots <= size.rectangles and n_slots % BLOCK == 0, "the number of rectangles")
    expect(len(state["learner"]["votes"][0]) > 3 * n_classes, "the votes")

    features = state["window"]["features"]
    features = expect_array(features, np.int32, (min(len(features), MOST_FEATURES),), "the window")
    expect(_within(features, width), "the window")
    places = expect_array(state["window"]["places"], np.uint8, (n_lines,), "the window")
    model.window = make_window(features, places, bins, ring, size.window)
    model.linear = Linear(
        weights=aligned((n_lines + 1, padded(n_classes)), np.float32),
        centres=np.zeros(width),
        scales=np.zeros(width),
    )
    job.indexes = aligned((2, n_lines + EXTRA_LINES, n_slots // 64), np.uint64)
    resize_tables(model, n_slots, n_classes)
    make_room(model, size)
    for part, names in _FIELDS.items():
        restore_fields(_part(model, part), names, state[part])

    expect(job.status[0] == job.rehearsal_status[0] in (IDLE, DONE) and job.live in (0, 1), "job")
    expect(0 <= job.start <= job.end <= rows and 0 <= model.faded <= rows, "the job's rows")
    expect(0 <= job.began <= model.watch.began < max(rows, 1), "the start of the concept")
    expect(_within(model.watch.calm, rows + 1), "the start of the concept")
    expect(
        0 < job.n_installed <= job.n_live <= n_slots and 0 <= job.n_new <= len(job.new_slots),
        "the rectangles",
    )
    expect(_within(job.new_slots, n_slots), "the new rectangles")
    expect(rows <= model.round_end <= rows + size.round, "the round")
    expect(0 < model.next_recut <= rows + size.recut, "the next recut")
    expect(
        len(ring.classes) >= min(max(model.next_recut, model.round_end), SHORTEST_RING),
        "the ring's length",
    )
    expect(
        min(model.gains.min(), model.count_gains.min(), job.rates.min(), job.unrest) > 0,
        "the gains",
    )
    return model


def fields_of(part: State, names: str) -> dict[str, Any]:
    return {name: getattr(part, name) for name in names.split()}


def restore_fields(part: State, names: str, saved: dict[str, Any]) -> None:
    """Fill in numbers, and arrays that are already allocated."""
    for name in names.split():
        target = getattr(part, name)
        if isinstance(target, np.ndarray):
            target[...] = expect_array(saved[name], target.dtype, target.shape, name)
        else:
            setattr(part, name, saved[name])
        expect(np.isfinite(getattr(part, name)).all(), f"{name} is not finite")


def bins_state(bins: Bins) -> dict[str, Any]:
    return {
        "sizes": np.diff(bins.first),
        "numbers": bins.numbers,
        "marks": bins.marks[: bins.first[-1]],
        "middles": bins.middles,
        "usual": usual_bins(bins),
    }


def restore_bins(saved: dict[str, Any], width: int) -> Bins:
    sizes, numbers, usual = (
        expect_array(saved[name], np.int32, (width,), f"the bins' {name}")
        for name in ("sizes", "numbers", "usual")
    )
    expect(_within(sizes, MOST_BINS + 1), "the number of bins")
    expect(((numbers >= 1) & (numbers <= sizes - 2) & (usual < sizes)).all(), "the number of bins")
    marks, middles = (
        expect_array(saved[name], np.float64, (int(sizes.sum()),), f"the bins' {name}")
        for name in ("marks", "middles")
    )
    return make_bins(sizes, numbers, marks, middles, usual)


def ring_state(ring: Ring) -> dict[str, Any]:
    saved = fields_of(ring, "classes weights misses cells oldest")
    return saved | {"bins": ring.bins[: len(ring.classes)]}


def restore_ring(saved: dict[str, Any], bins: Bins, n_classes: int, rows: int) -> Ring:
    length, n_cells, width = len(saved["classes"]), len(saved["cells"]), len(bins.numbers)
    expect(length.bit_count() == n_cells.bit_count() == 1, "the ring's length")
    expect(n_cells <= length, "the ring's length")
    ring = Ring(
        bins=binned_rows(length, width),
        classes=aligned(length, np.uint16),
        weights=aligned(length, np.float32),
        misses=aligned(length, np.float32),
        cells=expect_array(saved["cells"], np.float64, (n_cells, width), "the ring's cells"),
        rows=rows,
    )
    restore_fields(ring, "classes weights misses oldest", saved)
    ring.bins[:length] = expect_array(saved["bins"], np.uint8, (length, width), "the ring's bins")
    expect((ring.bins.max(axis=0) < np.diff(bins.first)).all(), "the ring's bins")
    expect(_within(ring.classes, n_classes) and ring.weights.min() >= 0, "the ring's classes")
    expect(max(rows - length, 0) <= ring.oldest < max(rows, 1), "the ring's oldest row")
    return ring


def _part(model: Learner, name: str) -> State:
    part: State = model if name == "learner" else getattr(model, name)
    return part


def _within(values: NDArray[Any], end: int) -> bool:
    return bool(((values >= 0) & (values < end)).all())
