"""A picture of a model's decision regions."""

import os
from difflib import get_close_matches

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sdstream.errors import InputError
from sdstream.explain.explanation import shown
from sdstream.inputs.batches import Floats
from sdstream.inputs.cells import are_categories
from sdstream.inputs.rows import Name
from sdstream.sd.classifier import SDClassifier
from sdstream.sd.importance import recent_rows

STEPS = 96  # along an axis of numbers
MOST_CATEGORIES = 20
BACKGROUND_ROWS = 24


class _Axis:
    """The values that a feature takes in the picture, and where rows lie among them."""

    def __init__(self, model: SDClassifier, name: Name, cells: Floats) -> None:
        columns = model._columns
        if name not in columns.slots:
            near = get_close_matches(str(name), list(map(str, columns.slots)))
            hint = f"; did you mean {' or '.join(near)}?" if near else ""
            raise InputError(f"the model has no feature {name!r}{hint}")
        self.slot, self.title, self.ticks = columns.slots[name], shown(name), None
        column = cells[:, self.slot].copy()
        numbers, codes = column[np.isfinite(column)], column[are_categories(column)].view(np.int64)
        if len(numbers) >= len(codes):
            low, high = np.quantile(numbers, [0.01, 0.99]) if len(numbers) else (0, 0)
            pad = (high - low) / 20 or 1
            self.values = np.linspace(low - pad, high + pad, STEPS)
            self.places, self.rows = self.values, column
            if name in columns.dates:
                self.places, self.rows = self.values / 86_400, column / 86_400
        else:
            codes, counts = np.unique(codes, return_counts=True)
            codes = codes[np.argsort(-counts, kind="stable")[:MOST_CATEGORIES]]
            self.values, self.places = codes.view(np.float64), np.arange(len(codes), dtype=float)
            self.ticks = [shown(columns.texts().get(code, "?")[:24]) for code in codes.tolist()]
            matches = column.view(np.int64)[:, None] == codes
            jitter = np.random.default_rng(self.slot).uniform(-0.35, 0.35, len(column))
            self.rows = np.where(matches.any(axis=1), matches.argmax(axis=1) + jitter, np.nan)
        self.is_date = name in columns.dates and not self.ticks
        half = (self.places[1] - self.places[0]) / 2 if len(self.places) > 1 else 0.5
        self.limits = self.places[0] - half, self.places[-1] + half


def plot_regions(
    model: SDClassifier, x: Name, y: Name, path: str | os.PathLike[str] | None = None
) -> Figure:
    """Draw the likeliest class over two features, paler where it is less sure, with recent rows.

    Predictions are averaged over some recent rows' values of the other features. The figure is
    returned, and saved if a `path` is given.
    """
    if not isinstance(model, SDClassifier) or not model.classes:
        raise InputError("regions can be drawn only for an SDClassifier that has learned some rows")
    if x == y:
        raise InputError(f"regions need two features, not {x!r} twice")
    with model._lock:
        cells, classes = recent_rows(model._learner, 1_000)
        across, up = _Axis(model, x, cells), _Axis(model, y, cells)
        proba = _averaged(model, cells, across, up)

    n = len(model.classes)
    palette = colormaps["tab10" if n <= 10 else "tab20"]
    colours = np.array([palette(c % palette.N)[:3] for c in range(n)])
    sureness = (proba.max(axis=2, keepdims=True) - 1 / n) / (1 - 1 / n or 1)
    image = 1 - (0.1 + 0.45 * sureness) * (1 - colours[proba.argmax(axis=2)])
    with rc_context({"text.parse_math": False}):  # a $ in a user's name is only a $
        figure = Figure(figsize=(8, 5.5), layout="constrained")
        axes = figure.subplots()
        axes.imshow(image, origin="lower", aspect="auto", extent=(*across.limits, *up.limits))
        axes.scatter(
            across.rows,
            up.rows,
            9,
            colours[np.argsort(model._order)[classes]],
            edgecolors="white",
            linewidths=0.3,
        )
        axes.set(xlim=across.limits, ylim=up.limits, xlabel=across.title, ylabel=up.title)
        for axis, side, rotation in (across, axes.xaxis, 60), (up, axes.yaxis, 0):
            if axis.ticks:
                side.set_ticks(axis.places, axis.ticks, rotation=rotation)
            elif axis.is_date:
                side.axis_date()
        marks = [Line2D([], [], color=colour, marker="o", linestyle="") for colour in colours[:20]]
        figure.legend(marks, list(map(shown, model.classes[:20])), loc="outside right upper")
        if path is not None:
            figure.savefig(path, dpi=110)
    return figure


def _averaged(model: SDClassifier, cells: Floats, across: _Axis, up: _Axis) -> Floats:
    shape = len(up.values), len(across.values)
    background = cells[:: -(-len(cells) // BACKGROUND_ROWS)]
    total = np.zeros((*shape, len(model.classes)))
    for row in background:
        grid = np.tile(row, (*shape, 1))
        grid[:, :, across.slot], grid[:, :, up.slot] = across.values, up.values[:, None]
        total += model._predict_cells(grid.reshape(-1, len(row))).reshape(total.shape)
    return total / len(background)
