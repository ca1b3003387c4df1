"""The table of operations. `docs/protocol.md` describes each."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sdstream_daemon.commands import admin, learning, reports
from sdstream_daemon.commands.transfers import Transfers, export
from sdstream_daemon.meter import Meter
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.request import Request
from sdstream_daemon.storage import receipts

Handler = Callable[[Registry, Request], Any]
Coroutine = Callable[[Registry, Request], Awaitable[Any]]


@dataclass(frozen=True, slots=True)
class Command:
    handler: Handler
    write: bool = False  # needs a read-write key and a writer
    instant: bool = False  # a plain function, answered as the request is read
    queued: bool = False  # a connection runs one of these at a time, since replies can be large
    name: str = ""  # in the daemon's figures, if not the operation's
    # A request that has this field is another command.
    variant: "tuple[str, Command] | None" = None


def command_table(meter: Meter, transfers: Transfers) -> dict[str, Command]:
    write, read = partial(Command, write=True), partial(Command, queued=True)
    with_id = write(learning.predict_with_id, name="predict_with_id")
    with_ids = write(learning.predict_with_ids, name="predict_with_ids")
    return {
        "hello": Command(reports.hello, instant=True),
        "predict": Command(learning.predict, instant=True, variant=("id", with_id)),
        "predict_many": read(learning.predict_many, variant=("ids", with_ids)),
        "learn": write(learning.learn),
        "learn_many": write(learning.learn),
        "predict_then_learn": write(learning.learn),
        "label": write(learning.label),
        "label_many": write(learning.label_many),
        "release": write(_once(admin.release)),
        "explain": Command(learning.explain, instant=True),
        "neighbours": read(learning.neighbours),
        "importances": read(learning.importances),
        "rules": read(learning.rules),
        "stats": read(partial(reports.stats, meter)),
        "models": read(reports.list_models),
        "create": write(_alone(admin.create)),
        "configure": write(_alone(admin.configure)),
        "drop": write(_alone(admin.drop)),
        "pause": write(_alone(admin.pause)),
        "resume": write(admin.resume),
        "snapshot": write(_in_order(admin.snapshot)),
        "snapshots": read(admin.list_snapshots),
        "rollback": write(_alone(admin.rollback)),
        "export": read(export),
        "upload": write(transfers.upload, queued=True),
        "import": write(_alone(transfers.import_model), queued=True),
        "backup": write(transfers.backup, queued=True),
        "download": write(transfers.download, queued=True),
    }


def _once(handler: Coroutine) -> Coroutine:
    """A resend gets its first result, before the handler can object that the work is done."""

    async def run(registry: Registry, request: Request) -> Any:
        result = await registry.store.run(lambda db: receipts.earlier_result(db, request))
        return await handler(registry, request) if result is None else result

    return run


def _in_order(handler: Coroutine) -> Coroutine:
    async def run(registry: Registry, request: Request) -> Any:
        async with registry.gate(request.model):
            return await _once(handler)(registry, request)

    return run


def _alone(handler: Coroutine) -> Coroutine:
    async def run(registry: Registry, request: Request) -> Any:
        async with registry.exclusive(request.model):
            return await _once(handler)(registry, request)

    return run
