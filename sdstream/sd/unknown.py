"""A feature that has never been missing is unknown when it is, and may have any of its values.

So is one that holds a new category, where new ones never come. Nothing was learned about those
two bins, in which rectangles lie by chance. So the answer is the mean over a few remembered rows,
the *donors*, each lending its values for the unknown features.
"""

import numpy as np

from sdstream.native.jit import inline, kernel
from sdstream.native.state import F64, I32, F64x2, I32x2, State, U8x2
from sdstream.rectangles.bins import MISSING, Bins
from sdstream.rectangles.ring import Ring, last_rows

N_DONORS = 16
LEAST_ROWS = 64  # that must have had a feature
LOOK_BACK = 16_384  # rows
EVIDENCE = 8  # rows without a feature, from which its being missing is something to learn from


class Unknown(State):
    features: I32  # those that could be unknown, as of the last recut
    others: I32  # for each, its bin for categories that have none of their own
    gaps: I32x2  # for each, the rows that have lacked it, and those that were in that bin
    donors: F64x2  # their cells in those features
    weights: F64  # for each donor, the share of the rows that it stands for, from least to most


def no_donors() -> Unknown:
    return Unknown(gaps=np.zeros((0, 2), np.int32))


def choose_donors(ring: Ring, bins: Bins, width: int) -> Unknown:
    """Rare classes get more than their share of donors, or a rare value would have none."""
    n_rows = min(ring.rows - ring.oldest, LOOK_BACK)
    if n_rows < LEAST_ROWS:
        return no_donors()
    others, gaps = bins.numbers[:width] + 1, np.zeros((2, width), np.int32)
    _count_gaps(ring.bins, ring.rows, n_rows, len(ring.classes), others, gaps)
    n_categories = np.diff(bins.first)[:width] - others - 1
    gaps[1, n_categories * EVIDENCE > n_rows - gaps[0]] = EVIDENCE  # such as ids and texts
    features = np.flatnonzero(gaps.min(axis=0) < EVIDENCE).astype(np.int32)
    rows = last_rows(ring, len(ring.cells), n_rows)
    classes = ring.classes[rows % len(ring.classes)]
    order = np.argsort(classes, kind="stable")
    odds = np.bincount(classes)[classes[order]] ** -0.8
    steps = (np.arange(N_DONORS) + 0.5) / N_DONORS
    picked = np.searchsorted(np.cumsum(odds), steps * odds.sum())
    picked = picked[np.argsort(-odds[picked], kind="stable")]
    weights = 1 / odds[picked]
    donors = ring.cells[rows[order[picked]] % len(ring.cells)].take(features, axis=1)
    return Unknown(
        features=features,
        others=others[features],
        gaps=gaps.T[features],
        donors=donors,
        weights=weights / weights.sum(),
    )


@kernel
def _count_gaps(bins: U8x2, end: int, n_rows: int, length: int, others: I32, gaps: I32x2) -> None:
    for row in range(end - n_rows, end):
        held = bins[row & (length - 1)]
        for f in range(len(others)):
            gaps[0, f] += held[f] == MISSING
            gaps[1, f] += held[f] == others[f]


@inline
def is_unknown(unknown: Unknown, k: int, row: U8x2) -> bool:
    b = row[0, np.uint64(unknown.features[k])]
    return bool(
        (b == MISSING or b == unknown.others[k]) and unknown.gaps[k, int(b != MISSING)] < EVIDENCE
    )


@inline
def count_gaps(unknown: Unknown, row: U8x2) -> None:
    for k in range(len(unknown.features)):
        if is_unknown(unknown, k, row):
            unknown.gaps[k, int(row[0, unknown.features[k]] != MISSING)] += 1
