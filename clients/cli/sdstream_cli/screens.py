"""What the commands print: tables that are plain text in a pipe, progress bars and JSON."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from sdstream_cli.failures import printable

Report = dict[str, Any]

MOST_CONFUSED = 10  # classes in a full confusion matrix
ABSENT = "-"
UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3), ("µs", 1e-6))


def show(*parts: RenderableType | None) -> None:
    """Print the parts with a blank line between them."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000
    with console.capture() as captured:
        for part in filter(None, parts):
            console.print(part, "" if isinstance(part, str | Text) else Text(), sep="\n")
    text = "\n".join(line.rstrip() for line in captured.get().rstrip().splitlines())
    click.echo(text.encode(console.encoding, "backslashreplace").decode(console.encoding))


def show_json(data: Any) -> None:
    click.echo(json.dumps(data))


def table(
    header: Sequence[Any], rows: Iterable[Sequence[Any]], left: Sequence[int] = (0,)
) -> Table:
    """Figures are set right, and the columns in `left` left. No cell is read as markup."""
    grid = Table(box=None, pad_edge=False, show_header=any(name != "" for name in header))
    for j, name in enumerate(header):
        grid.add_column(_cell(name), justify="left" if j in left else "right", overflow="fold")
    for row in rows:
        grid.add_row(*map(_cell, row))
    return grid


def _cell(value: Any) -> Text:
    return value if isinstance(value, Text) else Text(printable(value))


def heading(text: str) -> Text:
    return Text(printable(text), "bold")


def percent(share: float | None) -> str:
    return ABSENT if share is None else f"{share:.2%}"


def figure(value: float | None, digits: int = 4) -> str:
    return ABSENT if value is None else f"{value:,.{digits}f}"


def count(n: float | None) -> str:
    return figure(n, 0)


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 'es' if noun.endswith('s') else 's'}"


def size(n_bytes: float) -> str:
    return f"{n_bytes / 1e6:,.1f} MB" if n_bytes >= 1e6 else f"{n_bytes / 1e3:.0f} kB"


def span(seconds: float) -> str:
    unit, length = next((u for u in UNITS if seconds >= u[1]), UNITS[-1])
    return (
        f"{seconds / length:.3g} {unit}"
        if seconds < 999 * length
        else f"{seconds / length:,.0f} {unit}"
    )


def moment(epoch_seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(epoch_seconds))


def score_table(reports: dict[str, Report], extra: Iterable[Sequence[str]] = ()) -> Table:
    """The scores of some models side by side, above the baselines of the first."""
    first = next(iter(reports.values()))
    recent = f"  last {counted(first['recent_rows'], 'row')}"
    is_all = (
        first["recent_rows"] == first.get("rows_scored", first.get("rows")) - first["unanswered"]
    )
    lines: list[tuple[str, str, Callable[[Any], str]]] = [
        ("accuracy", "accuracy", percent),
        (recent, "recent_accuracy", percent),
        ("baseline: majority class", "majority_accuracy", percent),
        ("baseline: last label", "repeat_last_accuracy", percent),
        ("log loss", "log_loss", figure),
        (recent, "recent_log_loss", figure),
        ("ROC AUC", "roc_auc", figure),
        (recent, "recent_roc_auc", figure),
        (f"average precision of {first['positive_class']}", "average_precision", figure),
        (recent, "recent_average_precision", figure),
        ("calibration error", "calibration_error", percent),
        ("drift alarms", "drift_alarms", count),
    ]
    rows = [
        [title, *(form(report[key]) for report in reports.values())]
        for title, key, form in lines
        if first[key] is not None and not (title is recent and is_all)
    ]
    if first["unanswered"] > 1:  # the very first row never has an answer
        rows.append(["no answer (not scored)", *(count(r["unanswered"]) for r in reports.values())])
    return table(["", *reports], [*rows, *extra])


def class_table(report: Report) -> Table:
    """Each class's figures, and what it was taken for."""
    classes, confusion = report["per_class"], report["confusion"]
    order = sorted(range(len(classes)), key=lambda c: -classes[c]["rows"])
    is_small = len(classes) <= MOST_CONFUSED
    rows = []
    for c in order:
        if is_small:
            taken = [count(confusion[c][other]) for other in order]
        else:
            n, other = max((n, other) for other, n in enumerate(confusion[c]) if other != c)
            taken = [f"{classes[other]['label']} ({n:,})" if n else ABSENT]
        label, n_rows, precision, recall, _ = classes[c].values()
        rows.append([label, count(n_rows), percent(precision), percent(recall), *taken])
    said = [f"as {classes[c]['label']}" for c in order] if is_small else ["most mistaken for"]
    return table(["class", "rows", "precision", "recall", *said], rows)


def threshold_table(report: Report) -> Table | None:
    """With two classes, what each threshold flags. With more, what it leaves to a person."""
    if report["positive_class"] is None:
        lines, n, shares = report["deferral"], "deferred", ["share", "accuracy"]
        header = ["if less sure than", "left to a person", "of all", "accuracy on the others"]
    else:
        lines, n, shares = report["thresholds"], "flagged", ["share", "precision", "recall"]
        header = [f"flag {report['positive_class']} from", n, "of all", "precision", "recall"]
    # Of thresholds that make no difference, the strictest is enough.
    distinct = {line[n]: line for line in lines if line[shares[1]] is not None}.values()
    rows = [
        [f"{line['threshold']:g}", count(line[n]), *(percent(line[key]) for key in shares)]
        for line in distinct
    ]
    return table(header, rows) if rows else None


def period_table(report: Report, by: str, last: int = 0) -> Table:
    """The scores of each day or week."""
    columns: list[tuple[str, str, Callable[[Any], str]]] = [
        ("rows", "rows", count),
        ("accuracy", "accuracy", percent),
        ("log loss", "log_loss", figure),
    ]
    if report["positive_class"] is not None:
        columns.insert(1, ("positives", "positives", count))
        columns += [
            ("ROC AUC", "roc_auc", figure),
            ("average precision", "average_precision", figure),
        ]
    rows = [
        [period["start"], *(form(period[key]) for _, key, form in columns)]
        for period in report[f"{by}s"][-last:]
    ]
    return table(["day" if by == "day" else "week from", *(title for title, _, _ in columns)], rows)


@contextmanager
def progress(
    doing: str, total: int, done: int = 0, shown: bool = True
) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal's standard error, and a function that moves it by some rows."""
    if not (shown and sys.stderr.isatty()):
        yield lambda rows: None
        return
    from rich import progress as bars

    columns = (bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn())
    with bars.Progress(
        doing, *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda rows: bar.advance(task, rows)
