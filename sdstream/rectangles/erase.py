"""Take rows out of a ring, and their values out of the bins."""

import numpy as np

from sdstream.inputs.cells import are_among, are_categories, category_cell
from sdstream.native.state import F64
from sdstream.rectangles.bins import MISSING, Bins
from sdstream.rectangles.ring import Ring, last_rows


def erase_rows(ring: Ring, bins: Bins, feature: int, cells: F64) -> None:
    """Forget the rows that hold one of these cells in this column. No job may be running.

    A ring has no gaps, so each such row's place is taken by a copy of the next row that stays.
    Old rows are known only by their bins, and are found only where a value has a bin of its own.
    """
    lines = np.arange(bins.first[feature], bins.first[feature + 1])
    named = lines[are_among(bins.middles[lines], cells)]
    own = named[are_categories(bins.middles[named])]
    rows = last_rows(ring, len(ring.classes))
    slots, exact = rows % len(ring.classes), rows[-len(ring.cells) :] % len(ring.cells)
    is_erased = np.isin(ring.bins[slots, feature], own - lines[0])
    is_erased[-len(exact) :] |= are_among(ring.cells[exact, feature], cells)

    erased, staying = np.flatnonzero(is_erased), np.flatnonzero(~is_erased)
    n_inexact = len(rows) - len(exact)
    recent = erased[erased >= n_inexact]
    ring.bins[slots[erased]], ring.cells[exact[recent - n_inexact]] = MISSING, np.nan
    if len(staying):
        sources = staying[np.minimum(staying.searchsorted(erased), len(staying) - 1)]
        for column in ring.bins, ring.classes, ring.weights, ring.misses:
            column[slots[erased]] = column[slots[sources]]
        is_exact = (erased >= n_inexact) & (sources >= n_inexact)
        copied = ring.cells[exact[sources[is_exact] - n_inexact]]
        ring.cells[exact[erased[is_exact] - n_inexact]] = copied

    for line in named.tolist():
        if line in own:  # the bin stays, for a category that no text can be
            bins.marks[line] = bins.middles[line] = category_cell(" " * (line - lines[0]))
        else:
            ends = bins.marks[line], np.nextafter(bins.marks[line - 1], np.inf), 0.0
            bins.middles[line] = next(end for end in ends if np.isfinite(end))
