"""The work on events that no label asks for, and what the rest of the daemon needs of them."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.batches import Batch
from sdstream.inputs.rows import Label
from sdstream.protocol import codec
from sdstream.protocol.errors import DaemonError
from sdstream_daemon.labels import ageing, order, tables
from sdstream_daemon.labels.ledger import FIGURES, Ledger, Redo, State, opened
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.storage.records import Record, Span
from sdstream_daemon.storage.store import Db, scalar, select
from sdstream_daemon.storage.transaction import Transaction

# A write waits this long for the rows that it releases; the rest are learned after its reply.
WORK_SECONDS = 2.0
# A search that labels have not paid for is made this long after them, or later if it is long.
SEARCH_DELAY, SEARCH_DELAY_PER_ROW = 0.5, 1e-4
BATCH_SECONDS = 5.0
TICK_SECONDS = 3600.0  # a reboot costs a model's clock at most this much of the time before it

_working: WeakKeyDictionary[Model, asyncio.Task[None]] = WeakKeyDictionary()


@contextmanager
def ledger_of(registry: Registry, model: Model, tx: Transaction) -> Iterator[Ledger]:
    """The ledger of a served model. Whatever work the transaction leaves is done after it."""
    with opened(tx, model.estimator.history is not None) as ledger:
        yield ledger
        _schedule(registry, model, ledger)


def _schedule(registry: Registry, model: Model, ledger: Ledger) -> None:
    """Once this transaction is committed, set when the model's events next need attention."""
    state = ledger.state
    wait = state.due - ledger.clock.now
    if ledger.clock.stamps and wait > 0:  # only an event moves this clock
        wait = math.inf
    owes_search = bool(state.n_unseen) and state.missing is not None and not state.deferred
    if state.deferred:
        wait = _batch_wait(ledger)
    elif owes_search:
        wait = min(wait, SEARCH_DELAY + SEARCH_DELAY_PER_ROW * state.n_searched)
    if ledger.record.pause is not None:
        wait = math.inf

    def set_due() -> None:
        if state.busy or state.redo or wait <= 0:
            model.due = 0.0
            start_work(registry, model)
        else:
            sooner = model.due if owes_search and model.due else math.inf
            model.due = min(time.monotonic() + min(wait, TICK_SECONDS), sooner)

    ledger.tx.after(set_due)


def _batch_wait(ledger: Ledger) -> float:
    """For how much longer the rest of a batch of labels is waited for."""
    since = ledger.state.deferred
    return BATCH_SECONDS - abs(ledger.clock.uptime - since) if since else 0.0


def start_work(registry: Registry, model: Model) -> asyncio.Task[None]:
    """The task that takes the model's steps for a while. Its failures are left to `chore`."""

    async def work() -> None:
        deadline = time.monotonic() + WORK_SECONDS
        try:
            with suppress(DaemonError):
                while model.due <= time.monotonic() < deadline:
                    await _step(registry, model)
        finally:
            del _working[model]

    return _working.get(model) or _working.setdefault(model, registry.start(work()))


async def _step(registry: Registry, model: Model, thorough: bool = False) -> None:
    def change(tx: Transaction) -> None:
        with ledger_of(registry, model, tx) as ledger:
            if thorough or ledger.state.busy or _batch_wait(ledger) <= 0:
                order.advance(ledger, thorough or not ledger.state.busy)

    if model.record.labels and not model.damage:
        await registry.transact(model, change)
    else:
        model.due = math.inf


async def chore(registry: Registry) -> None:
    """One model's failure is raised only after the others have had their turn."""
    now, failure = time.monotonic(), None
    for model in [m for m in registry.models.values() if m.due <= now and m not in _working]:
        try:
            # Stopping the daemon must not cut in between a commit and its effect on the model.
            await asyncio.shield(registry.start(_step(registry, model)))
        except DaemonError as error:
            failure = error if registry.models.get(model.name) is model else failure
    if failure:
        raise failure


async def catch_up(registry: Registry, model: Model) -> None:
    """Look at the model's events anew, and finish the work of a rollback."""
    with suppress(DaemonError):  # the write that led here has succeeded
        await _step(registry, model, thorough=True)
        while model.record.labels.get("redo") and not model.damage:
            await _step(registry, model)
        await start_work(registry, model)


def rewind(tx: Transaction, undone: list[Span]) -> None:
    """Note that other parts of the log count from now on. `ageing.redo_some` does the work."""
    if tx.record.labels and undone != tx.record.undone:
        with opened(tx) as ledger:
            state = ledger.state
            state.redo, state.busy = Redo(ledger.start, ledger.start), True
            state.scout, state.frontier, state.is_expiring, state.missing = None, 0, False, None
            for name in "n_labels", "n_corrections", "reached":
                ledger.figures[name] = 0


def note_import(tx: Transaction, position: int) -> None:
    """Note that the model has been replaced by one that did not learn the log up to `position`.

    The mark is an empty span among those undone, since snapshots keep these and a rollback restores
    them. It takes no label back.
    """
    tx.record.undone = [*tx.record.undone, (position, position)]


def held_labels(db: Db, record: Record) -> list[Label]:
    """The labels that have yet to be learned. After a rollback, its work finds and claims them."""
    state = State.of(record)
    held = np.flatnonzero(np.frombuffer(state.figures, FIGURES)["n_held"])
    return [] if state.redo else [state.classes[code] for code in held.tolist()]


def delete_some(db: Db, model: int) -> bool:
    """Delete some of a dropped model's events. Returns whether there were any."""
    start, end = tables.keys_of(model)
    first = scalar(db, "SELECT min(key) FROM events WHERE key > ? AND key <= ?", start, end)
    if first is not None:
        tables.delete(db, start, min(first + ageing.STEP, end))
    return first is not None


def erase_some(
    tx: Transaction,
    matches: Callable[[Batch], NDArray[np.bool_]],
    after: int,
    names: Set[str] = frozenset(),
) -> tuple[int, int, bool]:
    """Delete the next events whose rows match, and take `names` out of the others' reasons.

    Returns how many it deleted, `after` for the next call, and whether this is the end.
    """
    start, end = tables.keys_of(tx.record.id)
    query = """SELECT key, code, ifnull(state, 0), x, reasons
        FROM events LEFT JOIN labels USING (key) WHERE key > ? AND key <= ? ORDER BY key LIMIT ?"""
    found = tx.db.execute(query, (max(after, start), end, ageing.STEP)).fetchall()
    if not found:
        return 0, after, True
    for key, *_, packed in found if names else ():
        if packed and not names.isdisjoint(reasons := codec.decode(packed)):
            kept = codec.encode(
                {name: share for name, share in reasons.items() if name not in names}
            )
            tx.db.execute("UPDATE events SET reasons = ? WHERE key = ?", (kept, key))
    is_erased = matches([codec.decode(row[3]) for row in found])
    if erased := [found[i][:3] for i in np.flatnonzero(is_erased)]:
        with opened(tx) as ledger:
            ledger.count(erased, -1)
        for table in "events", "labels":
            select(tx.db, f"DELETE FROM {table} WHERE key", [key for key, _, _ in erased])
    return len(erased), found[-1][0], len(found) < ageing.STEP
