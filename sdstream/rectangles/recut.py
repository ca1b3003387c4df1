"""Move a model's ring and index to new bins, as its rows, columns and value ranges change."""

from dataclasses import dataclass

import numpy as np

from sdstream.native.bits import cell_bits
from sdstream.native.jit import kernel
from sdstream.native.state import I32, I64, U8, F64x2, U64x2, aligned, opened
from sdstream.rectangles.bins import Bins, bin_of, binned_rows, blank_bins, match_bins
from sdstream.rectangles.cuts import choose_bins, sort_columns
from sdstream.rectangles.index import make_index
from sdstream.rectangles.ring import Ring, last_rows, slot_of

RING_BYTES = 8 << 20  # wide rows get shorter rings
SHORTEST_RING = 2_048
CELL_BYTES = 2 << 20
MOST_NUMBER_LINES = 32_768


GOLDEN = 0.6180339887  # the fractions of its multiples spread evenly, in step with no cycle


@dataclass(frozen=True)
class Recut:
    bins: Bins
    index: U64x2
    sources: I64  # for each line the old line that it continues, or -1
    sorted_columns: F64x2  # of the rows that the bins were chosen on


def kept_columns(old_width: int, width: int, cleared: list[int]) -> I32:
    """For each column, the old column that it continues, or -1."""
    kept = np.arange(width, dtype=np.int32)
    kept[old_width:] = kept[cleared] = -1
    return kept


def power_of_two(wanted: int, most: int) -> int:
    return min(1 << (wanted - 1).bit_length(), 1 << most.bit_length() - 1)


def move_cells(ring: Ring, kept: I32, wanted: int) -> None:
    """The first half of a recut: give the ring's cells these columns, and room for more rows."""
    length = power_of_two(wanted, min(8_192, max(CELL_BYTES // (8 * len(kept) + 1), 512)))
    if length != len(ring.cells) or not _is_unchanged(kept, ring.cells.shape[1]):
        cells = aligned((length, len(kept)), np.float64, np.nan)
        if len(rows := last_rows(ring, len(ring.cells), length)):
            held = np.flatnonzero(kept >= 0)
            cells[np.ix_(rows % length, held)] = ring.cells[rows % len(ring.cells)][:, kept[held]]
        ring.cells = cells


def sample_rows(ring: Ring) -> I64:
    """Rows spread over the recent past, and some from each class so that rare ones get cuts."""
    rows = last_rows(ring, len(ring.cells), len(ring.classes))
    if len(rows) <= 1_280:
        return rows
    classes = ring.classes[rows % len(ring.classes)]
    odds = np.cumsum(1 / np.bincount(classes)[classes])
    by_class = np.searchsorted(odds, np.linspace(0, odds[-1], 256, endpoint=False))
    spread = np.arange(1_024) * GOLDEN % 1 * len(rows)
    return rows.take(np.concatenate([spread.astype(np.int64), by_class]))


def recut(
    ring: Ring,
    old: Bins,
    index: U64x2,
    kept: I32,
    *,
    n_live: int,
    n_slots: int,
    most_rows: int,
    wanted: int,
    number_bins: int = 1_024,
    hidden: int | None = None,
) -> Recut:
    """After `move_cells`, choose bins and bring the ring to them, with room for `wanted` rows.

    The `hidden` column gets one bin for all its numbers.
    """
    columns = sort_columns(ring.cells[sample_rows(ring) % len(ring.cells)])
    if hidden is not None:
        columns[hidden] = 0
    if ring.rows:
        most = min(max(number_bins // max(int((old.numbers > 8).sum()), 1), 32), 200)
        # Very wide rows get few bins, or the index would take gigabytes.
        most = min(most, max(MOST_NUMBER_LINES // max(int((old.numbers > 4).sum()), 1), 6))
        bins = choose_bins(old, kept, columns, most, is_young=ring.rows <= 1_024)
    else:
        bins = blank_bins(len(kept))

    # Each line starts as a copy of the old line that its typical value fell on.
    continued = np.repeat(kept, np.diff(bins.first))
    sources = np.where(continued < 0, -1, old.first[continued] + matched(bins, old, kept))
    lines = index[sources]
    lines[sources < 0] = 0

    _move_rows(ring, kept, most_rows, wanted)
    targets = np.full(len(old.numbers), -1, np.int32)
    targets[kept[kept >= 0]] = np.flatnonzero(kept >= 0)
    _rebin_rows(ring.address, old.address, bins.address, kept, matched(old, bins, targets))
    return Recut(bins, make_index(bins, lines, n_slots, n_live), sources, columns)


def matched(source: Bins, target: Bins, features: I32) -> U8:
    out = np.zeros(source.first[-1], np.uint8)
    match_bins(source.address, target.address, features, out)
    return out


def _is_unchanged(kept: I32, old_width: int) -> bool:
    return np.array_equal(kept, np.arange(old_width))


def _move_rows(ring: Ring, kept: I32, most_rows: int, wanted: int) -> None:
    most = min(most_rows, max(RING_BYTES // (len(kept) + 1), SHORTEST_RING))
    old_length, length = len(ring.classes), power_of_two(wanted, most)
    if length == old_length and _is_unchanged(kept, ring.bins.shape[1]):
        return
    rows = last_rows(ring, old_length, length)
    before, after = rows % max(old_length, 1), rows % length
    held = ring.bins.take(before, axis=0)
    if not _is_unchanged(kept, ring.bins.shape[1]):
        held = np.pad(held, ((0, 0), (0, 1)))[:, kept]  # so that -1 picks "missing"
    ring.bins = binned_rows(length, len(kept))
    ring.bins[after] = held
    for name in "classes", "weights", "misses":
        column = aligned(length, getattr(ring, name).dtype)
        column[after] = getattr(ring, name)[before]
        setattr(ring, name, column)
    ring.oldest = max(ring.oldest, ring.rows - len(rows))


@kernel
def _rebin_rows(ring_address: int, old_address: int, address: int, kept: I32, moves: U8) -> None:
    """Rows whose cells are still held are binned exactly; older ones follow their bin's middle."""
    ring, old, bins = opened(Ring, ring_address), opened(Bins, old_address), opened(Bins, address)
    rows, cells = ring.bins, ring.cells
    for f in range(len(kept)):
        if kept[f] >= 0:
            start, size = old.first[kept[f]], old.first[kept[f] + 1] - old.first[kept[f]]
            is_same = size == bins.first[f + 1] - bins.first[f]
            for b in range(size if is_same else 0):
                is_same &= cell_bits(old.marks[start + b]) == cell_bits(
                    bins.marks[bins.first[f] + b]
                )
            if is_same:
                continue
            for slot in range(len(ring.classes)):
                rows[slot, f] = moves[np.uint64(start + rows[slot, f])]
        for row in range(max(ring.rows - len(cells), 0), ring.rows):
            rows[slot_of(ring, row), f] = bin_of(bins, f, cells[row & (len(cells) - 1), f])
