"""`sdstream top`: the daemon, live."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from sdstream_cli.connection import Connection, daemon_options

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

    from sdstream_client import Client

OTHER_LINES = 12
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
    """Watch the busiest models and the daemon's load, until Ctrl-C. In a pipe, print once."""
    from rich.console import Console
    from rich.live import Live

    from sdstream_cli.screens import show

    console = Console()
    with connection.open() as client:
        screens = _screens(client, console, interval)
        if count or not console.is_terminal:
            for i, screen in enumerate(itertools.islice(screens, count or 1)):
                click.echo("\n" if i else "", nl=False)
                show(screen)
            return
        with (
            suppress(KeyboardInterrupt),
            Live(next(screens), console=console, screen=True, auto_refresh=False) as live,
        ):
            live.refresh()
            for screen in screens:
                live.update(screen, refresh=True)


def _screens(client: Client, console: Console, interval: float) -> Iterator[RenderableType]:
    from rich.text import Text

    from sdstream_cli.status import Top
    from sdstream_client.errors import UnknownModelError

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
        time.sleep(interval)
