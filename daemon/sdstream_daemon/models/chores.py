"""What the daemon does unasked: snapshots, releases and tidying."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from sdstream_daemon.faults import as_refusal, log
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.storage import receipts

SNAPSHOT_LOG_BYTES = 32 << 20
RETRY_SECONDS = 2.0


async def repeat(name: str, seconds: float, chore: Callable[[], Awaitable[object] | None]) -> None:
    """Do a chore for ever. Only a change between failing and working is logged."""
    failing = False
    while True:
        try:
            if work := chore():
                await work
        except Exception as error:
            refusal = as_refusal(error)
            if not failing:
                log.error("%s failed, and will be tried again: %s", name, refusal)
            failing = True
            await asyncio.sleep(max(seconds, RETRY_SECONDS))
        else:
            if failing:
                log.info("%s works again", name)
            failing = False
            await asyncio.sleep(seconds)


async def _each(models: list[Model], work: Callable[[Model], Awaitable[object]]) -> None:
    """One model's failure is raised only after the others have had their turn."""
    failure = None
    for model in models:
        try:
            # Stopping the daemon must not cut in between a commit and its effect on the model.
            await asyncio.shield(work(model))
        except Exception as error:
            failure = error
    if failure:
        raise failure


async def snapshot(registry: Registry, everything: bool = False) -> None:
    settings = registry.settings
    oldest = time.monotonic() - (0 if everything else settings.snapshot_every)
    due = [
        model
        for model in registry.models.values()
        if not model.damage
        and (
            model.unsaved_since <= oldest
            or model.unsaved_rows >= settings.snapshot_rows
            or model.unsaved_bytes >= SNAPSHOT_LOG_BYTES
        )
    ]
    await _each(due, registry.snapshots.take)


async def release(registry: Registry) -> None:
    now = time.time()
    while due := [model for model in registry.models.values() if model.due <= now]:
        await _each(due, registry.advance)


async def trim_receipts(registry: Registry) -> None:
    if clients := registry.writers:
        registry.writers = set()
        await registry.store.run(lambda db: receipts.trim(db, clients))


async def expire_receipts(registry: Registry) -> None:
    await registry.store.run(lambda db: receipts.expire(db, time.time()))
