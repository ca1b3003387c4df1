"""The ledger's arrays: growing them, and copying them while events go on."""

import mmap
import secrets
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdstream.history.amounts import FIRST_REVIEW, N_LEVELS, N_SUMS
from sdstream.history.layout import (
    N_AMOUNTS,
    N_TALLIES,
    N_TRIALS,
    RECORD,
    WAITING,
    Ledger,
)
from sdstream.history.table import link_all
from sdstream.native.state import enlarged

MOST_ENTITIES = 2_000_000
MOST_WAITING = 2_000_000  # labels, counted once for each entity column
# Larger tables reserve their bound at once, since copying them to grow would hold up events.
MOST_COPIED = 65_536
MOST_CHAIN_BITS = 20  # a full table has two entities to a chain

NUMBERS = "events", "doubts", "hand", "head", "n_heard", "base_n_heard", "next_review"
TIMES = "stamp", "clock"
TOTALS = "totals", "base_totals", "amounts", "evidence", "levels"
TRIALS = "trial_keys", "trial_seen", "trial_counts", "trial_means"


def reserved(n: int, dtype: Any) -> NDArray[Any]:
    """Zeros that take memory only as they are written, in small pages."""
    n_bytes = max(n * np.dtype(dtype).itemsize, 1)
    return np.frombuffer(mmap.mmap(-1, n_bytes, flags=mmap.MAP_PRIVATE), dtype, n)


def as_bytes(records: NDArray[Any]) -> NDArray[np.uint8]:
    """numpy copies bytes much faster than records, and lets other threads run meanwhile."""
    return records.view(np.uint8).reshape(len(records), records.itemsize)


def make_ledger(n_columns: int, has_time: bool, delay: float, is_delay_in_rows: bool) -> Ledger:
    return Ledger(
        n_entity_columns=n_columns,
        has_time=int(has_time),
        delay=float(delay),
        is_delay_in_rows=int(is_delay_in_rows),
        most_records=MOST_ENTITIES,
        most_waiting=MOST_WAITING,
        multiplier=secrets.randbits(63) | 1,
        totals=np.zeros((n_columns, N_TALLIES + 1)),
        base_totals=np.zeros((n_columns, N_TALLIES + 1)),
        amounts=np.full((n_columns, N_AMOUNTS), -1, np.int32),
        evidence=np.zeros((n_columns, 0, N_TALLIES * N_SUMS)),
        levels=np.zeros((n_columns, 0, N_LEVELS)),
        next_review=FIRST_REVIEW,
        scratch=np.zeros(1, RECORD),
        slots=np.zeros(n_columns, np.int64),
    )


def make_room(s: Ledger, more: int) -> None:
    """For this many more entities, and for one more event's labels."""
    if len(s.records) < (needed := min(s.n_records + more, s.most_records)):
        size = max(needed, 4 * len(s.records), 64)
        size = s.most_records if size > MOST_COPIED else min(size, s.most_records)
        records = reserved(size, RECORD)
        as_bytes(records)[: s.n_records] = as_bytes(s.records)[: s.n_records]
        bits = min(max(size - 1, 1).bit_length(), MOST_CHAIN_BITS)
        heads, links = np.full(1 << bits, -1, np.int32), reserved(size, np.int32)
        resize_trials(s, min(size, N_TRIALS), s.trial_means.shape[1])
        s.records, s.heads, s.links, s.shift = records, heads, links, 64 - bits
        link_all(s.address)
    if len(s.queue) < s.tail - s.first + s.n_entity_columns:
        renew_queue(s, s.queue[s.head - s.first : s.tail - s.first])


def renew_queue(s: Ledger, waiting: NDArray[Any]) -> None:
    """Move to a new array, since a frozen copy may share the old one."""
    size = len(waiting) * 3 // 2 + 1_024
    queue, stack = reserved(size, WAITING), reserved(size, np.int32)
    as_bytes(queue)[: len(waiting)] = as_bytes(waiting)
    s.queue, s.stack, s.first, s.tail = queue, stack, s.head, s.head + len(waiting)


def resize_trials(s: Ledger, n_trials: int, n_numbers: int) -> None:
    s.trial_means = enlarged(s.trial_means, (n_trials, n_numbers), np.nan)
    s.evidence = enlarged(s.evidence, (s.n_entity_columns, n_numbers, N_TALLIES * N_SUMS))
    s.levels = enlarged(s.levels, (s.n_entity_columns, n_numbers, N_LEVELS))
    for name in TRIALS[:-1]:
        setattr(s, name, enlarged(getattr(s, name), (n_trials,)))


def memory_bytes(s: Ledger) -> int:
    records = s.n_records * (RECORD.itemsize + s.links.itemsize) + s.heads.nbytes
    small = sum(getattr(s, name).nbytes for name in TOTALS + TRIALS)
    return int(records + (s.tail - s.first) * WAITING.itemsize + small)


class Frozen:
    """The history as it was at one moment. Making one takes no time, however large it is.

    The kernel keeps the old contents of each record that it changes. `state` copies the records
    as they are, without a lock, and then puts those contents back into its copy.
    """

    def __init__(self, s: Ledger, lock: Any, names: dict[str, Any]) -> None:
        self._ledger: Ledger | None = s
        self._lock = lock
        self._state = names | {name: getattr(s, name) for name in NUMBERS + TIMES}
        self._state |= {name: getattr(s, name).copy() for name in TOTALS}
        self._state |= {name: getattr(s, name)[: s.n_records].copy() for name in TRIALS}
        self._records = as_bytes(s.records)[: s.n_records]
        waiting = as_bytes(s.queue)[s.head - s.first : s.tail - s.first]
        # Of the labels that wait, the kernel alters only those of the last event.
        self._queue = waiting[: -s.n_entity_columns], waiting[-s.n_entity_columns :].copy()
        s.is_kept, s.kept = reserved(s.n_records, np.uint8), reserved(s.n_records, RECORD)
        s.kept_slots, s.n_kept, s.n_frozen = reserved(s.n_records, np.int32), 0, s.n_records
        self._journal = s.kept_slots, as_bytes(s.kept)

    def __del__(self) -> None:
        with self._lock:
            if self._ledger is not None and self._ledger.kept_slots is self._journal[0]:
                _thaw(self._ledger)

    def state(self) -> dict[str, Any]:
        """Arrays and plain values, for a model file. Any thread may ask."""
        if (s := self._ledger) is not None:
            records, queue = self._records.copy(), np.concatenate(self._queue)
            with self._lock:
                if self._ledger is not None:  # no other thread has finished meanwhile
                    slots, kept = self._journal
                    records[slots[: s.n_kept]] = kept[: s.n_kept]
                    self._state |= {"records": records, "queue": queue}
                    self._ledger = None
                    _thaw(s)
        return self._state


def _thaw(s: Ledger) -> None:
    s.n_frozen = s.n_kept = 0
    s.is_kept, s.kept, s.kept_slots = (
        np.empty(0, np.uint8),
        np.empty(0, RECORD),
        np.empty(0, np.int32),
    )
