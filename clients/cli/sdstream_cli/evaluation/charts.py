"""The picture that `evaluate --plot` draws: a panel for each question that the run answers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sdstream_cli.evaluation.screen import COMPARED
from sdstream_cli.failures import printable
from sdstream_cli.screens import Report, span

STYLE = {
    "text.parse_math": False,  # a $ in a user's name is only a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#eeeeee",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "legend.fontsize": "small",
}
MARKED_THRESHOLDS = (0.02, 0.1, 0.5, 0.9)


def plot_evaluation(reports: list[Report], title: str, path: Path) -> None:
    first = reports[0]
    panels: list[Callable[[Axes, list[Report]], None]] = [
        _by_period if len(_periods(first)[1]) > 1 else _learning_curves,
        _calibration,
        _thresholds if first["thresholds"] else _deferral,
        *([_budget] if "budget" in first else []),
        *([_against] if "against" in first else []),
    ]
    n_rows = 1 + (len(panels) > 3)
    n_columns = -(-len(panels) // n_rows)
    with rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(5 * n_columns, 4.1 * n_rows), layout="constrained", dpi=110)
        for number, draw in enumerate(panels, 1):
            draw(axes := figure.add_subplot(n_rows, n_columns, number), reports)
            if axes.get_legend_handles_labels()[1][1:]:
                axes.legend()
        figure.suptitle(printable(title), fontweight="bold")
        figure.savefig(path)


def _periods(report: Report) -> tuple[str, list[Report]]:
    by = "week" if "weeks" in report else "day"
    return by, [period for period in report[f"{by}s"] if period["accuracy"] is not None]


def _by_period(axes: Axes, reports: list[Report]) -> None:
    keys = ["average_precision", "roc_auc"] if reports[0]["thresholds"] else ["accuracy"]
    for number, report in enumerate(reports):
        by, periods = _periods(report)
        for key, style in zip(keys, "-:", strict=False):
            name = f"{report['kind']}: {COMPARED.get(key, key)}"
            axes.plot(_dates(periods), *_series(periods, key), f"C{number}{style}", label=name)
    axes.set(title=f"{'Ranking' if keys[1:] else 'Accuracy'} by {by}", ylim=(0, 1.02))
    _date_axis(axes)


def _learning_curves(axes: Axes, reports: list[Report]) -> None:
    for report in reports:
        axes.plot(*_series(report["curve"], "rows", "accuracy"), label=report["kind"])
    if reports[0]["curve"]:
        axes.axhline(reports[0]["majority_accuracy"], c="gray", ls="--", label="majority class")
        axes.axhline(reports[0]["repeat_last_accuracy"], c="gray", ls=":", label="last label")
    axes.set(title="Learning curve", xlabel="rows", ylabel="accuracy")
    axes.set_xlim(left=0)
    axes.locator_params("x", nbins=5)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _calibration(axes: Axes, reports: list[Report]) -> None:
    axes.plot([0, 1], [0, 1], c="lightgray")
    for report in reports:
        predicted, observed, rows = _series(report["calibration"], "predicted", "observed", "rows")
        (line,) = axes.plot(predicted, observed, label=report["kind"])
        axes.scatter(predicted, observed, 8 + 200 * rows / rows.sum(), color=line.get_color())
    positive = reports[0]["positive_class"]
    subject = "the answer" if positive is None else f"class {printable(positive)}"
    axes.set(
        title="Calibration (larger dots hold more rows)",
        xlabel=f"probability given to {subject}",
        ylabel="how often it was so",
    )
    _percent_axes(axes)


def _thresholds(axes: Axes, reports: list[Report]) -> None:
    for report in reports:
        recall, precision = _series(report["thresholds"], "recall", "precision")
        axes.plot(recall, precision, ".-", label=report["kind"])
    for line in reports[0]["thresholds"]:
        if line["threshold"] in MARKED_THRESHOLDS and None not in line.values():
            place = line["recall"], line["precision"]
            axes.annotate(line["threshold"], place, (5, 4), textcoords="offset points")
    axes.set(
        title="Thresholds", xlabel="recall", ylabel="precision", xlim=(0, 1.08), ylim=(0, 1.08)
    )
    _percent_axes(axes)


def _deferral(axes: Axes, reports: list[Report]) -> None:
    for report in reports:
        axes.plot(*_series(report["deferral"], "share", "accuracy"), ".-", label=report["kind"])
    axes.set(
        title="Leaving doubtful rows to a person",
        xlabel="rows left to a person",
        ylabel="accuracy on the others",
    )
    _percent_axes(axes)


def _budget(axes: Axes, reports: list[Report]) -> None:
    budget = reports[0]["budget"]
    for number, line in enumerate([budget, *budget["by_entity"]]):
        name, dates = printable(line.get("entity", "rows")), _dates(line["periods"])
        for key, style in ("precision", "-"), ("recall", ":"):
            shares = _series(line["periods"], key)
            axes.plot(dates, *shares, f"C{number}{style}", label=f"{name}: {key}")
    axes.set(title=f"The riskiest {budget['most']:,} in {span(budget['seconds'])}", ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _date_axis(axes)


def _against(axes: Axes, reports: list[Report]) -> None:
    for number, report in enumerate(reports):
        lines = [report["against"][key] for key in COMPARED]
        signs = np.array([-1 if key == "log_loss" else 1 for key in COMPARED])
        gain, low, high = signs * _series(lines, "difference", "low", "high")
        places = np.arange(len(lines)) + 0.15 * number
        axes.hlines(places, low, high, f"C{number}")
        axes.plot(gain, places, f"C{number}o", label=report["kind"])
    axes.axvline(0, c="gray")
    axes.set_yticks(range(len(COMPARED)), [name.replace(" p", "\np") for name in COMPARED.values()])
    rival = printable(reports[0]["against"]["column"])
    axes.set(title=f"Against {rival}", xlabel="the model's lead, with its 95% interval")
    axes.set_ylim(len(COMPARED) - 0.5, -0.5)


def _percent_axes(axes: Axes) -> None:
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))


def _date_axis(axes: Axes) -> None:
    axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=6))  # type: ignore[no-untyped-call]
    formats = ["%Y", "%b %Y", "%d %b", "%d %b %H:%M", "%H:%M", "%H:%M:%S"]  # by the ticks' step
    axes.xaxis.set_major_formatter(
        ConciseDateFormatter(locator, formats=formats, zero_formats=formats, show_offset=False)  # type: ignore[no-untyped-call]
    )


def _dates(periods: list[Report]) -> Any:
    return np.array([period["start"] for period in periods], "datetime64[s]")


def _series(points: list[Report], *keys: str) -> Any:
    return np.array([[point[key] for point in points] for key in keys], float)
