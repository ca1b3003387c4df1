"""How long a scrape of a real daemon takes, with many small models."""

import os
import re
import tempfile
import time
import urllib.request
from pathlib import Path

import click
import numpy as np
import psutil

from benchmarks.pages import machine, markdown_table, rewrite
from sdstream_client import Client
from tests.daemons import Daemon

ROWS = 300
SCRAPES = 3


@click.command(help=__doc__)
@click.option("--models", default=2_000, show_default=True)
def main(models: int) -> None:
    X = np.random.default_rng(0).normal(size=(ROWS, 6))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    flags = "--metrics", "127.0.0.1:0", "--max-models", models + 1
    with tempfile.TemporaryDirectory() as folder, Daemon(Path(folder), *flags) as daemon:
        url, lines, made = re.findall(r"metrics at (\S+)", daemon.log())[0], [], 0
        with Client(daemon.endpoint, timeout=120) as client:
            for n_models in models // 10, models:
                for number in range(made, made := n_models):
                    model = client.for_model(f"shop-{number}")
                    model.create_model(settings={"size": "small"})
                    model.learn_many(X, X[:, 0] > 1)
                process, times = psutil.Process(daemon.pid), []
                for _ in range(SCRAPES):
                    began, busy = time.perf_counter(), sum(process.cpu_times()[:2])
                    page = opener.open(url).read()
                    times.append((time.perf_counter() - began, sum(process.cpu_times()[:2]) - busy))
                lines.append([f"{n_models:,}", f"{len(page) / 1e6:.1f}", f"{min(times)[0]:.2f}"])
                click.echo(times, err=True)
    table = markdown_table(["Models", "MB on the page", "Seconds for a scrape"], lines)
    note = f"From `python -m benchmarks.scrape --models {models}`, on {machine()}"
    load = f"with a load average of {os.getloadavg()[0]:.1f}"
    rewrite("monitoring.md", "scrape", f"{table}\n\n{note}, {load}.")


if __name__ == "__main__":
    main()
