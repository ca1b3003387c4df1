"""`sdstream label`: give the labels of rows that were predicted earlier."""

import dataclasses
from collections import Counter

import click

from sdstream_cli.connection import Connection, connection_options
from sdstream_cli.failures import PARTLY_DONE, Failure
from sdstream_cli.files.options import SPELLING, FileOptions, file_options
from sdstream_cli.settings import json_option

REFUSALS = {
    "unknown_id": "unknown (never predicted with an id, or without --remember)",
    "expired_id": "expired",
    "already_learned": "already learned",
}


@click.command()
@click.argument("file")
@file_options("id", "target", "weight", *SPELLING)
@connection_options
@json_option
def command(file: str, options: FileOptions, connection: Connection, as_json: bool) -> None:
    """Label rows that were predicted with an id. FILE has the ids and the labels, in any order.

    It is safe to run again: no row is learned twice.
    """
    from sdstream_cli.files.datafile import open_file
    from sdstream_cli.screens import counted, progress, show, show_json

    options = dataclasses.replace(options, id=options.id or "id", features=False)
    outcomes: Counter[str] = Counter()
    examples: dict[str, str] = {}
    with (
        connection.open() as client,
        open_file(file, options, classes=client.classes()) as data,
        progress("Labelling", data.rows) as advance,
    ):
        for chunk in data.chunks():
            results = client.label_many(chunk.ids, chunk.labels, chunk.weights)
            outcomes.update(results)
            examples = dict(zip(reversed(results), reversed(chunk.ids), strict=True)) | examples
            advance(len(chunk))
    if as_json:
        show_json({outcome: outcomes[outcome] for outcome in ("ok", *REFUSALS)})
    else:
        show(f"Stored {counted(outcomes['ok'], 'label')} for {connection.model!r}.")
    refused = [
        f"{counted(n, 'id')} {REFUSALS.get(outcome, outcome)}, such as {examples[outcome]!r}"
        for outcome, n in outcomes.items()
        if outcome != "ok"
    ]
    if refused:
        raise Failure("; ".join(refused), PARTLY_DONE)
