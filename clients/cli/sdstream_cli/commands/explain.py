"""`sdstream explain`: why a model says what it says, of one row or in general."""

from __future__ import annotations

import re
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sdstream_cli.connection import Connection, connection_options
from sdstream_cli.failures import Failure, listed, note, printable
from sdstream_cli.files.options import SPELLING, FileOptions, file_options
from sdstream_cli.model_source import ModelSource, model_file_option, open_model
from sdstream_cli.settings import NewFile, json_option, refuse_overwrite

if TYPE_CHECKING:
    from sdstream.inputs.rows import Row

MOST_FEATURES = 20
BAR_WIDTH = 30


@click.command()
@click.argument("words", nargs=-1, metavar="[FILE | NAME=VALUE...]")
@click.option(
    "--row", "rows", multiple=True, help="A row of FILE, by --id or number.  [default: 1]"
)
@file_options("id", "ignore", "categorical", *SPELLING)
@click.option("--top", type=click.IntRange(1), default=5, metavar="N", help="How many rules.")
@click.option("--plot", type=NewFile(".png", ".svg", ".pdf"), help="Draw the decision regions.")
@click.option("--axes", nargs=2, metavar="X Y", help="Over these features.  [default: the top two]")
@model_file_option
@connection_options
@json_option
def command(
    words: tuple[str, ...],
    rows: tuple[str, ...],
    options: FileOptions,
    top: int,
    plot: Path | None,
    axes: tuple[str, str] | None,
    model_file: Path | None,
    connection: Connection,
    as_json: bool,
) -> None:
    """Show the rules behind the prediction for a row, typed in or taken from FILE.

    With no row, show the features and the rules that matter most.
    """
    is_file = len(words) == 1 and ("=" not in words[0] or Path(words[0]).exists())
    if rows and not is_file:
        raise click.UsageError("--row needs a FILE")
    if axes and not plot:
        raise click.UsageError("--axes needs --plot")
    refuse_overwrite(model_file, plot)
    with open_model(connection, model_file) as source:
        source.require_learning()
        if is_file:
            _explain_rows(source, _pick(source, words[0], options, rows), top, as_json)
        elif words:
            _explain_rows(source, {"": _typed_row(source, words)}, top, as_json)
        if plot or not words:
            model = _with_rules(source)
            if not words:
                _overview(model, top, as_json)
            if plot:
                _plot(source, model, axes, plot)


def _feature(source: ModelSource, name: str) -> str:
    """The model's spelling of a feature's name."""
    names = [*source.features, *(n for n in source.facts["feature_names"] if isinstance(n, str))]
    known = {feature.casefold(): feature for feature in names}
    if name not in names and name.casefold() not in known:
        raise Failure(f"{source.name!r} has no feature {name!r}, only {listed(source.features)}")
    return name if name in names else known[name.casefold()]


def _typed_row(source: ModelSource, words: tuple[str, ...]) -> Row:
    row: Row = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            raise click.UsageError(f"{word!r} is not NAME=VALUE")
        if re.fullmatch(r"[\d.-]+[,/][\d,./]+", value):
            note(f"{value!r} is read as a category; type numbers as 1234.5 and dates as 2024-01-31")
        row[_feature(source, name)] = value
    return row


def _pick(
    source: ModelSource, path: str, options: FileOptions, wanted: tuple[str, ...]
) -> dict[str, Row]:
    found: dict[str, Row] = {}
    with source.open_file(path, options) as data:
        start = 1
        for chunk in data.chunks():
            names = chunk.ids or list(map(str, range(start, start + len(chunk))))
            wanted = wanted or (names[0],)
            for name in set(wanted).intersection(names) - found.keys():
                batch, i = chunk.table, names.index(name)
                found[name] = batch[i] if isinstance(batch, list) else batch.row(i)
            if found.keys() == set(wanted):
                return {name: found[name] for name in wanted}
            start += len(chunk)
    hint = f"in column {options.id!r}" if options.id else f"among its {data.rows:,} rows"
    raise Failure(f"{data.name} has no row {listed(set(wanted) - found.keys())} {hint}")


def _explain_rows(source: ModelSource, rows: dict[str, Row], top: int, as_json: bool) -> None:
    from sdstream_cli.screens import heading, show, show_json

    explanations = {name: source.model.explain_one(row, top) for name, row in rows.items()}
    parts: list[Any] = []
    for name, explanation in explanations.items():
        if as_json:
            show_json({"row": name or None, **explanation.to_dict()})
        lines = "\n".join(map(printable, str(explanation).split("\n")))
        parts += [heading(f"Row {name}") if name else None, lines]
    if not as_json:
        show(*parts)


def _with_rules(source: ModelSource) -> Any:
    """The model in this process, which is where plots are drawn."""
    from sdstream import loads

    model = source.model
    if hasattr(model, "export_model"):
        model = loads(model.export_model())
    if not hasattr(model, "strongest_rules"):
        raise Failure(f"a model of kind {model.kind!r} explains single rows only")
    return model


def _overview(model: Any, top: int, as_json: bool) -> None:
    from sdstream_cli.screens import heading, percent, show, show_json, table

    shares = sorted(model.feature_importances().items(), key=lambda item: -item[1])
    rules = model.strongest_rules(top)
    if as_json:
        importances = [{"feature": name, "importance": share} for name, share in shares]
        return show_json({"importances": importances, "rules": [r.to_dict() for r in rules]})
    largest = max((share for _, share in shares), default=0) or 1
    bars = [
        [name, percent(share), "#" * round(BAR_WIDTH * share / largest)]
        for name, share in shares[:MOST_FEATURES]
    ]
    parts: list[Any] = [table(["feature", "importance", ""], bars, left=(0, 2))]
    for label, own in groupby(rules, lambda rule: rule.label):
        title = heading(f"Strongest rules for {label}: vote, rule, [recent rows by class]")
        parts += [title, "\n".join(map(printable, own))]
    show(*parts)


def _plot(source: ModelSource, model: Any, axes: tuple[str, str] | None, path: Path) -> None:
    from sdstream.plots import plot_regions

    if axes:
        names = [_feature(source, name) for name in axes]
    else:
        shares = model.feature_importances()
        names = sorted(shares, key=shares.get, reverse=True)[:2]
    if len(set(names)) < 2:
        raise Failure("a plot of the regions needs two different features")
    plot_regions(model, names[0], names[1], path)
