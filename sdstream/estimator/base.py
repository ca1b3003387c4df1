"""The base class of every estimator: labels, weights, locking, batches and the model file."""

import inspect
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import itemgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sdstream.errors import InputError, expect
from sdstream.estimator.answers import Answers as Answers
from sdstream.estimator.answers import Schedule as Schedule
from sdstream.estimator.hooks import Classes as Classes
from sdstream.estimator.hooks import Hooks
from sdstream.estimator.kinds import KINDS, loads
from sdstream.estimator.locking import Broken, model_lock, signals_held
from sdstream.estimator.settings import whole
from sdstream.estimator.weights import Weights, balance
from sdstream.explain.explanation import heaviest
from sdstream.explain.notebook import model_html
from sdstream.inputs.admission import NEVER
from sdstream.inputs.batches import Batch, Coded, Floats, Table, read_batch
from sdstream.inputs.cells import are_present
from sdstream.inputs.columns import Columns
from sdstream.inputs.erasure import Erasure
from sdstream.inputs.examples import Examples, read_examples
from sdstream.inputs.frames import labels_like, probabilities_like
from sdstream.inputs.rows import (
    MAX_FEATURES,
    Label,
    Name,
    Row,
    check_classes,
    read_label,
    read_name,
    read_row,
    read_weight,
    sorted_labels,
)
from sdstream.persistence import modelfile
from sdstream.persistence.migrations import Saved, migrated, newest

CHUNK_CELLS = 1 << 17  # a batch is encoded in parts that stay in the processor's cache

_PLAIN_LABELS = (bool, int, str)
NO_CLASSES, NO_WEIGHTS, _NO_ROWS = np.empty(0, np.int32), np.empty(0), np.empty((0, 0))


