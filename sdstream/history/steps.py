"""The one kernel, which reads, observes and hears rows, whether they come singly or in batches."""

from typing import Any

import numpy as np

from sdstream.history import amounts, figures, table
from sdstream.history.amounts import forget_trial
from sdstream.history.figures import MOST_EVENTS, horizon
from sdstream.history.layout import (
    ERASE,
    FIRST_ENTITY_CELL,
    HEAR,
    N_TALLIES,
    OBSERVE,
    TIME_CELL,
    Ledger,
)
from sdstream.history.table import key_of
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import F64, F64x2, I32x2, opened

PLACE_MASK = 2**32 - 1
CONFIRMATIONS = 4  # this many absurd times in a row are believed
# A leap in time of this share of the horizon (4 days), past this many waiting labels, is doubted.
LEAP, LEAP_LABELS = 1 / 45, 64


@kernel
def run(address: int, steps: I32x2, start: int, cells: F64x2, out: F64x2, first: int) -> int:
    """Take the steps from `start`. Returns -1, or where it stopped for more room or a review.

    The features of row i go to `out[i - first]`.
    """
    return _run(opened(Ledger, address), steps, start, cells, out, first)


@tight
def _run(s: Ledger, steps: I32x2, start: int, cells: F64x2, out: F64x2, first: int) -> int:
    for step in range(start, len(steps) + 1):
        if s.events >= s.next_review or _lacks_room(s):
            return step
        if step == len(steps):
            break
        action, i, label = steps[step, 0], steps[step, 1], steps[step, 2]
        if action == HEAR:
            _hear(s, cells[i], label, steps[step, 3])
        elif action == ERASE:
            _erase(s, cells[i])
        else:
            _meet(s, cells[i], action == OBSERVE, label, out[i - first])
    return -1


@inline
def _lacks_room(s: Ledger) -> bool:
    """A step adds at most one record and one waiting label for each entity column."""
    most = s.n_entity_columns
    if len(s.records) < min(s.n_records + most, s.most_records):
        return True
    return len(s.queue) < s.tail - s.first + most


@inline
def _first_number(s: Ledger) -> int:
    return FIRST_ENTITY_CELL + 2 * s.n_entity_columns


@inline
def _key(cells: F64, entity: int) -> np.uint64:
    return key_of(cells[FIRST_ENTITY_CELL + 2 * entity], entity)


@inline
def _meet(s: Ledger, cells: F64, is_counted: bool, label: int, out: F64) -> None:
    """Write a row's features. If it is counted, its label (unless -1) is heard after the delay."""
    stamp = cells[TIME_CELL] if s.has_time else float(s.events)
    is_near = s.clock - horizon(s) <= stamp <= max(s.clock, s.stamp) + horizon(s)
    is_jump = not s.events or (not is_near and s.doubts + 1 >= min(CONFIRMATIONS, s.events))
    now = stamp if is_near or is_jump else s.stamp
    mark = float(s.events) if s.is_delay_in_rows else now
    if is_jump and now < s.clock and not s.is_delay_in_rows:
        mark = np.inf  # the waiting labels are due on a clock that has been given up
    if is_counted:
        reached = mark if s.is_delay_in_rows or is_jump else _trusted(s, mark)
        while s.head < s.tail and s.queue[s.head - s.first].due <= reached:
            release(s)
    for entity in range(s.n_entity_columns):
        key = _key(cells, entity)
        if key:
            slot = table.find(s, key)
            if slot < 0:
                table.clear(s.scratch[0], key)
            else:
                s.scratch[0] = s.records[slot]
                _foresee(s, mark)
            figures.describe(s, entity, s.scratch[0], now, cells[_first_number(s) :], out)
    if is_counted:
        _count(s, cells, now)
        s.clock = now if is_jump else max(s.clock, min(now, s.stamp))
        s.stamp, s.doubts = now, 0 if is_near or s.events == 1 else s.doubts + 1
        _delay(s, cells, now, label)


@inline
def _trusted(s: Ledger, now: float) -> float:
    """Hearing a label cannot be undone, so after a leap they wait for the next event to agree."""
    last, place = max(s.clock, s.stamp), s.head + LEAP_LABELS
    if now > last + LEAP * horizon(s) and place < s.tail and s.queue[place - s.first].due <= now:
        return last
    return now


@inline
def _newest_waiting(s: Ledger, record: Any) -> int:
    """Its place in the queue, or -1."""
    place = s.head + (np.int64(record.waiting) - s.head & PLACE_MASK)
    return int(place) if place < s.tail and s.queue[place - s.first].key == record.key else -1


