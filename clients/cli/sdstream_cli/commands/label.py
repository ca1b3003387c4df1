"""`sdstream label`: give or correct the labels of rows that were predicted earlier."""

import dataclasses
import sys
from collections import Counter

import click

from sdstream_cli.connection import Connection, connection_options
from sdstream_cli.failures import PARTLY_DONE, Failure
from sdstream_cli.files.options import SPELLING, FileOptions, file_options
from sdstream_cli.model_source import ModelSource, note_undo, prepare_undo, served
from sdstream_cli.settings import follow_option, json_option

REFUSALS = {
    "unknown_id": "unknown (never predicted with an id, or without --remember)",
    "expired_id": "expired",
}


@click.command()
@click.argument("file")
@file_options("id", "target", "weight", *SPELLING)
@follow_option
@connection_options
@json_option
def command(
    file: str, options: FileOptions, follow: bool, connection: Connection, as_json: bool
) -> None:
    """Label rows that were predicted with an id. FILE has the ids and the labels, in any order.

    A row that has another label is corrected. It is safe to run again: no row is learned twice.
    """
    from sdstream_cli.files.datafile import open_file
    from sdstream_cli.screens import counted, progress, show, show_json

    options = dataclasses.replace(options, id=options.id or "id", features=False)
    outcomes: Counter[str] = Counter()
    examples: dict[str, str] = {}
    corrected = 0
    with connection.open() as client:
        source = served(client)
        if follow:
            return _follow(file, options, source, connection)
        with open_file(file, options, classes=source.facts["classes"]) as data:
            note_undo(undo := prepare_undo(source, connection))
            with progress("Labelling", data.rows) as advance:
                for chunk in data.chunks():
                    results = client.label_many(chunk.ids, chunk.labels, chunk.weights)
                    outcomes.update(results)
                    corrected += results.corrected
                    examples = dict(zip(results[::-1], chunk.ids[::-1], strict=True)) | examples
                    advance(len(chunk))
    if as_json:
        counts = {outcome: outcomes[outcome] for outcome in ("ok", *REFUSALS)}
        show_json(counts | {"corrected": corrected, "undo": undo})
    else:
        more = f", of which {corrected:,} corrected an earlier one" if corrected else ""
        show(f"Stored {counted(outcomes['ok'], 'label')} for {connection.model!r}{more}.")
    refused = [
        f"{counted(n, 'id')} {REFUSALS.get(outcome, outcome)}, such as {examples[outcome]!r}"
        for outcome, n in outcomes.items()
        if outcome != "ok"
    ]
    if refused:
        raise Failure("; ".join(refused), PARTLY_DONE)


def _follow(file: str, options: FileOptions, source: ModelSource, connection: Connection) -> None:
    from sdstream_cli import following
    from sdstream_cli.output import write_json_lines

    def answer(lines: list[following.Line]) -> None:
        ids = [line.id for line in lines]
        results = source.model.label_many(ids, *following.labels_of(lines))
        pairs = zip(lines, results, strict=True)
        answers = [{"line": line.number, "id": line.id, "result": r} for line, r in pairs]
        write_json_lines(sys.stdout, answers)

    following.prepare(source, options)
    note_undo(prepare_undo(source, connection))
    following.follow(file, options, source, answer)
