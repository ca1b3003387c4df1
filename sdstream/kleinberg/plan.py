"""Plan a job: which classes it looks at, through which rows, and what it may replace."""

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.rows import MAX_CLASSES
from sdstream.kleinberg.discriminant import VACANT
from sdstream.native.state import I32, I64, I32x2
from sdstream.rectangles.ring import Ring

SAMPLE = 2_048  # rows that one job looks at
CLASS_SAMPLE = SAMPLE // 2


def whole_words(n_rows: I32) -> I32:
    return -(-n_rows // 64) * 64


def choose_classes(visits: NDArray[np.int64], counts: I64) -> list[int]:
    """The pair that has waited longest, and as many more such classes as fit in the sample."""
    present = np.flatnonzero(counts)
    if len(present) < 2:
        return []
    waits = visits[np.ix_(present, present)].astype(np.float64)
    latest = waits.diagonal() / (2 * waits.max() + 2)
    waits += latest + latest[:, None]  # of pairs that waited alike, those whose classes did longest
    np.fill_diagonal(waits, np.inf)
    sizes = whole_words(np.minimum(counts[present], CLASS_SAMPLE))
    chosen = [int(waits.min(axis=1).argmin())]
    total, room = np.zeros(len(present)), SAMPLE
    while True:
        total += waits[chosen[-1]]
        room -= sizes[chosen[-1]]
        total[sizes > room] = np.inf
        if total.min() == np.inf:
            return sorted(present[chosen].tolist())
        chosen.append(int(total.argmin()))


def draw_rows(ring: Ring, rows: I64, rng: np.random.Generator) -> I64:
    """At most CLASS_SAMPLE of these rows, by weight. Few rows of equal weight each come once."""
    weights = np.cumsum(ring.weights[rows % len(ring.weights)], dtype=np.float64)
    n = min(len(rows), CLASS_SAMPLE)
    jitter = rng.random(n) if n < len(rows) else rng.uniform(0.01, 0.99)
    chosen: I64 = weights[:-1].searchsorted((np.arange(n) + jitter) * (weights[-1] / n))
    return rows[chosen]


def share_out(
    classes: list[int],
    pairs: I32x2,
    quota: int,
    least: int,
    most: int,
    budget: int,
    rng: np.random.Generator,
) -> I32x2:
    """Tasks that bring each pair of these classes toward its quota, the emptiest pairs first."""
    members = rng.permutation(np.column_stack(np.triu_indices(len(classes), 1)))
    held = np.sort(pairs @ [MAX_CLASSES, 1])
    keys = np.array(classes, np.int64)[members] @ [MAX_CLASSES, 1]
    counts = held.searchsorted(keys, "right") - held.searchsorted(keys)
    order = np.argsort(counts, kind="stable")
    wanted = (quota - counts[order]).clip(least, min(most, -(-budget // len(keys))))
    granted = np.diff(np.minimum(wanted.cumsum(), budget), prepend=0)
    return np.column_stack([members[order], granted]).astype(np.int32)


def spare_slots(pairs: I32x2, born: I64, n: int) -> I32:
    """Vacant slots, and then the oldest rectangles of the pairs that have the most."""
    younger = _places(pairs[:, 0] * MAX_CLASSES + pairs[:, 1], -born)
    is_live = pairs[:, 0] != VACANT
    return np.lexsort((born * is_live, -younger * is_live, is_live))[:n].astype(np.int32)


def rare_classes_last(classes: I32, n_kept: int) -> I64:
    """An order of these rows in which all classes share the end: half of the last `n_kept`."""
    share = n_kept // (2 * (int(classes.max()) + 1))
    return np.argsort(-_places(classes, np.arange(len(classes))).clip(0, share), kind="stable")


def _places(groups: I32 | I64, keys: I64) -> I64:
    """For each item, how many of its own group come before it in the order of `keys`."""
    order, places = np.lexsort((keys, groups)), np.empty(len(keys), np.int64)
    places[order] = np.arange(len(keys)) - groups[order].searchsorted(groups[order])
    return places
