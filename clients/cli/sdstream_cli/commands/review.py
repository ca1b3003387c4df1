"""`sdstream review`: the waiting events that are most worth a person's time."""

from typing import Literal

import click

from sdstream_cli.connection import Connection, connection_options
from sdstream_cli.settings import json_option

REASONS_SHOWN = 3


@click.command()
@click.option("--top", type=click.IntRange(1), default=100, show_default=True, metavar="N")
@click.option(
    "--by",
    type=click.Choice(["risk", "doubt"]),
    default="risk",
    show_default=True,
    help="The likeliest to be of the rare class, or those that the model was least sure of.",
)
@connection_options
@json_option
def command(top: int, by: Literal["risk", "doubt"], connection: Connection, as_json: bool) -> None:
    """List the events without a label that are most worth looking at.

    `sdstream lookup` shows one in full, and `sdstream label` takes the verdicts.
    """
    from sdstream_cli.events import answer_text, time_text
    from sdstream_cli.screens import show, show_json, table

    with connection.open() as client:
        events = client.review(top, by)
    if as_json:
        return show_json(events)
    rows = []
    for event in events:
        reasons = list((event.get("reasons") or {}).items())[:REASONS_SHOWN]
        why = ", ".join(f"{name} {share:+.2f}" for name, share in reasons)
        rows.append([event["id"], time_text(event["time"]), answer_text(event), why])
    listing = table(["id", "time", "answer", "reasons"], rows, left=range(4))
    show(listing if rows else "No event is waiting for a label.")
