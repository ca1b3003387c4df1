"""Kleinberg's four experiments, each beside the figures in his paper."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier

from benchmarks.pages import markdown_table
from benchmarks.papers.common import accuracy, best_time, paragraphs, shown, split, verdict
from sdstream import KleinbergClassifier, SDClassifier
from tests.problems import gaussians, picture

# Rectangles: training and test accuracy.
FIGURE_5 = {
    2: (44.63, 43.94),
    4: (55.99, 55.77),
    6: (69.69, 69.23),
    10: (75.29, 73.69),
    13: (83.22, 82.18),
    16: (86.70, 85.96),
    28: (91.10, 90.07),
    208: (95.21, 94.25),
    516: (97.72, 96.95),
}
FIGURE_8 = {
    22: (63.04, 62.09),
    64: (76.43, 74.75),
    235: (89.25, 87.80),
    618: (92.60, 91.06),
    1953: (95.94, 94.03),
    4536: (97.32, 95.42),
    7634: (98.02, 95.78),
}
BAYES_RATE = 92.13
SHADES = ListedColormap(["#d9d5c5", "#4477aa", "#ee8866"])


def _curve(paper: dict[int, Any], data: tuple[Any, ...], n_seeds: int) -> dict[int, Any]:
    """Mean training and test accuracy at each of the paper's numbers of rectangles."""
    X, y, X_test, y_test = data

    def scores(n: int, seed: int) -> tuple[float, float]:
        model = KleinbergClassifier(n, seed=seed).fit(X, y)
        return accuracy(model, X, y), accuracy(model, X_test, y_test)

    return {n: np.mean([scores(n, seed) for seed in range(n_seeds)], axis=0) for n in paper}


