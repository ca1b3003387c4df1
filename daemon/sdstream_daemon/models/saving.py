"""Saving a model, putting another in its place, and deleting it."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import sdstream
from sdstream.alerts.monitor import Monitor
from sdstream.errors import InputError
from sdstream.persistence import modelfile
from sdstream.protocol.request import Request
from sdstream_daemon.labels import upkeep
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.pace import in_thread
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.storage import log, receipts, records, snapshots
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.snapshots import Image, Written
from sdstream_daemon.storage.store import Db
from sdstream_daemon.storage.transaction import Change, Transaction


@asynccontextmanager
async def frozen(
    registry: Registry, name: str, store: bool = False
) -> AsyncIterator[tuple[Model, Image]]:
    """A model with all its writes so far, or as it was paused.

    The block holds its turn but not its gate, so predictions with ids go on. With `store`, a
    model that has had no write is stored first.
    """
    async with registry.after_writes(name):
        await registry.mend(registry.find(name, sound=False))
        model = registry.find(name)
        if model.spoiled:
            raise model.spoiled
        if store and model.is_draft:
            await registry.edit(None, model)
        position, history = model.learnable, _frozen_history(model)
    async with model.turn:
        yield model, await _image(registry, registry.find(name), position, history)


async def image_of(registry: Registry, model: Model) -> Image:
    """The same, for a caller that has the model to itself."""
    return await _image(registry, model, model.learnable, _frozen_history(model))


def _frozen_history(model: Model) -> Any:
    """None if there is no history, or if it has gone on past a pause."""
    history = model.estimator.history
    return history.freeze() if history is not None and model.learnable == model.logged else None


async def _image(registry: Registry, model: Model, position: int, history: Any) -> Image:
    if model.learned < model.last_rows:
        await registry.replayer.learn_log(model, position)
    model.learned = position
    if history is None and model.estimator.history is not None:
        earlier = await registry.replayer.load(model.name, model.id)
        await registry.replayer.hear_log(earlier, position)
        history = _frozen_history(earlier)
    state = await model.call(model.estimator.freeze, history)
    monitor = await in_thread(model.monitor.state, model.estimator)
    return Image(state, monitor, position, model.estimator.rows_learned)


async def take_snapshot(registry: Registry, name: str, request: Request | None = None) -> int:
    """Save a model, and drop its log up to its previous snapshot. Returns the new one's number."""
    shelf = registry.snapshots

    def commit(db: Db) -> tuple[int, list[str]]:
        record = Record.load(db, model.id)
        number = snapshots.insert(db, record, written, pinned=request is not None)
        if request:
            receipts.add(db, [(request, {"snapshot": number})])
        for snapshot in snapshots.listing(db, model.id):
            if snapshot.id == model.snapshot:
                record.base, record.floor = snapshot.id, snapshot.position
        record.save(db)
        return number, shelf.prune(db, record)

    async with frozen(registry, name, store=True) as (model, image):
        model.mark_saved()
        if model.logged > image.position:  # events have come since
            model.mark_unsaved(0, 0)
        unwanted = []
        try:
            written = await in_thread(shelf.write, model.id, image)
            unwanted = [written.file]
            model.snapshot, unwanted = await registry.store.run(commit)
        except Exception:
            model.unsaved_since = -math.inf
            raise
        finally:
            await shelf.remove(unwanted)
        model.snapshot_time, model.saved = written.time, image.position
        return model.snapshot


