"""The handlers that are not registered yet."""

import importlib
from functools import partial
from typing import Any

from sdstream.protocol.operations import OPERATIONS, PredictWithId, PredictWithIds


def table(meter: Any, transfers: Any) -> dict[Any, Any]:
    def find(place: str) -> Any:
        module, name = place.split(".")
        if module == "transfers" and name != "export":
            return getattr(transfers, name, None)
        return getattr(importlib.import_module(f"sdstream_daemon.commands.{module}"), name, None)

    def within(lock: str, place: str) -> Any:
        async def run(registry: Any, request: Any) -> Any:
            async with getattr(registry, lock)(request.model):
                return await find(place)(registry, request)

        return run

    learning = "predict predict_many learn label label_many explain neighbours importances rules"
    alone = ["create", "configure", "drop", "pause", "rollback"]
    found = {op: find(f"learning.{op}") for op in learning.split()}
    found |= {op: within("exclusive", f"admin.{op}") for op in alone}
    found |= {op: find(f"transfers.{op}") for op in ("export", "upload", "backup", "download")}
    found |= {
        "hello": find("reports.hello"),
        "models": find("reports.list_models"),
        "stats": partial(find("reports.stats"), meter),
        "learn_many": find("learning.learn"),
        "predict_then_learn": find("learning.learn"),
        "release": find("admin.release"),
        "resume": find("admin.resume"),
        "snapshot": within("gate", "admin.snapshot"),
        "snapshots": find("admin.list_snapshots"),
        "import": within("exclusive", "transfers.import_model"),
    }
    return {OPERATIONS[op].kind: handler for op, handler in found.items()} | {
        PredictWithId: find("learning.predict_with_id"),
        PredictWithIds: find("learning.predict_with_ids"),
    }
