"""The models' life in a daemon: recovery at the start, chores meanwhile, and saving at the end."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import sdstream
from sdstream.protocol.errors import DaemonError
from sdstream_daemon import alerts, migrations
from sdstream_daemon.faults import StartError, as_refusal, log
from sdstream_daemon.labels import fairness, upkeep
from sdstream_daemon.models import chores, saving
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.pace import in_thread
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.models.replica import Follower
from sdstream_daemon.settings import Settings
from sdstream_daemon.storage import records
from sdstream_daemon.storage.store import Db, Store, get_meta, scalar, set_meta


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Registry]:
    """The models of a state directory that the caller has taken."""
    async with AsyncExitStack() as stack:
        registry = Registry(settings, Store(settings.state_dir, migrations.upgrade))
        stack.callback(registry.store.close)
        follower = Follower(registry) if settings.follow else None
        sdstream.create(settings.kind, **settings.model_settings)  # a slip shows before the wait
        await _recover(registry)
        stack.push_async_callback(_save, registry)
        watcher = alerts.Watcher(registry)
        await watcher.recall()
        routine: list[chores.Chore] = [
            ("checking alerts", 1.0, watcher.watch),
            ("taking snapshots", 0.1, partial(chores.snapshot, registry)),
            ("repairing models", 1.0, partial(chores.repair, registry)),
            ("deleting dropped models", 0.1, partial(saving.purge, registry)),
        ]
        if follower:
            stack.push_async_callback(follower.close)
            await follower.recall()
            routine.append(("following", settings.follow_every, follower.sync))
        else:
            routine.append(("releasing late labels", 0.1, partial(upkeep.chore, registry)))
        await stack.enter_async_context(chores.doing(*routine))
        yield registry


async def _recover(registry: Registry) -> None:
    settings, run = registry.settings, registry.store.run
    await run(partial(_check_role, settings))
    for kind in sdstream.KINDS if settings.all_kinds else [settings.kind]:
        await registry.replayer.warm_up(kind)
    if not settings.follow:
        await in_thread(fairness.warm_up)
    await registry.snapshots.sweep()
    last_run = await run(partial(get_meta, name="run"))
    with suppress(DaemonError):  # on a full disk; it only spares the replicas a transfer
        await run(partial(set_meta, name="run", value=registry.run_id))
    for record in await run(records.load_all):
        model = registry.models[record.name] = Model(record, sdstream.create(settings.kind))
        await registry.replayer.rebuild(model)
        model.lineage = registry.run_id + record.epoch
        model.ancestor = f"{last_run}{record.epoch}", model.logged
    registry.add_default()


def _check_role(settings: Settings, db: Db) -> None:
    shard = "{}/{}".format(*settings.shard)
    if scalar(db, "SELECT count(*) FROM models"):
        if settings.follow and get_meta(db, "role") == "writer":
            raise StartError(
                f"{settings.state_dir} holds a writer's models; a replica needs its own"
            )
        if (before := get_meta(db, "shard")) != shard:
            raise StartError(f"{settings.state_dir} holds shard {before}, not shard {shard}")
    set_meta(db, "role", "replica" if settings.follow else "writer")
    set_meta(db, "shard", shard)


async def _save(registry: Registry) -> None:
    await registry.finish()
    try:
        await chores.snapshot(registry, everything=True)
    except Exception as error:
        log.warning("no last snapshot; the next start will use the log: %s", as_refusal(error))
