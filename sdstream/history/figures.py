"""One entity's running figures: how events and labels change them, and the features they give.

A label's weight fades with the entity's later events, not with the order in which labels come.
So labels may come in any order, and a correction takes back exactly what the old label added.
"""

from typing import Any

import numpy as np

from sdstream.history import layout
from sdstream.history.layout import CODE_BITS, CODE_MASK, N_AMOUNTS, N_RECENT, N_TALLIES, Ledger
from sdstream.native.jit import inline, tight
from sdstream.native.state import F64

GAP_EVENTS = 4  # the lengths of the running means
LATELY_EVENTS = 6
USUAL_EVENTS = 128
RECENT_FADE = 0.5  # of a label's weight, with each later event
TALLY_FADE = 0.99
PRIOR_ROWS = 2.0  # the pull of the base rate on an entity's shares
MOST_OVER_USUAL = 100.0  # an amount counts as no more than this, so a wild one soon fades
LARGEST = 1e30  # well within a float32
MOST_EVENTS = 2**31 - 1
HORIZON = 180 * 86_400.0  # a time that is farther from the last one is absurd


@inline
def _put(s: Ledger, entity: int, figure: int, value: float, out: F64) -> None:
    column = s.outputs[entity, figure]
    if column >= 0:
        out[column] = value


@inline
def horizon(s: Ledger) -> float:
    """It grows with the clock, for times that are counted in smaller units than seconds."""
    return max(HORIZON, abs(s.clock) / 100, 0.0 if s.is_delay_in_rows else 2 * s.delay)


@inline
def _last_time(s: Ledger, record: Any, now: float) -> float:
    """A time that later events never reached was a wrong one."""
    return float(min(record.time, max(now, s.clock)))


@inline
def _amount(s: Ledger, entity: int, a: int, numbers: F64) -> float:
    """NaN unless the row holds a finite value of this amount."""
    j = s.amounts[entity, a]
    return float(numbers[j]) if j >= 0 and abs(numbers[j]) < LARGEST else np.nan


@inline
def _size(record: Any, a: int, amount: float) -> float:
    usual = record.usual[a]
    return float(min(abs(amount), MOST_OVER_USUAL * usual)) if usual > 0 else abs(amount)


@tight
def describe(s: Ledger, entity: int, record: Any, now: float, numbers: F64, out: F64) -> None:
    """Write the features of an event that comes now. Those that it lacks are left as they are."""
    count = record.count
    _put(s, entity, layout.COUNT, float(count), out)
    _put(s, entity, layout.SHARE, count / max(s.events, count, 1), out)
    if record.time > -np.inf:
        _put(s, entity, layout.SINCE_EVENT, max(now - _last_time(s, record, now), 0.0), out)
    if record.gap >= 0:
        _put(s, entity, layout.GAP, float(record.gap), out)
    for a in range(N_AMOUNTS):
        amount, usual = _amount(s, entity, a, numbers), record.usual[a]
        if amount == amount and usual > 0 and record.amounts[a] == s.amounts[entity, a]:
            _put(s, entity, layout.OVER_USUAL + a, float(np.float32(amount)) / usual, out)
            _put(s, entity, layout.LATELY_OVER_USUAL + a, float(record.lately[a]) / usual, out)
    if record.other_time > -np.inf:
        since = (now if s.has_time else count) - record.other_time
        _put(s, entity, layout.SINCE_OTHER_LABEL, max(since, 0.0), out)
    _describe_labels(s, entity, record, out)


@inline
def _describe_labels(s: Ledger, entity: int, record: Any, out: F64) -> None:
    classes, n_heard = record.classes, s.base_n_heard
    total, base_total = PRIOR_ROWS, s.base_totals[entity, N_TALLIES]
    for t in range(N_TALLIES):
        n_heard = max(n_heard, classes[t] + 1)
        total += record.tallies[t]
        base_total += s.base_totals[entity, t]
    for c in range(N_TALLIES):
        if not s.is_shown[min(n_heard, N_TALLIES), c]:
            continue
        tally = PRIOR_ROWS * (s.base_totals[entity, c] + 0.5) / (base_total + 1.0)
        for t in range(N_TALLIES):
            tally += record.tallies[t] if classes[t] == c else 0.0
        _put(s, entity, layout.CLASS_SHARE + c, tally / total, out)
        if record.recent:
            _put(s, entity, layout.RECENT_SHARE + c, _recent_share(record, c), out)
    if n_heard > N_TALLIES and record.label >= 0:
        best, second = _likeliest(record, -1), _likeliest(record, _likeliest(record, -1))
        _put(s, entity, layout.LAST_LABEL, float(record.label), out)
        _put(s, entity, layout.LIKELIEST_LABEL, float(classes[best]), out)
        _put(s, entity, layout.LIKELIEST_SHARE, record.tallies[best] / total, out)
        if record.tallies[second] > 0:
            _put(s, entity, layout.RUNNER_UP, float(classes[second]), out)


