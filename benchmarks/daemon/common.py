"""What the trials share."""

import time

import numpy as np


def timed(call, *args, **kwargs):
    began = time.perf_counter()
    call(*args, **kwargs)
    return time.perf_counter() - began


def milliseconds(seconds):
    p50, p99, worst = np.quantile(seconds, [0.5, 0.99, 1]) * 1000
    return (
        f"{p50:.2f} ms at the median, {p99:.1f} ms at the 99th percentile, {worst:.0f} ms at worst"
    )
