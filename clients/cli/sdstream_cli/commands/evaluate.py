"""`sdstream evaluate`: how well would a model have done on this file?"""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sdstream_cli.files.options import LEARNING, FileOptions, file_options
from sdstream_cli.settings import NewFile, json_option, read_settings, refuse_overwrite, set_option

if TYPE_CHECKING:
    from sdstream.estimator.base import Estimator
    from sdstream_cli.evaluation import Delay


@click.command()
@click.argument("file")
@file_options(*LEARNING, "id", "time")
@click.option("--delay", default="0", metavar="ROWS|SPAN", help="How late labels are: 1000, or 3d.")
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    default=["sd"],
    metavar="KINDS",
    help="Models to compare, as in sd,sd:size=small.  [default: sd]",
)
@set_option
@click.option("--plot", type=NewFile(".png", ".svg", ".pdf"), help="Draw the run in this image.")
@click.option("--save", type=NewFile(), help="Save the first model in this file.")
@json_option
def command(
    file: str,
    options: FileOptions,
    delay: str,
    kinds: tuple[str, ...],
    settings: dict[str, Any],
    plot: Path | None,
    save: Path | None,
    as_json: bool,
) -> None:
    """Predict each row of FILE, then learn it, and score the predictions. Needs no daemon."""
    from sdstream_cli import screens
    from sdstream_cli.evaluation import Trial
    from sdstream_cli.files.datafile import open_file

    refuse_overwrite(file, plot, save)
    wait, options = _read_delay(delay, options)
    specs = dict.fromkeys(spec.strip() for listed in kinds for spec in listed.split(","))
    with open_file(file, options) as data:
        shared = {"seed": options.seed, **data.settings(), **settings}
        trials = [Trial(spec, _create(spec, shared), wait, data.rows) for spec in specs]
        with screens.progress("Evaluating", data.rows * len(trials)) as advance:
            for chunk in data.chunks():
                for trial in trials:
                    trial.feed(chunk)
                    advance(len(chunk))
    reports = [trial.report() for trial in trials]
    if save:
        trials[0].finish()
        trials[0].model.save(save)
    if plot:
        from sdstream_cli.charts import plot_evaluation

        plot_evaluation(reports, Path(data.name).name, plot)
    if as_json:
        about = {"features": len(data.features), "unlabelled": data.unlabelled}
        screens.show_json(reports[0] | about | {"others": reports[1:]})
    else:
        _show(reports, data.name, len(data.features))


def _read_delay(delay: str, options: FileOptions) -> tuple[Delay, FileOptions]:
    from sdstream.protocol.codec import read_duration
    from sdstream_cli.evaluation import Delay

    if delay.isdecimal():
        if options.time:
            raise click.UsageError("--time goes with a --delay that has a unit, such as 90s or 3d")
        return Delay(rows=int(delay)), options
    if not delay[-1:].isalpha():
        raise click.UsageError("--delay is a whole number of rows, or a span such as 90s or 3d")
    seconds = read_duration(delay, "--delay")
    time = options.time or options.order_by
    if not time:
        raise click.UsageError(f"--delay {delay} needs --time COLUMN or --order-by COLUMN")
    if options.order_by and options.order_by.casefold() != time.casefold():
        raise click.UsageError("--time and --order-by must name the same column")
    return Delay(seconds=seconds), dataclasses.replace(options, time=time)


def _create(spec: str, shared: dict[str, Any]) -> Estimator:
    from sdstream import create

    kind, *own = spec.split(":")
    model = create(kind, **shared | read_settings(own))
    model.warm_up()  # so that its speed is not that of the compiler
    return model


def _show(reports: list[dict[str, Any]], name: str, n_features: int) -> None:
    from sdstream_cli.screens import (
        class_table,
        count,
        counted,
        heading,
        score_table,
        show,
        size,
    )

    rows, n_classes = reports[0]["rows"], len(reports[0]["per_class"])
    costs = [
        ["rows a second", *(count(rows / report["seconds"]) for report in reports)],
        ["memory", *(size(report["memory_bytes"]) for report in reports)],
    ]
    shape = [counted(rows, "row"), counted(n_features, "feature"), counted(n_classes, "class")]
    show(
        heading(f"{name}: {', '.join(shape)}"),
        score_table({report["kind"]: report for report in reports}, costs),
        *(class_table(report) for report in reports),
    )
