"""The recent labelled rows. Row r is kept in slot r modulo the ring's size, a power of two."""

import numpy as np

from sdstream.native.jit import inline
from sdstream.native.state import F32, I64, U16, F64x2, State, U8x2


class Ring(State):
    bins: U8x2
    classes: U16
    weights: F32
    misses: F32  # 1 minus the probability that the row's class was given before it was learned
    cells: F64x2  # a shorter ring of the rows as they came, from which bins are chosen
    rows: int  # learned so far
    oldest: int  # no earlier row is used


@inline
def slot_of(ring: Ring, row: int) -> np.uint64:
    return np.uint64(row & (len(ring.classes) - 1))


def last_rows(ring: Ring, *lengths: int) -> I64:
    """The numbers of the latest rows, as many as all of these lengths allow."""
    return np.arange(max(ring.rows - min(lengths), 0), ring.rows)
