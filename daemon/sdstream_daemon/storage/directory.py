"""The state directory, which one daemon uses at a time."""

import fcntl
from pathlib import Path
from typing import IO

from sdstream_daemon.faults import StartError
from sdstream_daemon.storage import snapshots, store


def lock(path: Path, what: str) -> IO[bytes]:
    """Hold `path` until the result is closed or the process dies."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise StartError(f"another daemon is already using {what}") from None
    return file


def take_state_dir(folder: Path) -> IO[bytes]:
    folder.mkdir(parents=True, exist_ok=True)
    database = folder / store.FILE_NAME
    # SQLite takes an empty file for a new database, which would disown every snapshot.
    has_database = database.exists() and database.stat().st_size > 0
    if not has_database and any((folder / snapshots.FOLDER_NAME).glob("*.sdm")):
        raise StartError(
            f"{folder} has snapshots but no {store.FILE_NAME}; restore that file, or move the "
            "snapshots elsewhere and import them"
        )
    # A folder that holds other things keeps its mode. Our files in it are private all the same.
    if has_database or not any(folder.iterdir()):
        folder.chmod(0o700)
    return lock(folder / "lock", f"the state directory {folder}")
