"""`sdstream evaluate`: how well would a model have done on this file?"""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sdstream_cli.files.options import LEARNING, FileOptions, file_options
from sdstream_cli.settings import NewFile, json_option, read_settings, refuse_overwrite, set_option

if TYPE_CHECKING:
    from sdstream.estimator.base import Estimator
    from sdstream.inputs.batches import Floats
    from sdstream.inputs.rows import Label
    from sdstream_cli.evaluation.plan import Budget, Plan, Span
    from sdstream_cli.files.chunks import Chunk
    from sdstream_cli.files.datafile import DataFile

PERIODS = {"hour": "h", "day": "d", "week": "w"}


@click.command()
@click.argument("file")
@file_options(*(name for name in LEARNING if name != "label_delay"), "id")
@click.option("--delay", default="0", metavar="ROWS|SPAN", help="How late labels are: 1000, or 3d.")
@click.option(
    "--since", metavar="DATE|SPAN|ROWS", help="Score only after a warm-up: 2025-03-01, 30d or 5000."
)
@click.option("--by", type=click.Choice(["day", "week"]), help="Show the scores of each.")
@click.option("--budget", metavar="N/SPAN", help="Flag only the riskiest rows, as in 100/d.")
@click.option("--against", metavar="COLUMN", help="Compare with your present probabilities.")
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    default=["sd"],
    metavar="KINDS",
    help="Models to compare, as in sd,sd:size=small.  [default: sd]",
)
@set_option
@click.option("--output", "-o", type=NewFile(), help="Write each row's probabilities here.")
@click.option("--plot", type=NewFile(".png", ".svg", ".pdf"), help="Draw the run in this image.")
@click.option("--save", type=NewFile(), help="Save the first model in this file.")
@json_option
def command(
    file: str,
    options: FileOptions,
    delay: str,
    since: str | None,
    by: str | None,
    budget: str | None,
    against: str | None,
    kinds: tuple[str, ...],
    settings: dict[str, Any],
    output: Path | None,
    plot: Path | None,
    save: Path | None,
    as_json: bool,
) -> None:
    """Replay FILE: predict each row, learn it when its label is due, and score the predictions."""
    from sdstream import warm_up
    from sdstream_cli import screens
    from sdstream_cli.evaluation import screen
    from sdstream_cli.evaluation.plan import Plan, Timeline
    from sdstream_cli.files.datafile import open_file

    refuse_overwrite(file, output, plot, save)
    refuse_overwrite(output, plot, save)
    wait, start = _span(delay, "--delay"), _start(since or "0")
    timed = {
        f"--delay {delay}": wait.seconds is not None,
        f"--since {since}": not (since or "0").isdecimal(),
        f"--by {by}": by,
        f"--budget {budget}": budget,
    }
    options = _with_time(options, [option for option, is_used in timed.items() if is_used])
    options = dataclasses.replace(options, against=against, keep_unlabelled=True)
    plan = Plan([], 0, wait, by=by or "day", budget=_budget(budget) if budget else None, **start)
    specs = dict.fromkeys(spec.strip() for listed in kinds for spec in listed.split(","))
    used = dict.fromkeys(spec.split(":")[0] for spec in specs)

    with open_file(file, options, meanwhile=lambda: warm_up(*used)) as data:
        from sdstream_cli.evaluation.trial import Trial, run  # after numba, which loads meanwhile

        plan = _fitted(plan, data, against)
        timeline, chosen = Timeline(plan), {"seed": options.seed, **settings}
        trials = [Trial(spec, _create(spec, data.settings(), chosen), plan) for spec in specs]
        with (
            _writing(output, data, options.id, plan.classes) as write,
            screens.progress("Evaluating", data.rows) as advance,
        ):
            run(trials, timeline.arrivals(data.chunks()), write, advance)
    reports = [trial.report() for trial in trials]
    about = {
        "features": len(data.features),
        "unlabelled": data.unlabelled,
        "warm_up_rows": timeline.warm_up_rows,
    }
    if not reports[0]["rows"]:
        raise click.UsageError(f"--since {since} leaves no row to score")
    if save:
        trials[0].finish()
        trials[0].model.save(save)
    if plot:
        from sdstream_cli.evaluation.charts import plot_evaluation

        plot_evaluation(reports, Path(data.name).name, plot)
    if as_json:
        screens.show_json(reports[0] | about | {"others": reports[1:]})
    else:
        screens.show(*screen.parts(reports, about, data.name, data.rows, by))


