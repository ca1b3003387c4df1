"""Making, replacing, pausing and dropping models."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from sdstream.errors import InputError
from sdstream.estimator.base import Estimator
from sdstream.protocol import codec, errors
from sdstream.scoring.scores import Scoreboard
from sdstream_daemon.faults import log
from sdstream_daemon.labels import events
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.registry import Commit, Registry
from sdstream_daemon.request import Request
from sdstream_daemon.settings import Policy
from sdstream_daemon.storage import records, snapshots
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.snapshots import Image, Snapshot
from sdstream_daemon.storage.store import Db


async def edit(
    registry: Registry,
    request: Request | None,
    model: Model,
    change: Callable[[Db, Record], object] = lambda db, record: None,
    result: codec.Message | None = None,
) -> None:
    """Commit a change to a model's record, and make the model agree with it."""

    def job(db: Db) -> Commit:
        record = Record.load(db, model.id)
        change(db, record)
        record.save(db)
        return Commit(result or {}, record=record)

    if not (record := (await registry.commit(request, model, job)).record):
        return  # a resend
    model.policy, model.due = record.policy, 0.0
    model.learn_until = record.pause[0] if record.pause else math.inf
    if request:
        log.info("model %r: %s", model.name, request.op)


def check_free(registry: Registry, name: str) -> None:
    if name in registry.models and not registry.models[name].draft:
        raise errors.ModelExistsError(f"there is already a model named {name!r}")


async def create(registry: Registry, request: Request) -> codec.Message:
    kind = codec.field(request.fields, "kind", str, None)
    settings = codec.field(request.fields, "settings", dict, {})
    check_free(registry, request.model)
    policy = Policy.read(request.fields)
    # First, because making a model can call kernels, and those must not compile on the loop.
    await registry.warm_up(kind or registry.settings.kind)
    await edit(registry, request, registry.draft(request.model, policy, kind, settings))
    return {}


async def configure(registry: Registry, request: Request) -> codec.Message:
    policy = Policy.read(request.fields)

    def change(db: Db, record: Record) -> None:
        record.policy = policy
        record.claim([policy.default_label])

    await edit(registry, request, registry.find(request.model), change)
    return {}


async def drop(registry: Registry, request: Request) -> codec.Message:
    await remove(registry, request, registry.find(request.model, sound=False))
    log.info("model %r: drop", request.model)
    return {}


async def remove(registry: Registry, request: Request | None, model: Model) -> None:
    def change(db: Db) -> Commit:
        records.delete(db, model.id)
        return Commit({})

    async with registry.snapshots.lock:
        listed = await registry.store.run(lambda db: snapshots.listing(db, model.id))
        await registry.commit(request, model, change)
        del registry.models[model.name]
        model.lineage = ""
        registry.add_default()
        await registry.snapshots.remove(snapshot.file for snapshot in listed)


async def pause(registry: Registry, request: Request) -> codec.Message:
    model = registry.find(request.model)

    def change(db: Db, record: Record) -> None:
        record.pause = record.pause or (model.position, time.time())

    await edit(registry, request, model, change)
    return {}


async def resume(registry: Registry, request: Request) -> codec.Message:
    discard = codec.field(request.fields, "discard", bool, False)

    def change(db: Db, record: Record) -> None:
        if record.pause and discard:
            position, since = record.pause
            last = records.last_position(db, model.id)
            records.cut_log(db, model.id, position)
            events.forget(db, record, (position, last), (since, math.inf))
            _rebuild_classes(db, record, model.estimator, backlog=False)
        record.pause = None

    async with registry.exclusive(request.model):
        model = registry.find(request.model)
        await edit(registry, request, model, change)
        last = await registry.store.run(lambda db: records.last_position(db, model.id))
    # Later writes are committed while the model catches up, and are learned after it has.
    async with model.turn:
        try:
            await registry.replay(model, last)
        except errors.DaemonError as error:
            model.damage = str(error)
            raise
    await registry.catch_up(model.name)
    return {}


