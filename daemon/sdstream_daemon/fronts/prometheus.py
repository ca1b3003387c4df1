"""The daemon's figures, for Prometheus to scrape."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, start_http_server
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from sdstream_daemon import alerts
from sdstream_daemon.commands.reports import daemon_figures, described, model_figures
from sdstream_daemon.faults import StartError, log
from sdstream_daemon.meter import BUCKET_SECONDS, Meter
from sdstream_daemon.models.model import Model
from sdstream_daemon.models.registry import Registry

SCRAPE_SECONDS = 60.0
REFRESH_SECONDS = 0.1  # for each kind of costly figure; those not reached keep their last value


class Series(NamedTuple):
    key: str  # in `stats`
    name: str  # a counter's ends in _total
    help: str


def _named_by_key(key: str, help: str) -> Series:
    return Series(key.removesuffix("_total"), key, help)


OF_DAEMON = [
    _named_by_key("requests_total", "Requests answered."),
    _named_by_key("commits_total", "Transactions synced to the disk."),
    _named_by_key("queue_depth", "Requests in progress."),
    _named_by_key("disk_queue_depth", "Jobs that wait for the disk."),
    _named_by_key("models", "Models served."),
    _named_by_key("memory_bytes", "Resident memory."),
    _named_by_key("stale_seconds", "On a replica, the time since it last matched its writer."),
]
OF_MODEL = [
    _named_by_key("rows_learned_total", "Rows learned."),
    _named_by_key("rows_scored_total", "Labels scored against the answer that was given."),
    _named_by_key("unanswered_total", "Labels of rows that had no answer."),
    _named_by_key("rows_released_total", "Events learned after waiting for their label."),
    _named_by_key("rows_expired_total", "Events that were not learned in time."),
    _named_by_key("rows_skipped_total", "Stored rows that the model failed to learn."),
    _named_by_key("drift_alarms_total", "Lasting rises in the error rate."),
    _named_by_key("rows_waiting", "Events that wait for a label."),
    _named_by_key("rows_held", "Labelled events that wait for their turn to be learned."),
    _named_by_key("writes_pending", "Stored writes that the model has not taken yet."),
    _named_by_key("paused", "1 while learning is paused."),
    _named_by_key("stalled", "1 while labels are held and nothing is being learned."),
    _named_by_key("damaged", "1 while the model cannot be used."),
    Series("n_alerts", "alerts", "Alerts that are on."),
    _named_by_key("memory_bytes", "The size of the model."),
    Series("last_snapshot", "last_snapshot_timestamp_seconds", "When it was last saved."),
    _named_by_key("accuracy", "Accuracy over all scored answers."),
    _named_by_key("majority_accuracy", "Accuracy of always giving the commonest label."),
    _named_by_key("log_loss", "Log loss over all scored answers."),
    _named_by_key("roc_auc", "ROC AUC over all scored answers, for two classes."),
    _named_by_key("average_precision", "Average precision over all scored answers."),
    _named_by_key("calibration_error", "The mean gap between promised and observed rates."),
    _named_by_key("recent_accuracy", "Accuracy over the recent answers."),
    _named_by_key("recent_log_loss", "Log loss over the recent answers."),
    _named_by_key("recent_roc_auc", "ROC AUC over the recent answers, for two classes."),
    _named_by_key("recent_average_precision", "Average precision over the recent answers."),
]
OF_CLASS = [
    _named_by_key("rows", "Scored answers whose label is this class. A correction moves one."),
    _named_by_key("precision", "The share of the answers of this class that were right."),
    _named_by_key("recall", "The share of this class's rows that were answered rightly."),
]

Labelled = list[tuple[dict[str, str], dict[str, Any]]]


class Figures(Collector):
    def __init__(self, registry: Registry, meter: Meter) -> None:
        self._registry, self._meter = registry, meter
        self._loop = asyncio.get_running_loop()
        self._sizes: WeakKeyDictionary[Model, tuple[float, str, Any]] = WeakKeyDictionary()

    def collect(self) -> Iterable[Metric]:
        """Runs on the HTTP server's thread, so that thousands of models hold up no request."""
        future = asyncio.run_coroutine_threadsafe(self._gather(), self._loop)
        metrics, models = future.result(SCRAPE_SECONDS)
        by_model: Labelled = []
        by_class: Labelled = []
        alert = GaugeMetricFamily(
            "sdstream_model_alert",
            "1 for each alert that is on.",
            labels=("model", "kind", "feature"),
        )
        for model, size in models:
            figures = model_figures(model, model.monitor.scores.summary())
            figures |= {"memory_bytes": size, "stalled": bool(figures["stalled"])}
            by_model.append(({"model": model.name}, figures))
            for scores in figures["per_class"]:
                by_class.append(({"model": model.name, "label": str(scores["label"])}, scores))
            subjects = (
                (a.kind, "" if a.feature is None else str(a.feature)) for a in model.monitor.alerts
            )
            for subject in dict.fromkeys(subjects):
                alert.add_metric((model.name, *subject), 1)
        return [
            *metrics,
            *_families("sdstream_model_", OF_MODEL, by_model),
            *_families("sdstream_class_", OF_CLASS, by_class),
            alert,
        ]

    async def _gather(self) -> tuple[list[Metric], list[tuple[Model, Any]]]:
        """What only the event loop may read."""
        await alerts.check_all(self._registry, REFRESH_SECONDS)
        models, sizes, never = (
            list(self._registry.models.values()),
            self._sizes,
            (-math.inf, "", None),
        )
        deadline = time.monotonic() + REFRESH_SECONDS
        for model in sorted(models, key=lambda model: sizes.get(model, never)[0]):
            if (now := time.monotonic()) > deadline:
                break
            if sizes.get(model, never)[1] != model.revision:
                sizes[model] = now, model.revision, (await described(model)).get("memory_bytes")
        return list(self._of_daemon()), [(model, sizes.get(model, never)[2]) for model in models]

    def _of_daemon(self) -> Iterator[Metric]:
        meter, daemon = self._meter, daemon_figures(self._registry)
        about = {key: daemon[key] for key in ("version", "role")}
        yield InfoMetricFamily("sdstream_build", "The daemon's version and role.", about)
        yield from _families("sdstream_", OF_DAEMON, [({}, daemon)])
        errors = CounterMetricFamily("sdstream_errors", "Requests refused.", labels=["code"])
        for code, count in meter.errors.items():
            errors.add_metric([code], count)
        latency = HistogramMetricFamily(
            "sdstream_operation_latency_seconds", "From a request to its reply.", labels=["op"]
        )
        bounds = list(map(floatToGoString, [*BUCKET_SECONDS, math.inf]))
        for op, times in meter.operations.items():
            buckets = list(zip(bounds, accumulate(times.buckets), strict=True))
            latency.add_metric([op], buckets, times.seconds)
        yield from (errors, latency)


def _families(prefix: str, table: list[Series], subjects: Labelled) -> Iterator[Metric]:
    for key, name, help in table:
        kind = "counter" if name.endswith("_total") else "gauge"
        family = Metric(prefix + name.removesuffix("_total"), help, kind)
        for labels, figures in subjects:
            if figures[key] is not None:
                family.add_sample(prefix + name, labels, figures[key])
        yield family


def serve_metrics(registry: Registry, meter: Meter, host: str, port: int) -> Callable[[], None]:
    """Start the HTTP server, and return the function that closes it."""
    collectors = CollectorRegistry()
    collectors.register(Figures(registry, meter))
    ProcessCollector(registry=collectors)
    try:
        server, _ = start_http_server(port, host, collectors)
    except OSError as error:
        raise StartError(f"cannot serve metrics on {host}:{port}: {error}") from None
    log.info("metrics at http://%s:%d/metrics", host, server.server_port)
    return server.shutdown
