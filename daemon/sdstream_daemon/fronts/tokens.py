"""Bearer tokens: who may read over HTTP, and who may write."""

import hashlib
import re
import secrets
from pathlib import Path

from sdstream.errors import InputError
from sdstream.persistence.modelfile import write_atomically
from sdstream_daemon.dispatch import Access
from sdstream_daemon.faults import log
from sdstream_daemon.settings import Settings

FILE_NAME = "http-token"
SHORTEST_TOKEN = 16

_TOKEN = re.compile(rf"[!-~]{{{SHORTEST_TOKEN},}}")


class Tokens:
    def __init__(self, settings: Settings) -> None:
        self._files = dict.fromkeys(settings.http_read_token, Access.READ)
        self._files |= dict.fromkeys(settings.http_write_token, Access.WRITE)
        if not self._files:
            own = settings.state_dir / FILE_NAME
            if not own.exists():
                own.parent.mkdir(0o700, parents=True, exist_ok=True)
                write_atomically(own, f"{secrets.token_urlsafe()}\n".encode())
            log.info("the token for HTTP is in %s", own)
            self._files = {own: Access.WRITE}
        self._access = self._load()

    def access(self, authorization: str) -> Access:
        scheme, _, token = authorization.partition(" ")
        is_bearer = scheme.lower() == "bearer"
        return self._access.get(_digest(token.strip()), Access.NONE) if is_bearer else Access.NONE

    def reload(self) -> None:
        try:
            self._access = self._load()
        except InputError as error:
            self._access = {}
            log.error("no token is allowed until this is put right: %s", error)
        else:
            log.info("reloaded %d tokens", len(self._access))

    def _load(self) -> dict[bytes, Access]:
        files = self._files.items()
        return {_digest(token): access for path, access in files for token in _read(path)}


def _digest(token: str) -> bytes:
    """Tokens are looked up by digest, so the time that takes says nothing about them."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _read(path: Path) -> list[str]:
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the tokens in {path}: {error}") from None
    tokens = [line for line in lines if line and not line.startswith("#")]
    if not all(map(_TOKEN.fullmatch, tokens)):
        raise InputError(
            f"each line of {path} must be a token: at least {SHORTEST_TOKEN} ASCII characters "
            "without spaces, such as `openssl rand -hex 32` makes"
        )
    return tokens
