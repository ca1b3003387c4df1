"""Which column of a model's arrays holds each feature, and how rows become cells."""

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, repeat
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdstream.errors import expect
from sdstream.inputs.admission import Admission
from sdstream.inputs.cells import are_categories, category_cell, category_cells, shortened
from sdstream.inputs.erasure import Erasure
from sdstream.inputs.rows import LONG_ID, MAX_FEATURES, Moment, Name, Row, read_name, read_value
from sdstream.inputs.shape import Shape
from sdstream.inputs.tables import PLAIN_NUMBERS, Batch, Coded, Floats, Table
from sdstream.inputs.units import STARTS, quantities, read_quantity

SPARE_WORDS = 16_384

_SPARSEST = 4  # columns per value of a row, past which going through its values is quicker
_ABSENT = float("nan")  # found by its identity
_NO_CODES = np.full((2, 1), np.nan)  # NaN sorts last, so every search ends on an entry
_NO_SOURCES = np.empty(0, np.intp)
_BUILTIN = frozenset({float, int, bool})
_PLAIN = PLAIN_NUMBERS - {Moment}
_WORDS = _PLAIN | {str, type(None)}


class Columns:
    """The features that a model has columns for. Any other feature reads as missing."""

    def __init__(self, categorical: Iterable[Name] = (), ignored: Iterable[Name] = ()) -> None:
        self.categorical = frozenset(categorical)  # features whose numbers are only codes
        self.ignored = set(ignored)  # names that are never features
        self.admission = Admission()
        self.slots: dict[Name, int] = {}
        self.width = 0  # columns in the model's arrays, with a few to spare
        self.dates: set[Name] = set()
        self.words: dict[str | None, float] = {None: math.nan}  # learned categories, as cells
        self._word_limit = SPARE_WORDS
        self._codes = _NO_CODES  # some of those that were numbers, sorted, above their cells
        self.units: dict[Name, str] = {}  # a feature's first; amounts in others are categories
        self._words_have_units = False  # if so, a text's cell depends on its feature
        self.shape = Shape()
        self._last_id = 0  # of the dict that `row` was last filled from
        self._last_values: Sequence[Any] = ()
        self.new_words: tuple[tuple[str, float], ...] = ()  # in that row
        self._were_builtin = False
        self._sources: tuple[tuple[Name, ...] | None, NDArray[np.intp]]
        self._rebuild()

    @property
    def names(self) -> list[Name]:
        """The feature in each column."""
        return list(self._names)

    # Rows as cells. Only learning may `remember` their texts and units.

    def fill_quickly(self, x: Any) -> bool:
        """Write `x` into `self.row`, unless it holds something new or needs `read_row`.

        Learning must then call `remember_row` if there are `new_words`.
        """
        if type(x) is not dict:
            return False
        try:
            values = self._pick(x) if len(x) == len(self._names) else self._pick_some(x)
            # Usually a row is predicted and then learned.
            if id(x) == self._last_id and values == self._last_values:
                return True
            self._last_id, self._last_values, self.new_words = 0, values, ()
            # A sum is the quickest proof that all are Python's numbers, if they were last time.
            were_builtin, self._were_builtin = self._were_builtin, False
            if were_builtin and type(sum(values, 0.0)) is float:
                self._were_builtin = True
            elif (kinds := set(map(type, values))) <= _PLAIN and not self.categorical:
                self._were_builtin = kinds <= _BUILTIN
            else:
                values = self._cells_of_values(values, kinds)
            self._pack(self._bytes, 0, *values)
        except (KeyError, struct.error, TypeError, ValueError, OverflowError):
            return False
        self._last_id = id(x)
        return True

    def _pick_some(self, x: dict[Any, Any]) -> Sequence[Any]:
        """The values of a row that lacks some features, or has ignored ones."""
        if len(x) * _SPARSEST < len(self._names):
            raise KeyError
        values = tuple(map(x.get, self._names, repeat(_ABSENT)))
        ignored = [read_value(name, x[name]) for name in self.ignored if name in x]
        if len(values) - values.count(_ABSENT) + len(ignored) != len(x):
            raise KeyError
        return values

    def _cells_of_values(self, values: Sequence[Any], kinds: set[type]) -> Sequence[Any]:
        words, categorical, names = self.words, self.categorical, self._names
        if kinds <= _WORDS and not (categorical or self._words_have_units):
            values = tuple(map(words.get, values, values))  # a learned category needs no reading
            odd = [slot for slot, value in enumerate(values) if type(value) is str]
        else:
            odd = [slot for slot, value in enumerate(values) if type(value) not in _PLAIN]
            odd = [*{*odd, *self._categorical_slots}] if categorical else odd
        cells = list(values)
        for slot in odd:
            name = names[slot]
            value = read_value(name, values[slot])
            if type(value) is Moment and name not in self.dates:
                raise KeyError
            if name in categorical and not isinstance(value, str) and value == value:
                if abs(value) >= LONG_ID:
                    raise KeyError
                value = _as_text(value)
            if not isinstance(value, str):
                cells[slot] = value
            elif value[:1] in STARTS and (quantity := read_quantity(value)):
                cells[slot] = quantity[0]
                if self.units[name] != quantity[1]:
                    raise KeyError
            elif (cell := words.get(value)) is None:
                cells[slot] = cell = category_cell(value)
                self.new_words += ((shortened(value), cell),)
            else:
                cells[slot] = cell
        return cells

    def remember_row(self, held: Callable[[], Iterable[Floats]]) -> None:
        self.words.update(self.new_words)
        self.prune_words(lambda: [*held(), self.row])

    def fill_row(self, row: Row, remember: bool = False) -> None:
        """Write any row into `self.row`."""
        self._last_id, self.new_words = 0, ()
        self.row.fill(np.nan)
        self._fill(row, self.row[0], remember)

    def encode(self, batch: Batch, remember: bool = False) -> Floats:
        """The rows as cells, in a new array."""
        if isinstance(batch, Table) and batch.names:
            return self._encode_table(batch, remember)
        cells = np.full((len(batch), self.width), np.nan)
        for row, out in zip(() if isinstance(batch, Table) else batch, cells, strict=False):
            self._fill(row, out, remember)
        return cells

    def cells_of(self, name: Name, values: Iterable[float | str]) -> Floats:
        """The cell of each of one feature's values. They are missing if it has no column."""
        values = sorted(values, key=repr)
        cells = np.full(len(values), np.nan)
        for i, value in enumerate(values if name in self.slots else ()):
            self.fill_row({name: value})
            cells[i] = self.row[0, self.slots[name]]
        return cells

    def _fill(self, row: Row, out: Floats, remember: bool) -> None:
        slots, words, categorical, cells = self.slots, self.words, self.categorical, out.data
        for name, value in row.items():
            if (slot := slots.get(name)) is None:
                continue
            if categorical and name in categorical and not isinstance(value, str):
                value = _as_text(value)
            if isinstance(value, str):
                quantity = read_quantity(value) if value[:1] in STARTS else None
                if quantity and self._is_its_unit(name, quantity[1], remember):
                    value = quantity[0]
                elif (cell := words.get(value)) is not None:
                    value = cell
                elif remember:
                    text = shortened(value)
                    value = words[text] = category_cell(text)
                else:
                    value = category_cell(value)
            cells[slot] = value  # type: ignore[call-overload]

    def _encode_table(self, table: Table, remember: bool) -> Floats:
        sources = self._sources_of(table.names)
        cells = table.numbers.take(sources, axis=1)
        cells[:, sources < 0] = np.nan
        for coded in self._categorical_slots:
            cells[:, coded] = self._code_cells(cells[:, coded], remember)
        for j, column in table.texts.items():
            if (slot := self.slots.get(table.names[j])) is not None:
                as_cells = self._text_cells(table.names[j], column, remember)
                np.copyto(cells[:, slot], as_cells, where=column.codes >= 0)
        return cells

    def _sources_of(self, names: tuple[Name, ...]) -> NDArray[np.intp]:
        """For each column, its place among these names, or -1. A stream's tables are alike."""
        if names != self._sources[0]:
            sources = np.full(self.width, -1)
            for j, name in enumerate(names):
                if (slot := self.slots.get(name)) is not None:
                    sources[slot] = j
            self._sources = names, sources
        return self._sources[1]

    def _text_cells(self, name: Name, column: Coded[str], remember: bool) -> Floats:
        texts = column.values
        known = list(map(self.words.get, texts))
        cells = np.array([*(cell or math.nan for cell in known), math.nan])
        new = [i for i, cell in enumerate(known) if cell is None]
        if found := quantities(texts):
            # In the order of the rows, since the first amount settles the unit.
            for i in dict.fromkeys(column.codes.tolist()):
                if i in found and self._is_its_unit(name, found[i][1], remember):
                    cells[i] = found[i][0]
            new = [i for i in new if np.isnan(cells[i])]
        if new:
            new_texts = [shortened(texts[i]) for i in new]
            cells[new] = new_cells = category_cells(new_texts)
            if remember:
                is_used = np.bincount(column.codes + 1, minlength=len(cells))[1:][new].tolist()
                pairs = zip(new_texts, new_cells.tolist(), strict=True)
                self.words.update(compress(pairs, is_used))
        return cells[column.codes]

    def _is_its_unit(self, name: Name, unit: str, remember: bool) -> bool:
        is_its_unit = name not in self.categorical and self.units.get(name, unit) == unit
        if remember and is_its_unit:
            self.units[name] = unit
        elif remember:
            self._words_have_units = True
        return is_its_unit

    def _code_cells(self, numbers: Floats, remember: bool) -> Floats:
        """The categories that a column of numeric codes stands for."""
        known, known_cells = self._codes
        places = known.searchsorted(numbers)
        cells = known_cells[places]
        new = np.flatnonzero((known[places] != numbers) & (numbers == numbers))
        if len(new):
            distinct, codes = np.unique(numbers[new], return_inverse=True)
            texts = list(map(_as_text, distinct.tolist()))
            cells[new] = (new_cells := category_cells(texts))[codes]
            if remember:
                self.words.update(zip(texts, new_cells.tolist(), strict=True))
                places = known.searchsorted(distinct)
                self._codes = np.insert(self._codes, places, [distinct, new_cells], axis=1)
        return np.asarray(cells)

    def note_width(self, batch: Batch) -> None:
        self.shape.learn(batch)

    # What is new in a labelled row

    def is_familiar(self, row: Row) -> bool:
        """Whether the row has no new feature, and no feature's first date."""
        if not self.slots.keys() >= row.keys() and set(row).difference(self.slots) - self.ignored:
            return False
        return not self.first_dates(row)

    def count_familiar(self, batch: Batch) -> int:
        """How many of the leading rows are familiar."""
        if not isinstance(batch, Table):
            return next((i for i, row in enumerate(batch) if not self.is_familiar(row)), len(batch))
        new = set(batch.names).difference(self.slots) - self.ignored
        watched = new | batch.dates - self.dates - self.ignored
        if not watched:
            return len(batch)
        columns = [j for j, name in enumerate(batch.names) if name in watched]
        held = ~np.isnan(batch.numbers[:, columns]).all(axis=1)
        for j, column in batch.texts.items():
            if batch.names[j] in new:
                held |= column.codes >= 0
        return int(held.argmax()) if held.any() else len(batch)

    def first_dates(self, row: Row) -> set[Name]:
        if Moment not in map(type, row.values()):
            return set()
        dated = {name for name, v in row.items() if type(v) is Moment and name in self.slots}
        return dated - self.dates

    def admit(self, row: Row, rows_learned: int) -> dict[Name, int]:
        """Count a labelled row's new features. Returns those to `assign`, with their columns."""
        if self.slots.keys() >= row.keys():
            return {}
        new = [name for name in row if name not in self.slots and name not in self.ignored]
        if not new:
            return {}
        return self.admission.admit(new, len(row) - len(new), len(self.slots), rows_learned)

    def assign(self, slots: dict[Name, int]) -> None:
        """Give features these columns, which other features may have had."""
        for name, slot in slots.items():
            if slot < len(self._names):
                self._forget(self._names[slot])
            self.slots[name] = slot
        if len(self.slots) > self.width:
            self.width = min(max(len(self.slots), self.width * 5 // 4), self.admission.room)
        self._rebuild()

    def drop(self, names: Iterable[Name]) -> list[int]:
        """Take these features' columns away. Returns where the remaining columns were."""
        for name in names:
            self._forget(name)
        kept = sorted(self.slots.values())
        self._number([self._names[slot] for slot in kept])
        self.admission.keep(self._names, kept)
        return kept

    def adopt(self, names: Iterable[Name]) -> None:
        """Start from these features, in this order."""
        self._number(names)
        self.admission.uses = np.zeros(self.width, np.int64)
        self.admission.room = max(self.admission.room, self.width)
        self.admission.plan_review(0)

    def _number(self, names: Iterable[Name]) -> None:
        self.slots = {name: slot for slot, name in enumerate(names)}
        self.width = len(self.slots)
        self._rebuild()

    def _forget(self, name: Name) -> None:
        del self.slots[name]
        self.dates.discard(name)
        self.units.pop(name, None)

    def _rebuild(self) -> None:
        self._names = names = sorted(self.slots, key=self.slots.__getitem__)
        self.shape.follow(names)
        self._categorical_slots = [self.slots[name] for name in self.categorical & set(names)]
        self._sources = None, _NO_SOURCES
        self.row: Floats = np.full((1, self.width), np.nan)
        self._last_id = 0
        self._bytes = self.row.reshape(-1).view(np.uint8).data
        self._pack = struct.Struct(f"{len(names)}d").pack_into
        self._pick: Callable[[Any], Sequence[Any]] = (
            itemgetter(*names) if len(names) > 1 else lambda x: tuple(x[name] for name in names)
        )

    # The text of categories, which is kept only to be shown

    def prune_words(self, held: Callable[[], Iterable[Floats]]) -> None:
        """Once there are many, forget the text of categories that the model no longer holds."""
        if len(self.words) > self._word_limit:
            self._keep_words(held())

    def erase(self, erasure: Erasure, rows: Floats) -> None:
        """Forget its values and tags, and all other text that these remaining rows do not hold."""
        self._keep_words([rows])
        for text in erasure.values:
            self.words.pop(text, None)  # type: ignore[arg-type]
        self.admission.waiting.clear()  # these names may be tags of the erased rows

    def _keep_words(self, held: Iterable[Floats]) -> None:
        self.words = {None: math.nan} | self._held_words(held)
        self._word_limit, self._codes = 2 * len(self.words) + SPARE_WORDS, _NO_CODES
        self._last_id, self._last_values, self.new_words = 0, (), ()

    def _held_words(self, held: Iterable[Floats]) -> dict[Any, float]:
        if len(self.words) == 1:
            return {}
        live = [cells[are_categories(cells)].view(np.int64) for cells in held]
        known = np.fromiter(self.words.values(), np.float64).view(np.int64)
        is_live = np.isin(known, np.concatenate([known[:0], *live]))
        return dict(compress(self.words.items(), is_live.tolist()))

    def texts(self, among: Floats | None = None) -> dict[int, str]:
        """The text of each learned category, or of those in some cells, by its bits as an int64."""
        words = self.words if among is None else self._held_words([among])
        bits = np.fromiter(words.values(), np.float64).view(np.int64).tolist()
        return {code: text for code, text in zip(bits, words, strict=True) if text is not None}

    # Saving

    def state(self, held: Iterable[Floats]) -> dict[str, Any]:
        return self.admission.state() | {
            "names": self.names,
            "width": self.width,
            "array_width": self.shape.state(),
            "dates": sorted(self.dates, key=repr),
            "units": sorted(self.units.items(), key=repr),
            # Sorting many takes a while, so it is left to whoever writes the file.
            "words": lambda: sorted(self._held_words(held)),
            "words_have_units": self._words_have_units,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._number(map(read_name, state["names"]))
        self.admission.restore(state)
        self.width, self.shape.array_width = int(state["width"]), int(state["array_width"])
        self.dates = set(map(read_name, state["dates"]))
        self.units = {read_name(name): str(unit) for name, unit in state["units"]}
        self.words.update(zip(state["words"], category_cells(state["words"]).tolist(), strict=True))
        self._words_have_units = bool(state["words_have_units"])
        admission, names = self.admission, self.slots.keys()
        expect(len(state["names"]) == len(names) == len(admission.uses), "the features")
        expect(names.isdisjoint(admission.waiting) and names >= admission.on_trial, "the features")
        expect(len(names) <= self.width <= admission.room <= MAX_FEATURES, "the column count")
        self._rebuild()


def _as_text(number: float) -> str:
    return repr(number + 0.0).removesuffix(".0")
