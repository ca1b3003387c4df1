"""The daemon's figures as screens, for `status` and `top`."""

import time
from collections import defaultdict, deque

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from sdstream_cli.screens import (
    ABSENT,
    Report,
    class_table,
    count,
    counted,
    figure,
    heading,
    percent,
    period_table,
    score_table,
    size,
    span,
    table,
)

DAYS_SHOWN = 7
ALERTS_IN_TOP = 5
HISTORY = 16
BARS = "▁▂▃▄▅▆▇█"
LEAST_SWING = 0.05  # so that the bars do not dramatise noise


def ago(moment: float | None) -> str:
    return "none yet" if moment is None else f"{span(max(round(time.time() - moment), 1))} ago"


def state_of(model: Report) -> str:
    states = ("damaged", "paused", "stalled")
    return next((state for state in states if model.get(state)), "learning")


def model_table(models: list[Report]) -> Table:
    rows = [
        [m["name"], m["kind"], count(m["rows_learned"]), count(m["n_classes"]), state_of(m)]
        for m in models
    ]
    return table(["model", "kind", "rows", "classes", "state"], rows, left=(0, 1, 4))


def status_screen(stats: Report) -> list[RenderableType]:
    parts: list[RenderableType] = [
        heading(f"Model {stats['name']!r} ({stats['kind']}, {state_of(stats)})"),
        *([alert_table([stats])] if stats["alerts"] else []),
        table(["", ""], _model_facts(stats), left=(0, 1)),
    ]
    if stats["rows_scored"]:
        parts += [score_table({"": stats}), class_table(stats)]
    if len(stats["days"]) > 1:
        parts.append(period_table(stats, "day", DAYS_SHOWN))
    return [*parts, *daemon_screen(stats["daemon"])]


def alert_table(models: list[Report], with_names: bool = False, most: int | None = None) -> Table:
    rows = [
        [model["name"]] * with_names
        + [Text(alert["kind"], "red"), ago(alert["since"]), alert["message"]]
        for model in models
        for alert in model["alerts"]
    ]
    return table(["model"] * with_names + ["alert", "since", ""], rows[:most], left=range(4))


def _model_facts(stats: Report) -> list[tuple[str, str]]:
    def unless_none(title: str, key: str, remark: str = "") -> list[tuple[str, str]]:
        return [(title, count(stats[key]) + remark)] if stats.get(key) else []

    settings = ", ".join(
        f"{k}={v}" for k, v in stats.get("settings", {}).items() if v not in ([], None)
    )
    policy = f"kept for {span(stats['retention'])}"
    if stats["label_after"]:
        policy = f"learned after {span(stats['label_after'])}"
        if stats["default_label_from"]:
            policy += ", as predicted unless labelled"
        elif stats["default_label"] is not None:
            policy += f", as {stats['default_label']} unless labelled"
    return [
        ("rows learned", count(stats["rows_learned"])),
        *unless_none("waiting for a label", "rows_waiting"),
        *unless_none("labelled but held", "rows_held", f" ({stats['held_reason']})"),
        *unless_none("expired unlabelled", "rows_expired"),
        *unless_none("writes not yet learned", "writes_pending"),
        *unless_none("rows that failed", "rows_skipped", " (see the daemon's log)"),
        *unless_none("queued to be mixed in", "rows_queued", " (a run of one class)"),
        ("features", count(stats.get("features"))),
        *unless_none("rectangles grown", "rectangles_grown"),
        *unless_none("rectangles retired", "rectangles_retired"),
        ("memory", size(stats.get("memory_bytes", 0))),
        ("settings", settings),
        ("rows with an id", policy),
        ("last snapshot", ago(stats["last_snapshot"])),
    ]


