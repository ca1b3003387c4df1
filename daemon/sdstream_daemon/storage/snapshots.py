"""Snapshots: model files in one folder, and the rows that tie each to a position in the log."""

import asyncio
import math
import time
import zlib
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import sdstream
from sdstream.errors import ModelFileError
from sdstream.estimator.base import Estimator
from sdstream.persistence.modelfile import write_atomically
from sdstream.protocol import codec
from sdstream.scoring.scores import Scoreboard
from sdstream_daemon.models.model import Model
from sdstream_daemon.settings import DAY
from sdstream_daemon.storage import records
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.store import Db, Store, scalar

FOLDER_NAME = "snapshots"


class Snapshot(NamedTuple):
    id: int
    position: int
    time: float
    rows_learned: int
    size: int
    pinned: bool
    file: str


class Image(NamedTuple):
    """A model as it was at one moment."""

    data: bytes
    scores: bytes
    rows_learned: int
    time: float

    @classmethod
    def of(cls, estimator: Estimator, scores: Scoreboard) -> "Image":
        packed = zlib.compress(codec.encode(scores.state()), 1)
        return cls(estimator.to_bytes(), packed, estimator.rows_learned, time.time())

    @classmethod
    async def of_model(cls, model: Model) -> "Image":
        """The caller holds the turn. The scores are copied, as `stats` may use them meanwhile."""
        scores = Scoreboard.from_state(model.scores.state())
        return await asyncio.to_thread(cls.of, model.estimator, scores)


def listing(db: Db, model: int) -> list[Snapshot]:
    query = f"SELECT {', '.join(Snapshot._fields)} FROM snapshots WHERE model = ? ORDER BY id"
    return [Snapshot(*row) for row in db.execute(query, (model,))]


def insert(db: Db, model: int, position: int, image: Image, file: str, pinned: bool) -> int:
    row = model, position, image.time, image.rows_learned, len(image.data), pinned, file
    query = "INSERT INTO snapshots VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)"
    return db.execute(query, (*row, image.scores)).lastrowid or 0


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
    def __init__(self, state_dir: Path, store: Store, keep: float) -> None:
        self.folder = state_dir / FOLDER_NAME
        self.folder.mkdir(exist_ok=True)
        # Held while the files and their rows change, so that a backup sees them agree.
        self.lock = asyncio.Lock()
        self._store, self._keep = store, keep

    async def take(self, model: Model, pinned: bool = False) -> int:
        """Save the model, and drop the log up to its previous snapshot. Returns the number."""
        async with model.turn:
            image = await Image.of_model(model)
            lineage, position = model.lineage, model.position
            model.mark_saved()

        def commit(db: Db) -> tuple[int, list[str]]:
            record = Record.load(db, model.id)
            number = insert(db, model.id, position, image, file, pinned)
            for snapshot in listing(db, model.id):
                if snapshot.id == model.snapshot:
                    record.base, record.floor = snapshot.id, snapshot.position
            return number, self.prune(db, record)

        async with self.lock:
            if not lineage or model.lineage != lineage:  # dropped or replaced meanwhile
                return model.snapshot
            unwanted = []
            try:
                unwanted = [file := await self.write(model.id, image)]
                model.snapshot, unwanted = await self._store.run(commit)
            except Exception:
                model.unsaved_since = -math.inf
                raise
            finally:
                await self.remove(unwanted)
            model.snapshot_time = image.time
            return model.snapshot

    def prune(self, db: Db, record: Record) -> list[str]:
        """Save a record whose base has moved, and delete what that makes needless.

        Returns the files to remove once this is committed.
        """
        record.save(db)
        records.trim_log(db, record)
        unwanted = outdated(listing(db, record.id), record.base, time.time() - self._keep)
        db.executemany("DELETE FROM snapshots WHERE id = ?", [(old.id,) for old in unwanted])
        return [old.file for old in unwanted]

    async def write(self, model: int, image: Image) -> str:
        file = f"{model}-{time.time_ns()}.sdm"
        await asyncio.to_thread(write_atomically, self.folder / file, image.data)
        return file

    async def remove(self, files: Iterable[str]) -> None:
        for file in files:
            await asyncio.to_thread((self.folder / file).unlink, missing_ok=True)

    async def read(self, snapshot: Snapshot) -> tuple[Estimator, Scoreboard]:
        query = "SELECT scores FROM snapshots WHERE id = ?"
        packed = await self._store.run(lambda db: scalar(db, query, snapshot.id))
        try:
            estimator = await asyncio.to_thread(sdstream.load, self.folder / snapshot.file)
            state = codec.decode(zlib.decompress(packed), lists=True)
        except (OSError, zlib.error) as error:
            raise ModelFileError(f"snapshot {snapshot.id} cannot be read: {error}") from None
        return estimator, Scoreboard.from_state(state)

    async def sweep(self) -> None:
        """Remove the files that a crash left without a row."""
        query = "SELECT file FROM snapshots"
        known = await self._store.run(lambda db: {file for (file,) in db.execute(query)})
        ours = (path.name for path in self.folder.iterdir() if path.suffix in (".sdm", ".tmp"))
        await self.remove(set(ours) - known)
