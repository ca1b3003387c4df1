"""The options of the commands that read a file. Importing this is cheap."""

import codecs
import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import click

from sdstream_cli.connection import Command

DEFAULT_SEED = 1


@dataclass(frozen=True)
class FileOptions:
    """What a file's columns are for, and how to read them."""

    target: str | None = None
    id: str | None = None
    weight: str | None = None
    time: str | None = None
    order_by: str | None = None
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    entities: tuple[str, ...] = ()
    label_delay: str | None = None
    shuffle: bool = False
    seed: int = DEFAULT_SEED
    encoding: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    no_header: bool = False
    header_row: int | None = None
    sheet: str | None = None
    against: str | None = None  # a column of another system's probabilities
    model_codes: tuple[str, ...] = ()  # these two are settings of a model that exists
    model_time: str | None = None
    keep_unlabelled: bool = False
    features: bool = True  # whether the other columns are read

    def roles(self) -> list[str]:
        """The columns that are named for a purpose."""
        named = (self.target, self.id, self.weight, self.time, self.order_by, self.against)
        return [name for name in named if name]

    def settings(self, spell: Callable[[str], str] = str) -> dict[str, Any]:
        """The settings of a new model that these options give. `spell` respells a column."""
        settings = {
            "categorical": [spell(name) for name in self.categorical],
            "entities": [spell(name) for name in self.entities],
            "time": self.time and spell(self.time),
            "label_delay": self.label_delay,
        }
        return {name: value for name, value in settings.items() if value}


def _name(ctx: click.Context, param: click.Parameter, name: str | None) -> str | None:
    if name is not None and not name.strip():
        raise click.BadParameter("a column's name cannot be empty")
    return name


def _names(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.strip() for value in values for name in value.split(",") if name.strip())


def _encoding(ctx: click.Context, param: click.Parameter, name: str | None) -> str | None:
    try:
        "".encode(name or "utf-8")
        return name and codecs.lookup(name).name
    except LookupError as error:
        raise click.BadParameter(str(error)) from error


_column = functools.partial(click.option, metavar="COLUMN", callback=_name)
_columns = functools.partial(click.option, metavar="COLUMNS", multiple=True, callback=_names)

OPTIONS = {
    "target": _column("--target", "-t", required=True, help="The column of labels."),
    "id": _column("--id", help="The column that names each row. It is not a feature."),
    "weight": _column("--weight", help="The column of row weights."),
    "time": _column("--time", help="The column that says when each event happened."),
    "entities": _columns(
        "--entities", help="Columns of ids, such as card,shop: keep their history."
    ),
    "label_delay": click.option(
        "--label-delay", metavar="SPAN", help="How late labels reach that history, such as 7d."
    ),
    "ignore": _columns("--ignore", help="Columns that are not features, as in a,b."),
    "categorical": _columns("--categorical", help="Columns whose numbers are only codes."),
    "order_by": _column("--order-by", help="Take the rows in the order of these dates or numbers."),
    "shuffle": click.option("--shuffle", is_flag=True, help="Take the rows in random order."),
    "seed": click.option(
        "--seed", type=click.IntRange(0), default=DEFAULT_SEED, show_default=True, metavar="N"
    ),
    "encoding": click.option(
        "--encoding", callback=_encoding, help="Such as cp1252, if not UTF-8."
    ),
    "decimal": click.option("--decimal", type=click.Choice(".,"), help="The decimal mark."),
    "date_format": click.option("--date-format", metavar="FORMAT", help="Such as %d/%m/%Y."),
    "no_header": click.option(
        "--no-header", is_flag=True, help="The columns have no names: call them 1, 2, … or last."
    ),
    "header_row": click.option(
        "--header-row", type=click.IntRange(1), metavar="N", help="The line that names the columns."
    ),
    "sheet": click.option("--sheet", metavar="NAME", help="The sheet of a workbook."),
}
SPELLING = ("encoding", "decimal", "date_format", "no_header", "header_row", "sheet")
MODELLING = ("categorical", "entities", "time", "label_delay")  # settings of a new model
LEARNING = ("target", "weight", "ignore", *MODELLING, "order_by", "shuffle", "seed", *SPELLING)
PREDICTING = ("id", "ignore", *MODELLING, "order_by", *SPELLING)


def file_options(*names: str) -> Callable[[Command], Command]:
    """Add these `OPTIONS` to a command, and pass them on as one argument, `options`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_options(**given: Any) -> None:
            own = {f.name: given.pop(f.name) for f in fields(FileOptions) if f.name in names}
            options = FileOptions(**own)
            if options.shuffle and (options.order_by or options.time):
                raise click.UsageError("--shuffle cannot be combined with --order-by or --time")
            if options.no_header and options.header_row:
                raise click.UsageError("give --no-header or --header-row, not both")
            command(options=options, **given)

        decorated: Command = with_options
        for name in reversed(dict.fromkeys(names)):
            decorated = OPTIONS[name](decorated)
        return decorated

    return decorate


def code_columns(settings: dict[str, Any]) -> tuple[str, ...]:
    """The columns whose numbers a model with these settings takes as categories."""
    return (*(settings.get("entities") or ()), *(settings.get("categorical") or ()))
