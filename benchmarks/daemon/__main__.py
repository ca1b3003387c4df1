"""Run trials of the daemon, and write their results into docs/operations.md."""

import argparse
import tempfile
import textwrap
import time
from pathlib import Path

from benchmarks.daemon import crashes, crowd, fuzz, growth, isolation, malformed, writes
from benchmarks.pages import rewrite

USUAL = {
    "writes": writes.report,
    "crowd": crowd.report,
    "rows": growth.report_rows,
    "waiting": growth.report_waiting,
}
LONG = {
    "isolation": isolation.report,
    "crashes": crashes.report,
    "malformed": malformed.report,
    "fuzz": fuzz.report,
    "models": growth.report_models,
}


def main():
    trials = USUAL | LONG
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=trials, help="run these trials")
    parser.add_argument("--long", action="store_true", help=f"also run {', '.join(LONG)}")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on each trial's size")
    options = parser.parse_args()
    names = options.only or (trials if options.long else USUAL)
    for name in names:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            text = trials[name](Path(folder), lambda size: max(round(size * options.scale), 1))
        text = text if text.startswith("|") else textwrap.fill(text, 100)
        rewrite("operations.md", name, text)
        print(f"({name}: {time.monotonic() - began:.0f} s)\n")


if __name__ == "__main__":
    main()
