"""Times the commands on covtype, and rewrites the figures in docs/commands.md.

Usage: python -m benchmarks.commands FOLDER, where FOLDER holds covtype.csv.gz.
"""

import gzip
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import polars as pl

import sdstream
from benchmarks.pages import machine, markdown_table, rewrite
from sdstream.inputs.batches import read_batch, read_labels
from sdstream_cli.files.datafile import open_file
from sdstream_cli.files.options import FileOptions
from tests.daemons import Daemon

REPEATS = 2
SHARES = (0.25, 1, 3)  # of covtype, to see whether memory follows the file
JSON_ROWS = 50_000
# A child inherits its parent's peak memory, so each command reports its own.
COMMAND = """
import atexit, sys
from sdstream_cli.main import main
atexit.register(lambda: sys.stderr.write(open("/proc/self/status").read()))
main()
"""


def seconds(work: Callable[[], object], repeats: int = REPEATS) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def command(*words: object) -> float:
    """Run sdstream in a new process, and return its peak memory in MB."""
    line = [sys.executable, "-c", COMMAND, *map(str, words)]
    done = subprocess.run(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
    return int(done.stderr.split(b"VmHWM:")[1].split()[0]) * 1024 / 1e6


def read(path: Path) -> int:
    with open_file(str(path), FileOptions("label")) as file:
        return sum(map(len, file.chunks()))


def speeds(path: Path, frame: pd.DataFrame, scratch: Path) -> list[list[str]]:
    table, labels = read_batch(frame.drop(columns="label")), read_labels(frame["label"], len(frame))
    model = scratch / "model.sd"
    pair = (
        lambda: sdstream.create(seed=1).learn_batch(table, labels, predict=True),
        lambda: command("evaluate", path, "-t", "label", "--save", model),
    )
    # In turns, so that both meet the same load on the machine.
    turns = [[seconds(work, 1) for work in pair] for _ in range(REPEATS)]
    alone, evaluate = map(min, zip(*turns, strict=True))
    times = {
        "The model alone, on rows already in memory": alone,
        "`evaluate`": evaluate,
        "`predict --model-file`": seconds(lambda: command("predict", path, "--model-file", model)),
    }
    with Daemon(scratch) as daemon:
        to = ("--endpoint", daemon.endpoint)
        times["`learn`"] = seconds(lambda: command("learn", path, "-t", "label", *to))
        times["`predict`"] = seconds(lambda: command("predict", path, *to))
    return [[name, f"{t:.1f}", f"{t / alone:.2f}"] for name, t in times.items()]


def readers(path: Path, frame: pd.DataFrame, scratch: Path) -> list[list[str]]:
    parquet, lines = scratch / "rows.parquet", scratch / "rows.jsonl"
    frame.to_parquet(parquet)
    frame[:JSON_ROWS].to_json(lines, orient="records", lines=True)

    def rates(name: str, file: Path, *peers: Callable[[Path], object]) -> list[str]:
        rows = JSON_ROWS if file is lines else len(frame)
        times = (seconds(lambda reader=reader: reader(file)) for reader in (read, *peers))
        return [name, *(f"{rows / t / 1000:,.0f}" for t in times)]

    return [
        rates("CSV, gzip", path, pd.read_csv, pl.read_csv),
        rates("Parquet", parquet, pd.read_parquet, pl.read_parquet),
        rates("JSON Lines", lines, lambda file: pd.read_json(file, lines=True), pl.read_ndjson),
    ]


def memories(path: Path, scratch: Path) -> list[list[str]]:
    header, *lines = gzip.decompress(path.read_bytes()).splitlines(keepends=True)
    rows = []
    for share in SHARES:
        chosen = (lines * max(SHARES))[: int(share * len(lines))]
        (scratch / "rows.csv").write_bytes(b"".join([header, *chosen]))
        peak = command("evaluate", scratch / "rows.csv", "-t", "label")
        rows.append([f"{len(chosen):,}", f"{peak:.0f}"])
    return rows


def main(folder: str) -> None:
    path = Path(folder, "covtype.csv.gz")
    frame = pd.read_csv(path)
    sdstream.warm_up("sd")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["XDG_STATE_HOME"] = name
        parts = [
            f"On {machine()}; `sdstream --help` takes {seconds(lambda: command('-h')):.2f} s.",
            markdown_table(["", "Seconds", "Times the model alone"], speeds(path, frame, scratch)),
            markdown_table(["Rows in the file", "Peak MB of `evaluate`"], memories(path, scratch)),
            markdown_table(
                ["Thousand rows read a second", "sdstream", "pandas", "polars"],
                readers(path, frame, scratch),
            ),
        ]
    parts.append(f"The machine's load average was {os.getloadavg()[1]:.1f}.")
    rewrite("commands.md", "speed", "\n\n".join(parts))


if __name__ == "__main__":
    main(*sys.argv[1:])