def _beside(ours: dict[int, Any], paper: dict[int, Any], name: str) -> str:
    figure = Figure((6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for who, curve, colour in ("sdstream", ours, "#4477aa"), ("paper", paper, "#999999"):
        for k, (part, style) in enumerate((("training", "--"), ("test", "o-"))):
            values = [pair[k] for pair in curve.values()]
            axes.semilogx(list(curve), values, style, color=colour, ms=4, label=f"{who}, {part}")
    axes.set(xlabel="rectangles", ylabel="accuracy, %", ylim=(None, 100.5))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    header = ["Rectangles", "Training", "Test", "Paper, training", "Paper, test"]
    rows = [[f"{n:,}", *(f"{value:.2f}" for value in (*ours[n], *paper[n]))] for n in paper]
    behind = [f"{n:,} ({paper[n][1] - ours[n][1]:.1f})" for n in paper if ours[n][1] < paper[n][1]]
    return paragraphs(
        markdown_table(header, rows),
        shown(figure, name, "Training and test accuracy against the number of rectangles"),
        f"Sizes with test accuracy below the paper's, and by how much: {', '.join(behind)}."
        if behind
        else "Test accuracy is at or above the paper's at every size.",
    )


def three_classes(folder: Path) -> str:
    whole = picture()
    lot = np.random.default_rng(0).random(len(whole.y))
    training, test = lot < 0.1, lot > 0.7
    X, y = whole.X[training], whole.y[training]
    ours = _curve(FIGURE_5, (X, y, whole.X[test], whole.y[test]), 10)

    panels = {"the classes": whole.y, "training pixels": np.where(training, whole.y, np.nan)}
    for n in 3, 10, 28, 208, 516, 4096:
        model = KleinbergClassifier(n, seed=0).fit(X, y)
        score = accuracy(model, whole.X[test], whole.y[test])
        panels[f"{n:,} rectangles: {score:.1f}%"] = model.predict_many(whole.X).to_numpy()
    figure = Figure((9, 4.9), layout="constrained")
    for axes, (title, classes) in zip(figure.subplots(2, 4).flat, panels.items(), strict=True):
        image = classes.reshape(int(len(classes) ** 0.5), -1).T
        axes.imshow(image, SHADES, vmin=0, vmax=2, origin="lower", interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        axes.set_title(title, fontsize=10)
    regions = shown(figure, "regions", "The regions sharpen as rectangles are added")
    return paragraphs(regions, _beside(ours, FIGURE_5, "picture"))


def two_gaussians(folder: Path) -> str:
    fresh, samples = gaussians(100_000, 0), [gaussians(2_000, seed) for seed in range(1, 11)]
    scores = {}
    for n, form in (5, "X"), (25, "X"), (150, "X"), (150, "U"):
        models = [KleinbergClassifier(n, form=form, seed=1).fit(s.X, s.y) for s in samples]
        scores[n, form] = [BAYES_RATE - fresh.excess(m.predict_many(fresh.X)) for m in models]
    rows = [[str(n), form, f"{np.mean(s):.2f}", f"{min(s):.2f}"] for (n, form), s in scores.items()]
    rows.append(["Paper: under 150", "X", f"{BAYES_RATE}", ""])
    close = sum(score >= BAYES_RATE - 0.5 for score in scores[150, "X"])
    return paragraphs(
        markdown_table(["Rectangles", "Form", "Mean accuracy", "Worst"], rows),
        verdict(
            np.mean(scores[150, "X"]) >= BAYES_RATE - 0.5,
            f"a mean within 0.5 points of the Bayes rate by 150 rectangles; {close} of the "
            f"{len(samples)} runs are that close",
        ),
    )


def dna(folder: Path) -> str:
    X, y, *test = split(folder, "dna")

    def streamed(model: Any) -> Any:
        model.learn_many(X, y)
        return model

    makers = {
        "`KleinbergClassifier().fit`": lambda seed: KleinbergClassifier(seed=seed).fit(X, y),
        "the same with the paper's 6,451 rectangles": (
            lambda seed: KleinbergClassifier(6451, seed=seed).fit(X, y)
        ),
        "`KleinbergClassifier()`, one pass": lambda seed: streamed(KleinbergClassifier(seed=seed)),
        "`SDClassifier()`, one pass": lambda seed: streamed(SDClassifier(seed=seed)),
    }
    scores = {name: [accuracy(make(s), *test) for s in range(5)] for name, make in makers.items()}
    rows = [
        [name, f"{np.mean(s):.1f}", f"{min(s):.1f} to {max(s):.1f}"] for name, s in scores.items()
    ]
    mean = np.mean(next(iter(scores.values())))
    return paragraphs(
        markdown_table(["Model", "Test accuracy", "Five seeds"], [*rows, ["Paper", "96.2", ""]]),
        f"{verdict(mean >= 95, 'at least 95%')} Against the paper, the defaults score "
        f"{mean - 96.2:+.1f} points.",
    )


def _on_or_off(X: Any) -> Any:
    """The paper's pixels: on where more than a fifth is ink."""
    return 1.0 * (X.min() + 0.2 * np.ptp(X) < X)


def digits(folder: Path) -> str:
    X, y, X_test, y_test = data = split(folder, "usps")
    ours = _curve(FIGURE_8, data, 3)
    fall = -np.diff([test for _, test in ours.values()]).min()
    peers = {
        "`KleinbergClassifier(7634).fit`": (partial(KleinbergClassifier, 7634, seed=0), 95.78),
        "1-NN": (partial(KNeighborsClassifier, 1), 95.22),
        "3-NN": (partial(KNeighborsClassifier, 3), 95.14),
        "Network, 64 hidden units": (
            partial(MLPClassifier, (64,), early_stopping=True, random_state=0),
            94.67,
        ),
    }
    rows, greys = [], []
    for name, (make, paper) in peers.items():
        grey, binary = make().fit(X, y), make().fit(_on_or_off(X), y)
        seconds = best_time(partial(accuracy, grey, X_test, y_test))
        scores = accuracy(grey, X_test, y_test), accuracy(binary, _on_or_off(X_test), y_test), paper
        greys.append(scores[0])
        rows.append([name, *(f"{s:.2f}" for s in scores), f"{seconds / len(y_test) * 1e6:.1f}"])
    header = ["Model", "Grey pixels", "On or off", "Paper, on or off", "µs per prediction"]
    return paragraphs(
        _beside(ours, FIGURE_8, "digits"),
        verdict(fall <= 0, "test accuracy never falls from one size to the next")
        + (f" The largest fall is {fall:.2f} points." if fall > 0 else ""),
        markdown_table(header, rows),
        f"The paper is 0.6 points above 1-NN. We are {abs(greys[0] - greys[1]):.1f} points "
        f"{'above' if greys[0] > greys[1] else '**below**'} it on grey pixels.",
    )


def gap(folder: Path) -> str:
    X, y, X_test, y_test = split(folder, "usps")
    X, X_test, rows = _on_or_off(X), _on_or_off(X_test), []
    for n, paper in (250, 14.8), (500, 7.8), (5_000, 2.24):
        model = KleinbergClassifier(7634, seed=0).fit(X[:n], y[:n])
        training, held_out = accuracy(model, X[:n], y[:n]), accuracy(model, X[5_000:], y[5_000:])
        gaps = training - held_out, training - accuracy(model, X_test, y_test), paper
        rows.append([f"{n:,}", *(f"{value:.1f}" for value in (training, *gaps))])
    header = ["Training rows", "Training accuracy", "Gap to held-out rows", "Gap to the test set"]
    return markdown_table([*header, "Paper's gap"], rows)
