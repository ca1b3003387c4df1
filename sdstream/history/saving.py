"""Check a saved history before the kernel sees it, and merge several into one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdstream.history import figures, storage, table
from sdstream.history.amounts import TRIAL_EVENTS
from sdstream.history.layout import (
    CODE_BITS,
    CODE_MASK,
    N_RECENT,
    N_TALLIES,
    N_TRIALS,
    RECORD,
    WAITING,
    Ledger,
    Records,
)
from sdstream.history.steps import release
from sdstream.native.jit import kernel, tight
from sdstream.native.state import opened
from sdstream.persistence.modelfile import expect, expect_array


def restore(s: Ledger, state: dict[str, Any], n_classes: int, n_numbers: int) -> None:
    """Fill a new ledger."""
    for name in storage.NUMBERS:
        expect(type(state[name]) is int and 0 <= state[name] < 2**60, f"the history's {name}")
        setattr(s, name, state[name])
    for name in storage.TIMES:
        expect(type(state[name]) is float and np.isfinite(state[name]), f"the history's {name}")
        setattr(s, name, state[name])
    records, queue = _structs(state["records"], RECORD), _structs(state["queue"], WAITING)
    expect(len(records) <= s.most_records and s.hand < max(len(records), 1), "the entity count")
    expect(max(s.n_heard, s.base_n_heard) <= n_classes, "the history's classes")
    for field in "label", "undo_label", "classes":
        expect(_within(records[field], -1, n_classes), "an entity's classes")
    expect(_within(records["count"], 0, 2**31), "an entity's events")
    expect(_within(records["amounts"], -1, n_numbers), "an entity's amounts")
    expect(_within(queue["back"], 0, 2**31), "the order of waiting labels")
    expect(_within(queue["label"], 0, n_classes), "a waiting label")
    expect(_within(queue["entity"], 0, s.n_entity_columns), "a waiting label's column")

    storage.renew_queue(s, queue)
    storage.resize_trials(s, len(s.trial_keys), n_numbers)
    storage.make_room(s, len(records) + s.n_entity_columns)
    storage.as_bytes(s.records)[: len(records)] = state["records"]
    s.n_records, s.n_erased = len(records), int((records["key"] == 0).sum())
    table.link_all(s.address)
    for name in storage.TOTALS + storage.TRIALS:
        array = getattr(s, name)[: min(s.n_records, N_TRIALS) if name in storage.TRIALS else None]
        array[:] = expect_array(state[name], array.dtype, array.shape, f"the history's {name}")
    expect(_within(s.amounts, -1, n_numbers), "the history's amounts")
    expect(_within(s.trial_counts, 0, TRIAL_EVENTS + 1), "the history's trials")


def _structs(raw: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    is_valid = isinstance(raw, np.ndarray) and raw.dtype == np.uint8 and raw.ndim == 2
    expect(is_valid and raw.shape[1] == dtype.itemsize, "the history's records")
    return np.asarray(raw.reshape(-1).view(dtype))


def _within(values: NDArray[Any], low: int, end: int) -> bool:
    return not values.size or bool(low <= values.min() and values.max() < end)


def renumbered(records: Records, classes: list[int], features: list[int]) -> Records:
    """A copy, for a history in which their classes and numeric features have these numbers."""
    records, numbers = records.compress(records["key"] != 0), np.array([*classes, -1], np.int16)
    for field in "label", "undo_label", "classes":
        records[field] = numbers[records[field]]
    records["amounts"] = np.array([*features, -1], np.int8)[records["amounts"]]
    codes = np.minimum([-1, *classes[:N_TALLIES], *[N_TALLIES] * CODE_MASK], N_TALLIES) + 1
    recent, shifts = records["recent"].astype(np.int64), range(0, CODE_BITS * N_RECENT, CODE_BITS)
    records["recent"] = sum(codes[recent >> shift & CODE_MASK] << shift for shift in shifts)
    return records


@kernel
def absorb(address: int, records: Records) -> None:
    """Add another history's records, which this may change. There must be room for them."""
    s = opened(Ledger, address)
    for i in range(len(records)):
        _absorb(s, records, i)


@tight
def _absorb(s: Ledger, records: Records, i: int) -> None:
    """Of two records of one entity, the staler is taken to have come wholly before the other."""
    slot = table.claim(s, records[i].key)
    if records[i].time >= s.records[slot].time:
        s.scratch[0] = s.records[slot]
        s.records[slot] = records[i]
    else:
        s.scratch[0] = records[i]
    newer, older = s.records[slot], s.scratch[0]
    figures.fade(older, newer.labelled + 1)
    newer.recent |= older.recent
    for t in range(N_TALLIES):
        if older.tallies[t] > 0:
            figures.add_tally(newer, older.classes[t], older.tallies[t])
    more = min(older.count, figures.MOST_EVENTS - newer.count)
    newer.count, newer.labelled = newer.count + more, newer.labelled + more
    if not s.has_time:
        for_events = float(more)  # without a time column, labels are timed by the entity's events
        newer.label_time += for_events
        newer.other_time += for_events


@kernel
def hear_waiting(address: int) -> None:
    s = opened(Ledger, address)
    while s.head < s.tail:
        release(s)
