"""CURVE keys: who may connect, and who may write."""

import asyncio
import time

import zmq
import zmq.asyncio
from zmq.utils import z85

from sdstream.errors import InputError
from sdstream.protocol.keys import read_public_key
from sdstream_daemon.dispatch import Access
from sdstream_daemon.faults import StartError, log
from sdstream_daemon.settings import Settings

ZAP_ENDPOINT = "inproc://zeromq.zap.01"
COMPLAIN_EVERY = 1.0


class Keyring:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        listed = settings.allow_read or settings.allow_write
        if settings.key and not listed and not settings.follow:
            raise StartError("--key needs some client keys: give --allow-read or --allow-write")
        if listed and not settings.key:
            raise StartError("--allow-read and --allow-write need the daemon's own --key")
        self._access = self._load()

    def _load(self) -> dict[str, Access]:
        """The daemon's own key may read, so that replicas can share their writer's key."""
        settings = self._settings
        readers = (settings.key, *settings.allow_read) if settings.key else ()
        return {
            read_public_key(file).decode(): access
            for paths, access in ((readers, Access.READ), (settings.allow_write, Access.WRITE))
            for path in paths
            for file in (sorted(path.glob("*.key")) if path.is_dir() else [path])
        }

    def reload(self) -> None:
        try:
            self._access = self._load()
        except InputError as error:
            self._access = {}
            log.error("no client key is allowed until this is put right: %s", error)
        else:
            log.info("reloaded %d client keys", len(self._access))

    def access(self, key: str) -> Access:
        return self._access.get(key, Access.NONE)

    def guard(self, context: zmq.Context[zmq.Socket[bytes]]) -> asyncio.Task[None]:
        """Answer ZeroMQ's question of whether a key may connect (ZAP, RFC 27)."""
        socket = zmq.asyncio.Context.shadow(context).socket(zmq.REP)
        socket.linger = 0
        socket.bind(ZAP_ENDPOINT)
        task = asyncio.create_task(self._answer(socket))
        task.add_done_callback(lambda _: socket.close())
        return task

    async def _answer(self, socket: zmq.asyncio.Socket) -> None:
        complained = -COMPLAIN_EVERY
        while True:
            version, number, _, address, _, mechanism, *credentials = await socket.recv_multipart()
            key = z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
            allowed = key.decode() in self._access
            if not allowed and time.monotonic() - complained >= COMPLAIN_EVERY:
                complained = time.monotonic()
                log.warning("refused the unlisted key %s from %s", key.decode(), address.decode())
            status = (b"200", b"OK", key) if allowed else (b"400", b"key not allowed", b"")
            await socket.send_multipart([version, number, *status, b""])
