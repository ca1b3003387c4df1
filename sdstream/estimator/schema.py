"""A model's features and classes: how they come, go and are erased."""

import inspect
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np

from sdstream.errors import InputError
from sdstream.estimator.hooks import Hooks
from sdstream.estimator.locking import Broken, model_lock, signals_held
from sdstream.estimator.weights import Weights
from sdstream.inputs.batches import Batch
from sdstream.inputs.cells import are_present
from sdstream.inputs.columns import Columns
from sdstream.inputs.erasure import Erasure
from sdstream.inputs.rows import (
    Label,
    Name,
    Row,
    check_classes,
    label_rank,
    read_name,
    sorted_labels,
)

_NO_ROWS = np.empty((0, 0))


class Schema(Hooks):
    history: Any = None  # of entities, in the kinds that keep one

    def __init__(
        self, balanced: bool = False, categorical: Sequence[Name] = (), time: Name | None = None
    ) -> None:
        if not isinstance(balanced, bool):
            raise InputError(f"balanced must be true or false, not {balanced!r}")
        if not isinstance(categorical, list | tuple):
            raise InputError(f"categorical must be a list of feature names, not {categorical!r}")
        self.balanced = balanced
        self.categorical = list(map(read_name, categorical))  # river cannot clone an empty tuple
        self.time = None if time is None else read_name(time)
        self.classes: list[Label] = []  # sorted
        # Inside, classes are numbered in their order of arrival.
        self._labels: list[Label] = []
        self._numbers: dict[Label, int] = {}
        self._order: list[int] = []  # the number of each of `classes`
        self._sort: Any = None  # picks in that order, unless it is the order of arrival
        self.rows_learned = 0
        self._corrections = 0  # rows that were learned again, with another label
        self._reads_text = False  # whether a single row must be shown to `_read_text`
        self._totals = np.zeros(0)  # weight per class, kept only when balanced
        ignored = () if self.time is None or self.reads_time else [self.time]
        self._columns = Columns(self.categorical, ignored)
        self._weights = Weights()
        self._lock = model_lock()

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

    @property
    def _rows_seen(self) -> int:
        """How many rows `_learn` has been given."""
        return self.rows_learned + self._corrections

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that would make a new model like this one."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def check_labels(self, values: Sequence[Label], pending: Iterable[Label] = ()) -> None:
        """Refuse labels that could not be learned after the `pending` ones."""
        if any(value not in self._numbers for value in values):
            check_classes([*self._labels, *pending, *values])

    def check_columns(self, batch: Batch) -> None:
        """Refuse a frame or an array whose columns are not the model's."""
        with self._lock:
            self._columns.shape.check(batch)

    def _meet(self, row: Row, label: Label) -> int:
        """Register what is new in a labelled row, and return its class's number."""
        columns, is_new = self._columns, label not in self._numbers
        columns.prune_words(self._held_cells)
        if self._rows_seen >= columns.admission.next_review:
            with self._changing():
                self._drop(columns.admission.idle(columns.slots))
                if swapped := columns.admission.review(columns.names, self._rows_seen):
                    columns.assign(swapped)
                    self._reshape(columns.width, len(self.classes), list(swapped.values()))
        if is_new or not columns.is_familiar(row):
            with self._changing():
                if admitted := columns.admit(row, self._rows_seen):
                    columns.assign(admitted)
                columns.dates |= (dated := columns.first_dates(row))
                if is_new:
                    self._add_class(label)
                if is_new or admitted or dated:
                    self._reshape(columns.width, len(self.classes), list(admitted.values()))
        return self._numbers[label]

    def _number_classes(self, labels: list[Label]) -> None:
        self._labels, self.classes = labels, sorted_labels(labels)  # answers keep their own list
        self._numbers = dict(zip(labels, range(len(labels)), strict=True))
        self._order = list(map(self._numbers.__getitem__, self.classes))
        self._sort = None if self.classes == labels else itemgetter(*self._order)

    def _add_class(self, label: Label) -> None:
        place = bisect(self.classes, label_rank(label), key=label_rank)
        self.classes = [*self.classes[:place], label, *self.classes[place:]]
        self._numbers[label] = number = len(self._labels)
        self._labels = [*self._labels, label]
        self._order = [*self._order[:place], number, *self._order[place:]]
        self._sort = itemgetter(*self._order) if self._sort or place != number else None
        self._totals = np.append(self._totals, 0.0)

    def _held_parts(self) -> set[Name]:
        """The tags and keys of maps that remembered rows have. These names are users' text."""
        held = compress(self.features, self._held_features().tolist()) if self.classes else ()
        return {name for name in held if isinstance(name, str) and "." in name}

    def _drop(self, features: list[Name]) -> None:
        if features:
            self._keep_columns(np.array(self._columns.drop(features), np.int32))

    def erase(self, feature: Name, values: Any) -> None:
        """Forget the remembered rows in which `feature` has one of these values, and their text.

        Tags and keys of maps that only they had go too. What they added to counts remains.
        """
        erasure, columns = Erasure(feature, values), self._columns
        with self._lock, self._changing():
            if self.history is not None:
                self.history.erase(erasure.feature, erasure.values)
            were_held = self._held_parts()
            cells = columns.cells_of(erasure.feature, erasure.values)
            if len(cells := cells[are_present(cells)]):
                self._erase(columns.slots[erasure.feature], cells)
            for tag in (tags := sorted(erasure.tags & columns.slots.keys())):
                self._erase(columns.slots[tag], columns.cells_of(tag, [1.0]))
            self._drop(list(were_held - self._held_parts() | set(tags)))
            columns.erase(erasure, next(iter(self._held_cells())) if self.classes else _NO_ROWS)
