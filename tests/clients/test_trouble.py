"""Daemons that are absent, frozen, killed, or unwilling."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import zmq.auth

from sdstream import InputError, SDClassifier
from sdstream.protocol import errors
from sdstream_client import Client, NoDaemonError, ReplyTimeoutError
from tests.clients.helpers import frozen, stream
from tests.daemons import ForkedDaemon, eventually


def rows_learned(client):
    return sum(m["rows_learned"] for m in client.models() if m["name"] == client.model)


def test_with_no_daemon_the_client_says_so_and_nothing_is_in_doubt(served):
    with pytest.raises(
        NoDaemonError, match=r"no daemon is listening at .*sdstream serve"
    ) as caught:
        Client(served.endpoint + "-not", timeout=0.2).learn_many(*stream(10))
    assert (caught.value.acknowledged, caught.value.in_doubt) == (0, 0)


@pytest.mark.parametrize(
    "settings",
    [{"endpoint": "localhost:7400"}, {"endpoint": []}, {"timeout": 0}, {"model": ""}, {"key": "k"}],
)
def test_wrong_settings_are_named(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Client(**settings).hello()


def test_a_late_reply_is_not_taken_for_the_next_one(served, client):
    client.learn_one({"a": 1}, "only")
    hasty = Client(served.endpoint, client.model, timeout=2)
    with frozen(served), pytest.raises(ReplyTimeoutError, match="did not answer"):
        hasty.stats()
    client.hello()
    assert hasty.predict_one({"a": 1}) == "only"


def test_a_batch_rides_out_restarts_and_gives_the_model_that_never_crashed(served, client):
    X, y = stream(150_000)
    with ThreadPoolExecutor(1) as thread:
        learning = thread.submit(client.learn_many, X, y)
        for rows in (1, 60_000):
            eventually(lambda rows=rows: rows_learned(client) >= rows)
            served.kill()
            served.start()
        learning.result()
    local = SDClassifier(seed=1)
    local.learn_many(X, y)
    assert client.stats()["rows_learned"] == len(X)
    np.testing.assert_array_equal(
        client.predict_proba_many(X[:99]), local.predict_proba_many(X[:99])
    )


def test_a_batch_cut_off_by_a_dead_daemon_says_how_far_it_got_and_can_be_finished(served, client):
    X, y = stream(150_000)
    hasty = Client(served.endpoint, client.model, timeout=3)
    with ThreadPoolExecutor(1) as thread:
        learning = thread.submit(hasty.learn_many, X, y, once="batch")
        eventually(lambda: rows_learned(client) > 40_000)
        served.kill()
        error = learning.exception()
    served.start()
    assert isinstance(error, NoDaemonError)
    assert f"{error.acknowledged:,} of 150,000 rows were acknowledged" in str(error)
    assert 0 < error.acknowledged <= rows_learned(client) <= error.acknowledged + error.in_doubt
    client.learn_many(X, y, once="batch")
    assert rows_learned(client) == len(X)


def test_a_write_that_was_given_up_on_is_not_sent_when_the_daemon_returns(served, client):
    hasty = Client(served.endpoint, client.model, timeout=0.2)
    served.kill()
    with pytest.raises(NoDaemonError):
        hasty.learn_one({"a": 1}, True)
    served.start()
    for _ in range(100):
        client.learn_one({"a": 1}, True)
    assert rows_learned(client) == 100


@contextmanager
def interrupted_after(seconds):
    def interrupt(*_):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGUSR1, interrupt)
    timer = threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGUSR1])
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous)


def test_an_interrupted_batch_says_how_far_it_got_and_the_client_goes_on(served, client):
    X, y = stream(100)
    client.create_model()
    with frozen(served), pytest.raises(KeyboardInterrupt) as caught, interrupted_after(1):
        client.learn_many(X, y)
    assert (caught.value.acknowledged, caught.value.in_doubt) == (0, 100)
    assert client.stats()["rows_learned"] <= 100


def test_a_signals_handler_can_use_the_client_that_it_interrupted(served, client):
    def handler(*_):
        os.kill(served.pid, signal.SIGCONT)
        with client.writer() as writer:
            writer.learn_one({"a": 2}, 1)

    client.create_model()
    previous = signal.signal(signal.SIGUSR1, handler)
    with frozen(served):
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        client.learn_one({"a": 1}, 0)
    signal.signal(signal.SIGUSR1, previous)
    assert rows_learned(client) == 2


def test_each_way_to_get_the_keys_wrong_is_told_apart(tmp_path, served):
    names = ("server", "writer", "reader", "stranger")
    public, secret = (
        dict(zip(names, files, strict=True))
        for files in zip(*(zmq.auth.create_certificates(tmp_path, n) for n in names), strict=True)
    )

    def learn(key, server_key):
        client = Client(
            endpoint, key=secret.get(key), server_key=public.get(server_key), timeout=60
        )
        client.learn_one({"a": 1}, True)

    allowed = ["--allow-write", public["writer"], "--allow-read", public["reader"]]
    with ForkedDaemon(
        tmp_path, "--key", secret["server"], *allowed, bind="tcp://127.0.0.1:*"
    ) as daemon:
        endpoint = daemon.endpoint
        learn("writer", "server")
        for key, server_key, reason in [
            ("reader", "server", "read-only"),
            ("stranger", "server", "not among the daemon's allowed client keys"),
            ("writer", "stranger", "is not this daemon's"),
            (None, None, "requires keys"),
        ]:
            with pytest.raises(errors.ForbiddenError, match=reason):
                learn(key, server_key)
        # In a cluster, one daemon that turns the client away does not stop the others.
        mixed = Client([endpoint, served.endpoint], timeout=60)
        assert all(mixed.predict_one({}) is None for _ in range(500))
    with pytest.raises(InputError, match="holds no secret key"):
        Client(endpoint, key=public["writer"], server_key=public["server"])
