"""What the daemon says about itself and its models."""

from importlib.metadata import version
from typing import Any

from sdstream.protocol import codec, limits
from sdstream.protocol import operations as ops
from sdstream.protocol.request import Request
from sdstream_daemon import alerts
from sdstream_daemon.commands import handles
from sdstream_daemon.labels.report import report
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.pace import in_thread
from sdstream_daemon.models.registry import Registry

VERSION = version("sdstream")


@handles(ops.Hello)
def hello(registry: Registry, request: Request) -> codec.Message:
    settings = registry.settings
    return {
        "protocol": limits.VERSION,
        "version": VERSION,
        "role": "replica" if settings.follow else "writer",
        "shard": settings.shard,
        "limits": limits.LIMITS | {"models": settings.max_models},
    }


@handles(ops.Models)
async def list_models(registry: Registry, request: Request) -> codec.Message:
    return {"models": [_summary(model) for _, model in sorted(registry.models.items())]}


@handles(ops.Stats)
async def stats(registry: Registry, request: Request) -> codec.Message:
    model = registry.find(request.model, sound=False)
    await alerts.check(registry, model)
    description, scores = await described(model), await in_thread(model.monitor.scores.report)
    return {
        "classes": list(model.estimator.classes),
        **description,
        **vars(model.policy),
        **model_figures(model, scores),
        "alerts": [alert._asdict() for alert in model.monitor.alerts],
        "feature_names": list(model.estimator.features),
        "daemon": daemon_figures(registry),
    }


def _summary(model: Model) -> dict[str, Any]:
    return {
        "name": model.name,
        "kind": model.estimator.kind,
        "rows_learned": model.estimator.rows_learned,
        "n_classes": len(model.estimator.classes),
        "paused": model.paused,
        "damaged": model.damage is not None,
        "n_alerts": len(model.monitor.alerts),
        "revision": model.revision,
    }


async def described(model: Model) -> dict[str, Any]:
    return {} if model.failed or model.damage else await model.call(model.estimator.describe)


def model_figures(model: Model, scores: dict[str, Any]) -> dict[str, Any]:
    """The scores, and what can be read without waiting for the model or the disk."""
    figures = {
        **_summary(model),
        **report(model.record),
        **scores,
        "writes_pending": model.logged - model.position,
        "rows_skipped": model.rows_skipped,
        "last_snapshot": model.snapshot_time,
    }
    figures["rows_scored"] = figures.pop("rows")
    return figures


def daemon_figures(registry: Registry) -> dict[str, Any]:
    times = [model.snapshot_time for model in registry.models.values() if model.snapshot_time]
    return {
        **registry.meter.report(),
        "version": VERSION,
        "role": "replica" if registry.settings.follow else "writer",
        "models": len(registry.models),
        "commits": registry.store.commits,
        "disk_queue_depth": registry.store.queue_depth,
        "last_snapshot": max(times, default=None),
    }