@inline
def _foresee(s: Ledger, mark: float) -> None:
    """Let the scratch record hear the labels that are due but still in the queue."""
    if s.head == s.tail or s.queue[s.head - s.first].due > mark:
        return
    place, depth = _newest_waiting(s, s.scratch[0]), 0
    while place >= s.head:
        waiting = s.queue[place - s.first]
        if waiting.due <= mark:
            s.stack[depth] = place - s.first
            depth += 1
        place = place - waiting.back if waiting.back else -1
    for k in range(depth - 1, -1, -1):
        waiting = s.queue[s.stack[k]]
        figures.count_label(s.scratch[0], waiting.event, waiting.time, waiting.label, -1)


@inline
def _count(s: Ledger, cells: F64, now: float) -> None:
    for entity in range(s.n_entity_columns):
        s.slots[entity] = -1
        key = _key(cells, entity)
        if key:
            s.slots[entity] = slot = table.claim(s, key)
            figures.count_event(s, entity, s.records[slot], now, cells[_first_number(s) :])
            amounts.try_event(s, entity, slot, cells[_first_number(s) :])
            cells[FIRST_ENTITY_CELL + 2 * entity + 1] = s.records[slot].count - 1
        for c in range(N_TALLIES + 1):
            s.base_totals[entity, c] = s.totals[entity, c]
    s.base_n_heard = s.n_heard
    s.events += 1


@inline
def _delay(s: Ledger, cells: F64, now: float, label: int) -> None:
    """Queue the label of the event that was just counted."""
    due = s.delay + (s.events if s.is_delay_in_rows else max(now, s.clock))
    # Only the last event's labels can be due later, and then its time was a wrong one.
    for place in range(max(s.head, s.tail - s.n_entity_columns), s.tail):
        s.queue[place - s.first].due = min(s.queue[place - s.first].due, due)
    for entity in range(s.n_entity_columns):
        slot, key = s.slots[entity], _key(cells, entity)
        if label < 0 or slot < 0 or s.records[slot].key != key:
            continue
        record, waiting = s.records[slot], s.queue[s.tail - s.first]
        previous = _newest_waiting(s, record)
        waiting.key, waiting.due, waiting.entity = key, due, entity
        waiting.event, waiting.label = record.count - 1, label
        waiting.time = now if s.has_time else record.count - 1
        waiting.back = s.tail - previous if previous >= 0 else 0
        record.waiting = s.tail & PLACE_MASK
        s.tail += 1
        amounts.try_label(s, entity, slot, cells[_first_number(s) :], label, 1.0)
    while s.tail - s.head > (s.most_waiting if s.delay else 0):
        release(s)


@tight
def release(s: Ledger) -> None:
    """Hear the oldest waiting label, if its entity is still there."""
    waiting = s.queue[s.head - s.first]
    s.head += 1
    slot = table.find(s, waiting.key) if waiting.key else -1
    if slot >= 0 and waiting.event < s.records[slot].count:
        table.keep(s, slot)
        label = waiting.label
        figures.count_label(s.records[slot], waiting.event, waiting.time, label, -1)
        _count_class(s, waiting.entity, label, 1.0)


@inline
def _count_class(s: Ledger, entity: int, label: int, weight: float) -> None:
    c = min(label, N_TALLIES)
    s.totals[entity, c] = max(s.totals[entity, c] + weight, 0.0)
    s.n_heard = max(s.n_heard, label + 1)


@inline
def _hear(s: Ledger, cells: F64, label: int, replaced: int) -> None:
    for entity in range(s.n_entity_columns):
        key, number = _key(cells, entity), cells[FIRST_ENTITY_CELL + 2 * entity + 1]
        if not key or not 0 <= number < MOST_EVENTS:
            continue
        time = cells[TIME_CELL] if s.has_time else number
        if s.has_time and s.events and time > max(s.clock, s.stamp) + horizon(s):
            time = s.stamp
        slot = table.claim(s, key)
        figures.count_label(s.records[slot], int(number), time, label, replaced)
        _count_class(s, entity, label, 1.0)
        amounts.try_label(s, entity, slot, cells[_first_number(s) :], label, 1.0)
        if replaced >= 0:
            _count_class(s, entity, replaced, -1.0)
            amounts.try_label(s, entity, slot, cells[_first_number(s) :], replaced, -1.0)


@inline
def _erase(s: Ledger, cells: F64) -> None:
    for entity in range(s.n_entity_columns):
        key = _key(cells, entity)
        slot = table.find(s, key) if key else -1
        if slot < 0:
            continue
        place = _newest_waiting(s, s.records[slot])
        while place >= s.head:
            waiting = s.queue[place - s.first]
            waiting.key, waiting.time, waiting.event, waiting.label = 0, 0.0, 0, 0
            place = place - waiting.back if waiting.back else -1
        if s.trial_keys[slot % len(s.trial_keys)] == np.int64(key):
            forget_trial(s, slot % len(s.trial_keys))
        table.remove(s, slot)
