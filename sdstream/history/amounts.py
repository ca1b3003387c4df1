"""Which numeric features are worth keeping an entity's usual level of.

A sample of entities keeps the mean logarithm of every numeric feature. A feature is useful as an
amount if its distance from that mean tells classes apart beyond what the feature itself does.
"""

import numpy as np

from sdstream.history.figures import LARGEST
from sdstream.history.layout import N_AMOUNTS, N_TALLIES, Ledger
from sdstream.native.jit import inline, tight
from sdstream.native.state import F64, F64x2, F64x3, I32x2

MOST_NUMBERS = 32  # numeric features that are tried
TRIAL_EVENTS = 32  # the length of the running mean
LEAST_EVENTS = 4  # from which an entity's mean counts as evidence
FIRST_REVIEW, LONGEST_REVIEW = 1_024, 65_536  # events; the wait doubles from one to the other
SIGNIFICANT = 16.0  # a chi-squared statistic that chance hardly reaches
MARGIN = 2.0  # by which a newcomer must win, since a change costs every entity its means

# For each class, sums over its labels of 1, the value v, the distance d, and their products.
ROWS, V, D, VV, VD, DD = range(6)
N_SUMS = 6

# The recent mean of all entities, and the squared errors of that and of each entity's own mean.
EVENTS, COMMON, COMMON_ERROR, OWN_ERROR = range(4)
N_LEVELS = 4
COMMON_EVENTS = 256
ENOUGH_EVENTS = 500  # to compare the two errors
# Below the first ratio of the errors, entities have levels of their own. Above the second, the
# feature moves for all of them at once, like a date, and an entity's mean only tells its age.
OWN_LEVEL, COMMON_DRIFT = 0.8, 1.5


@inline
def _logarithm(value: float) -> float:
    return float(np.copysign(np.log1p(abs(value)), value))


@tight
def try_event(s: Ledger, entity: int, slot: int, numbers: F64) -> None:
    trial, key = slot % len(s.trial_keys), np.int64(s.records[slot].key)
    if s.trial_keys[trial] != key:
        if s.trial_keys[trial] and 2 * s.trial_seen[trial] > s.events:
            return  # another entity has the place, and has come in the stream's latter half
        forget_trial(s, trial)
        s.trial_keys[trial] = key
    n = min(s.trial_counts[trial] + 1, TRIAL_EVENTS)
    s.trial_seen[trial], s.trial_counts[trial] = s.events, n
    for j in range(len(numbers)):
        if abs(numbers[j]) < LARGEST:
            value, mean = _logarithm(numbers[j]), s.trial_means[trial, j]
            s.trial_means[trial, j] = mean + (value - mean) / n if mean == mean else value
            if n > LEAST_EVENTS and mean == mean:
                _compare_levels(s.levels[entity, j], value, mean)


@inline
def _compare_levels(sums: F64, value: float, own: float) -> None:
    sums[EVENTS] += 1
    if sums[EVENTS] > 1:
        sums[OWN_ERROR] += (value - own) ** 2
        sums[COMMON_ERROR] += (value - sums[COMMON]) ** 2
    sums[COMMON] += (value - sums[COMMON]) / min(sums[EVENTS], COMMON_EVENTS)


@inline
def forget_trial(s: Ledger, trial: int) -> None:
    s.trial_keys[trial] = s.trial_seen[trial] = s.trial_counts[trial] = 0
    for j in range(s.trial_means.shape[1]):
        s.trial_means[trial, j] = np.nan


@tight
def try_label(s: Ledger, entity: int, slot: int, numbers: F64, label: int, weight: float) -> None:
    trial = slot % len(s.trial_keys)
    if s.trial_keys[trial] != np.int64(s.records[slot].key):
        return
    if s.trial_counts[trial] < LEAST_EVENTS:
        return
    first = min(label, N_TALLIES - 1) * N_SUMS
    for j in range(len(numbers)):
        mean = s.trial_means[trial, j]
        if abs(numbers[j]) < LARGEST and mean == mean:
            v = _logarithm(numbers[j])
            d, sums = v - mean, s.evidence[entity, j]
            sums[first + ROWS] += weight
            sums[first + V] += weight * v
            sums[first + D] += weight * d
            sums[first + VV] += weight * v * v
            sums[first + VD] += weight * v * d
            sums[first + DD] += weight * d * d


def usefulness(evidence: F64x3) -> F64x2:
    """The chi-squared statistic, between classes, of what is left of d after regression on v."""
    by_class = evidence.reshape(*evidence.shape[:2], N_TALLIES, N_SUMS)
    rows, class_v, class_d = (by_class[..., k] for k in (ROWS, V, D))
    means = by_class.sum(axis=2) / np.maximum(rows.sum(axis=2), 1)[..., None]
    _, v, d, vv, vd, dd = np.moveaxis(means, 2, 0)
    spread = np.maximum(vv - v * v, 1e-9)
    slope = (vd - v * d) / spread
    variance = dd - d * d - slope * slope * spread
    left = class_d - slope[..., None] * class_v - (d - slope * v)[..., None] * rows
    between = (left * left / np.maximum(rows, 1)).sum(axis=2)
    # A value that never differs from its entity's mean leaves only rounding errors.
    return np.where(variance > 1e-4 * spread, between / np.maximum(variance, 1e-12), 0.0)


def review(evidence: F64x3, levels: F64x3, amounts: I32x2) -> I32x2:
    """Each entity column's amounts from now on. Useless features make a model worse."""
    errors = levels[..., OWN_ERROR] / np.maximum(levels[..., COMMON_ERROR], 1e-12)
    is_known = levels[..., EVENTS] >= ENOUGH_EVENTS
    scores = np.where(is_known & (errors < COMMON_DRIFT), usefulness(evidence), 0.0)
    has_levels = is_known & (errors > 0) & (errors < OWN_LEVEL)
    if scores.shape[1] <= N_AMOUNTS:  # there is room to keep all that may prove useful later
        scores[has_levels] = np.inf
    chosen = amounts.copy()
    for k, held in enumerate(chosen):
        for a, j in enumerate(held):
            if j >= 0 and is_known[k, j] and scores[k, j] < SIGNIFICANT / MARGIN:
                held[a] = -1
        for j in np.argsort(-scores[k], kind="stable")[:N_AMOUNTS]:
            rivals = np.where(held < 0, -1.0, scores[k, held])
            if j not in held and scores[k, j] > max(SIGNIFICANT, MARGIN * rivals.min()):
                held[rivals.argmin()] = j
    return chosen
