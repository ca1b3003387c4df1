"""`sdstream lookup`: what was answered for an id, and why."""

from typing import Any

import click

from sdstream_cli.connection import Connection, connection_options
from sdstream_cli.settings import json_option


@click.command()
@click.argument("ids", nargs=-1, required=True)
@connection_options
@json_option
def command(ids: tuple[str, ...], connection: Connection, as_json: bool) -> None:
    """Show the row, the answer and its reasons as they were served for each of IDS.

    The labels that it has had since are shown too.
    """
    from sdstream_cli.screens import show, show_json

    with connection.open() as client:
        events = [client.lookup(row_id) for row_id in ids]
    if as_json:
        for event in events:
            show_json(event)
    else:
        show(*(part for event in events for part in _parts(event)))


def _parts(event: dict[str, Any]) -> list[Any]:
    from sdstream_cli.events import answer_text, time_text, value_text
    from sdstream_cli.screens import heading, table

    facts = [
        ["answer", answer_text(event)],
        ["time", time_text(event["time"])],
        ["revision", event["revision"] or "not kept"],
        ["state", event["state"]],
        *(["label", f"{given['label']}, {time_text(given['time'])}"] for given in event["labels"]),
    ]
    reasons, x = event.get("reasons") or {}, event["x"]
    features = [
        [name, value_text(x.get(name)), f"{reasons[name]:+.3f}" if name in reasons else ""]
        for name in reasons | x
    ]
    return [
        heading(event["id"]),
        table(["", ""], facts, left=(0, 1)),
        table(["feature", "value", "share"], features, left=(0, 1)),
    ]
