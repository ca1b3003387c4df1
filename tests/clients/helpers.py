from contextlib import contextmanager

import numpy as np
import psutil

from tests.daemons import eventually


def stream(n_rows, seed=0, n_features=4):
    """A numeric array and labels that a model can learn."""
    X = np.random.default_rng(seed).random((n_rows, n_features))
    return X, np.where(X[:, 0] + X[:, 1] > 1, "high", "low")


def rows_of(X):
    return [dict(enumerate(row)) for row in X.tolist()]


@contextmanager
def frozen(daemon):
    process = psutil.Process(daemon.pid)
    process.suspend()
    try:
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()
