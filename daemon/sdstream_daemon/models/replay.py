"""Brings a model up to its log: after each write, at start-up, after a failure and on a replica."""

import asyncio
import gc
import math
import time
from collections.abc import AsyncIterator, Callable
from functools import partial

import sdstream
from sdstream.errors import InputError, ModelFileError
from sdstream.protocol import codec
from sdstream_daemon.faults import as_refusal
from sdstream_daemon.faults import log as logger
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.pace import in_thread
from sdstream_daemon.storage import entries, log, receipts, snapshots
from sdstream_daemon.storage.entries import Entry, Learn
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.snapshots import Snapshots
from sdstream_daemon.storage.store import Db, Store
from sdstream_daemon.storage.transaction import Logged

RETRY_SECONDS = 30.0


class Replayer:
    def __init__(self, store: Store, shelf: Snapshots, scores: bool) -> None:
        self._store, self._shelf, self._scores = store, shelf, scores
        self._warm: set[str] = set()
        self._compiling = asyncio.Lock()

    async def warm_up(self, kind: str) -> None:
        if kind not in self._warm:
            async with self._compiling:  # waiting for numba's lock would use up the threads
                if kind not in self._warm:
                    await in_thread(sdstream.warm_up, kind)
                    self._warm.add(kind)
                    gc.freeze()  # a full collection of numba's objects would stop the loop

    async def read(self, model: int, after: int, last: int) -> AsyncIterator[Logged]:
        """The log's entries from position `after + 1` to `last`."""
        while after < last:
            found = await self._store.run(partial(log.read, model=model, after=after, last=last))
            for logged in await in_thread(unpack, found, after):
                yield logged
            after += len(found)

    async def learn(self, model: Model, logged: Logged) -> codec.Message | None:
        """Give the learner an entry. Returns the predictions, if its request asked for them."""
        position, entry, _ = logged
        result = None
        if isinstance(entry, Learn):
            try:
                classes, proba = await model.learn(entry, self._scores)
            except InputError:  # to fail here again at every replay would cost the whole model
                model.rows_skipped += len(entry.examples)
                logger.error("model %r refused entry %d of its log", model.name, position)
            else:
                if asker := entry.asker:
                    result = await in_thread(codec.pack_predictions, classes, proba, asker.proba)
                    # Nothing waits for this: after a crash, replay makes the same predictions.
                    stored = self._store.run(
                        lambda db: receipts.complete(db, asker.client, asker.seq, result)
                    )
                    stored.add_done_callback(asyncio.Future.exception)
            model.mark_unsaved(len(entry.examples), 0)
        model.learned = position
        return result

    async def learn_log(
        self, model: Model, last: int, results: dict[int, codec.Message | None] | None = None
    ) -> None:
        """Take the learner to position `last`, or to a pause. The caller holds the turn."""
        async for logged in self.read(model.id, model.learned, min(last, model.learnable)):
            result = await self.learn(model, logged)
            if results and logged.position in results:
                results[logged.position] = result

    async def hear_log(
        self, model: Model, last: int, wanted: Callable[[Entry], bool] = lambda entry: True
    ) -> None:
        """Take the history to position `last`. Nothing is being written to the model."""
        if last > model.logged:
            if model.estimator.history is not None:
                async for _, entry, size in self.read(model.id, model.logged, last):
                    if wanted(entry):
                        await model.tell_history(entry)
                    model.mark_unsaved(0, size)
            model.logged = model.last_rows = last

    async def load(self, name: str, number: int) -> Model:
        """A copy of a stored model, as its newest sound snapshot has it."""

        def read(db: Db) -> tuple[Record, list[snapshots.Snapshot]]:
            return Record.load(db, number), snapshots.listing(db, number)

        record, listed = await self._store.run(read)
        for snapshot in reversed([snapshot for snapshot in listed if snapshot.id >= record.base]):
            try:
                copy = Model(record, *await self._shelf.read(snapshot))
            except ModelFileError as error:
                logger.warning("model %r: passing over a damaged snapshot: %s", name, error)
                continue
            copy.logged = copy.learned = copy.saved = snapshot.position
            copy.snapshot, copy.snapshot_time = snapshot.id, snapshot.time
            await self.warm_up(copy.estimator.kind)
            return copy
        if record.base:
            raise ModelFileError("each snapshot that its log follows is damaged")
        await self.warm_up(record.kind)
        return Model(record, sdstream.create(record.kind, **record.settings))

    async def rebuild(
        self, model: Model, results: dict[int, codec.Message | None] | None = None
    ) -> None:
        """Make the model again from its snapshot and log, or else mark it as damaged.

        The caller holds its gate and its turn.
        """
        try:
            copy = await self.load(model.name, model.id)
            last = await self._store.run(lambda db: log.last_position(db, model.id))
            await self.hear_log(copy, last)
            await self.learn_log(copy, last, results)
        except Exception as error:
            was_sound, model.damage = not model.damage, str(as_refusal(error))
            model.failed, model.spoiled = False, None
            # Memory that ran out may come back, but a damaged file stays so.
            is_lasting = isinstance(error, ModelFileError)
            model.retry_at = math.inf if is_lasting else time.monotonic() + RETRY_SECONDS
            if was_sound:
                logger.error("model %r could not be recovered: %s", model.name, model.damage)
        else:
            model.adopt(copy)
            model.due = 0.0


def unpack(packed: list[bytes], after: int) -> list[Logged]:
    return [Logged(n, entries.unpack(data), len(data)) for n, data in enumerate(packed, after + 1)]
