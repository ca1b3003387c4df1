"""The first half of every estimator: what a kind of model must provide, and single rows."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from river import base

from sdstream.errors import InputError
from sdstream.estimator.locking import Broken, model_lock, signals_held
from sdstream.estimator.weights import Weights, balance
from sdstream.inputs.batches import Floats
from sdstream.inputs.columns import Columns
from sdstream.inputs.rows import (
    Label,
    Name,
    Row,
    check_classes,
    read_label,
    read_name,
    read_row,
    read_weight,
)

Classes: TypeAlias = NDArray[np.int32]


_PLAIN_LABELS = (bool, int, str)
NO_CLASSES, NO_WEIGHTS, _NO_ROWS = np.empty(0, np.int32), np.empty(0), np.empty((0, 0))


class Core(base.Classifier):
    """A subclass fills in the abstract methods.

    They see only cells (see `inputs.cells`) and class numbers, always in writable C-ordered
    arrays, and are called with the model locked.
    """

    def __init__(self, balanced: bool = False, categorical: Sequence[Name] = ()) -> None:
        if not isinstance(balanced, bool):
            raise InputError(f"balanced must be true or false, not {balanced!r}")
        if not isinstance(categorical, list | tuple):
            raise InputError(f"categorical must be a list of feature names, not {categorical!r}")
        self.balanced = balanced
        self.categorical = list(map(read_name, categorical))  # river cannot clone an empty tuple
        self.classes: list[Label] = []
        self.rows_learned = 0
        self._numbers: dict[Label, int] = {}
        self._totals = np.zeros(0)  # weight per class, kept only when balanced
        self._columns = Columns(self.categorical)
        self._weights = Weights()
        self._lock = model_lock()

    # What a subclass provides

    @abc.abstractmethod
    def _reshape(self, width: int, n_classes: int, renamed: list[int]) -> None:
        """Make room for this many columns and classes; neither ever shrinks.

        The columns in `renamed` now hold a new feature, which earlier rows lack. The first call
        comes before any other method is used.
        """

    @abc.abstractmethod
    def _learn(self, cells: Floats, classes: Classes, weights: Floats, out: Floats) -> None:
        """Learn rows in order. Unless `out` is empty, write each row's prior prediction there."""

    @abc.abstractmethod
    def _predict(self, cells: Floats, out: Floats) -> None:
        """Write probabilities that sum to 1, a row of `out` for each row of `cells`."""

    @abc.abstractmethod
    def _state(self) -> dict[str, Any]:
        """All that later answers depend on, as arrays and msgpack's plain types."""

    @abc.abstractmethod
    def _restore(self, state: dict[str, Any]) -> None:
        """Check and take over a `_state()`. Columns, classes and `rows_learned` are already set."""

    @abc.abstractmethod
    def _held_cells(self) -> Iterable[Floats]:
        """Arrays that hold every category whose text the model may still have to show."""

    def _learn_row(self, number: int, weight: float) -> None:
        """Learn `self._columns.row`."""
        self._learn(self._columns.row, np.array([number], np.int32), np.array([weight]), _NO_ROWS)

    def _predict_row(self) -> list[float]:
        """The probabilities of `self._columns.row`."""
        out = np.empty((1, len(self.classes)))
        self._predict(self._columns.row, out)
        proba: list[float] = out[0].tolist()
        return proba

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Around any change of several steps, since kernels trust the arrays to match."""
        with signals_held():
            try:
                yield
            except BaseException as error:
                self._lock = Broken(error)
                raise

    @property
    def features(self) -> list[Name]:
        """The names of the features that the model uses."""
        return self._columns.names

    # One row

    def learn_one(self, x: Any, y: Any, w: float = 1.0) -> None:
        """Learn that row `x` has class `y`. The weight `w` is relative to other rows' weights."""
        if type(w) is not float or w != 1.0:
            w = read_weight(w)
        with self._lock:
            number = self._numbers.get(y if type(y) in _PLAIN_LABELS else read_label(y))
            columns = self._columns
            if number is None or columns.is_crowded or not columns.fill_quickly(x):
                row, label = read_row(x), read_label(y)
                if number is None:
                    self.check_labels([label])
                if not w:
                    return
                number = self._meet(row, label)
                columns.fill_row(row, remember=True)
            elif not w:
                return
            if w != 1.0 or self._weights.history is not None:
                w = self._weights.relative(np.array([w]), 1, self.rows_learned).item()
            # Ctrl-C is noticed as the kernel returns, and the row must have been counted by then.
            self.rows_learned += 1
            if self.balanced:
                self._totals[number] += w
            self._learn_row(number, w)

    def predict_proba_one(self, x: Any, **kwargs: Any) -> dict[Any, float]:
        """The probability of every class seen so far."""
        with self._lock:
            return dict(zip(self.classes, self._answer(x), strict=True))

    def predict_one(self, x: Any, **kwargs: Any) -> Any:
        """The likeliest class, or None before anything is learned."""
        with self._lock:
            proba = self._answer(x)
            return self.classes[proba.index(max(proba))] if proba else None

    def _answer(self, x: Any) -> list[float]:
        if not self._columns.fill_quickly(x):
            self._columns.fill_row(read_row(x))
        if not self.classes:
            return []
        proba = self._predict_row()
        if self.balanced:
            balance(row := np.array([proba]), self._totals, NO_CLASSES, NO_WEIGHTS)
            proba = row[0].tolist()
        return proba

    def check_labels(self, values: Sequence[Label], pending: Iterable[Label] = ()) -> None:
        """Refuse labels that could not be learned after the `pending` ones."""
        if any(value not in self._numbers for value in values):
            check_classes([*self.classes, *pending, *values])

    def _meet(self, row: Row, label: Label) -> int:
        """Register what is new in a labelled row, and return its class's number."""
        columns, is_new = self._columns, label not in self._numbers
        columns.prune_words(self._held_cells)
        seats = columns.count(row, self.rows_learned)
        if is_new or seats:
            with self._changing():
                if is_new:
                    self._numbers[label] = len(self.classes)
                    self.classes = [*self.classes, label]  # earlier answers keep their own list
                    self._totals = np.append(self._totals, 0.0)
                columns.seat(seats)
                self._reshape(columns.width, len(self.classes), list(seats.values()))
        return self._numbers[label]

    @property
    def _multiclass(self) -> bool:
        return True
