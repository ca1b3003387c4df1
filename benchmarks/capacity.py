"""What a daemon's work costs in processor time, and what follows for a cluster."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import psutil

from benchmarks.pages import machine, markdown_table
from sdstream_client import Client
from tests.daemons import Daemon

CALLS = 5_000
COPIES = 40
NODES = (1, 2, 10, 100)
NODE_BYTES = 16e9
MOST_MODELS = 10_000

SUMMARY = """\
Measured on {machine} with elec2, a default model and loopback TCP without keys.
The model takes {memory:.1f} MB in a daemon, and its file {file:.1f} MB.

The next table is a **projection** from those costs. Nothing above two nodes was run. It assumes one
core for each daemon, one replica of each writer, {node:.0f} GB a node for models, and load spread
evenly over many models. Each column is a limit for that work alone.

{projection}

**One daemon stops being enough** at any figure of the first line; plan for half of it, to leave
room for bursts. More nodes never speed up one model's learning, since it has one writer, but each
replica adds the first line's predictions to that model. A replica learns its writer's rows
again from the log, so the time that they take is not free for its predictions."""


def capacity(X: pd.DataFrame, y: pd.Series, scratch: Path) -> str:
    rows, labels, ids = X.to_dict("records"), y.tolist(), itertools.count()
    with Daemon(scratch / "capacity", bind="tcp://127.0.0.1:*") as daemon:
        client, process = Client(daemon.endpoint), psutil.Process(daemon.pid)

        def cost(work: Callable[[int], Any], times: int, units: int = 1) -> float:
            before = sum(process.cpu_times()[:2])
            for i in range(times):
                work(i)
            return float(sum(process.cpu_times()[:2]) - before) / times / units

        costs = {
            "A row of `learn_many`": cost(lambda _: client.learn_many(X, y), 3, len(X)),
            "`learn_one`": cost(lambda i: client.learn_one(rows[i], labels[i]), CALLS),
            "A row of `predict_many`": cost(lambda _: client.predict_many(X), 5, len(X)),
            "`predict_one`": cost(lambda i: client.predict_one(rows[i]), 4 * CALLS),
            "`predict_one(x, id=…)`": cost(
                lambda i: client.predict_one(rows[i], id=next(ids)), CALLS
            ),
            "Exporting a model": cost(lambda _: client.export_model(), COPIES),
        }
        file, before = client.export_model(), process.memory_info().rss
        costs["Importing it"] = cost(lambda i: client.for_model(str(i)).import_model(file), COPIES)
        memory = (process.memory_info().rss - before) / COPIES
    learned, _, batched, single, kept, *_ = (1 / c for c in costs.values())
    projection = []
    for n in NODES:
        copies = min(n, 2)
        models = min(MOST_MODELS, NODE_BYTES / copies / memory)
        per_node = [learned, single * copies, batched * copies, kept, models]
        projection.append([str(n), *(f"{float(f'{n * each:.2g}'):,.0f}" for each in per_node)])
    header = ["Nodes", "Rows learned/s", "Predictions/s", "In batches", "With an id", "Models"]
    measured = [[work, f"{c * 1e6:,.1f}", f"{1 / c:,.0f}"] for work, c in costs.items()]
    summary = SUMMARY.format(
        machine=machine(),
        memory=memory / 1e6,
        file=len(file) / 1e6,
        node=NODE_BYTES / 1e9,
        projection=markdown_table(header, projection),
    )
    table = markdown_table(["Work", "Daemon's processor time, µs", "A second, a core"], measured)
    return f"{table}\n\n{summary}"
