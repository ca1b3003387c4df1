"""The quantities of the paper's Section 4, measured on a trained model's rectangles."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdstream.errors import InputError
from sdstream.estimator.settings import real
from sdstream.inputs.batches import Floats, read_batch, read_labels
from sdstream.inputs.rows import Label
from sdstream.kleinberg.classifier import KleinbergClassifier
from sdstream.native.state import U64x2
from sdstream.rectangles.covers import unpacked
from sdstream.sd.classifier import SDClassifier

CHUNK = 512  # rows whose covers are unpacked at a time


@dataclass(frozen=True)
class PairMeasures:
    """How well the rectangles of an ordered pair of classes (i, j) meet the paper's conditions.

    r_c is the share of class c's training rows that a rectangle covers.
    """

    n_rectangles: int
    enrichment_degree: float  # the least |r_i - r_j|
    mean_enrichment: float
    # The greatest (r_k - r_j) / (r_i - r_j) for any other class k; neutral means below 1.
    neutrality_degree: float | None
    mean_neutrality: float | None  # the same with a mean over rectangles, which decides Y on k
    # Take each rectangle or its complement, whichever favours i, and for each row of i the share
    # of those that cover it. This is 1 less twice their standard deviation: 1 is fully uniform.
    uniformity: float
    separation: float  # the paper's a(M, TR): the share of i with Y >= 0, less that of j

    @property
    def bound(self) -> float:
        """Theorem 1: the least expected `separation`, if the rectangles were fully uniform."""
        return 1 - 2 / (self.enrichment_degree**2 * self.n_rectangles)

    def rectangles_needed(self, u: float) -> int:
        """Theorem 1: so many such rectangles give an expected `separation` above 1 - 1 / u."""
        return math.floor(2 * u / self.enrichment_degree**2) + 1


@dataclass(frozen=True)
class Measures:
    """The last three are None without a test set."""

    pairs: dict[tuple[Label, Label], PairMeasures]
    training_accuracy: float
    test_accuracy: float | None = None
    projectability: float | None = None  # 1 less the drop in accuracy from training to test
    weak_projectability: float | None = None  # 1 less the mean change in a rectangle's r_c


def measure(
    model: KleinbergClassifier | SDClassifier,
    X: Any,
    y: Any,
    X_test: Any = None,
    y_test: Any = None,
    enrichment: float = 0.05,
) -> Measures:
    """Measure a model on its training rows and, if given, on test rows.

    A pair's rectangles are those that a `KleinbergClassifier` keeps for it. Those of an
    `SDClassifier` belong to no pair, so each pair has all with at least this `enrichment` for it.

    >>> X, y = [{"x": i} for i in range(100)], [i >= 50 for i in range(100)]
    >>> found = measure(KleinbergClassifier(n_rectangles=50, seed=1).fit(X, y), X, y)
    >>> found.training_accuracy, found.pairs[True, False].enrichment_degree >= 0.1
    (1.0, True)
    """
    if not isinstance(model, KleinbergClassifier | SDClassifier):
        raise InputError(f"only a model of rectangles can be measured, not {type(model).__name__}")
    if (X_test is None) != (y_test is None):
        raise InputError("give both X_test and y_test, or neither")
    enrichment = real("enrichment", enrichment, 1e-12, 1)
    with model._lock:
        accuracy, words = _look(model, X, y)
        rates = {c: _rates(rows) for c, rows in words.items()}
        pairs, used = {}, np.zeros_like(next(iter(rates.values())), bool)
        for i, j in itertools.permutations(words, 2):
            if isinstance(model, KleinbergClassifier):
                own = model._slots_of(i, j) & (rates[i] != rates[j])
            else:
                own = abs(rates[i] - rates[j]) >= enrichment
            used |= own
            if own.any():
                pairs[model._labels[i], model._labels[j]] = _pair(i, j, own, rates, words)
        if X_test is None:
            return Measures(pairs, accuracy)
        test_accuracy, test_words = _look(model, X_test, y_test)
        moves = [abs(rates[c] - _rates(test_words[c]))[used] for c in words.keys() & test_words]
        weak = 1 - float(np.mean(moves)) if np.size(moves) else None
        return Measures(pairs, accuracy, test_accuracy, 1 - (accuracy - test_accuracy), weak)


def _look(
    model: KleinbergClassifier | SDClassifier, X: Any, y: Any
) -> tuple[float, dict[int, U64x2]]:
    """The model's accuracy on these rows, and the covers of each class's rows."""
    batch = read_batch(X)
    labels = read_labels(y, len(batch))
    classes = np.array([model._numbers.get(label, -1) for label in labels.values])[labels.codes]
    if not (classes >= 0).any():
        raise InputError("none of these rows has a class that the model has learned")
    accuracy = float(
        (np.take(model._order, model.predict_batch(batch).argmax(axis=1)) == classes).mean()
    )
    starts = range(0, len(batch), CHUNK)
    words = np.vstack([model._covers(model._encode(batch[i : i + CHUNK])) for i in starts])
    return accuracy, {c: words[classes == c] for c in np.unique(classes[classes >= 0]).tolist()}


def _chunks(words: U64x2) -> Iterator[NDArray[np.uint8]]:
    return (unpacked(words[start : start + CHUNK]) for start in range(0, len(words), CHUNK))


def _rates(words: U64x2) -> Floats:
    return np.asarray(sum(chunk.sum(axis=0) for chunk in _chunks(words)) / len(words))


def _pair(
    i: int, j: int, own: NDArray[np.bool_], rates: dict[int, Floats], words: dict[int, U64x2]
) -> PairMeasures:
    low, gaps = rates[j][own], rates[i][own] - rates[j][own]

    def means(c: int, factors: Floats) -> Floats:
        """Over the pair's rectangles, of χ times a factor, for each row of class c."""
        return np.concatenate([chunk[:, own] @ factors for chunk in _chunks(words[c])]) / len(gaps)

    wins = [(means(c, 2 / gaps) - np.mean(2 * low / gaps) - 1 >= 0).mean() for c in (i, j)]
    others = np.array([(rates[k][own] - low) / gaps for k in rates if k not in (i, j)])
    return PairMeasures(
        n_rectangles=len(gaps),
        enrichment_degree=float(abs(gaps).min()),
        mean_enrichment=float(abs(gaps).mean()),
        neutrality_degree=float(others.max()) if len(others) else None,
        mean_neutrality=float(others.mean(axis=1).max()) if len(others) else None,
        uniformity=1 - 2 * float(means(i, np.sign(gaps)).std()),
        separation=float(wins[0] - wins[1]),
    )
