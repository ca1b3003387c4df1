"""The operations that make, watch, move and restore models."""

import datetime as dt
import os
import tempfile
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, TypedDict, Unpack

from sdstream.errors import InputError, LimitError
from sdstream.inputs.rows import read_label
from sdstream.persistence import modelfile
from sdstream.protocol import codec
from sdstream.protocol.codec import Message
from sdstream.protocol.errors import BadRequestError
from sdstream_client.base import BaseClient, operation
from sdstream_client.link import File, Link, Plan

_PIECE_BYTES = 1 << 20
_TRANSFER_TRIES = 3


class Policy(TypedDict, total=False):
    """How a model treats rows that wait for a label. A duration is seconds, or text like "90d"."""

    retention: str | float | dt.timedelta | None
    label_after: str | float | dt.timedelta | None
    default_label: Any
    score: bool | None


def _fields(policy: Policy) -> Message:
    if unknown := policy.keys() - Policy.__optional_keys__:
        known = ", ".join(sorted(Policy.__optional_keys__))
        raise InputError(f"{min(unknown)!r} is not part of a policy, which has {known}")
    fields = {k: v.total_seconds() if isinstance(v, dt.timedelta) else v for k, v in policy.items()}
    if fields.get("default_label") is not None:
        fields["default_label"] = read_label(fields["default_label"])
    return fields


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
        self, kind: str | None = None, settings: Message | None = None, **policy: Unpack[Policy]
    ) -> Plan[None]:
        """Create the model. `settings` are the parameters of its kind, such as `size`."""
        return self._call(
            "write", {"op": "create", "kind": kind, "settings": settings} | _fields(policy)
        )

    @operation
    def configure(self, **policy: Unpack[Policy]) -> Plan[None]:
        """Replace the model's whole policy for late labels."""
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
        data: bytes = yield from self._call("read", {"op": "export"}, itemgetter("data"))
        if path is not None:
            modelfile.write_atomically(path, data)
        return data

    @operation
    def import_model(
        self, source: File | bytes, replace: bool = False, **policy: Unpack[Policy]
    ) -> Plan[None]:
        """Serve a model file, or the bytes of one, under this client's model name."""
        size = len(source) if isinstance(source, bytes) else Path(source).stat().st_size
        if size > codec.MAX_MODEL_FILE_BYTES:
            raise LimitError(
                f"{size:,} bytes are over the model_file_bytes limit "
                f"of {codec.MAX_MODEL_FILE_BYTES:,}"
            )
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        last = {"op": "import", "size": len(data), "replace": replace} | _fields(policy)

        def upload(call: Callable[[Message], Plan[Any]]) -> Plan[None]:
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
                yield from self._transfer(lambda call: _download(call, file))
                file.flush()
                os.fsync(file)
            partial.replace(target)

    def _transfer(
        self, steps: Callable[[Callable[[Message], Plan[Any]]], Plan[None]]
    ) -> Plan[None]:
        """Run the requests of a transfer on one link. A restart forgets it, so it starts again."""

        def work(link: Link) -> Plan[None]:
            def call(message: Message) -> Plan[Any]:
                return link.call(message | {"model": self.model}, writes=True)

            for tries_left in reversed(range(_TRANSFER_TRIES)):
                reconnections = link.reconnections
                try:
                    return (yield from steps(call))
                except BadRequestError:
                    if link.reconnections == reconnections or not tries_left:
                        raise

        return self._router.to_writer(self.model, work)


def _download(call: Callable[[Message], Plan[Any]], file: BinaryIO) -> Plan[None]:
    file.seek(0)
    file.truncate()
    size = (yield from call({"op": "backup"}))["size"]
    while file.tell() < size:
        file.write((yield from call({"op": "download", "offset": file.tell()}))["data"])
