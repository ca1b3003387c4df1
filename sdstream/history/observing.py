"""`observe_one` and `observe_many`, and the history's part in every other method of a model."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Self

import numpy as np

from sdstream.errors import InputError, expect
from sdstream.estimator.answers import Answers
from sdstream.estimator.base import Estimator
from sdstream.history.events import as_given, event_numbers, numbered
from sdstream.history.history import History
from sdstream.history.layout import COUNT, OBSERVE, READ
from sdstream.history.reading import PATIENCE_ROWS, warn_of_absence
from sdstream.history.served import Served
from sdstream.history.settings import read_entities, read_label_delay
from sdstream.history.wording import EVENT_NUMBER, feature_name
from sdstream.inputs.columns import Columns
from sdstream.inputs.examples import Examples, Votes, read_examples
from sdstream.inputs.rows import Name, Row, read_label, read_weight
from sdstream.inputs.tables import Batch, Floats, Table
from sdstream.persistence.migrations import Saved

BACKFILL_ROWS = 8_192  # at a time, since rows with their features take much more memory


class Observing(Estimator):
    """An estimator that takes events: rows that are counted on arrival and labelled later.

    The history's features are ordinary columns, so the learner knows nothing of it.
    """

    history: History | None
    # A subclass writes the votes of each single answer to one, and learns a row with the other.
    _row_votes: Votes
    _told_votes: Votes

    def __init__(
        self,
        balanced: bool,
        categorical: Sequence[Name],
        time: Name | None,
        entities: Sequence[Name],
        label_delay: int | str | None,
    ) -> None:
        super().__init__(balanced, categorical, time)
        self.entities = read_entities(entities, self.time)
        self.label_delay = read_label_delay(label_delay, self.time)
        self.history = None
        if self.entities:
            self.history = History(self.entities, self.time, self.label_delay, self.categorical)
        # The counts only grow, so no rule should rest on them. They say which event a label is for.
        counts = {feature_name(name, COUNT) for name in self.entities}
        ignored = self._columns.ignored | counts | {EVENT_NUMBER}
        self._columns = Columns([*self.categorical, *self.entities], ignored)
        self._served = Served(self.n_served)
        self._is_time_unmet = self.time is not None and self.history is None
        # The last event as it was returned and as it was read. It is usually predicted next.
        self._latest: tuple[dict[Any, Any], Row] = {EVENT_NUMBER: np.nan}, {}

    def observe_one(self, x: Any) -> dict[Any, Any]:
        """Count an event. Returns `x` with its history's features as of now, and its number.

        Predict from that, and keep it: give it to `learn_one` when its label comes.
        """
        row = self._read_row(x)
        if EVENT_NUMBER in row or (self.history is not None and self.history.is_event(row)):
            return self.observe_one({k: v for k, v in x.items() if not self._is_added(k)})
        with self._lock:
            event = row if self.history is None else self.history.take_row(row, OBSERVE)
            Estimator._answer(self, event)
            added = {name: event[name] for name in islice(event, len(row), None)}
            added[EVENT_NUMBER] = self._served.add_one(self._row_votes)
            given = (x if type(x) is dict else dict(x.items())) | added
            if row.keys() <= given.keys():  # nothing is nested, so a copy shows any change
                self._latest = given.copy(), event
            return given

    def observe_many(self, X: Any) -> Any:
        """`observe_one` for each row in turn. A frame gives a frame, and a list a list."""
        return as_given(X, self.observe_batch(self._read_batch(X))[0], self._is_added)

    def observe_batch(self, batch: Batch) -> tuple[Batch, Answers]:
        """`observe_many` for rows that are already read, with the answers that it works out."""
        with self._lock:
            self.check_columns(batch)
            events = batch if self.history is None else self.history.observe(batch)
            answers = Estimator.answer_batch(self, events, votes=True)
            assert answers.votes is not None
            return numbered(events, self._served.add(answers.votes)), answers

    def _read_batch(self, X: Any) -> Batch:
        batch = super()._read_batch(X)
        if isinstance(batch, Table) and batch.declared and len(batch):
            for name in self.entities:  # a misspelt one would silently have no history
                if name not in batch.names and name not in self._columns.slots:
                    raise InputError(f"entities names {name!r}, but there is no such column")
            if self._is_time_unmet and not {self.time} & {*batch.names, *self._columns.slots}:
                raise InputError(f"time names {self.time!r}, but there is no such column")
        return batch

    def _watch_time(self) -> None:
        """Without a history, any one row may lack its time, but not all of them."""
        if self.time in self._columns.slots:
            self._is_time_unmet = False
        elif self._rows_seen >= PATIENCE_ROWS:
            self._is_time_unmet = False
            warn_of_absence("time", self.time)

    def _is_added(self, name: Name) -> bool:
        return name == EVENT_NUMBER if self.history is None else self.history.is_feature(name)

    def _answer(self, x: Any) -> list[float]:
        if self.history is not None:
            given, event = self._latest
            is_latest = (
                type(x) is dict and x.get(EVENT_NUMBER) == given[EVENT_NUMBER] and x == given
            )
            x = event if is_latest else self.history.take_row(self._read_row(x), READ)
        return Estimator._answer(self, x)

    def answer_batch(self, batch: Batch, votes: bool = False, reasons: bool = False) -> Answers:
        with self._lock:
            if self.history is not None:
                self.check_columns(batch)
                batch = self.history.read(batch)
            return super().answer_batch(batch, votes, reasons)

    def learn_one(self, x: Any, y: Any, w: float = 1.0) -> None:
        """Learn that row `x` has class `y`. The weight `w` is relative to other rows' weights."""
        if self._is_time_unmet:
            self._watch_time()
        if self.history is None and not self._served.count:
            return Estimator.learn_one(self, x, y, w)
        row, label, w = self._read_row(x), read_label(y), read_weight(w)
        with self._lock:
            self.check_labels([label])
            if self.history is not None:
                row = self.history.take_row(row, OBSERVE, label if w else None)
            votes = self._served.take_one(row.get(EVENT_NUMBER))
            try:
                if votes is not None:
                    self._told_votes[:] = votes
                Estimator.learn_one(self, row, label, w)
            finally:
                self._told_votes[0] = np.nan

    def learn_examples(self, examples: Examples, predict: bool = False) -> Floats:
        with self._lock:
            if not examples.observed and self.history is not None:
                labels = examples.labels
                self.check_labels([labels.values[i] for i in np.unique(labels.codes).tolist()])
                self.history.check_events(examples.batch)
                self._columns.note_width(examples.batch)
                if len(examples) > BACKFILL_ROWS and not predict:
                    self.history.check(examples.batch)
                    for start in range(0, len(examples), BACKFILL_ROWS):
                        self.learn_examples(examples[start : start + BACKFILL_ROWS])
                    return np.empty((0, len(self.classes)))
                examples = self.history.backfill(examples)
            if examples.votes is None and self._served.count:
                examples = replace(examples, votes=self._served.take(event_numbers(examples.batch)))
            proba = super().learn_examples(examples, predict)
            if self._is_time_unmet:
                self._watch_time()
            return proba

    def describe(self) -> dict[str, Any]:
        description = super().describe()
        if self.history is not None:
            description["entities"] = len(self.history)
            description["memory_bytes"] += self.history.memory_bytes
        description["memory_bytes"] += self._served.memory_bytes
        return description

    def freeze(self, history: Any = None) -> Saved:
        with self._lock:
            state = super().freeze(history)
            frozen = state["history"]
            return state | {"history": frozen and frozen.state, "served": self._served.state()}

    @classmethod
    def from_state(cls, state: Saved) -> Self:
        model = super().from_state(state)
        expect((model.history is None) == (state["history"] is None), "the entities' history")
        if model.history is not None:
            model.history.restore(state["history"])
        if "served" in state:  # the first release had no events
            model._served.restore(state["served"])
        return model

    @classmethod
    def warm_up(cls) -> None:
        super().warm_up()
        history, other = History(["a"], label_delay=1), History(["a"])
        history.backfill(read_examples([{"a": 1}, {"a": 1}], [0, 1]))
        other.merge([history])
