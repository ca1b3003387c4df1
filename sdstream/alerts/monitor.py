"""Watches a served model: its scores, and its alerts.

Serving and learning only hand their rows over. All comparing happens in `check`, on the latest
rows, so whoever calls that decides what the alerts may cost.
"""

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from sdstream.alerts.answers import AnswerShares, Quality
from sdstream.alerts.blocks import (
    BLOCK_ROWS,
    NO_ROWS,
    SERVED_BLOCKS,
    Backlog,
    Block,
    Rows,
    last_rows,
    read_block,
)
from sdstream.alerts.features import BLOCKS
from sdstream.alerts.profile import Profile
from sdstream.errors import ModelFileError
from sdstream.inputs.rows import Label, Name
from sdstream.scoring.scores import Scoreboard

if TYPE_CHECKING:
    from sdstream.estimator.base import Estimator

VERSION = 1
SERVED_ROWS = SERVED_BLOCKS * BLOCK_ROWS
MOST_ALERTS = 50  # about features, when a whole payload has changed
CHECK_COLUMNS = 1_536  # learned features times blocks in one check, which bounds its time
LEAST_BLOCKS = 6
ENOUGH_BLOCKS = 2


class Alert(NamedTuple):
    kind: str
    feature: Name | None
    since: float
    message: str

    @property
    def subject(self) -> tuple[str | None, Name | None]:
        """An alert about a feature goes on, even if its kind becomes clearer."""
        return (self.kind, None) if self.feature is None else (None, self.feature)


