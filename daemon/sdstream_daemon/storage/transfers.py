"""Files on their way in or out, which cross the wire in pieces. No path ever does."""

import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from sdstream.protocol.errors import BadRequestError, BusyError

IDLE_SECONDS = 300.0
FINISHED_SECONDS = 5.0  # in case its last piece was lost
MAX_TRANSFERS = 64


@dataclass
class Transfer:
    file: IO[bytes]  # has no name, so a crash leaves nothing behind
    size: int = 0
    expires: float = math.inf
    is_finished: bool = False

    def touch(self, is_finished: bool = False) -> None:
        self.is_finished = is_finished
        self.expires = time.monotonic() + (FINISHED_SECONDS if is_finished else IDLE_SECONDS)


class Transfers:
    """A client has one transfer of each model's file, and one upload or backup."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: dict[tuple[bytes, str | None], Transfer] = {}

    def begin(self, client: bytes, model: str | None = None) -> Transfer:
        if not client:
            raise BadRequestError("a transfer needs the field 'client'")
        self.end(client, model)
        if len(self._open) >= MAX_TRANSFERS:
            self._end_all([key for key, transfer in self._open.items() if transfer.is_finished])
        if len(self._open) >= MAX_TRANSFERS:
            raise BusyError(f"{MAX_TRANSFERS} transfers are already under way")
        file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        return self._open.setdefault((client, model), Transfer(file))

    def find(self, client: bytes, offset: int, model: str | None = None) -> Transfer:
        transfer = self._open.get((client, model)) or self._open.get((client, None))
        if not transfer or offset > transfer.size:
            raise BadRequestError(
                f"no transfer of this client has reached byte {offset}; start it again"
            )
        transfer.touch()
        return transfer

    def end(self, client: bytes, model: str | None = None) -> None:
        # The file closes with its last reference, which a thread may still hold.
        self._open.pop((client, model), None)

    def expire(self) -> None:
        now = time.monotonic()
        self._end_all([key for key, transfer in self._open.items() if transfer.expires < now])

    def _end_all(self, keys: list[tuple[bytes, str | None]]) -> None:
        for key in keys:
            self.end(*key)
