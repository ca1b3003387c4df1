"""`History`: the running figures of every entity, whatever the model has learned."""

import copy
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdstream.estimator.locking import signals_held
from sdstream.history import amounts, layout, saving, steps, storage
from sdstream.history.batches import joined, weighty_labels, without
from sdstream.history.layout import ERASE, HEAR, N_AMOUNTS, N_TALLIES, OBSERVE, READ
from sdstream.history.reading import Features, Reader
from sdstream.history.storage import Frozen
from sdstream.history.wording import EVENT_NUMBER, LABEL_PREFIX, feature_name, parse, shortened
from sdstream.inputs.examples import Examples
from sdstream.inputs.rows import (
    LONG_ID,
    Label,
    Name,
    Row,
    check_classes,
    read_label,
    read_name,
    read_row,
)
from sdstream.inputs.tables import Batch, Coded, Floats
from sdstream.persistence.modelfile import expect
from sdstream.protocol.values import read_duration

Steps = NDArray[np.int32]


class History:
    """A pure function of the events and labels that it is told, however they are cut into batches.

    An event is a row that has been observed. It carries its features, which also say which of
    each entity's events it was.
    """

    def __init__(
        self,
        entities: Sequence[Name],
        time: Name | None = None,
        label_delay: int | str | None = None,
        categorical: Iterable[Name] = (),
    ) -> None:
        self._entities, self._time = sorted(entities, key=repr), time
        self._prefixes = set(map(shortened, entities))
        self._is_delay_in_rows = not isinstance(label_delay, str)
        self._delay = read_duration(label_delay) if isinstance(label_delay, str) else label_delay
        self._reader = Reader(self._entities, time, categorical)
        self._classes: dict[Label, int] = {}
        self._lock = threading.RLock()
        self._frozen: weakref.ref[Frozen] | None = None
        self._ledger = self._new_ledger()
        self._name_features()

    def __len__(self) -> int:
        """The number of entities that are remembered."""
        return self._ledger.n_records - self._ledger.n_erased

    @property
    def memory_bytes(self) -> int:
        return storage.memory_bytes(self._ledger)

    def is_feature(self, name: Name) -> bool:
        """Whether a field of an event comes from the history."""
        parts = parse(name)
        return parts[1] in self._prefixes if parts else name == EVENT_NUMBER

    def check(self, batch: Batch) -> None:
        """Refuse what the other methods would: a row without a time, or with a rounded id."""
        self._reader.check(batch)

    def check_events(self, batch: Batch) -> None:
        self._reader.check_events(batch)

    def is_event(self, row: Row) -> bool:
        return self._reader.is_event(row)

    def observe(self, batch: Batch) -> Batch:
        """Count the rows as events, and return them with their features."""
        with self._lock:
            self.check(batch)
            batch = without(batch, self.is_feature)
            return self._run(batch, self._meet(batch), _steps(OBSERVE, len(batch)))

    def read(self, batch: Batch) -> Batch:
        """Each row with the features that it would get if it came next. Events stay as they are."""
        self.check_events(batch)
        if (are_events := self._reader.are_events(batch)).all():
            return batch
        with self._lock:
            if are_events.any():
                return joined([self.read(batch[run]) for run in _runs(are_events)])
            self.check(batch)
            batch = without(batch, self.is_feature)
            return self._run(batch, self._reader.cells(batch), _steps(READ, len(batch)))

    def hear(
        self, batch: Batch, labels: Coded[Label], replaced: Coded[Label] | None = None
    ) -> None:
        """Take the labels of events, in place of the `replaced` ones that were heard before."""
        with self._lock:
            self.check(batch)
            cells, todo = self._reader.cells(batch), _steps(HEAR, len(batch))
            todo[:, 2] = self._number(labels)
            if replaced is not None:
                todo[:, 3] = self._known_numbers(replaced)
            self._run([], cells, todo[todo[:, 2] >= 0])

    def backfill(self, examples: Examples) -> Examples:
        """Observe plain rows, and hear each one's label after the delay; an event's, at once."""
        if examples.observed:
            return examples
        with self._lock:
            batch, labels = examples.batch, weighty_labels(examples)
            are_events = self._reader.are_events(batch)
            if are_events.all():
                self.hear(batch, labels, examples.replaced)
            elif are_events.any():
                self.check(batch)
                batch = joined([self.backfill(examples[run]).batch for run in _runs(are_events)])
            else:
                self.check(batch)
                todo = _steps(OBSERVE, len(batch))
                todo[:, 2] = self._number(labels)
                batch = without(batch, self.is_feature)
                batch = self._run(batch, self._meet(batch), todo)
            return replace(examples, batch=batch, observed=True)

    def replay(self, waiting: Batch, new: Batch, labels: Coded[Label], arrived: Any) -> Batch:
        """Observe the new rows, each once the first `arrived[i]` labels have been heard.

        The labels are those of the `waiting` events and then of the new rows.
        """
        with self._lock:
            self.check(new)
            new = without(new, self.is_feature)
            new_cells = self._meet(new)
            heard, observed = _steps(HEAR, int(arrived[-1])), _steps(OBSERVE, len(new))
            heard[:, 2] = self._number(labels[: len(heard)])
            observed[:, 1] += len(waiting)
            todo = np.insert(heard, arrived, observed, axis=0)
            cells = np.concatenate([self._reader.cells(waiting), new_cells])
            return self._run(new, cells, todo[(todo[:, 0] == OBSERVE) | (todo[:, 2] >= 0)])

    def take_row(self, row: Row, action: int, label: Label | None = None) -> Row:
        """`read`, `observe` or, with a label, `backfill` for one row, at less cost.

        An event is only heard: it is never counted again.
        """
        with self._lock:
            if not self._reader.is_event(row):
                if action == OBSERVE and self._reader.new_numbers([row]):
                    self._reader.row_cells(row)  # an error must come before any change
                    self._meet([row])
                elif action == OBSERVE and self._reader.unmet:
                    self._reader.watch([row])
            else:
                self.check_events([row])
                if label is None:
                    return row
                action = HEAR
            cells = np.array([self._reader.row_cells(row)])
            if label is not None and label not in self._classes:
                self._add_classes([label])
            number = -1 if label is None else self._classes[label]
            todo = np.array([[action, 0, number, -1]], np.int32)
            features, out = self._features, self._features.blank.copy()
            if (step := steps.run(self._ledger.address, todo, 0, cells, out, 0)) >= 0:
                self._maintain()
                if not step:  # Ctrl-C kept the last call from making room
                    return self.take_row(row, action, label)
            return row if action == HEAR else features.added_to_row(row, out[0].tolist())

    def erase(self, feature: Name, values: Iterable[Any]) -> None:
        """Forget these values of an entity column, and their labels that still wait."""
        if feature not in self._entities:
            return
        rows = [read_row({feature: value}) for value in values]
        rows = [r for r in rows if r and (isinstance(v := r[feature], str) or abs(v) < LONG_ID)]
        with self._lock:
            s = self._ledger
            time: Row = {} if self._time is None else {self._time: 0.0}
            with signals_held():
                storage.renew_queue(s, s.queue[s.head - s.first : s.tail - s.first])
            self._run(
                [], self._reader.cells([row | time for row in rows]), _steps(ERASE, len(rows))
            )

    # Saving and merging

    def freeze(self) -> Frozen:
        """The history as it is now, for another thread to save while events go on."""
        with self._lock, signals_held():
            if self._frozen and (earlier := self._frozen()):
                earlier.state()  # the kernel keeps old contents for one copy at a time
            names = {"classes": list(self._classes), "numbers": list(self._reader.numbers)}
            frozen = Frozen(self._ledger, self._lock, names)
            self._frozen = weakref.ref(frozen)
            return frozen

    def restore(self, state: dict[str, Any]) -> None:
        """Take over a `Frozen.state()`, after checking it."""
        classes = list(map(read_label, state["classes"]))
        numbers = list(map(read_name, state["numbers"]))
        check_classes(classes)
        expect(len(set(classes)) == len(classes), "the history names a class twice")
        expect(len(set(numbers)) == len(numbers) <= amounts.MOST_NUMBERS, "the history's amounts")
        ledger = self._new_ledger()
        saving.restore(ledger, state, len(classes), len(numbers))
        with self._lock, signals_held():
            self._ledger, self._reader.numbers, self._frozen = ledger, numbers, None
            self._classes = {label: number for number, label in enumerate(classes)}
            heard = zip(self._entities, ledger.totals, strict=True)
            self._reader.unmet = tuple(name for name, totals in heard if not totals.any())
            self._name_features()

    def merge(self, others: Iterable["History"]) -> None:
        """Add what other histories of the same columns know, their waiting labels included."""
        for original in others:
            other = copy.copy(original)
            other._reader, other._lock = copy.copy(original._reader), threading.RLock()
            other.restore(original.freeze().state())
            saving.hear_waiting(other._ledger.address)
            with self._lock, signals_held():
                self._absorb(other)

    def _absorb(self, other: "History") -> None:
        s, theirs = self._ledger, other._ledger
        self._add_classes(list(other._classes))
        numbers = [self._classes[label] for label in other._classes]
        if not s.events:  # the first history's choice of amounts stands
            self._reader.numbers, s.amounts = other._reader.numbers, theirs.amounts
            storage.resize_trials(s, len(s.trial_keys), len(self._reader.numbers))
            s.evidence, s.levels = theirs.evidence, theirs.levels
        if not s.events or theirs.clock > s.clock:
            s.clock, s.stamp = theirs.clock, theirs.stamp
        s.events += theirs.events
        for own, number in enumerate(numbers[: N_TALLIES + 1]):
            s.totals[:, min(number, N_TALLIES)] += theirs.totals[:, own]
        s.base_totals[:] = s.totals
        s.n_heard = s.base_n_heard = len(self._classes) if s.totals.any() else 0
        storage.make_room(s, theirs.n_records + s.n_entity_columns)
        places = {name: j for j, name in enumerate(self._reader.numbers)}
        features = [places.get(name, -1) for name in other._reader.numbers]
        records = saving.renumbered(theirs.records[: theirs.n_records], numbers, features)
        saving.absorb(s.address, records)
        self._name_features()
        self._maintain()

    # Running the kernel

    def _new_ledger(self) -> layout.Ledger:
        has_time, delay = self._time is not None, self._delay or 0
        ledger = storage.make_ledger(len(self._entities), has_time, delay, self._is_delay_in_rows)
        storage.make_room(ledger, len(self._entities))
        return ledger

    def _run(self, batch: Batch, cells: Floats, todo: Steps) -> Batch:
        """Take the steps, and add their features to `batch`, whose cells are the last ones."""
        parts: list[Batch] = []
        step, start, first = 0, 0, len(cells) - len(batch)
        while True:
            features = self._features
            out = np.full((len(batch) - start, len(features.names)), np.nan)
            while features is self._features:
                step = steps.run(self._ledger.address, todo, step, cells, out, first + start)
                if step < 0:
                    return joined([*parts, features.added(batch[start:] if start else batch, out)])
                self._maintain()
            # Other amounts were chosen, so the remaining rows have other features.
            end = int(np.count_nonzero(todo[:step, 0] <= OBSERVE))
            parts.append(features.added(batch[start:end], out[: end - start]))
            start = end

    def _maintain(self) -> None:
        s = self._ledger
        with signals_held():
            storage.make_room(s, s.n_entity_columns)
            if s.events >= s.next_review:
                s.next_review = s.events + min(s.events, amounts.LONGEST_REVIEW)
                chosen = amounts.review(s.evidence, s.levels, s.amounts)
                if not np.array_equal(chosen, s.amounts):
                    s.amounts = chosen
                    self._name_features()

    def _number(self, labels: Coded[Label]) -> NDArray[np.int32]:
        """Each row's class. New ones are numbered in the order in which the rows bring them."""
        if not self._classes.keys() >= set(labels.values):
            codes, firsts = np.unique(labels.codes[labels.codes >= 0], return_index=True)
            self._add_classes([labels.values[code] for code in codes[firsts.argsort()].tolist()])
        return self._known_numbers(labels)

    def _known_numbers(self, labels: Coded[Label]) -> NDArray[np.int32]:
        numbers = [self._classes.get(label, -1) for label in labels.values]
        return np.array([*numbers, -1], np.int32)[labels.codes]

    def _add_classes(self, labels: list[Label]) -> None:
        if not self._classes and labels[:1] == [0]:
            labels = [labels[0], type(labels[0])(1), *labels]  # the class that users ask about
        if new := [label for label in dict.fromkeys(labels) if label not in self._classes]:
            with signals_held():
                self._classes |= {label: k for k, label in enumerate(new, len(self._classes))}
                self._name_features()

    def _meet(self, batch: Batch) -> Floats:
        """The cells of rows to be observed. Their new numeric features are tried from now on."""
        s, numbers = self._ledger, self._reader.numbers
        self._reader.watch(batch)
        if firsts := self._reader.new_numbers(batch):
            with signals_held():
                for _, group in groupby(firsts, firsts.get):
                    n_old = len(numbers)
                    numbers.extend(list(group)[: amounts.MOST_NUMBERS - len(numbers)])
                    if len(numbers) <= N_AMOUNTS:  # so few that there is nothing to choose
                        s.amounts[:, n_old : len(numbers)] = range(n_old, len(numbers))
                storage.resize_trials(s, len(s.trial_keys), len(numbers))
                self._name_features()
        cells = self._reader.cells(batch)
        for j, name in enumerate(numbers if firsts else (), -len(numbers)):
            cells[: firsts.get(name, 0), j] = np.nan
        return cells

    def _name_features(self) -> None:
        s, numbers, classes = self._ledger, self._reader.numbers, list(self._classes)
        s.is_shown = is_shown = _shown_classes(classes)
        names: list[str] = []
        outputs = np.full((len(self._entities), layout.N_FIGURES), -1, np.int32)
        timed = self._time is not None
        for k, entity in enumerate(self._entities):
            figures: list[tuple[int, int, object]] = [
                (layout.COUNT, 0, ""),
                (layout.SHARE, 0, ""),
                (layout.SINCE_EVENT, 0, "seconds" if timed else "rows"),
                (layout.GAP, 0, "seconds" if timed else "rows"),
                (layout.SINCE_OTHER_LABEL, 0, "seconds" if timed else "events"),
            ]
            for a in np.flatnonzero(s.amounts[k] >= 0).tolist():
                figures += [(figure, a, numbers[s.amounts[k, a]]) for figure in _OF_AMOUNTS]
            for c in np.flatnonzero(is_shown.any(axis=0)).tolist():
                figures += [(figure, c, repr(classes[c])) for figure in _OF_CLASSES]
            if len(classes) > N_TALLIES:
                figures += [(figure, 0, "") for figure in (*_LABELS, layout.LIKELIEST_SHARE)]
            for figure, offset, subject in figures:
                outputs[k, figure + offset] = len(names)
                names.append(feature_name(entity, figure, subject))
        labels = [j for j in outputs[:, _LABELS].reshape(-1).tolist() if j >= 0]
        s.outputs = outputs
        self._features = Features(names, labels, [f"{LABEL_PREFIX}{c}" for c in classes])


