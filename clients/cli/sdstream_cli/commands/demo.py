"""`sdstream demo`: a real daemon learns a real stream, in a folder that is then removed."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from sdstream_cli.failures import FAILED, Failure

if TYPE_CHECKING:
    from sdstream_client import Client

STEPS = (100, 300, 1_000, 3_000, 10_000, 20_000, 30_000, 40_000)
TIMED_ROWS = 1_000

INTRODUCTION = """\
The Statlog Shuttle data, from NASA by way of river: {rows:,} readings of 9 sensors, of which
{share:.1%} are anomalies. The daemon predicts each row, then stores and learns it.
"""
NEXT_STEPS = """
To run your own daemon:

    {program} serve

and to call it from Python:

    from sdstream_client import Client

    with Client() as client:
        client.learn_one({{"amount": 12.5, "country": "FR"}}, "ok")
        client.predict_one({{"amount": 9.0, "country": "FR"}})

To score a file of yours:

    {program} evaluate FILE --target COLUMN"""


@click.command()
def command() -> None:
    """Start a daemon, stream a data set through it, and show how it does."""
    with _daemon() as client:
        from river.datasets import Shuttle

        dataset: Any = Shuttle()
        rows, labels = [], []
        for x, y in dataset:
            rows.append(x)
            labels.append("anomaly" if y else "normal")
        click.echo(INTRODUCTION.format(rows=len(rows), share=labels.count("anomaly") / len(rows)))
        _stream(client, rows, labels)
        _ask(client, rows[-TIMED_ROWS:])
    program = "sdstream" if sys.argv[0].endswith(".py") else sys.argv[0]
    click.echo(NEXT_STEPS.format(program=program))


@contextmanager
def _daemon() -> Iterator[Client]:
    from sdstream_client import Client, NoDaemonError, ReplyTimeoutError

    with tempfile.TemporaryDirectory(prefix="sdstream-") as folder:
        endpoint = f"ipc://{folder}/socket"
        serve = ["serve", "--bind", endpoint, "--state-dir", f"{folder}/state"]
        click.echo("Starting a daemon.")
        # The settings of the user's own daemon are not for this one.
        plain = {name: v for name, v in os.environ.items() if not name.startswith("SDSTREAM_")}
        with subprocess.Popen([sys.executable, "-m", "sdstream_cli", *serve], env=plain) as daemon:
            try:
                while True:
                    try:
                        Client(endpoint, timeout=0.5).hello()
                        break
                    except (NoDaemonError, ReplyTimeoutError):
                        if daemon.poll() is not None:
                            raise Failure("the daemon did not start", FAILED) from None
                with Client(endpoint) as client:
                    yield client
            finally:
                daemon.terminate()


def _stream(client: Client, rows: list[Any], labels: list[str]) -> None:
    click.echo(f"{'rows':>8}  {'accuracy':>8}  {'anomalies found':>15}  {'rows a second':>13}")
    right = found = seconds = 0.0
    for start, stop in zip((0, *STEPS), (*STEPS, len(rows)), strict=True):
        began = time.perf_counter()
        answers = client.predict_then_learn_many(rows[start:stop], labels[start:stop])
        seconds += time.perf_counter() - began
        hits = answers[answers == labels[start:stop]]
        right += len(hits)
        found += (hits == "anomaly").sum()
        recall = found / labels[:stop].count("anomaly")
        click.echo(f"{stop:>8,}  {right / stop:>8.2%}  {recall:>15.1%}  {stop / seconds:>13,.0f}")


def _ask(client: Client, rows: list[Any]) -> None:
    times = []
    for x in rows:
        began = time.perf_counter()
        client.predict_one(x)
        times.append(time.perf_counter() - began)
    click.echo(f"\nOne prediction takes {statistics.median(times) * 1e6:.0f} µs, there and back.")
