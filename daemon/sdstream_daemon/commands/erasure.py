"""Erasure: takes the events that hold some values out of everything that the daemon keeps.

Each step leaves a sound state and can be repeated, so a retry finishes what a crash broke off.
"""

from contextlib import AsyncExitStack
from functools import partial

import numpy as np

from sdstream.errors import ModelFileError
from sdstream.inputs.erasure import Erasure
from sdstream.protocol import operations as ops
from sdstream.protocol.codec import Message
from sdstream_daemon import alerts
from sdstream_daemon.commands import admin, handles
from sdstream_daemon.labels import upkeep
from sdstream_daemon.models import saving
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.pace import in_thread
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.storage import entries, log, receipts, snapshots
from sdstream_daemon.storage.snapshots import Image, Snapshot, Written
from sdstream_daemon.storage.store import Db
from sdstream_daemon.storage.transaction import Transaction


@handles(ops.Erase)
@admin.in_order
async def erase(registry: Registry, request: ops.Erase) -> Message:
    erasure = Erasure(request.feature, request.values)
    await registry.settled(request.model)
    model, events = registry.find(request.model), EventScan(erasure)
    while not events.is_done:  # most of the scan lets the model's other writes in between
        await registry.transact(model, events.step)

    async with AsyncExitStack() as turn:
        async with registry.after_writes(model.name):
            await registry.mend(model := registry.find(request.model))
            await turn.enter_async_context(model.turn)
            events.is_done = False
            while not events.is_done:
                await registry.edit(None, registry.find(model.name), events.step)
            n_logged = await _erase_from_model(registry, model, request, erasure)
        # The turn keeps a rollback away from the snapshots that are not yet clean.
        n_snapshots = await _erase_from_snapshots(registry, model, request)

    await in_thread(model.monitor.erase, request.feature, request.values)  # it kept its alerts
    await alerts.save(registry)
    await registry.store.run(partial(_forget_replies, request))
    async with registry.snapshots.alone():  # a backup in progress keeps old files and old pages
        await in_thread(registry.store.scrub)
    # The receipt comes last: a resend is answered from it without doing anything.
    result = {"events": events.n_erased, "log_rows": n_logged, "snapshots": n_snapshots}
    await registry.store.run(lambda db: receipts.add(db, [(request, result)]))
    return result


class EventScan:
    def __init__(self, erasure: Erasure) -> None:
        self._erasure, self._cursor = erasure, 0
        self.n_erased, self.is_done = 0, False

    def step(self, tx: Transaction) -> None:
        n_erased, cursor, is_done = upkeep.erase_some(
            tx, self._erasure.rows, self._cursor, self._erasure.tags
        )

        def note() -> None:
            self.n_erased, self._cursor, self.is_done = self.n_erased + n_erased, cursor, is_done

        tx.after(note)


async def _erase_from_model(
    registry: Registry, model: Model, request: ops.Erase, erasure: Erasure
) -> int:
    """Put a clean copy in place, and clean the backlog of a pause. Returns its rows erased."""
    clean, n_rows = await saving.copy_of(registry, model), 0
    await _erase_from(clean, request)
    async for position, entry, _ in registry.replayer.read(model.id, clean.logged, model.logged):
        held = await in_thread(erasure.rows, entries.rows_of(entry))
        if held.any():
            data = entries.pack(await in_thread(entries.keeping, entry, np.flatnonzero(~held)))
            await registry.store.run(partial(log.put, model=model.id, position=position, data=data))
            n_rows += int(held.sum()) * isinstance(entry, entries.Learn)
    await saving.install(registry, None, model, clean, clean.logged, keep_outgoing=False)
    return n_rows


async def _erase_from(copy: Model, request: ops.Erase) -> None:
    await in_thread(copy.estimator.erase, request.feature, request.values)
    await in_thread(copy.monitor.erase, request.feature, request.values)


async def _erase_from_snapshots(registry: Registry, model: Model, request: ops.Erase) -> int:
    """Write the older snapshots again, under their own numbers. Returns how many are kept."""
    shelf, n_kept = registry.snapshots, 0
    for old in await registry.store.run(lambda db: snapshots.listing(db, model.id)):
        if old.id >= model.record.base:
            continue
        try:
            copy = Model(model.record, *await shelf.read(old))
        except ModelFileError:  # it cannot be cleaned, and is of no use
            new = None
        else:
            await registry.replayer.warm_up(copy.estimator.kind)
            await _erase_from(copy, request)
            image = await in_thread(Image.of, copy.estimator, copy.monitor, old.position)
            new = await in_thread(shelf.write, model.id, image)
            n_kept += 1
        await registry.store.run(partial(_swap, old, new))
        await shelf.remove([old.file])
    return n_kept


def _swap(old: Snapshot, new: Written | None, db: Db) -> None:
    if new:
        query = "UPDATE snapshots SET file = ?, size = ?, scores = ? WHERE id = ?"
        db.execute(query, (new.file, new.size, new.scores, old.id))
    else:
        db.execute("DELETE FROM snapshots WHERE id = ?", (old.id,))


def _forget_replies(request: ops.Erase, db: Db) -> None:
    """A stored reply quotes a row only in its reasons. A resend of such a write gets `stale`."""
    db.executemany(
        """UPDATE receipts SET result = NULL
        WHERE instr(result, CAST('reasons' AS BLOB)) AND instr(result, ?)""",
        [(value.encode(),) for value in request.values if isinstance(value, str)],
    )
