"""Checks for `entities` and `label_delay`, and for the times in rows."""

import datetime as dt
import math
import numbers
import reprlib
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from sdstream.errors import InputError, LimitError
from sdstream.inputs.rows import Name, Row, read_name
from sdstream.inputs.tables import Batch, Floats, Table
from sdstream.protocol.values import read_duration

MOST_ENTITY_COLUMNS = 32


def read_entities(entities: Sequence[Name], time: Name | None) -> list[Name]:
    if not isinstance(entities, list | tuple):
        raise InputError(f"entities must be a list of feature names, not {reprlib.repr(entities)}")
    names = list(map(read_name, entities))
    if len(names) > MOST_ENTITY_COLUMNS:
        raise LimitError(f"{len(names):,} entities are named; the limit is {MOST_ENTITY_COLUMNS}")
    for i, name in enumerate(names):
        if name in names[:i]:
            raise InputError(f"entities names {name!r} twice")
        if name == time:
            raise InputError(f"{name!r} cannot be both the time and one of the entities")
    return names


def read_label_delay(delay: Any, time: Name | None) -> int | str | None:
    """A number of rows, or a span of time as text."""
    if isinstance(delay, dt.timedelta):
        delay = f"{delay.total_seconds():f}s" if delay else 0
    if isinstance(delay, str) and delay.isascii() and delay.isdecimal() and len(delay) < 16:
        delay = int(delay)
    if delay is None:
        return None
    if isinstance(delay, numbers.Integral) and not isinstance(delay, bool):
        if 0 <= int(delay) < 2**52:
            return int(delay)
    elif isinstance(delay, str):
        read_duration(delay, "label_delay")
        if time is None:
            raise InputError(
                f"label_delay={delay!r} is a span of time, so `time` must name the column that "
                "holds each event's time; without one, give a number of rows"
            )
        return delay
    raise InputError(
        f"label_delay must be a span such as '7d' or a number of rows, not {reprlib.repr(delay)}"
    )


def read_time(row: Row, name: Name) -> float:
    time = row.get(name)
    if not isinstance(time, float) or not math.isfinite(time):
        _refuse(row, name, "the row")
    return time


def read_times(batch: Batch, name: Name) -> Floats:
    """Each row's time, in seconds."""
    if isinstance(batch, Table):
        is_there = name in batch.names
        times = batch.numbers[:, batch.names.index(name)] if is_there else [np.nan] * len(batch)
    else:
        times = [time if isinstance(time := row.get(name), float) else np.nan for row in batch]
    is_time = np.isfinite(times)
    if not is_time.all():
        i = int(is_time.argmin())
        row = batch.row(i) if isinstance(batch, Table) else batch[i]
        _refuse(row, name, f"row {i:,} of the batch" if len(batch) > 1 else "the row")
    return np.asarray(times, np.float64)


def _refuse(row: Row, name: Name, which: str) -> NoReturn:
    if name not in row:
        raise InputError(f"{which} has no value for {name!r}, which is the model's time column")
    raise InputError(
        f"{which} has {reprlib.repr(row[name])} in the time column {name!r}: give a date, "
        "ISO 8601 text such as 2026-03-01T12:00:00Z, or a number of seconds"
    )
