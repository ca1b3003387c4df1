"""What an operator can choose: for the daemon, and for each model's late labels."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from sdstream.errors import InputError
from sdstream.inputs.rows import Label, read_label
from sdstream.protocol import codec

DAY = 86_400.0


@dataclass(frozen=True)
class Policy:
    """How long a model waits for labels, and whether it scores the rows it learns directly."""

    retention: float = 120 * DAY
    label_after: float | None = None
    default_label: Label | None = None
    score: bool = True

    @classmethod
    def read(cls, fields: codec.Message) -> Self:
        given = {name: value for name, value in fields.items() if value is not None}
        values: dict[str, Any] = {"score": codec.field(fields, "score", bool, True)}
        for name in given.keys() & {"retention", "label_after"}:
            values[name] = codec.read_duration(given[name], name)
        if "default_label" in given:
            if "label_after" not in given:
                raise InputError("default_label needs label_after: how long to wait for a label")
            values["default_label"] = read_label(given["default_label"])
        return cls(**values)

    @property
    def horizon(self) -> float:
        """The age at which a row stops waiting."""
        return self.label_after or self.retention


@dataclass(frozen=True)
class Settings:
    """The options of `sdstream serve`, which explains each."""

    bind: tuple[str, ...]
    state_dir: Path
    socket_mode: int
    kind: str
    all_kinds: bool
    seed: int
    max_models: int
    snapshot_every: float
    snapshot_rows: int
    keep_snapshots: float
    key: Path | None
    allow_read: tuple[Path, ...]
    allow_write: tuple[Path, ...]
    metrics: tuple[str, int] | None
    shard: tuple[int, int]
    follow: str | None
    follow_key: Path | None
    follow_every: float
    model_settings: dict[str, Any] = field(default_factory=dict)
    policy: Policy = Policy()
