"""A served model: an estimator, its monitor, and how far each part has followed the log.

The history takes each entry as it is committed, and the learner follows in its own time. Neither
runs on the event loop for longer than a slice, so no model can hold up another.
"""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sdstream.alerts.monitor import Monitor
from sdstream.estimator.base import Answers, Estimator
from sdstream.history.history import History
from sdstream.inputs.batches import Batch, Floats
from sdstream.inputs.examples import Examples, Votes
from sdstream.inputs.rows import Label, Name
from sdstream.inputs.tables import DeclaredRows, Table
from sdstream.protocol.errors import DaemonError
from sdstream.protocol.policy import Policy
from sdstream.scoring.columns import aligned
from sdstream_daemon.models.pace import SLICE_SECONDS, Pace, give_way, in_thread, share
from sdstream_daemon.storage.entries import Backfill, Entry, Hear, Learn, Observe, Served
from sdstream_daemon.storage.records import Record

T = TypeVar("T")

# While nobody asks a model for predictions, it works in longer slices, which cost less.
QUIET_SECONDS = 1.0
QUIET_SLICE_SECONDS = 16 * SLICE_SECONDS
SCORED_CELLS = 1 << 13  # rows times classes that are scored between two turns of the loop


class Answered(NamedTuple):
    """`Answers`, with the names of their columns."""

    classes: list[Label]
    features: list[Name]
    proba: Floats
    votes: Votes | None
    shares: Floats | None


