"""Model files and backups, which cross the wire in pieces. No path ever does."""

import asyncio
import os
import tarfile
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import sdstream
from sdstream.protocol import codec, errors
from sdstream.scoring.scores import Scoreboard
from sdstream_daemon.commands import admin
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.request import Request
from sdstream_daemon.settings import Policy
from sdstream_daemon.storage import store

PIECE_BYTES = 1 << 20
IDLE_SECONDS = 300.0
MAX_TRANSFERS = 16
COPY_NAME = "backup.tmp"


@dataclass
class Transfer:
    file: IO[bytes]  # has no name, so a crash leaves nothing behind
    size: int = 0
    used: float = field(default_factory=time.monotonic)


class Transfers:
    def __init__(self) -> None:
        self._open: dict[bytes, Transfer] = {}

    def expire(self) -> None:
        for client, transfer in list(self._open.items()):
            if time.monotonic() - transfer.used > IDLE_SECONDS:
                self._open.pop(client).file.close()

    def _begin(self, registry: Registry, request: Request) -> Transfer:
        if not request.client:
            raise errors.BadRequestError("a transfer needs the field 'client'")
        if request.client in self._open:
            self._open.pop(request.client).file.close()
        if len(self._open) >= MAX_TRANSFERS:
            raise errors.BusyError(f"{MAX_TRANSFERS} transfers are already under way")
        file = tempfile.TemporaryFile(dir=registry.settings.state_dir)  # noqa: SIM115
        return self._open.setdefault(request.client, Transfer(file))

    def _find(self, request: Request, offset: int) -> Transfer:
        transfer = self._open.get(request.client)
        if not transfer or not 0 <= offset <= transfer.size:
            raise errors.BadRequestError(
                f"no transfer of this client has reached byte {offset}; start it again"
            )
        transfer.used = time.monotonic()
        return transfer

    async def upload(self, registry: Registry, request: Request) -> codec.Message:
        offset = codec.field(request.fields, "offset", int)
        data = codec.field(request.fields, "data", bytes)
        if offset + len(data) > codec.MAX_MODEL_FILE_BYTES:
            raise errors.OverLimitError(
                f"the file is over the model_file_bytes limit of {codec.MAX_MODEL_FILE_BYTES:,}"
            )
        transfer = self._find(request, offset) if offset else self._begin(registry, request)
        if await asyncio.to_thread(os.pwrite, transfer.file.fileno(), data, offset) < len(data):
            raise errors.DiskFullError("the daemon's disk is full, so the file was not received")
        transfer.size = max(transfer.size, offset + len(data))
        return {"size": transfer.size}

    async def import_model(self, registry: Registry, request: Request) -> codec.Message:
        size, policy = codec.field(request.fields, "size", int), Policy.read(request.fields)
        file = self._find(request, size).file
        with self._open.pop(request.client).file:
            if not codec.field(request.fields, "replace", bool, False):
                admin.check_free(registry, request.model)
            data = await asyncio.to_thread(os.pread, file.fileno(), size, 0)
        estimator = await asyncio.to_thread(sdstream.loads, data)
        model = registry.models.get(request.model)
        if not model or model.draft:
            model = registry.draft(request.model, policy)
        await admin.install(registry, request, model, estimator, Scoreboard())
        return {}

    async def backup(self, registry: Registry, request: Request) -> codec.Message:
        transfer = self._begin(registry, request)
        transfer.used = float("inf")
        try:
            async with registry.snapshots.lock:
                transfer.size = await asyncio.to_thread(_archive, registry, transfer.file)
        except Exception:
            self._open.pop(request.client).file.close()
            raise
        transfer.used = time.monotonic()
        return {"size": transfer.size}

    async def download(self, registry: Registry, request: Request) -> codec.Message:
        offset = codec.field(request.fields, "offset", int)
        transfer = self._find(request, offset)
        data = await asyncio.to_thread(os.pread, transfer.file.fileno(), PIECE_BYTES, offset)
        if offset + len(data) == transfer.size:  # kept a moment, in case this piece is lost
            transfer.used -= IDLE_SECONDS - 5
        return {"data": data}


async def export(registry: Registry, request: Request) -> codec.Message:
    model = registry.find(request.model)
    async with model.turn:
        data = await asyncio.to_thread(model.estimator.to_bytes)
        return {"data": data, "revision": model.revision}


def _archive(registry: Registry, file: IO[bytes]) -> int:
    folder: Path = registry.snapshots.folder
    snapshots = list(folder.glob("*.sdm"))
    copy = folder / COPY_NAME
    try:
        registry.store.copy_to(copy)
        with tarfile.open(fileobj=file, mode="w") as archive:
            archive.add(copy, store.FILE_NAME)
            for path in snapshots:
                archive.add(path, f"{folder.name}/{path.name}")
    finally:
        copy.unlink(missing_ok=True)
    file.flush()
    return file.tell()
