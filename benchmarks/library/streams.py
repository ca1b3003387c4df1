"""A folder's streams, and test-then-train on them."""

import csv
import functools
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

MOST_ROWS = 50_000
LEAST_PROBABILITY = 1e-6  # in the log loss; also the cost of no answer


@dataclass
class Stream:
    name: str
    X: pd.DataFrame
    y: pd.Series

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        """Without their missing values, which is how river's models take them."""
        return [{k: v for k, v in x.items() if v == v} for x in self.X.to_dict("records")]

    @property
    def texts(self) -> list[str]:
        return list(self.X.select_dtypes(exclude=["number", "bool"]))


def load(folder: Path, name: str, most: int | None = MOST_ROWS, shuffle: bool = False) -> Stream:
    path = next(folder.glob(f"{name}.csv*"), folder / f"{name}.csv")
    frame = pd.read_csv(path, nrows=most)
    if shuffle:
        frame = frame.sample(frac=1, random_state=0, ignore_index=True)
    return Stream(name, frame.drop(columns="label"), frame["label"])


def settings(folder: Path) -> list[dict[str, str]]:
    """The streams and delays of the folder's peers.tsv, or else every stream with no delay."""
    if (folder / "peers.tsv").exists():
        return list(csv.DictReader((folder / "peers.tsv").read_text().splitlines(), delimiter="\t"))
    paths = (p for p in sorted(folder.glob("*.csv*")) if "label" in pd.read_csv(p, nrows=0))
    return [{"stream": path.name.partition(".csv")[0], "delay": "0"} for path in paths]


@dataclass
class Run:
    hits: np.ndarray
    losses: np.ndarray
    rate: float  # rows a second

    @property
    def accuracy(self) -> float:
        return 100 * float(self.hits.mean())


def prequential(model: Any, stream: Stream, delay: int = 0, seconds: float = math.inf) -> Run:
    """Predict row i, then learn row i - delay. A model that runs out of time is cut short."""
    rows, labels, hits, given = stream.rows, stream.y.tolist(), [], []
    # Only sdstream can be told that a row's label will come later.
    observe = getattr(model, "observe_one", None) if delay else None
    rows, began = list(rows), time.perf_counter()
    for i, (x, y) in enumerate(zip(rows, labels, strict=True)):
        if observe:
            rows[i] = x = observe(x)
        proba = model.predict_proba_one(x)
        hits.append(bool(proba) and max(proba, key=proba.get) == y)
        given.append(proba.get(y, 0.0))
        if i >= delay:
            model.learn_one(rows[i - delay], labels[i - delay])
        if i % 500 == 0 and time.perf_counter() - began > seconds:
            break
    rate = len(hits) / (time.perf_counter() - began)
    return Run(np.array(hits), -np.log(np.nan_to_num(given).clip(LEAST_PROBABILITY)), rate)


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    """Wall seconds, and processor seconds over all threads."""
    wall, processor = time.perf_counter(), time.process_time()
    work(*arguments)
    return time.perf_counter() - wall, time.process_time() - processor


def row_by_row(model: Any, rows: list[Any], labels: list[Any]) -> list[Any]:
    predicted = []
    for x, y in zip(rows, labels, strict=True):
        predicted.append(model.predict_one(x))
        model.learn_one(x, y)
    return predicted


def geometric_mean(values: Iterable[float]) -> float:
    return float(np.exp(np.log(list(values)).mean()))
