"""The models by name, and the path that every write takes: prepare, commit, apply, reply."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import sdstream
from sdstream.errors import InputError
from sdstream.protocol import codec, errors
from sdstream.protocol.addresses import DEFAULT_MODEL, shard_of
from sdstream.protocol.policy import Policy
from sdstream.protocol.request import Request
from sdstream_daemon.faults import as_refusal
from sdstream_daemon.faults import log as logger
from sdstream_daemon.meter import Meter
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.pace import SHORT_BATCH_ROWS
from sdstream_daemon.models.replay import Replayer
from sdstream_daemon.settings import Settings
from sdstream_daemon.storage import log, receipts, records
from sdstream_daemon.storage.entries import Learn
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.snapshots import Snapshots
from sdstream_daemon.storage.store import Db, Store, scalar
from sdstream_daemon.storage.transaction import Change, Logged, Transaction
from sdstream_daemon.storage.transfers import Transfers

T = TypeVar("T")

NAMES_IN_ERRORS = 100
MAX_GATHERED = 256
PROBE_BYTES = 256 << 10

# Checks some requests, and returns a change that gives a result or a `DaemonError` for each.
Prepare: TypeAlias = Callable[["Registry", Model, list[Any]], Awaitable[Change]]


@dataclass
class Group:
    """Requests to one model that are prepared, committed and learned as one."""

    prepare: Prepare
    create: bool
    requests: list[Request] = field(default_factory=list)
    replies: list[asyncio.Future[Any]] = field(default_factory=list)


class Registry:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings, self.store = settings, store
        self.meter, self.transfers = Meter(), Transfers(settings.state_dir)
        keep = 0 if settings.follow else settings.keep_snapshots
        self.snapshots = Snapshots(settings.state_dir, store, keep)
        self.replayer = Replayer(store, self.snapshots, scores=not settings.follow)
        self.models: dict[str, Model] = {}
        # Part of each lineage: a state directory that was restored may go another way than before.
        self.run_id = "" if settings.follow else records.new_token()
        self.drops = 1  # that may have left rows behind, as one before the start may have
        self._gates: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._gathering: dict[str, Group] = {}
        self._long_write = asyncio.Lock()
        self._predictions: dict[Model, dict[int, codec.Message | None]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    def find(self, name: str, sound: bool = True) -> Model:
        model = self.models.get(name)
        if model is None:
            self._check_shard(name)
            names = sorted(self.models)[:NAMES_IN_ERRORS]
            known = ", ".join(map(repr, names)) or "none"
            raise errors.UnknownModelError(
                f"there is no model named {name!r}; the models are: {known}", models=names
            )
        if sound and model.damage:
            raise errors.BadModelFileError(
                f"model {name!r} is damaged and could not be recovered ({model.damage}); "
                "roll it back, import it again or drop it"
            )
        if sound and model.failed:
            raise errors.BusyError(f"model {name!r} is being rebuilt after a failure")
        return model

    def draft(
        self, name: str, policy: Policy, kind: str | None = None, settings: Any = None
    ) -> Model:
        """A new model, which is not stored or listed until a write to it is committed."""
        self._check_shard(name)
        defaults = self.settings
        inherited = defaults.model_settings if kind is None else {}
        settings, kind = inherited | (settings or {}), kind or defaults.kind
        if settings.get("seed") is None:  # replay has to make the same model again
            settings["seed"] = defaults.seed
        try:
            estimator = sdstream.create(kind, **settings)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"the model cannot be made: {error}") from None
        record = Record(0, name, kind, estimator.settings, policy)
        record.claim([policy.default_label])
        model = Model(record, estimator)
        model.lineage = self.run_id + record.epoch
        return model

    def add_default(self) -> None:
        index, count = self.settings.shard
        is_ours = not self.settings.follow and shard_of(DEFAULT_MODEL, count) == index
        if is_ours and DEFAULT_MODEL not in self.models:
            self.models[DEFAULT_MODEL] = self.draft(DEFAULT_MODEL, self.settings.policy)

    def _check_shard(self, name: str) -> None:
        index, count = self.settings.shard
        if (owner := shard_of(name, count)) != index:
            raise errors.WrongShardError(
                f"model {name!r} belongs to shard {owner} of {count}, and this is shard {index}"
            )

    # Order

    def gate(self, name: str) -> asyncio.Lock:
        """Writes to a model are committed one at a time, in the order in which they came here."""
        return self._gates.setdefault(name, asyncio.Lock())

    def in_order(self, name: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that begins by taking the gate. No later write to the model overtakes it."""
        self._gathering.pop(name, None)
        return self.start(work)

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def finish(self) -> None:
        """Wait for the work that has been started."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    @asynccontextmanager
    async def after_writes(self, name: str) -> AsyncIterator[None]:
        """The gate, for whoever takes the model's turn next: earlier writes get theirs first."""
        async with self.gate(name):
            await asyncio.sleep(0)  # the last write's task may not have asked for it yet
            yield

    @asynccontextmanager
    async def exclusive(self, name: str) -> AsyncIterator[None]:
        """Every earlier write to the model has been applied, and later ones wait."""
        async with self.after_writes(name):
            model = self.models.get(name)
            async with model.turn if model else asyncio.Lock():
                if model and (model.failed or model.spoiled):
                    await self._rebuild(model)
                yield

    async def settled(self, name: str) -> None:
        """Wait until the writes so far have been applied."""
        async with self.exclusive(name):
            pass

    # Writing

    def write(
        self, request: Request, prepare: Prepare, create: bool = False, gather: bool = False
    ) -> asyncio.Future[Any]:
        """With `gather`, the request may join the ones before it that still wait for the gate."""
        name, gather = request.model, gather and request.after is None
        group = self._gathering.get(name) if gather else None
        if not group or group.prepare is not prepare or len(group.requests) >= MAX_GATHERED:
            group = Group(prepare, create)
            self.in_order(name, self._write(name, group))
            if gather:
                self._gathering[name] = group
        group.requests.append(request)
        group.replies.append(reply := asyncio.get_running_loop().create_future())
        return reply

    async def _write(self, name: str, group: Group) -> None:
        async with self.gate(name):
            if self._gathering.get(name) is group:
                del self._gathering[name]
            committed = await self._commit_group(name, group)
        for replies, results, learning in committed:
            predictions = await learning if learning else None
            for reply, result in zip(replies, results, strict=True):
                if (result := predictions if result is None else result) is None:
                    result = errors.DaemonError("the rows are stored, but the model is damaged")
                if isinstance(result, Exception):
                    reply.set_exception(result)
                else:
                    reply.set_result(result)

    async def _commit_group(
        self, name: str, group: Group
    ) -> list[tuple[list[asyncio.Future[Any]], list[Any], asyncio.Task[Any] | None]]:
        requests, model = group.requests, None
        try:
            requests[0].check_order()
            if group.create and name not in self.models:
                model = self.draft(name, self.settings.policy)
            else:
                await self.mend(self.find(name, sound=False))
                model = self.find(name)
            change = await group.prepare(self, model, requests)
            return [(group.replies, *await self._commit(model, change, requests))]
        except Exception as error:
            refusal = as_refusal(error)
            if model:
                self._spoil(model, refusal)
        # A fault in one request must not refuse the others. A disk's fault would only come again.
        if len(requests) > 1 and not isinstance(
            refusal, errors.DiskFullError | errors.StorageError
        ):
            pairs = zip(requests, group.replies, strict=True)
            alone = [replace(group, requests=[r], replies=[reply]) for r, reply in pairs]
            return [done for one in alone for done in await self._commit_group(name, one)]
        for reply in group.replies:  # now, so that a write which follows one of these can tell
            reply.set_exception(type(refusal)(str(refusal), **refusal.details))
        return []

    async def transact(self, model: Model, change: Change) -> Any:
        """Commit a change that no request asked for, and wait until its rows are learned."""
        async with self.gate(model.name):
            await self.mend(model)
            if self.find(model.name) is not model:
                raise errors.UnknownModelError(f"model {model.name!r} has been dropped")
            result, learning = await self._commit(model, change, ())
        if learning:
            await learning
        return result

    async def edit(
        self,
        request: Request | None,
        model: Model,
        change: Change = lambda tx: None,
        result: codec.Message | None = None,
    ) -> None:
        """Commit a change that gives the learner nothing. The caller holds the gate."""

        def with_result(tx: Transaction) -> list[codec.Message]:
            change(tx)
            return [result or {}]

        await self._commit(model, with_result, [request] if request else ())

    async def _commit(
        self, model: Model, change: Change, requests: Sequence[Request]
    ) -> tuple[Any, asyncio.Task[codec.Message | None] | None]:
        """Returns the change's result, and the task that learns its rows if it has any."""
        if model.spoiled and not model.damage:
            raise model.spoiled.with_traceback(None)

        def job(db: Db) -> tuple[Transaction, Any]:
            number = model.id or self._store_draft(db, model.record)
            stored = scalar(db, "SELECT record FROM models WHERE id = ?", number)
            tx = Transaction(db, Record.unpack(stored), log.last_position(db, number))
            for entry in model.unlogged:
                tx.append(entry)
            result = change(tx)
            if tx.record.pack() != stored:
                tx.record.save(db)
            if requests:
                pairs = zip(requests, result, strict=True)
                done = [pair for pair in pairs if not isinstance(pair[1], Exception)]
                receipts.add(db, done)
            return tx, result

        # Long writes go to the store one at a time, so that a short one never waits for many.
        is_long = bool(requests) and len(getattr(requests[0], "X", ())) > SHORT_BATCH_ROWS
        async with self._long_write if is_long else nullcontext():
            tx, result = await self.store.run(job)
        if model.is_draft:
            self.models[model.name] = model
        if tx.record.epoch != model.record.epoch:
            model.lineage, model.ancestor = self.run_id + tx.record.epoch, ("", 0)
        model.record = tx.record
        learning = await self._apply(model, tx) if tx.logged or tx.callbacks else None
        return result, learning

    def _store_draft(self, db: Db, record: Record) -> int:
        if scalar(db, "SELECT count(*) FROM models") >= (most := self.settings.max_models):
            raise errors.OverLimitError(f"the daemon is at its models limit of {most:,}")
        stored = replace(record, id=records.free_id(db))
        stored.save(db)
        return stored.id

    # Applying

    async def _apply(
        self, model: Model, tx: Transaction
    ) -> asyncio.Task[codec.Message | None] | None:
        """The history takes committed entries now, and the learner in a task."""
        told, model.unlogged = model.unlogged, []
        rows = [item for item in tx.logged if isinstance(item.entry, Learn)]
        try:
            for _, entry, size in tx.logged:
                model.mark_unsaved(0, size)
                if entry not in told:
                    await model.tell_history(entry)
            for callback in tx.callbacks:
                callback()
        except Exception as error:  # the write is committed all the same
            self._fail(model, error)
        model.learned = model.position  # past the entries that were not for the learner
        earlier, model.logged = model.last_rows, tx.position
        if rows:
            model.last_rows = rows[-1].position
        if not model.failed and (not rows or model.paused):
            return None
        return self.start(self.learn(model, earlier, rows))

    async def learn(
        self, model: Model, last: int, then: Sequence[Logged] = ()
    ) -> codec.Message | None:
        """Learn the log up to position `last`, and `then` some entries that are at hand.

        Returns the predictions that one of those asked for. If the learner fails, the model is
        rebuilt from its snapshot and log, which hold these entries too.
        """
        results = self._predictions.setdefault(model, {})
        results.update(dict.fromkeys(item.position for item in then))
        async with model.turn:
            try:
                if not (model.failed or model.damage):
                    await self.replayer.learn_log(model, last, results)
                    for item in then:
                        if model.learned < item.position <= model.learnable:
                            results[item.position] = await self.replayer.learn(model, item)
            except Exception as error:
                self._fail(model, error)
        if model.failed:
            await self.settled(model.name)
        found = [results.pop(item.position) for item in then]
        if not results and self._predictions.get(model) is results:
            del self._predictions[model]
        return next(filter(None, found), None)

    # Failures

    def _fail(self, model: Model, error: Exception) -> None:
        model.failed = True
        logger.error("model %r failed, and will be rebuilt: %s", model.name, as_refusal(error))

    def _spoil(self, model: Model, refusal: errors.DaemonError) -> None:
        """A write was refused. If the history has taken its rows, it has to be loaded again."""
        if model.unlogged and not model.is_draft:
            model.spoiled = refusal
        elif model.unlogged and self.models.get(model.name) is model:
            del self.models[model.name]
            self.add_default()
        model.unlogged = []

    async def mend(self, model: Model) -> None:
        """Rebuild a model that needs it, ahead of a write. The caller holds the gate."""
        if isinstance(model.spoiled, errors.DiskFullError | errors.StorageError):
            try:  # while the disk refuses writes, each would spoil the model again
                await self.store.probe(PROBE_BYTES)
            except errors.DaemonError:
                return
        if model.failed or model.spoiled:
            async with model.turn:
                await self._rebuild(model)

    async def repair(self, model: Model) -> None:
        """Rebuild a model that needs it although no write has come."""
        async with self.gate(model.name):
            if self.models.get(model.name) is model:
                model.failed |= model.retry_at <= time.monotonic()
                await self.mend(model)

    async def _rebuild(self, model: Model) -> None:
        await self.replayer.rebuild(model, self._predictions.get(model))
        if not model.damage:
            logger.info("model %r was rebuilt from its snapshot and log", model.name)
