"""What an operator can choose for the daemon."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sdstream.protocol.policy import Policy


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
    http: tuple[str, int] | None = None
    http_read_token: tuple[Path, ...] = ()
    http_write_token: tuple[Path, ...] = ()
    http_cert: Path | None = None
    http_key: Path | None = None
    http_behind_proxy: bool = False
    model_settings: dict[str, Any] = field(default_factory=dict)
    policy: Policy = field(default_factory=Policy)
