"""The models by name, and the path that every write takes: validate, commit, apply, reply."""

import asyncio
import itertools
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import sdstream
from sdstream.errors import InputError
from sdstream.protocol import codec, errors
from sdstream_daemon.labels import order
from sdstream_daemon.models.model import Model, breathe
from sdstream_daemon.request import Request
from sdstream_daemon.settings import Policy, Settings
from sdstream_daemon.storage import receipts, records
from sdstream_daemon.storage.entries import Lesson
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.snapshots import Snapshots
from sdstream_daemon.storage.store import Db, Store, scalar

NAMES_IN_ERRORS = 100
# A write waits this long for the rows that it releases; the rest are learned after its reply.
RELEASE_SECONDS = 2.0


@dataclass
class Commit:
    """What a write's transaction did."""

    result: Any  # None if the result is the predictions that its lesson will yield
    lessons: list[tuple[int, bytes]] = field(default_factory=list)
    due: float | None = None  # when the model's late labels next need attention
    due_by: float = math.inf  # or a time that this must not be later than
    parsed: Lesson | None = None  # the request's own lesson, to save reading it again
    record: Record | None = None  # the model's, if it was edited
    repeated: bool = False


Change = Callable[[Db], Commit]


class Registry:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings, self.store = settings, store
        self.snapshots = Snapshots(settings.state_dir, store, settings.keep_snapshots)
        self.models: dict[str, Model] = {}
        self.ids = itertools.count(1)
        self.writers: set[bytes] = set()  # the clients whose receipts need trimming
        self._gates: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._warm: set[str] = set()
        self._compiling = asyncio.Lock()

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
                f"model {name!r} could not be recovered ({model.damage}); "
                "roll it back, import it again or drop it"
            )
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
        record = Record(next(self.ids), name, kind, estimator.describe()["settings"], policy)
        record.claim([policy.default_label])
        return Model(record, estimator, stored=False)

    def add_default(self) -> None:
        index, count = self.settings.shard
        name = codec.DEFAULT_MODEL
        if not self.settings.follow and codec.shard_of(name, count) == index:
            self.models.setdefault(name, self.draft(name, self.settings.policy))

    async def warm_up(self, kind: str) -> None:
        if kind not in self._warm:
            async with self._compiling:  # waiting for numba's lock would use up the threads
                if kind not in self._warm:
                    await asyncio.to_thread(sdstream.warm_up, kind)
                    self._warm.add(kind)

    def gate(self, name: str) -> asyncio.Lock:
        """Writes to a model pass through here in the order in which they arrived."""
        return self._gates.setdefault(name, asyncio.Lock())

    @asynccontextmanager
    async def exclusive(self, name: str) -> AsyncIterator[None]:
        """Every earlier write to the model has been applied, and later ones wait."""
        async with self.gate(name):
            await self.store.run(lambda db: None)
            async with self.models[name].turn if name in self.models else asyncio.Lock():
                yield

    def commit(self, request: Request | None, model: Model, change: Change) -> Awaitable[Commit]:
        """Run `change` once for this request, however often it is sent."""
        draft = model.draft

        def job(db: Db) -> Commit:
            if request and (result := receipts.earlier_result(db, request)) is not None:
                return Commit(result, repeated=True)
            if draft:
                if scalar(db, "SELECT count(*) FROM models") >= (most := self.settings.max_models):
                    raise errors.OverLimitError(f"the daemon is at its models limit of {most:,}")
                draft.save(db)
            done = change(db)
            if request:
                receipts.add(db, request, done.result)
            return done

        async def register(pending: Awaitable[Commit]) -> Commit:
            if not (done := await pending).repeated:
                model.draft = None
                self.models[model.name] = model
            return done

        if request:
            self.writers.add(request.client)
        return register(self.store.run(job)) if draft else self.store.run(job)

    async def write(
        self, request: Request, prepare: Callable[[Model], Awaitable[Change]], create: bool
    ) -> Any:
        """`prepare` validates, and returns what to do in the transaction."""
        async with self.gate(request.model):
            if create and request.model not in self.models:
                model = self.draft(request.model, self.settings.policy)
            else:
                model = self.find(request.model)
            pending = self.commit(request, model, await prepare(model))
            # The next write must know whether this one made the model. Otherwise they share a sync.
            done = await pending if model.draft else None
        return await self._apply(model, done or await pending)

    async def advance(self, model: Model, force: bool = False) -> int:
        """Take one step in releasing late labels. Returns how many rows it released."""

        def change(db: Db) -> Commit:
            record, now = Record.load(db, model.id), time.time()
            release = order.advance(db, record, now, force)
            due = 0.0 if order.purge(db, record, now) else release.due
            return Commit(release.n_rows, release.lessons, due)

        async with self.gate(model.name):
            if self.models.get(model.name) is not model or model.draft or model.damage:
                model.due = math.inf
                return 0
            pending = self.commit(None, model, change)
        n_rows: int = await self._apply(model, await pending)
        return n_rows

    async def catch_up(self, name: str) -> None:
        """Release the rows whose turn has come. Any that are left over fall to the chores."""
        deadline = time.monotonic() + RELEASE_SECONDS
        with suppress(errors.DaemonError):  # the write that led here has succeeded
            while (model := self.models.get(name)) and not model.due:
                await self.advance(model)
                if time.monotonic() > deadline:
                    break

    async def replay(self, model: Model, last: int) -> None:
        """Learn the log up to position `last`, or up to a pause. The caller holds the turn."""
        last = int(min(last, model.learn_until))
        while model.position < last:
            for position, data in await self.store.run(
                lambda db: records.read_log(db, model.id, model.position, last)
            ):
                await self._learn(model, position, data, None)
                await breathe()

    async def _apply(self, model: Model, done: Commit) -> Any:
        model.due = min(model.due if done.due is None else done.due, done.due_by)
        result = done.result
        if done.lessons or done.repeated:
            async with model.turn:
                skipped = model.rows_skipped
                for position, data in done.lessons:
                    result = await self._learn(model, position, data, done.parsed) or result
                if done.parsed and model.rows_skipped > skipped:
                    raise errors.DaemonError("the model failed on these rows; see the daemon's log")
        return result

    async def _learn(
        self, model: Model, position: int, data: bytes, lesson: Lesson | None
    ) -> codec.Message | None:
        """Returns the predictions, if the lesson's request asked for them."""
        lesson = lesson or Lesson.read(codec.decode(data))
        fields, proba = lesson.asked_by, None
        if position <= model.learn_until:
            proba = await model.learn(position, lesson, len(data))
            classes = model.estimator.classes
        elif fields:
            classes, proba = await model.predict(lesson.batch)
        if not fields or proba is None:
            return None
        result = codec.pack_predictions(classes, proba, bool(fields.get("proba")))
        if client := fields.get("client"):
            # Nothing waits for this: after a crash, replay makes the same predictions again.
            stored = self.store.run(lambda db: receipts.complete(db, client, fields["seq"], result))
            stored.add_done_callback(asyncio.Future.exception)
        return result

    def _check_shard(self, name: str) -> None:
        index, count = self.settings.shard
        if (owner := codec.shard_of(name, count)) != index:
            raise errors.WrongShardError(
                f"model {name!r} belongs to shard {owner} of {count}, and this is shard {index}"
            )
