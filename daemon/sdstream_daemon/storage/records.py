"""A model's record: all that the database knows of it, besides its log, snapshots and events."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from sdstream.inputs.rows import Label, check_classes
from sdstream.protocol import codec
from sdstream.protocol.policy import Policy
from sdstream_daemon.storage.store import Db, scalar

# A part of a log: the position before its first entry, and that of its last.
Span: TypeAlias = tuple[int, int]


def new_token() -> str:
    return secrets.token_hex(6)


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
    # While paused: the position at which learning stopped.
    pause: int | None = None
    # What rollbacks and discards have taken out of the model.
    undone: list[Span] = field(default_factory=list)
    # Changes whenever the model changes other than through its log.
    epoch: str = field(default_factory=new_token)
    # The state of its late labels, which only the package `labels` reads.
    labels: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, db: Db, model: int) -> Self:
        return cls.unpack(scalar(db, "SELECT record FROM models WHERE id = ?", model))

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        fields = codec.decode(data)
        lists = {name: list(fields[name]) for name in ("classes", "undone")}
        return cls(**fields | lists | {"policy": Policy(**fields["policy"])})

    def pack(self) -> bytes:
        return codec.encode(vars(self) | {"policy": vars(self.policy)})

    def save(self, db: Db) -> None:
        db.execute("REPLACE INTO models VALUES (?, ?, ?)", (self.id, self.name, self.pack()))

    def claim(self, labels: Iterable[Label | None]) -> None:
        """Accept labels, or refuse those that the model could not learn after the earlier ones."""
        classes = [label for label in dict.fromkeys([*self.classes, *labels]) if label is not None]
        if len(classes) > len(self.classes):
            check_classes(classes)
            self.classes = classes


def load_all(db: Db) -> list[Record]:
    return [Record.unpack(data) for (data,) in db.execute("SELECT record FROM models")]


def free_id(db: Db) -> int:
    """A dropped model's id stays taken until all its rows are deleted."""
    query = "SELECT max(id) FROM (SELECT max(id) AS id FROM models UNION SELECT id FROM dropped)"
    return int(scalar(db, query) or 0) + 1
