"""What the daemon does unasked: snapshots and repairs."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

from sdstream_daemon.faults import as_refusal, log
from sdstream_daemon.models import saving
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.registry import Registry

SNAPSHOT_LOG_BYTES = 32 << 20
RETRY_SECONDS = 2.0

# Its name, the seconds between two runs, and what to do.
Chore: TypeAlias = tuple[str, float, Callable[[], Awaitable[object] | None]]


@asynccontextmanager
async def doing(*chores: Chore) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(repeat(*chore)) for chore in chores]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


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


async def _each(
    registry: Registry, models: list[Model], work: Callable[[Model], Coroutine[Any, Any, object]]
) -> None:
    """One model's failure is raised only after the others have had their turn."""
    failure = None
    for model in models:
        try:
            if registry.models.get(model.name) is model:
                # Stopping the daemon must not cut in between a commit and its effect on the model.
                await asyncio.shield(registry.start(work(model)))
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
        if (
            model.unsaved_since <= oldest
            or model.unsaved_rows >= settings.snapshot_rows
            or model.unsaved_bytes >= SNAPSHOT_LOG_BYTES
        )
        and model.learnable > model.saved
        and not (model.damage or model.spoiled)
    ]
    await _each(registry, due, lambda model: saving.take_snapshot(registry, model.name))


async def repair(registry: Registry) -> None:
    now = time.monotonic()
    due = [model for model in registry.models.values() if model.spoiled or model.retry_at <= now]
    await _each(registry, due, registry.repair)
