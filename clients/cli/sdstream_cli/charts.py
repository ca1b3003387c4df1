"""The picture that `evaluate --plot` draws: learning curves beside calibration."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sdstream_cli.failures import printable


def plot_evaluation(reports: list[dict[str, Any]], title: str, path: Path) -> None:
    with rc_context({"text.parse_math": False, "axes.spines.top": 0, "axes.spines.right": 0}):
        figure = Figure(figsize=(11, 4.4), layout="constrained", dpi=120)
        curve, calibration = figure.subplots(1, 2, width_ratios=(3, 2))
        _learning_curves(curve, reports)
        _calibration(calibration, reports)
        figure.suptitle(printable(title), fontweight="bold")
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path)


def _learning_curves(axes: Axes, reports: list[dict[str, Any]]) -> None:
    for report in reports:
        axes.plot(*_series(report["curve"], "rows", "accuracy"), label=report["kind"])
    first = reports[0]
    axes.axhline(first["majority_accuracy"], c="gray", ls="--", label="majority class")
    axes.axhline(first["repeat_last_accuracy"], c="gray", ls=":", label="repeat the last label")
    window = first["curve"][0]["rows"]
    axes.set(title="Learning curve", xlabel="rows", ylabel=f"accuracy per {window:,} rows")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _calibration(axes: Axes, reports: list[dict[str, Any]]) -> None:
    axes.plot([0, 1], [0, 1], c="lightgray")
    for report in reports:
        predicted, observed, rows = _series(report["calibration"], "predicted", "observed", "rows")
        (line,) = axes.plot(predicted, observed)
        areas = [8 + 200 * n / sum(rows) for n in rows]
        axes.scatter(predicted, observed, areas, color=line.get_color(), zorder=2)
    positive = reports[0]["positive_class"]
    subject = "the answer" if positive is None else printable(positive)
    axes.set(
        title="Calibration (larger dots hold more rows)",
        xlabel=f"probability given to {subject}",
        ylabel="how often it was so",
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))


def _series(points: list[dict[str, float]], *keys: str) -> list[list[float]]:
    return [[point[key] for point in points] for key in keys]
