"""Reads consecutive labelled rows, and applies the fairness rule to them."""

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.batches import Floats
from sdstream.protocol.policy import DAY
from sdstream_daemon.labels import ageing, fairness
from sdstream_daemon.labels.fairness import STOP, Walk
from sdstream_daemon.labels.ledger import Ledger, stacked
from sdstream_daemon.storage.store import select

FIRST_PATIENCE = 30 * DAY  # for a class that has had no label
P90 = 1.3  # standard deviations above the mean
MARGIN = 1.1  # on that percentile, for labels that come in daily files
FEW_LABELS = 20  # among more, a class with a single label is taken for a slip
# A class is slower than the rest if its labels' mean age is greater by this many standard
# errors, and then by this share of the age and by this time too.
ERRORS_OFF, SHARE_OFF, TIME_OFF = 3, 0.25, DAY / 2
# A model's first labels, if some are missing and they took hours, wait this long for others.
FIRST_WAIT, HOUR = 4 * DAY, 3600.0
FIRST_ROWS = 384  # that a model learns first, or a quarter of the held ones; less than one look
# When this many rows of other classes were expected and none was reported, labels may be corrected
# for this long.
SUSPICIOUS, PROVISIONAL = 20, 14 * DAY
# A row was picked by doubt if its answer had less than this probability, and up to this many
# unlabelled rows just before it were all surer. Beside a common class, doubt is also risk.
DOUBTFUL, NEIGHBOURS = 0.75, 4


class Delays:
    """What the ages of the labels say about each class."""

    def __init__(self, ledger: Ledger) -> None:
        figures, policy = ledger.figures, ledger.policy
        n, age = figures["n_labels"], figures["age"]
        variance, total = (figures["age_squared"] - age**2).clip(0), max(n.sum(), 1)
        self.is_real = n >= (1 if total <= FEW_LABELS else 2)
        self.p90 = age + P90 * np.sqrt(variance)
        # The slowest labels have yet to come, so a delay of over a day is nearly doubled.
        known = np.maximum(MARGIN * self.p90, 2 * self.p90 - DAY)
        # If only one class has ever been reported, the others are withheld and not gone.
        unheard = FIRST_PATIENCE if self.is_real.sum() > 1 else np.inf
        # The age of rows past which a class's labels are no longer waited for
        self.patience: Floats = np.where(n > 0, known, unheard)
        if policy.has_default:  # so labels are missing only after a rollback, and may be sent again
            self.patience += 2 * policy.horizon
        n_rest = (total - n).clip(1)
        rest = (n @ age - n * age) / n_rest
        error = np.sqrt(n @ variance / total * (1 / n.clip(1) + 1 / n_rest))
        is_off = age - rest > ERRORS_OFF * error + SHARE_OFF * rest + TIME_OFF
        self.is_slow = is_off & self.is_real & (self.is_real.sum() > 1)
        # Where most of a slow class's labels are corrections, younger rows' labels are provisional.
        is_corrected = self.is_slow & (2 * figures["n_corrections"] > n)
        self.least_age = MARGIN * self.p90[is_corrected].max(initial=0)
        # The same is suspected while slow labels all name one class, against the model's answers.
        if self.is_real.sum() == 1 and age[only := self.is_real.argmax()] > TIME_OFF:
            served = figures["served"]
            if n[only] * (served.sum() - served[only]) > SUSPICIOUS * served.sum():
                self.least_age = PROVISIONAL
        self.least_age = 0 if policy.label_after else min(self.least_age, policy.retention / 2)


