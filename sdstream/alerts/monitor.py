"""Watches a served model: its scores, and its alerts.

Serving and learning only hand their rows over. All comparing happens in `check`, on the latest
rows, so whoever calls that decides what the alerts may cost.
"""

import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from sdstream.alerts.answers import AnswerShares, fallen_quality
from sdstream.alerts.blocks import (
    BLOCK_ROWS,
    MOST_FEATURES,
    NO_ROWS,
    NULL,
    Backlog,
    Block,
    Rows,
    last_rows,
    read_block,
)
from sdstream.alerts.features import BLOCKS, Reference
from sdstream.errors import ModelFileError
from sdstream.inputs.rows import Label, Name, read_name
from sdstream.scoring.scores import Scoreboard

if TYPE_CHECKING:
    from sdstream.estimator.base import Estimator

VERSION = 1
MOST_ALERTS = 50  # about features, when a whole payload has changed
LEAST_PRESENCE = 0.02  # of a name in a block, to be watched; rarer ones may be people's names
NEW_PRESENCE = 0.2
CHECK_COLUMNS = 1_536  # learned features times blocks in one check, which bounds its time
LEAST_BLOCKS = 6
EVENT_NUMBER = "event number"


class Alert(NamedTuple):
    kind: str
    feature: Name | None
    since: float
    message: str