async def install(
    registry: Registry,
    request: Request | None,
    model: Model,
    incoming: Model,
    position: int,
    change: Change = lambda tx: None,
    keep_outgoing: bool = True,
) -> None:
    """Make `incoming` the model at `position`. The caller has the model to itself.

    Its events, its policy and its log after that position stay. The outgoing state is kept as a
    snapshot, so that a slip can be undone. The log cannot lead to the new state, so that is saved
    twice: one damaged file must lose nothing.
    """
    shelf, replayer = registry.snapshots, registry.replayer
    await replayer.warm_up(incoming.estimator.kind)
    incoming.logged = incoming.learned = incoming.last_rows = incoming.saved = position
    incoming.record = model.record
    image = await in_thread(Image.of, incoming.estimator, incoming.monitor, position)
    has_outgoing = keep_outgoing and not (model.is_draft or model.damage)
    images = [await image_of(registry, model)] * has_outgoing + [image, image]
    written: list[Written] = []
    unwanted: list[str] = []

    def commit(tx: Transaction) -> None:
        nonlocal unwanted
        record = tx.record
        if has_outgoing:
            snapshots.insert(tx.db, record, written[0], pinned=True)
        record.epoch = epoch
        change(tx)
        _claim_classes(tx, incoming, has_backlog=tx.position > position)
        record.base = snapshots.insert(tx.db, record, written[-2], pinned=True)
        record.floor = position
        incoming.snapshot = snapshots.insert(tx.db, record, written[-1], pinned=False)
        unwanted = shelf.prune(tx.db, record)
        tx.position = max(tx.position, position)
        tx.after(partial(model.adopt, incoming))

    epoch = records.new_token()
    try:
        for saved in images:
            written.append(await in_thread(shelf.write, model.id, saved))
        incoming.mark_saved()
        incoming.snapshot_time = written[-1].time
        if model.paused and not registry.settings.follow:
            await replayer.hear_log(incoming, await last_position(registry, model))
        await registry.edit(request, model, commit)
    except Exception:
        await shelf.remove(file.file for file in written)
        raise
    await shelf.remove(unwanted)


async def last_position(registry: Registry, model: Model) -> int:
    """The end of the log, which a damaged model does not know."""
    if model.is_draft:
        return 0
    return await registry.store.run(lambda db: log.last_position(db, model.id))


async def present(registry: Registry, model: Model) -> int:
    """The position at which another model would take this one's place."""
    return (
        await last_position(registry, model) if model.record.pause is None else model.record.pause
    )


async def copy_of(registry: Registry, model: Model) -> Model:
    """A copy of `image_of` the model."""
    image = await image_of(registry, model)

    def load() -> Model:
        estimator = sdstream.loads(modelfile.dumps(image.state))
        return Model(model.record, estimator, Monitor.from_state(image.monitor))

    copy = await in_thread(load)
    copy.logged = copy.learned = image.position
    return copy


def _claim_classes(tx: Transaction, incoming: Model, has_backlog: bool) -> None:
    """The classes are now the estimator's, and those of the labels that it has yet to learn."""
    record = tx.record
    pending = record.classes if has_backlog else upkeep.held_labels(tx.db, record)
    record.classes = list(incoming.estimator.classes)
    try:
        record.claim([*pending, record.policy.default_label])
    except InputError as error:
        raise InputError(f"that model could not learn the labels that wait: {error}") from None


async def drop(registry: Registry, request: Request | None, model: Model) -> None:
    """The caller has the model to itself. `purge` then deletes its log and its events."""
    listed: list[snapshots.Snapshot] = []

    def change(tx: Transaction) -> None:
        db, number = tx.db, tx.record.id
        listed[:] = snapshots.listing(db, number)
        db.execute("DELETE FROM models WHERE id = ?", (number,))
        db.execute("DELETE FROM snapshots WHERE model = ?", (number,))
        db.execute("INSERT INTO dropped VALUES (?)", (number,))
        receipts.forget(db, number)

    await registry.edit(request, model, change)
    del registry.models[model.name]
    registry.add_default()
    registry.drops += 1
    await registry.snapshots.remove(snapshot.file for snapshot in listed)


async def purge(registry: Registry) -> None:
    """Delete the rows of dropped models, in steps that hold up no other write."""

    def step(db: Db) -> bool:
        found = db.execute("SELECT id FROM dropped").fetchone()
        if found and not log.delete_some(db, *found) and not upkeep.delete_some(db, *found):
            db.execute("DELETE FROM dropped WHERE id = ?", found)
        return bool(found)

    drops = registry.drops
    while drops and await registry.store.run(step):
        pass
    registry.drops -= drops
