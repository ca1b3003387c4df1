"""A feature that has never been missing is unknown when it is, and may have any of its values.

Nothing was learned about its missing bin, where rectangles lie by chance. So the answer is the
mean over a few remembered rows, the *donors*, each lending its values for the unknown features.
"""

import numpy as np

from sdstream.native.jit import inline, kernel
from sdstream.native.state import F64, I32, F64x2, State, U8x2
from sdstream.rectangles.bins import MISSING
from sdstream.rectangles.ring import Ring, last_rows

N_DONORS = 16
LEAST_ROWS = 64  # that must have had a feature
LOOK_BACK = 32_768  # rows
EVIDENCE = 8  # rows without a feature, from which its being missing is something to learn from


class Unknown(State):
    features: I32  # those that had next to no gaps at the last recut
    gaps: I32  # for each of them, the rows that have lacked it
    donors: F64x2  # their cells in those features
    weights: F64  # for each donor, the share of the rows that it stands for, from least to most


def choose_donors(ring: Ring, width: int) -> Unknown:
    """Rare classes get more than their share of donors, or a rare value would have none."""
    n_rows = min(ring.rows - ring.oldest, LOOK_BACK)
    if n_rows < LEAST_ROWS:
        return Unknown()
    gaps = np.zeros(width, np.int32)
    _count_gaps(ring.bins, ring.rows, n_rows, len(ring.classes), gaps)
    features = np.flatnonzero(gaps < EVIDENCE).astype(np.int32)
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
        features=features, gaps=gaps[features], donors=donors, weights=weights / weights.sum()
    )


@kernel
def _count_gaps(bins: U8x2, end: int, n_rows: int, length: int, gaps: I32) -> None:
    for row in range(end - n_rows, end):
        held = bins[row & (length - 1)]
        for f in range(len(gaps)):
            gaps[f] += held[f] == MISSING


@inline
def is_unknown(unknown: Unknown, k: int, row: U8x2) -> bool:
    return bool(row[0, np.uint64(unknown.features[k])] == MISSING and unknown.gaps[k] < EVIDENCE)