def _span(text: str, option: str) -> Span:
    from sdstream.protocol.values import read_duration
    from sdstream_cli.evaluation.plan import Span

    if text.isdecimal():
        return Span(rows=min(int(text), 2**62))
    if not text[-1:].isalpha():
        raise click.UsageError(
            f"{option} takes a whole number of rows, or a span such as 90s or 3d"
        )
    return Span(seconds=read_duration(text, option))


def _start(since: str) -> dict[str, Any]:
    from sdstream.inputs.rows import Moment, read_text

    if isinstance(moment := read_text(since), Moment):
        return {"since": float(moment)}
    if not re.fullmatch(r"[\d.]+ ?[a-z]*", since):
        raise click.UsageError(
            "--since takes a date such as 2025-03-01, a span such as 30d, or rows"
        )
    return {"warm_up": _span(since, "--since")}


def _budget(text: str) -> Budget:
    from sdstream.protocol.values import read_duration
    from sdstream_cli.evaluation.plan import Budget

    if found := re.fullmatch(r"([1-9]\d{0,9})/([\d.]*)([a-z]+)", text):
        span = (found[2] or "1") + PERIODS.get(found[3], found[3])
        if (seconds := read_duration(span, "--budget")) >= 1:
            return Budget(int(found[1]), seconds)
    raise click.UsageError("--budget takes a number of rows and a period, such as 100/d or 20/h")


def _with_time(options: FileOptions, needing: list[str]) -> FileOptions:
    if not needing:
        return options
    time = options.time or options.order_by
    if not time:
        raise click.UsageError(f"{needing[0]} needs --time COLUMN or --order-by COLUMN")
    if options.order_by and options.order_by.casefold() != time.casefold():
        raise click.UsageError("--time and --order-by must name the same column")
    return dataclasses.replace(options, time=time)


def _fitted(plan: Plan, data: DataFile, against: str | None) -> Plan:
    """The plan, with what only the file can tell."""
    from sdstream.inputs.rows import sorted_labels

    classes = sorted_labels(data.target.counts)
    if (plan.budget or against) and len(classes) != 2:
        option = "--against" if against else "--budget"
        raise click.UsageError(f"{option} needs two classes, and {data.name} has {len(classes):,}")
    return dataclasses.replace(
        plan,
        classes=classes,
        n_rows=data.rows,
        entities=data.settings().get("entities", ()),
        against=against and data.column(against),
    )


def _create(spec: str, of_columns: dict[str, Any], chosen: dict[str, Any]) -> Estimator:
    from sdstream.estimator.kinds import create, estimator_class

    kind, *own = spec.split(":")
    accepted = inspect.signature(estimator_class(kind)).parameters
    if "entities" in of_columns and "entities" not in accepted:  # to it, ids are only categories
        codes = [*of_columns.get("categorical", ()), *of_columns["entities"]]
        of_columns = of_columns | {"categorical": list(dict.fromkeys(codes))}
    usable = {name: value for name, value in of_columns.items() if name in accepted}
    return create(kind, **usable | chosen | read_settings(own))


@contextmanager
def _writing(
    path: Path | None, data: DataFile, id_column: str | None, classes: list[Label]
) -> Iterator[Callable[[Chunk, Floats], None]]:
    """A function that takes each chunk's probabilities. They are written in the file's order."""
    import numpy as np

    from sdstream_cli.output import open_writer

    if path is None:
        yield lambda chunk, proba: None
        return
    with open_writer(path, None, id_column and data.column(id_column), classes) as writer:
        if data.order is None:
            yield lambda chunk, proba: writer.write(chunk.ids, classes, proba)
            return
        held: list[tuple[list[str], Floats]] = []
        yield lambda chunk, proba: held.append((chunk.ids, proba))
        ids = [name for names, _ in held for name in names]
        all_proba = np.concatenate([proba for _, proba in held])
        for rows in np.array_split(data.order.argsort(), len(held)):
            writer.write([ids[i] for i in rows.tolist()] if ids else [], classes, all_proba[rows])