class Monitor:
    """Any thread may use it. It keeps a row's text only in memory, and only until `check`."""

    def __init__(self) -> None:
        self.scores = Scoreboard()
        self.alerts: list[Alert] | None = None  # None until they are checked, or recalled
        self._to_learn = Backlog[Rows](BLOCKS * BLOCK_ROWS)
        self._to_compare = Backlog[tuple[Rows, Sequence[Label], Any]](BLOCK_ROWS)
        self._references: dict[Name, Reference] = {}
        self._blocks = self._learned_blocks = 0
        self._unfinished = self._served = NO_ROWS  # learned rows short of a block; the last served
        self._answers: list[Label] = []
        self._fresh_answers = 0
        self._shares = AnswerShares()
        self._lock = threading.Lock()

    def served(self, rows: Rows, classes: Sequence[Label], proba: Any) -> None:
        """Show it rows that were predicted, with a line of probabilities for each."""
        self._to_compare.add(rows, (rows, classes, proba))

    def learned(self, rows: Rows) -> None:
        self._to_learn.add(rows, rows)

    @property
    def unchecked_rows(self) -> int:
        return self._to_learn.rows + self._to_compare.rows

    def check(self, model: "Estimator", stalled: str | None = None) -> list[Alert]:
        """Look at the rows that came since the last call, and return what is wrong now."""
        with self._lock:
            earlier = self.alerts or []
            on = {alert.feature for alert in earlier} | {(None, alert.kind) for alert in earlier}
            has_news = self._take_learned(model) | self._take_served(model)
            found = {alert.kind: alert for alert in earlier if alert.kind == "flagged"}
            faults = [(a.kind, a.feature, a.message) for a in earlier if a.feature is not None]
            if has_news and len(self._served) == BLOCK_ROWS:
                faults = list(self._feature_faults(model, on))[:MOST_ALERTS]

            scores = self.scores.summary()
            flagged = found["flagged"].message if found else None
            if has_news and len(self._answers) == BLOCK_ROWS:
                flagged = self._shares.fault(self._answers, scores, bool(flagged))
                if self._fresh_answers >= BLOCK_ROWS and not (flagged and faults):
                    self._shares.learn(self._answers, bool(flagged))
                    self._fresh_answers = 0
            quality = fallen_quality(scores, self.scores.before_recent(), (None, "quality") in on)
            messages = {"flagged": flagged, "stalled": stalled, "quality": quality}
            faults += [(kind, None, message) for kind, message in messages.items() if message]

            began, now = {_subject(a.kind, a.feature): a.since for a in earlier}, time.time()
            self.alerts = [
                Alert(kind, feature, began.get(_subject(kind, feature), now), message)
                for kind, feature, message in faults
            ]
            return self.alerts

    def erase(self, feature: Name, values: Iterable[Any]) -> None:
        """Drop the rows in hand, and any name made of `feature` and one of these values."""
        names = {f"{feature}.{value}" for value in values}

        def is_erased(name: Name | None) -> bool:
            parts = str(name).split(".")
            return any(".".join(parts[:n]) in names for n in range(2, len(parts) + 1))

        with self._lock:
            self._to_learn.take()
            self._to_compare.take()
            self._unfinished = self._served = NO_ROWS
            self._references = {n: r for n, r in self._references.items() if not is_erased(n)}
            self.alerts = self.alerts and [a for a in self.alerts if not is_erased(a.feature)]

    def state(self, model: "Estimator | None" = None) -> dict[str, Any]:
        """A copy, as data that msgpack can write. With the model, unchecked rows count too."""
        with self._lock:
            if model is not None:
                self._take_learned(model)
            watch = {
                "version": VERSION,
                "blocks": [self._blocks, self._learned_blocks],
                "features": [[name, seen.state()] for name, seen in self._references.items()],
                "answers": self._shares.state(),
            }
        return {**self.scores.state(), "watch": watch}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        monitor = cls()
        monitor.scores = Scoreboard.from_state(state)
        if watch := state.get("watch"):  # 0.1.0 saved only scores
            if watch["version"] > VERSION:
                raise ModelFileError(f"alerts of version {watch['version']} need a newer sdstream")
            monitor._blocks, monitor._learned_blocks = watch["blocks"]
            monitor._references = {
                _name(name): Reference.from_state(seen) for name, seen in watch["features"]
            }
            monitor._shares = AnswerShares(watch["answers"])
        return monitor

    def _take_learned(self, model: "Estimator") -> bool:
        batches, before = self._to_learn.take(), self._blocks
        if batches:
            n_blocks = max(CHECK_COLUMNS // max(len(model.features), 1), LEAST_BLOCKS)
            self._learn(_read(batches, min(n_blocks, BLOCKS) * BLOCK_ROWS, model), model)
            self._learned_blocks += self._blocks - before
        return self._blocks > before

    def _take_served(self, model: "Estimator") -> bool:
        if not (batches := self._to_compare.take()):
            return False
        block = _read([rows for rows, _, _ in batches], BLOCK_ROWS, model)
        self._served = Block.joined([self._served, block])[-BLOCK_ROWS:]
        # A model that was imported, or still waits for labels, is held to its first traffic.
        if self._learned_blocks < 2 and self._blocks < BLOCKS:
            self._learn(block, model)
        answers = [label for _, classes, proba in batches for label in _answers(classes, proba)]
        self._answers = (self._answers + answers)[-BLOCK_ROWS:]
        self._fresh_answers += len(answers)
        return True

    def _learn(self, rows: Block, model: "Estimator") -> None:
        rows = Block.joined([self._unfinished, rows])
        references, n_whole = self._references, len(rows) - len(rows) % BLOCK_ROWS
        for start in range(0, n_whole, BLOCK_ROWS):
            block = rows[start : start + BLOCK_ROWS]
            for name in _common_names(block, LEAST_PRESENCE, model):
                if name not in references and len(references) < MOST_FEATURES:
                    references[name] = Reference(blocks_without=self._blocks)
            order = np.random.default_rng(self._blocks).permutation(BLOCK_ROWS)
            for name, kinds, values in _lines(block, list(references)):
                references[name].learn(kinds, values, order)
                if references[name].is_empty:
                    del references[name]
            self._blocks += 1
        self._unfinished = rows[n_whole:]

    def _feature_faults(
        self, model: "Estimator", on: Collection[Any]
    ) -> Iterator[tuple[str, Name | None, str]]:
        references = self._references
        moving = {*getattr(model, "entities", ()), getattr(model, "time", None)}
        known = {name for name, seen in references.items() if not seen.is_new}
        for name, kinds, values in _lines(self._served, [n for n in references if n in known]):
            if fault := references[name].fault(name, kinds, values, name in moving, name in on):
                yield fault[0], name, f"{name!r} {fault[1]}"
        if self._blocks and max(len(references), len(model.features)) < MOST_FEATURES:
            for name in _common_names(self._served, NEW_PRESENCE, model):
                if name not in known:
                    yield "new", name, f"{name!r} is new: the rows that were learned lack it"


def _read(batches: Iterable[Rows], most: int, model: "Estimator") -> Block:
    codes = {*model.categorical, *getattr(model, "entities", ())}
    return Block.joined([read_block(rows, codes) for rows in last_rows(batches, most)])


def _lines(block: Block, names: list[Name]) -> Iterator[tuple[Name, Any, Any]]:
    lines = dict(zip(block.names, zip(block.kinds, block.values, strict=True), strict=True))
    blank = Block.blank([""], len(block))
    return ((name, *lines.get(name, (blank.kinds[0], blank.values[0]))) for name in names)


def _common_names(block: Block, presence: float, model: "Estimator") -> list[Name]:
    """Those that the caller sent: the history's own features are not in every row."""
    history = getattr(model, "history", None)
    shares = (block.kinds > NULL).mean(axis=1).tolist()
    return [
        name
        for name, share in zip(block.names, shares, strict=True)
        if share >= presence and name != EVENT_NUMBER and not (history and history.is_feature(name))
    ]


def _answers(classes: Sequence[Label], proba: Any) -> list[Label]:
    if not classes:
        return []
    lines = np.asarray(proba[-BLOCK_ROWS:])
    return [classes[c] for c in lines.argmax(axis=1)[lines.any(axis=1)].tolist()]


def _subject(kind: str, feature: Name | None) -> tuple[str | None, Name | None]:
    """An alert about a feature goes on, even if its kind becomes clearer."""
    return (kind, None) if feature is None else (None, feature)


def _name(saved: Any) -> Name:
    return read_name(tuple(map(_name, saved)) if isinstance(saved, list) else saved)
