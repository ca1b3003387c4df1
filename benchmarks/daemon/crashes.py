"""kill -9 while several clients write."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import sdstream
from benchmarks.daemon.common import stream
from sdstream_client import Client
from tests.daemons import START_SECONDS, Daemon

SEED = 5
N_SHARING = 3
PAUSE = 0.002  # between a writer's requests, to keep the checks at the end short


def write_alone(client, stop):
    """The only writer of its model, using every sort of write. Returns the rows, in order."""
    twin, step = sdstream.create("sd", seed=SEED, size="small"), 0
    while not stop.is_set():
        X, y = stream(1 + step * 7 % 40, seed=(step := step + 1))
        if step % 4 == 0:
            client.learn_one(dict(enumerate(X[0])), y[0])
            twin.learn_one(dict(enumerate(X[0])), y[0])
        elif step % 4 == 1:
            client.learn_many(X, y)
            twin.learn_many(X, y)
        elif step % 4 == 2:
            served = client.predict_then_learn_many(X, y)
            assert list(served) == list(twin.predict_then_learn_many(X, y))
        else:
            ids = [f"{step}-{i}" for i in range(len(X))]
            client.predict_many(X, ids=ids)
            assert set(client.label_many(ids, y)) == {"ok"}
            twin.learn_many(X, y)
        time.sleep(PAUSE)
    return twin


def write_shared(client, stop, writer):
    """Rows that each have a place of their own on a line, and not their neighbours' label."""
    places = []
    while not stop.is_set():
        new = (len(places) + np.arange(1 + len(places) % 3)) * N_SHARING + writer
        client.learn_many(new[:, None], new % 5)
        places += new.tolist()
        time.sleep(PAUSE)
    return places


def wait_for_snapshot(daemon):
    """Until a snapshot's file is being written."""
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline and not any(daemon.state_dir.glob("snapshots/*.tmp")):
        pass


def run(folder, kills):
    flags = "--seed", SEED, "--set", "size=small", "--snapshot-rows", 200
    chance, stop, torn = random.Random(0), threading.Event(), 0
    with Daemon(folder, *flags) as daemon, ThreadPoolExecutor(1 + N_SHARING) as pool:
        alone, *sharing = [
            Client(daemon.endpoint, name, timeout=START_SECONDS)
            for name in ["alone"] + ["shared"] * N_SHARING
        ]
        sharing[0].create_model("knn", {"k": 1, "max_rows": None, "scale": False}, score=False)
        writers = [pool.submit(write_alone, alone, stop)]
        writers += [pool.submit(write_shared, c, stop, i) for i, c in enumerate(sharing)]
        try:
            for kill in range(kills):
                time.sleep(chance.uniform(0.05, 0.4))
                if kill % 2:
                    wait_for_snapshot(daemon)
                daemon.kill()
                torn += any(daemon.state_dir.glob("snapshots/*.tmp"))
                daemon.start()
        finally:
            stop.set()
        twin, *places = [writer.result() for writer in writers]
        daemon.kill()
        daemon.start()

        places = np.concatenate(places)
        found = np.sum(sharing[0].predict_many(places[:, None]) == places % 5)
        X, _ = stream(1000, seed=0)
        figures = {
            "kills": kills,
            "torn": torn,
            "acknowledged": len(places) + twin.rows_learned,
            "lost": int(len(places) - found),
            "doubled": int(sharing[0].stats()["rows_learned"] - found),
            "equal": alone.stats()["rows_learned"] == twin.rows_learned
            and np.array_equal(alone.predict_proba_many(X), twin.predict_proba_many(X)),
        }
        for client in (alone, *sharing):
            client.close()
    return figures


def report(folder, options):
    f = run(folder, kills=200)
    return (
        f"{f['kills']} `kill -9`s, {f['torn']} of them while a snapshot's file was half made, with "
        f"{1 + N_SHARING} clients writing. Of {f['acknowledged']:,} acknowledged rows, "
        f"{f['lost']} were lost and {f['doubled']} doubled. The model with one writer "
        f"{'equalled' if f['equal'] else 'DIFFERED FROM'} an in-process one, to the bit."
    )
