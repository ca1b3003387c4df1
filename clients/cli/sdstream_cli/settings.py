"""Options that several commands share, and settings as typed on a command line."""

import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from sdstream_cli.failures import Failure, printable

set_option = click.option(
    "--set",
    "settings",
    metavar="NAME=VALUE",
    multiple=True,
    callback=lambda ctx, param, pairs: read_settings(pairs),
    help="A setting of the model, such as size=small or balanced=true.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
follow_option = click.option(
    "--follow", is_flag=True, help="Read JSON Lines as they come, and answer each at once."
)


class NewFile(click.Path):
    """A file to write. It is checked before the work, so that a slip does not waste the run."""

    def __init__(self, *suffixes: str) -> None:
        super().__init__(dir_okay=False, writable=True, readable=False, path_type=Path)
        self._suffixes = suffixes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = Path(str(super().convert(value, param, ctx)))
        if not path.parent.is_dir():
            self.fail(f"there is no folder {str(path.parent)!r}", param, ctx)
        if self._suffixes and path.suffix.lower() not in self._suffixes:
            self.fail(f"the name must end in {' or '.join(self._suffixes)}", param, ctx)
        return path


def refuse_overwrite(source: str | Path | None, *outputs: Path | None) -> None:
    for output in filter(None, outputs):
        if source and output.resolve() == Path(source).resolve():
            raise click.UsageError(f"{output} is also an input, and would be overwritten")


def confirm(action: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise Failure(f"this would {action}; give --yes to do it")
    click.confirm(printable(f"This will {action}. Go on?"), abort=True)


def typed_label(text: str, classes: Iterable[Any] = ()) -> Any:
    """A label on a command line means what it would in a file: `FALSE` and `0` are not text."""
    from sdstream_cli.files.cells import read_class

    if (label := read_class(text, {str(known): known for known in classes})) is None:
        raise click.UsageError(f"{text!r} stands for a missing value, so it cannot be a label")
    return label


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
        return json.loads(text.lower() if re.fullmatch("(?i)true|false", text) else text)
    except ValueError:
        return text