class Model:
    def __init__(self, record: Record, estimator: Estimator, monitor: Monitor | None = None):
        self.record = record  # as last committed; its id is 0 until the first write stores it
        self.estimator, self.monitor = estimator, monitor or Monitor()
        self.lineage = record.epoch  # two models of one lineage agree at each position
        self.ancestor = "", 0  # its lineage before a restart, and that one's last position
        self.logged = 0  # the position of the log's last entry, which the history has taken
        self.learned = 0  # up to here the learner has taken every entry
        self.last_rows = 0  # after here, no entry is for the learner
        self.snapshot = 0  # the newest one known to be sound
        self.snapshot_time: float | None = None
        self.saved = 0  # that snapshot's position
        self.unsaved_rows = self.unsaved_bytes = 0
        self.unsaved_since = math.inf
        self.rows_skipped = 0
        self.due = 0.0 if record.id else math.inf  # when its late labels next need attention

        self.damage: str | None = None  # why it cannot be used
        self.retry_at = math.inf  # when to try again to rebuild it
        self.failed = False  # the learner broke off, and the model must be rebuilt
        self.spoiled: DaemonError | None = None  # why the history has what the log does not
        self.unlogged: list[Entry] = []  # what the history has taken for the write in progress

        # Whoever learns, saves or replaces the estimator takes its turn; predictions do not.
        self.turn = asyncio.Lock()
        self._steady = asyncio.Lock()  # keeps learning out from between the slices of an answer
        self._access = asyncio.Lock()  # held for each call of the estimator
        self._learning, self._answering = Pace(), Pace()
        self._shape: object = None
        self._taught_columns: object = None
        self._asked = self._overran = -math.inf

    def adopt(self, other: "Model") -> None:
        """Take over what was loaded into another model, out of the clients' sight."""
        other.monitor.alerts = self.monitor.alerts  # they go on until new rows say otherwise
        self.estimator, self.monitor = other.estimator, other.monitor
        self.logged, self.learned, self.last_rows = other.logged, other.learned, other.last_rows
        self.snapshot, self.snapshot_time = other.snapshot, other.snapshot_time
        self.unsaved_rows, self.unsaved_bytes = other.unsaved_rows, other.unsaved_bytes
        self.unsaved_since, self.saved = other.unsaved_since, other.saved
        self.damage, self.retry_at, self.failed, self.spoiled = None, math.inf, False, None
        self._taught_columns = None
        self._learning, self._answering = Pace(), Pace()

    def mark_saved(self) -> None:
        self.unsaved_rows = self.unsaved_bytes = 0
        self.unsaved_since = math.inf

    def mark_unsaved(self, n_rows: int, n_bytes: int) -> None:
        self.unsaved_rows += n_rows
        self.unsaved_bytes += n_bytes
        self.unsaved_since = min(self.unsaved_since, time.monotonic())

    @property
    def id(self) -> int:
        return self.record.id

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def policy(self) -> Policy:
        return self.record.policy

    @property
    def is_draft(self) -> bool:
        return not self.record.id

    @property
    def paused(self) -> bool:
        return self.record.pause is not None

    @property
    def learnable(self) -> int:
        """The last position that the learner may take."""
        return self.logged if self.record.pause is None else min(self.record.pause, self.logged)

    @property
    def position(self) -> int:
        """Up to here, every entry has had its whole effect."""
        return self.learnable if self.learned >= self.last_rows else self.learned

    @property
    def revision(self) -> str:
        ahead = self.logged - self.position if self.history is not None else 0
        return f"{self.lineage}-{self.position}" + (f"+{ahead}" if ahead else "")

    # Calling the estimator

    async def call(self, work: Callable[..., T], *args: Any) -> T:
        """Run something that uses the estimator, in a thread. Only this model waits for it."""
        async with self._access:
            return await in_thread(work, *args)

    def answer_now(self, work: Callable[..., T], *args: Any) -> T | asyncio.Task[T]:
        """Run the prediction of one row: at once if it can be, otherwise as a task."""
        self._asked = time.monotonic()
        if self._answering.is_quick(1) and not self._access.locked():
            return self._answering.watch(work, *args)
        return asyncio.create_task(self._answer(1, work, *args))

    async def _answer(self, n_rows: int, work: Callable[..., T], *args: Any) -> T:
        async with self._access:
            if self._answering.is_quick(n_rows):
                return self._answering.measure(n_rows, work, *args)
            return await in_thread(self._answering.measure, n_rows, work, *args)

    async def check_columns(self, batch: Batch, to_learn: bool = False) -> None:
        """Refuse a frame or an array whose columns are not the model's."""
        if not isinstance(batch, DeclaredRows) and not (
            isinstance(batch, Table) and batch.declared
        ):
            return
        # The parts of a long batch are committed while earlier ones are learned, so they must not
        # wait for the estimator.
        if batch.names != self._taught_columns:
            await self.call(self.estimator.check_columns, batch)
            if to_learn and len(batch):
                self._taught_columns = batch.names

    async def answer(self, batch: Batch, votes: bool = False, reasons: bool = False) -> Answered:
        """The answers that one state of the model gives."""

        def answer(estimator: Estimator, rows: Batch) -> Answered:
            answers = estimator.answer_batch(rows, votes, reasons)
            return Answered(estimator.classes, estimator.features if reasons else [], *answers)

        if self._answering.is_quick(len(batch)) or len(batch) <= 1:
            self._asked = time.monotonic()
            return await self._answer(len(batch), answer, self.estimator, batch)
        if isinstance(batch, DeclaredRows):  # whose slices are plain lists
            await self.check_columns(batch)
        async with self._steady:
            estimator, parts, start = self.estimator, [], 0
            while start < len(batch):
                rows = batch[start : start + self._answering.rows(self._slice_seconds())]
                async with share(len(batch)):
                    work = self._answering.measure, len(rows), answer, estimator, rows
                    parts.append(await self.call(*work))
                start += len(rows)
        return parts[0] if len(parts) == 1 else await in_thread(_join_answers, parts)

    def _slice_seconds(self) -> float:
        is_quiet = time.monotonic() > self._asked + QUIET_SECONDS
        return QUIET_SLICE_SECONDS if is_quiet else 2 * SLICE_SECONDS

    # The history. The caller holds the model's gate.

    @property
    def history(self) -> History | None:
        history: History | None = self.estimator.history
        return history

    async def observe(self, batch: Batch) -> Batch:
        """Count events for the write in progress, and return them with their history features."""
        if (history := self.history) is None or not len(batch):
            return batch
        if self.spoiled:  # the write will be refused, but the error can carry its prediction
            return await self.call(history.read, batch)
        history.check(batch)
        await self.check_columns(batch)
        self.unlogged.append(Observe(batch))
        return await self.call(history.observe, batch)

    async def backfill(self, examples: Examples) -> Examples:
        """The same for labelled rows that never were events."""
        if (history := self.history) is None or self.spoiled or not len(examples):
            return examples
        history.check(examples.batch)
        self.unlogged.append(Backfill(examples))
        return await self.call(history.backfill, examples)

    async def tell_history(self, entry: Entry) -> None:
        """Apply a committed entry."""
        if (history := self.history) is not None:
            match entry:
                case Observe():
                    await self.call(history.observe, entry.batch)
                case Hear():
                    await self.call(history.hear, entry.batch, entry.labels, entry.replaced)
                case Backfill():
                    await self.call(history.backfill, entry.examples)

    # The learner. The caller holds the turn.

    async def learn(self, entry: Learn, score: bool) -> tuple[list[Label], Floats]:
        """Learn a committed entry. Returns the predictions made on the way, if any were needed."""
        examples, served = entry.examples, entry.served
        predict = bool(entry.asker) or (score and entry.score_at is not None)
        classes, proba = await self._learn(examples, predict)
        fresh = examples.batch
        if examples.replaced is not None:
            fresh = _rows(fresh, examples.replaced.codes < 0)
        self.monitor.learned(fresh)
        if score and served:
            await self._score(examples, served)
        elif score and entry.score_at is not None:
            await self._score(examples, Served(classes, proba, entry.score_at))
        if entry.asker:
            self.monitor.served(examples.batch, classes, proba)
        return classes, proba

    async def _learn(self, examples: Examples, predict: bool) -> tuple[list[Label], Floats]:
        estimator, parts, start = self.estimator, [], 0

        def learn(rows: Examples) -> tuple[list[Label], Floats]:
            proba = self._learning.measure(len(rows), estimator.learn_examples, rows, predict)
            size = estimator.rows_learned.bit_length()
            if (shape := (size, len(estimator.classes), len(estimator.features))) != self._shape:
                self._shape, self._answering = shape, Pace()  # answers may be much slower now
            return estimator.classes, proba

        while start < len(examples):
            seconds = self._slice_seconds()
            n_rows = self._learning.rows(seconds)
            # Past its room a model waits for a growth job. That is let pass while jobs are quick.
            if time.monotonic() < min(self._overran, self._asked) + QUIET_SECONDS:
                while not (room := estimator.room()):
                    await asyncio.sleep(SLICE_SECONDS)
                n_rows = min(n_rows, room)
            end = start + n_rows
            rows = examples if n_rows >= len(examples) and not start else examples[start:end]
            async with self._steady, share(len(examples)), self._access:
                began = time.monotonic()
                parts.append(await in_thread(learn, rows))
            if time.monotonic() > began + 4 * seconds:
                self._overran = time.monotonic()
            start += len(rows)
        if len(parts) == 1:
            return parts[0]
        classes = estimator.classes
        return classes, await in_thread(_join_aligned, parts, classes)

    async def _score(self, examples: Examples, served: Served) -> None:
        # The steps are of a fixed size, so that a replay adds up the same sums.
        step = max(SCORED_CELLS // max(len(served.classes), 1), 64)
        for start in range(0, len(examples), step):
            if start:
                await give_way()
            rows: Any = slice(start, start + step)
            if examples.weights is not None:
                rows = start + np.flatnonzero(examples.weights[rows])
            replaced = None if examples.replaced is None else examples.replaced[rows]
            self.monitor.scores.update(
                served.classes,
                served.proba[rows],
                examples.labels[rows],
                served.times[rows],
                replaced,
            )


def _rows(batch: Batch, chosen: Any) -> Batch:
    if isinstance(batch, list):
        return [row for row, is_chosen in zip(batch, chosen, strict=True) if is_chosen]
    return batch[chosen]


def _join_aligned(parts: list[tuple[list[Label], Floats]], classes: list[Label]) -> Floats:
    """Join the predictions of slices, between which new classes may have come."""
    whole = [aligned(proba, known, classes) for known, proba in parts]
    return np.concatenate(whole) if whole else np.empty((0, len(classes)))


def _join_answers(parts: list[Answered]) -> Answered:
    columns = {name: [getattr(part, name) for part in parts] for name in Answers._fields}
    joined: Any = {name: np.concatenate(c) for name, c in columns.items() if c[0] is not None}
    return parts[0]._replace(**joined)
