"""`sdstream erase`: remove every trace of some people or things."""

from typing import TextIO

import click

from sdstream_cli.connection import Connection, connection_options
from sdstream_cli.failures import Failure
from sdstream_cli.settings import confirm, json_option, yes_option


@click.command()
@click.argument("feature")
@click.argument("values", nargs=-1)
@click.option(
    "--from",
    "listing",
    type=click.File(encoding="utf-8-sig"),
    help="A file of values, one to a line. This keeps them out of the shell's history.",
)
@yes_option
@connection_options
@json_option
def command(
    feature: str,
    values: tuple[str, ...],
    listing: TextIO | None,
    yes: bool,
    connection: Connection,
    as_json: bool,
) -> None:
    """Erase the events in which FEATURE has one of VALUES.

    They go from the model, its history, its log and every kept snapshot, so this cannot be undone.
    It is safe to run again.
    """
    from sdstream_cli.screens import counted, show, show_json

    try:
        listed = [value for line in listing or () if (value := line.strip())]
    except UnicodeError as error:
        raise Failure(f"the file of values is not UTF-8 text: {error}") from error
    if not (chosen := list(dict.fromkeys([*values, *listed]))):
        raise click.UsageError("give the VALUES to erase, or a file of them with --from")
    what = f"{counted(len(chosen), 'value')} of {feature!r} from {connection.model!r}"
    confirm(f"erase {what}, for good", yes)
    with connection.open() as client:
        removed = client.erase(feature, chosen)
    if as_json:
        return show_json(removed)
    show(
        f"Erased {what}: {counted(removed['events'], 'event')} and "
        f"{counted(removed['log_rows'], 'row')} of the log removed, "
        f"{counted(removed['snapshots'], 'snapshot')} rewritten."
    )
