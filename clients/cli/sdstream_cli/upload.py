"""Sends a file's rows to the daemon so that a run cut off anywhere can go on without repeats.

Before each chunk, a bookmark records the run's name and the rows acknowledged. Together they name
the chunk, so the daemon recognises whatever part of it comes a second time.
"""

import hashlib
import json
import os
from pathlib import Path

from sdstream.persistence.modelfile import write_atomically
from sdstream_cli.failures import Failure, interrupt_deferred
from sdstream_cli.files.chunks import Chunk
from sdstream_cli.files.options import FileOptions
from sdstream_client import Client

VERSION = 2
# These always name a bookmark, and later options only when given, so that an upgrade finds it.
FIRST_OPTIONS = (
    *("target", "id", "weight", "time", "order_by", "ignore", "categorical", "shuffle", "seed"),
    *("encoding", "decimal", "date_format", "features"),
)


class Bookmark:
    """How far the learning of one file, with one set of options, into one model has come."""

    def __init__(self, content: Path, options: FileOptions, endpoint: str, model: str) -> None:
        with content.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        named = ", ".join(
            f"{name}={value!r}"
            for name, value in vars(options).items()
            if name in FIRST_OPTIONS or value != getattr(FileOptions, name)
        )
        digest.update(f"(FileOptions({named}), {endpoint!r}, {model!r})".encode())
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        self._path = home / "sdstream-learn" / f"{digest.hexdigest()[:32]}.json"
        self.run, self.rows, self.in_doubt = os.urandom(16).hex(), 0, 0
        self.undo: str | None = None  # the command that undoes the whole run

    def start(self, resume: bool, skip: int | None) -> None:
        if skip is not None:
            self.rows = skip
        elif self._path.exists():
            self._load(resume)
        elif resume:
            raise Failure("no run with this file, model and options is unfinished; drop --resume")

    def _load(self, resume: bool) -> None:
        saved = json.loads(self._path.read_bytes())
        self.run, self.rows, self.in_doubt = saved["run"], saved["rows"], saved["in_doubt"]
        self.undo = saved.get("undo")
        if not resume:
            raise Failure(
                f"an earlier run stopped after {self.rows:,} rows; "
                "give --resume to go on, or --skip 0 to learn them all again"
            )
        if self.in_doubt and saved["version"] != VERSION:  # which cut the file in other places
            raise Failure(
                f"this release cannot tell which of the {self.in_doubt:,} rows after row "
                f"{self.rows:,} were stored; give --skip {self.rows + self.in_doubt} to repeat "
                f"none, or --skip {self.rows} to lose none"
            )

    def save(self) -> None:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        state = {"run": self.run, "rows": self.rows, "in_doubt": self.in_doubt}
        state |= {"undo": self.undo}
        text = json.dumps({"version": VERSION, **state})
        write_atomically(self._path, text.encode())

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


def send(client: Client, chunk: Chunk, bookmark: Bookmark) -> None:
    """Learn a chunk and move the bookmark past it. A first Ctrl-C waits for that."""
    with interrupt_deferred():
        bookmark.in_doubt = len(chunk)
        bookmark.save()
        once = f"{bookmark.run}:{bookmark.rows}"
        client.learn_many(chunk.table, chunk.labels, chunk.weights, once=once)
        bookmark.rows, bookmark.in_doubt = bookmark.rows + len(chunk), 0
        bookmark.save()
