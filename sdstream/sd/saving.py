"""A learner's part of the model file. Kernels check no bounds, so loading checks them all.

Every shape comes from the file, so a file opens whatever its `size` stands for now.
"""

from typing import Any

import numpy as np

from sdstream.inputs.rows import Name
from sdstream.native.state import State, aligned
from sdstream.persistence.modelfile import expect, expect_array
from sdstream.rectangles.handover import DONE, IDLE
from sdstream.rectangles.index import BLOCK, EXTRA_LINES, MOST_SLOTS
from sdstream.rectangles.recut import SHORTEST_RING
from sdstream.rectangles.saving import (
    bins_state,
    fields_of,
    restore_bins,
    restore_fields,
    restore_ring,
    ring_state,
    within,
)
from sdstream.sd import layout
from sdstream.sd.answers import Learner
from sdstream.sd.ballot import SCORES
from sdstream.sd.pairs import KINDS_OF_PAIR
from sdstream.sd.sizes import Size
from sdstream.sd.unknown import Unknown

# Fields whose shapes follow from the bins and the slots.
_FIELDS = {
    "learner": "round_end faded next_recut n_recuts n_corrections n_refreshed",
    "core": "centres scales",
    "job": "status indexes live start end oldest began rng rates errors born n_live "
    "volatility rehearsal_status rehearsal_rng strengths n_installed n_grown",
    "watch": "usual_miss burstiness surprise level threshold calm began",
    "mix": "delay",
    "runs": "total previous label surprise length n_repeats due",
}


def _parts(model: Learner) -> dict[str, State]:
    core = model.core
    return {
        "learner": model,
        "core": core,
        "job": core.job,
        "watch": core.watch,
        "runs": model.runs,
        "mix": model.mix,
    }


def _by_class(model: Learner) -> dict[str, Any]:
    """Views of the tables that have room for more classes than there are."""
    job, n = model.core.job, model.core.n_classes
    return {
        "settled": job.settled[:, :n],
        "new_slots": job.new_slots[: job.n_new],
        "new_counts": job.new_counts[: job.n_new, :n],
        "offsets": model.mix.offsets[:n],
        "evidence": model.mix.evidence[:n],
        "counts": model.runs.counts[:n],
        "repeats": model.runs.repeats[:n],
    }


def state_of(model: Learner) -> dict[str, Any]:
    """The job must be done. Its result is stored as it is, not installed."""
    core, n = model.core, len(SCORES)
    return {name: fields_of(part, _FIELDS[name]) for name, part in _parts(model).items()} | {
        "rows": core.ring.rows,
        "bins": bins_state(core.bins),
        "ring": ring_state(core.ring),
        "pairs": core.pairs,
        "tables": _by_class(model),
        "votes": {vote.name: vote.state(core) for vote in layout.votes_of(model)},
        "weights": {
            "scores": SCORES,
            "weights": model.mix.weights[:n],
            "spread": model.mix.spread[:n, :n],
        },
        "unknown": fields_of(model.unknown, "features others gaps donors weights"),
    }


def restore(
    state: dict[str, Any], size: Size, names: list[Name], width: int, n_classes: int
) -> Learner:
    rows = state["rows"]
    expect(type(rows) is int and 0 <= rows < 2**62, "the row count")
    model = layout.make_learner(size, np.zeros(1, np.uint64))
    core, job = model.core, model.core.job
    core.pairs = pairs = expect_array(state["pairs"], np.int32, (len(state["pairs"]), 3), "pairs")
    expect(within(pairs[:, :2], width) and np.isin(pairs[:, 2], KINDS_OF_PAIR).all(), "the pairs")
    core.bins = job.bins = bins = restore_bins(state["bins"], width + len(pairs))
    core.ring = job.ring = ring = restore_ring(state["ring"], bins, n_classes, rows)
    core.centres, core.scales = np.zeros((2, len(bins.numbers)))
    layout.name_columns(core, names)
    n_slots, job.n_new = len(state["job"]["born"]), len(state["tables"]["new_slots"])
    expect(0 < n_slots <= MOST_SLOTS and n_slots % BLOCK == 0, "the number of rectangles")
    expect(np.shape(state["tables"]["settled"]) == (n_slots, n_classes), "the settled votes")
    expect(np.shape(state["tables"]["new_counts"]) == (job.n_new, n_classes), "the new rectangles")
    job.indexes = aligned((2, int(bins.first[-1]) + EXTRA_LINES, n_slots // 64), np.uint64)
    layout.resize(model, n_slots, n_classes)
    for name, part in _parts(model).items():
        restore_fields(part, _FIELDS[name], state[name])
    for vote in layout.votes_of(model):
        vote.restore(core, size, state["votes"].get(vote.name, {}))  # a newer vote starts empty
    layout.make_room(model, size)
    for name, table in _by_class(model).items():
        table[...] = expect_array(state["tables"][name], table.dtype, table.shape, name)
        expect(np.isfinite(table).all(), f"{name} is not finite")
    job.settled[:, core.capacity] = job.rates
    _restore_mix(model, state["weights"])
    model.unknown = _restore_unknown(state["unknown"], width)

    expect(job.status[0] == job.rehearsal_status[0] in (IDLE, DONE) and job.live in (0, 1), "job")
    expect(0 <= job.start <= job.end <= rows and 0 <= model.faded <= rows, "the job's rows")
    expect(0 <= job.began <= core.watch.began < max(rows, 1), "the start of the concept")
    expect(within(core.watch.calm, rows + 1), "the start of the concept")
    expect(0 < job.n_installed <= job.n_live <= n_slots, "the rectangles")
    expect(within(job.new_slots, n_slots), "the new rectangles")
    expect(rows <= model.round_end <= rows + SHORTEST_RING // 2, "the round")
    expect(model.next_recut > 0 and 0 <= model.n_refreshed <= SHORTEST_RING, "the next recut")
    expect(
        len(ring.classes) >= min(max(model.next_recut, model.round_end), SHORTEST_RING),
        "the ring's length",
    )
    expect(min(job.rates.min(), job.volatility) > 0, "the rates")
    expect(
        0 <= model.runs.label < n_classes and min(model.runs.total, model.mix.delay) >= 0, "the run"
    )
    return model


def _restore_mix(model: Learner, saved: dict[str, Any]) -> None:
    """Scores go by name, and one that the file lacks keeps its first weight."""
    places, n = [SCORES.index(name) for name in saved["scores"]], len(saved["scores"])
    model.mix.weights[places] = expect_array(saved["weights"], np.float64, (n,), "the mix")
    spread = expect_array(saved["spread"], np.float64, (n, n), "the mix")
    model.mix.spread[np.ix_(places, places)] = spread
    expect(np.isfinite(spread).all() and np.isfinite(model.mix.weights).all(), "the mix")


def _restore_unknown(saved: dict[str, Any], width: int) -> Unknown:
    n, n_donors = len(saved["features"]), len(saved["weights"])
    unknown = Unknown(
        features=expect_array(saved["features"], np.int32, (n,), "the donors"),
        others=expect_array(saved["others"], np.int32, (n,), "the donors"),
        gaps=expect_array(saved["gaps"], np.int32, (n, 2), "the donors"),
        donors=expect_array(saved["donors"], np.float64, (n_donors, n), "the donors"),
        weights=expect_array(saved["weights"], np.float64, (n_donors,), "the donors"),
    )
    expect(n <= width and within(unknown.features, width), "the donors")
    expect(
        not n or (n_donors and 0 < unknown.weights.min() <= unknown.weights.max() <= 1),
        "the donors",
    )
    return unknown
