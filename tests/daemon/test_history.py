"""A model with entities stays the same function of its events, whatever the daemon meets."""

import resource

import numpy as np
import psutil
import pytest

import sdstream
from sdstream.protocol import errors
from sdstream_client import Client
from tests.daemons import START_SECONDS, Daemon, ForkedDaemon, eventually

SETTINGS = {"size": "small", "entities": ["card", "shop"], "time": "at", "label_delay": "1h"}
rng = np.random.default_rng(4)
ROWS = [
    {"card": f"c{card}", "shop": f"s{shop}", "amount": float(amount), "at": 1.7e9 + 60.0 * n}
    for n, (card, shop, amount) in enumerate(rng.integers(1, [40, 12, 200], (1500, 3)))
]
LABELS = [row["shop"] == "s3" or row["amount"] > 180 for row in ROWS]
PROBES = ROWS[1400:]


@pytest.fixture(scope="module")
def daemons(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    with ForkedDaemon(folder / "writer") as writer:
        flags = "--follow", writer.endpoint, "--follow-every", 0.05
        # Not a fork, so that it hashes strings in another way than its writer.
        with Daemon(folder / "replica", *flags) as replica:
            yield writer, replica
            assert "internal error" not in writer.log() + replica.log()


@pytest.fixture
def client(daemons, request):
    with Client(daemons[0].endpoint, request.node.name[-100:], timeout=START_SECONDS) as client:
        client.create_model(settings=SETTINGS)
        client.learn_many(ROWS[:400], LABELS[:400])
        yield client


def twin_of(client):
    twin = client.for_model(client.model + " twin")
    twin.create_model(settings=SETTINGS)
    twin.learn_many(ROWS[:400], LABELS[:400])
    return twin


def serve(client, start, stop, label=True):
    client.predict_many(ROWS[start:stop], ids=range(start, stop))
    if label:
        client.label_many(range(start, stop), LABELS[start:stop])


def answers(model):
    return np.asarray(model.predict_proba_many(PROBES)).tolist()


def replicated(daemons, client):
    with Client(daemons[1].endpoint, client.model) as copy:

        def revision(of):
            return [(m["revision"], m["paused"]) for m in of.models() if m["name"] == client.model]

        eventually(lambda: revision(copy) == revision(client))
        return answers(copy) == answers(client)


def test_the_daemon_equals_the_library(client):
    twin = sdstream.create("sd", seed=1, **SETTINGS)
    twin.learn_many(ROWS[:400], LABELS[:400])
    assert answers(client) == answers(twin)
    for n in range(400, 440):
        event = twin.observe_one(ROWS[n])
        assert client.predict_proba_one(ROWS[n], id=n) == twin.predict_proba_one(event)
        client.predict_one(ROWS[n], id=n)  # a repeated id is not counted again
        client.label(n, LABELS[n])
        twin.learn_one(event, LABELS[n])
    assert answers(client) == answers(twin)


def test_a_kill_during_a_pause_changes_nothing_and_the_replica_agrees(daemons, client):
    twin = twin_of(client)
    for model in (client, twin):
        serve(model, 400, 500)
        model.snapshot()
        serve(model, 500, 600)
        serve(model, 600, 650, label=False)
        model.pause()
        serve(model, 650, 700)
        model.learn_many(ROWS[700:800], LABELS[700:800])
    client.snapshot()
    assert replicated(daemons, client)
    before = answers(client)
    daemons[0].kill()
    daemons[0].start()
    assert answers(client) == before
    for model in (client, twin):
        model.resume()
        model.label_many(range(600, 650), LABELS[600:650])
    assert client.stats()["rows_learned"] == 800
    assert answers(client) == answers(twin) != before
    assert replicated(daemons, client)


def test_a_rollback_takes_the_history_back_and_can_be_undone(daemons, client):
    serve(client, 400, 500)
    early, first = answers(client), client.snapshot()
    serve(client, 500, 700)
    late = answers(client)
    client.rollback(first)
    assert answers(client) == early
    assert replicated(daemons, client)
    client.rollback(next(s["snapshot"] for s in client.snapshots() if s["rows_learned"] == 700))
    assert answers(client) == late
    assert client.stats()["rows_learned"] == 700


def test_discarding_a_pause_forgets_its_labels_and_still_counts_its_events(daemons, client):
    twin = twin_of(client)
    serve(twin, 400, 500, label=False)
    client.pause()
    serve(client, 400, 500)
    client.learn_many(ROWS[500:600], LABELS[500:600])
    client.resume(discard=True)
    assert answers(client) == answers(twin)
    assert client.stats()["rows_waiting"] == 100
    assert replicated(daemons, client)


def test_events_that_the_disk_refused_are_not_counted(daemons, client):
    def limit(size):
        psutil.Process(daemons[0].pid).rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    twin = twin_of(client)
    limit(8192)
    try:
        for n in range(3):
            with pytest.raises((errors.DiskFullError, errors.StorageError)) as refusal:
                client.predict_one(ROWS[400 + n], id=n)
            assert refusal.value.prediction is not None
    finally:
        limit(-1)
    for model in (client, twin):
        serve(model, 450, 500)
    assert answers(client) == answers(twin)
