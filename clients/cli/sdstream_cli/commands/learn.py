"""`sdstream learn`: teach the daemon a file."""

from __future__ import annotations

import re
import sys
import time
from typing import TYPE_CHECKING

import click

from sdstream_cli.connection import Connection, connection_options
from sdstream_cli.failures import Failure, explained, listed, note
from sdstream_cli.files.options import LEARNING, FileOptions, file_options
from sdstream_cli.model_source import ModelSource, note_undo, prepare_undo, served
from sdstream_cli.settings import follow_option, json_option

if TYPE_CHECKING:
    from sdstream_cli.files.datafile import DataFile
    from sdstream_cli.upload import Bookmark

SHORTEST_RUN = 10


@click.command()
@click.argument("file")
@file_options(*LEARNING, "id")
@click.option("--resume", is_flag=True, help="Go on from where the same command was cut off.")
@click.option("--skip", type=click.IntRange(0), metavar="N", help="Start after N labelled rows.")
@follow_option
@connection_options
@json_option
def command(
    file: str,
    options: FileOptions,
    resume: bool,
    skip: int | None,
    follow: bool,
    connection: Connection,
    as_json: bool,
) -> None:
    """Teach the daemon's model the rows of FILE.

    The whole file is checked before any is sent, and a snapshot is taken to undo it with.
    """
    from sdstream.protocol.addresses import default_endpoint
    from sdstream_cli.screens import counted, show, show_json
    from sdstream_cli.upload import Bookmark

    if resume + (skip is not None) + follow > 1:
        raise click.UsageError("give only one of --resume, --skip and --follow")
    started = time.perf_counter()
    with connection.open() as client:
        source = served(client, may_be_new=True)
        if source.facts.get("paused"):
            note(f"{client.model!r} is paused: the rows are stored, and learned when it resumes")
        if follow:
            return _follow(file, options, source, connection)
        with source.open_file(file, options) as data:
            if (skip or 0) > data.rows:
                raise Failure(f"{data.name} has only {counted(data.rows, 'labelled row')}")
            endpoint = connection.endpoint or default_endpoint()
            bookmark = Bookmark(data.storage.path, options, endpoint, client.model)
            bookmark.start(resume, skip)
            skipped = bookmark.rows
            _remark(source, data)
            source.declare(data.settings())
            if not resume:
                bookmark.undo = prepare_undo(source, connection)
            note_undo(bookmark.undo)
            _upload(source, data, bookmark)
    rows, seconds = data.rows - skipped, time.perf_counter() - started
    if as_json:
        counts = {"rows": rows, "skipped": skipped, "unlabelled": data.unlabelled}
        show_json(counts | {"undo": bookmark.undo})
    else:
        more = f" after the first {skipped:,}" if skipped else ""
        show(f"Taught {client.model!r} {counted(rows, 'row')}{more} in {seconds:.1f} s.")


def _remark(source: ModelSource, data: DataFile) -> None:
    new = [name for name in data.features.values() if not source.knows(name)]
    if new and source.facts["rows_learned"]:
        note(f"{data.name}: new to {source.name!r}: {listed(new)}")
    if len(data.target.counts) == 1 and data.rows >= SHORTEST_RUN:
        [label] = data.target.counts
        note(
            f"{data.name}: all {data.rows:,} rows are of one class, {label!r}, and a long run "
            "of one class teaches the model that the others have gone. If these are late labels, "
            "give them to `sdstream label`; otherwise learn them among rows of the other classes"
        )


def _upload(source: ModelSource, data: DataFile, bookmark: Bookmark) -> None:
    from sdstream_cli.screens import progress
    from sdstream_cli.upload import send

    try:
        with explained(), progress("Learning", data.rows, bookmark.rows) as advance:
            for chunk in data.chunks(bookmark.rows):
                send(source.model, chunk, bookmark)
                advance(len(chunk))
    except Failure as failure:
        acknowledged = bookmark.rows + getattr(failure.__cause__, "acknowledged", 0)
        # The client counts the rows of one chunk, which would only confuse.
        cause = re.sub(r"; [\d,]+ of [\d,]+ rows were acknowledged.*", "", failure.message)
        bookmark.save()
        raise Failure(
            f"{cause}. {acknowledged:,} of the file's {data.rows:,} rows were "
            "acknowledged; run the same command with --resume to go on",
            failure.exit_code,
        ) from failure
    bookmark.remove()


def _follow(file: str, options: FileOptions, source: ModelSource, connection: Connection) -> None:
    from sdstream_cli import following
    from sdstream_cli.output import write_json_lines

    def acknowledge(lines: list[following.Line]) -> None:
        answers = [{"line": line.number, "id": line.id or None, "result": "ok"} for line in lines]
        write_json_lines(sys.stdout, answers)

    def answer(lines: list[following.Line]) -> None:
        try:
            source.model.learn_many(following.batch_of(lines), *following.labels_of(lines))
        except Exception as error:
            stored = getattr(error, "acknowledged", 0)
            acknowledge(lines[:stored])
            del lines[:stored]  # so that only the others are tried again
            raise
        acknowledge(lines)

    following.prepare(source, options)
    note_undo(prepare_undo(source, connection))
    following.follow(file, options, source, answer)
