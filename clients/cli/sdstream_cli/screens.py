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


def moment(epoch_seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(epoch_seconds))


def score_table(reports: dict[str, Report], extra: Iterable[Sequence[str]] = ()) -> Table:
    """The scores of some models side by side, above the baselines of the first."""
    first = next(iter(reports.values()))
    lines: list[tuple[str, str, Callable[[Any], str]]] = [
        ("accuracy", "accuracy", percent),
        (f"  last {counted(first['recent_rows'], 'row')}", "recent_accuracy", percent),
        ("baseline: majority class", "majority_accuracy", percent),
        ("baseline: last label", "repeat_last_accuracy", percent),
        ("log loss", "log_loss", figure),
        (f"  last {counted(first['recent_rows'], 'row')}", "recent_log_loss", figure),
        ("ROC AUC", "roc_auc", figure),
        (f"average precision of {first['positive_class']}", "average_precision", figure),
        ("calibration error", "calibration_error", percent),
        ("drift alarms", "drift_alarms", count),
    ]
    rows = [
        [title, *(form(report[key]) for report in reports.values())]
        for title, key, form in lines
        if first[key] is not None
    ]
    if first["unanswered"] > 1:  # the very first row never has an answer
        rows.append(["no answer (not scored)", *(count(r["unanswered"]) for r in reports.values())])
    return table(["", *reports], [*rows, *extra])


def class_table(report: Report, title: str = "class") -> Table:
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
    return table([title, "rows", "precision", "recall", *said], rows)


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
