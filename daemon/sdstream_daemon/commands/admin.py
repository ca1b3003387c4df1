"""Making, pausing, rolling back and dropping models."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeAlias, TypeVar

from sdstream.protocol import errors
from sdstream.protocol import operations as ops
from sdstream.protocol.codec import Message
from sdstream.protocol.policy import Policy
from sdstream.protocol.request import Request
from sdstream_daemon.commands import handles
from sdstream_daemon.faults import log
from sdstream_daemon.labels import upkeep
from sdstream_daemon.models import saving
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.storage import snapshots
from sdstream_daemon.storage.entries import Observe
from sdstream_daemon.storage.records import Span
from sdstream_daemon.storage.transaction import Transaction

R = TypeVar("R", bound=Request)
Slow: TypeAlias = Callable[[Registry, R], Coroutine[Any, Any, Message | None]]


def in_order(handler: Slow[R]) -> Callable[[Registry, R], asyncio.Task[Message]]:
    """For a handler that begins by taking its model's gate. It keeps its place among the writes."""

    async def run(registry: Registry, request: R) -> Message:
        result = await handler(registry, request)
        log.info("model %r: %s", request.model, request.op)
        return result or {}

    return lambda registry, request: registry.in_order(request.model, run(registry, request))


def check_free(registry: Registry, name: str) -> None:
    if name in registry.models and not registry.models[name].is_draft:
        raise errors.ModelExistsError(f"there is already a model named {name!r}")


@handles(ops.Create)
@in_order
async def create(registry: Registry, request: ops.Create) -> None:
    async with registry.exclusive(request.model):
        check_free(registry, request.model)
        policy = Policy().changed(request.policy)
        # First, because making a model can call kernels, and those must not compile on the loop.
        await registry.replayer.warm_up(request.kind or registry.settings.kind)
        model = registry.draft(request.model, policy, request.kind, request.settings)
        await registry.edit(request, model)


@handles(ops.Configure)
@in_order
async def configure(registry: Registry, request: ops.Configure) -> None:
    def change(tx: Transaction) -> None:
        tx.record.policy = tx.record.policy.changed(request.policy)
        tx.record.claim([tx.record.policy.default_label])

    async with registry.exclusive(request.model):
        await registry.edit(request, model := registry.find(request.model), change)
    await catch_up(registry, model)


async def catch_up(registry: Registry, model: Model) -> None:
    """Settle the model's late labels anew, after a change to what they depend on."""
    model.due = 0.0
    await upkeep.catch_up(registry, model)


@handles(ops.Drop)
@in_order
async def drop(registry: Registry, request: ops.Drop) -> None:
    async with registry.exclusive(request.model):
        await saving.drop(registry, request, registry.find(request.model, sound=False))


@handles(ops.Pause)
@in_order
async def pause(registry: Registry, request: ops.Pause) -> None:
    def change(tx: Transaction) -> None:
        if tx.record.pause is None:
            tx.record.pause = tx.position

    async with registry.exclusive(request.model):
        await registry.edit(request, registry.find(request.model), change)


@handles(ops.Resume)
@in_order
async def resume(registry: Registry, request: ops.Resume) -> None:
    def change(tx: Transaction) -> None:
        if request.discard and tx.record.pause is not None:
            _undo(tx, tx.record.undone, (tx.record.pause, tx.position))
        tx.record.pause = None

    async with registry.exclusive(request.model):
        model = registry.find(request.model)
        if request.discard and model.learnable < model.logged:
            # The events of the pause still wait for their labels, so the history goes on
            # counting them.
            kept = await saving.copy_of(registry, model)
            await registry.replayer.hear_log(kept, model.logged, lambda e: isinstance(e, Observe))
            await saving.install(registry, request, model, kept, model.logged, change, False)
        else:
            await registry.edit(request, model, change)
        # Later writes are committed while the model catches up, and are learned after it has.
        backlog = registry.start(registry.learn(model, model.logged))
        await asyncio.sleep(0)
    await backlog
    registry.find(request.model)  # says so if the backlog has damaged it
    await catch_up(registry, model)


def _undo(tx: Transaction, earlier: list[Span], span: Span) -> None:
    undone = [*earlier, span] if span[0] < span[1] else earlier
    upkeep.rewind(tx, undone)
    tx.record.undone = undone


@handles(ops.Snapshot)
@in_order
async def snapshot(registry: Registry, request: ops.Snapshot) -> Message:
    return {"snapshot": await saving.take_snapshot(registry, request.model, request)}


@handles(ops.Snapshots)
async def list_snapshots(registry: Registry, request: ops.Snapshots) -> Message:
    listed = await _listing(registry, registry.find(request.model, sound=False))
    return {
        "snapshots": [
            {"snapshot": s.id, "time": s.time, "rows_learned": s.rows_learned, "bytes": s.size}
            for s in listed
        ]
    }


async def _listing(registry: Registry, model: Model) -> list[snapshots.Snapshot]:
    return await registry.store.run(lambda db: snapshots.listing(db, model.id))


@handles(ops.Rollback)
@in_order
async def rollback(registry: Registry, request: ops.Rollback) -> None:
    def change(tx: Transaction) -> None:
        _undo(tx, snapshots.undone_at(tx.db, source), (source.position, position))

    async with registry.exclusive(request.model):
        model = registry.find(request.model, sound=False)
        kept = {snapshot.id: snapshot for snapshot in await _listing(registry, model)}
        if request.snapshot not in kept:
            raise errors.UnknownSnapshotError(
                f"model {model.name!r} has no snapshot {request.snapshot}; "
                f"it has {list(kept) or 'none'}"
            )
        source, position = kept[request.snapshot], await saving.present(registry, model)
        incoming = Model(model.record, *await registry.snapshots.read(source))
        await saving.install(registry, request, model, incoming, position, change)
    await catch_up(registry, model)
