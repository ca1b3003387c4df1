"""Counts and times requests."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from typing import Any

import numpy as np
import psutil

RECENT_REQUESTS = 1024
RATE_SECONDS = 60.0
QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
# The upper bounds of the histogram, from a prediction in memory to a write on a slow disk.
BUCKET_SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 10.0)


class Latencies:
    """One operation's times: all of them in a histogram, and the latest as they were."""

    def __init__(self) -> None:
        self.buckets = [0] * (len(BUCKET_SECONDS) + 1)
        self.seconds = 0.0
        self.recent: deque[float] = deque(maxlen=RECENT_REQUESTS)


class Meter:
    def __init__(self) -> None:
        self.queue_depth = 0
        self.errors: Counter[str] = Counter()
        self.synced: float | None = None  # on a replica: when it last matched its writer
        self._started = time.monotonic()
        self.operations: defaultdict[str, Latencies] = defaultdict(Latencies)
        self._samples = deque([(self._started, Counter[str]())])

    def record(self, op: str, seconds: float) -> None:
        latencies = self.operations[op]
        latencies.buckets[bisect_left(BUCKET_SECONDS, seconds)] += 1
        latencies.seconds += seconds
        latencies.recent.append(seconds)

    def requests(self) -> Counter[str]:
        return Counter({op: sum(times.buckets) for op, times in self.operations.items()})

    def sample(self) -> None:
        now = time.monotonic()
        self._samples.append((now, self.requests()))
        while self._samples[0][0] < now - RATE_SECONDS:
            self._samples.popleft()

    def stale_seconds(self) -> float | None:
        return None if self.synced is None else max(time.time() - self.synced, 0.0)

    def report(self) -> dict[str, Any]:
        now, (then, before) = time.monotonic(), self._samples[0]
        operations, requests = {}, self.requests()
        for op, count in sorted(requests.items()):
            ordered = np.sort(self.operations[op].recent)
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
            "requests": requests.total(),
            "requests_per_second": (requests.total() - before.total()) / (now - then),
            "operations": operations,
            "errors": dict(self.errors),
            "queue_depth": self.queue_depth,
            "stale_seconds": self.stale_seconds(),
        }
