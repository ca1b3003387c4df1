"""Which column of a model's arrays holds each feature, and how rows become cells."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np

from sdstream.inputs.batches import PLAIN_NUMBERS, Coded, Floats, Table
from sdstream.inputs.cells import are_categories, category_cell
from sdstream.inputs.rows import MAX_FEATURES, Moment, Name, Row, read_name
from sdstream.persistence.modelfile import expect

FREE_ROWS = 16  # the features of a stream's first rows get columns at once
SIGHTINGS = 3  # later ones wait this long, which keeps out names that never come again
LEAST_ROOM = 1_024  # columns for a stream of short rows with many names
REVIEW_ROWS = 1_024  # counted rows between two reviews of who deserves a column
MOST_WAITING = 65_536
SPARE_WORDS = 16_384

_BUILTIN = frozenset({float, int, bool})
_PLAIN = PLAIN_NUMBERS - {Moment}
_WORDS = _PLAIN | {str, type(None)}


class Columns:
    """The features that a model has columns for: a bounded set that favours frequent names.

    A feature without a column is a stranger. It reads as missing until `seat` gives it one.
    """

    def __init__(self, categorical: Iterable[Name] = ()) -> None:
        self._categorical = frozenset(categorical)  # features whose numbers are only codes
        self.slots: dict[Name, int] = {}
        self.width = 0  # columns in the model's arrays, with a few to spare
        self.dates: set[Name] = set()
        self.words: dict[str | None, float] = {None: math.nan}  # learned categories, as cells
        self._word_limit = SPARE_WORDS
        self._room = LEAST_ROOM
        # While there is room, only rows that hold a stranger are counted.
        self.is_crowded = False
        self._waiting: dict[Name, int] = {}
        self._uses: dict[Name, int] = {}
        self._since_review = 0
        self._last_id = 0  # of the dict that `row` was last filled from
        self._last_values: tuple[Any, ...] = ()
        self._were_builtin = False
        self._rebuild()

    @property
    def names(self) -> list[Name]:
        """The feature in each column."""
        return sorted(self.slots, key=self.slots.__getitem__)

    def fill_quickly(self, x: Any) -> bool:
        """Write `x` into `self.row`, if it has just the known features and familiar values."""
        if type(x) is not dict or len(x) != len(self.slots) or self._categorical:
            return False
        try:
            values = self._pick(x)
            # Usually a row is predicted and then learned.
            if id(x) == self._last_id and values == self._last_values:
                return True
            self._last_id, self._last_values = 0, values
            # A sum is the quickest proof that all are Python's numbers, if they were last time.
            were_builtin, self._were_builtin = self._were_builtin, False
            if were_builtin and type(sum(values, 0.0)) is float:
                self._were_builtin = True
            elif (kinds := set(map(type, values))) <= _PLAIN:
                self._were_builtin = kinds <= _BUILTIN
            elif kinds <= _WORDS:
                values = tuple(map(self.words.get, values, values))
            else:
                return False
            self._pack(self._bytes, 0, *values)
        except (KeyError, struct.error, TypeError, ValueError, OverflowError):
            return False
        self._last_id = id(x)
        return True

    def fill_row(self, row: Row, remember: bool = False) -> None:
        """Write any row into `self.row`."""
        self._last_id = 0
        self.row.fill(np.nan)
        self.fill(row, self.row[0], remember)

    def fill(self, row: Row, out: Floats, remember: bool = False) -> None:
        """Write `row` into `out`, which holds NaNs. Only learning may `remember`."""
        slots, words, cells = self.slots, self.words, out.data
        for name, value in row.items():
            if (slot := slots.get(name)) is None:
                continue
            if self._categorical and name in self._categorical and not isinstance(value, str):
                value = _as_text(value)
            if isinstance(value, str):
                cell = words.get(value) or category_cell(value)
                if remember:
                    words[value] = cell
                value = cell
            elif remember and type(value) is Moment:
                self.dates.add(name)
            cells[slot] = value  # type: ignore[call-overload]

    def encode(self, table: Table, remember: bool = False) -> Floats:
        """The table's rows as cells, in a new array."""
        sources = np.full(self.width, -1)
        for j, name in enumerate(table.names):
            if (slot := self.slots.get(name)) is not None:
                sources[slot] = j
        if not table.names:
            return np.full((len(table), self.width), np.nan)
        cells = table.numbers.take(sources, axis=1)
        cells[:, sources < 0] = np.nan
        for j, column in (*self._numbers_as_texts(table), *table.texts.items()):
            if (slot := self.slots.get(table.names[j])) is not None:
                codes = [self.words.get(text) or category_cell(text) for text in column.values]
                as_cells = np.array([*codes, np.nan])[column.codes]
                np.copyto(cells[:, slot], as_cells, where=column.codes >= 0)
                if remember:
                    is_used = np.bincount(column.codes + 1, minlength=len(codes) + 1)[1:]
                    self.words.update(compress(zip(column.values, codes, strict=True), is_used))
        if remember:
            self.dates |= table.dates & self.slots.keys()
        return cells

    def _numbers_as_texts(self, table: Table) -> Iterator[tuple[int, Coded[str]]]:
        for j in map(table.names.index, self._categorical.intersection(table.names)):
            numbers, codes = np.unique(table.numbers[:, j], return_inverse=True)
            texts = [_as_text(number) for number in numbers.tolist() if number == number]
            yield j, Coded(np.where(codes < len(texts), codes, -1).astype(np.int32), texts)

    def rows_before_stranger(self, table: Table) -> int:
        """How many of the table's leading rows are familiar."""
        if self.is_crowded:
            return 0
        strangers = [j for j, name in enumerate(table.names) if name not in self.slots]
        if not strangers:
            return len(table)
        held = ~np.isnan(table.numbers[:, strangers]).all(axis=1)
        for j in table.texts.keys() & strangers:
            held |= table.texts[j].codes >= 0
        return int(held.argmax()) if held.any() else len(table)

    def is_familiar(self, row: Row) -> bool:
        """Whether `count` would have nothing to do for this row."""
        return not self.is_crowded and self.slots.keys() >= row.keys()

    def count(self, row: Row, rows_learned: int) -> dict[Name, int]:
        """Count a labelled row's features. Returns the strangers to `seat`, with their columns."""
        if self.is_familiar(row):
            return {}
        strangers = [name for name in row if name not in self.slots]
        for name in row:
            counts = self._uses if name in self.slots else self._waiting
            counts[name] = counts.get(name, 0) + 1
        self._room = min(max(self._room, 2 * len(row)), MAX_FEATURES)
        self.is_crowded = len(self.slots) == self._room
        self._since_review += 1
        if free := range(len(self.slots), self._room):
            needed = 1 if rows_learned < FREE_ROWS else SIGHTINGS
            if ready := [name for name in strangers if self._waiting[name] >= needed]:
                return dict(zip(sorted(ready, key=repr), free, strict=False))
        is_due = self._since_review >= REVIEW_ROWS or len(self._waiting) > MOST_WAITING
        return self._review() if is_due else {}

    def seat(self, seats: dict[Name, int]) -> None:
        names = self.names
        for name, slot in seats.items():
            if slot < len(names):
                del self.slots[names[slot]], self._uses[names[slot]]
                self.dates.discard(names[slot])
            self.slots[name], self._uses[name] = slot, self._waiting.pop(name)
        if len(self.slots) > self.width:
            self.width = min(max(len(self.slots), self.width * 5 // 4), self._room)
        if len(names) < len(self.slots) == self._room:
            self._since_review = 0  # from now on every row is counted
        self._rebuild()

    def adopt(self, names: Iterable[Name]) -> None:
        """Start from these features, in this order."""
        self.slots = {name: slot for slot, name in enumerate(names)}
        self._uses = dict.fromkeys(self.slots, 0)
        self.width = len(self.slots)
        self._room = max(self._room, self.width)
        self._rebuild()

    def prune_words(self, held: Callable[[], Iterable[Floats]]) -> None:
        """Once there are many, forget the text of categories that the model no longer holds."""
        if len(self.words) <= self._word_limit:
            return
        live = [cells[are_categories(cells)].view(np.int64) for cells in held()]
        known = np.array(list(self.words.values())).view(np.int64)
        keep = np.isin(known, np.concatenate([known[:1], *live])).tolist()
        self.words = {w: c for (w, c), kept in zip(self.words.items(), keep, strict=True) if kept}
        self._word_limit = 2 * len(self.words) + SPARE_WORDS

    def texts(self) -> dict[int, str]:
        """The text of each learned category, by its cell's bits as an int64."""
        bits = np.array(list(self.words.values())).view(np.int64).tolist()
        return {code: text for code, text in zip(bits, self.words, strict=True) if text is not None}

    def state(self) -> dict[str, Any]:
        names = self.names
        return {
            "names": names,
            "uses": [self._uses[name] for name in names],
            "waiting": sorted(self._waiting.items(), key=repr),
            "dates": sorted(self.dates, key=repr),
            "words": sorted(text for text in self.words if text is not None),
            "numbers": [self.width, self._room, self._since_review],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.adopt(map(read_name, state["names"]))
        self._uses = dict(zip(self.slots, map(int, state["uses"]), strict=True))
        self._waiting = {read_name(name): int(count) for name, count in state["waiting"]}
        self.dates = set(map(read_name, state["dates"]))
        self.words.update((text, category_cell(text)) for text in state["words"])
        self.width, self._room, self._since_review = map(int, state["numbers"])
        expect(len(state["names"]) == len(self.slots), "a feature is named twice")
        expect(self._waiting.keys().isdisjoint(self.slots), "a feature is named twice")
        expect(len(self.slots) <= self.width <= self._room <= MAX_FEATURES, "the column count")
        self._rebuild()

    def _review(self) -> dict[Name, int]:
        """Offer the columns of rare features to much more frequent strangers; fade all counts."""
        frequent = [name for name, count in self._waiting.items() if count >= 2 * SIGHTINGS]
        frequent.sort(key=lambda name: (-self._waiting[name], repr(name)))
        rare = sorted(self.slots, key=lambda name: (self._uses[name], -self.slots[name]))
        seats = {
            new: self.slots[old]
            for new, old in zip(frequent, rare, strict=False)
            if self.is_crowded and self._waiting[new] > 2 * self._uses[old] + SIGHTINGS
        }
        self._waiting = {name: count // 2 for name, count in self._waiting.items() if count > 1}
        self._uses = {name: count // 2 for name, count in self._uses.items()}
        self._since_review = 0
        return seats

    def _rebuild(self) -> None:
        names = self.names
        self.is_crowded = len(names) == self._room
        self.row: Floats = np.full((1, self.width), np.nan)
        self._last_id = 0
        self._bytes = self.row.reshape(-1).view(np.uint8).data
        self._pack = struct.Struct(f"{len(names)}d").pack_into
        self._pick: Callable[[Any], tuple[Any, ...]] = (
            itemgetter(*names) if len(names) > 1 else lambda x: tuple(x[name] for name in names)
        )


def _as_text(number: float) -> str:
    return repr(number + 0.0).removesuffix(".0")
