"""Tables of weights that AdaGrad trains, and the packed terms that name their rows.

A row is a weight for each class, and then the sum of the squared gradients behind each. A term's
value multiplies its weights in the score but not in the step, so it acts as a learning rate.
"""

import numpy as np

from sdstream.native.floats import LANES, padded
from sdstream.native.jit import inline, tight
from sdstream.native.state import F32, U32, F32x2, aligned
from sdstream.native.vectors import largest, load, maximum, square_roots, store, zeros

FIRST_SQUARES = 0.5  # added to every sum, so that a term's first steps go as its gradients

# A term is packed in 32 bits: its row of the table, and below that its value.
VALUE_BITS = 10
VALUE_MASK, VALUE_UNIT = (1 << VALUE_BITS) - 1, 1 / 2_048
MOST_ROWS = 1 << (32 - VALUE_BITS)
SPARE_ROWS = LANES  # at a table's end, which vector loads may touch


def row_width(n_classes: int) -> int:
    return 2 * (n_classes if n_classes <= LANES else padded(n_classes))


def widened(table: F32x2, width: int) -> F32x2:
    if table.shape[1] == width:
        return table
    wider, old, half = aligned((len(table), width), np.float32), table.shape[1] // 2, width // 2
    wider[:, :old], wider[:, half : half + old] = table[:, :old], table[:, old:]
    return wider


@inline
def packed(row: int, value: float) -> int:
    return row << VALUE_BITS | min(int(value / VALUE_UNIT + 0.5), VALUE_MASK)


@inline
def lead(table: F32x2, term: int, best: int, rival: int) -> float:
    weights = table[term >> VALUE_BITS]
    return float((weights[best] - weights[rival]) * (term & VALUE_MASK) * VALUE_UNIT)


@tight
def add_scores(table: F32x2, terms: U32, begin: int, end: int, n: int, out: F32) -> None:
    """`terms` is a ring. The lanes of `out` from n on are left meaningless."""
    width, mask = table.shape[1], len(terms) - 1
    whole = n + LANES - 1 & -4 * LANES  # many classes are taken four vectors at a time
    for c in range(0, whole, 4 * LANES):
        many = zeros(np.float32, 32)
        for k in range(begin, end):
            term = np.int64(terms[np.uint64(k & mask)])
            many += load(table, (term >> VALUE_BITS) * width + c, 32) * (term & VALUE_MASK)
        store(out, c, load(out, c, 32) + many * VALUE_UNIT)
    for c in range(whole, n, LANES):
        total = zeros(np.float32, LANES)
        for k in range(begin, end):
            term = np.int64(terms[np.uint64(k & mask)])
            total += load(table, (term >> VALUE_BITS) * width + c, LANES) * (term & VALUE_MASK)
        store(out, c, load(out, c, LANES) + total * VALUE_UNIT)


@tight
def descend(table: F32x2, terms: U32, begin: int, end: int, n: int, step: F32) -> None:
    """`step` is minus the gradient, and zero from lane n on."""
    width, mask = table.shape[1], len(terms) - 1
    for c in range(0, n, LANES):
        part = load(step, c, LANES)
        squared = part * part
        for k in range(begin, end if largest(squared) > 0 else begin):
            here = (np.int64(terms[np.uint64(k & mask)]) >> VALUE_BITS) * width + c
            weights, squares = load(table, here, LANES), load(table, here + width // 2, LANES)
            squares += squared
            # Spare lanes reach into other rows, which are written back as they were.
            store(table, here, weights + part / square_roots(maximum(squares, 0.0) + FIRST_SQUARES))
            store(table, here + width // 2, squares)