class Stretch:
    """The next rows after the event `after` that have a label, or that are to get the default.

    `walked` is the last labelled row before them.
    """

    def __init__(
        self, ledger: Ledger, after: int, walked: int, most: int, last: int | None = None
    ) -> None:
        state, policy = ledger.state, ledger.policy
        last = last or (state.settled if policy.label_after else state.last)
        source = "events LEFT JOIN labels" if policy.has_default else "labels CROSS JOIN events"
        query = f"""SELECT key, code, state, time, proba, around,
            CASE WHEN code IS NULL THEN outcome END FROM {source} USING (key)
            WHERE key > ? AND key <= ? AND (? OR code IS NOT NULL) ORDER BY key LIMIT ?"""
        found = ledger.db.execute(query, (after, last, policy.has_default, most)).fetchall()
        self.is_last = len(found) < most
        self.end: int = max(last, after) if self.is_last else found[-1][0]  # of those looked at
        columns = list(zip(*found, strict=True)) or [()] * 7
        keys, codes, states, times, proba, around, outcomes = columns
        if None in codes:
            codes = tuple(ageing.with_defaults(ledger, codes, proba, outcomes))
        rows = np.flatnonzero(np.array(codes, np.int64) >= 0)
        self.keys, self.codes = np.array(keys, np.int64)[rows], np.array(codes, np.int64)[rows]
        self.states = [states[i] for i in rows.tolist()]  # not true for a row that has no label yet
        self._ledger, self._delays = ledger, Delays(ledger)
        self._gaps = self.keys - 1
        self._gaps[:1] -= walked
        self._gaps[1:] -= self.keys[:-1]
        self._ages = ledger.clock.now - np.array(times, np.float64)[rows]
        least_age = float(self._delays.least_age)
        self.provisional = least_age if len(rows) and least_age > self._ages[-1] else 0.0
        self.is_last |= bool(self.provisional)  # later rows are younger still
        n_classes = len(ledger.figures)
        self._own = np.fmax(stacked(proba, "<f8", n_classes, 0)[rows], 0)  # NaN becomes 0
        self._around = stacked(around, "<f4", n_classes, 0)[rows].astype(np.float64)
        if n_classes > len(known := set(ledger.record.classes)):  # a rollback took some away
            is_gone = [label not in known for label in state.classes]
            self._own[:, is_gone] = self._around[:, is_gone] = 0
        self._by_doubt = self._picked_by_doubt()

    def _picked_by_doubt(self) -> NDArray[np.bool_]:
        sureness, commonest = (p.max(axis=1, initial=0) for p in (self._own, self._around))
        is_doubtful = (sureness < DOUBTFUL) & (commonest > 0) & (commonest < fairness.COMMON)
        rows, steps = np.nonzero(
            is_doubtful[:, None] & (np.arange(NEIGHBOURS) < self._gaps[:, None])
        )
        keys = (self.keys[rows] - 1 - steps).tolist()
        found = dict(select(self._ledger.db, "SELECT key, proba FROM events WHERE key", keys))
        theirs = stacked([found.get(key, b"") for key in keys], "<f8", self._own.shape[1], 0)
        is_doubtful[rows[np.fmax(theirs, 0).max(axis=1, initial=0) <= sureness[rows]]] = False
        return np.asarray(is_doubtful)

    def walk(self, state: Walk, n_rows: int | None = None) -> NDArray[np.int8]:
        rows = slice(n_rows)
        labels = self.codes[rows], self._gaps[rows], self._by_doubt[rows]
        served = self._own[rows], self._around[rows], self._ages[rows]
        return fairness.walk(state, *labels, *served, self._delays.patience, self._delays.is_slow)

    def n_fair(self, verdicts: NDArray[np.int8]) -> int:
        """How many leading rows may be passed."""
        may_stop, is_informed = verdicts == STOP, self._around.any(axis=1)
        if not is_informed.all() and self._ledger.policy.default_label is None:
            may_stop &= is_informed | self._is_plausible()
        if self._delays.least_age:
            may_stop &= self._ages >= self._delays.least_age
        return int(np.flatnonzero(may_stop).max(initial=-1)) + 1

    def _is_plausible(self) -> NDArray[np.bool_]:
        """Up to which rows the labels look fair by themselves, with no probabilities to go by."""
        ledger, n_labels = self._ledger, self._ledger.figures["n_labels"]
        n_missing, n_before = self._gaps.cumsum(), np.arange(len(self.keys))
        is_fair: NDArray[np.bool_] = n_missing == 0
        if len(real := np.flatnonzero(self._delays.is_real)) > 1 and not self._is_too_early():
            # Two classes must have been reported for a row or a later one, or not be overdue.
            second = real[np.argsort(ledger.figures["reached"][real])[-2]]
            reached = ledger.figures["reached"][second]
            is_reached = self.keys <= reached + int(2 * (reached - ledger.start) / n_labels[second])
            # A small sample is fair only if the classes seem to come by the same way.
            is_fair |= is_reached & ((n_missing <= n_before) | ~self._delays.is_slow.any())
        if ledger.n_waiting and not (ledger.state.n_learned or self._own.any()):
            # A model of one class or of a handful of rows would give wild answers to everything.
            is_fair &= np.logical_or.accumulate(self.codes != self.codes[0])
            is_fair &= n_before >= min(FIRST_ROWS, ledger.n_held // 4)
        return is_fair & (len(ledger.record.classes) > 1 or not ledger.n_waiting)

    def _is_too_early(self) -> bool:
        """Whether a model's first labels took so long that a slower class may yet show itself."""
        if self._ledger.state.n_learned or self._delays.p90.max() < HOUR:
            return False
        n_missing, n_rarer = self._gaps.sum(), len(self.codes) - np.bincount(self.codes).max()
        # Few labels are missing, but far more than the rarer classes have: they may well be theirs.
        is_suspicious = n_rarer < fairness.SLOW_MISSING * n_missing and n_missing < len(self.codes)
        if is_suspicious:
            return bool(self._ages[0] < 2 * FIRST_WAIT)
        return bool(self._ages[0] < FIRST_WAIT and n_rarer < FEW_LABELS)
