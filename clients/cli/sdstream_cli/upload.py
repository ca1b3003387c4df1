"""Sends a file's rows to the daemon so that a run cut off anywhere can go on without repeats.

Before each chunk, a bookmark records the client id and the rows acknowledged. The chunk's sequence
numbers follow from those, so the daemon recognises whatever part of it comes a second time.
"""

import hashlib
import json
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sdstream.modelfile import write_atomically
from sdstream_cli.failures import Failure
from sdstream_cli.files.datafile import Chunk
from sdstream_client import Client
from sdstream_client.link import Link, Plan
from sdstream_client.splitting import Rows, pipeline

VERSION = 1
DAEMON_REMEMBERS = 23 * 3600  # an hour short of how long it keeps an idle client


class Bookmark:
    """How far the learning of one file, with one set of options, into one model has come."""

    def __init__(self, content: Path, *purpose: object) -> None:
        with content.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(repr(purpose).encode())
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        self._path = home / "sdstream-learn" / f"{digest.hexdigest()[:32]}.json"
        self.client, self.rows, self.in_doubt = os.urandom(16), 0, 0

    def start(self, resume: bool, skip: int | None) -> None:
        if skip is not None:
            self.rows = skip
        elif self._path.exists():
            self._load(resume)
        elif resume:
            raise Failure("no run with this file, model and options is unfinished; drop --resume")

    def _load(self, resume: bool) -> None:
        saved = json.loads(self._path.read_bytes())
        self.client = bytes.fromhex(saved["client"])
        self.rows, self.in_doubt = saved["rows"], saved["in_doubt"]
        if not resume:
            raise Failure(
                f"an earlier run stopped after {self.rows:,} rows; "
                "give --resume to go on, or --skip 0 to learn them all again"
            )
        if self.in_doubt and time.time() - saved["time"] > DAEMON_REMEMBERS:
            raise Failure(
                f"the daemon no longer knows which of the {self.in_doubt:,} rows after row "
                f"{self.rows:,} it stored; give --skip {self.rows + self.in_doubt} to repeat none, "
                f"or --skip {self.rows} to lose none"
            )

    def save(self) -> None:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        state = {"client": self.client.hex(), "rows": self.rows, "in_doubt": self.in_doubt}
        text = json.dumps({"version": VERSION, "time": time.time(), **state})
        write_atomically(self._path, text.encode())

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


def send(client: Client, chunk: Chunk, bookmark: Bookmark) -> None:
    """Learn a chunk and move the bookmark past it. A first Ctrl-C waits for that."""
    rows = Rows(len(chunk), chunk.table, chunk.labels, chunk.weights)
    request = {"op": "learn_many", "model": client.model}

    def work(link: Link) -> Plan[object]:
        link.client, link.seq = bookmark.client, bookmark.rows
        return pipeline(link, request, rows, rows.cut(), writes=True)

    with _interrupt_deferred():
        bookmark.in_doubt = len(chunk)
        bookmark.save()
        client._run(client._router.to_writer(client.model, work))
        bookmark.rows, bookmark.in_doubt = bookmark.rows + len(chunk), 0
        bookmark.save()


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    interrupts = []

    def defer(number: int, frame: object) -> None:
        interrupts.append(number)
        if len(interrupts) > 1:
            raise KeyboardInterrupt

    usual = {number: signal.signal(number, defer) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
    if interrupts:
        raise KeyboardInterrupt
