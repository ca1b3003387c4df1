"""Checks the models' alerts, logs them, and keeps them across a restart."""

import asyncio
import math
import time
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from sdstream.alerts.monitor import Alert
from sdstream.alerts.profile import saved_name
from sdstream.protocol import codec
from sdstream.protocol.errors import DaemonError
from sdstream_daemon.faults import log
from sdstream_daemon.labels.report import report
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.pace import give_way, in_thread
from sdstream_daemon.models.registry import Registry
from sdstream_daemon.storage.store import get_meta, set_meta

PROCESSOR_SHARE = 0.03  # of one core, for the checks that nobody asked for
LEAST_REST_SECONDS = 2.0
META_NAME = "alerts"

_on_disk: WeakKeyDictionary[Registry, list[Any]] = WeakKeyDictionary()


async def _check(model: Model) -> float:
    """Bring the model's alerts up to date. Returns the processor time that it took."""

    def announce(alert: Alert, is_on: bool) -> None:
        if is_on:
            log.warning("model %r: alert (%s): %s", model.name, alert.kind, alert.message)
        else:
            about = "" if alert.feature is None else f" about {alert.feature!r}"
            log.info("model %r: the alert (%s)%s has cleared", model.name, alert.kind, about)

    def timed(stalled: str | None) -> float:
        began = time.thread_time()
        model.monitor.check(model.estimator, stalled, announce)
        return time.thread_time() - began

    return await in_thread(timed, report(model.record)["stalled"])


async def check(registry: Registry, model: Model) -> None:
    """An alert that someone has been shown is on the disk."""
    await _check(model)
    with suppress(DaemonError):  # a full disk must not hide the alerts
        await _save_changes(registry)


async def check_all(registry: Registry, most_seconds: float = math.inf) -> float:
    """Check the models that have news, until this much processor time is spent. Returns that."""
    spent = 0.0
    for model in list(registry.models.values()):
        began, monitor = time.thread_time(), model.monitor
        was_stalled = any(alert.kind == "stalled" for alert in monitor.alerts)
        has_news = monitor.unchecked_rows or was_stalled != bool(report(model.record)["stalled"])
        spent += time.thread_time() - began
        if has_news:
            spent += await _check(model)
        if spent > most_seconds:
            break
        await give_way()
    return spent


async def save(registry: Registry) -> None:
    alerts = _by_model(registry)
    packed = codec.encode([[model, list(map(list, own))] for model, own in alerts])
    await registry.store.run(partial(set_meta, name=META_NAME, value=packed))
    _on_disk[registry] = _unworded(alerts)


async def _save_changes(registry: Registry) -> None:
    if _unworded(_by_model(registry)) != _on_disk.get(registry, []):
        await save(registry)


class Watcher:
    """The chore. After each round it rests for long enough to keep to its share."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def recall(self) -> None:
        """The alerts that were on go on, until new rows say otherwise."""
        if packed := await self._registry.store.run(partial(get_meta, name=META_NAME)):
            saved = dict(codec.decode(packed, lists=True))
            for model in self._registry.models.values():
                model.monitor.alerts = [
                    Alert(kind, None if feature is None else saved_name(feature), since, message)
                    for kind, feature, since, message in saved.get(model.id, ())
                ]
            _on_disk[self._registry] = _unworded(_by_model(self._registry))

    async def watch(self) -> None:
        spent = await check_all(self._registry)
        await _save_changes(self._registry)
        await asyncio.sleep(max(spent / PROCESSOR_SHARE, LEAST_REST_SECONDS))


def _by_model(registry: Registry) -> list[tuple[int, list[Alert]]]:
    models = registry.models.values()
    return [(model.id, model.monitor.alerts) for model in models if model.monitor.alerts]


def _unworded(alerts: list[tuple[int, list[Alert]]]) -> list[Any]:
    """A message's figures change with every check, which is not worth a write."""
    return [(model, *alert[:3]) for model, own in alerts for alert in own]
