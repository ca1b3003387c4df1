"""Draws the picture in docs/how-it-works.md from a real model."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from benchmarks.pages import DOCS
from sdstream import SDClassifier
from sdstream.rectangles.covers import unpacked

STEPS = 150
ROW = 0.62, 0.55


def main() -> None:
    rng = np.random.default_rng(0)
    X = rng.random((3_000, 2))
    y = np.hypot(*(X - 0.5).T) + rng.normal(0, 0.03, len(X)) < 0.3
    model = SDClassifier(seed=1)
    model.learn_many(X, y)
    grid = np.dstack(np.meshgrid(*[np.linspace(0, 1, STEPS)] * 2)).reshape(-1, 2)
    covers = unpacked(model._covers(np.vstack([ROW, grid]))).astype(bool)
    counts = model._learner.rectangles.table[:, :2]

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    rows, cover, regions = figure.subplots(
        1, 3, sharey=True, subplot_kw={"xticks": [], "yticks": []}
    )
    rows.scatter(*X[:800].T, 6, np.where(y[:800], "C1", "C0"))
    for slot in rng.choice(np.flatnonzero(covers[0]), 14, replace=False):
        low, high = grid[covers[1:, slot]].min(axis=0), grid[covers[1:, slot]].max(axis=0)
        colour = "C1" if model._labels[counts[slot].argmax()] else "C0"
        cover.add_patch(Rectangle(low, *(high - low), facecolor=(colour, 0.07), edgecolor=colour))
    cover.plot(*ROW, "k*", markersize=12)
    proba = model.predict_proba_many(grid)[:, model.classes.index(True)].reshape(STEPS, STEPS)
    regions.imshow(proba, "coolwarm", origin="lower", extent=(0, 1, 0, 1), aspect="auto")
    titles = "labelled rows", "some rectangles that cover a new row", "what all the votes make"
    for axes, title in zip((rows, cover, regions), titles, strict=True):
        axes.set(xlim=(0, 1), ylim=(0, 1))
        axes.set_title(title, fontsize=10)
    figure.savefig(DOCS / "images" / "rectangles.png", dpi=100)


if __name__ == "__main__":
    main()
