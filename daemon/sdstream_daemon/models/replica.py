"""A replica copies each model of its writer whenever that model has changed."""

import asyncio
import itertools
import time
from typing import Any

import zmq
import zmq.asyncio

import sdstream
from sdstream.protocol import codec, errors
from sdstream.scoring.scores import Scoreboard
from sdstream_daemon.commands import admin
from sdstream_daemon.faults import StartError
from sdstream_daemon.fronts.endpoints import is_local
from sdstream_daemon.fronts.keys import read_key_pair, read_public_key
from sdstream_daemon.meter import Meter
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.settings import Policy
from sdstream_daemon.storage.store import get_meta, set_meta

SILENCE_MS = 2_000
MAX_SILENCES = 8


class Follower:
    def __init__(
        self, registry: Registry, meter: Meter, context: zmq.Context[zmq.Socket[bytes]]
    ) -> None:
        settings = registry.settings
        self._registry, self._meter, self._writer = registry, meter, str(settings.follow)
        if not settings.key and (settings.follow_key or not is_local(self._writer)):
            raise StartError(f"following {self._writer} needs a CURVE key: give --key")
        self._keys = None
        if settings.key and self._writer.startswith("tcp://"):
            writer_key = read_public_key(settings.follow_key or settings.key)
            self._keys = *read_key_pair(settings.key), writer_key
        self._context = zmq.asyncio.Context.shadow(context)
        self._seqs = itertools.count()
        self._revisions: dict[str, str] = {}
        self._connect()

    def _connect(self) -> None:
        self._socket = socket = self._context.socket(zmq.DEALER)
        socket.linger, socket.ipv6 = 0, "[" in self._writer
        if self._keys:
            socket.curve_publickey, socket.curve_secretkey, socket.curve_serverkey = self._keys
        try:
            socket.connect(self._writer)
        except zmq.ZMQError as error:
            socket.close()
            raise StartError(f"cannot follow {self._writer}: {error}") from None

    def close(self) -> None:
        self._socket.close()

    async def recall(self) -> None:
        self._meter.synced = await self._registry.store.run(lambda db: get_meta(db, "synced"))

    async def sync(self) -> None:
        registry, began = self._registry, time.time()
        if (await self._call("hello"))["role"] != "writer":
            raise errors.ReadOnlyError(f"{self._writer} is itself a replica; follow its writer")
        listed = (await self._call("models"))["models"]
        changed = [
            model["name"]
            for model in listed
            if not model["damaged"] and model["revision"] != self._revisions.get(model["name"])
        ]
        dropped = registry.models.keys() - {model["name"] for model in listed}
        for name in changed:
            await self._copy(name)
        for name in dropped:
            await admin.remove(registry, None, registry.models[name])
            self._revisions.pop(name, None)
        self._meter.synced = began
        if changed or dropped:
            await registry.store.run(lambda db: set_meta(db, "synced", began))

    async def _copy(self, name: str) -> None:
        registry = self._registry
        try:
            exported = await self._call("export", model=name)
        except errors.UnknownModelError:  # dropped since it was listed
            return
        estimator = await asyncio.to_thread(sdstream.loads, exported["data"])
        async with registry.exclusive(name):
            model = registry.models.get(name) or registry.draft(name, Policy())
            await admin.install(registry, None, model, estimator, Scoreboard())
        self._revisions[name] = exported["revision"]

    async def _call(self, op: str, **fields: Any) -> Any:
        """An export may be slow, so silence is met with a `hello`: is the writer still there?"""
        seq = await self._send(op, **fields)
        for _ in range(MAX_SILENCES):
            if not await self._socket.poll(SILENCE_MS):
                await self._send("hello")
                if not await self._socket.poll(SILENCE_MS):
                    break
            reply = codec.decode(await self._socket.recv())
            if reply["seq"] == seq:
                if "error" in reply:
                    raise errors.error_from(reply["error"])
                return reply["result"]
        self.close()  # so that requests do not pile up for a writer that is down
        self._connect()
        raise errors.DaemonError(f"{self._writer} is down, or does not allow this replica's key")

    async def _send(self, op: str, **fields: Any) -> int:
        seq = next(self._seqs)
        await self._socket.send(codec.encode({"v": codec.VERSION, "seq": seq, "op": op, **fields}))
        return seq
