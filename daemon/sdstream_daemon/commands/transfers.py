"""Model files, backups and the log, on their way to and from clients and replicas."""

import os
import tarfile
from collections.abc import Callable
from contextlib import closing, suppress
from typing import IO, Any

import sdstream
from sdstream.persistence import modelfile
from sdstream.protocol import codec, errors
from sdstream.protocol import operations as ops
from sdstream.protocol.codec import Message
from sdstream.protocol.limits import MAX_MODEL_FILE_BYTES
from sdstream.protocol.policy import Policy
from sdstream.protocol.request import Request
from sdstream_daemon.commands import admin, handles
from sdstream_daemon.labels import upkeep
from sdstream_daemon.models import saving
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.pace import in_thread
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.storage import log, receipts, store
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.store import Db
from sdstream_daemon.storage.transaction import Transaction

PIECE_BYTES = 256 << 10  # a fifth of a second at 10 Mbit/s
INLINE_BYTES = 32 << 10  # so little of a log goes in the reply to `follow` itself
COPY_NAME = "backup.tmp"


@handles(ops.Upload)
async def upload(registry: Registry, request: ops.Upload) -> Message:
    offset, data, transfers = request.offset, request.data, registry.transfers
    if offset + len(data) > MAX_MODEL_FILE_BYTES:
        raise errors.OverLimitError(
            f"the file is over the model_file_bytes limit of {MAX_MODEL_FILE_BYTES:,}"
        )
    transfer = transfers.find(request.client, offset) if offset else transfers.begin(request.client)
    transfer.touch()
    if await in_thread(os.pwrite, transfer.file.fileno(), data, offset) < len(data):
        raise errors.DiskFullError("the daemon's disk is full, so the file was not received")
    transfer.size = max(transfer.size, offset + len(data))
    return {"size": transfer.size}


@handles(ops.Import)
@admin.in_order
async def import_model(registry: Registry, request: ops.Import) -> None:
    async with registry.exclusive(request.model):
        transfer = registry.transfers.find(request.client, request.size)
        registry.transfers.end(request.client)
        if not request.replace:
            admin.check_free(registry, request.model)
        data = await in_thread(os.pread, transfer.file.fileno(), request.size, 0)
        estimator = await in_thread(sdstream.loads, data)
        model = registry.models.get(request.model)
        if not model or model.is_draft:
            model = registry.draft(request.model, Policy().changed(request.policy))
        incoming, position = Model(model.record, estimator), await saving.present(registry, model)

        def change(tx: Transaction) -> None:
            receipts.forget(tx.db, model.id)
            upkeep.note_import(tx, position)

        await saving.install(registry, request, model, incoming, position, change)
    await admin.catch_up(registry, model)


async def _prepare(
    registry: Registry, request: Request, model: str | None, fill: Callable[[IO[bytes]], object]
) -> int:
    """Have a thread fill a file for `download`, and return its size."""
    registry.transfers.end(request.client, request.model)
    transfer = registry.transfers.begin(request.client, model)

    def write() -> int:
        fill(transfer.file)
        transfer.file.flush()
        return transfer.file.tell()

    try:
        transfer.size = await in_thread(write)
    except Exception:
        registry.transfers.end(request.client, model)
        raise
    transfer.touch()
    return transfer.size


@handles(ops.Download)
async def download(registry: Registry, request: ops.Download) -> Message:
    transfer = registry.transfers.find(request.client, request.offset, request.model)
    data = await in_thread(os.pread, transfer.file.fileno(), PIECE_BYTES, request.offset)
    transfer.touch(is_finished=request.offset + len(data) == transfer.size)
    return {"data": data}


@handles(ops.Export)
async def export(registry: Registry, request: ops.Export) -> Message:
    model = registry.find(request.model)
    async with model.turn:
        registry.find(request.model)  # the learner may have failed meanwhile
        state, revision = await model.call(model.estimator.freeze), model.revision
        if not request.pieces:
            return {"data": await in_thread(modelfile.dumps, state), "revision": revision}
        size = await _prepare(registry, request, model.name, lambda f: modelfile.dump(state, f))
        return {"size": size, "revision": revision}


@handles(ops.Follow)
async def follow(registry: Registry, request: ops.Follow) -> Message:
    """The next part of the log if the replica can go on from there, and otherwise the file."""
    model = registry.find(request.model)

    def read(db: Db) -> Message | None:
        if not store.scalar(db, "SELECT 1 FROM models WHERE id = ?", model.id):
            return None
        record, last = Record.load(db, model.id), log.last_position(db, model.id)
        lineage, (ancestor, parted) = registry.run_id + record.epoch, model.ancestor
        is_descended = request.lineage == ancestor and request.position <= parted
        if lineage != model.lineage or not (request.lineage == lineage or is_descended):
            return None
        if not record.floor <= request.position <= last:
            return None
        found = log.read(db, model.id, request.position, last) if request.position < last else []
        return {
            "lineage": lineage,
            "pause": record.pause,
            "last": last,
            "data": codec.encode(found),
        }

    with suppress(errors.StorageError):  # a damaged entry, which the file makes needless
        if result := await registry.store.run(read):
            result |= {"position": request.position, "file": False, "size": len(result["data"])}
            if result["size"] > INLINE_BYTES:
                data, result["data"] = result["data"], b""
                await _prepare(registry, request, model.name, lambda file: file.write(data))
            return result
    async with saving.frozen(registry, request.model) as (model, image):
        size = await _prepare(
            registry, request, model.name, lambda f: modelfile.dump(image.state, f)
        )
        result = {"lineage": model.lineage, "pause": model.record.pause, "last": model.logged}
        return result | {"position": image.position, "file": True, "size": size, "data": b""}


@handles(ops.Backup)
async def backup(registry: Registry, request: ops.Backup) -> Message:
    shelf = registry.snapshots

    def archive(file: IO[bytes]) -> Any:
        copy = shelf.folder / COPY_NAME
        try:
            registry.store.copy_to(copy)
            with closing(store.Db(copy)) as db:
                names = db.execute("SELECT file FROM snapshots").fetchall()
            with tarfile.open(fileobj=file, mode="w") as tar:
                tar.add(copy, store.FILE_NAME)
                for (name,) in names:
                    with suppress(FileNotFoundError):  # as in the original, which can do without
                        tar.add(shelf.folder / name, f"{shelf.folder.name}/{name}")
        finally:
            copy.unlink(missing_ok=True)

    async with shelf.alone():
        return {"size": await _prepare(registry, request, None, archive)}
