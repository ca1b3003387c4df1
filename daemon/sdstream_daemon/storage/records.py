"""What the database knows of a model: its record, and its log of lessons."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from sdstream.inputs.rows import Label, check_classes
from sdstream.protocol import codec
from sdstream.protocol.errors import StorageError
from sdstream_daemon.settings import Policy
from sdstream_daemon.storage.store import Db, scalar

READ_BYTES = 4 << 20


@dataclass
class Record:
    id: int
    name: str
    kind: str
    settings: dict[str, Any]
    policy: Policy
    # Every label accepted so far. The model itself may not have met the latest ones.
    classes: list[Label] = field(default_factory=list)
    # The log is complete from snapshot `base`, which holds it up to `floor`. 0 is the empty model.
    base: int = 0
    floor: int = 0
    # While paused: the position at which learning stopped, and the time.
    pause: tuple[int, float] | None = None
    # The order of late labels: the last event it has passed, and for each packed label the last
    # event that was given that label and when one last was.
    cursor: int = 0
    marks: dict[bytes, tuple[int, float]] = field(default_factory=dict)

    @classmethod
    def load(cls, db: Db, model: int) -> Self:
        fields = codec.decode(scalar(db, "SELECT record FROM models WHERE id = ?", model))
        policy, classes = Policy(**fields["policy"]), list(fields["classes"])
        return cls(**fields | {"policy": policy, "classes": classes})

    def save(self, db: Db) -> None:
        db.execute(
            """INSERT INTO models VALUES (?, ?, ?)
            ON CONFLICT (id) DO UPDATE SET record = excluded.record""",
            (self.id, self.name, codec.encode(vars(self) | {"policy": vars(self.policy)})),
        )

    def claim(self, labels: Iterable[Label | None]) -> None:
        """Accept labels, or refuse those that the model could not learn after the earlier ones."""
        classes = [label for label in dict.fromkeys([*self.classes, *labels]) if label is not None]
        if len(classes) > len(self.classes):
            check_classes(classes)
            self.classes = classes

    def all_marks(self, since: float) -> dict[bytes, tuple[int, float]]:
        """A class that has had no late label is behind every event, and silent from `since`."""
        return {codec.encode(label): (0, since) for label in self.classes} | self.marks


def load_all(db: Db) -> list[Record]:
    return [Record.load(db, model) for (model,) in db.execute("SELECT id FROM models").fetchall()]


def delete(db: Db, model: int) -> None:
    db.execute("DELETE FROM models WHERE id = ?", (model,))
    for table in ("log", "snapshots", "events", "tally"):
        db.execute(f"DELETE FROM {table} WHERE model = ?", (model,))


def last_position(db: Db, model: int) -> int:
    last = scalar(db, "SELECT max(position) FROM log WHERE model = ?", model)
    return int(last or Record.load(db, model).floor)


def append(db: Db, model: int, lesson: bytes) -> int:
    position = last_position(db, model) + 1
    db.execute("INSERT INTO log VALUES (?, ?, ?, ?)", (model, position, zlib.crc32(lesson), lesson))
    return position


def read_log(db: Db, model: int, after: int, last: int) -> list[tuple[int, bytes]]:
    """The next few megabytes of lessons, with their positions."""
    lessons: list[tuple[int, bytes]] = []
    size = 0
    for position, checksum, lesson in db.execute(
        """SELECT position, checksum, lesson FROM log
        WHERE model = ? AND position > ? AND position <= ? ORDER BY position""",
        (model, after, last),
    ):
        if zlib.crc32(lesson) != checksum or position != after + len(lessons) + 1:
            break
        lessons.append((position, lesson))
        if (size := size + len(lesson)) >= READ_BYTES:
            break
    if not lessons:
        raise StorageError(f"entry {after + 1} of the model's log is damaged or missing")
    return lessons


def trim_log(db: Db, record: Record) -> None:
    db.execute("DELETE FROM log WHERE model = ? AND position <= ?", (record.id, record.floor))


def cut_log(db: Db, model: int, last: int) -> None:
    db.execute("DELETE FROM log WHERE model = ? AND position > ?", (model, last))
