"""`sdstream models`: list, make, move and restore the daemon's models."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from sdstream_cli.connection import Command, Connection, daemon_options
from sdstream_cli.failures import printable
from sdstream_cli.files.options import MODELLING, FileOptions, file_options
from sdstream_cli.settings import NewFile, confirm, json_option, set_option, typed_label, yes_option

# An option for each field of `sdstream.protocol.policy.Policy`, which has their defaults and rules.
POLICY = {
    "retention": click.option(
        "--retention", metavar="SPAN", help="How long a row waits for its label."
    ),
    "label_after": click.option(
        "--label-after", metavar="SPAN", help="Learn each row when it is this old."
    ),
    "default_label": click.option(
        "--default-label", metavar="LABEL", help="Its label then, if none came."
    ),
    "default_label_from": click.option(
        "--default-label-from",
        type=click.Choice(["prediction"]),
        help="Or take its prediction as right, where only mistakes are reported.",
    ),
    "score": click.option(
        "--score/--no-score", default=None, help="Score the rows that are learned."
    ),
}


class ListingGroup(click.Group):
    """With no subcommand, means `list`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        bare = not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names)
        if bare and self.commands.keys() & args:
            raise click.UsageError("put the options after the subcommand", ctx)
        return super().parse_args(ctx, ["list", *args] if bare else args)


@click.group(cls=ListingGroup)
def command() -> None:
    """List the daemon's models, or make, move, pause and restore one."""


def about_model(name: str) -> Callable[[Command], click.Command]:
    """Declare a subcommand whose first argument names a model."""

    def declare(function: Command) -> click.Command:
        takes_name = click.argument("model", metavar="NAME")
        return command.command(name)(takes_name(daemon_options(function)))

    return declare


def policy_options(function: Command) -> Command:
    """Add the options for late labels, and pass those that were given as `policy`."""

    @functools.wraps(function)
    def with_policy(**options: Any) -> None:
        given = {name: options.pop(name) for name in POLICY}
        function(policy={k: v for k, v in given.items() if v is not None}, **options)

    decorated: Command = with_policy
    for option in reversed(POLICY.values()):
        decorated = option(decorated)
    return decorated


def _typed(policy: dict[str, Any], classes: Iterable[Any] = ()) -> dict[str, Any]:
    if "default_label" not in policy:
        return policy
    return policy | {"default_label": typed_label(policy["default_label"], classes)}


@command.command("list")
@daemon_options
@json_option
def list_models(connection: Connection, as_json: bool) -> None:
    """List the models. This is what `sdstream models` alone does."""
    from sdstream_cli.screens import show, show_json
    from sdstream_cli.status import model_table

    with connection.open() as client:
        models = client.models()
    if as_json:
        show_json(models)
    else:
        show(model_table(models))


@about_model("create")
@click.option("--kind", help="The kind of model.  [default: sd]")
@set_option
@file_options(*MODELLING)
@policy_options
def create(
    connection: Connection,
    kind: str | None,
    settings: dict[str, Any],
    options: FileOptions,
    policy: dict[str, Any],
) -> None:
    """Make a model with its own kind and settings."""
    with connection.open() as client:
        client.create_model(kind, options.settings() | settings, **_typed(policy))
    click.echo(f"Created {connection.model!r}.")


@about_model("configure")
@click.option("--reset", is_flag=True, help="Return what is not given to its default.")
@policy_options
def configure(connection: Connection, reset: bool, policy: dict[str, Any]) -> None:
    """Change how a model treats late labels. What is not given stays as it is."""
    if not (policy or reset):
        raise click.UsageError("give an option to change, or --reset")
    with connection.open() as client:
        defaults = dict.fromkeys(POLICY if reset else ())
        client.configure(**defaults | _typed(policy, client.classes()))
    click.echo(f"Configured {connection.model!r}.")


@about_model("drop")
@yes_option
def drop(connection: Connection, yes: bool) -> None:
    """Delete a model, its snapshots and its waiting rows."""
    with connection.open() as client:
        rows = client.stats()["rows_learned"]
        confirm(f"delete {connection.model!r}, which has learned {rows:,} rows", yes)
        client.drop_model()
    click.echo(f"Dropped {connection.model!r}.")


@about_model("export")
@click.argument("file", type=NewFile())
def export(connection: Connection, file: Path) -> None:
    """Save a model in a file."""
    with connection.open() as client:
        client.export_model(file)
    click.echo(f"Saved {connection.model!r} in {printable(file)}.")


@about_model("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--replace", is_flag=True, help="Replace the model if it exists.")
@policy_options
def import_(connection: Connection, file: Path, replace: bool, policy: dict[str, Any]) -> None:
    """Serve a saved model under a name."""
    with connection.open() as client:
        client.import_model(file, replace, **_typed(policy))
    click.echo(f"Imported {printable(file)} as {connection.model!r}.")


@about_model("pause")
def pause(connection: Connection) -> None:
    """Stop learning. Rows are still stored, and predictions go on."""
    with connection.open() as client:
        client.pause()
    click.echo(f"Paused {connection.model!r}.")


@about_model("resume")
@click.option("--discard", is_flag=True, help="Forget the rows that came during the pause.")
def resume(connection: Connection, discard: bool) -> None:
    """Learn again, starting with the rows that came during the pause."""
    with connection.open() as client:
        client.resume(discard)
    click.echo(f"Resumed {connection.model!r}.")


@about_model("snapshot")
def snapshot(connection: Connection) -> None:
    """Take a snapshot now, to roll back to later."""
    with connection.open() as client:
        click.echo(f"Took snapshot {client.snapshot()} of {connection.model!r}.")


@about_model("snapshots")
@json_option
def snapshots(connection: Connection, as_json: bool) -> None:
    """List a model's kept snapshots."""
    from sdstream_cli.screens import count, moment, show, show_json, size, table

    with connection.open() as client:
        kept = client.snapshots()
    if as_json:
        return show_json(kept)
    rows = [
        [s["snapshot"], moment(s["time"]), count(s["rows_learned"]), size(s["bytes"])] for s in kept
    ]
    show(table(["snapshot", "taken", "rows", "size"], rows, left=(0, 1)))


@about_model("rollback")
@click.argument("snapshot", type=click.IntRange(0, 2**62))
@yes_option
def rollback(connection: Connection, snapshot: int, yes: bool) -> None:
    """Return a model to one of its snapshots."""
    confirm(f"make {connection.model!r} forget all it learned after snapshot {snapshot}", yes)
    with connection.open() as client:
        client.rollback(snapshot)
    click.echo(f"Rolled {connection.model!r} back to snapshot {snapshot}.")


@about_model("release")
def release(connection: Connection) -> None:
    """Learn the labelled rows that are held back, as far as that is safe."""
    with connection.open() as client:
        click.echo(f"Rows of {connection.model!r} released: {client.release():,}.")
