"""What the trials share."""

import threading
import time
from contextlib import contextmanager

import numpy as np
import psutil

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


def timed(call, *args, **kwargs):
    began = time.perf_counter()
    call(*args, **kwargs)
    return time.perf_counter() - began


def milliseconds(seconds):
    p50, p99, worst = np.quantile(seconds, [0.5, 0.99, 1]) * 1000
    return (
        f"{p50:.2f} ms at the median, {p99:.1f} ms at the 99th percentile, {worst:.0f} ms at worst"
    )
