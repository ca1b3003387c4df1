"""Start-up: take the state directory, then rebuild each model from a snapshot and the log."""

import fcntl
import itertools
from functools import partial
from pathlib import Path
from typing import IO

import sdstream
from sdstream.errors import ModelFileError
from sdstream_daemon.faults import StartError, as_refusal, log
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.settings import Settings
from sdstream_daemon.storage import records, snapshots, store
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.store import Db, get_meta, scalar, set_meta


def lock(path: Path, what: str) -> IO[bytes]:
    """Hold `path` until the result is closed or the process dies."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise StartError(f"another daemon is already using {what}") from None
    return file


def take_state_dir(folder: Path) -> IO[bytes]:
    folder.mkdir(parents=True, exist_ok=True)
    database = folder / store.FILE_NAME
    # SQLite takes an empty file for a new database, which would disown every snapshot.
    has_database = database.exists() and database.stat().st_size > 0
    if not has_database and any((folder / snapshots.FOLDER_NAME).glob("*.sdm")):
        raise StartError(
            f"{folder} has snapshots but no {store.FILE_NAME}; restore that file, or move the "
            "snapshots elsewhere and import them"
        )
    # A folder that holds other things keeps its mode. Our files in it are private all the same.
    if has_database or not any(folder.iterdir()):
        folder.chmod(0o700)
    return lock(folder / "lock", f"the state directory {folder}")


async def recover(registry: Registry) -> None:
    await registry.store.run(partial(_check_role, registry.settings))
    await registry.snapshots.sweep()
    stored = await registry.store.run(records.load_all)
    registry.ids = itertools.count(max((record.id for record in stored), default=0) + 1)
    for record in stored:
        model = Model(record, sdstream.create(registry.settings.kind), stored=True)
        registry.models[record.name] = model
        try:
            await _rebuild(registry, model, record)
        except Exception as error:
            model.damage = str(as_refusal(error))
            log.error("model %r could not be recovered: %s", model.name, model.damage)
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


async def _rebuild(registry: Registry, model: Model, record: Record) -> None:
    listed = await registry.store.run(lambda db: snapshots.listing(db, record.id))
    for snapshot in reversed([snapshot for snapshot in listed if snapshot.id >= record.base]):
        try:
            model.reset(*await registry.snapshots.read(snapshot), snapshot.position)
        except ModelFileError as error:
            log.warning("model %r: passing over a damaged snapshot: %s", model.name, error)
        else:
            model.snapshot, model.snapshot_time = snapshot.id, snapshot.time
            break
    else:
        if record.base:
            raise ModelFileError("each snapshot that its log follows is damaged")
        model.estimator = sdstream.create(record.kind, **record.settings)
    await registry.warm_up(model.estimator.kind)
    last = await registry.store.run(lambda db: records.last_position(db, record.id))
    await registry.replay(model, last)
