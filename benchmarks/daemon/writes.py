"""Durable writes, beside the least that a ZeroMQ server can do for them.

Run as a script, this is that server: it appends and syncs whatever has arrived, and then replies.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import msgpack
import zmq

IN_FLIGHT = 64
N_REQUESTS = 20_000
BATCH_ROWS = 300_000
ROUNDS = 3


def serve_bare(endpoint, path):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.rcvtimeo = 600_000  # an orphan ends by itself
    socket.bind(endpoint)
    while True:
        arrived = [(socket.recv(), socket.recv())]
        with suppress(zmq.Again):
            while True:
                arrived.append((socket.recv(zmq.NOBLOCK), socket.recv()))
        os.write(descriptor, b"".join(data for _, data in arrived))
        os.fdatasync(descriptor)
        for peer, data in arrived:
            seq = msgpack.unpackb(data)["seq"]
            socket.send(peer, zmq.SNDMORE)
            socket.send(msgpack.packb({"seq": seq, "result": {}}))


@contextmanager
def bare_server(folder):
    with tempfile.TemporaryDirectory() as sockets:
        endpoint = f"ipc://{sockets}/socket"
        server = subprocess.Popen([sys.executable, __file__, endpoint, folder / "bare.log"])
        try:
            yield endpoint
        finally:
            server.kill()
            server.wait()


def rate(call, op, requests):
    """Requests a second, with `IN_FLIGHT` of them unanswered at any time."""
    frames = [call.pack(op, **fields) for fields in requests]
    began = time.perf_counter()
    for frame in frames[:IN_FLIGHT]:
        call.socket.send(frame)
    for frame in frames[IN_FLIGHT:] + [None] * IN_FLIGHT:
        assert "result" in (reply := call.receive()), reply
        if frame:
            call.socket.send(frame)
    return len(frames) / (time.perf_counter() - began)


def report(folder, scaled):
    # Here, so that the bare server does not load them.
    import numpy as np

    import sdstream
    from benchmarks.daemon.common import timed
    from benchmarks.pages import markdown_table
    from sdstream_client import Client
    from tests.daemon.measures import stream
    from tests.daemons import Daemon, Plain

    X, y = stream(max(scaled(BATCH_ROWS), N_REQUESTS))
    names = [f"f{j}" for j in range(X.shape[1])]
    rows = [dict(zip(names, row, strict=True)) for row in X[: scaled(N_REQUESTS)].tolist()]
    labels = y[: scaled(N_REQUESTS)].tolist()
    jobs = {
        "`predict` with an id": ("predict", [{"x": x, "id": n} for n, x in enumerate(rows)]),
        "`label`": ("label", [{"id": n, "y": label} for n, label in enumerate(labels)]),
        "`learn`": ("learn", [{"x": x, "y": c} for x, c in zip(rows, labels, strict=True)]),
    }
    rates = {name: [] for name in [*jobs, "`Client.learn_many`, in rows"]}
    with Daemon(folder) as daemon, bare_server(folder) as bare, Plain(bare) as peer:
        peer("hello")
        sdstream.warm_up("sd")
        for number in range(ROUNDS):
            with Plain(daemon.endpoint, model=f"single-{number}") as call:
                call("learn_many", X=rows[:10_000], y=labels[:10_000])
                for name, job in jobs.items():
                    rates[name].append((rate(call, *job), rate(peer, *job)))
            with Client(daemon.endpoint, f"batch-{number}") as client:
                twin = sdstream.create("sd", seed=1)
                seconds = timed(client.learn_many, X, y), timed(twin.learn_many, X, y)
                rates["`Client.learn_many`, in rows"].append(len(X) / np.array(seconds))
    medians = {name: np.median(pairs, axis=0) for name, pairs in rates.items()}
    return markdown_table(
        ["Durable write", "A second", "Its peer", "Ratio"],
        [[name, f"{a:,.0f}", f"{b:,.0f}", f"{a / b:.2f}"] for name, (a, b) in medians.items()],
    )


if __name__ == "__main__":
    serve_bare(*sys.argv[1:])
