"""`sdstream top`: the daemon, live."""

from __future__ import annotations

import itertools
import os
import select
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from sdstream_cli.connection import Connection, daemon_options

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

    from sdstream_client import Client

OTHER_LINES = 16
LINES_IN_A_PIPE = 100


@click.command()
@click.option(
    "--interval",
    type=click.FloatRange(0.05, 86400),
    default=1.0,
    show_default=True,
    metavar="SECONDS",
    help="The time between readings.",
)
@click.option(
    "--count", "-n", type=click.IntRange(1), metavar="N", help="Print N readings and end."
)
@daemon_options
def command(interval: float, count: int | None, connection: Connection) -> None:
    """Watch the busiest models and the daemon's load, until you press q. In a pipe, print once."""
    from rich.console import Console
    from rich.live import Live

    from sdstream_cli.screens import show

    console = Console()
    with connection.open() as client:
        screens = _screens(client, console)
        if count or not console.is_terminal:
            for i, screen in enumerate(itertools.islice(screens, count or 1)):
                show(screen)
                if i + 1 < (count or 1):
                    click.echo()
                    time.sleep(interval)
            return
        with (
            suppress(KeyboardInterrupt),
            Live(next(screens), console=console, screen=True, auto_refresh=False) as live,
        ):
            live.refresh()
            while _next_key(interval) != b"q":
                live.update(next(screens), refresh=True)


def _next_key(seconds: float) -> bytes:
    """Wait this long for a key, if there is a keyboard."""
    if not os.isatty(0):
        time.sleep(seconds)
        return b""
    usual = termios.tcgetattr(0)
    try:
        tty.setcbreak(0, termios.TCSANOW)
        return os.read(0, 1) if select.select([0], [], [], seconds)[0] else b""
    finally:
        termios.tcsetattr(0, termios.TCSANOW, usual)


def _screens(client: Client, console: Console) -> Iterator[RenderableType]:
    from rich.text import Text

    from sdstream.protocol.errors import UnknownModelError
    from sdstream_cli.status import Top

    top = Top()
    for reading in itertools.count():
        width, height = console.size if console.is_terminal else (1000, LINES_IN_A_PIPE)
        try:
            shown = []
            for name in top.busiest(client.models(), max(height - OTHER_LINES, 3)):
                with suppress(UnknownModelError):  # dropped since it was listed
                    shown.append(client.for_model(name).stats())
            daemon = (shown[0] if shown else client.stats())["daemon"]
            yield top.screen(shown, daemon, width)
        except (ConnectionError, TimeoutError) as error:
            if not (reading and console.is_terminal):
                raise
            yield Text(f"{error}; still trying", "red")
