"""Rows for a daemon, and what it uses."""

import threading
from contextlib import contextmanager

import numpy as np
import psutil

from sdstream_client import Client

MB = 1e6


def stream(n_rows, seed=0, n_features=10):
    """Rows whose class depends on a few of the features, with noise."""
    rng = np.random.default_rng(seed)
    X = rng.random((n_rows, n_features))
    return X, (X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(0, 0.1, n_rows) > 0.75).astype(int)


def memory(daemon):
    return psutil.Process(daemon.pid).memory_info().rss


def disk(daemon):
    total = 0
    for path in daemon.state_dir.rglob("*"):
        try:
            total += path.stat().st_size
        except FileNotFoundError:  # a snapshot that has just been replaced
            continue
    return total


@contextmanager
def sampled(measure, seconds=0.05):
    """A list that a thread fills with `measure()` for as long as the block runs."""
    samples, done = [measure()], threading.Event()

    def sample():
        while not done.wait(seconds):
            samples.append(measure())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def in_stages(daemon, n_stages, stage):
    """The peak memory and disk of each stage."""
    peaks = []
    for number in range(n_stages):
        with sampled(lambda: (memory(daemon), disk(daemon))) as samples:
            stage(number)
        peaks.append([max(column) for column in zip(*samples, strict=True)])
    return list(zip(*peaks, strict=True))


def learned_rows(daemon, n_stages, n_rows):
    with Client(daemon.endpoint) as client:
        return in_stages(daemon, n_stages, lambda seed: client.learn_many(*stream(n_rows, seed)))


def waiting_rows(daemon, n_stages, n_rows):
    X, y = stream(n_rows)
    with Client(daemon.endpoint) as client:
        client.learn_many(X[:1000], y[:1000])

        def stage(number):
            client.predict_many(X, ids=range(number * n_rows, (number + 1) * n_rows))

        peaks = in_stages(daemon, n_stages, stage)
        assert client.stats()["rows_waiting"] == n_stages * n_rows
    return peaks
