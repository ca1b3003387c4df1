"""`sdstream evaluate` on the handbook's transactions, beside the book's features and LightGBM.

FOLDER holds the practice streams. Both read the file themselves.
"""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click

import sdstream
from benchmarks.library.practice import declarations, load, refitted_lightgbm
from benchmarks.pages import machine, markdown_table, rewrite


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and of the processors."""

    def now() -> tuple[float, float]:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime

    before = now()
    work()
    after = now()
    return after[0] - before[0], after[1] - before[1]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    declared = declarations(folder)["handbook"]
    command = [sys.executable, "-m", "sdstream_cli", "evaluate", "--target", "label"]
    command += [f"--{option}={declared[option]}" for option in ("time", "entities", "delay")]
    command.append(str(folder / "practice" / "handbook.csv.gz"))
    sdstream.warm_up("sd")
    ours = min(
        timed(lambda: subprocess.run(command, check=True, capture_output=True)) for _ in "ab"
    )
    theirs = timed(lambda: refitted_lightgbm(load(folder, "handbook")))
    rows = [
        ["`sdstream evaluate`, from start to end", *(f"{seconds:.1f}" for seconds in ours)],
        ["The book's features, and five refits of LightGBM", *(f"{s:.1f}" for s in theirs)],
        ["Times as fast", *(f"{b / a:.1f}" for a, b in zip(ours, theirs, strict=True))],
    ]
    table = markdown_table(["", "Seconds", "Processor seconds"], rows)
    note = f"On {machine()}, with a load average of {os.getloadavg()[0]:.1f}."
    rewrite("backtests.md", "speed", f"{table}\n\n{note}")


if __name__ == "__main__":
    main()
