"""What the commands that use Ray share."""

import functools
import importlib.util
from contextlib import AbstractContextManager

import click

from sdstream_cli.failures import FAILED, Failure

ray_option = functools.partial(
    click.option, "--ray", "address", metavar="ADDRESS", help="The Ray head's HOST:PORT, or auto."
)


def joined(address: str, forward_logs: bool = False) -> AbstractContextManager[None]:
    if importlib.util.find_spec("ray") is None:
        raise Failure(
            "this needs Ray; install sdstream with its extra: pip install '.[ray]'", FAILED
        )
    from sdstream_cluster import connection

    return connection.joined(address, forward_logs)
