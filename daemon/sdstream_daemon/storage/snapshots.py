"""Snapshots: model files in one folder, and the rows that tie each to a position in the log."""

import asyncio
import errno
import math
import time
import zlib
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import sdstream
from sdstream.alerts.monitor import Monitor
from sdstream.errors import ModelFileError
from sdstream.estimator.base import Estimator
from sdstream.persistence import modelfile
from sdstream.protocol import codec
from sdstream.protocol.policy import DAY
from sdstream_daemon.storage import log
from sdstream_daemon.storage.records import Record, Span
from sdstream_daemon.storage.store import Db, Store, scalar

FOLDER_NAME = "snapshots"
LEAP_SECONDS = 3600.0  # after which a clock that was set forward is believed
SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOMEM  # which say nothing about the file


class Snapshot(NamedTuple):
    id: int
    position: int
    time: float
    rows_learned: int
    size: int
    pinned: bool
    file: str


class Image(NamedTuple):
    """A model at one position. It shares the learner's arrays, so nothing may be learned yet."""

    state: dict[str, Any]
    monitor: Any
    position: int
    rows_learned: int

    @classmethod
    def of(cls, estimator: Estimator, monitor: Monitor, position: int) -> "Image":
        """For a thread, and a model that is not being served."""
        return cls(estimator.freeze(), monitor.state(), position, estimator.rows_learned)


class Written(NamedTuple):
    """An image whose file is on disk, and needs its row."""

    position: int
    time: float
    rows_learned: int
    size: int
    file: str
    scores: bytes


def listing(db: Db, model: int) -> list[Snapshot]:
    query = f"SELECT {', '.join(Snapshot._fields)} FROM snapshots WHERE model = ? ORDER BY id"
    return [Snapshot(*row) for row in db.execute(query, (model,))]


def insert(db: Db, record: Record, written: Written, pinned: bool) -> int:
    query = f"""INSERT INTO snapshots (model, pinned, undone, {", ".join(Written._fields)})
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"""
    row = record.id, pinned, codec.encode(record.undone), *written
    return db.execute(query, row).lastrowid or 0


def undone_at(db: Db, snapshot: Snapshot) -> list[Span]:
    return list(codec.decode(scalar(db, "SELECT undone FROM snapshots WHERE id = ?", snapshot.id)))


def outdated(snapshots: list[Snapshot], base: int, oldest: float) -> list[Snapshot]:
    """All but what recovery needs and, back to the time `oldest`, each day's last and the pinned.

    A snapshot's age runs from when the next one was taken: until then it was the model.
    """
    return [
        snapshot
        for snapshot, after in pairwise(snapshots)
        if snapshot.id < base
        and (
            after.time < oldest or not (snapshot.pinned or snapshot.time // DAY < after.time // DAY)
        )
    ]


class Snapshots:
    """Only whoever holds a model's turn adds or removes its snapshots."""

    def __init__(self, state_dir: Path, store: Store, keep: float) -> None:
        self.folder = state_dir / FOLDER_NAME
        self.folder.mkdir(exist_ok=True)
        self._store, self._keep = store, keep
        self._lock = asyncio.Lock()
        self._unwanted: list[str] = []
        self._offset = time.time() - time.monotonic()
        self._leapt = math.inf  # since when the machine's clock has been further ahead than that

    def _now(self) -> float:
        """The time, unless the clock has leapt ahead lately: a slip must not expire snapshots."""
        steady = time.monotonic()
        offset = time.time() - steady
        self._leapt = min(self._leapt, steady)
        if offset <= self._offset + 1 or steady > self._leapt + LEAP_SECONDS:
            self._offset, self._leapt = offset, math.inf
        return steady + self._offset

    def prune(self, db: Db, record: Record) -> list[str]:
        """Delete what a new base makes needless. Returns the files to remove after the commit."""
        log.trim(db, record)
        unwanted = outdated(listing(db, record.id), record.base, self._now() - self._keep)
        db.executemany("DELETE FROM snapshots WHERE id = ?", [(old.id,) for old in unwanted])
        return [old.file for old in unwanted]

    def write(self, model: int, image: Image) -> Written:
        """For a thread."""
        began, file = time.time(), f"{model}-{time.time_ns()}.sdm"
        modelfile.save(image.state, self.folder / file)
        size = (self.folder / file).stat().st_size
        scores = zlib.compress(codec.encode(image.monitor), 1)
        return Written(image.position, began, image.rows_learned, size, file, scores)

    async def remove(self, files: Iterable[str] = ()) -> None:
        self._unwanted += files
        while self._unwanted and not self._lock.locked():
            await self._remove_one()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """No file is removed during the block, and none that is unwanted is left after it."""
        async with self._lock:
            try:
                yield
            finally:
                while self._unwanted:
                    await self._remove_one()

    async def _remove_one(self) -> None:
        await asyncio.to_thread((self.folder / self._unwanted.pop()).unlink, missing_ok=True)

    async def read(self, snapshot: Snapshot) -> tuple[Estimator, Monitor]:
        query = "SELECT scores FROM snapshots WHERE id = ?"
        packed = await self._store.run(lambda db: scalar(db, query, snapshot.id))

        def read() -> tuple[Estimator, Monitor]:
            state = codec.decode(zlib.decompress(packed), lists=True)
            return sdstream.load(self.folder / snapshot.file), Monitor.from_state(state)

        try:
            return await asyncio.to_thread(read)
        except (OSError, zlib.error) as error:
            if getattr(error, "errno", None) in SHORTAGES:
                raise
            raise ModelFileError(f"snapshot {snapshot.id} cannot be read: {error}") from None

    async def sweep(self) -> None:
        """Remove the files that a crash left without a row."""
        query = "SELECT file FROM snapshots"
        known = await self._store.run(lambda db: {file for (file,) in db.execute(query)})
        ours = (path.name for path in self.folder.iterdir() if path.suffix in (".sdm", ".tmp"))
        await self.remove(set(ours) - known)