def daemon_screen(daemon: Report) -> list[RenderableType]:
    facts = [
        f"up {span(daemon['uptime_seconds'])}",
        counted(daemon["models"], "model"),
        size(daemon["memory_bytes"]),
        f"queue {daemon['queue_depth']} (disk {daemon['disk_queue_depth']})",
    ]
    if daemon["stale_seconds"] is not None:
        facts.append(f"{span(daemon['stale_seconds'])} behind")
    busiest = sorted(daemon["operations"].items(), key=lambda item: -item[1]["requests_per_second"])
    rows = [
        [name, count(op["requests"]), figure(op["requests_per_second"], 1)]
        + [span(op["latency_seconds"][quantile]) for quantile in ("p50", "p99")]
        for name, op in busiest
    ]
    errors = ", ".join(f"{code} {n:,}" for code, n in sorted(daemon["errors"].items()))
    return [
        heading(f"Daemon {daemon['version']} ({daemon['role']}): {', '.join(facts)}"),
        *([table(["request", "count", "a second", "median", "99%"], rows)] if rows else []),
        *([Text(f"Refused: {errors}")] if errors else []),
    ]


class Top:
    """Remembers earlier readings, to show each model's pace and the trend of its accuracy."""

    def __init__(self) -> None:
        self._rows: dict[str, int] = {}
        self._paces: dict[str, float] = {}
        self._read_at = 0.0
        self._accuracies: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=HISTORY))

    def busiest(self, models: list[Report], most: int) -> list[str]:
        """Take a reading of the list of models, and name those most worth a line."""
        now, rows = time.monotonic(), {model["name"]: model["rows_learned"] for model in models}
        self._paces = {
            name: max(rows[name] - self._rows[name], 0) / (now - self._read_at)
            for name in rows.keys() & self._rows.keys()
        }
        self._rows, self._read_at = rows, now
        is_well = {model["name"]: not (model["n_alerts"] or model["damaged"]) for model in models}
        ranked = sorted(rows, key=lambda n: (is_well[n], -self._paces.get(n, 0), -rows[n]))
        return sorted(ranked[:most])

    def screen(self, shown: list[Report], daemon: Report, width: int) -> Group:
        title, *requests = daemon_screen(daemon)
        hidden = len(self._rows) - len(shown)
        more = [Text(f"and {counted(hidden, 'quieter model')}", "dim")] if hidden else []
        if any(stats["alerts"] for stats in shown):
            requests.insert(0, alert_table(shown, with_names=True, most=ALERTS_IN_TOP))
        spaced = [part for request in requests for part in (Text(), request)]
        return Group(title, Text(), self._models(shown, width), *more, *spaced)

    def _models(self, shown: list[Report], width: int) -> Table:
        header = ["model", "rows", "a second", "recent", "trend", "waiting", "alerts"]
        header += ["overall", "majority", "log loss", "held", "memory"][: max(width - 76, 0) // 10]
        rows = []
        for stats in shown:
            name, state = stats["name"], state_of(stats)
            if stats["recent_accuracy"] is not None:
                self._accuracies[name].append(stats["recent_accuracy"])
            cells = [
                name if state == "learning" else Text(f"{name} ({state})", "yellow"),
                count(stats["rows_learned"]),
                count(self._paces.get(name)),
                percent(stats["recent_accuracy"]),
                Text(_trend(self._accuracies[name]), "cyan"),
                count(stats["rows_waiting"]),
                Text(count(len(stats["alerts"])), "red" if stats["alerts"] else ""),
                percent(stats["accuracy"]),
                percent(stats["majority_accuracy"]),
                figure(stats["recent_log_loss"]),
                count(stats["rows_held"]),
                size(stats.get("memory_bytes", 0)),
            ]
            rows.append(cells[: len(header)])
        return table(header, rows, left=(0, 4))


def _trend(values: deque[float]) -> str:
    if not values:
        return ABSENT.ljust(HISTORY)
    swing = max(max(values) - min(values), LEAST_SWING)
    low = (max(values) + min(values) - swing) / 2
    return "".join(BARS[round((v - low) / swing * (len(BARS) - 1))] for v in values).ljust(HISTORY)
