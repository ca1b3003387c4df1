"""The two things done to a cover: sum its rectangles' rows of a table, and add to those rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sdstream.native.floats import padded
from sdstream.native.jit import inline, tight
from sdstream.native.state import F32, F32x2
from sdstream.native.vectors import load, store, total, zeros
from sdstream.rectangles.index import Cover


def table_width(n_columns: int) -> int:
    return 4 if n_columns <= 4 else 8 if n_columns <= 8 else padded(n_columns, 16)


def _with_lanes(lanes: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Two classes fit in one short vector, and their loops then need no inner one."""

    @inline
    def sum_rows(table: F32x2, width: int, cover: Cover, out: F32) -> None:
        ids, n = cover.ids, cover.size
        for start in range(0, width, lanes):
            a = b = c = d = zeros(np.float32, lanes)
            for k in range(n >> 2):
                a += load(table, ids[np.uint64(4 * k)] * width + start, lanes)
                b += load(table, ids[np.uint64(4 * k + 1)] * width + start, lanes)
                c += load(table, ids[np.uint64(4 * k + 2)] * width + start, lanes)
                d += load(table, ids[np.uint64(4 * k + 3)] * width + start, lanes)
            for k in range(n & ~3, n):
                a += load(table, ids[np.uint64(k)] * width + start, lanes)
            store(out, start, (a + b) + (c + d))

    @inline
    def add_rows(table: F32x2, width: int, start: int, cover: Cover, gains: F32, step: F32) -> None:
        ids, vector = cover.ids, load(step, start, lanes)
        for k in range(cover.size):
            here = ids[k] * width + start
            store(table, here, load(table, here, lanes) + vector * gains[ids[k]])

    return sum_rows, add_rows


_sum_4, _add_4 = _with_lanes(4)
_sum_8, _add_8 = _with_lanes(8)
_sum_16, _add_16 = _with_lanes(16)


@tight
def sum_cover(table: F32x2, cover: Cover, out: F32) -> None:
    if table.shape[1] == 4:
        _sum_4(table, 4, cover, out)
    elif table.shape[1] == 8:
        _sum_8(table, 8, cover, out)
    else:
        _sum_16(table, table.shape[1], cover, out)


@tight
def add_to_cover(table: F32x2, cover: Cover, gains: F32, step: F32) -> None:
    """Add `step`, times each rectangle's gain. Parts of it that are zero are skipped."""
    if table.shape[1] == 4:
        _add_4(table, 4, 0, cover, gains, step)
    elif table.shape[1] == 8:
        _add_8(table, 8, 0, cover, gains, step)
    else:
        for start in range(0, table.shape[1], 16):
            part = load(step, start, 16)
            if total(part * part) > 0:
                _add_16(table, table.shape[1], start, cover, gains, step)
