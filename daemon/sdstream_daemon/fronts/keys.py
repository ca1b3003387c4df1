"""CURVE keys: who may connect, and who may write."""

import asyncio
import time
from pathlib import Path

import zmq
import zmq.asyncio
import zmq.auth
from zmq.utils import z85

from sdstream.protocol.errors import ForbiddenError
from sdstream_daemon.faults import StartError, log
from sdstream_daemon.settings import Settings

ZAP_ENDPOINT = "inproc://zeromq.zap.01"
COMPLAIN_EVERY = 1.0


def read_public_key(path: Path) -> bytes:
    return _read(path)[0]


def read_key_pair(path: Path) -> tuple[bytes, bytes]:
    public, secret = _read(path)
    if secret is None:
        raise StartError(f"{path} holds no secret key; give the file that ends in .key_secret")
    return public, secret


def _read(path: Path) -> tuple[bytes, bytes | None]:
    try:
        public, secret = zmq.auth.load_certificate(path)
        if any(len(z85.decode(key)) != 32 for key in (public, secret or public)):
            raise ValueError("a key has the wrong length")
    except (OSError, ValueError, KeyError) as error:
        raise StartError(f"{path} is not a key file from `sdstream keygen`: {error}") from None
    return public, secret


class Keyring:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        listed = settings.allow_read or settings.allow_write
        if settings.key and not listed and not settings.follow:
            raise StartError("--key needs some client keys: give --allow-read or --allow-write")
        if listed and not settings.key:
            raise StartError("--allow-read and --allow-write need the daemon's own --key")
        self._may_write = self._load()

    def _load(self) -> dict[str, bool]:
        """The daemon's own key may read, so that replicas can share their writer's key."""
        settings = self._settings
        readers = (settings.key, *settings.allow_read) if settings.key else ()
        return {
            read_public_key(file).decode(): may_write
            for paths, may_write in ((readers, False), (settings.allow_write, True))
            for path in paths
            for file in (sorted(path.glob("*.key")) if path.is_dir() else [path])
        }

    def reload(self) -> None:
        try:
            self._may_write = self._load()
        except StartError as error:
            self._may_write = {}
            log.error("no client key is allowed until this is put right: %s", error)
        else:
            log.info("reloaded %d client keys", len(self._may_write))

    def check(self, key: str, write: bool) -> None:
        if key not in self._may_write:
            raise ForbiddenError("this key is no longer allowed")
        if write and not self._may_write[key]:
            raise ForbiddenError("this key is read-only, and the operation is a write")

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
            allowed = key.decode() in self._may_write
            if not allowed and time.monotonic() - complained >= COMPLAIN_EVERY:
                complained = time.monotonic()
                log.warning("refused the unlisted key %s from %s", key.decode(), address.decode())
            status = (b"200", b"OK", key) if allowed else (b"400", b"key not allowed", b"")
            await socket.send_multipart([version, number, *status, b""])
