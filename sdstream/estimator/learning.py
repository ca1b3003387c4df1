"""Learning and answering, for one row or for many."""

from dataclasses import replace
from typing import Any

import numpy as np

from sdstream.errors import InputError
from sdstream.estimator.answers import Answers, Schedule
from sdstream.estimator.hooks import Classes
from sdstream.estimator.saving import Saving
from sdstream.estimator.settings import whole
from sdstream.estimator.weights import balance
from sdstream.explain.explanation import heaviest
from sdstream.inputs.admission import NEVER
from sdstream.inputs.batches import Batch, Coded, Floats, Table
from sdstream.inputs.examples import Examples, read_examples
from sdstream.inputs.frames import labels_like, probabilities_like
from sdstream.inputs.rows import (
    MAX_FEATURES,
    Label,
    Name,
    read_label,
    read_weight,
)

CHUNK_CELLS = 1 << 17  # a batch is encoded in parts that stay in the processor's cache

_PLAIN_LABELS = (bool, int, str)
NO_CLASSES, NO_WEIGHTS, _NO_ROWS = np.empty(0, np.int32), np.empty(0), np.empty((0, 0))


class Learning(Saving):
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
                row, label = self._read_row(x), read_label(y)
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
            self._columns.fill_row(self._read_row(x))
        if not self.classes:
            return []
        if self._reads_text:
            self._read_text(x)
        proba = self._predict_row()
        if self.balanced:
            balance(row := np.array([proba]), self._totals, NO_CLASSES, NO_WEIGHTS)
            proba = row[0].tolist()
        return proba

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
                out[n, : len(self.classes)] = Learning._answer(self, row)
            if is_plain:
                Learning.learn_one(self, row, label, 1.0 if weights is None else float(weights[n]))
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
