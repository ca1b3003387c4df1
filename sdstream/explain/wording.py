"""Read a rectangle out of the index, in the user's own names and units."""

from collections.abc import Callable
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from sdstream.explain.values import excerpt, feature_name, number_text, shown
from sdstream.inputs.columns import Columns
from sdstream.inputs.rows import Name
from sdstream.native.state import U8, I32x2, U64x2
from sdstream.rectangles.bins import MISSING, Bins
from sdstream.rectangles.ring import Ring, last_rows

MOST_LISTED = 8  # categories in one test
RECENT_ROWS = 2_048  # that show which values a feature takes
FEW_ROWS = 4  # a category with fewer of those is rare
HOUR, WEEKDAY = 2, 3  # as a derived column's third number; for a pair it is the sign
WEEKDAYS = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"

_MISSING = " is missing"
_NO_PAIRS = np.zeros((0, 3), np.int32)


class Wording:
    """Says nothing of missing values, numbers or categories for which there is no evidence.

    It copies what it needs, so the model may go on learning. `row` is the bins of the row being
    explained, if there is one.
    """

    def __init__(
        self,
        bins: Bins,
        ring: Ring,
        columns: Columns,
        row: U8 | None,
        pairs: I32x2 = _NO_PAIRS,
        phrase: Callable[[Name], str] = feature_name,
    ) -> None:
        self._bins, self._row, self._texts = bins, row, columns.texts(bins.marks)
        rows = last_rows(ring, len(ring.classes), RECENT_ROWS)
        self._recent = ring.bins[rows % len(ring.classes)]
        self._counts: dict[int, NDArray[np.intp]] = {}
        self._features, self._width, self._pairs = columns.names, columns.width, pairs.tolist()
        self._dates, self._phrase = {columns.slots[name] for name in columns.dates}, phrase

    def name(self, f: int) -> str:
        if f < self._width:
            return self._phrase(self._features[f]) if f < len(self._features) else "?"
        a, b, kind = self._pairs[f - self._width]
        if kind in (HOUR, WEEKDAY):
            return f"{self.name(a)}'s {'hour' if kind == HOUR else 'weekday'}"
        unit = " (seconds)" if {a, b} <= self._dates else ""
        return f"{self.name(a)} {'+' if kind > 0 else '-'} {self.name(b)}{unit}"

    def value(self, f: int, number: float) -> str:
        if self._is_weekday(f) and number in range(len(WEEKDAYS)):
            return WEEKDAYS[int(number)]
        return number_text(number, f in self._dates)

    def word(self, f: int, word: str) -> str:
        return f"{self.name(f)} has {excerpt(word, quoted=True)}"

    def rectangle(self, index: U64x2, slot: int) -> str:
        first = self._bins.first
        accepts = index[: first[-1], slot // 64] >> np.uint64(slot % 64) & np.uint64(1) == 0
        features = np.unique(np.searchsorted(first, np.flatnonzero(~accepts), "right") - 1)
        recent = self._recent[:, features]
        gaps = (recent[accepts[recent + first[features]].all(axis=1)] == MISSING).any(axis=0)
        texts = [
            text
            for f, has_gaps in zip(features.tolist(), gaps.tolist(), strict=True)
            if (text := self._test(f, accepts[first[f] : first[f + 1]], has_gaps))
        ]
        # Rows of words give long runs of these.
        absent = [text for text in texts if text.endswith(_MISSING)]
        if len(absent) > 2:
            names = ", ".join(text.removesuffix(_MISSING) for text in absent)
            texts = [*(text for text in texts if text not in absent), f"{{{names}}} are missing"]
        return " and ".join(texts) or "any row"

    def anecdotes(self, index: U64x2) -> NDArray[np.bool_]:
        """Which rectangles single out rare values of a feature that has few others, such as names.

        They fit the rows that they were grown on, and say nothing of new ones.
        """
        bins = self._bins
        found = np.zeros(64 * index.shape[1], np.bool_)
        others = bins.first[:-1] + bins.numbers + 1
        for f in np.flatnonzero(bins.first[1:] > others + 1).tolist():
            if (is_rare := self._rare_names(f)).any():
                lines = index[others[f] + 1 : bins.first[f + 1]] ^ index[others[f]]
                differs = np.unpackbits(lines.view(np.uint8), axis=1, bitorder="little")
                found |= differs[is_rare].sum(axis=0) > differs[~is_rare].sum(axis=0)
        return found

    def _rows_by_bin(self, f: int) -> NDArray[np.intp]:
        if f not in self._counts:
            n_bins = self._bins.first[f + 1] - self._bins.first[f]
            self._counts[f] = np.bincount(self._recent[:, f], minlength=n_bins)
        return self._counts[f]

    def _rare_names(self, f: int) -> NDArray[np.bool_]:
        """Which of the categories with bins are rare, if most rows hold a rare one."""
        counts = self._rows_by_bin(f)[self._bins.numbers[f] + 1 :]
        is_rare = counts[1:] < FEW_ROWS
        return np.asarray(is_rare & (2 * counts[1:][~is_rare].sum() < counts.sum()))

    def _is_weekday(self, f: int) -> bool:
        return f >= self._width and self._pairs[f - self._width][2] == WEEKDAY

    def _test(self, f: int, accepts: NDArray[np.bool_], has_gaps: bool) -> str:
        """`has_gaps` is whether some recent row inside the rectangle lacks the feature."""
        name, n, seen = self.name(f), int(self._bins.numbers[f]), self._rows_by_bin(f) > 0
        own = None if self._row is None else self._row[f]
        if own == MISSING and not has_gaps:
            return name + _MISSING if seen[MISSING] else ""
        if own is not None:
            seen[own] = True
        if accepts[n + 1] and (self._rare_names(f) & ~accepts[n + 2 :]).any():
            accepts[n + 2 :] |= self._rare_names(f)  # listing those would tell nothing
            if accepts[n + 1 :].all() and own is not None:
                return f"{name} is none of a few rare values"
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
        if accepts[MISSING] and (has_gaps or not options):
            options.append(name + _MISSING)
        return options[0] if len(options) == 1 else f"({' or '.join(options) or 'never'})"

    def _ranges(self, f: int, accepts: NDArray[np.bool_]) -> list[str]:
        name, cuts = self.name(f), self._bins.marks[self._bins.first[f] :]
        if accepts.all():
            return [f"{name} is a number"]
        if self._is_weekday(f):
            bins = cuts[1 : len(accepts)].searchsorted(np.arange(len(WEEKDAYS)))
            return [f"{name} in {{{', '.join(compress(WEEKDAYS, accepts[bins]))}}}"]
        edges = np.flatnonzero(np.diff(accepts, prepend=False, append=False)).reshape(-1, 2)
        ranges = []
        for start, end in edges.tolist():
            low, high = self.value(f, cuts[start]), self.value(f, cuts[end])
            if start and end < len(accepts):
                ranges.append(f"{low} < {name} <= {high}")
            else:
                ranges.append(f"{name} > {low}" if start else f"{name} <= {high}")
        return ranges

    def _categories(self, f: int, accepts: NDArray[np.bool_], has_numbers: bool) -> str:
        """`accepts` starts with the bin of all other categories."""
        name, end = self.name(f), self._bins.first[f + 1]
        codes = self._bins.marks[end - len(accepts) + 1 : end].view(np.int64)
        listed = sorted(self._texts.get(code, "?") for code in codes[accepts[1:] != accepts[0]])
        if not listed:
            return f"{name} is a category"
        more = [f"and {len(listed) - MOST_LISTED} more"] if len(listed) > MOST_LISTED else []
        values = ", ".join([*map(shown, listed[:MOST_LISTED]), *more])
        if not accepts[0]:
            return f"{name} in {{{values}}}"
        return f"{name} {'is a category ' * has_numbers}not in {{{values}}}"
