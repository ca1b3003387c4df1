"""What a client needs to reach its daemons, and the errors of not reaching them."""

from dataclasses import dataclass, field

import zmq

from sdstream.errors import InputError
from sdstream.protocol.errors import DaemonError
from sdstream.protocol.keys import File, read_key_pair, read_public_key

TIMEOUT = 30.0
FIRST_TIMEOUT = 3.0
SLOW_TIMEOUT = 3600.0


class NoDaemonError(DaemonError, ConnectionError):
    """No daemon could be reached."""


class ReplyTimeoutError(DaemonError, TimeoutError):
    """A daemon is there, but it did not answer in time."""


@dataclass
class Access:
    """What all the connections of one client share."""

    timeout: float | None
    key: File | None
    server_key: File | None
    answered: set[str] = field(default_factory=set)  # the endpoints that have ever replied

    def __post_init__(self) -> None:
        if self.timeout is not None and not self.timeout > 0:
            raise InputError(f"timeout must be above 0 seconds, not {self.timeout!r}")
        self.curve: dict[int, bytes] = {}
        if self.key is None and self.server_key is None:
            return
        if self.key is None or self.server_key is None:
            raise InputError("an encrypted connection needs both key and server_key")
        public, secret = read_key_pair(self.key)
        self.curve = {
            zmq.CURVE_PUBLICKEY: public,
            zmq.CURVE_SECRETKEY: secret,
            zmq.CURVE_SERVERKEY: read_public_key(self.server_key),
        }

    def patience(self, found: bool, slow: bool = False) -> float:
        """A restart is worth waiting for; a daemon that was never there most likely is not.

        >>> access = Access(timeout=None, key=None, server_key=None)
        >>> access.patience(found=False), access.patience(found=True)
        (3.0, 30.0)
        """
        return self.timeout or (SLOW_TIMEOUT if slow else TIMEOUT if found else FIRST_TIMEOUT)
