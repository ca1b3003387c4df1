"""Times the commands on covtype, and rewrites the figures in docs/commands.md and docs/files.md.

Usage: python -m benchmarks.commands FOLDER [speed|pipes|memory|formats ...], where FOLDER holds
covtype.csv.gz.
"""

import gzip
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.io.arff import loadarff
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import sdstream
from benchmarks.pages import machine, markdown_table, rewrite
from sdstream.inputs.examples import read_examples
from sdstream_cli.files.datafile import open_file
from sdstream_cli.files.options import FileOptions
from tests.daemons import Daemon

REPEATS = 2
SHARES = (0.25, 1, 3)  # of covtype, to see whether memory follows the file
FORMAT_ROWS = (5_000, 50_000)
PIPE_ROWS = 1_000, 50_000  # one at a time, and all at once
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


def speed(path: Path, scratch: Path) -> str:
    frame, model = pd.read_csv(path), scratch / "model.sd"
    examples = read_examples(frame.drop(columns="label"), frame["label"])
    works = {
        "The model alone": lambda: sdstream.create(seed=1).learn_examples(examples, predict=True),
        "`evaluate`": lambda: command("evaluate", path, "-t", "label", "--save", model),
        "`predict --model-file`": lambda: command("predict", path, "--model-file", model),
    }
    # In turns, so that all meet the same load on the machine.
    turns = [[seconds(work, 1) for work in works.values()] for _ in range(REPEATS)]
    times = dict(zip(works, map(min, zip(*turns, strict=True)), strict=True))
    with Daemon(scratch) as daemon:
        to = ("--endpoint", daemon.endpoint)
        times["`learn`"] = seconds(lambda: command("learn", path, "-t", "label", *to), 1)
        times["`predict`"] = seconds(lambda: command("predict", path, *to), 1)
    rows = [[name, f"{t:.1f}", f"{t / times['The model alone']:.2f}"] for name, t in times.items()]
    return (
        f"{markdown_table(['', 'Seconds', 'Times the model alone'], rows)}\n\n"
        f"On {machine()}, where `sdstream --help` takes {seconds(lambda: command('-h')):.2f} s."
    )


def pipes(path: Path, scratch: Path) -> str:
    singly, together = PIPE_ROWS
    frame = pd.read_csv(path, nrows=singly + together)
    frame[:singly].to_csv(scratch / "first.csv", index=False)
    events = frame.drop(columns="label").reset_index(names="id")
    lines = events.to_json(orient="records", lines=True).encode().splitlines(keepends=True)
    with Daemon(scratch) as daemon:
        to = ("--endpoint", daemon.endpoint)
        command("learn", scratch / "first.csv", "-t", "label", *to)
        words = ["-m", "sdstream_cli", "predict", "-", "--follow", "--id=id", "--remember", *to]
        ends = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, *words], **ends) as process:
            waits = []
            for line in lines[:singly]:
                started = time.perf_counter()
                os.write(process.stdin.fileno(), line)
                assert process.stdout.readline()
                waits.append(1000 * (time.perf_counter() - started))
            started = time.perf_counter()
            assert process.communicate(b"".join(lines[singly:]))[0].count(b"\n") == together
            rate = together / (time.perf_counter() - started)
    median, high = np.percentile(waits[1:], [50, 99])
    return (
        f"A line is answered in {median:.1f} ms at the median and {high:.1f} ms at the 99th "
        f"percentile,\nand a full pipe at {rate:,.0f} lines a second, on {machine()}."
    )


def formats(path: Path, scratch: Path) -> str:
    def write_arff(frame: pd.DataFrame, file: Path) -> None:
        names = "".join(f"@attribute {name} numeric\n" for name in frame)
        file.write_text(f"@relation r\n{names}@data\n{frame.to_csv(header=False, index=False)}")

    def write_libsvm(frame: pd.DataFrame, file: Path) -> None:
        dump_svmlight_file(frame.drop(columns="label"), frame["label"], str(file))

    to_csv, to_json = partial(pd.DataFrame.to_csv, index=False), pd.DataFrame.to_json
    writers_and_peers = {
        "CSV": (to_csv, pd.read_csv),
        "Spaces": (partial(to_csv, sep=" "), partial(pd.read_csv, sep=r"\s+")),
        "JSON Lines": (
            partial(to_json, orient="records", lines=True),
            partial(pd.read_json, lines=True),
        ),
        "JSON array": (partial(to_json, orient="records"), pd.read_json),
        "Parquet": (pd.DataFrame.to_parquet, pd.read_parquet),
        "Workbook": (
            partial(pd.DataFrame.to_excel, index=False, engine="xlsxwriter"),
            partial(pd.read_excel, engine="calamine"),
        ),
        "ARFF": (write_arff, loadarff),
        "LIBSVM": (write_libsvm, load_svmlight_file),
    }
    frame, rows = pd.read_csv(path, nrows=max(FORMAT_ROWS)), []
    for name, (write, peer) in writers_and_peers.items():
        file, cells = scratch / ("rows.xlsx" if name == "Workbook" else "rows"), [name]
        sizes = [n // 5 for n in FORMAT_ROWS] if name == "Workbook" else FORMAT_ROWS
        for n_rows in sizes:
            write(frame[:n_rows], file)
            assert read(file) == n_rows
            own = seconds(partial(read, file))
            cells += [f"{n_rows:,}", f"{n_rows / own / 1000:,.0f}"]
        rows.append([*cells, f"{seconds(partial(peer, file)) / own:.2f}"])
    header = ["Format", *["Rows", "Thousand a second"] * 2, "Times the peer's speed"]
    return f"{markdown_table(header, rows)}\n\nOn {machine()}."


def memory(path: Path, scratch: Path) -> str:
    header, *lines = gzip.decompress(path.read_bytes()).splitlines(keepends=True)
    rows = []
    for share in SHARES:
        chosen = (lines * max(SHARES))[: int(share * len(lines))]
        (scratch / "rows.csv").write_bytes(b"".join([header, *chosen]))
        peak = command("evaluate", scratch / "rows.csv", "-t", "label")
        rows.append([f"{len(chosen):,}", f"{peak:.0f}"])
    return markdown_table(["Rows in the file", "Peak MB of `evaluate`"], rows) + "\n"


def main(folder: str, *chosen: str) -> None:
    sdstream.warm_up("sd")
    for part in (speed, pipes, memory, formats):
        if part.__name__ in chosen or not chosen:
            with tempfile.TemporaryDirectory() as name:
                os.environ["XDG_STATE_HOME"] = name
                text = part(Path(folder, "covtype.csv.gz"), Path(name))
            text += f"\nThe machine's load average was {os.getloadavg()[0]:.1f}."
            rewrite("files.md" if part is formats else "commands.md", part.__name__, text)


if __name__ == "__main__":
    main(*sys.argv[1:])
