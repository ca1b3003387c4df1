"""The paper's discriminant: Y(i,j), the mean of X(i,j) over the rectangles of a pair of classes.

With r the share of a class that a rectangle covers, and χ 1 inside it and 0 outside,

    X(i,j) = 2 (χ - r_j) / (r_i - r_j) - 1 = (χ - middle) * 2 / (r_i - r_j)

so Y is a sum of slopes over the rectangles that cover a row, less a constant. The type-U form
counts every rectangle alike, and is scaled here so that it too averages 1 on i and -1 on j.
"""

import numpy as np

from sdstream.inputs.rows import MAX_CLASSES
from sdstream.native.jit import tight
from sdstream.native.state import F64, I32, I64, F64x2, I32x2, State
from sdstream.rectangles.index import Cover

VACANT = -1  # the classes of a slot with no rectangle
STRANDS = 4  # partial sums per pair, so that one addition need not wait for the last


class Discriminant(State):
    slopes: F64  # per slot
    groups: I32  # per slot: its row of `pairs`, or one past the last
    pairs: I32x2  # those that have rectangles, the lower class first
    offsets: F64
    norms: F64
    n_rivals: I64  # per class: how many of the pairs it is in
    is_type_u: int


def make_discriminant(pairs: I32x2, rates: F64x2, is_type_u: bool) -> Discriminant:
    """From each slot's two classes, and the share of each that its rectangle covers."""
    live = np.flatnonzero(pairs[:, 0] != VACANT)
    keys, group = np.unique(pairs[live, 0] * MAX_CLASSES + pairs[live, 1], return_inverse=True)
    first, second = rates[live].T
    slope = np.sign(first - second) if is_type_u else 2 / (first - second)
    slopes, groups = np.zeros(len(pairs)), np.full(len(pairs), len(keys), np.int32)
    slopes[live], groups[live] = slope, group
    classes = np.column_stack(np.divmod(keys, MAX_CLASSES)).astype(np.int32)
    return Discriminant(
        slopes=slopes,
        groups=groups,
        pairs=classes,
        n_rivals=np.bincount(classes.ravel(), minlength=MAX_CLASSES),
        offsets=np.bincount(group, slope * (first + second) / 2).astype(np.float64),
        norms=np.bincount(group, slope * (first - second) / 2).astype(np.float64),
        is_type_u=int(is_type_u),
    )


def make_sums(n_slots: int) -> F64:
    return np.zeros(STRANDS * (n_slots + 1))


@tight
def pair_scores(discriminant: Discriminant, cover: Cover, sums: F64) -> None:
    """Leave each pair's Y at the start of `sums`."""
    slopes, groups, ids = discriminant.slopes, discriminant.groups, cover.ids
    n_pairs = len(discriminant.norms)
    for i in range(STRANDS * n_pairs):
        sums[i] = 0
    for k in range(cover.size):
        sums[np.uint64(STRANDS * groups[ids[k]] + k % STRANDS)] += slopes[ids[k]]
    for pair in range(n_pairs):
        total = -discriminant.offsets[pair]
        for strand in range(STRANDS):
            total += sums[STRANDS * pair + strand]
        sums[pair] = total / discriminant.norms[pair]


@tight
def class_scores(discriminant: Discriminant, sums: F64, by_least: bool, out: F64) -> None:
    """Each class's k: the mean of its Ys, or the least. A class with no rectangles has 0."""
    for c in range(len(out)):
        out[c] = np.inf if by_least else 0.0
    for pair in range(len(discriminant.norms)):
        i, j, y = discriminant.pairs[pair, 0], discriminant.pairs[pair, 1], sums[pair]
        if by_least:
            out[i], out[j] = min(out[i], y), min(out[j], -y)
        else:
            out[i] += y / discriminant.n_rivals[i]
            out[j] -= y / discriminant.n_rivals[j]
    for c in range(len(out)):
        out[c] = out[c] if out[c] < np.inf else 0.0
