"""The files that `sdstream keygen` writes."""

import os

from zmq.utils import z85

from sdstream.errors import InputError

File = str | os.PathLike[str]

KEY_BYTES = 32


def read_public_key(path: File) -> bytes:
    return _read(path)[0]


def read_key_pair(path: File) -> tuple[bytes, bytes]:
    public, secret = _read(path)
    if secret is None:
        raise InputError(f"{path} holds no secret key; give the file that ends in .key_secret")
    return public, secret


def _read(path: File) -> tuple[bytes, bytes | None]:
    from zmq.auth import load_certificate  # brings in asyncio, which most scripts never need

    try:
        public, secret = load_certificate(path)
        if any(len(z85.decode(key)) != KEY_BYTES for key in (public, secret or public)):
            raise ValueError("a key has the wrong length")
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{path} is not a key file from `sdstream keygen`: {error}") from None
    return public, secret