_OF_AMOUNTS = layout.OVER_USUAL, layout.LATELY_OVER_USUAL
_OF_CLASSES = layout.RECENT_SHARE, layout.CLASS_SHARE
_LABELS = [layout.LAST_LABEL, layout.LIKELIEST_LABEL, layout.RUNNER_UP]


def _shown_classes(classes: list[Label]) -> NDArray[np.uint8]:
    """Whose shares are features, once so many classes have been heard. Of two, one tells all."""
    is_shown = np.zeros((N_TALLIES + 1, N_TALLIES), np.uint8)
    for n in range(1, min(len(classes), N_TALLIES) + 1):
        if n > 2:
            is_shown[n, :n] = 1
        elif 1 in classes[:1] or (classes[0] == 0 and n == 1):
            is_shown[n, classes.index(1)] = 1
        elif n == 2:
            is_shown[n, classes.index(max(classes[:2], key=str))] = 1
    return is_shown


def _steps(action: int, n_rows: int) -> Steps:
    todo = np.full((n_rows, 4), -1, np.int32)
    todo[:, 0], todo[:, 1] = action, np.arange(n_rows)
    return todo


def _runs(flags: NDArray[np.bool_]) -> list[slice]:
    ends = [0, *(np.flatnonzero(flags[1:] != flags[:-1]) + 1).tolist(), len(flags)]
    return [slice(start, end) for start, end in pairwise(ends)]
