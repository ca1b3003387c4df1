"""`sdstream predict`: a prediction for each row of a file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from sdstream_cli.connection import Connection, connection_options
from sdstream_cli.failures import listed, note
from sdstream_cli.files.options import PREDICTING, FileOptions, file_options
from sdstream_cli.model_source import ModelSource, model_file_option, open_model
from sdstream_cli.settings import NewFile, follow_option, refuse_overwrite

if TYPE_CHECKING:
    from sdstream_cli.files.datafile import DataFile


@click.command()
@click.argument("file")
@file_options(*PREDICTING)
@click.option("--output", "-o", type=NewFile(), help="Write here, not to standard output.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "jsonl"]),
    help="[default: jsonl with --follow or if the output's name says so, else csv]",
)
@click.option(
    "--reasons",
    type=click.IntRange(0, 100),
    default=0,
    metavar="N",
    help="Add the N features that weighed most in each answer.",
)
@click.option("--remember", is_flag=True, help="Keep each row by its --id, for `sdstream label`.")
@click.option("--new-columns", is_flag=True, help="Also remember columns that the model lacks.")
@follow_option
@model_file_option
@connection_options
def command(
    file: str,
    options: FileOptions,
    output: Path | None,
    form: str | None,
    reasons: int,
    remember: bool,
    new_columns: bool,
    follow: bool,
    model_file: Path | None,
    connection: Connection,
) -> None:
    """Predict each row of FILE, with the probability of every class."""
    from sdstream_cli import following
    from sdstream_cli.output import is_json, open_writer
    from sdstream_cli.screens import progress

    if remember and (model_file or not options.id):
        raise click.UsageError("--remember needs --id, and a daemon in place of --model-file")
    form = "jsonl" if is_json(output, form) or (follow and not form and not output) else "csv"
    refuse_overwrite(file, output)
    refuse_overwrite(model_file, output)
    with open_model(connection, model_file, may_be_new=remember) as source:
        classes = source.facts["classes"]
        if not remember:
            source.require_learning()
        if follow:
            following.prepare(source, options)
            with open_writer(output, form, options.id, classes, reasons) as writer:

                def answer(lines: list[following.Line]) -> None:
                    ids, rows = [line.id for line in lines], following.batch_of(lines)
                    writer.write(ids, *source.answer(rows, ids if remember else None, reasons))

                known_only = remember and not new_columns
                return following.follow(file, options, source, answer, known_only)
        with source.open_file(file, options) as data:
            if not new_columns:
                _leave_out_new_columns(source, data, remember)
            if remember:
                data.refuse_reused_ids()
            source.declare(data.settings())
            id_name = options.id and data.column(options.id)
            with (
                open_writer(output, form, id_name, classes, reasons) as writer,
                progress("Predicting", data.rows, shown=not writer.stream.isatty()) as advance,
            ):
                for chunk in data.chunks():
                    ids = chunk.ids if remember else None
                    writer.write(chunk.ids, *source.answer(chunk.table, ids, reasons))
                    advance(len(chunk))


def _leave_out_new_columns(source: ModelSource, data: DataFile, remember: bool) -> None:
    """A remembered row is learned later, so a stray target column would give its label away."""
    unknown = [name for name, known in data.features.items() if not source.knows(known)]
    if unknown and source.features:
        data.ignore(unknown)
        if remember:
            note(f"{data.name}: left out, without --new-columns: {listed(unknown)}")
