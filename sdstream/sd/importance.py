"""Permutation importance on the rows that a model remembers.

The model has learned those rows, and knows any rare category in them by heart. So a feature of
rare values, such as names, counts only if there is evidence that it tells of new rows too.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sdstream.estimator.kinds import create
from sdstream.explain.wording import FEW_ROWS
from sdstream.inputs.cells import are_categories, category_cell
from sdstream.inputs.examples import read_examples
from sdstream.inputs.rows import Name
from sdstream.native.state import F64, U16, F64x2
from sdstream.rectangles.ring import last_rows
from sdstream.sd import layout
from sdstream.sd.answers import Learner, Rows, predict
from sdstream.sd.texts import pack_texts

MOST_SHUFFLED = 64  # features whose importance is measured; the others' is taken as zero
ANSWERS, LEAST_ROWS = 32_768, 64  # how many are worked out in all, on no fewer rows than that
CELLS, CELLS_AT_ONCE = 1 << 25, 1 << 16  # the same in cells, and with the model locked
TRIAL_ROWS = 2_048  # on which a feature of rare values is tried alone
STANDARD_ERRORS = 2  # by which it must then beat the base rates
LEAST_REPEATED = 0.005  # of its rows, for its values to be more than unique names
CLEAR_LOSS = 1.1  # times the loss that the rows had before they were learned

_UNSEEN = category_cell("")  # no row holds this category, since "" is missing


@dataclass(frozen=True)
class _Recent:
    """A copy of the latest rows, so that the model can go on learning."""

    names: list[Name]
    cells: F64x2
    classes: U16
    texts: dict[int, str]

    def words(self, cells: F64) -> list[str | None]:
        return list(map(self.texts.get, np.ascontiguousarray(cells).view(np.int64).tolist()))


def recent_rows(model: Learner, most: int) -> tuple[F64x2, U16]:
    """The cells and classes of the latest rows, oldest first."""
    ring = model.core.ring
    rows = last_rows(ring, len(ring.cells), len(ring.classes), ring.rows - ring.oldest, most)
    cells = ring.cells[rows % len(ring.cells), : layout.n_features(model)]
    return np.ascontiguousarray(cells), ring.classes[rows % len(ring.classes)]


def importances(estimator: Any) -> dict[Name, float]:
    """For each feature of an `SDClassifier`, the Brier score lost when it is shuffled."""
    with estimator._lock:
        model, names = estimator._learner, estimator.features
        cells, classes = recent_rows(model, ANSWERS)
        recent = _Recent(names, cells[:, : len(names)], classes, estimator._columns.texts(cells))
        ring, relevance = model.core.ring, layout.relevance(model)
        misses = ring.misses[last_rows(ring, len(classes)) % len(ring.misses)]
        for side in range(2):
            np.add.at(relevance, model.core.pairs[:, side], relevance[layout.n_features(model) :])
    # The sparse vote may make much of categories and text that no rectangle tests.
    relevance = relevance[: len(names)]
    relevance += are_categories(recent.cells).mean(axis=0) * relevance.max(initial=0)
    features = np.argsort(-relevance, kind="stable")[:MOST_SHUFFLED].tolist()
    n_answers = min(ANSWERS, CELLS // (len(names) + model.core.n_classes))
    n_rows = max(n_answers // (len(features) + 1), LEAST_ROWS)
    cells, classes = recent.cells[-n_rows:].copy(), classes[-n_rows:]

    repeats = {f: _repeats(recent.cells[:, f]) for f in features}
    rare = [f for f in features if 2 * (repeats[f] < FEW_ROWS).sum() > len(recent.cells)]
    doubted = [f for f in rare if not _tells_alone(recent, f)]
    if repeated := [f for f in doubted if (repeats[f] > 1).mean() > LEAST_REPEATED]:
        # Ids that come back seldom show nothing in a trial, but the model does worse without them.
        _, worse = _losses(estimator, recent, _unseen(cells, doubted), classes, [])
        if worse > CLEAR_LOSS * np.square(misses[-n_rows:]).sum():
            doubted = [f for f in doubted if f not in repeated]
    features = [f for f in features if f not in doubted]
    losses, _ = _losses(estimator, recent, _unseen(cells, doubted), classes, features)
    lost = (losses[1:] - losses[0]).clip(0).tolist()
    return dict.fromkeys(names, 0.0) | {names[f]: x for f, x in zip(features, lost, strict=True)}


def _repeats(column: F64) -> Any:
    """For each cell that is a category, how often that category occurs."""
    codes = column[are_categories(column.copy())].view(np.int64)
    _, places, counts = np.unique(codes, return_inverse=True, return_counts=True)
    return counts[places]


def _unseen(cells: F64x2, features: list[int]) -> F64x2:
    cells = cells.copy()
    cells[:, features] = np.where(are_categories(cells)[:, features], _UNSEEN, cells[:, features])
    return cells


def _tells_alone(recent: _Recent, f: int) -> bool:
    """Whether a new model that sees only this feature beats the base rates on rows it has not."""
    words, classes = recent.words(recent.cells[-TRIAL_ROWS:, f]), recent.classes[-TRIAL_ROWS:]
    classes = np.unique(classes, return_inverse=True)[1].astype(np.uint16)
    model = create(size="small", seed=0, background=False)
    proba = model.learn_examples(read_examples([{0: word} for word in words], classes), True)
    truth = np.eye(proba.shape[1])[classes[len(classes) // 2 :]]
    given = np.square(proba[-len(truth) :] - truth).sum(axis=1)
    gains = np.square(truth.mean(axis=0) - truth).sum(axis=1) - given
    return bool(gains.sum() > STANDARD_ERRORS * gains.std() * np.sqrt(len(gains)))


def _losses(
    estimator: Any, recent: _Recent, cells: F64x2, classes: U16, features: list[int]
) -> tuple[F64, float]:
    """The rows' Brier score, then that with each feature shuffled; and their squared misses."""
    n, width = len(features) + 1, cells.shape[1]
    shuffled = cells[np.random.default_rng(0).permutation(len(cells))][:, features]
    losses, misses = np.zeros(n), 0.0
    step = max(CELLS_AT_ONCE // (n * (width + len(estimator.classes) + MOST_SHUFFLED)), 1)
    for start in range(0, len(cells), step):
        rows = slice(start, start + step)
        variants = np.tile(cells[rows], (n, 1, 1))
        variants[np.arange(1, n), :, features] = shuffled[rows].T
        errors = _answers(estimator, recent, variants.reshape(n * len(cells[rows]), width))
        errors = errors.reshape(n, len(cells[rows]), -1)
        own = np.arange(errors.shape[1]), classes[rows]
        errors[:, *own] -= 1
        losses += np.square(errors).sum(axis=(1, 2))
        misses += np.square(errors[0][own]).sum()
    return losses, misses


def _answers(estimator: Any, recent: _Recent, cells: F64x2) -> F64x2:
    with estimator._lock:
        model, columns = estimator._learner, estimator._columns
        placed = np.full((len(cells), columns.width + 1), np.nan)  # and one for features since gone
        if columns.names == recent.names:
            placed[:, : cells.shape[1]] = cells
        else:
            placed[:, [columns.slots.get(name, -1) for name in recent.names]] = cells
        slots = np.array(sorted(estimator._text_columns.values()), np.intp)
        rows, places = np.nonzero(are_categories(np.ascontiguousarray(placed[:, slots])))
        words = [word or "" for word in recent.words(placed[rows, slots[places]])]
        counts = np.bincount(rows, minlength=len(cells)).tolist()
        texts = pack_texts(counts, list(zip(slots[places].tolist(), words, strict=True)))
        out = np.empty((len(cells), len(estimator.classes)))
        asked = Rows(cells=np.ascontiguousarray(placed[:, :-1]), out=out, texts=texts)
        reading = layout.make_reading(model)
        reading.margin = 0  # these rows would be their own nearest neighbours
        predict(model.address, reading.address, asked.address)
        return out
