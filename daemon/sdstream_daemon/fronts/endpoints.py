"""Where the daemon listens. Whatever reaches beyond this machine needs keys."""

import ipaddress
import os
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import zmq

from sdstream.protocol import limits
from sdstream.protocol.addresses import default_endpoint
from sdstream.protocol.keys import read_key_pair
from sdstream_daemon import systemd
from sdstream_daemon.faults import StartError
from sdstream_daemon.settings import Settings
from sdstream_daemon.storage.directory import lock

LINGER_MS = 1000


def is_local(endpoint: str) -> bool:
    """Whether only this machine can reach it."""
    if endpoint.startswith("ipc://"):
        return True
    host = endpoint.removeprefix("tcp://").rpartition(":")[0].strip("[]")
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:  # "*", or the name of an interface or a host
        return False


@dataclass(frozen=True)
class Endpoint:
    address: str
    descriptor: int | None = None  # of a socket that systemd opened

    @classmethod
    def inherited(cls, descriptor: int) -> Self:
        listener = socket.socket(fileno=descriptor)
        listener.setblocking(False)
        family, name = listener.family, listener.getsockname()
        listener.detach()
        if family == socket.AF_UNIX:
            return cls(f"ipc://{os.fsdecode(name).replace(chr(0), '@')}", descriptor)
        host = f"[{name[0]}]" if family == socket.AF_INET6 else name[0]
        return cls(f"tcp://{host}:{name[1]}", descriptor)

    @property
    def path(self) -> Path | None:
        """The socket file, if it is ours to make and remove."""
        ours = self.address.startswith("ipc://") and self.descriptor is None
        return Path(self.address.removeprefix("ipc://")) if ours else None

    def check(self, settings: Settings) -> None:
        address = self.address
        if not address.startswith(("ipc://", "tcp://")):
            raise StartError(f"{address!r} is not an endpoint: give ipc://PATH or tcp://HOST:PORT")
        if address.startswith(("ipc://@", "ipc://*")):
            raise StartError(f"{address} has no file whose mode could keep other users out")
        if self.path and len(os.fsencode(self.path)) > zmq.IPC_PATH_MAX_LEN:
            raise StartError(
                f"{self.path} is over the {zmq.IPC_PATH_MAX_LEN} bytes that a socket's path "
                "can have; give a shorter one with --bind"
            )
        if not is_local(address) and not settings.key:
            raise StartError(
                f"{address} can be reached from other machines, so it needs CURVE keys: make them "
                "with `sdstream keygen`, then give --key and --allow-read or --allow-write"
            )

    def reserve(self, stack: ExitStack) -> None:
        """ZeroMQ would delete whatever is at the path, even another daemon's socket."""
        if not (path := self.path):
            return
        if path.exists() and not path.is_socket():
            raise StartError(f"{path} exists and is not a socket")
        path.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(lock(path.with_name(f"{path.name}.lock"), f"the socket {path}"))
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == 0:
                raise StartError(f"another program is already listening on {path}")
        stack.callback(path.unlink, missing_ok=True)

    def bind(self, router: zmq.Socket[bytes], settings: Settings) -> None:
        router.linger = LINGER_MS
        # A request somewhat over the limit is still read, so that it can be refused by name.
        router.maxmsgsize = 2 * limits.MAX_MESSAGE_BYTES
        router.rcvhwm, router.sndhwm = limits.MAX_IN_FLIGHT, 4 * limits.MAX_IN_FLIGHT
        router.backlog = 1024
        router.tcp_keepalive = 1
        router.ipv6 = "[" in self.address
        if settings.key and self.address.startswith("tcp://"):
            router.curve_publickey, router.curve_secretkey = read_key_pair(settings.key)
            router.curve_server = True
            # Without these two, a missing authenticator would let every key in.
            router.zap_domain, router.zap_enforce_domain = b"sdstream", 1
        if self.descriptor is not None:
            router.use_fd = self.descriptor
        try:
            router.bind(self.address.replace("tcp://localhost:", "tcp://127.0.0.1:"))
        except zmq.ZMQError as error:
            raise StartError(f"cannot listen on {self.address}: {error}") from None
        if self.path:
            self.path.chmod(settings.socket_mode)


def chosen(settings: Settings) -> list[Endpoint]:
    endpoints = [Endpoint.inherited(descriptor) for descriptor in systemd.listeners()]
    passed = {endpoint.address for endpoint in endpoints}
    endpoints += [Endpoint(address) for address in settings.bind if address not in passed]
    endpoints = endpoints or [Endpoint(default_endpoint())]
    for endpoint in endpoints:
        endpoint.check(settings)
    return endpoints
