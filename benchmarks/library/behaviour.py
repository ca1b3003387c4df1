"""How the model behaves: on long streams, with a rare class, across changes and when merged."""

import gc
import tracemalloc
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from river import forest
from sklearn.metrics import roc_auc_score

from benchmarks.library.streams import load, prequential
from benchmarks.pages import DOCS, markdown_table
from sdstream import SDClassifier, merge
from sdstream.inputs.batches import read_batch
from sdstream.rectangles.covers import unpacked

STEP = 250  # rows between two looks at the rectangles
CHANGES = 10_000, 20_000, 30_000


def long_streams(folder: Path) -> str:
    lines = []
    for shuffle in True, False:
        stream = load(folder, "covtype", None, shuffle)
        for size in "default", "large":
            hits = (
                SDClassifier(size, seed=1).predict_then_learn_many(stream.X, stream.y) == stream.y
            )
            parts = hits[50_000:100_000], hits[-50_000:], hits
            title = f"{'shuffled' if shuffle else 'in order'}, {size}"
            lines.append([title, *(f"{100 * part.mean():.2f}" for part in parts)])
    header = ["All of covtype", "Rows 50,000 to 100,000", "The last 50,000", "All rows"]

    X = np.random.default_rng(0).random((1_000_000, 10))
    y = np.sin(6 * X[:, 0]) + X[:, 1] > 2 * X[:, 2] * X[:, 3]
    tracemalloc.start()
    model, sizes = SDClassifier(seed=1), []
    for start, end in (0, 100), (100, 10_000), (10_000, 1_000_000):
        model.learn_many(X[start:end], y[start:end])
        gc.collect()
        sizes.append(f"{tracemalloc.get_traced_memory()[0] / 1e6:.1f} MB after {end:,} rows")
    tracemalloc.stop()
    return (
        f"{markdown_table(header, lines)}\n\nWith 10 features a default model holds "
        f"{', '.join(sizes)}, counting every allocation."
    )


def rare_class(folder: Path) -> str:
    stream, lines = load(folder, "gmsc", None), []
    y = stream.y.to_numpy() == 1
    models = {
        "sdstream": SDClassifier(seed=1),
        "`balanced=True`": SDClassifier(seed=1, balanced=True),
        "river's forest": forest.ARFClassifier(seed=1),
    }
    for name, model in models.items():
        given = np.exp(-prequential(model, stream).losses[100:])
        truth = y[100:]
        p = np.where(truth, given, 1 - given)
        tenths = np.array_split(np.argsort(p), 10)
        gap = np.mean([abs(p[tenth].mean() - truth[tenth].mean()) for tenth in tenths])
        figures = (
            roc_auc_score(truth, p),
            p.mean(),
            gap,
            truth[p > 0.5].mean(),
            (p > 0.5)[truth].mean(),
        )
        lines.append([name, *(f"{figure:.3f}" for figure in figures)])
    header = ["Model", "ROC AUC", "Mean probability", "Calibration error", "Precision", "Recall"]
    return f"{markdown_table(header, lines)}\n\nThe true rate is {y.mean():.3f}."


def enrichment(folder: Path) -> str:
    figure, lines = Figure(figsize=(7, 3), layout="constrained"), []
    axes = figure.subplots()
    for name in "agrawal", "sine":
        stream, model, shares = load(folder, name), SDClassifier(seed=1), {}
        for start in range(0, len(stream.y), STEP):
            X, y = stream.X[start : start + STEP], stream.y[start : start + STEP]
            if start:
                shares[start] = 100 * still_enriched(model, X, y.to_numpy() == model._labels[1])
            model.learn_many(X, y)
        axes.plot(list(shares), list(shares.values()), label=name)
        for change in CHANGES:
            around = (shares[change + rows] for rows in (-STEP, 0, 1_000, 5_000))
            lines.append([f"{name}, row {change:,}", *(f"{share:.0f}%" for share in around)])
    axes.set(xlabel="rows", ylabel="rectangles still enriched, %")
    axes.legend()
    figure.savefig(DOCS / "images" / "enrichment.png", dpi=100)
    header = ["Change", "Just before", "Just after", "1,000 rows on", "5,000 rows on"]
    return f"{markdown_table(header, lines)}\n\n![Enrichment over time](images/enrichment.png)"


def still_enriched(model: SDClassifier, X: object, y: np.ndarray) -> float:
    """Of the rectangles that cover five fresh rows, those that favour the class their counts do."""
    vote = model._learner.rectangles
    counts = vote.table[:, :2] / vote.count_gains[:, None]
    claimed = np.sign(counts[:, 1] / counts[0, 1] - counts[:, 0] / counts[0, 0])
    covered = unpacked(model._covers(model._encode(read_batch(X))))
    found = np.sign(covered[y].mean(axis=0) - covered[~y].mean(axis=0))
    return float((claimed == found)[1:][covered.sum(axis=0)[1:] >= 5].mean())


def merging(folder: Path) -> str:
    lines = []
    for name, n_test in ("covtype", 50_000), ("letter", 4_000):
        stream = load(folder, name, None, shuffle=True)
        X, y = stream.X[:-n_test], stream.y[:-n_test]
        whole, *shards = (SDClassifier(seed=seed) for seed in range(5))
        whole.learn_many(X, y)
        for k, shard in enumerate(shards):
            shard.learn_many(X[k::4], y[k::4])
        one, merged, *parts = (
            100 * (model.predict_many(stream.X[-n_test:]) == stream.y[-n_test:]).mean()
            for model in (whole, merge(shards), *shards)
        )
        lines.append([name, f"{one:.2f}", f"{merged:.2f}", f"{min(parts):.2f} to {max(parts):.2f}"])
    return markdown_table(["Shuffled stream", "One model", "Merge of 4", "The shards"], lines)
