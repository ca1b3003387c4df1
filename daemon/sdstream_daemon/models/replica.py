"""A replica fetches each model's file once, and from then on follows its writer's log."""

import asyncio
import math
import time
from functools import partial
from importlib.metadata import version
from typing import Any

import sdstream
from sdstream.protocol import codec, errors
from sdstream.protocol.codec import Message
from sdstream.protocol.policy import Policy
from sdstream_client import AsyncClient
from sdstream_daemon.faults import StartError, as_refusal, log
from sdstream_daemon.fronts.endpoints import is_local
from sdstream_daemon.models import replay, saving
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.pace import in_thread
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.storage.entries import Learn
from sdstream_daemon.storage.store import get_meta, set_meta
from sdstream_daemon.storage.transaction import Transaction

VERSION = version("sdstream")
TIMEOUT = 60.0  # for one piece, however slow the link
RETRY_SECONDS = 2.0
MODELS_AT_ONCE = 32
PIECES_AT_ONCE = 2  # the models take turns, so that a large file holds up no small one


class Follower:
    def __init__(self, registry: Registry) -> None:
        settings = registry.settings
        self._registry, self._writer = registry, str(settings.follow)
        if not settings.key and (settings.follow_key or not is_local(self._writer)):
            raise StartError(f"following {self._writer} needs a CURVE key: give --key")
        keys: dict[str, Any] = {}
        if settings.key and self._writer.startswith("tcp://"):
            keys = {"key": settings.key, "server_key": settings.follow_key or settings.key}
        self._client = AsyncClient(self._writer, timeout=TIMEOUT, **keys)
        self._following: dict[str, asyncio.Task[None]] = {}
        self._failing: set[str] = set()
        self._matched: dict[str, float] = {}  # when each model last matched the writer's
        self._listed = -math.inf
        self._is_same_release = True
        self._has_changed = True
        self._slots = asyncio.Semaphore(MODELS_AT_ONCE)
        self._pieces = asyncio.Semaphore(PIECES_AT_ONCE)

    async def recall(self) -> None:
        self._registry.meter.synced = await self._registry.store.run(
            partial(get_meta, name="synced")
        )

    async def close(self) -> None:
        for task in self._following.values():
            task.cancel()
        await asyncio.gather(*self._following.values(), return_exceptions=True)
        self._client.close()

    async def sync(self) -> None:
        """Start to follow each model that has changed. None waits for another."""
        registry = self._registry
        await self._save_progress()
        began, hello = time.time(), await self._client.call("hello")
        if hello["role"] != "writer":
            raise errors.ReadOnlyError(f"{self._writer} is itself a replica; follow its writer")
        self._is_same_release = hello["version"] == VERSION
        listed = {entry["name"]: entry for entry in (await self._client.call("models"))["models"]}
        for name in registry.models.keys() - listed.keys() - self._following.keys():
            await asyncio.shield(registry.start(self._drop(name)))
        self._listed = began
        self._matched = {
            name: self._matched.get(name, -math.inf)
            for name in listed
            if not listed[name]["damaged"]
        }
        for name in self._matched.keys() - self._following.keys():
            model, theirs = registry.models.get(name), listed[name]
            ours = (model.revision, model.paused) if model and not model.damage else None
            if ours == (theirs["revision"], theirs["paused"]):
                self._matched[name] = began
            else:
                self._following[name] = asyncio.create_task(self._follow(name, began))
        self._note_matched()

    def _note_matched(self) -> None:
        if (oldest := min(self._matched.values(), default=self._listed)) > -math.inf:
            self._registry.meter.synced = oldest

    async def _save_progress(self) -> None:
        store, synced = self._registry.store, self._registry.meter.synced
        if self._has_changed:
            self._has_changed = bool(self._following)
            await store.run(lambda db: set_meta(db, "synced", synced))
        # A model may have been replaced because something was erased from it.
        if mark := await store.run(partial(get_meta, name="replaced")):
            await asyncio.shield(self._registry.start(self._scrub(mark)))

    async def _scrub(self, mark: float) -> None:
        store = self._registry.store
        await in_thread(store.scrub)
        query = "DELETE FROM meta WHERE name = 'replaced' AND value = ?"
        await store.run(lambda db: db.execute(query, (mark,)))

    async def _drop(self, name: str) -> None:
        registry = self._registry
        async with registry.exclusive(name):
            await registry.store.run(lambda db: set_meta(db, "replaced", time.time()))
            await saving.drop(registry, None, registry.models[name])

    async def _follow(self, name: str, began: float) -> None:
        try:
            async with self._slots:
                last = await self._step(name)
                while self._is_same_release and self._registry.models[name].logged < last:
                    last = min(last, await self._step(name))
            if name in self._matched:
                self._matched[name] = began
            self._note_matched()
            self._failing.discard(name)
        except errors.UnknownModelError:  # dropped since it was listed
            pass
        except Exception as error:
            if name not in self._failing:
                log.error("model %r is not followed, for now: %s", name, as_refusal(error))
            self._failing.add(name)
            await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._has_changed = True
            del self._following[name]

    async def _step(self, name: str) -> int:
        """Take the file, or the next part of the log. Returns where the writer's log ends."""
        registry, model = self._registry, self._registry.models.get(name)
        writer = self._client.for_model(name)
        place: Message = {"position": 0}
        # Another release may learn otherwise from the same log, so only its files are trusted.
        if model and not model.damage and self._is_same_release:
            place = {"lineage": model.lineage, "position": model.logged}
        part = await writer.call("follow", **place)
        pieces, size = [part["data"]], len(part["data"])
        while size < part["size"]:
            async with self._pieces:
                pieces.append((await writer.call("download", offset=size))["data"])
            size += len(pieces[-1])
        data = await in_thread(b"".join, pieces)
        apply = self._install if part["file"] else self._append
        # Stopping the daemon must not cut in between a commit and its effect on the model.
        await asyncio.shield(registry.start(apply(name, part, data)))
        return int(part["last"])

    async def _install(self, name: str, part: Message, data: bytes) -> None:
        registry, estimator = self._registry, await in_thread(sdstream.loads, data)

        def change(tx: Transaction) -> None:
            tx.db.execute("DELETE FROM log WHERE model = ?", (tx.record.id,))
            tx.position = part["position"]
            tx.record.epoch, tx.record.pause = part["lineage"], part["pause"]
            if not model.is_draft:
                set_meta(tx.db, "replaced", time.time())

        async with registry.exclusive(name):
            model = registry.models.get(name) or registry.draft(name, Policy())
            incoming = Model(model.record, estimator)
            await saving.install(registry, None, model, incoming, part["position"], change, False)

    async def _append(self, name: str, part: Message, data: bytes) -> None:
        registry, packed = self._registry, codec.decode(data)
        logged = await in_thread(replay.unpack, packed, part["position"])

        def change(tx: Transaction) -> None:
            tx.record.epoch, tx.record.pause = part["lineage"], part["pause"]
            for (_, entry, _), stored in zip(logged, packed, strict=True):
                tx.append(entry, stored)
                if isinstance(entry, Learn):  # in case this replica is made a writer one day
                    known = [*tx.record.classes, *entry.examples.labels.values]
                    tx.record.classes = list(dict.fromkeys(known))

        model = registry.find(name)
        await registry.transact(model, change)
        await registry.learn(model, model.logged)
