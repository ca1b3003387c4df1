"""The hash table of entities: bounded, and safe to copy while it changes."""

from typing import Any

import numpy as np

from sdstream.history.layout import N_AMOUNTS, N_TALLIES, Ledger
from sdstream.inputs.cells import TAG, TAG_SHIFT
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import opened

EVICTION_SAMPLE = 32  # a full table gives up the stalest of this many entities


@inline
def key_of(cell: float, entity: int) -> np.uint64:
    """A hash of a column's value, or 0 if it is missing. The mixing is SplitMix64's."""
    bits = np.float64(0.0 if cell == 0 else cell).view(np.int64)
    if cell != cell and bits >> TAG_SHIFT != TAG:
        return np.uint64(0)
    z = np.uint64(bits) + np.uint64(entity + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.uint64((z ^ (z >> np.uint64(31))) | np.uint64(1))


@inline
def _chain(s: Ledger, key: np.uint64) -> int:
    return int(np.int64(key * np.uint64(s.multiplier) >> np.uint64(s.shift)))


@inline
def find(s: Ledger, key: np.uint64) -> int:
    """The entity's slot, or -1."""
    slot = np.int64(s.heads[_chain(s, key)])
    while slot >= 0 and s.records[slot].key != key:
        slot = np.int64(s.links[slot])
    return int(slot)


@inline
def keep(s: Ledger, slot: int) -> None:
    """Comes before any change to a record."""
    if slot < s.n_frozen and not s.is_kept[slot]:
        s.is_kept[slot] = 1
        s.kept[s.n_kept], s.kept_slots[s.n_kept] = s.records[slot], slot
        s.n_kept += 1


@tight
def clear(record: Any, key: np.uint64) -> None:
    record.key, record.waiting, record.count, record.labelled, record.recent = key, 0, 0, -1, 0
    record.time = record.label_time = record.other_time = -np.inf
    record.gap, record.undo_age, record.label, record.undo_label = -1.0, np.inf, -1, -1
    for a in range(N_AMOUNTS):
        record.amounts[a], record.amount_counts[a] = -1, 0
        record.usual[a] = record.lately[a] = 0.0
    for t in range(N_TALLIES):
        record.classes[t], record.tallies[t] = -1, 0.0


@tight
def claim(s: Ledger, key: np.uint64) -> int:
    """The entity's slot, ready to be changed. A new entity gets one."""
    slot = find(s, key)
    if slot >= 0:
        keep(s, slot)
        return slot
    if s.n_records < s.most_records:
        slot = s.n_records
        s.n_records += 1
    else:
        slot = _stalest(s)
        remove(s, slot)
        s.n_erased -= 1
    clear(s.records[slot], key)
    _link(s, slot)
    return slot


@tight
def remove(s: Ledger, slot: int) -> None:
    keep(s, slot)
    key = s.records[slot].key
    if not key:
        return
    chain = _chain(s, key)
    before = np.int64(s.heads[chain])
    if before == slot:
        s.heads[chain] = s.links[slot]
    else:
        while s.links[before] != slot:
            before = np.int64(s.links[before])
        s.links[before] = s.links[slot]
    clear(s.records[slot], np.uint64(0))
    s.n_erased += 1


@inline
def _link(s: Ledger, slot: int) -> None:
    chain = _chain(s, s.records[slot].key)
    s.links[slot], s.heads[chain] = s.heads[chain], slot


@inline
def _stalest(s: Ledger) -> int:
    stalest, greatest = s.hand, -1.0
    for _ in range(EVICTION_SAMPLE):
        age = abs(s.stamp - s.records[s.hand].time)  # a time in the future was a wrong one
        if age > greatest:
            stalest, greatest = s.hand, age
        s.hand = s.hand + 1 if s.hand + 1 < s.n_records else 0
    return stalest


@kernel
def link_all(address: int) -> None:
    """Fill empty chains from the records."""
    s = opened(Ledger, address)
    for slot in range(s.n_records):
        if s.records[slot].key:
            _link(s, slot)