class Estimator(Hooks):
    """A classifier that is a pure function of its settings and of what it was told."""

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

    # One row

    def learn_one(self, x: Any, y: Any, w: float = 1.0) -> None:
        """Learn that row `x` has class `y`. The weight `w` is relative to other rows' weights."""
        if type(w) is not float or w != 1.0:
            w = read_weight(w)
        with self._lock:
            number = self._numbers.get(y if type(y) in _PLAIN_LABELS else read_label(y))
            columns = self._columns
            admission = columns.admission
            is_due = self.rows_learned + self._corrections >= admission.next_review
            if number is None or is_due or not columns.fill_quickly(x):
                row, label = read_row(x), read_label(y)
                if number is None:
                    self.check_labels([label])
                if not w:
                    return
                number = self._meet(row, label)
                columns.fill_row(row, remember=True)
            elif not w:
                return
            elif columns.new_words:
                columns.remember_row(self._held_cells)
            if admission.next_review != NEVER:
                admission.count_uses(columns.row)
            if w != 1.0 or self._weights.history is not None:
                w = self._weights.relative(np.array([w]), 1, self._rows_seen).item()
            if self._reads_text:
                self._read_text(x)
            # Ctrl-C is noticed as the kernel returns, and the row must have been counted by then.
            self.rows_learned += 1
            if self.balanced:
                self._totals[number] += w
            self._learn_row(number, w)

    def predict_proba_one(self, x: Any, **kwargs: Any) -> dict[Any, float]:
        """The probability of every class seen so far."""
        with self._lock:
            proba = self._answer(x)
            return dict(zip(self.classes, self._sort(proba) if self._sort else proba, strict=True))

    def predict_one(self, x: Any, **kwargs: Any) -> Any:
        """The likeliest class, or None before anything is learned."""
        with self._lock:
            proba = self._sort(self._answer(x)) if self._sort else self._answer(x)
            return self.classes[proba.index(max(proba))] if proba else None

    def reasons_one(self, x: Any, top: int = 5) -> dict[Name, float]:
        """The `top` features that weigh most in the answer for `x`, with their signed shares."""
        return self.reasons_many([x], top)[0]

    def _answer(self, x: Any) -> list[float]:
        """The probabilities by class number."""
        if not self._columns.fill_quickly(x):
            self._columns.fill_row(read_row(x))
        if not self.classes:
            return []
        if self._reads_text:
            self._read_text(x)
        proba = self._predict_row()
        if self.balanced:
            balance(row := np.array([proba]), self._totals, NO_CLASSES, NO_WEIGHTS)
            proba = row[0].tolist()
        return proba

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
                    self._number_classes([*self._labels, label])
                    self._totals = np.append(self._totals, 0.0)
                if is_new or admitted or dated:
                    self._reshape(columns.width, len(self.classes), list(admitted.values()))
        return self._numbers[label]

    def _number_classes(self, labels: list[Label]) -> None:
        self._labels, self.classes = labels, sorted_labels(labels)  # answers keep their own list
        self._numbers = dict(zip(labels, range(len(labels)), strict=True))
        self._order = list(map(self._numbers.__getitem__, self.classes))
        self._sort = None if self.classes == labels else itemgetter(*self._order)

    def _drop(self, features: list[Name]) -> None:
        if features:
            self._keep_columns(np.array(self._columns.drop(features), np.int32))

    def erase(self, feature: Name, values: Any) -> None:
        """Forget the remembered rows in which `feature` has one of these values, and their text.

        What those rows added to counts and weights remains.
        """
        erasure, columns = Erasure(feature, values), self._columns
        with self._lock, self._changing():
            if self.history is not None:
                self.history.erase(erasure.feature, erasure.values)
            cells = columns.cells_of(erasure.feature, erasure.values)
            if len(cells := cells[are_present(cells)]):
                self._erase(columns.slots[erasure.feature], cells)
            for tag in (tags := sorted(erasure.tags & columns.slots.keys())):
                self._erase(columns.slots[tag], columns.cells_of(tag, [1.0]))
            self._drop(list(tags))
            columns.erase(erasure, next(iter(self._held_cells())) if self.classes else _NO_ROWS)

    @property
    def _multiclass(self) -> bool:
        return True

    def room(self) -> int:
        """How many rows can be learned now without waiting for background work."""
        return 1 << 30

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that would make a new model like this one."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def _repr_html_(self) -> str:
        return model_html(type(self).__name__, self.describe())

    def describe(self) -> dict[str, Any]:
        """The model's kind, settings and size, as plain data."""
        return {
            "kind": self.kind,
            "settings": self.settings,
            "rows_learned": self.rows_learned,
            "classes": list(self.classes),
            "features": len(self._columns.slots),
            "memory_bytes": self._memory_bytes() if self.classes else 0,
        }

    def _memory_bytes(self) -> int:
        return sum(_array_sizes(self._state()))

    @classmethod
    def warm_up(cls) -> None:
        """Compile, or load from the cache, every kernel that this kind of model calls."""
        model = cls(balanced=True)
        rows = [{"a": i % 7, "b": "xyz"[i % 3], "c": i % 11} for i in range(160)]
        model.predict_then_learn_many(rows, [i % 3 for i in range(160)], w=range(160))
        model.learn_one(rows[0], 3)
        model.predict_one(rows[0])
        model.predict_many(rows)
        model.answer_batch(read_batch(rows), votes=True, reasons=True)
        model.erase("b", ["x"])
        loads(model.to_bytes(), cls)

    # Many rows

    def learn_many(self, X: Any, y: Any, w: Any = None) -> None:
        """Learn a dataframe, 2-D array or list of rows, exactly as `learn_one` would in turn."""
        examples = read_examples(self._read_batch(X), y, w)
        self.check_columns(examples.batch)
        self.learn_examples(examples)

    def predict_then_learn_many(self, X: Any, y: Any, w: Any = None) -> Any:
        """Learn the rows, and return each one's label as predicted just before learning it."""
        examples = read_examples(self._read_batch(X), y, w)
        with self._lock:
            self.check_columns(examples.batch)
            proba = self.learn_examples(examples, predict=True)
            return labels_like(X, self.classes, proba)

    def predict_proba_many(self, X: Any) -> Any:
        """A column per class: a frame like `X`, or an array in the order of `classes`."""
        with self._lock:
            return probabilities_like(X, self.classes, self.predict_batch(self._read_batch(X)))

    def predict_many(self, X: Any) -> Any:
        """Each row's likeliest class: a series like `X`'s columns, or an array."""
        with self._lock:
            return labels_like(X, self.classes, self.predict_batch(self._read_batch(X)))

    def reasons_many(self, X: Any, top: int = 5) -> list[dict[Name, float]]:
        """`reasons_one` for each row."""
        if not self.has_shares:
            raise InputError(f"a model of kind {self.kind} gives no reasons; use explain_one")
        batch, top = self._read_batch(X), whole("top", top, 0, MAX_FEATURES)
        with self._lock:
            self.check_columns(batch)
            step = self._chunk_rows()  # the shares of all rows at once could fill the memory
            parts = (batch[start : start + step] for start in range(0, len(batch), step))
            shares = (self.answer_batch(part, reasons=True).shares for part in parts)
            return [found for part in shares for found in heaviest(self.features, part, top)]

    def predict_batch(self, batch: Batch) -> Floats:
        """`predict_proba_many` for rows that are already read."""
        return self.answer_batch(batch).proba

    def answer_batch(self, batch: Batch, votes: bool = False, reasons: bool = False) -> Answers:
        """The rows' probabilities, and if asked their served votes and their features' shares."""
        with self._lock:
            self._columns.shape.check(batch)
            answers = self._answer_all(batch, votes, reasons)
            return answers._replace(proba=self._sorted(answers.proba)) if self._sort else answers

    def _answer_all(self, batch: Batch, votes: bool = False, reasons: bool = False) -> Answers:
        """By class number."""
        n = len(batch)
        answers = Answers(
            np.empty((n, len(self.classes))),
            np.full((n, self.n_served), np.nan, np.float32) if votes else None,
            np.zeros((n, len(self._columns.slots))) if reasons and self.has_shares else None,
        )
        if self.classes:
            step = self._chunk_rows()
            for start in range(0, n, step):
                rows = slice(start, start + step)
                part = batch if n <= step else batch[rows]
                self._answer_rows(part, self._encode(part), answers.rows(rows))
            if self.balanced:
                balance(answers.proba, self._totals, NO_CLASSES, NO_WEIGHTS)
        return answers

    def _sorted(self, by_number: Floats) -> Floats:
        """The columns in the order of `classes`."""
        return by_number.take(self._order, 1) if self._sort else by_number[:, : len(self.classes)]

    def _predict_cells(self, cells: Floats) -> Floats:
        out = np.empty((len(cells), len(self.classes)))
        self._predict(cells, out)
        if self.balanced:
            balance(out, self._totals, NO_CLASSES, NO_WEIGHTS)
        return self._sorted(out)

    def learn_examples(self, examples: Examples, predict: bool = False) -> Floats:
        """`learn_many` for input that is already read.

        With `predict`, returns each row's probabilities from just before it was learned, with
        zeros for the classes not yet seen.
        """
        with self._lock:
            labels, n = examples.labels, len(examples)
            if not self._numbers.keys() >= set(labels.values):
                self.check_labels([labels.values[i] for i in np.unique(labels.codes).tolist()])
            if examples.votes is not None and examples.votes.shape != (n, self.n_served):
                examples = replace(examples, votes=None)  # another kind of model served the rows
            most = len(self._numbers.keys() | labels.values)
            out = np.zeros((n if predict else 0, most))
            self._columns.note_width(examples.batch)
            start = 0
            while start < n:
                rows = slice(start, start + self._chunk_rows())
                with self._changing():
                    start += self._learn_run(examples[rows], out[rows])
            return self._sorted(out)

    def replay_examples(self, examples: Examples, arrived: NDArray[np.int64]) -> Floats:
        """Answer the last `len(arrived)` rows, and learn each row when its label arrives.

        Row i of those is answered once the first `arrived[i]` examples have been learned. Its
        votes are written into `examples.votes`, from where they are read when it is learned.
        """
        with self._lock:
            new = examples[len(examples) - len(arrived) :]
            out = np.zeros((len(new), len(self._numbers.keys() | examples.labels.values)))
            learned = answered = 0
            while answered < len(new):
                step, classes = self._chunk_rows(), NO_CLASSES
                if self.classes and self.keeps_schedules and not self.balanced:
                    last = arrived[min(answered + step, len(new)) - 1]
                    classes = self._known_classes(examples[learned : min(last, learned + step)])
                end = min(
                    int(arrived.searchsorted(learned + len(classes), "right")), answered + step
                )
                due = new[answered:end]
                if len(classes):
                    answers = Answers(np.empty((len(due), len(self.classes))), due.votes)
                    schedule = Schedule(due.batch, arrived[answered:end] - learned, answers)
                    told = examples[learned : learned + len(classes)]
                    with self._changing():
                        self._learn_known(told, classes, _NO_ROWS, schedule)
                    learned += len(classes)
                elif len(due):
                    answers = self._answer_all(due.batch, votes=True)
                    if due.votes is not None:
                        due.votes[:] = answers.votes
                else:
                    start, learned = learned, int(arrived[answered])
                    Estimator.learn_examples(self, examples[start:learned])
                    continue
                out[answered:end, : answers.proba.shape[1]] = answers.proba
                answered = end
            return self._sorted(out)

    def _learn_run(self, examples: Examples, out: Floats) -> int:
        """Learn leading rows, up to one that may change the model's shape. Returns how many."""
        batch, labels, weights = examples.batch, examples.labels, examples.weights
        if weights is not None and not weights[0]:
            n = int((weights > 0).argmax()) or len(batch)
            unlearned = batch[: min(n, len(out))]
            out[:n, : len(self.classes)] = self._answer_all(unlearned).proba
            return n
        if n := len(classes := self._known_classes(examples)):
            self._learn_known(examples if n == len(batch) else examples[:n], classes, out[:n])
        # A row with something new goes the way of a single row, and so do those like it after it.
        is_plain = examples.votes is None and examples.replaced is None
        while n < len(batch) and (weights is None or weights[n]):
            row = batch.row(n) if isinstance(batch, Table) else batch[n]
            label = labels.values[labels.codes[n]]
            if label in self._numbers and self._count_familiar([row]):
                break
            if len(out):
                out[n, : len(self.classes)] = Estimator._answer(self, row)
            if is_plain:
                Estimator.learn_one(self, row, label, 1.0 if weights is None else float(weights[n]))
            else:
                number = np.array([self._meet(row, label)], np.int32)
                self._learn_known(replace(examples[n : n + 1], batch=[row]), number, _NO_ROWS)
            n += 1
        return n

    def _known_classes(self, examples: Examples) -> Classes:
        """The classes of the leading rows that have some weight and hold nothing new."""
        batch, classes = examples.batch, self._class_numbers(examples.labels)
        stops = classes < 0 if examples.weights is None else (classes < 0) | (examples.weights == 0)
        if stops.any():
            batch = batch[: int(stops.argmax())]
        return classes[: self._count_familiar(batch)]

    def _learn_known(
        self, examples: Examples, classes: Classes, out: Floats, schedule: Schedule | None = None
    ) -> None:
        """Learn rows that hold no new class or feature."""
        n, known = len(classes), len(self.classes)
        weights = self._weights.relative(examples.weights, n, self._rows_seen)
        proba = np.empty((len(out), known))
        cells = self._encode(examples.batch, remember=True)
        self._columns.admission.count_uses(cells)
        self._learn_examples(examples, cells, classes, weights, proba, schedule)
        corrections = 0 if examples.replaced is None else int((examples.replaced.codes >= 0).sum())
        self.rows_learned += n - corrections
        self._corrections += corrections
        if self.balanced:
            balance(proba, self._totals, classes, weights)
        if len(out):
            out[:, :known] = proba
        self._columns.prune_words(self._held_cells)

    def _class_numbers(self, labels: Coded[Label]) -> Classes:
        """Each row's class, or -1 if it has no label or a new one."""
        numbers = [self._numbers.get(value, -1) for value in labels.values]
        return np.array([*numbers, -1], np.int32)[labels.codes]

    def _chunk_rows(self) -> int:
        return max(CHUNK_CELLS // (self._columns.width + len(self.classes) + 8), 64)

    def _count_familiar(self, batch: Batch) -> int:
        """How many of the leading rows can be learned with the columns as they are."""
        until_review = max(self._columns.admission.next_review - self._rows_seen, 0)
        return min(self._columns.count_familiar(batch), until_review)

    def _encode(self, batch: Batch, remember: bool = False) -> Floats:
        return self._columns.encode(batch, remember)

    # Saving

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file that `sdstream.load` opens, replacing it atomically."""
        modelfile.write_atomically(path, self.to_bytes())

    def to_bytes(self) -> bytes:
        """The contents of the model's file, which `sdstream.loads` opens."""
        with self._lock:
            return modelfile.dumps(self.freeze())

    def freeze(self, history: Any = None) -> Saved:
        """What `modelfile.dump` writes. It shares the model's arrays, so learning must wait.

        `history` is an earlier `self.history.freeze()`, to be saved in place of the present one.
        """
        with self._lock:
            if history is None and self.history is not None:
                history = self.history.freeze()
            return {
                "kind": self.kind,
                "version": newest(self.migrations),
                "settings": self.settings,
                "rows_learned": self.rows_learned,
                "corrections": self._corrections,
                "classes": self._labels,
                "totals": self._totals,
                "weights": self._weights.history,
                "model": self._state() if self.classes else None,
                "columns": self._columns.state(self._held_cells() if self.classes else ()),
                "history": history,
            }

    @classmethod
    def from_state(cls, state: Saved) -> Self:
        state = migrated(state, state["version"], cls.migrations, f"the {cls.kind} model")
        model = cls(**state["settings"])
        model.rows_learned, model._corrections = state["rows_learned"], state["corrections"]
        labels = [read_label(label) for label in state["classes"]]
        check_classes(labels)
        model._number_classes(labels)
        n_classes = len(labels)
        expect(len(model._numbers) == n_classes, "a class is named twice")
        for count in model.rows_learned, model._corrections:
            expect(type(count) is int and 0 <= count < 2**61, "the row count")
        model._totals = modelfile.expect_array(state["totals"], np.float64, (n_classes,), "totals")
        model._weights.restore(state["weights"])
        model._columns.restore(state["columns"])
        if n_classes:
            model._restore(state["model"])
        return model

    def clone(self, new_params: Any = None, include_attributes: bool = False) -> Any:
        """A new model with the same settings; with `include_attributes`, a copy of this one."""
        if include_attributes and new_params:
            raise InputError("a model's settings cannot change once it has learned")
        return (
            loads(self.to_bytes(), type(self)) if include_attributes else super().clone(new_params)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        cls = type(self)
        is_subclass = f"{cls.__module__}:{cls.__name__}" != KINDS[self.kind]
        return loads, (self.to_bytes(), cls if is_subclass else None)

    @property
    def _raw_memory_usage(self) -> int:
        return int(self.describe()["memory_bytes"])


def _array_sizes(state: Any) -> Iterator[int]:
    if isinstance(state, np.ndarray):
        yield state.nbytes
    elif isinstance(state, dict):
        for value in state.values():
            yield from _array_sizes(value)
