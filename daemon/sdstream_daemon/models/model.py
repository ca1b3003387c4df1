"""A served model: an estimator and its scores, worked on in slices that keep the server free."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np

from sdstream.estimator.base import Estimator
from sdstream.inputs.batches import Batch, Floats
from sdstream.inputs.rows import Label
from sdstream.scoring.scores import Scoreboard
from sdstream_daemon.faults import as_refusal, log
from sdstream_daemon.storage.entries import Lesson
from sdstream_daemon.storage.records import Record

SLICE_SECONDS = 0.001
FIRST_SLICE_ROWS = 32
WARY_SECONDS = 1.0

_queues: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


async def breathe() -> None:
    """Let waiting requests through. However many tasks call this, one resumes at a time."""
    async with _queues.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        await asyncio.sleep(0)  # the loop polls the sockets,
        await asyncio.sleep(0)  # and what it found goes ahead of this task


class Pace:
    """Finds how many rows fill a slice."""

    def __init__(self) -> None:
        self.rows = FIRST_SLICE_ROWS
        self.overran = 0.0  # when a slice last took far too long

    def run(self, work: Callable[[slice], Floats], start: int, most: int) -> Floats:
        n_rows = min(self.rows, most)
        began = time.perf_counter()
        proba = work(slice(start, start + n_rows))
        seconds = time.perf_counter() - began
        if seconds > 4 * SLICE_SECONDS:
            self.overran = began + seconds
        fit = int(n_rows * SLICE_SECONDS / seconds)
        if n_rows == self.rows or fit < n_rows:
            # One slow slice can be the scheduler's doing, so the size moves by degrees.
            self.rows = min(max(fit, self.rows // 2, 1), 2 * self.rows)
        return proba


class Model:
    def __init__(self, record: Record, estimator: Estimator, stored: bool) -> None:
        self.id, self.name, self.policy = record.id, record.name, record.policy
        # A pause stops learning at this position, while the log goes on.
        self.learn_until: float = record.pause[0] if record.pause else math.inf
        # A model is stored by its first write. Until then this is what the write will store.
        self.draft = None if stored else record
        # Whoever learns, saves or replaces the estimator takes its turn; predictions do not.
        self.turn = asyncio.Lock()
        self.due = 0.0 if stored else math.inf  # when its late labels next need attention
        self.rows_skipped = 0
        self.reset(estimator, Scoreboard(), 0)

    def reset(self, estimator: Estimator, scores: Scoreboard, position: int) -> None:
        self.estimator, self.scores, self.position = estimator, scores, position
        self.lineage = secrets.token_hex(8)
        self.damage: str | None = None
        self.snapshot = 0  # the newest one known to be sound
        self.snapshot_time: float | None = None
        self.mark_saved()
        self._learning, self._predicting = Pace(), Pace()

    def mark_saved(self) -> None:
        self.unsaved_rows = self.unsaved_bytes = 0
        self.unsaved_since = math.inf

    @property
    def paused(self) -> bool:
        return self.learn_until < math.inf

    @property
    def revision(self) -> str:
        return f"{self.lineage}-{self.position}"

    async def predict(self, batch: Batch) -> tuple[list[Label], Floats]:
        estimator, parts, start = self.estimator, [], 0
        while start < len(batch):
            if start:
                await breathe()
            part = self._predicting.run(
                lambda rows: estimator.predict_batch(batch[rows]), start, len(batch) - start
            )
            parts.append(part)
            start += len(part)
        return estimator.classes, _stack(parts, len(estimator.classes))

    async def learn(self, position: int, lesson: Lesson, size: int) -> Floats | None:
        """Apply a committed lesson of `size` bytes. The caller holds the turn.

        Returns the predictions made on the way, or None if the estimator failed. That is logged and
        counted but not raised, since the lesson would then stop every replay too.
        """
        self.position = position
        self.unsaved_rows += len(lesson.batch)
        self.unsaved_bytes += size
        self.unsaved_since = min(self.unsaved_since, time.monotonic())
        try:
            predict = bool(lesson.asked_by or (self.policy.score and not lesson.given))
            proba = await self._learn(lesson, predict)
            if lesson.given or predict:
                self._score(lesson, proba)
        except Exception as error:
            self.rows_skipped += len(lesson.batch)
            code = as_refusal(error).code
            log.error("model %r failed to learn entry %d (%s)", self.name, position, code)
            return None
        return proba

    async def _learn(self, lesson: Lesson, predict: bool) -> Floats:
        estimator, batch, weights = self.estimator, lesson.batch, lesson.weights
        parts, start = [], 0

        def learn(rows: slice) -> Floats:
            nonlocal start
            start = rows.stop
            part = None if weights is None else weights[rows]
            return estimator.learn_batch(batch[rows], lesson.labels[rows], part, predict)

        while start < len(batch):
            room = estimator.room() or await _park(estimator)
            most = len(batch) - start
            # Past its room a model waits for a growth job. That is let pass while jobs are quick.
            if time.perf_counter() < self._learning.overran + WARY_SECONDS:
                most = min(most, room)
            parts.append(self._learning.run(learn, start, most))
            if len(batch) > 1:
                await breathe()
        return _stack(parts, len(estimator.classes))

    def _score(self, lesson: Lesson, proba: Floats) -> None:
        classes = self.estimator.classes
        numbers = {label: number for number, label in enumerate(classes)}
        if lesson.given:
            known, given = lesson.given
            proba = np.zeros((len(given), len(classes)))
            for label, column in zip(known, given.T, strict=True):
                if label in numbers:
                    proba[:, numbers[label]] = column
        truth = np.array([numbers.get(y, -1) for y in lesson.labels.values])[lesson.labels.codes]
        if lesson.weights is not None:
            proba, truth = proba[lesson.weights > 0], truth[lesson.weights > 0]
        if len(truth):
            self.scores.update(classes, proba, truth)


async def _park(estimator: Estimator) -> int:
    """Wait for a growth job. Most take less than the loop's shortest sleep, a millisecond."""
    patience = time.perf_counter() + 2 * SLICE_SECONDS
    while not (room := estimator.room()):
        if time.perf_counter() < patience:
            time.sleep(SLICE_SECONDS / 20)
            await breathe()
        else:
            await asyncio.sleep(SLICE_SECONDS)
    return room


def _stack(parts: list[Floats], n_classes: int) -> Floats:
    """Join the results of slices, between which new classes may have come."""
    if len(parts) == 1 and parts[0].shape[1] == n_classes:
        return parts[0]
    whole, start = np.zeros((sum(map(len, parts)), n_classes)), 0
    for part in parts:
        whole[start : start + len(part), : part.shape[1]] = part
        start += len(part)
    return whole
