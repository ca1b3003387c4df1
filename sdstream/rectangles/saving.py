"""Bins, rings and other states in the model file. Kernels check no bounds, so loading does."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdstream.native.state import State, aligned
from sdstream.persistence.modelfile import expect, expect_array
from sdstream.rectangles.bins import MOST_BINS, Bins, binned_rows, make_bins, usual_bins
from sdstream.rectangles.ring import Ring


def fields_of(part: State, names: str) -> dict[str, Any]:
    return {name: getattr(part, name) for name in names.split()}


def restore_fields(part: State, names: str, saved: dict[str, Any]) -> None:
    """Fill in numbers, and arrays that are already allocated."""
    for name in names.split():
        target = getattr(part, name)
        if isinstance(target, np.ndarray):
            target[...] = expect_array(saved[name], target.dtype, target.shape, name)
        else:
            setattr(part, name, saved[name])
        expect(np.isfinite(getattr(part, name)).all(), f"{name} is not finite")


def bins_state(bins: Bins) -> dict[str, Any]:
    return {
        "sizes": np.diff(bins.first),
        "numbers": bins.numbers,
        "marks": bins.marks[: bins.first[-1]],
        "middles": bins.middles,
        "usual": usual_bins(bins),
    }


def restore_bins(saved: dict[str, Any], width: int) -> Bins:
    sizes, numbers, usual = (
        expect_array(saved[name], np.int32, (width,), f"the bins' {name}")
        for name in ("sizes", "numbers", "usual")
    )
    expect(within(sizes, MOST_BINS + 1), "the number of bins")
    expect(((numbers >= 1) & (numbers <= sizes - 2) & (usual < sizes)).all(), "the number of bins")
    marks, middles = (
        expect_array(saved[name], np.float64, (int(sizes.sum()),), f"the bins' {name}")
        for name in ("marks", "middles")
    )
    return make_bins(sizes, numbers, marks, middles, usual)


def ring_state(ring: Ring) -> dict[str, Any]:
    saved = fields_of(ring, "classes weights misses cells oldest")
    return saved | {"bins": ring.bins[: len(ring.classes)]}


def restore_ring(saved: dict[str, Any], bins: Bins, n_classes: int, rows: int) -> Ring:
    length, n_cells, width = len(saved["classes"]), len(saved["cells"]), len(bins.numbers)
    expect(length.bit_count() == n_cells.bit_count() == 1, "the ring's length")
    expect(n_cells <= length, "the ring's length")
    ring = Ring(
        bins=binned_rows(length, width),
        classes=aligned(length, np.uint16),
        weights=aligned(length, np.float32),
        misses=aligned(length, np.float32),
        cells=expect_array(saved["cells"], np.float64, (n_cells, width), "the ring's cells"),
        rows=rows,
    )
    restore_fields(ring, "classes weights misses oldest", saved)
    ring.bins[:length] = expect_array(saved["bins"], np.uint8, (length, width), "the ring's bins")
    expect((ring.bins.max(axis=0) < np.diff(bins.first)).all(), "the ring's bins")
    expect(within(ring.classes, n_classes) and ring.weights.min() >= 0, "the ring's classes")
    expect(max(rows - length, 0) <= ring.oldest < max(rows, 1), "the ring's oldest row")
    return ring


def within(values: NDArray[Any], end: int) -> bool:
    return bool(((values >= 0) & (values < end)).all())
