"""Every kind of model on every shape of input, and the cost of first use.

`python -m benchmarks.library.wide` measures only how costs grow, and rewrites docs/api.md.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from river import preprocessing

import sdstream
from benchmarks.library.streams import row_by_row, timed
from benchmarks.pages import machine, markdown_table, rewrite

ROWS = 10_000
NEW_ROWS = 1_024


def numbers(n: int, width: int, n_classes: int) -> tuple[Any, np.ndarray]:
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes, size=n)
    centres = rng.normal(size=(n_classes, width)) * 2 / np.sqrt(width)
    return pd.DataFrame(centres[y] + rng.normal(size=(n, width))).add_prefix("x"), y


def strings(n: int) -> tuple[Any, np.ndarray]:
    X, y = numbers(n, 10, 2)
    return "v" + (X * 30).astype(int).astype(str), y


def words(n: int) -> tuple[Any, np.ndarray]:
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=n)
    return [{f"w{w}": 1.0 for w in (rng.zipf(1.2, 40) + 20 * c) % 100_000} for c in y], y


SHAPES = {
    "5 features": lambda n: numbers(n, 5, 2),
    "50": lambda n: numbers(n, 50, 2),
    "500": lambda n: numbers(n, 500, 2),
    "26 classes": lambda n: numbers(n, 50, 26),
    "200": lambda n: numbers(n, 50, 200),
    "10 strings": strings,
    "30 words": words,
}


def costs(kind: str, X: Any, y: np.ndarray) -> dict[str, float]:
    """Microseconds a row, or for the last three milliseconds a call, after `ROWS` rows."""
    model, few = sdstream.create(kind, seed=1), X[ROWS:]
    rows, labels = few if isinstance(X, list) else few.to_dict("records"), y[ROWS:].tolist()
    found = {"`learn_many`": timed(model.learn_many, X[:ROWS], y[:ROWS])[0] / ROWS * 1e6}
    saved = model.to_bytes()
    found |= {
        "`predict_many`": timed(model.predict_many, few)[0] / NEW_ROWS * 1e6,
        "row by row": timed(row_by_row, model, rows, labels)[0] / NEW_ROWS * 1e6,
    }
    if kind == "sd":
        if not isinstance(next(iter(rows[0].values())), str):
            pipeline = preprocessing.MaxAbsScaler() | sdstream.loads(saved)
            found["behind a scaler"] = timed(row_by_row, pipeline, rows, labels)[0] / NEW_ROWS * 1e6
        found["`explain_one`, ms"] = timed(model.explain_one, rows[0])[0] * 1e3
        found["`to_bytes`, ms"] = timed(model.to_bytes)[0] * 1e3
        found["`loads`, ms"] = timed(sdstream.loads, model.to_bytes())[0] * 1e3
    return found


def report(_: Path) -> str:
    streams, lines = [make(ROWS + NEW_ROWS) for make in SHAPES.values()], []
    for kind in (kind for kind in sdstream.KINDS if kind != "registered-nn"):
        found = [costs(kind, *stream) for stream in streams]
        for what in found[0]:
            figures = (f"{shape[what]:,.1f}" if what in shape else "" for shape in found)
            lines.append([f"{kind}: {what}", *figures])
            print(*lines[-1], flush=True)
    growth = []
    for n in 10_000, 100_000, 1_000_000:
        seconds = timed(sdstream.SDClassifier(seed=1).learn_many, *numbers(n, 10, 2))[0]
        growth.append(f"{seconds:.2f} s for {n:,} rows")
    return (
        f"{markdown_table(['µs a row', *SHAPES], lines)}\n\n"
        f"With 10 features, `SDClassifier.learn_many` takes {', '.join(growth)}."
    )


def first_use(_: Path) -> str:
    script = "import sdstream; m = sdstream.create(); m.learn_one({'a': 1}, 1); m.predict_one({})"
    with tempfile.TemporaryDirectory() as cache:

        def seconds(*arguments: str) -> float:
            began, environment = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": cache}
            subprocess.run(
                [sys.executable, *arguments], env=environment, capture_output=True, check=True
            )
            return time.perf_counter() - began

        compiling = seconds("-c", "import sdstream; sdstream.warm_up('sd')")
        first = min(seconds("-c", script) for _ in range(3))
        usage = min(seconds("-m", "sdstream_cli", "--help") for _ in range(3))
    return (
        f"Compiling `SDClassifier`'s kernels takes {compiling:.0f} s, once. After that a script's "
        f"first prediction comes {first:.1f} s after Python starts, and `sdstream --help` takes "
        f"{usage:.2f} s."
    )


def growth() -> str:
    """Each job at a usual size and at ten times that, in processor time."""

    def learned(*stream: Any) -> Any:
        model = sdstream.SDClassifier(seed=1, background=False)
        model.learn_many(*stream)
        return model

    def cost(work: Any, *arguments: Any, per: int = 1) -> str:
        seconds = timed(work, *arguments)[1] / per
        return f"{seconds * 1e6:,.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"

    def by_shape(width: int, n_classes: int, n: int) -> list[str]:
        X, y = numbers(n + NEW_ROWS // 2, width, n_classes)
        model, new = learned(X[:n], y[:n]), X[n:]
        return [
            cost(model.predict_many, new, per=len(new)),
            cost(model.reasons_many, new, per=len(new)),
            cost(model.learn_many, new, y[n:], per=len(new)),
            cost(model.explain_one, new.iloc[0].to_dict()),
            cost(model.strongest_rules),
            cost(model.feature_importances),
        ]

    shapes = {
        "10 features": (10, 2, ROWS),
        "1,000": (1_000, 2, NEW_ROWS),
        "10,000": (10_000, 2, NEW_ROWS),
        "100 classes": (10, 100, ROWS),
        "1,000 classes": (10, 1_000, ROWS),
    }
    jobs = [f"`{job}`, a row" for job in ("predict_many", "reasons_many", "learn_many")]
    jobs += ["`explain_one`", "`strongest_rules`", "`feature_importances`"]
    columns = [by_shape(*shape) for shape in shapes.values()]
    table = markdown_table(["", *shapes], zip(jobs, *columns, strict=True))
    return f"{table}\n\nThese are processor times of `SDClassifier` on {machine()}."


if __name__ == "__main__":
    sdstream.warm_up("sd")
    rewrite("api.md", "growth", growth())
