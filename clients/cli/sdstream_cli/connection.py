"""The options that every command needs to reach a daemon."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from sdstream_client import Client

Command = Callable[..., None]

_key_option = functools.partial(
    click.option, type=click.Path(exists=True, dir_okay=False, path_type=Path)
)


@dataclass(frozen=True)
class Connection:
    """Where the daemon is, and which of its models is meant."""

    endpoint: str | None
    model: str
    key: Path | None
    server_key: Path | None
    timeout: float | None

    def open(self) -> Client:
        from sdstream_client import Client

        return Client(
            self.endpoint,
            self.model,
            timeout=self.timeout,
            key=self.key,
            server_key=self.server_key,
        )


def daemon_options(command: Command) -> Command:
    """Add the options that find a daemon, and pass them on as one argument, `connection`."""

    @click.option("--endpoint", help="The daemon's address.  [default: the local daemon]")
    @_key_option("--key", envvar="SDSTREAM_CLIENT_KEY", help="This client's .key_secret file.")
    @_key_option("--server-key", envvar="SDSTREAM_SERVER_KEY", help="The daemon's .key file.")
    @click.option("--timeout", type=float, metavar="SECONDS", help="How long to wait for a reply.")
    @functools.wraps(command)
    def with_connection(
        endpoint: str | None,
        key: Path | None,
        server_key: Path | None,
        timeout: float | None,
        model: str = "default",
        **options: Any,
    ) -> None:
        command(connection=Connection(endpoint, model, key, server_key, timeout), **options)

    return with_connection


def connection_options(command: Command) -> Command:
    """As `daemon_options`, with `--model`."""
    model = click.option("--model", "-m", default="default", show_default=True, metavar="NAME")
    return model(daemon_options(command))
