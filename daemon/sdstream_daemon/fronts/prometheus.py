"""The figures of `stats`, for Prometheus to scrape."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.registry import Collector

from sdstream.protocol.errors import UnknownModelError
from sdstream_daemon.commands.reports import daemon_figures, model_figures
from sdstream_daemon.faults import StartError, log
from sdstream_daemon.meter import QUANTILES, Meter
from sdstream_daemon.models.registry import Registry

SCRAPE_SECONDS = 60.0
COUNTERS = {"requests", "errors", "commits", "rows_expired", "rows_skipped", "drift_alarms"}
NOT_FIGURES = {"default_label", "positive_class", "score"}


class Figures(Collector):
    def __init__(self, registry: Registry, meter: Meter) -> None:
        self._registry, self._meter = registry, meter
        self._loop = asyncio.get_running_loop()

    def collect(self) -> Iterable[Metric]:
        """Runs on the HTTP server's thread, which must leave the models to the loop."""
        future = asyncio.run_coroutine_threadsafe(self._gather(), self._loop)
        daemon, models = future.result(SCRAPE_SECONDS)
        metrics: dict[str, Metric] = {}

        def add(prefix: str, figures: dict[str, Any], **labels: str) -> None:
            for key, value in figures.items():
                if isinstance(value, int | float) and key not in NOT_FIGURES:
                    name = f"sdstream_{prefix}{key}"
                    kind, suffix = ("counter", "_total") if key in COUNTERS else ("gauge", "")
                    if name not in metrics:
                        metrics[name] = Metric(name, f"`{key}` in the daemon's stats", kind)
                    metrics[name].add_sample(name + suffix, labels, float(value))

        add("", daemon)
        for code, count in daemon["errors"].items():
            add("", {"errors": count}, code=code)
        for op, figures in daemon["operations"].items():
            add("operation_", figures, op=op)
            for name, seconds in figures["latency_seconds"].items():
                add(
                    "operation_", {"latency_seconds": seconds}, op=op, quantile=str(QUANTILES[name])
                )
        for figures in models:
            add("model_", figures, model=figures["name"])
            for scores in figures["per_class"]:
                add(
                    "class_",
                    scores | {"label": None},
                    model=figures["name"],
                    label=str(scores["label"]),
                )
        return metrics.values()

    async def _gather(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        models = []
        for model in list(self._registry.models.values()):
            with suppress(UnknownModelError):  # dropped meanwhile
                models.append(await model_figures(self._registry, model))
        return daemon_figures(self._meter, self._registry), models


def serve_metrics(registry: Registry, meter: Meter, host: str, port: int) -> Callable[[], None]:
    """Start the HTTP server, and return the function that closes it."""
    collectors = CollectorRegistry()
    collectors.register(Figures(registry, meter))
    try:
        server, _ = start_http_server(port, host, collectors)
    except OSError as error:
        raise StartError(f"cannot serve metrics on {host}:{port}: {error}") from None
    log.info("metrics at http://%s:%d/metrics", host, server.server_port)
    return server.shutdown
