"""The `sdstream` command: a table of subcommands, and how their failures reach the user."""

import atexit
import gc
import importlib
import os
import signal
import sys
from typing import Any

import click

from sdstream_cli.failures import explained

# The summaries live here so that `--help` imports no subcommand.
COMMANDS: dict[str, str] = {
    "demo": "Watch a daemon catch fraud in made-up orders.",
    "evaluate": "Score a model on a file, with no daemon.",
    "train": "Make a model file from data files.",
    "serve": "Run the daemon.",
    "learn": "Teach the daemon the rows of a file.",
    "predict": "Predict the rows of a file.",
    "label": "Give or correct the labels of rows predicted with an id.",
    "lookup": "Show what was answered for an id, and why.",
    "review": "List the events most worth a person's time.",
    "erase": "Remove every trace of some values.",
    "explain": "Show why a model predicts what it does.",
    "status": "Show how a model and the daemon are doing.",
    "top": "Watch the daemon live.",
    "models": "List, make, move, pause and restore models.",
    "backup": "Copy the state of a running daemon.",
    "warm-up": "Compile the kernels now, so that no later start waits.",
    "keygen": "Make a key pair for encrypted connections.",
    "cluster": "Run daemons on several machines.",
}

# At Python's usual 700, a quarter of the time that importing numba takes goes to collecting.
OBJECTS_PER_COLLECTION = 200_000


class LazyGroup(click.Group):
    """Imports a subcommand's module only when that subcommand is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"sdstream_cli.commands.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        command.name = cmd_name
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        with explained():
            return super().invoke(ctx)


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sdstream")
@click.pass_context
def main(ctx: click.Context) -> None:
    """A classifier that keeps learning while it serves."""
    if ctx.invoked_subcommand != "serve":  # whose requests must not wait for a long collection
        gc.set_threshold(OBJECTS_PER_COLLECTION)
    # Collecting numba's and Arrow's objects at exit takes longer than many a command.
    atexit.register(gc.freeze)
    if os.getpid() == 1:  # a container's first process gets no signal that it has no handler for
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
