"""The neighbour rules' speed, beside river's and scikit-learn's."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from river import neighbors
from sklearn.neighbors import KNeighborsClassifier

import sdstream
from benchmarks.pages import machine, markdown_table
from benchmarks.papers.common import best_time, paragraphs, verdict
from benchmarks.papers.devroye import RULES

TIMED_ROWS = 500


def _table(n: int, d: int) -> tuple[Any, Any]:
    X = np.random.default_rng(d).normal(size=(n, d))
    return X, X[:, 0] + X[:, 1] > 0


def _rows_per_second(model: Any, held: int) -> float:
    """Predicting and then learning each row, once the model is full."""
    X, y = _table(held + 3 * TIMED_ROWS, 10)
    stream: Iterator[Any] = zip((dict(enumerate(x)) for x in X.tolist()), y.tolist(), strict=True)
    for x, label in itertools.islice(stream, held):
        model.learn_one(x, label)
    stream = iter(list(stream))

    def run() -> None:
        for x, label in itertools.islice(stream, TIMED_ROWS):
            model.predict_one(x)
            model.learn_one(x, label)

    return TIMED_ROWS / best_time(run)


def _row_by_row() -> str:
    river = _rows_per_second(neighbors.KNNClassifier(), 1_000)
    speeds = {
        kind: [_rows_per_second(sdstream.create(kind, max_rows=n), n) for n in (1_000, 20_000)]
        for kind in RULES
        if kind != "registered-nn"
    }
    rows = [["river's `KNNClassifier()`", f"{river:,.0f}", ""]]
    rows += [
        [f"`{kind}`", *(f"{s:,.0f} ({s / river:.0f}x)" for s in pair)]
        for kind, pair in speeds.items()
    ]
    return paragraphs(
        markdown_table(["Rows per second", "1,000 rows held", "20,000 rows held"], rows),
        verdict(
            min(speeds["sequential-nn"]) >= 10 * river, "`sequential-nn` at 10 times river's rate"
        ),
    )


def _in_batches() -> str:
    rows, slowest = [], np.inf
    for (n, d), k in itertools.product(
        ((1_000, 10), (20_000, 10), (7_000, 256), (20_000, 500)), (5, 100)
    ):
        X, y = _table(n + 1_000, d)
        ours, theirs = sdstream.KNNClassifier(k), KNeighborsClassifier(k, algorithm="brute")
        ours.learn_many(X[:n], y[:n])
        theirs.fit(X[:n], y[:n])
        a, b = (best_time(partial(f, X[n:])) * 1e3 for f in (ours.predict_many, theirs.predict))
        rows.append([f"{n:,} by {d}", str(k), f"{a:.1f}", f"{b:.1f}", f"{b / a:.1f}x"])
        slowest = min(slowest, b / a)
    header = ["µs per row of a batch", "k", "`KNNClassifier`", "scikit-learn, brute force", "Ratio"]
    return paragraphs(
        markdown_table(header, rows), verdict(slowest >= 1, "at least as fast at every size")
    )


def report(folder: Path) -> str:
    return paragraphs(f"Measured on {machine()}.", _row_by_row(), _in_batches())
