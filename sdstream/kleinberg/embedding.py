"""Section 5: the space in which stochastic discrimination is a hyperplane."""

from typing import Any

import numpy as np
from river import base

from sdstream.errors import InputError
from sdstream.inputs.batches import Floats, read_batch
from sdstream.inputs.frames import probabilities_like
from sdstream.inputs.rows import read_row
from sdstream.kleinberg.classifier import KleinbergClassifier
from sdstream.kleinberg.discriminant import VACANT
from sdstream.rectangles.covers import unpacked

N_RECTANGLES = 256


class StochasticEmbedding(base.Transformer):
    """Map a row to its X(i, j) on each rectangle, so that a linear model can tell classes apart.

    The mean of a pair's coordinates is the paper's Y(i, j): about 1 for rows of class i, and -1
    for those of j. A coordinate is named `"i|j#slot"`, with i the class that was seen first. A new
    rectangle in the same slot has the same meaning, so a later model's weight for it stays useful.

    Parameters
    ----------
    model
        Holds the rectangles, and learns with the transformer. It may be fitted or loaded already.
        By default it is a new one with 256 rectangles.
    seed
        For that default model.

    Examples
    --------
    >>> X, y = [{"x": i} for i in range(100)], ["low"] * 50 + ["high"] * 50
    >>> embedding = StochasticEmbedding(KleinbergClassifier(n_rectangles=2, seed=1).fit(X, y))
    >>> {name: round(value) for name, value in embedding.transform_one({"x": 3}).items()}
    {'low|high#0': 1, 'low|high#1': 1}
    """

    def __init__(self, model: KleinbergClassifier | None = None, seed: int | None = None) -> None:
        if model is None:
            model = KleinbergClassifier(N_RECTANGLES, seed=seed)
        elif not isinstance(model, KleinbergClassifier):
            raise InputError(f"model must be a KleinbergClassifier, not {type(model).__name__}")
        self.model, self.seed = model, seed

    @property
    def _supervised(self) -> bool:
        return True

    def _unit_test_skips(self) -> set[str]:
        """river gives every transformer a continuous target, and this one needs classes."""
        from river.checks import yield_checks

        return {check.__name__ for check in yield_checks(self) if hasattr(check, "keywords")}

    def learn_one(self, x: Any, y: Any, w: float = 1.0) -> None:
        self.model.learn_one(x, y, w)

    def learn_many(self, X: Any, y: Any, w: Any = None) -> None:
        self.model.learn_many(X, y, w)

    def transform_one(self, x: Any) -> dict[Any, float]:
        with self.model._lock:
            self.model._columns.fill_row(read_row(x))
            names, values = self._embed(self.model._columns.row)
            return dict(zip(names, values[0].tolist(), strict=True))

    def transform_many(self, X: Any) -> Any:
        """A column per rectangle: a frame like `X`, or an array."""
        with self.model._lock:
            return probabilities_like(X, *self._embed(self.model._encode(read_batch(X))))

    def _embed(self, cells: Floats) -> tuple[list[Any], Floats]:
        collection, classes = self.model._collection, self.model._labels
        slots = np.flatnonzero(collection.learner.pairs[:, 0] != VACANT)
        if not len(slots):
            return [], np.empty((len(cells), 0))
        first, second = collection.rates[slots].T
        covers = unpacked(self.model._covers(cells))[:, slots]
        pairs = zip(slots.tolist(), collection.learner.pairs[slots].tolist(), strict=True)
        names = [f"{classes[i]}|{classes[j]}#{slot}" for slot, (i, j) in pairs]
        return names, 2 * (covers - second) / (first - second) - 1
