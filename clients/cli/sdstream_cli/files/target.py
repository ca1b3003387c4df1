"""The column of labels: which rows have one, and whether they can be learned as they stand."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from sdstream.errors import InputError
from sdstream.inputs.batches import Coded
from sdstream.inputs.rows import MAX_CLASSES, Label
from sdstream_cli.files.cells import distinct_values, read_class

SORTED_BY_CHANCE = 1e-4
FEW_CLASSES = 50
FEW_ROWS = 20
AMOUNT = re.compile(r"[$€£]?-?(0|[1-9][\d.,]*|0[.,]\d+) ?[%$€£]?")  # also 12,5 and $3.50


class Target:
    def __init__(self, name: str, known: Iterable[Label]) -> None:
        self._name = name
        self._known = {str(label): label for label in known}
        self.counts: Counter[Label] = Counter()
        self._runs = 0
        self._last: Label | None = None

    def read(self, column: pa.Array, place: Callable[[int], str] = str) -> Coded[Label]:
        """The labels, with a code of -1 for a row that has none."""
        cells = distinct_values(column)
        index: dict[Label, int] = {}
        recode = np.full(len(cells.values), -1, np.int32)
        for code, cell in enumerate(cells.values):
            try:
                label = read_class(cell, self._known)
            except InputError as error:
                row = int((cells.codes == code).argmax())
                raise InputError(
                    f"{place(row)}: column {self._name!r} is not a class ({error}); "
                    "sdstream classifies, so cut a continuous target into ranges first"
                ) from error
            if label is not None:
                recode[code] = index.setdefault(label, len(index))
        return Coded(recode[cells.codes], list(index))

    def see(self, labels: Coded[Label]) -> None:
        codes = labels.codes[labels.codes >= 0]
        if len(codes):
            self.counts.update(dict(zip(labels.values, np.bincount(codes).tolist(), strict=True)))
            self._runs += np.count_nonzero(np.diff(codes)) + (labels.values[codes[0]] != self._last)
            self._last = labels.values[codes[-1]]
        if len(self.counts) > MAX_CLASSES:
            raise InputError(
                f"column {self._name!r} is not a class: it has over {MAX_CLASSES:,} values"
            )

    def check(self, order_matters: bool) -> None:
        counts, rows = self.counts, self.counts.total()
        if not rows:
            raise InputError(f"no row has a label in column {self._name!r}")
        new_numbers = sum(
            bool(AMOUNT.fullmatch(str(c))) for c in counts if str(c) not in self._known
        )
        if new_numbers > max(FEW_CLASSES, rows / 4):
            raise InputError(
                f"column {self._name!r} is not a class: {rows:,} rows hold {len(counts):,} "
                "different numbers; cut a continuous target into ranges first"
            )
        terms = [label * n for label, n in counts.items() if type(label) is int]
        last = self._last
        if (
            rows > FEW_ROWS
            and type(last) is int
            and counts[last] == 1
            and sum(terms) == 2 * last > 2
        ):
            raise InputError(f"ends in a row of totals, whose {last} is no class; delete that row")
        # The chance that rows in random order fall into one run per class.
        log_chance = sum(math.lgamma(n + 1) for n in (len(counts), *counts.values()))
        log_chance -= math.lgamma(rows + 1)
        if order_matters and self._runs == len(counts) and log_chance < math.log(SORTED_BY_CHANCE):
            raise InputError(
                f"is sorted by its target {self._name!r}, which would teach the model that only "
                f"{self._last!r} exists; give --shuffle, or --order-by a column of times"
            )

    def adopt_spellings(self) -> dict[str, str]:
        """Read `Spam` as the model's `spam`, unless the file itself tells the two apart."""
        unused = {c.casefold(): c for c in self._known if c not in self.counts and len(c) > 1}
        adopted = {
            label: unused[label.casefold()]
            for label in self.counts
            if isinstance(label, str) and label not in self._known and label.casefold() in unused
        }
        for typed, known in adopted.items():
            self._known[typed] = self._known[known]
            self.counts[self._known[known]] += self.counts.pop(typed)
        return adopted

    def strangers(self) -> list[Label]:
        """The file's classes, if the model has some and none of them is among these."""
        known = set(self._known.values())
        return list(self.counts) if known and known.isdisjoint(self.counts) else []

    def lookalikes(self) -> list[str]:
        """Classes that differ from another only in letter case or width, or a final point."""
        texts = {label for label in (*self.counts, *self._known.values()) if isinstance(label, str)}
        spellings = Counter(_loosely(text) for text in texts if len(text) > 1)
        return sorted(text for text in texts if spellings[_loosely(text)] > 1)


def _loosely(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().removesuffix(".")
