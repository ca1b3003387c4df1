"""`sdstream status`: how one model and its daemon are doing."""

import click

from sdstream_cli.connection import Connection, connection_options
from sdstream_cli.failures import listed
from sdstream_cli.settings import json_option


@click.command()
@connection_options
@json_option
def command(connection: Connection, as_json: bool) -> None:
    """Show a model's alerts, scores and waiting rows, and the daemon's load."""
    from sdstream_cli.screens import show, show_json
    from sdstream_cli.status import status_screen

    with connection.open() as client:
        stats = client.stats()
        if as_json:
            return show_json(stats)
        others = [model["name"] for model in client.models() if model["name"] != client.model]
    show(*status_screen(stats), f"Other models (--model): {listed(others)}" if others else None)
