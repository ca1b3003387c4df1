"""What a backtest does with a file's rows: when each label arrives, and which rows are scored."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sdstream.inputs.batches import Floats
from sdstream.inputs.rows import Label, Name
from sdstream.scoring.baselines import Baselines
from sdstream.scoring.figures import Counts
from sdstream_cli.files.chunks import Chunk

WITNESSES = 9  # the rows after a row, by which its time is judged
MOST_AHEAD = 86_400.0  # seconds


@dataclass(frozen=True)
class Span:
    """A number of rows, or of seconds."""

    rows: int = 0
    seconds: float | None = None


@dataclass(frozen=True)
class Budget:
    most: int
    seconds: float  # the period; weeks start on Monday, and days at midnight UTC


@dataclass(frozen=True)
class Plan:
    classes: list[Label]
    n_rows: int
    delay: Span = Span()
    warm_up: Span = Span()
    since: float = -np.inf
    by: str = "day"
    budget: Budget | None = None
    entities: Sequence[Name] = ()
    against: str | None = None


@dataclass(frozen=True)
class Arrival:
    """A chunk's place in the stream."""

    chunk: Chunk
    first_row: int
    truth: Counts  # numbers in the plan's classes, or -1 for no label
    arrived: Counts  # for each row, how many rows of the stream have had their label
    guesses: Counts  # of the two baselines, which know the same labels
    scored: Any  # the rows that count, as an index


class Timeline:
    """Says when labels arrive. The clock is the latest time so far, so no label comes early."""

    def __init__(self, plan: Plan) -> None:
        self.warm_up_rows = 0
        self._plan = plan
        self._numbers = {label: number for number, label in enumerate(plan.classes)}
        self._baselines = Baselines()
        self._rows = self._arrived = 0
        self._clock, self._since = -np.inf, plan.since
        self._due, self._truth = np.empty(0), np.empty(0, np.int64)  # of the rows that wait

    def arrivals(self, chunks: Iterable[Chunk]) -> Iterator[Arrival]:
        for chunk, following in pairwise(chain(chunks, [None])):
            assert chunk is not None
            yield self._place(chunk, None if following is None else following.times)

    def _place(self, chunk: Chunk, later_times: Floats | None) -> Arrival:
        plan, first_row = self._plan, self._rows
        rows = np.arange(first_row, first_row + len(chunk))
        numbers = [self._numbers.get(label, -1) for label in chunk.labels.values]
        truth = np.array([*numbers, -1])[chunk.labels.codes]
        arrived, is_warm = np.maximum(rows - plan.delay.rows, 0), rows >= plan.warm_up.rows
        if chunk.times is not None:
            if not first_row and plan.warm_up.seconds is not None:
                self._since = chunk.times[0] + plan.warm_up.seconds
            is_warm &= chunk.times >= self._since
            if plan.delay.seconds is not None:
                times = _believable(chunk.times, later_times)
                clock = np.maximum(np.maximum.accumulate(times), self._clock)
                due = np.concatenate([self._due, clock + plan.delay.seconds])
                arrived = np.minimum(self._arrived + due.searchsorted(clock, "right"), rows)
                self._clock, self._due = clock[-1], due[arrived[-1] - self._arrived :]

        heard, self._truth = np.split(np.append(self._truth, truth), [arrived[-1] - self._arrived])
        n_heard = np.append(0, np.cumsum(heard >= 0))[arrived - self._arrived]
        guesses = self._baselines.learn(heard[heard >= 0])[:, n_heard]
        self._rows, self._arrived = first_row + len(chunk), int(arrived[-1])
        self.warm_up_rows += int(np.count_nonzero(~is_warm & (truth >= 0)))
        is_scored = is_warm & (truth >= 0)
        scored = slice(None) if is_scored.all() else is_scored
        return Arrival(chunk, first_row, truth, arrived, guesses, scored)


def _believable(times: Floats, later_times: Floats | None) -> Floats:
    """A time far ahead of the next rows' is a slip, which must not make every label due."""
    later = np.full(WITNESSES, np.inf) if later_times is None else later_times[:WITNESSES]
    padded = np.concatenate([times, later, np.full(WITNESSES - len(later), np.inf)])
    if (padded[1:] >= padded[:-1]).all():
        return times
    following = np.sort(sliding_window_view(padded[1:], WITNESSES), axis=1)
    is_slip = times > following[:, WITNESSES // 2] + MOST_AHEAD
    return np.where(is_slip, following[:, 0], times)
