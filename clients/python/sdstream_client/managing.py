"""The operations that make, watch, move and restore models."""

import io
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from numbers import Integral
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO

from sdstream.errors import InputError, LimitError
from sdstream.inputs.rows import read_name, read_value
from sdstream.persistence import modelfile
from sdstream.protocol.codec import Message
from sdstream.protocol.errors import BadRequestError
from sdstream.protocol.keys import File
from sdstream.protocol.limits import MAX_BATCH_ROWS, MAX_MODEL_FILE_BYTES
from sdstream.protocol.request import POLICY_FIELDS, read_policy
from sdstream_client.base import BaseClient, operation
from sdstream_client.connection import new_client_id
from sdstream_client.link import Link, Plan

_PIECE_BYTES = 1 << 20
_TRANSFER_TRIES = 3

Ask = Callable[[Message], Plan[Any]]


def _fields(policy: Message) -> Message:
    if unknown := policy.keys() - POLICY_FIELDS.keys():
        known = ", ".join(POLICY_FIELDS)
        raise InputError(f"{min(unknown)!r} is not part of a policy, which has {known}")
    return read_policy(policy)


class Managing(BaseClient):
    @operation
    def hello(self) -> Plan[Message]:
        """The daemon's version, role, shard and limits."""
        return self._call("read", {"op": "hello"}, dict)

    @operation
    def stats(self) -> Plan[Message]:
        """How the model is doing, and under `daemon` how its daemon is."""
        return self._call("read", {"op": "stats"}, dict)

    @operation
    def models(self) -> Plan[list[Message]]:
        """Every model's name, kind and size, from every writer of a cluster."""
        results = yield from self._router.to_each_writer(lambda link: link.call({"op": "models"}))
        return [model for result in results for model in result["models"]]

    @operation
    def create_model(
        self, /, kind: str | None = None, settings: Message | None = None, **policy: Any
    ) -> Plan[None]:
        """Create the model. `settings` are the parameters of its kind, such as `entities`."""
        return self._call(
            "write", {"op": "create", "kind": kind, "settings": settings} | _fields(policy)
        )

    @operation
    def configure(self, /, **policy: Any) -> Plan[None]:
        """Change the given parts of the model's policy. None returns a part to its default."""
        return self._call("write", {"op": "configure"} | _fields(policy))

    @operation
    def drop_model(self) -> Plan[None]:
        """Delete the model, its snapshots and its waiting rows."""
        return self._call("write", {"op": "drop"})

    @operation
    def release(self) -> Plan[int]:
        """Learn the labelled rows that wait for earlier ones. Returns how many there were."""
        return self._call("write", {"op": "release"}, itemgetter("rows"))

    @operation
    def erase(self, feature: Any, values: Iterable[Any] | Any) -> Plan[dict[str, int]]:
        """Remove every trace of the events in which `feature` has one of these values.

        Returns how many `events` and `log_rows` were removed, and how many `snapshots` rewritten.
        """
        name = read_name(feature)
        single = isinstance(values, str | bytes) or not isinstance(values, Iterable)
        checked = [
            value if isinstance(value, str | Integral) else read_value(name, value)
            for value in ([values] if single else values)
        ]
        counts: Counter[str] = Counter()
        for start in range(0, len(checked) or 1, MAX_BATCH_ROWS):
            part = checked[start : start + MAX_BATCH_ROWS]
            message = {"op": "erase", "feature": name, "values": part}
            counts.update((yield from self._call("write", message, dict)))
        return dict(counts)

    @operation
    def pause(self) -> Plan[None]:
        """Stop learning. Writes are still stored, and predictions go on."""
        return self._call("write", {"op": "pause"})

    @operation
    def resume(self, discard: bool = False) -> Plan[None]:
        """Learn again, starting with what arrived during the pause unless that is discarded."""
        return self._call("write", {"op": "resume", "discard": discard})

    @operation
    def snapshot(self) -> Plan[int]:
        """Take a snapshot now, and return its number."""
        return self._call("write", {"op": "snapshot"}, itemgetter("snapshot"))

    @operation
    def snapshots(self) -> Plan[list[Message]]:
        """The kept snapshots, oldest first."""
        return self._call("read", {"op": "snapshots"}, itemgetter("snapshots"))

    @operation
    def rollback(self, snapshot: int) -> Plan[None]:
        """Return the model to a kept snapshot."""
        return self._call("write", {"op": "rollback", "snapshot": snapshot})

    @operation
    def export_model(self, path: File | None = None) -> Plan[bytes]:
        """The model's file, which is also saved at `path` if one is given."""
        file = io.BytesIO()
        yield from self._transfer(lambda call: _download(call, file, op="export", pieces=True))
        data = file.getvalue()
        if path is not None:
            modelfile.write_atomically(path, data)
        return data

    @operation
    def import_model(
        self, /, source: File | bytes, replace: bool = False, **policy: Any
    ) -> Plan[None]:
        """Serve a model file, or the bytes of one, under this client's model name."""
        size = len(source) if isinstance(source, bytes) else Path(source).stat().st_size
        if size > MAX_MODEL_FILE_BYTES:
            raise LimitError(
                f"{size:,} bytes are over the model_file_bytes limit of {MAX_MODEL_FILE_BYTES:,}"
            )
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        last = {"op": "import", "size": len(data), "replace": replace} | _fields(policy)

        def upload(call: Ask) -> Plan[None]:
            for offset in range(0, len(data) or 1, _PIECE_BYTES):
                piece = data[offset : offset + _PIECE_BYTES]
                yield from call({"op": "upload", "offset": offset, "data": piece})
            yield from call(last)

        yield from self._transfer(upload)

    @operation
    def backup(self, path: File) -> Plan[None]:
        """Save a consistent tar archive of the daemon's state, readable by its owner only."""
        target = Path(path)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".backup") as folder:
            partial = Path(folder, target.name)
            partial.touch(0o600)
            with partial.open("wb") as file:
                yield from self._transfer(lambda call: _download(call, file, op="backup"))
                file.flush()
                os.fsync(file)
            partial.replace(target)

    def _transfer(self, steps: Callable[[Ask], Plan[None]]) -> Plan[None]:
        """Run the requests of a transfer. A restart forgets it, so it starts again."""

        def work(link: Link) -> Plan[None]:
            common = {"model": self.model, "client": new_client_id()}

            def call(message: Message) -> Plan[Any]:
                return link.call(message | common, writes=True)

            for tries_left in reversed(range(_TRANSFER_TRIES)):
                reconnections = link.connection.reconnections
                try:
                    return (yield from steps(call))
                except BadRequestError:
                    if link.connection.reconnections == reconnections or not tries_left:
                        raise

        return self._router.to_writer(self.model, work)


def _download(call: Ask, file: BinaryIO, **first: Any) -> Plan[None]:
    file.seek(0)
    file.truncate()
    ready = yield from call(first)
    file.write(ready.get("data", b""))
    while file.tell() < ready.get("size", 0):
        file.write((yield from call({"op": "download", "offset": file.tell()}))["data"])
