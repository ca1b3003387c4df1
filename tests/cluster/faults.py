"""Kill each part of a serving cluster under load. The test and the benchmark both run this."""

import contextlib
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import zmq.auth

from sdstream import SDClassifier
from sdstream.protocol.addresses import shard_of
from sdstream_client import Client
from tests.clients.helpers import stream
from tests.daemons import eventually
from tests.ray_nodes import HOSTS

BATCH = 20
PORT = 7400
PATIENCE = 180


class Load:
    """A thread that writes numbered batches to one model, and a thread that asks it."""

    def __init__(self, client):
        self.client = client
        self.done = threading.Event()
        self.writes, self.predictions = [], []  # when each was answered
        client.learn_many(*stream(BATCH, seed=0))

    def write(self):
        while not self.done.wait(0.02):
            self.client.learn_many(*stream(BATCH, seed=len(self.writes) + 1))
            self.writes.append(time.monotonic())

    def predict(self):
        while not self.done.wait(0.005):
            assert self.client.predict_one({0: 0.9, 1: 0.9}) in ("high", "low")
            self.predictions.append(time.monotonic())

    def check(self):
        """The model must be the one that learned each acknowledged row once, in order."""
        local = SDClassifier(seed=1)
        for number in range(len(self.writes) + 1):
            local.learn_many(*stream(BATCH, seed=number))
        assert self.client.stats()["rows_learned"] == local.rows_learned
        X = stream(100)[0]
        eventually(
            lambda: all(  # in turn from the writer and from its replica
                np.array_equal(self.client.predict_proba_many(X), local.predict_proba_many(X))
                for _ in range(2)
            )
        )
        return local.rows_learned


class Serving:
    """Two writers and their replicas, with keys. Shard 1's writer is on the second node."""

    def __init__(self, nodes, folder):
        self.nodes, self.folder = nodes, folder
        public, secret = zmq.auth.create_certificates(folder, "cluster")
        allowed, key = zmq.auth.create_certificates(folder, "client")
        self.keys = {"key": key, "server_key": public, "timeout": PATIENCE}
        self.flags = ["--seed", 1, "--key", secret, "--allow-write", allowed, "--follow-every", 1]
        self.writer, self.replica = f"tcp://{HOSTS[1]}:{PORT}", f"tcp://{HOSTS[0]}:{PORT + 1}"
        names = (f"model-{n}" for n in itertools.count())
        self.models = [next(n for n in names if shard_of(n, 2) == shard) for shard in (0, 1)]

    def start(self):
        where = [f"--node={host}" for host in HOSTS] + [f"--state-dir={self.folder}", "--json"]
        started = json.loads(self.nodes.run("cluster", "start", *where, flags=self.flags))
        self.endpoints = started["endpoints"]
        return started["daemons"]

    def status(self):
        output, _ = self.nodes.sdstream("cluster", "status", "--json").communicate(timeout=PATIENCE)
        return {daemon["endpoint"]: daemon for daemon in json.loads(output)["daemons"]}

    def process(self, endpoint):
        for process in itertools.chain.from_iterable(map(self.nodes.family, HOSTS)):
            with contextlib.suppress(psutil.Error):
                if f"--bind {endpoint}" in " ".join(process.cmdline()):
                    return process

    def wait_for_all(self):
        for endpoint in self.endpoints.split(","):
            Client(endpoint, **self.keys).hello()

    def kill_daemon(self, endpoint):
        self.process(endpoint).kill()

    def kill_actor(self, endpoint):
        daemon = self.process(endpoint)
        daemon.parent().kill()
        daemon.wait(PATIENCE)

    def lose_node(self, load):
        self.nodes.kill(HOSTS[1])
        time.sleep(0.5)  # for replies that were on their way
        writes, predictions = len(load.writes), len(load.predictions)
        eventually(lambda: len(load.predictions) > predictions + 200)
        assert len(load.writes) == writes, "a write was taken while its writer was down"
        stats = Client(self.replica, self.models[1], **self.keys).stats()
        assert stats["daemon"]["stale_seconds"] > 1
        self.nodes.start(HOSTS[1])


def survive(serving):
    """Returns the rows checked, and each fault's longest wait for a write and a prediction."""
    client = Client(serving.endpoints, **serving.keys)
    loads = [Load(client.for_model(model)) for model in serving.models]
    for endpoint, model in zip(serving.endpoints.split(",")[1::2], serving.models, strict=True):
        eventually(Client(endpoint, model, **serving.keys).classes)
    faults = {
        "A writer": lambda: serving.kill_daemon(serving.writer),
        "A replica": lambda: serving.kill_daemon(serving.replica),
        "A writer's Ray actor": lambda: serving.kill_actor(serving.writer),
        "A whole node, brought back after 2 s": lambda: serving.lose_node(loads[1]),
    }
    waits = {}
    with ThreadPoolExecutor(4) as threads:
        running = [threads.submit(job) for load in loads for job in (load.write, load.predict)]

        def flowing():
            """Wait until each thread has had another answer."""
            now = time.monotonic()
            times = [t for load in loads for t in (load.writes, load.predictions)]
            eventually(
                lambda: any(job.done() for job in running) or all(t and t[-1] > now for t in times)
            )

        try:
            flowing()
            for name, fault in faults.items():
                began = time.monotonic()
                fault()
                serving.wait_for_all()
                flowing()
                waits[name] = [
                    max(_longest_gap(getattr(load, kind), began) for load in loads)
                    for kind in ("writes", "predictions")
                ]
        finally:
            for load in loads:
                load.done.set()
        for job in running:
            job.result()
    return sum(load.check() for load in loads), waits


def _longest_gap(times, since):
    return np.diff([since, *(t for t in list(times) if t > since)]).max(initial=0)
