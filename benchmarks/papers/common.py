"""What the experiments share: data, scores, clocks and pictures."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from benchmarks.pages import DOCS

TRAINING_ROWS = {"dna": 2_000, "usps": 7_291}


def split(folder: Path, name: str) -> tuple[Any, Any, Any, Any]:
    """The usual training rows and labels, then the test ones."""
    table = pd.read_csv(folder / f"{name}.csv.gz")
    y, n = pd.factorize(table.pop("label"))[0], TRAINING_ROWS[name]
    X = np.ascontiguousarray(table.to_numpy(float))
    return X[:n], y[:n], X[n:], y[n:]


def accuracy(model: Any, X: Any, y: Any) -> float:
    predict = getattr(model, "predict_many", None) or model.predict
    return float(100 * np.mean(np.asarray(predict(X)) == y))


def best_time(action: Callable[[], Any], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def verdict(is_met: bool, target: str) -> str:
    return f"{'Met' if is_met else '**Missed**'}: {target}."


def shown(figure: Figure, name: str, description: str) -> str:
    """Save a figure beside the docs, and return the Markdown that shows it."""
    path = DOCS / "images" / f"papers-{name}.png"
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)
    return f"![{description}]({path.relative_to(DOCS)})"


def paragraphs(*parts: str) -> str:
    return "\n\n".join(parts)
