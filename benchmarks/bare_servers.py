"""The peers of `benchmarks.serving`: the least a ZeroMQ server can do for each job."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgpack
import zmq


@contextmanager
def bare_server(job: str, folder: Path) -> Iterator[Callable[[Any], Any]]:
    """Start a server for `echo`, `sync` or `forest`, and give a function that calls it."""
    with tempfile.TemporaryDirectory() as sockets, zmq.Context() as context:
        endpoint = f"ipc://{sockets}/socket"
        server = subprocess.Popen([sys.executable, __file__, job, endpoint, folder / "bare.log"])
        socket = context.socket(zmq.DEALER)
        socket.linger, socket.rcvtimeo = 0, 300_000
        socket.connect(endpoint)

        def call(request: Any) -> Any:
            socket.send(msgpack.packb(request))
            return msgpack.unpackb(socket.recv())

        try:
            call([])
            yield call
        finally:
            socket.close()
            server.kill()
            server.wait()


def serve(job: str, endpoint: str, log: str) -> None:
    if job == "forest":
        from river.forest import ARFClassifier

        forest = ARFClassifier()
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.rcvtimeo = 600_000  # an orphan ends by itself
    socket.bind(endpoint)
    while True:
        peer, data = socket.recv(), socket.recv()
        message = msgpack.unpackb(data)
        if job == "sync":
            os.write(descriptor, data)
            os.fdatasync(descriptor)
        elif job == "forest":
            for x, y in message:
                forest.learn_one(x, y)
            message = len(message)
        socket.send(peer, zmq.SNDMORE)
        socket.send(msgpack.packb(message))


if __name__ == "__main__":
    serve(*sys.argv[1:])