@inline
def _recent_share(record: Any, label: int) -> float:
    hits, total, weight = 0.0, 0.0, 1.0
    for age in range(N_RECENT):
        code = np.int64(record.recent) >> CODE_BITS * age & CODE_MASK
        hits += weight * (code == label + 1)
        total += weight * (code > 0)
        weight *= RECENT_FADE
    return hits / total


@inline
def _likeliest(record: Any, but: int) -> int:
    best = -1
    for t in range(N_TALLIES):
        if t != but and (best < 0 or record.tallies[t] > record.tallies[best]):
            best = t
    return best


@tight
def count_event(s: Ledger, entity: int, record: Any, now: float, numbers: F64) -> None:
    last = _last_time(s, record, now)
    if last > -np.inf:
        gap, mean = min(max(now - last, 0.0), horizon(s), LARGEST), record.gap
        record.gap = gap if mean < 0 else mean + (gap - mean) / min(record.count, GAP_EVENTS)
    record.time, record.count = max(now, last), min(record.count + 1, MOST_EVENTS)
    for a in range(N_AMOUNTS):
        amount = _amount(s, entity, a, numbers)
        if amount != amount:
            continue
        if record.amounts[a] != s.amounts[entity, a]:
            record.amounts[a], record.amount_counts[a] = s.amounts[entity, a], 0
            record.usual[a] = record.lately[a] = 0.0
        n, size = min(record.amount_counts[a] + 1, USUAL_EVENTS), _size(record, a, amount)
        record.amount_counts[a] = n
        record.usual[a] += (size - record.usual[a]) / n
        record.lately[a] += (size - record.lately[a]) / min(n, LATELY_EVENTS)


@tight
def count_label(record: Any, event: int, time: float, label: int, replaced: int) -> None:
    """Hear the label of the entity's event with this number, in place of `replaced` unless -1."""
    newest = record.labelled
    if event > newest:
        fade(record, event - newest)
        record.labelled, record.count = event, max(record.count, event + 1)
        _follow_run(record, time, label)
    elif event == newest:
        _undo_run(record)
        _follow_run(record, time, label)
    elif label != record.label:
        record.other_time = max(record.other_time, time)
    elif replaced >= 0 and time == record.other_time:
        record.other_time = -np.inf  # the one before it is not known
    age = record.labelled - event
    if age < N_RECENT:
        others = np.int64(record.recent) & ~(CODE_MASK << CODE_BITS * age)
        record.recent = others | min(label, N_TALLIES) + 1 << CODE_BITS * age
    for t in range(N_TALLIES):
        if replaced >= 0 and record.classes[t] == replaced:
            record.tallies[t] = max(record.tallies[t] - _faded(age), 0.0)
    add_tally(record, label, _faded(age))


@inline
def _faded(events: int) -> float:
    return 1.0 if events == 0 else TALLY_FADE if events == 1 else float(TALLY_FADE ** float(events))


@inline
def fade(record: Any, events: int) -> None:
    shifted = np.int64(record.recent) << CODE_BITS * min(events, N_RECENT)
    record.recent, kept = shifted & (1 << CODE_BITS * N_RECENT) - 1, _faded(events)
    for t in range(N_TALLIES):
        # Dropping the least weights keeps the processor out of slow denormal arithmetic.
        record.tallies[t] = record.tallies[t] * kept if record.tallies[t] > 1e-9 else 0.0


@inline
def add_tally(record: Any, label: int, weight: float) -> None:
    """A class without a tally takes that of the least likely."""
    least = 0
    for t in range(N_TALLIES):
        if record.classes[t] == label:
            record.tallies[t] += weight
            return
        if record.tallies[t] < record.tallies[least]:
            least = t
    record.classes[least], record.tallies[least] = label, weight


@inline
def _follow_run(record: Any, time: float, label: int) -> None:
    if label == record.label:
        record.undo_age = time - record.label_time
    else:
        record.undo_age, record.other_time = time - record.other_time, record.label_time
    record.undo_label, record.label, record.label_time = record.label, label, time


@inline
def _undo_run(record: Any) -> None:
    displaced = record.label_time - record.undo_age
    if record.undo_label == record.label:
        record.label_time = displaced
    else:
        record.label_time, record.other_time = record.other_time, displaced
    record.label = record.undo_label
