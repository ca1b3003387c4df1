"""`sdstream cluster`: have Ray place and restart daemons."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from sdstream_cli.failures import FAILED, Failure
from sdstream_cli.on_ray import joined, ray_option
from sdstream_cli.settings import json_option

if TYPE_CHECKING:
    from sdstream_cluster.serving import Member

cluster_option = ray_option(default="auto", show_default=True)


@click.group()
def command() -> None:
    """Run a writer and replicas on each node of a Ray cluster."""


@command.command()
@click.option(
    "--node",
    "nodes",
    metavar="IP",
    multiple=True,
    required=True,
    help="A Ray node's address. Always give the same nodes in the same order.",
)
@click.option(
    "--state-dir",
    type=click.Path(path_type=Path),
    required=True,
    help="A folder on each node's own disk, never on a network file system.",
)
@click.option(
    "--replicas",
    type=click.IntRange(0, 99),
    metavar="N",
    help="Replicas of each writer.  [default: 1, given two nodes]",
)
@click.option(
    "--port",
    type=click.IntRange(1, 65_000),
    default=7400,
    metavar="PORT",
    show_default=True,
    help="The writers' port. Replicas take the next ones.",
)
@cluster_option
@json_option
@click.argument("flags", nargs=-1, metavar="[-- FLAGS FOR sdstream serve]")
def start(
    nodes: tuple[str, ...],
    state_dir: Path,
    replicas: int | None,
    port: int,
    address: str,
    as_json: bool,
    flags: tuple[str, ...],
) -> None:
    """Start the daemons, and print the endpoints to give to clients."""
    from sdstream_cluster.layout import lay_out

    n_replicas = min(1, len(nodes) - 1) if replicas is None else replicas
    places = lay_out(nodes, n_replicas, port, state_dir)
    with joined(address):
        from sdstream_cluster import serving

        members = serving.start(places, flags)
    _show(members, as_json)


@command.command()
@cluster_option
@json_option
def status(address: str, as_json: bool) -> None:
    """Show each daemon's state. Exits with 1 unless all are serving."""
    with joined(address):
        from sdstream_cluster import serving

        members = serving.status()
    _show(members, as_json)


@command.command()
@cluster_option
def stop(address: str) -> None:
    """Stop the daemons. Their state stays on the nodes."""
    with joined(address):
        from sdstream_cluster import serving

        stopped = serving.stop()
    click.echo(f"daemons stopped: {stopped}")


def _show(members: list[Member], as_json: bool) -> None:
    from sdstream_cli import screens
    from sdstream_cluster.keeper import SERVING

    if not members:
        raise Failure("no daemons run on this Ray cluster; see `sdstream cluster start`", FAILED)
    endpoints = ",".join(member.endpoint for member in members)
    header = ("shard", "role", "endpoint", "state", "pid", "detail")
    rows = [(m.shard, m.role, m.endpoint, *m.report) for m in members]
    if as_json:
        daemons = [dict(zip(header, row, strict=True)) for row in rows]
        screens.show_json({"endpoints": endpoints, "daemons": daemons})
    else:
        screens.show(screens.table(header, ([c or "" for c in row] for row in rows), range(6)))
        click.echo(f"\nSDSTREAM_ENDPOINT={endpoints}")
    if any(member.report.state != SERVING for member in members):
        raise Failure("not every daemon is serving", FAILED)
