"""`sdstream backup`: a consistent copy of a running daemon."""

import os
import shlex
import tarfile
import tempfile
from pathlib import Path

import click

from sdstream_cli.connection import Connection, daemon_options
from sdstream_cli.failures import Failure, printable


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@daemon_options
def command(folder: Path, connection: Connection) -> None:
    """Copy the daemon's whole state into FOLDER, which must be new or empty.

    To restore it, run `sdstream serve --state-dir` on a copy of FOLDER.
    """
    if folder.exists() and any(folder.iterdir()):
        raise Failure(f"{folder} is not empty; give each backup a folder of its own")
    if "," in (connection.endpoint or ""):
        raise Failure("a backup holds one daemon; run it for each writer's endpoint")
    target = folder.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # Built beside its place and renamed, so that a folder with this name is always complete.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".backup-") as scratch:
        archive, state = Path(scratch, "state.tar"), Path(scratch, "state")
        with connection.open() as client:
            client.backup(archive)
        state.mkdir(0o700)
        with tarfile.open(archive) as tar:
            tar.extractall(state, filter="data")
        for path in (*state.rglob("*"), state):
            path.chmod(0o700 if path.is_dir() else 0o600)
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        state.replace(target)
    restore = f"sdstream serve --state-dir {shlex.quote(str(folder))}"
    click.echo(printable(f"Backed up. To restore: {restore}"))
