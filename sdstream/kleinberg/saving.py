"""A collection's part of the model file. The running job is left out, and posted again."""

from typing import Any

import numpy as np

from sdstream.estimator.settings import real, whole
from sdstream.kleinberg.collection import FAINTEST, LONGEST_ROUND, RECUT_ROWS, Collection
from sdstream.kleinberg.discriminant import VACANT
from sdstream.kleinberg.learner import SHARPEST
from sdstream.persistence.modelfile import expect, expect_array
from sdstream.rectangles.index import EXTRA_LINES, make_index
from sdstream.rectangles.saving import bins_state, fields_of, restore_bins, restore_ring, ring_state

_LARGE = 2**62
_SAVED = "key", "rates", "born", "visits", "n_jobs", "round_start", "round_end", "next_recut"


def state_of(collection: Collection) -> dict[str, Any]:
    model = collection.learner
    state = fields_of(model, "pairs hits masses priors by_least least_lead sharpness curvature")
    state |= {name: getattr(collection, name) for name in _SAVED}
    return state | {
        "bins": bins_state(model.bins),
        "ring": ring_state(model.ring),
        "index": model.index[:-EXTRA_LINES],
    }


def restore(
    collection: Collection, state: dict[str, Any], rows: int, width: int, n_classes: int
) -> None:
    """Fill a new collection."""
    model, n = collection.learner, collection.recipe.n_rectangles

    def amounts(name: str, shape: tuple[int, ...], dtype: Any = np.float64) -> Any:
        array = expect_array(state[name], dtype, shape, f"the {name}")
        expect(((array >= 0) & (array < _LARGE)).all(), f"the {name}")
        return array

    model.masses, model.priors = amounts("masses", (n_classes,)), amounts("priors", (n_classes,))
    model.hits, collection.rates = amounts("hits", (n, 2)), amounts("rates", (n, 2))
    collection.visits = amounts("visits", (n_classes, n_classes), np.int64)
    collection.born = amounts("born", (n,), np.int64)
    n_used = int(np.count_nonzero(collection.born))
    model.pairs = expect_array(state["pairs"], np.int32, (n, 2), "the pairs")
    live = (model.pairs != VACANT).any(axis=1)
    first, second = model.pairs[live].T
    expect(collection.born[:n_used].all() and not live[n_used:].any(), "the slots in use")
    expect(((first >= 0) & (first < second) & (second < n_classes)).all(), "the pairs")
    expect((abs(np.diff(collection.rates[live])) >= FAINTEST).all(), "the rates")

    model.by_least = whole("by_least", state["by_least"], 0, 1)
    model.least_lead = real("least_lead", state["least_lead"], -1, 1)
    model.sharpness = real("sharpness", state["sharpness"], 0, SHARPEST)
    model.curvature = real("curvature", state["curvature"], 0, 1e100)
    collection.key = whole("key", state["key"], 0, 2**64 - 1)
    collection.n_jobs = whole("n_jobs", state["n_jobs"], 0, _LARGE)
    start = whole("round_start", state["round_start"], max(rows - LONGEST_ROUND, 0), rows)
    collection.round_start = start
    collection.round_end = whole("round_end", state["round_end"], rows + 1, start + LONGEST_ROUND)
    collection.next_recut = whole("next_recut", state["next_recut"], 0, rows + RECUT_ROWS)

    model.bins = bins = restore_bins(state["bins"], width)
    model.ring = collection.job.ring = restore_ring(state["ring"], bins, n_classes, rows)
    n_words = model.index.shape[1]
    lines = expect_array(state["index"], np.uint64, (int(bins.first[-1]), n_words), "the index")
    model.index = make_index(bins, lines, 64 * n_words, n_used)
    collection.make_room(n_classes)
    collection.post_round()