class Monitor:
    """Any thread may use it. It keeps a row's text only in memory, and only until `check`."""

    def __init__(self) -> None:
        self.scores = Scoreboard()
        self.alerts: list[Alert] = []
        self._to_learn = Backlog[Rows](BLOCKS * BLOCK_ROWS)
        self._to_compare = Backlog[tuple[Rows, Sequence[Label], Any]](SERVED_ROWS)
        # A model that was imported, or still waits for labels, is held to its first traffic.
        self._learned, self._first_served = Profile(), Profile()
        self._served = NO_ROWS
        self._shares, self._quality = AnswerShares(), Quality()
        self._lock = threading.Lock()

    def served(self, rows: Rows, classes: Sequence[Label], proba: Any) -> None:
        """Show it rows that were predicted, with a line of probabilities for each."""
        self._to_compare.add(rows, (rows, classes, proba))

    def learned(self, rows: Rows) -> None:
        self._to_learn.add(rows, rows)

    @property
    def unchecked_rows(self) -> int:
        return self._to_learn.rows + self._to_compare.rows

    def check(
        self,
        model: "Estimator",
        stalled: str | None = None,
        announce: Callable[[Alert, bool], None] = lambda alert, is_on: None,
    ) -> list[Alert]:
        """Look at the rows that came since the last call, and return what is wrong now.

        `announce` is called once when an alert begins or changes its kind, and once when it ends.
        """
        with self._lock:
            earlier, now = {alert.subject: alert for alert in self.alerts}, time.time()
            messages = {a.kind: a.message for a in earlier.values() if a.feature is None}
            faults: list[tuple[str, Name | None, str]] = [
                (a.kind, a.feature, a.message) for a in earlier.values() if a.feature is not None
            ]
            has_news = self._take_learned(model) | self._take_served(model)
            if has_news and len(self._served) >= BLOCK_ROWS:
                profile = self._first_served if self._first_served.n_blocks else self._learned
                found = profile.faults(self._served, model, {name for _, name in earlier})
                faults = list(itertools.islice(found, MOST_ALERTS))
            flagged = self._shares.check(
                self.scores, model.rows_learned, messages.get("flagged"), bool(faults)
            )
            quality = self._quality.check(self.scores, "quality" in messages, bool(faults))
            for kind, message in ("flagged", flagged), ("stalled", stalled), ("quality", quality):
                faults += [(kind, None, message)] if message else []
            alerts = [Alert(kind, feature, now, message) for kind, feature, message in faults]
            self.alerts = [a._replace(since=earlier.get(a.subject, a).since) for a in alerts]
            for alert in self.alerts:
                if (
                    before := earlier.pop(alert.subject, None)
                ) is None or before.kind != alert.kind:
                    announce(alert, True)
            for alert in earlier.values():
                announce(alert, False)
            return self.alerts

    def erase(self, feature: Name, values: Iterable[Any]) -> None:
        """Drop the rows in hand, these values, and any name made of `feature` and one of them."""
        values = list(values)
        names = {f"{feature}.{value}" for value in values}
        # A number is erased in both of the forms that it may have been kept in.
        blocks = [read_block([{feature: v} for v in values], codes) for codes in ([], [feature])]

        def is_kept(name: Name | None) -> bool:
            return names.isdisjoint(itertools.accumulate(str(name).split("."), "{}.{}".format))

        with self._lock:
            self._to_learn.take()
            self._to_compare.take()
            self._served = NO_ROWS
            for profile in self._learned, self._first_served:
                profile.unfinished = NO_ROWS
                profile.references = {n: r for n, r in profile.references.items() if is_kept(n)}
                for block in blocks:
                    profile.erase(block)
            self.alerts = [alert for alert in self.alerts if is_kept(alert.feature)]

    def state(self, model: "Estimator | None" = None) -> dict[str, Any]:
        """A copy, as data that msgpack can write. With the model, unchecked rows count too."""
        with self._lock:
            if model is not None:
                self._take_learned(model)
            watch = {
                "version": VERSION,
                "learned": self._learned.state(),
                "first_served": self._first_served.state(),
                "answers": self._shares.state(),
                "quality": self._quality.state(),
            }
        return {**self.scores.state(), "watch": watch}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        monitor = cls()
        monitor.scores = Scoreboard.from_state(state)
        if watch := state.get("watch"):  # 0.1.0 saved only scores
            if watch["version"] > VERSION:
                raise ModelFileError(f"alerts of version {watch['version']} need a newer sdstream")
            monitor._learned = Profile.from_state(watch["learned"])
            monitor._first_served = Profile.from_state(watch["first_served"])
            monitor._shares = AnswerShares(watch["answers"])
            monitor._quality = Quality(watch["quality"])
        return monitor

    def _take_learned(self, model: "Estimator") -> bool:
        batches, before = self._to_learn.take(), self._learned.n_blocks
        if batches:
            n_blocks = max(CHECK_COLUMNS // max(len(model.features), 1), LEAST_BLOCKS)
            self._learned.learn(_read(batches, min(n_blocks, BLOCKS) * BLOCK_ROWS, model), model)
            if self._learned.n_blocks >= ENOUGH_BLOCKS:
                self._first_served = Profile()
        return self._learned.n_blocks > before

    def _take_served(self, model: "Estimator") -> bool:
        if not (batches := self._to_compare.take()):
            return False
        block = _read([rows for rows, _, _ in batches], SERVED_ROWS, model)
        self._served = Block.joined([self._served, block])[-SERVED_ROWS:]
        if self._learned.n_blocks < ENOUGH_BLOCKS and self._first_served.n_blocks < BLOCKS:
            self._first_served.learn(block, model)
        self._shares.add([c for _, classes, proba in batches for c in _answers(classes, proba)])
        return True


def _read(batches: Iterable[Rows], most: int, model: "Estimator") -> Block:
    codes = {*model.categorical, *getattr(model, "entities", ())}
    return Block.joined([read_block(rows, codes) for rows in last_rows(batches, most)])


def _answers(classes: Sequence[Label], proba: Any) -> list[Label]:
    if not classes or not len(proba):
        return []
    lines = np.asarray(proba[-SERVED_ROWS:])
    return [classes[c] for c in lines.argmax(axis=1)[lines.any(axis=1)].tolist()]
