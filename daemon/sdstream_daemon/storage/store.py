"""The SQLite database, and the thread that waits for the disk so that the server need not."""

import asyncio
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from sdstream.protocol.errors import DaemonError, StorageError
from sdstream_daemon.faults import StartError, as_refusal, log

T = TypeVar("T")
Db: TypeAlias = sqlite3.Connection
Job: TypeAlias = tuple[Callable[[Db], Any], asyncio.Future[Any]]

FILE_NAME = "state.db"
OLDEST_SQLITE = 3, 24
MAX_VARIABLES = 999  # in one statement, in older releases of SQLite
MAX_GROUP = 256
COMPLAIN_EVERY = 60.0


class Store:
    """Runs jobs in the order given. Those that wait together share a transaction and a sync.

    A job is all or nothing. It may be run twice, so it must change nothing but the database.
    """

    def __init__(self, folder: Path, upgrade: Callable[[Db], None]) -> None:
        self.path = folder / FILE_NAME
        self.commits = 0
        self._db = connect(self.path, upgrade)
        self._using = threading.Lock()
        self._complained = -COMPLAIN_EVERY
        self._loop = asyncio.get_running_loop()
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="sdstream-store", daemon=True)
        self._thread.start()

    def run(self, job: Callable[[Db], T]) -> asyncio.Future[T]:
        """The job's result, once its changes are on disk."""
        future = self._loop.create_future()
        self._jobs.put((job, future))
        return future

    @property
    def queue_depth(self) -> int:
        return self._jobs.qsize()

    async def probe(self, size: int) -> None:
        """Raise unless the disk takes this many bytes."""
        await self.run(lambda db: db.execute("REPLACE INTO meta VALUES ('', zeroblob(?))", [size]))
        await self.run(lambda db: db.execute("DELETE FROM meta WHERE name = ''"))

    def copy_to(self, path: Path) -> None:
        """Write a consistent copy. Any thread may call this, and commits go on meanwhile."""
        with closing(sqlite3.connect(self.path)) as db, closing(sqlite3.connect(path)) as copy:
            copy.execute("PRAGMA journal_mode = OFF")
            db.backup(copy)

    def scrub(self) -> None:
        """Leave no byte of a deleted row in the database's files. Commits wait meanwhile.

        `secure_delete` would not do: SQLite leaves copies of the rows that it moves between pages.
        Any thread may call this.
        """
        folder = str(self.path.parent).replace("'", "''")
        with self._using:
            # The new database is built in a temporary file, for which /tmp may be too small.
            self._db.executescript(
                f"""PRAGMA temp_store = FILE; PRAGMA temp_store_directory = '{folder}';
                VACUUM; PRAGMA temp_store = MEMORY"""
            )
            if scalar(self._db, "PRAGMA wal_checkpoint(TRUNCATE)"):
                raise StorageError(f"another program is reading {self.path}; stop it and try again")

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()
        self._db.close()

    def _work(self) -> None:
        while job := self._jobs.get():
            group = [job]
            while len(group) < MAX_GROUP and not self._jobs.empty():
                if (job := self._jobs.get()) is None:
                    self._jobs.put(None)
                    break
                group.append(job)
            with self._using:
                outcomes = self._commit(group)
            self._loop.call_soon_threadsafe(_deliver, group, outcomes)

    def _commit(self, group: list[Job]) -> list[Any]:
        changes = self._db.total_changes
        try:
            self._db.execute("BEGIN")
            if len(group) == 1:
                outcomes = [group[0][0](self._db)]
            else:
                outcomes = [self._attempt(job) for job, _ in group]
            self._db.commit()
        except Exception as error:
            self._db.rollback()
            if len(group) > 1:  # the reads among them, and the smaller writes, may still succeed
                return [self._commit([job])[0] for job in group]
            if isinstance(error, sqlite3.Error):
                self._complain(error)
            return [as_refusal(error)]
        self.commits += self._db.total_changes > changes
        return outcomes

    def _attempt(self, job: Callable[[Db], Any]) -> Any:
        self._db.execute("SAVEPOINT job")
        try:
            outcome = job(self._db)
        except sqlite3.Error:
            raise  # SQLite may have ended the whole transaction
        except Exception as error:
            self._db.execute("ROLLBACK TO job")
            outcome = as_refusal(error)
        self._db.execute("RELEASE job")
        return outcome

    def _complain(self, error: sqlite3.Error) -> None:
        if time.monotonic() - self._complained >= COMPLAIN_EVERY:
            self._complained = time.monotonic()
            log.error("cannot commit to %s, so writes are refused: %s", self.path, error)


def _deliver(group: list[Job], outcomes: list[Any]) -> None:
    for (_, future), outcome in zip(group, outcomes, strict=True):
        if future.cancelled():
            continue
        if isinstance(outcome, DaemonError):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def connect(path: Path, upgrade: Callable[[Db], None]) -> Db:
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        needed = ".".join(map(str, OLDEST_SQLITE))
        raise StartError(f"this Python has SQLite {sqlite3.sqlite_version}; {needed} is needed")
    try:
        db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        db.executescript(
            """PRAGMA journal_mode = WAL;
            PRAGMA synchronous = FULL;
            PRAGMA secure_delete = OFF;
            PRAGMA journal_size_limit = 16777216;
            PRAGMA temp_store = MEMORY;"""
        )
        upgrade(db)
    except sqlite3.Error as error:
        raise StartError(f"cannot open {path}: {error}") from None
    return db


def run_script(db: Db, script: str) -> None:
    """Like `executescript`, which would commit the open transaction first."""
    statement = ""
    for part in script.split(";"):
        if sqlite3.complete_statement(statement := f"{statement}{part};"):
            db.execute(statement)
            statement = ""


def scalar(db: Db, query: str, *values: object) -> Any:
    """The first column of the first row, or None if there is no row."""
    row = db.execute(query, values).fetchone()
    return row and row[0]


def insert(db: Db, statement: str, rows: Sequence[Sequence[Any]]) -> int:
    """Run `statement VALUES …` for many rows. Returns how many rows it changed.

    `executemany` would give up the GIL for each row, and then have to wait for it.
    """
    if not rows:
        return 0
    marks = f"({','.join('?' * len(rows[0]))})"
    return sum(
        db.execute(f"{statement} VALUES {','.join([marks] * len(part))}", [*chain(*part)]).rowcount
        for part in _parts(rows, MAX_VARIABLES // len(rows[0]))
    )


def select(db: Db, query: str, wanted: Sequence[Any], *values: Any) -> list[Any]:
    """The rows of `query IN (wanted)`."""
    return [
        row
        for part in _parts(wanted, MAX_VARIABLES - len(values))
        for row in db.execute(f"{query} IN ({','.join('?' * len(part))})", (*values, *part))
    ]


def _parts(items: Sequence[Any], most: int) -> Iterator[Sequence[Any]]:
    """Parts whose lengths are powers of 2, so that few statements are compiled and all are kept."""
    start = 0
    while start < len(items):
        size = 1 << (min(most, len(items) - start).bit_length() - 1)
        yield items[start : start + size]
        start += size


def get_meta(db: Db, name: str) -> Any:
    return scalar(db, "SELECT value FROM meta WHERE name = ?", name)


def set_meta(db: Db, name: str, value: object) -> None:
    if get_meta(db, name) != value:  # so that a daemon can start on a full disk
        db.execute("REPLACE INTO meta VALUES (?, ?)", (name, value))
