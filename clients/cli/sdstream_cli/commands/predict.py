"""`sdstream predict`: a prediction for each row of a file."""

from pathlib import Path

import click

from sdstream_cli.connection import Connection, connection_options
from sdstream_cli.failures import listed, note
from sdstream_cli.files.options import PREDICTING, FileOptions, file_options
from sdstream_cli.settings import NewFile, refuse_overwrite
from sdstream_cli.subjects import model_file_option, open_subject

OTHER_FORMATS = (".bz2", ".gz", ".parquet", ".tsv", ".xls", ".xlsx", ".xz", ".zip", ".zst")


@click.command()
@click.argument("file")
@file_options(*PREDICTING)
@click.option("--output", "-o", type=NewFile(), help="Write here, not to standard output.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "jsonl"]),
    help="[default: jsonl if the output's name says so, else csv]",
)
@click.option("--remember", is_flag=True, help="Keep each row by its --id, for `sdstream label`.")
@click.option("--new-columns", is_flag=True, help="Also remember columns that the model lacks.")
@model_file_option
@connection_options
def command(
    file: str,
    options: FileOptions,
    output: Path | None,
    form: str | None,
    remember: bool,
    new_columns: bool,
    model_file: Path | None,
    connection: Connection,
) -> None:
    """Predict each row of FILE, with the probability of every class."""
    from sdstream_cli.output import PredictionWriter
    from sdstream_cli.screens import progress

    if remember and (model_file or not options.id):
        raise click.UsageError("--remember needs --id, and a daemon in place of --model-file")
    if output and output.suffix.lower() in OTHER_FORMATS:
        raise click.UsageError(f"--output is plain CSV or JSON Lines, not {output.suffix}")
    refuse_overwrite(file, output)
    refuse_overwrite(model_file, output)
    as_json = form == "jsonl" if form else str(output).lower().endswith(("json", "jsonl"))
    with (
        open_subject(connection, model_file, may_be_new=remember) as subject,
        subject.open_file(file, options) as data,
    ):
        if not remember:
            subject.require_learning()
        # A remembered row is learned later, so a stray target column would give its label away.
        learned = set(subject.features)
        unknown = [name for name, known in data.features.items() if known not in learned]
        if unknown and learned and not new_columns:
            data.ignore(unknown)
            if remember:
                note(f"{data.name}: left out, without --new-columns: {listed(unknown)}")
        if remember:
            subject.declare(data)
        with (
            click.open_file(output or "-", "w", "utf-8") as stream,
            progress("Predicting", data.rows, shown=not stream.isatty()) as advance,
        ):
            id_name = options.id and data.column(options.id)
            writer = PredictionWriter(stream, as_json, id_name, subject.facts["classes"])
            for chunk in data.chunks():
                if model_file:
                    answer = subject.model.classes, subject.model.predict_batch(chunk.table)
                else:
                    ids = chunk.ids if remember else None
                    answer = subject.model.predict_batch(chunk.table, ids=ids)
                writer.write(chunk.ids, *answer)
                advance(len(chunk))
