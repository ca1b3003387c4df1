"""Counts and times requests."""

import time
from collections import Counter, defaultdict, deque
from typing import Any

import numpy as np
import psutil

RECENT_REQUESTS = 1024
RATE_SECONDS = 60.0
QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


class Meter:
    def __init__(self) -> None:
        self.queue_depth = 0
        self.errors: Counter[str] = Counter()
        self.synced: float | None = None  # on a replica: when it last matched its writer
        self._started = time.monotonic()
        self._requests: Counter[str] = Counter()
        self._latencies: defaultdict[str, deque[float]] = defaultdict(
            lambda: deque(maxlen=RECENT_REQUESTS)
        )
        self._samples = deque([(self._started, Counter[str]())])

    def record(self, op: str, seconds: float) -> None:
        self._requests[op] += 1
        self._latencies[op].append(seconds)

    def sample(self) -> None:
        now = time.monotonic()
        self._samples.append((now, self._requests.copy()))
        while self._samples[0][0] < now - RATE_SECONDS:
            self._samples.popleft()

    def stale_seconds(self) -> float | None:
        return None if self.synced is None else max(time.time() - self.synced, 0.0)

    def report(self) -> dict[str, Any]:
        now, (then, before) = time.monotonic(), self._samples[0]
        operations = {}
        for op, count in sorted(self._requests.items()):
            ordered = np.sort(self._latencies[op])
            operations[op] = {
                "requests": count,
                "requests_per_second": (count - before[op]) / (now - then),
                "latency_seconds": {
                    name: float(ordered[int(share * len(ordered))])
                    for name, share in QUANTILES.items()
                },
            }
        return {
            "uptime_seconds": now - self._started,
            "memory_bytes": psutil.Process().memory_info().rss,
            "requests": self._requests.total(),
            "requests_per_second": (self._requests.total() - before.total()) / (now - then),
            "operations": operations,
            "errors": dict(self.errors),
            "queue_depth": self.queue_depth,
            "stale_seconds": self.stale_seconds(),
        }
