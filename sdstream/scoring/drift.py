"""Counts the lasting rises in a model's error rate."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass
class DriftAlarm:
    """Page's CUSUM test for a rise in the number of errors per block of rows."""

    BLOCK = 100
    MEMORY = 50  # blocks that make up the usual error rate
    SETTLE = 5  # blocks before the usual rate is trusted
    SLACK = 1.0  # this and the threshold are in standard deviations
    THRESHOLD = 6.0

    alarms: int = 0
    last_alarm_row: int | None = None
    open_errors: int = 0
    blocks: int = 0
    mean: float = 0.0
    variance: float = 0.0
    excess: float = 0.0

    def watch(self, wrong: NDArray[np.bool_], rows_before: int) -> None:
        errors = self.open_errors + wrong.cumsum()
        ends = np.arange(self.BLOCK - rows_before % self.BLOCK, len(wrong) + 1, self.BLOCK)
        closed = 0
        for end, total in zip(ends.tolist(), errors[ends - 1].tolist(), strict=True):
            self._close_block(total - closed, rows_before + end)
            closed = total
        self.open_errors = int(errors[-1]) - closed

    def _close_block(self, errors: int, row: int) -> None:
        surprise = errors - self.mean
        if self.blocks >= self.SETTLE:
            binomial = self.mean * (1 - self.mean / self.BLOCK)
            deviation = math.sqrt(max(self.variance, binomial) + 1)
            self.excess = max(0.0, self.excess + surprise / deviation - self.SLACK)
        if self.excess > self.THRESHOLD:
            self.alarms += 1
            self.last_alarm_row = row
            self.blocks, self.excess = 0, 0.0
            return
        self.blocks += 1
        rate = 1 / min(self.blocks, self.MEMORY)
        self.mean += rate * surprise
        self.variance = (1 - rate) * (self.variance + rate * surprise**2)
