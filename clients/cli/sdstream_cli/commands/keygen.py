"""`sdstream keygen`: a CURVE key pair, in ZeroMQ's certificate format."""

import os
from pathlib import Path

import click
import zmq.auth

from sdstream_cli.failures import Failure


@click.command()
@click.argument("name", default="sdstream", type=click.Path(path_type=Path))
def command(name: Path) -> None:
    """Make a key pair: NAME.key to hand out, and NAME.key_secret to keep.

    The daemon and each client need a pair of their own. NAME may include a folder.
    """
    public, secret = Path(f"{name}.key"), Path(f"{name}.key_secret")
    for path in (public, secret):
        if os.path.lexists(path):
            raise Failure(f"{path} exists, and a key is never overwritten")
    name.parent.mkdir(parents=True, exist_ok=True)
    secret.touch(0o600, exist_ok=False)  # private before it holds anything
    zmq.auth.create_certificates(public.parent, public.stem)
    click.echo(f"public key: {public}\nsecret key: {secret}")
