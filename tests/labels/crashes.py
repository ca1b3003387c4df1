"""kill -9 while several clients write."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import sdstream
from sdstream_client import Client
from tests.daemon.measures import stream
from tests.daemons import START_SECONDS, ForkedDaemon, eventually

SEED = 5
N_SHARING = 2
EVENTS = 8
PAUSE = 0.005  # between a writer's requests, to keep the checks at the end short
COMPARED = "rows_learned", "rows_scored", "rows_held", "rows_waiting", "log_loss"


def write_alone(client, stop):
    """The only writer of its model, using every sort of write. Returns its twin."""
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
            twin.learn_many(twin.observe_many(X), y)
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


def write_events(client, goes_on):
    """Events with cards, each labelled a step later, and some corrected a few steps after that.

    Returns the number of steps, and the labels that each id was given.
    """
    client.create_model(settings={"entities": ["card"], "time": "time"})
    given = {}
    for step in itertools.takewhile(goes_on, itertools.count()):
        X, _ = stream(EVENTS, seed=step, n_features=3)
        ids = range(step * EVENTS, (step + 1) * EVENTS)
        rows = [
            dict(enumerate(x), card=f"c{n % 37}", time=1e9 + n) for n, x in zip(ids, X, strict=True)
        ]
        client.predict_many(rows[1:], ids=ids[1:])
        client.predict_one(rows[0], id=ids[0])
        if step:
            _, y = stream(EVENTS, seed=step - 1, n_features=3)
            earlier = range(ids[0] - EVENTS, ids[0])
            assert set(client.label_many(earlier, y)) == {"ok"}
            given |= {n: [label] for n, label in zip(earlier, y.tolist(), strict=True)}
        if step > 5:
            wrong = ids[0] - 5 * EVENTS + step * 7 % (2 * EVENTS)
            client.label(wrong, label := 1 - given[wrong][-1])
            given[wrong].append(label)
        time.sleep(PAUSE)
    return step + 1, given


def wait_for_snapshot(daemon):
    """Until a snapshot's file is being written."""
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline and not any(daemon.state_dir.glob("snapshots/*.tmp")):
        time.sleep(0.0002)


def run(folder, kills):
    flags = "--seed", SEED, "--set", "size=small", "--snapshot-rows", 200
    chance, stop, torn = random.Random(0), threading.Event(), 0
    with ForkedDaemon(folder, *flags) as daemon, ThreadPoolExecutor(2 + N_SHARING) as pool:
        watcher, alone, events, calm, *sharing = [
            Client(daemon.endpoint, name, timeout=START_SECONDS)
            for name in ["default", "alone", "events", "calm"] + ["shared"] * N_SHARING
        ]
        sharing[0].create_model("knn", {"k": 1, "max_rows": None, "scale": False}, score=False)
        writers = [pool.submit(write_alone, alone, stop)]
        writers += [pool.submit(write_events, events, lambda step: not stop.is_set())]
        writers += [pool.submit(write_shared, c, stop, i) for i, c in enumerate(sharing)]

        def has_written(n_commits):
            has_failed = any(writer.done() for writer in writers)
            return has_failed or watcher.stats()["daemon"]["commits"] >= n_commits

        try:
            for kill in range(kills):
                eventually(partial(has_written, chance.randrange(10, 80)))
                if kill % 2:
                    wait_for_snapshot(daemon)
                daemon.kill()
                torn += any(daemon.state_dir.glob("snapshots/*.tmp"))
                daemon.start()
        finally:
            stop.set()
        twin, (n_steps, given), *places = [writer.result() for writer in writers]
        daemon.kill()
        daemon.start()

        places = np.concatenate(places)
        found = np.sum(sharing[0].predict_many(places[:, None]) == places % 5)
        X, _ = stream(1000, seed=0)
        write_events(calm, lambda step: step < n_steps)
        row = {"card": "c1", "time": 2e9}
        rows = [dict(enumerate(x), **row) for x in X[:, :3]]
        kept = {n: [label["label"] for label in events.lookup(n)["labels"]] for n in given}
        figures = {
            "kills": kills,
            "torn": torn,
            "acknowledged": len(places) + twin.rows_learned + len(given),
            "corrections": sum(len(labels) - 1 for labels in given.values()),
            "lost": int(len(places) - found) + sum(len(kept[n]) < len(given[n]) for n in given),
            "doubled": int(sharing[0].stats()["rows_learned"] - found)
            + sum(len(kept[n]) > len(given[n]) for n in given)
            + events.stats()["rows_learned"]
            - len(given),
            "equal": alone.stats()["rows_learned"] == twin.rows_learned
            and np.array_equal(alone.predict_proba_many(X), twin.predict_proba_many(X)),
            "equal_events": kept == given
            and all(events.stats()[name] == calm.stats()[name] for name in COMPARED)
            and np.array_equal(events.predict_proba_many(rows), calm.predict_proba_many(rows)),
        }
        for client in (watcher, alone, events, calm, *sharing):
            client.close()
    return figures
