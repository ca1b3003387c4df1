"""Speed on the numeric streams, from a new model, as ratios to peers timed in the same run."""

import importlib.util
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from river import forest, tree

from benchmarks.library.streams import Stream, geometric_mean, load, row_by_row, settings, timed
from benchmarks.pages import DOCS, machine, markdown_table
from sdstream import SDClassifier

PREDICTED_ROWS = 5_000  # by the forest
MOA_ROWS = 2_000

COMPARISONS = [
    ("`predict_one` + `learn_one`", "rows", "ARF", "`ARFClassifier()`, the same loop", 10),
    ("the same, one thread", "rows inline", "ARF", "the same", None),
    ("`predict_then_learn_many`", "default", "ARF", "the same", 15),
    ("the same, one thread", "inline", "ARF", "the same", None),
    ("`predict_then_learn_many`", "default", "MOA", "MOA's forest of 100 trees", 100),
    ('the same, `size="small"`', "small", "tree", "`HoeffdingTreeClassifier()`", 2),
    ('the same, `size="large"`', "large", "ARF", "`ARFClassifier()`", None),
    ("`predict_many`", "predict", "ARF predict", "`ARFClassifier().predict_one`", 40),
]
PLOTTED = {
    "small": 'sdstream, "small"',
    "default": "sdstream",
    "large": 'sdstream, "large"',
    "ARF": "river's forest",
    "tree": "river's tree",
}


def measure(stream: Stream) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Wall and processor seconds per row, and error rates."""
    rows, labels, n = stream.rows, stream.y.tolist(), len(stream.y)
    costs, errors = {}, {}

    def run(name: str, make: Any, is_batch: bool, repeats: int = 2) -> Any:
        def work(model: Any) -> None:
            if is_batch:
                answers[:] = [model.predict_then_learn_many(stream.X, stream.y)]
            else:
                answers[:] = [row_by_row(model, rows, labels)]

        answers, models = [], [make() for _ in range(repeats)]
        costs[name] = np.array(min(timed(work, model) for model in models)) / n
        errors[name] = float(np.mean(np.array(answers[0], object) != np.array(labels, object)))
        return models[-1]

    arf = run("ARF", lambda: forest.ARFClassifier(seed=1), False, repeats=1)
    run("tree", tree.HoeffdingTreeClassifier, False)
    run("rows", lambda: SDClassifier(seed=1), False)
    run("rows inline", lambda: SDClassifier(seed=1, background=False), False, repeats=1)
    run("inline", lambda: SDClassifier(seed=1, background=False), True, repeats=1)
    run("small", lambda: SDClassifier("small", seed=1), True)
    run("large", lambda: SDClassifier("large", seed=1), True, repeats=1)
    model = run("default", lambda: SDClassifier(seed=1), True)
    costs["predict"] = np.array(min(timed(model.predict_many, stream.X) for _ in range(2))) / n
    some = rows[:: -(-n // PREDICTED_ROWS)]
    costs["ARF predict"] = np.array(timed(list, map(arf.predict_one, some))) / len(some)
    return costs, errors


def moa_cost(stream: Stream) -> np.ndarray:
    """On the first rows only, where the trees are still small, which favours MOA."""
    from capymoa.classifier import AdaptiveRandomForestClassifier
    from capymoa.evaluation import prequential_evaluation
    from capymoa.stream import NumpyStream

    X, y = stream.X[:MOA_ROWS].fillna(0).to_numpy(float), stream.y[:MOA_ROWS].factorize()[0]
    source = NumpyStream(X, y, target_type="categorical")
    model = AdaptiveRandomForestClassifier(source.get_schema(), ensemble_size=100)
    return np.array(timed(prequential_evaluation, source, model)) / len(y)


def report(folder: Path) -> str:
    names = dict.fromkeys(setting["stream"] for setting in settings(folder))
    streams = [s for s in (load(folder, name) for name in names) if not s.texts]
    costs, errors, lines = defaultdict(list), defaultdict(list), []
    for stream in streams:
        own_costs, own_errors = measure(stream)
        for found, table in (own_costs, costs), (own_errors, errors):
            for name, value in found.items():
                table[name].append(value)
        arf = own_costs["ARF"][0]
        ratios = [arf / own_costs[name][0] for name in ("rows", "default")]
        lines.append([stream.name, f"{1 / arf:,.0f}", *(f"{ratio:.1f}×" for ratio in ratios)])
        print(*lines[-1], flush=True)
        del stream.rows
    if importlib.util.find_spec("capymoa"):
        costs["MOA"] = [moa_cost(stream) for stream in streams]

    mean = {name: 1e6 * np.exp(np.log(values).mean(axis=0)) for name, values in costs.items()}
    error = {name: 100 * geometric_mean(values) for name, values in errors.items()}
    summary = [
        [
            what,
            f"{mean[ours][0]:.2f}",
            f"{mean[ours][1]:.2f}",
            peer_name,
            f"{mean[peer][0]:,.1f}",
            f"**{mean[peer][0] / mean[ours][0]:.1f}×**",
            f"{goal}×" if goal else "",
        ]
        for what, ours, peer, peer_name, goal in COMPARISONS
        if peer in mean
    ]
    plot({PLOTTED[name]: (1e6 / mean[name][0], error[name]) for name in PLOTTED})
    header = ["What", "µs a row", "Processor µs", "Against", "Its µs", "Ratio", "Goal"]
    return (
        f"{markdown_table(header, summary)}\n\n"
        f"Geometric means over {len(streams)} streams, on {machine()}. The error rates are "
        + ", ".join(f"{error[name]:.1f}% for {title}" for name, title in PLOTTED.items()).replace(
            'sdstream, "', '"'
        )
        + ".\n\n![Errors against speed](images/speed.png)\n\n"
        + markdown_table(["Stream", "The forest's rows/s", "Row by row", "As a batch"], lines)
    )


def plot(points: dict[str, tuple[float, float]]) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, (rate, error) in points.items():
        axes.scatter(rate, 100 - error, 60, "C0" if name.startswith("sdstream") else "C7")
        axes.annotate(name, (rate, 100 - error), (0, 8), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="rows a second, predicted and then learned")
    axes.set_ylabel("accuracy in % (100 minus the mean error rate)")
    axes.margins(0.15)
    axes.grid(alpha=0.3)
    (DOCS / "images").mkdir(exist_ok=True)
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)
