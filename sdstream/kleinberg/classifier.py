"""The estimator around the paper's discriminant."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sdstream.errors import InputError
from sdstream.estimator.base import Classes, Estimator
from sdstream.estimator.explaining import Explaining
from sdstream.estimator.learning import NO_CLASSES, NO_WEIGHTS
from sdstream.estimator.settings import one_of, real, whole
from sdstream.estimator.weights import FLOOR
from sdstream.explain.explanation import Rule
from sdstream.explain.wording import Wording
from sdstream.inputs.batches import Floats, read_labels, read_weights
from sdstream.inputs.examples import Examples
from sdstream.inputs.rows import Label, Name
from sdstream.kleinberg import saving
from sdstream.kleinberg.collection import FAINTEST, Collection, Recipe
from sdstream.kleinberg.learner import (
    COMPARE,
    COUNT,
    KEEP,
    PRIOR_FLOOR,
    SHARPEN,
    cover_votes,
    observe,
)
from sdstream.native.rng import check_seed, seeded
from sdstream.native.state import U64x2
from sdstream.rectangles.covers import cover_words
from sdstream.rectangles.erase import erase_rows
from sdstream.rectangles.handover import RUNNING
from sdstream.rectangles.index import MOST_TESTS
from sdstream.rectangles.recut import kept_columns

MOST_RECTANGLES = 32_768
SOON = 64  # rows after which a new feature gets real bins; more where recuts cost more

_LEARN = KEEP | COUNT | COMPARE | SHARPEN


class KleinbergClassifier(Explaining):
    """Stochastic discrimination as Kleinberg (1996) defines it, on a stream or a fixed table.

    Each pair of classes (i, j) has its own rectangles. One that covers a share r_i of class i and
    r_j of class j gives a row `X = 2 (χ - r_j) / (r_i - r_j) - 1`, where χ is 1 inside it and 0
    outside. Y(i, j) is the mean of X, and a class's score k combines its Ys. The shares follow
    the stream, a rectangle stays only while they differ enough, and new rectangles are chosen to
    help the rows whose own Y is lowest.

    The paper answers with the highest k, as if all classes were equally frequent; `balanced=True`
    comes to much the same. By default a class's probability goes as its recent frequency times
    `exp(sharpness * k)`, with the sharpness learned.

    Parameters
    ----------
    n_rectangles
        How many to keep, shared equally among the pairs of classes.
    enrichment
        The least `|r_i - r_j|` of a rectangle. Fainter ones add noise, but can follow finer
        detail. By default it falls from 0.15 to 0.05 as a pair has more rectangles and rows.
    depth
        The most tests in a rectangle. More follow finer detail, and carry over less well.
    tries
        Each test is the best of this many random ones.
    combine
        `"mean"` is the paper's k. `"least"` takes a class's worst Y, which needs no neutrality.
        By default the mean is used, unless the least has lately been right on 1% more rows.
    form
        `"X"`, or `"U"` for the paper's type-U form: the share of a pair's rectangles that cover a
        row, against the share expected half-way between the two classes.
    seed
        Makes the model a pure function of its rows.
    background
        Look for new rectangles on another thread. The answers are the same either way.
    balanced
        Answer as if all classes were equally frequent.
    categorical
        Features whose numbers are only codes.
    time
        The column that holds each event's time, which is then no feature.

    Examples
    --------
    >>> X = [{"x": x, "y": y} for x in range(20) for y in range(20)]
    >>> y = ["in" if abs(row["x"] - 10) + abs(row["y"] - 10) < 7 else "out" for row in X]
    >>> model = KleinbergClassifier(n_rectangles=200, seed=1).fit(X, y)
    >>> model.predict_one({"x": 9, "y": 12}), model.predict_one({"x": 2, "y": 17})
    ('in', 'out')
    """

    kind = "kleinberg"

    def __init__(
        self,
        n_rectangles: int = 4_096,
        enrichment: float | None = None,
        depth: int = 6,
        tries: int = 32,
        combine: str | None = None,
        form: str = "X",
        seed: int | None = None,
        background: bool = True,
        balanced: bool = False,
        categorical: Sequence[Name] = (),
        time: Name | None = None,
    ) -> None:
        super().__init__(balanced, categorical, time)
        self.n_rectangles = whole("n_rectangles", n_rectangles, 1, MOST_RECTANGLES)
        self.enrichment = (
            None if enrichment is None else real("enrichment", enrichment, FAINTEST, 1)
        )
        self.depth = whole("depth", depth, 1, MOST_TESTS)
        self.tries = whole("tries", tries, 1, 1_024)
        self.combine = one_of("combine", combine, (None, "mean", "least"))
        self.form = one_of("form", form, ("X", "U"))
        self.seed = check_seed(seed)
        self.background = one_of("background", background, (True, False))
        shape = self.n_rectangles, self.enrichment, self.depth, self.tries
        recipe = Recipe(*shape, self.combine, form == "U", self.background)
        self._collection = Collection(recipe, int(seeded(seed)[0]))
        self._named = 0  # columns that have held a feature

    def fit(self, X: Any, y: Any, w: Any = None) -> Self:
        """Start afresh from a table in any order. The model can go on learning afterwards."""
        batch = self._read_batch(X)
        labels, weights = read_labels(y, len(batch)), read_weights(w, len(batch))
        census = _Census(self.balanced, self.categorical, self.time)
        census.learn_examples(Examples(batch, labels, weights))
        if not census.classes:
            raise InputError("there is no row with a weight above 0 to fit")
        weights = np.ones(len(batch)) if weights is None else weights / weights.max()
        kept = weights > 0
        numbers = np.array([census._numbers.get(label, 0) for label in labels.values], np.int32)
        classes, weights = numbers[labels.codes][kept], weights[kept]
        weights = np.maximum(weights / weights.mean(), FLOOR)
        collection = Collection(self._collection.recipe, int(seeded(self.seed)[0]))
        collection.fit(census._encode(batch, remember=True)[kept], classes, weights)
        with self._lock:
            vars(self).update(vars(census), _lock=self._lock, _collection=collection)
            self._named = len(self._columns.slots)
        return self

    def scores_one(self, x: Any) -> dict[Label, float]:
        """The paper's k for each class. It is about 1 for the row's own class."""
        with self._lock:
            self._answer(x)
            scores = self._collection.learner.scores[self._order].tolist()
            return dict(zip(self.classes, scores, strict=True))

    def _lead(self, proba: Floats, best: int, rival: int) -> float:
        return float(np.log(proba[best] / proba[rival]))

    def _reasons(self, best: int, rival: int, top: int) -> tuple[list[Rule], dict[str, float]]:
        model = self._collection.learner
        slots, votes = cover_votes(model, best, rival)
        wording, rules = Wording(model.bins, model.ring, self._columns, model.row[0]), []
        for k in np.argsort(-abs(votes), kind="stable")[: min(top, np.count_nonzero(votes))]:
            slot = int(slots[k])
            counts = {
                self._labels[c]: float(n)
                for c, n in zip(model.pairs[slot], model.hits[slot], strict=True)
            }
            text = wording.rectangle(model.index, slot)
            rules.append(Rule(text, self._labels[best], counts, float(votes[k])))
        prior_lead = self._lead(model.priors + PRIOR_FLOOR, best, rival)
        return rules, {"the classes' frequencies": prior_lead}

    def _reshape(self, width: int, n_classes: int, renamed: list[int]) -> None:
        collection, model = self._collection, self._collection.learner
        cleared = [slot for slot in renamed if slot < self._named]
        self._named, old_width = len(self._columns.slots), len(model.bins.numbers)
        if cleared or width != old_width or not len(model.priors):
            collection.next_round(n_classes, kept_columns(old_width, width, cleared))
        elif n_classes != len(model.priors):
            collection.next_round(n_classes)
        if renamed:
            collection.next_recut = min(collection.next_recut, model.ring.rows + max(SOON, width))

    def _keep_columns(self, kept: Classes) -> None:
        self._named = len(kept)
        self._collection.next_round(len(self.classes), kept)

    def _erase(self, slot: int, cells: Floats) -> None:
        collection = self._collection
        collection.end_round()
        erase_rows(collection.learner.ring, collection.learner.bins, slot, cells)
        collection.start_round()

    def _learn(self, cells: Floats, classes: Classes, weights: Floats, out: Floats) -> None:
        collection, model = self._collection, self._collection.learner
        while (n := collection.round_end - model.ring.rows) <= len(cells):
            with self._changing():
                observe(model.address, cells[:n], classes[:n], weights[:n], out[:n], _LEARN)
                is_due = model.ring.rows >= collection.next_recut
                kept = np.arange(self._columns.width, dtype=np.int32) if is_due else None
                collection.next_round(len(model.priors), kept)
            cells, classes, weights, out = cells[n:], classes[n:], weights[n:], out[n:]
        observe(model.address, cells, classes, weights, out, _LEARN)

    def _predict(self, cells: Floats, out: Floats) -> None:
        observe(self._collection.learner.address, cells, NO_CLASSES, NO_WEIGHTS, out, 0)

    def room(self) -> int:
        collection = self._collection
        left = collection.round_end - collection.learner.ring.rows
        return max(left, 1) - int(collection.job.status[0] == RUNNING)

    def describe(self) -> dict[str, Any]:
        live, grown = self._collection.n_live, int(self._collection.born.max())
        counts = {"rectangles": live, "rectangles_grown": grown, "rectangles_retired": grown - live}
        combine = "least" if self._collection.learner.by_least else "mean"
        return super().describe() | counts | {"combine": combine}

    def _covers(self, cells: Floats) -> U64x2:
        return cover_words(self._collection.learner.bins, self._collection.learner.index, cells)

    def _slots_of(self, i: int, j: int) -> NDArray[np.bool_]:
        """Which slots of the index hold a rectangle for these two classes."""
        model = self._collection.learner
        own = np.flatnonzero((model.pairs == sorted((i, j))).all(axis=1))
        return np.isin(np.arange(64 * model.index.shape[1]), own)

    def _held_cells(self) -> Iterable[Floats]:
        model = self._collection.learner
        return model.ring.cells, model.bins.marks

    def _state(self) -> dict[str, Any]:
        return saving.state_of(self._collection)

    def _restore(self, state: dict[str, Any]) -> None:
        self._named, width = len(self._columns.slots), self._columns.width
        saving.restore(self._collection, state, self._rows_seen, width, len(self.classes))


class _Census(Estimator):
    """Learns only a table's features and classes, by the same rules as on a stream."""

    def _ignore(self, *_: Any, **__: Any) -> Any:
        return ()

    _reshape = _keep_columns = _erase = _ignore
    _learn = _predict = _state = _restore = _held_cells = _ignore
