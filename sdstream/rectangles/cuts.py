"""Choose each feature's bins from a sample of rows. Only the order of values matters.

A feature keeps its bins while they still fit, because rectangles and old rows are known only by
their bins, and blur a little whenever those move.
"""

import numpy as np

from sdstream.inputs.cells import TAG, TAG_SHIFT
from sdstream.native.bits import cell_bits
from sdstream.native.jit import kernel, tight
from sdstream.native.state import F64, I32, I64, F64x2, I32x2, I64x2, opened
from sdstream.rectangles.bins import MOST_BINS, Bins, bin_of, make_bins

SPARSE_SHARE = 0.85  # of the rows, in a sparse feature's usual bin
TAIL_BINS = 5  # at each end, that are narrower than the rest
CROWDED = 2.5  # times its share of the rows, in a bin that could be split

_MISSING_KEY = 0x7FF8 << 48
_CATEGORY_KEY = TAG << TAG_SHIFT


def sort_columns(sample: F64x2) -> F64x2:
    """Each column as a row: its numbers in order, then missing values, then categories."""
    # Sorting the floats themselves would erase the categories, which are NaNs.
    bits = np.ascontiguousarray(sample.T).view(np.int64)
    is_missing = np.isnan(bits.view(np.float64)) & (bits >> TAG_SHIFT != TAG)
    keys = np.where(is_missing, _MISSING_KEY, _order_preserving(bits))
    keys[keys == -1] = 0  # -0.0
    keys.sort()
    return _order_preserving(keys).view(np.float64)


def _order_preserving(bits: I64x2) -> I64x2:
    """Floats' bits as integers that sort like the floats, and back."""
    return bits ^ (bits >> 63 & np.int64(2**63 - 1))


def choose_bins(old: Bins, kept: I32, cells: F64x2, most_numbers: int, is_young: bool) -> Bins:
    """Bins for these sorted columns, which continue the `kept` ones unless the model is young."""
    width, keys = len(cells), cells.view(np.int64)
    marks, middles = np.empty((2, width, MOST_BINS))
    shapes = np.empty((3, width), np.int32)
    counts = np.empty(MOST_BINS + cells.shape[1] + 1, np.int64)
    _cut(old.address, kept, keys, cells, most_numbers, is_young, marks, middles, shapes, counts)
    sizes, numbers, usual = shapes
    used = np.arange(MOST_BINS) < sizes[:, None]
    return make_bins(sizes, numbers, marks[used], middles[used], usual)


