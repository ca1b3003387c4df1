"""Where a daemon and a model are found when nobody says."""

import os
import zlib
from pathlib import Path

DEFAULT_MODEL = "default"


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "sdstream"


def default_endpoint() -> str:
    """Where a daemon listens, and a client looks, when neither is told."""
    folder = os.environ.get("XDG_RUNTIME_DIR") or default_state_dir()
    return os.environ.get("SDSTREAM_ENDPOINT") or f"ipc://{folder}/sdstream.sock"


def shard_of(model: str, n_shards: int) -> int:
    """Which writer of a cluster holds a model.

    >>> shard_of("fraud", 4)
    2
    """
    return zlib.crc32(model.encode()) % n_shards
