"""The options that every command needs to reach a daemon."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

KEY_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@dataclass(frozen=True)
class Connection:
    """Where the daemon is, and which of its models is meant."""

    endpoint: str | None
    model: str
    key: Path | None
    server_key: str | None
    timeout: float


def connection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of a `Connection`, and pass them on as one argument, `connection`."""

    @click.option("--endpoint", help="The daemon's address.  [default: the local daemon]")
    @click.option("--model", "-m", default="default", show_default=True, help="The model's name.")
    @click.option("--key", type=KEY_FILE, help="This client's secret key, from `sdstream keygen`.")
    @click.option("--server-key", help="The daemon's public key, or its file.")
    @click.option("--timeout", default=30.0, show_default=True, help="Seconds to wait for a reply.")
    @functools.wraps(command)
    def with_connection(**options: Any) -> None:
        connection = Connection(*(options.pop(field.name) for field in fields(Connection)))
        command(connection=connection, **options)

    return with_connection
