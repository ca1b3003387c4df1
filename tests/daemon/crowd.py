"""200 clients at once, of which one never reads and one floods."""

import multiprocessing
import time
from contextlib import ExitStack, suppress

import numpy as np
import zmq

from sdstream.inputs.batches import read_batch
from sdstream.protocol import codec
from tests.daemon.measures import memory, sampled, stream
from tests.daemons import Daemon, Plain

N_CLIENTS = 200
MOST_SECONDS = 120


def misbehave(endpoint, reads, started, stop, sent):
    """Send batches as fast as the socket takes them."""
    X, y = stream(2000)
    table, deadline = codec.pack_batch(read_batch(X), slice(None)), time.monotonic() + MOST_SECONDS
    with Plain(endpoint, {zmq.SNDTIMEO: 100, zmq.SNDHWM: 8, zmq.RCVHWM: 1}) as call:
        while not stop.is_set() and time.monotonic() < deadline:
            with suppress(zmq.Again):
                if reads:
                    call.send("learn_many", model="flooded", X=table, y=y.tolist())
                else:
                    call.send("predict_many", X=table, proba=True)
                sent.value += 1
            while reads and call.socket.poll(0):
                call.receive()
            started.set()


def run(folder, rounds):
    """In each round, every ordinary client sends one request: a write for one in ten."""
    spawn = multiprocessing.get_context("spawn")
    stop, latencies = spawn.Event(), []
    with Daemon(folder) as daemon, ExitStack() as stack:
        clients = [stack.enter_context(Plain(daemon.endpoint)) for _ in range(N_CLIENTS - 2)]
        X, _ = stream(2000)
        # Many classes make the replies large that the first bad client never reads.
        clients[0](
            "learn_many",
            X=codec.pack_batch(read_batch(X), slice(None)),
            y=[i % 20 for i in range(2000)],
        )
        row, counts, poller = dict(enumerate(X[0].tolist())), [], zmq.Poller()
        by_socket = {call.socket: call for call in clients}
        for socket in by_socket:
            poller.register(socket, zmq.POLLIN)

        with sampled(lambda: memory(daemon)) as sizes:
            for reads in (False, True):
                started, sent = spawn.Event(), spawn.Value("q")
                args = daemon.endpoint, reads, started, stop, sent
                process = spawn.Process(target=misbehave, args=args)
                process.start()
                stack.callback(process.join)
                stack.callback(stop.set)
                started.wait(MOST_SECONDS)
                counts.append(sent)
            refused = 0
            for number in range(rounds):
                waiting = {}
                for i, call in enumerate(clients):
                    call.send("predict" if (i + number) % 10 else "learn", x=row, y=0)
                    waiting[call.socket] = time.perf_counter()
                while waiting:
                    ready = poller.poll(MOST_SECONDS * 1000)
                    assert ready, "a client was not served"
                    for socket, _ in ready:
                        refused += "error" in by_socket[socket].receive()
                        latencies.append(time.perf_counter() - waiting.pop(socket))
        return {
            "latencies": np.array(latencies),
            "refused": refused,
            "unread": counts[0].value,
            "flood": counts[1].value,
            "before": sizes[0],
            "peak": max(sizes),
        }
