"""`sdstream learn`: teach the daemon a file."""

from __future__ import annotations

import re
import time
from typing import TYPE_CHECKING

import click

from sdstream_cli.connection import Connection, connection_options
from sdstream_cli.failures import Failure, explained, listed, note
from sdstream_cli.files.options import LEARNING, FileOptions, file_options
from sdstream_cli.settings import json_option
from sdstream_cli.subjects import Subject, served

if TYPE_CHECKING:
    from sdstream_cli.files.datafile import DataFile
    from sdstream_cli.upload import Bookmark


@click.command()
@click.argument("file")
@file_options(*LEARNING, "id")
@click.option("--resume", is_flag=True, help="Go on from where the same command was cut off.")
@click.option("--skip", type=click.IntRange(0), metavar="N", help="Start after N labelled rows.")
@connection_options
@json_option
def command(
    file: str,
    options: FileOptions,
    resume: bool,
    skip: int | None,
    connection: Connection,
    as_json: bool,
) -> None:
    """Teach the daemon's model the rows of FILE. The whole file is checked before any is sent."""
    from sdstream.protocol.codec import default_endpoint
    from sdstream_cli.screens import counted, show, show_json
    from sdstream_cli.upload import Bookmark

    if resume and skip is not None:
        raise click.UsageError("give --resume or --skip, not both")
    started = time.perf_counter()
    with connection.open() as client:
        subject = served(client, may_be_new=True)
        with subject.open_file(file, options) as data:
            if (skip or 0) > data.rows:
                raise Failure(f"{data.name} has only {counted(data.rows, 'labelled row')}")
            endpoint = connection.endpoint or default_endpoint()
            bookmark = Bookmark(data.storage.path, options, endpoint, client.model)
            bookmark.start(resume, skip)
            skipped = bookmark.rows
            _prepare(subject, data)
            _upload(subject, data, bookmark)
    rows, seconds = data.rows - skipped, time.perf_counter() - started
    if as_json:
        show_json({"rows": rows, "skipped": skipped, "unlabelled": data.unlabelled})
    else:
        more = f" after the first {skipped:,}" if skipped else ""
        show(f"Taught {client.model!r} {counted(rows, 'row')}{more} in {seconds:.1f} s.")
    if subject.facts.get("paused"):
        note(f"{client.model!r} is paused: the rows are stored, and learned when it resumes")


def _prepare(subject: Subject, data: DataFile) -> None:
    """Give a new model the file's settings, and point out columns that an old one never saw."""
    new = set(data.features.values()) - set(subject.features)
    if new and subject.facts["rows_learned"]:
        note(f"{data.name}: new to {subject.name!r}: {listed(new)}")
    subject.declare(data)


def _upload(subject: Subject, data: DataFile, bookmark: Bookmark) -> None:
    from sdstream_cli.screens import progress
    from sdstream_cli.upload import send

    try:
        with explained(), progress("Learning", data.rows, bookmark.rows) as advance:
            for chunk in data.chunks(bookmark.rows):
                send(subject.model, chunk, bookmark)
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
