"""Read a rectangle out of the index, in the user's own names and units."""

import numpy as np
from numpy.typing import NDArray

from sdstream.explain.values import feature_name, number_text, shown
from sdstream.inputs.columns import Columns
from sdstream.native.state import U8, I32x2, U64x2
from sdstream.rectangles.bins import MISSING, Bins
from sdstream.rectangles.ring import Ring, last_rows

MOST_LISTED = 8  # categories in one test

_MISSING = " is missing"
_NO_PAIRS = np.zeros((0, 3), np.int32)


class Wording:
    """Says nothing of missing values, numbers or categories in a feature that never holds them.

    `row` is the bins of the row being explained, if there is one.
    """

    def __init__(
        self, bins: Bins, ring: Ring, columns: Columns, row: U8 | None, pairs: I32x2 = _NO_PAIRS
    ) -> None:
        self._bins, self._row, self._texts = bins, row, columns.texts()
        self._recent = ring.bins[last_rows(ring, len(ring.classes), 1_024) % len(ring.classes)]
        names = columns.names
        self._dates = {slot for slot, name in enumerate(names) if name in columns.dates}
        self._names = [*map(feature_name, names), *["?"] * (columns.width - len(names))]
        for a, b, sign in pairs.tolist():
            unit = " (seconds)" if {a, b} <= self._dates else ""
            self._names.append(
                f"{self._names[a]} {'+' if sign > 0 else '-'} {self._names[b]}{unit}"
            )

    def rectangle(self, index: U64x2, slot: int) -> str:
        first = self._bins.first
        accepts = index[: first[-1], slot // 64] >> np.uint64(slot % 64) & np.uint64(1) == 0
        features = np.unique(np.searchsorted(first, np.flatnonzero(~accepts), "right") - 1)
        tests = (self._test(f, accepts[first[f] : first[f + 1]]) for f in features.tolist())
        texts = list(filter(None, tests))
        # Rows of words give long runs of these.
        absent = [text for text in texts if text.endswith(_MISSING)]
        if len(absent) > 2:
            names = ", ".join(text.removesuffix(_MISSING) for text in absent)
            texts = [*(text for text in texts if text not in absent), f"{{{names}}} are missing"]
        return " and ".join(texts) or "any row"

    def _test(self, f: int, accepts: NDArray[np.bool_]) -> str:
        name, n = self._names[f], int(self._bins.numbers[f])
        seen = np.bincount(self._recent[:, f], minlength=len(accepts)) > 0
        if self._row is not None:
            seen[self._row[f]] = True
        numbers, categories = slice(1, n + 1), slice(n + 1, None)
        has_numbers = bool(seen[numbers].any()) or n > 1
        has_categories = seen[categories].any() or len(accepts) > n + 2
        if (accepts[numbers].all() or not has_numbers) and (
            accepts[categories].all() or not has_categories
        ):
            return f"{name} is present" if seen[MISSING] and not accepts[MISSING] else ""
        options = []
        if has_numbers and accepts[numbers].any():
            options += self._ranges(f, accepts[numbers])
        if has_categories and accepts[categories].any():
            if not seen[n + 1] and 0 < accepts[n + 2 :].sum() <= MOST_LISTED:
                accepts[n + 1] = False  # every category is known, so name those that are in
            options.append(self._categories(f, accepts[categories], has_numbers))
        if accepts[MISSING] and (seen[MISSING] or not options):
            options.append(name + _MISSING)
        return options[0] if len(options) == 1 else f"({' or '.join(options) or 'never'})"

    def _ranges(self, f: int, accepts: NDArray[np.bool_]) -> list[str]:
        name, cuts = self._names[f], self._bins.marks[self._bins.first[f] :]
        if accepts.all():
            return [f"{name} is a number"]
        edges = np.flatnonzero(np.diff(accepts, prepend=False, append=False)).reshape(-1, 2)
        ranges = []
        for start, end in edges.tolist():
            low, high = self._number(f, cuts[start]), self._number(f, cuts[end])
            if start and end < len(accepts):
                ranges.append(f"{low} < {name} <= {high}")
            else:
                ranges.append(f"{name} > {low}" if start else f"{name} <= {high}")
        return ranges

    def _number(self, f: int, value: float) -> str:
        return number_text(value, f in self._dates)

    def _categories(self, f: int, accepts: NDArray[np.bool_], has_numbers: bool) -> str:
        """`accepts` starts with the bin of all other categories."""
        name, end = self._names[f], self._bins.first[f + 1]
        codes = self._bins.marks[end - len(accepts) + 1 : end].view(np.int64)
        listed = sorted(self._texts.get(code, "?") for code in codes[accepts[1:] != accepts[0]])
        if not listed:
            return f"{name} is a category"
        more = [f"and {len(listed) - MOST_LISTED} more"] if len(listed) > MOST_LISTED else []
        values = ", ".join([*map(shown, listed[:MOST_LISTED]), *more])
        if not accepts[0]:
            return f"{name} in {{{values}}}"
        return f"{name} {'is a category ' * has_numbers}not in {{{values}}}"
