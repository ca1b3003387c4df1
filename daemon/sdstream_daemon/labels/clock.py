"""A model's clock, by which its rows age. It never follows the machine's date."""

import statistics
import time
from collections.abc import Sequence

import msgspec
import numpy as np

from sdstream.inputs.batches import Floats
from sdstream.protocol.policy import DAY

# Event time is the median of this many of the latest stamps, so that two wrong ones cannot move it.
STAMPS = 5
# Events may be this far out of order. A row stamped further ahead of the clock is wrong.
DISORDER = DAY
# After a leap of event time this long, nothing is deleted until the leap has lasted PROBATION.
LEAP = 30 * DAY
PROBATION_SECONDS = 600.0
PROBATION_EVENTS = 10_000


class Clock(msgspec.Struct):
    """Follows the events' own times if they have any, and otherwise the time that really passes."""

    now: float = 0.0
    stamps: tuple[float, ...] = ()
    # The machine's date and uptime when the clock was last moved on.
    date: float = 0.0
    uptime: float = 0.0
    probation: tuple[float, int] = (0.0, 0)  # the seconds and the events that are left of it

    def tick(self) -> None:
        """Add the time since the last tick, which another run of the daemon may have made."""
        date, uptime = time.time(), time.monotonic()
        if not self.date:
            passed, self.now = 0.0, self.now or date
        else:
            # Uptime cannot be set. After a reboot, at least the new uptime has passed. The date
            # limits it when the state has been moved to a machine that has been up for longer.
            passed = uptime - self.uptime if uptime >= self.uptime else uptime
            if date >= self.date:
                passed = min(passed, date - self.date)
        self.date, self.uptime = date, uptime
        if not self.stamps:
            self.now += passed
        self.probation = max(self.probation[0] - passed, 0.0), self.probation[1]

    def follow(self, stamps: Sequence[float]) -> None:
        """Move to the time of the latest events. If they have none, go on in real time."""
        if not stamps:
            self.stamps = ()
            return
        is_first = len(self.stamps) < STAMPS
        self.stamps = (*self.stamps, *stamps[-STAMPS:])[-STAMPS:]
        present = statistics.median_low(self.stamps)
        self.probation = self.probation[0], max(self.probation[1] - len(stamps), 0)
        if not is_first and present > self.now + LEAP:
            self.probation = PROBATION_SECONDS, PROBATION_EVENTS
        if is_first or not self.now - DISORDER <= present <= self.now:
            self.now = present

    @property
    def is_proven(self) -> bool:
        return not all(self.probation)

    @property
    def shown(self) -> float:
        """The present as users know it: event time, or else the date."""
        return self.now if self.stamps else self.date

    def in_order(self, times: Floats, is_last: bool) -> Floats:
        """Consecutive rows' times as they count for age: never falling, and without wrong stamps.

        Unless these are the last rows, the result leaves out the few that lack their neighbours.
        """
        if self.stamps and len(times):
            ahead = times > self.now + DISORDER
            if is_last:  # the newest stamps may be right, and the clock about to follow them
                ahead[-(STAMPS // 2) :] = False
            times = np.where(ahead, -np.inf, times)
            padded = np.append(times, np.full(STAMPS - 1, max(self.now, times[-1])))
            windows = np.lib.stride_tricks.sliding_window_view(padded, STAMPS)
            # A stamp that is later than most of the next ones gives way to them.
            typical = np.sort(windows, axis=1)[:, STAMPS // 2]
            times = np.where(ahead, typical, np.minimum(times, typical))
            times = times if is_last else times[: 1 - STAMPS]
        return np.maximum.accumulate(times)
