"""What the daemon says about itself and its models."""

import time
from importlib.metadata import version
from typing import Any

from sdstream.protocol import codec
from sdstream_daemon.labels import order
from sdstream_daemon.meter import Meter
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.request import Request
from sdstream_daemon.storage import records
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.store import Db

VERSION = version("sdstream")


def hello(registry: Registry, request: Request) -> codec.Message:
    settings = registry.settings
    return {
        "protocol": codec.VERSION,
        "version": VERSION,
        "role": "replica" if settings.follow else "writer",
        "shard": settings.shard,
        "limits": codec.LIMITS | {"models": settings.max_models},
    }


async def list_models(registry: Registry, request: Request) -> codec.Message:
    return {"models": [_summary(model) for _, model in sorted(registry.models.items())]}


async def stats(meter: Meter, registry: Registry, request: Request) -> codec.Message:
    figures = await model_figures(registry, registry.find(request.model, sound=False))
    return figures | {"daemon": daemon_figures(meter, registry)}


def _summary(model: Model) -> dict[str, Any]:
    return {
        "name": model.name,
        "kind": model.estimator.kind,
        "rows_learned": model.estimator.rows_learned,
        "n_classes": len(model.estimator.classes),
        "paused": model.paused,
        "damaged": model.damage is not None,
        "revision": model.revision,
    }


async def model_figures(registry: Registry, model: Model) -> dict[str, Any]:
    def read(db: Db) -> dict[str, Any]:
        if draft:
            return order.report(db, draft, time.time()) | {"writes_pending": 0}
        record = Record.load(db, model.id)
        pending = records.last_position(db, model.id) - model.position
        return order.report(db, record, time.time()) | {"writes_pending": pending}

    async with registry.gate(model.name):  # so that it is not dropped under the query
        model = registry.find(model.name, sound=False)
        draft = model.draft
        pending = registry.store.run(read)
    stored = await pending
    scores = model.scores.report()
    scores["rows_scored"] = scores.pop("rows")
    return {
        **model.estimator.describe(),
        **_summary(model),
        **vars(model.policy),
        **stored,
        **scores,
        "feature_names": list(model.estimator.features),
        "rows_skipped": model.rows_skipped,
        "last_snapshot": model.snapshot_time,
    }


def daemon_figures(meter: Meter, registry: Registry) -> dict[str, Any]:
    times = [model.snapshot_time for model in registry.models.values() if model.snapshot_time]
    return {
        **meter.report(),
        "version": VERSION,
        "role": "replica" if registry.settings.follow else "writer",
        "models": len(registry.models),
        "commits": registry.store.commits,
        "disk_queue_depth": registry.store.queue_depth,
        "last_snapshot": max(times, default=None),
    }
