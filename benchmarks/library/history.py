"""Measure the entities' history, and rewrite the figures of docs/history.md.

FOLDER holds the practice streams, as for `benchmarks.library.practice`.
"""

import gc
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import psutil
from sklearn.metrics import average_precision_score

import sdstream
from benchmarks.library import practice
from benchmarks.library.practice import DAY, Practice
from benchmarks.pages import machine, markdown_table, rewrite
from sdstream import SDClassifier
from sdstream.persistence import modelfile
from sdstream_client import Client
from tests.daemons import Daemon

MB = 1e6
SPEED_ROWS, SINGLE_ROWS = 60_000, 10_000
BINS = 32


def seconds(work: Callable[[], Any]) -> float:
    """Processor time, the least of three runs."""
    times = []
    for _ in range(3):
        began = time.process_time()
        work()
        times.append(time.process_time() - began)
    return min(times)


def wabbit_lines(stream: Practice) -> list[str]:
    """Codes and text as categories, and numbers in bins."""
    X, codes = stream.X, {*stream.names("entities"), *stream.names("categorical")}
    fields = []
    for j, name in enumerate(X):
        column = X[name]
        if name == stream.declared["time"]:
            fields += [f"hour={hour}" for hour in column.dt.hour], column.dt.day_name().tolist()
            continue
        if name not in codes and column.dtype.kind in "if":
            column = pd.qcut(column, BINS, labels=False, duplicates="drop")
        fields.append([f"{j}={code}" for code in column.factorize()[0]])
    labels = np.where(stream.y == stream.y.iloc[0], 1, -1)
    return [f"{y} | {' '.join(row)}" for y, *row in zip(labels, *fields, strict=True)]


def speed(folder: Path) -> str:
    lines = [
        _speeds(practice.load(folder, n, SPEED_ROWS)) for n in ("handbook", "assistments", "hotels")
    ]
    header = "Stream", "Batch", "History alone", "Vowpal Wabbit", "Ratio", "One event at a time"
    return (
        f"{markdown_table(header, lines)}\n\nMicroseconds of processor time a row, on {machine()}."
    )


def _speeds(stream: Practice) -> list[str]:
    import vowpalwabbit

    texts, X, y = wabbit_lines(stream), stream.X, stream.y
    rows = list(zip(X.to_dict("records"), y.tolist()[:SINGLE_ROWS], strict=False))

    def wabbit() -> None:
        model = vowpalwabbit.Workspace("--loss_function logistic -b 22", quiet=True)
        for line in texts:
            model.predict(line)
            model.learn(line)
        model.finish()

    def one_by_one() -> None:
        model = practice.make_model(stream)
        for x, label in rows:
            event = model.observe_one(x)
            model.predict_proba_one(event)
            model.learn_one(event, label)

    examples = practice.read_examples(X, y)
    batch = seconds(lambda: practice.make_model(stream).predict_then_learn_many(X, y)) / len(y)
    alone = seconds(lambda: practice.make_model(stream).history.backfill(examples)) / len(y)
    theirs, single = seconds(wabbit) / len(y), seconds(one_by_one) / len(rows)
    cells = [f"{figure * 1e6:.1f}" for figure in (batch, alone, theirs, single)]
    return [stream.name, *cells[:3], f"{theirs / batch:.1f}×", cells[3]]


def memory(folder: Path) -> str:
    """A million cards, each seen once and learned."""
    process, rng, step = psutil.Process(), np.random.default_rng(0), 20_000
    gc.collect()
    before = process.memory_info().rss
    model = SDClassifier(seed=1, entities=["card"], time="time")
    for start in range(0, 1_000_000, step):
        numbers = np.arange(start, start + step)
        X = pd.DataFrame({"time": numbers, "card": numbers, "amount": rng.lognormal(3, 1, step)})
        model.learn_many(X, rng.random(step) < 0.05)
    gc.collect()
    grown, described = process.memory_info().rss - before, model.describe()

    with tempfile.TemporaryFile() as file:
        began = time.perf_counter()
        state = model.freeze()
        frozen, waits = time.perf_counter() - began, []
        saver = threading.Thread(target=modelfile.dump, args=(state, file))
        saver.start()
        while saver.is_alive():
            began = time.perf_counter()
            model.observe_one({"time": 1e6, "card": int(rng.integers(10**6)), "amount": 9.0})
            waits.append(time.perf_counter() - began)
        size = file.tell()
    return (
        f"A model that has learned {described['entities']:,} cards holds "
        f"{described['memory_bytes'] / MB:.0f} MB, of which the history is "
        f"{model.history.memory_bytes / MB:.0f} MB. Its process grew by {grown / MB:.0f} MB, and "
        f"its file has {size / MB:.0f} MB. Taking its snapshot held the model for "
        f"{frozen * 1e3:.1f} ms. While another thread wrote the file, {len(waits):,} events were "
        f"observed, and the slowest took {max(waits) * 1e3:.1f} ms."
    )


def served(folder: Path) -> str:
    """The handbook's transactions through a daemon, an hour at a time."""
    stream, hour = practice.load(folder, "handbook"), 3_600
    starts = np.flatnonzero(np.diff(stream.seconds // hour, prepend=-1)).tolist()
    arrived, n = stream.arrived, len(stream.y)
    kills, risks, labelled = starts[len(starts) // 4 :: len(starts) // 4][:3], np.zeros(n), 0
    with (
        tempfile.TemporaryDirectory() as place,
        Daemon(place) as daemon,
        Client(daemon.endpoint, timeout=120) as client,
    ):
        client.create_model(settings=practice.make_model(stream, background=True).settings)
        for start, end in zip(starts, [*starts[1:], n], strict=True):
            if start in kills:
                daemon.kill()
                daemon.start()
            due = slice(labelled, labelled := int(arrived[start]))
            client.label_many(range(n)[due], stream.y[due])
            classes, proba = client.predict_batch(stream.X[start:end], ids=range(start, end))
            if 1 in classes:
                risks[start:end] = proba[:, classes.index(1)]
    last = stream.seconds // DAY > stream.seconds[-1] // DAY - 14
    runs = {
        "Backtest": practice.backtest(stream)[1],
        f"Through a daemon, killed {len(kills)} times on the way": risks,
        "Backtest, with the ids as plain categories": practice.backtest(
            stream, entities=[], categorical=stream.names("entities")
        )[1],
    }
    lines = [
        [name, f"{average_precision_score(stream.y[last], scores[last]):.3f}"]
        for name, scores in runs.items()
    ]
    return markdown_table(["", "Average precision"], lines)


SECTIONS = {"memory": memory, "speed": speed, "served": served}


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--only", multiple=True, type=click.Choice(list(SECTIONS)))
def main(folder: Path, only: tuple[str, ...]) -> None:
    sdstream.warm_up("sd")
    for name in only or SECTIONS:
        rewrite("history.md", name, SECTIONS[name](folder))


if __name__ == "__main__":
    main()
