"""`sdstream train`: build a model file from past rows."""

import time
from pathlib import Path
from typing import Any

import click

from sdstream_cli.failures import note
from sdstream_cli.files.options import LEARNING, FileOptions, file_options
from sdstream_cli.on_ray import joined, ray_option
from sdstream_cli.settings import NewFile, json_option, refuse_overwrite, set_option


@click.command()
@click.argument("files", nargs=-1, required=True)
@file_options(*LEARNING, "id")
@click.option("--output", "-o", type=NewFile(), required=True, help="The model file to write.")
@click.option("--kind", default="sd", show_default=True, help="The kind of model.")
@set_option
@ray_option()
@click.option(
    "--shards",
    type=click.IntRange(1),
    metavar="N",
    help="With --ray: models to train and merge.  [default: one for each processor]",
)
@json_option
def command(
    files: tuple[str, ...],
    options: FileOptions,
    output: Path,
    kind: str,
    settings: dict[str, Any],
    address: str | None,
    shards: int | None,
    as_json: bool,
) -> None:
    """Learn FILES, oldest first, and write a model file that a daemon can import.

    With --ray the rows are dealt out to shards on a Ray cluster, whose models are then merged.
    Every node must find FILES at the same paths.
    """
    import sdstream
    from sdstream_cli import screens, training

    _check_files(files, output)
    if files[1:] and (options.shuffle or options.order_by):
        note("rows are reordered within each file; the files are learned in the order given")
    settings = {"seed": options.seed, **settings}
    sdstream.create(kind, **options.settings() | settings)  # a slip shows before any reading
    start = time.perf_counter()
    if address is None:
        if shards:
            raise click.UsageError("--shards goes with --ray")
        model, shards = training.train_here(files, options, kind, settings), 1
    else:
        if kind != "sd" or "-" in files or settings["seed"] is None:
            raise click.UsageError("--ray needs --kind sd, a seed, and files other than -")
        with joined(address, forward_logs=True):
            paths = [str(Path(file).absolute()) for file in files]
            model, shards = training.train_on_ray(paths, options, settings, shards)
    model.save(output)
    seconds = time.perf_counter() - start
    if as_json:
        screens.show_json({"rows": model.rows_learned, "shards": shards, "seconds": seconds})
    else:
        rows = screens.counted(model.rows_learned, "row")
        split = f" by {shards} shards" if shards > 1 else ""
        screens.show(screens.heading(f"{output}: {rows} learned{split} in {seconds:.1f} s"))


def _check_files(files: tuple[str, ...], output: Path) -> None:
    seen = set()
    for file in files:
        refuse_overwrite(file, output)
        if (path := Path(file).resolve()) in seen:
            raise click.UsageError(f"{file} is given twice, so its rows would count twice")
        seen.add(path)