async def snapshot(registry: Registry, request: Request) -> codec.Message:
    model = registry.find(request.model)
    await edit(registry, None, model)  # stores a draft, and lets earlier writes go first
    result = {"snapshot": await registry.snapshots.take(model, pinned=True)}
    await edit(registry, request, model, result=result)
    return result


async def list_snapshots(registry: Registry, request: Request) -> codec.Message:
    listed = await _listing(registry, registry.find(request.model, sound=False))
    return {
        "snapshots": [
            {"snapshot": s.id, "time": s.time, "rows_learned": s.rows_learned, "bytes": s.size}
            for s in listed
        ]
    }


async def _listing(registry: Registry, model: Model) -> list[Snapshot]:
    return await registry.store.run(lambda db: snapshots.listing(db, model.id))


async def rollback(registry: Registry, request: Request) -> codec.Message:
    number = codec.field(request.fields, "snapshot", int)
    model = registry.find(request.model, sound=False)
    async with registry.snapshots.lock:
        kept = {snapshot.id: snapshot for snapshot in await _listing(registry, model)}
        if number not in kept:
            raise errors.UnknownSnapshotError(
                f"model {model.name!r} has no snapshot {number}; it has {list(kept) or 'none'}"
            )
        estimator, scores = await registry.snapshots.read(kept[number])
    await install(registry, request, model, estimator, scores, kept[number])
    return {}


async def install(
    registry: Registry,
    request: Request | None,
    model: Model,
    estimator: Estimator,
    scores: Scoreboard,
    source: Snapshot | None = None,
) -> None:
    """Put another estimator in a model's place. Its waiting rows and its policy stay.

    A writer keeps the outgoing state as a snapshot, so that a slip can be undone. The log cannot
    lead to the new state, so it saves that twice: one damaged file must lose nothing.
    """
    await registry.warm_up(estimator.kind)
    image = await asyncio.to_thread(Image.of, estimator, scores)
    shelf, is_writer = registry.snapshots, not registry.settings.follow
    images = [(image, True), (image, False)] if is_writer else [(image, False)]  # and if pinned
    n_copies = len(images)
    if is_writer and not (model.draft or model.damage):
        images.insert(0, (await Image.of_model(model), True))
    written: list[str] = []
    unwanted: list[str] = []
    position = newest = 0

    def change(db: Db, record: Record) -> None:
        nonlocal unwanted, position, newest
        last = records.last_position(db, model.id)
        position, until = record.pause or (last, math.inf)
        if source:
            events.forget(db, record, (source.position, position), (source.time, until))
        _rebuild_classes(db, record, estimator, backlog=last > position)
        numbers = [
            snapshots.insert(db, model.id, position, saved, file, pinned)
            for (saved, pinned), file in zip(images, written, strict=True)
        ]
        record.base, record.floor, newest = numbers[-n_copies], position, numbers[-1]
        unwanted = shelf.prune(db, record)

    async with shelf.lock:
        try:
            for saved, _ in images:
                written.append(await shelf.write(model.id, saved))
            await edit(registry, request, model, change)
        except Exception:
            await shelf.remove(written)
            raise
        model.reset(estimator, scores, position)
        model.snapshot, model.snapshot_time = newest, image.time
        await shelf.remove(unwanted)


def _rebuild_classes(db: Db, record: Record, estimator: Estimator, backlog: bool) -> None:
    """The classes are now the estimator's, and those of the labels that it has yet to learn."""
    pending = record.classes if backlog else events.held_labels(db, record.id)
    record.classes = list(estimator.classes)
    try:
        record.claim([*pending, record.policy.default_label])
    except InputError as error:
        raise InputError(f"that model could not learn the labels that wait: {error}") from None
    known = {codec.encode(label) for label in record.classes}
    record.marks = {key: mark for key, mark in record.marks.items() if key in known}


async def release(registry: Registry, request: Request) -> Any:
    model, n_rows = registry.find(request.model), 0
    while step := await registry.advance(model, force=True):
        n_rows += step
    async with registry.gate(model.name):
        await edit(registry, request, registry.find(model.name), result={"rows": n_rows})
    return {"rows": n_rows}
