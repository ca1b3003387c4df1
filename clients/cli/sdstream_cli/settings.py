"""Options that several commands share, and settings as typed on a command line."""

import json
import re
from collections.abc import Iterable
from typing import Any

import click

set_option = click.option(
    "--set",
    "settings",
    metavar="NAME=VALUE",
    multiple=True,
    callback=lambda ctx, param, pairs: read_settings(pairs),
    help="A setting of the model, such as size=small or balanced=true.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def read_settings(pairs: Iterable[str]) -> dict[str, Any]:
    settings = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE")
        settings[name.strip()] = _value(text)
    return settings


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if re.fullmatch("True|False", text) else text)
    except ValueError:
        return text
