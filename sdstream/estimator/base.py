"""The base class of every estimator, which adds batches and the model file to its `Core`."""

import os
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np

from sdstream.errors import InputError
from sdstream.estimator.core import NO_CLASSES, NO_WEIGHTS, Core
from sdstream.estimator.weights import balance
from sdstream.inputs.batches import (
    Batch,
    Coded,
    Floats,
    Table,
    read_batch,
    read_labels,
    read_weights,
)
from sdstream.inputs.frames import labels_like, probabilities_like
from sdstream.inputs.rows import (
    Label,
    check_classes,
    read_label,
)
from sdstream.persistence import modelfile

CHUNK_CELLS = 1 << 17  # a batch is encoded in parts that stay in the processor's cache


class Estimator(Core):
    """A classifier that is a pure function of its settings and its labelled rows."""

    kind: ClassVar[str]

    def room(self) -> int:
        """How many rows can be learned now without waiting for background work."""
        return 1 << 30

    def describe(self) -> dict[str, Any]:
        """The model's kind, settings and size, as plain data."""
        return {
            "kind": self.kind,
            "settings": self._get_params(),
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
        cls.from_state(modelfile.unpack(model.to_bytes()))

    # Many rows

    def learn_many(self, X: Any, y: Any, w: Any = None) -> None:
        """Learn a dataframe, 2-D array or list of rows, exactly as `learn_one` would in turn."""
        batch = read_batch(X)
        self.learn_batch(batch, read_labels(y, len(batch)), read_weights(w, len(batch)))

    def predict_then_learn_many(self, X: Any, y: Any, w: Any = None) -> Any:
        """Learn the rows, and return each one's label as predicted just before learning it."""
        batch = read_batch(X)
        labels, weights = read_labels(y, len(batch)), read_weights(w, len(batch))
        with self._lock:
            proba = self.learn_batch(batch, labels, weights, predict=True)
            return labels_like(X, self.classes, proba)

    def predict_proba_many(self, X: Any) -> Any:
        """A column per class: a frame like `X`, or an array in the order of `classes`."""
        with self._lock:
            return probabilities_like(X, self.classes, self.predict_batch(read_batch(X)))

    def predict_many(self, X: Any) -> Any:
        """Each row's likeliest class: a series like `X`'s columns, or an array."""
        with self._lock:
            return labels_like(X, self.classes, self.predict_batch(read_batch(X)))

    def predict_batch(self, batch: Batch) -> Floats:
        """`predict_proba_many` for rows that are already read."""
        with self._lock:
            out = np.empty((len(batch), len(self.classes)))
            if self.classes:
                step = self._chunk_rows()
                for start in range(0, len(batch), step):
                    rows = slice(start, start + step)
                    out[rows] = self._predict_cells(self._encode(batch[rows]))
            return out

    def _predict_cells(self, cells: Floats) -> Floats:
        out = np.empty((len(cells), len(self.classes)))
        self._predict(cells, out)
        if self.balanced:
            balance(out, self._totals, NO_CLASSES, NO_WEIGHTS)
        return out

    def learn_batch(
        self,
        batch: Batch,
        labels: Coded[Label],
        weights: Floats | None = None,
        predict: bool = False,
    ) -> Floats:
        """`learn_many` for input that is already read.

        With `predict`, returns each row's probabilities from just before it was learned, with
        zeros for the classes not yet seen.
        """
        with self._lock:
            if not self._numbers.keys() >= set(labels.values):
                self.check_labels([labels.values[i] for i in np.unique(labels.codes).tolist()])
            most = len(self._numbers.keys() | labels.values)
            out = np.zeros((len(batch) if predict else 0, most))
            start = 0
            while start < len(batch):
                rows = slice(start, start + self._chunk_rows())
                part = None if weights is None else weights[rows]
                with self._changing():
                    start += self._learn_run(batch[rows], labels[rows], part, out[rows])
            return out[:, : len(self.classes)]

    def _learn_run(
        self, batch: Batch, labels: Coded[Label], weights: Floats | None, out: Floats
    ) -> int:
        """Learn leading rows, up to one that may change the model's shape. Returns how many."""
        known = len(self.classes)
        if weights is not None and not weights[0]:
            n = int((weights > 0).argmax()) or len(batch)
            out[:n, :known] = self.predict_batch(batch[: min(n, len(out))])
            return n
        numbers = np.array([self._numbers.get(value, -1) for value in labels.values], np.int32)
        classes = numbers[labels.codes]
        stops = classes < 0 if weights is None else (classes < 0) | (weights == 0)
        n = int(stops.argmax()) if stops.any() else len(batch)
        if n := self._rows_before_stranger(batch[:n]):
            relative = self._weights.relative(
                None if weights is None else weights[:n], n, self.rows_learned
            )
            proba = np.empty((min(n, len(out)), known))
            self._learn(self._encode(batch[:n], remember=True), classes[:n], relative, proba)
            self.rows_learned += n
            if self.balanced:
                balance(proba, self._totals, classes[:n], relative)
            out[:n, :known] = proba
            self._columns.prune_words(self._held_cells)
        # A row with something new goes the way of a single row, and so do those like it after it.
        while n < len(batch) and (weights is None or weights[n]):
            row = batch.row(n) if isinstance(batch, Table) else batch[n]
            label = labels.values[labels.codes[n]]
            if label in self._numbers and self._columns.is_familiar(row):
                break
            if len(out):
                out[n, : len(self.classes)] = self._answer(row)
            self.learn_one(row, label, 1.0 if weights is None else float(weights[n]))
            n += 1
        return n

    def _chunk_rows(self) -> int:
        return max(CHUNK_CELLS // (self._columns.width + len(self.classes) + 8), 64)

    def _rows_before_stranger(self, batch: Batch) -> int:
        if isinstance(batch, Table):
            return self._columns.rows_before_stranger(batch)
        is_familiar = self._columns.is_familiar
        return next((i for i, row in enumerate(batch) if not is_familiar(row)), len(batch))

    def _encode(self, batch: Batch, remember: bool = False) -> Floats:
        if isinstance(batch, Table):
            return self._columns.encode(batch, remember)
        cells = np.full((len(batch), self._columns.width), np.nan)
        for row, out in zip(batch, cells, strict=True):
            self._columns.fill(row, out, remember)
        return cells

    # Saving

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file that `sdstream.load` opens, replacing it atomically."""
        modelfile.write_atomically(path, self.to_bytes())

    def to_bytes(self) -> bytes:
        """The contents of the model's file, which `sdstream.loads` opens."""
        with self._lock:
            body = modelfile.pack(
                {
                    "kind": self.kind,
                    "settings": self._get_params(),
                    "rows_learned": self.rows_learned,
                    "classes": self.classes,
                    "totals": self._totals,
                    "weights": self._weights.history,
                    "columns": self._columns.state(),
                    "model": self._state() if self.classes else None,
                }
            )
        return modelfile.seal(body)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        model = cls(**state["settings"])
        model.rows_learned = state["rows_learned"]
        model.classes = [read_label(label) for label in state["classes"]]
        model._numbers = {label: number for number, label in enumerate(model.classes)}
        check_classes(model.classes)
        n_classes = len(model.classes)
        modelfile.expect(len(model._numbers) == n_classes, "a class is named twice")
        modelfile.expect(type(model.rows_learned) is int, "the row count")
        modelfile.expect(0 <= model.rows_learned < 2**62, "the row count")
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
            _unpickle(type(self), self.to_bytes())
            if include_attributes
            else super().clone(new_params)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (type(self), self.to_bytes())

    @property
    def _raw_memory_usage(self) -> int:
        return int(self.describe()["memory_bytes"])


def _unpickle(cls: type[Estimator], data: bytes) -> Estimator:
    return cls.from_state(modelfile.unpack(data))


def _array_sizes(state: Any) -> Iterator[int]:
    if isinstance(state, np.ndarray):
        yield state.nbytes
    elif isinstance(state, dict):
        for value in state.values():
            yield from _array_sizes(value)