@kernel
def _cut(
    address: int,
    kept: I32,
    keys: I64x2,
    cells: F64x2,
    most: int,
    is_young: bool,
    marks: F64x2,
    middles: F64x2,
    shapes: I32x2,
    counts: I64,
) -> None:
    old = opened(Bins, address)
    n_rows = keys.shape[1]
    for f in range(len(keys)):
        n_numbers = n_plain = 0
        for i in range(n_rows):
            n_numbers += keys[f, i] < _MISSING_KEY
            n_plain += keys[f, i] < _CATEGORY_KEY
        n = 0
        if not is_young and kept[f] >= 0:
            n = _keep_numbers(old, kept[f], cells[f], n_numbers, most, marks[f], middles[f])
        if n == 0:
            room = most if n_plain == n_rows else min(most, MOST_BINS // 2)
            n = _cut_numbers(cells[f], n_numbers, room, marks[f], middles[f])
        marks[f, 0] = marks[f, n + 1] = middles[f, 0] = middles[f, n + 1] = np.nan
        size = _pick_categories(old, kept[f], cells[f], n_plain, marks[f], n + 2, counts)
        for b in range(n + 2, size):
            middles[f, b] = marks[f, b]
        shapes[0, f], shapes[1, f] = size, n
        shapes[2, f] = _usual_bin(keys[f], cells[f], marks[f], n, size)


@tight
def _keep_numbers(
    old: Bins, f: int, values: F64, n: int, most: int, marks: F64, middles: F64
) -> int:
    """Copy the old number bins and return how many, or return 0 if they no longer fit."""
    if old.numbers[f] > 1.5 * most:
        return 0
    start = 0
    for b in range(1, old.numbers[f] + 1):
        marks[b], middles[b] = old.marks[old.first[f] + b], old.middles[old.first[f] + b]
        end = start
        while end < n and values[end] <= marks[b]:
            end += 1
        if end > start:
            middles[b] = values[(start + end) // 2]
            # A value that fills most of its bin is no reason to cut again, unless bins are spare.
            others = 0
            for i in range(start, end):
                others += values[i] != middles[b]
            if others > CROWDED * n / most + 4 or (others > 2 and 2 * old.numbers[f] < most):
                return 0
        start = end
    return int(old.numbers[f])


@tight
def _cut_numbers(values: F64, n: int, most: int, marks: F64, middles: F64) -> int:
    """Bins of about equal counts but for the tails, cut half-way between neighbouring values."""
    distinct = 1
    for i in range(1, n):
        distinct += values[i] != values[i - 1]
    b, start, end, rest = 1, 0, 0, 0.0
    for k in range(1, most + 1):
        rest += _width(k, most)
    while end < n:
        run = end
        while end < n and values[end] == values[run]:
            end += 1
        distinct -= 1
        share = int((n - start) * _width(b, most) / rest)
        # A frequent value gets a bin of its own.
        is_next_frequent = end + n // most < n and values[end + n // most] == values[end]
        if (
            end < n
            and b < most
            and (end - start >= share or is_next_frequent or distinct <= most - b)
        ):
            marks[b], middles[b] = (
                _between(values[end - 1], values[end]),
                values[(start + end) // 2],
            )
            b, start, rest = b + 1, end, rest - _width(b, most)
    marks[b], middles[b] = np.inf, values[(start + n) // 2] if n else 0.0
    return b


@tight
def _width(b: int, most: int) -> float:
    """Bins halve toward both ends, since a rare class often lies in a feature's far tail."""
    n_halved = min(most // 6, TAIL_BINS)
    return float(0.5 ** max(n_halved - min(b - 1, most - b), 0))


@tight
def _between(low: float, high: float) -> float:
    """A number near the middle with few digits, since people will read it in rules."""
    half, digits = low / 2 + high / 2, -np.floor(np.log10(high / 4 - low / 4))
    unit = 10.0 ** abs(digits)
    cut = np.rint(half * unit) / unit if digits > 0 else np.rint(half / unit) * unit
    return float(cut if low <= cut < high else half if low <= half < high else low)


@tight
def _pick_categories(
    old: Bins, f: int, cells: F64, start: int, marks: F64, b: int, tally: I64
) -> int:
    """Give the bins from b on to the most frequent categories. Returns the number of bins."""
    is_known = f >= 0
    first = b
    if start < len(cells):
        for i in range(len(tally)):
            tally[i] = 0
        least, spare = len(tally), MOST_BINS - b
        for is_choosing in range(2):
            i = start
            while i < len(cells):
                run = i
                while i < len(cells) and cell_bits(cells[i]) == cell_bits(cells[run]):
                    i += 1
                # One that has a bin counts for more, so that bins do not change hands by chance.
                score = i - run + 2 * (is_known and bin_of(old, f, cells[run]) > old.numbers[f] + 1)
                if not is_choosing:
                    tally[score] += 1
                elif score >= least or (score == least - 1 and spare > 0):
                    spare -= score < least
                    marks[b] = cells[run]
                    b += 1
            while not is_choosing and least > 1 and tally[least - 1] <= spare:
                least -= 1
                spare -= tally[least]
    # Categories that the sample missed keep their bins while there is room.
    chosen = b
    for line in (
        range(old.first[f] + old.numbers[f] + 2, old.first[f + 1]) if is_known else range(0)
    ):
        is_chosen = False
        for other in range(first, chosen):
            is_chosen |= cell_bits(marks[other]) == cell_bits(old.marks[line])
        if b < MOST_BINS and not is_chosen:
            marks[b] = old.marks[line]
            b += 1
    return b


@tight
def _usual_bin(keys: I64, cells: F64, marks: F64, n_numbers: int, size: int) -> int:
    middle, same = len(keys) // 2, 0
    for i in range(len(keys)):
        same += keys[i] == keys[middle]
    if same < SPARSE_SHARE * len(keys):
        return -1
    if keys[middle] == _MISSING_KEY:
        return 0
    for b in range(1, size):
        if cells[middle] <= marks[b] or (b > n_numbers and cell_bits(marks[b]) == keys[middle]):
            return b
    return -1
