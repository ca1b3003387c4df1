"""Rewrites a table of docs/benchmarks.md: python -m benchmarks.serving FOLDER_OF_STREAMS"""

import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import sdstream
from benchmarks.bare_servers import bare_server
from benchmarks.pages import rewrite
from sdstream import SDClassifier
from sdstream_client import Client
from tests.daemons import Daemon

STREAMS = ("elec2", "insects", "covtype", "letter")
MOST_ROWS = 50_000
TURNS, CALLS = 20, 200
REPEATS = 2
FOREST_BATCH = 1_000
SLOW_ROWS = 4_000  # for the forest, and for learning one row a call
BATCH_TARGET = 0.8

METHOD = """\
The daemon has its default settings and an ipc socket. Round trips send rows of elec2 to a model
that has learned it, and the peers take turns with it every {calls} calls. The bare servers are a
plain `recv` and `send` loop with msgpack; the one that syncs appends each request to a file on the
same disk. Rates are geometric means over {streams} (at most {rows:,} rows each),
from a new model; sdstream's are the best of {repeats} runs, and the forest learns the first
{slow:,} rows only. By default the daemon also predicts each row before learning it, to keep its
scores, and the peers do not.

Through `Client`, elec2 gave exactly the in-process model's answers: the probabilities of its first
{slow:,} rows one at a time, and the labels of all {checked:,} as one batch."""


def load(folder: Path, name: str) -> tuple[pd.DataFrame, pd.Series]:
    frame = pd.read_csv(folder / f"{name}.csv.gz", nrows=MOST_ROWS)
    return frame.drop(columns="label"), frame["label"]


def seconds(work: Callable[..., Any], *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def round_trips(rows: list[Any], *calls: Callable[[Any], Any]) -> list[float]:
    """Each call's median. They take turns, so that a change in the machine's load hits all."""
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(TURNS):
        for call, own in zip(calls, times, strict=True):
            own += [seconds(call, x) for x in rows[turn * CALLS : (turn + 1) * CALLS]]
    return [statistics.median(own) for own in times]


def learning_rates(client: Client, X: pd.DataFrame, y: pd.Series, scratch: Path) -> list[float]:
    """Rows a second: served, served without scores, in the process, and by the served forest."""

    def served(score: bool) -> float:
        client.create_model(score=score)
        taken = seconds(client.learn_many, X, y)
        client.drop_model()
        return taken

    runs = [
        (served(True), served(False), seconds(SDClassifier(seed=1).learn_many, X, y))
        for _ in range(REPEATS)
    ]
    pairs = _first_rows(X, y)
    with bare_server("forest", scratch) as call:
        starts = range(0, len(pairs), FOREST_BATCH)
        forest = sum(seconds(call, pairs[start : start + FOREST_BATCH]) for start in starts)
    return [*(len(X) / np.min(runs, axis=0)), len(pairs) / forest]


def _first_rows(X: pd.DataFrame, y: pd.Series) -> list[tuple[Any, Any]]:
    return list(zip(X[:SLOW_ROWS].to_dict("records"), y[:SLOW_ROWS].tolist(), strict=True))


def check_exactness(client: Client, X: pd.DataFrame, y: pd.Series) -> None:
    """Leaves the client's model having learned the stream."""
    local = SDClassifier(seed=1)
    client.create_model()
    for number, (x, label) in enumerate(_first_rows(X, y)):
        if client.predict_proba_one(x) != local.predict_proba_one(x):
            raise AssertionError(f"row {number} got other probabilities through the client")
        client.learn_one(x, label)
        local.learn_one(x, label)
    client.learn_many(X[SLOW_ROWS:], y[SLOW_ROWS:])
    labels = SDClassifier(seed=1).predict_then_learn_many(X, y).tolist()
    if client.for_model("batch").predict_then_learn_many(X, y).tolist() != labels:
        raise AssertionError("a batch got other labels through the client")


def report(folder: Path) -> str:
    """The table and its method, in Markdown."""
    sdstream.warm_up("sd")
    X, y = load(folder, "elec2")
    rows, ids = X.to_dict("records"), itertools.count()
    with tempfile.TemporaryDirectory() as name, Daemon(name, "--seed", "1") as daemon:
        scratch, client = Path(name), Client(daemon.endpoint, "elec2")
        check_exactness(client, X, y)
        with bare_server("echo", scratch) as echo, bare_server("sync", scratch) as syncing:
            plain, bare = round_trips(rows, client.predict_one, echo)
            kept, synced = round_trips(rows, lambda x: client.predict_one(x, id=next(ids)), syncing)
        rates = functools.partial(learning_rates, client.for_model("rates"), scratch=scratch)
        by_stream = [rates(*load(folder, stream)) for stream in STREAMS]
    served, unscored, local, forest = map(statistics.geometric_mean, zip(*by_stream, strict=True))
    in_process, served_forest = "in-process `learn_many`", "river's forest behind a bare loop"
    lines = [
        _time_line("`Client.predict_one`", plain, "a bare echo", bare, 1.5),
        _time_line("`Client.predict_one(x, id=…)`", kept, "an echo that syncs", synced, 2),
        _rate_line("`Client.learn_many`, durable", served, in_process, local, BATCH_TARGET),
        _rate_line("the same, with `score=False`", unscored, in_process, local, BATCH_TARGET),
        _rate_line("`Client.learn_many`, durable", served, served_forest, forest, 10),
    ]
    method = METHOD.format(
        calls=CALLS,
        streams=", ".join(STREAMS),
        rows=MOST_ROWS,
        repeats=REPEATS,
        slow=SLOW_ROWS,
        checked=len(X),
    )
    header = ["| What | sdstream | Against | Peer | Ratio | Target |", "|---|--:|---|--:|--:|---|"]
    return "\n".join([*header, *lines, "", method])


def _time_line(what: str, ours: float, peer: str, theirs: float, most: float) -> str:
    goal = f"at most {most}: {'met' if ours <= most * theirs else 'missed'}"
    figures = f"{ours * 1e6:,.0f} µs | {peer} | {theirs * 1e6:,.0f} µs | {ours / theirs:.2f}"
    return f"| {what}, median | {figures} | {goal} |"


def _rate_line(what: str, ours: float, peer: str, theirs: float, least: float) -> str:
    goal = f"at least {least}: {'met' if ours >= least * theirs else 'missed'}"
    figures = f"{ours:,.0f} rows/s | {peer} | {theirs:,.0f} rows/s | {ours / theirs:.2f}"
    return f"| {what} | {figures} | {goal} |"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    rewrite("benchmarks.md", "serving", report(folder))


if __name__ == "__main__":
    main()
