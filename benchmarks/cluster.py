"""Rewrites the figures of docs/cluster.md: python -m benchmarks.cluster FOLDER_OF_STREAMS [PART...]

The parts that start Ray run again inside a network namespace that has only loopback.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil

import sdstream
from benchmarks.capacity import capacity
from benchmarks.pages import machine, markdown_table, rewrite
from benchmarks.serving import load
from sdstream_cli import training
from sdstream_cli.files.options import FileOptions
from tests.cluster.faults import Serving, survive
from tests.ray_nodes import ROOT, Nodes, is_isolated, isolated

COPIES = 6
DRIFT_STREAMS = {"covtype_shuffled": "none", "sine": "sudden", "rbf": "steady", "elec2": "real"}
DRIFT_SHARDS = (4, 16)
TRAINED, AHEAD = 31_000, 2_000


def faults(nodes: Nodes, scratch: Path) -> str:
    serving = Serving(nodes, scratch)
    serving.start()
    rows, waits = survive(serving)
    nodes.run("cluster", "stop")
    lines = [[name, f"{w:.1f} s", f"{p * 1000:,.0f} ms"] for name, (w, p) in waits.items()]
    header = ["Killed", "Longest wait for a write", "Longest wait for a prediction"]
    return (
        f"{markdown_table(header, lines)}\n\nNo call failed. Each of the {rows:,} acknowledged "
        "rows was there once: writers and replicas\nanswered exactly as models fed the same rows "
        f"in one process. Measured on {machine()}."
    )


def backfill(nodes: Nodes, folder: Path, scratch: Path) -> str:
    files = [shutil.copy(folder / "covtype.csv.gz", scratch / f"{n}.csv.gz") for n in range(COPIES)]
    (scratch / "tiny.csv").write_text("a,label\n1,x\n")
    common = ["--target=label", f"--output={scratch / 'model'}", "--set=background=false", "--json"]
    here = [sys.executable, "-m", "sdstream_cli", "train", *files, *common]
    on_ray = [*here, "--ray", nodes.address]
    fixed = json.loads(nodes.run("train", scratch / "tiny.csv", *common))["seconds"]
    runs = {"One process": _train(here), "Ray, 2 workers": _train([*on_ray, "--shards=2"])}
    (rows, alone, _), (ray_rows, _, _) = runs.values()
    assert ray_rows == rows
    lines = [
        [name, f"{wall:.1f}", f"{used:.1f}", f"{rows / wall:,.0f}", f"{alone / wall:.2f}"]
        for name, (_, wall, used) in runs.items()
    ]
    header = ["", "Seconds", "Processor seconds", "Rows a second", "Times one process's speed"]
    return (
        f"{markdown_table(header, lines)}\n\nThe files are {COPIES} copies of covtype, "
        f"{rows:,} rows in all, learned with `background=false`.\n"
        f"The times include reading and merging, and on Ray {fixed:.1f} s that a file of one row "
        "takes too.\nProcessor seconds count every process, Ray's own included.\n"
        f"Both nodes shared {machine()}, with a load average of {os.getloadavg()[0]:.1f}."
    )


def _train(command: list[Any]) -> tuple[int, float, float]:
    """Rows, seconds, and the processor seconds of all that runs in this namespace."""

    def used() -> dict[int, float]:
        return {p.pid: sum(p.info["cpu_times"][:2]) for p in psutil.process_iter(["cpu_times"])}

    before, after = used(), {}
    with subprocess.Popen(command, stdout=subprocess.PIPE) as train:
        while train.poll() is None:  # Ray's workers come and go, and take their counts with them
            after |= used()
            time.sleep(0.5)
        result = json.loads(train.communicate()[0])
    seconds = sum(total - before.get(pid, 0) for pid, total in after.items())
    return result["rows"], result["seconds"], seconds


def drift(folder: Path, scratch: Path) -> str:
    """The shards are dealt and merged as on Ray, but in this process."""
    lines = []
    for name, kind in DRIFT_STREAMS.items():
        X, y = load(folder, name)
        path = scratch / "past.parquet"
        X.assign(label=y)[:TRAINED].to_parquet(path)
        options, ahead = FileOptions(target="label"), slice(TRAINED, TRAINED + AHEAD)
        models = [training.train_here([str(path)], options, "sd", {"seed": 1})]
        for n in DRIFT_SHARDS:
            pieces = list(training.read_pieces(options, training.Vocabulary(), n, str(path)))
            files = [training.learn_shard({"seed": 1}, n, i, pieces) for i in range(n)]
            models.append(sdstream.merge([sdstream.loads(file) for file in files]))
        answers = [model.predict_then_learn_many(X[ahead], y[ahead]) for model in models]
        lines.append([name, kind, *(f"{np.mean(a == y[ahead]):.1%}" for a in answers)])
    header = ["Stream", "Drift", "One model", *(f"{n} shards" for n in DRIFT_SHARDS)]
    return (
        f"{markdown_table(header, lines)}\n\nEach model was built from the first {TRAINED:,} rows, "
        f"then scored test-then-train on the next {AHEAD:,}.\n"
        "The last change in sine is at row 30,000."
    )


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("parts", nargs=-1, type=click.Choice(["backfill", "faults", "drift", "capacity"]))
def main(folder: Path, parts: tuple[str, ...]) -> None:
    sdstream.warm_up("sd")
    wanted = set(parts or ("backfill", "faults", "drift", "capacity"))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if "drift" in wanted:
            rewrite("cluster.md", "drift", drift(folder, scratch))
        if "capacity" in wanted:
            rewrite("cluster.md", "capacity", capacity(*load(folder, "elec2"), scratch))
        if not (on_ray := wanted & {"backfill", "faults"}):
            return
        if not is_isolated():
            again = [sys.executable, "-m", "benchmarks.cluster", str(folder), *on_ray]
            sys.exit(subprocess.run(isolated(*again), cwd=ROOT).returncode)
        nodes = Nodes()
        if "backfill" in wanted:
            rewrite("cluster.md", "backfill", backfill(nodes, folder, scratch))
        if "faults" in wanted:
            rewrite("cluster.md", "faults", faults(nodes, scratch))


if __name__ == "__main__":
    main()
