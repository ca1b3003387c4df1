"""Rows in the form in which they are compared: numbers and hashes, with none of their text."""

import threading
import zlib
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.batches import Coded, Table, from_columns, read_batch
from sdstream.inputs.rows import Name
from sdstream.inputs.units import as_numbers

T = TypeVar("T")
Rows: TypeAlias = Table | Sequence[Mapping[Any, Any]]
Values: TypeAlias = NDArray[np.float32]

BLOCK_ROWS = 500
SERVED_BLOCKS = 3  # the latest, which are compared
MOST_FEATURES = 2_048
RARE = 0.005  # names in a smaller share of the rows, as most words are, are not read
SMALL_TABLE = 8  # rows, up to which reading them as dicts is quicker
HASH_MASK = 2**24 - 1  # the integers that a float32 holds exactly
LARGEST = 1e18  # so that squares of float32 stay finite

# What a row holds under a name.
ABSENT, NULL, NUMBER, DATE, CATEGORY = range(5)


class Backlog(Generic[T]):
    """The latest batches, as many as hold `most` rows. Adding one must cost next to nothing."""

    def __init__(self, most: int) -> None:
        self.rows = 0
        self._most = most
        self._batches: deque[tuple[int, T]] = deque()
        self._lock = threading.Lock()

    def add(self, rows: Sized, batch: T) -> None:
        with self._lock:
            batches = self._batches
            batches.append((n := len(rows), batch))
            self.rows += n
            while self.rows - batches[0][0] >= self._most:
                self.rows -= batches.popleft()[0]

    def take(self) -> list[T]:
        with self._lock:
            batches, self._batches, self.rows = self._batches, deque(), 0
        return [batch for n, batch in batches if n]


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows, as a line of kinds and a line of values for each name."""

    names: list[Name]
    kinds: NDArray[np.int8]
    values: Values

    def __len__(self) -> int:
        return int(self.kinds.shape[1])

    def __getitem__(self, rows: slice) -> "Block":
        return Block(self.names, self.kinds[:, rows].copy(), self.values[:, rows].copy())

    @classmethod
    def blank(cls, names: list[Name], n_rows: int) -> Self:
        shape = len(names), n_rows
        return cls(names, np.full(shape, ABSENT, np.int8), np.zeros(shape, np.float32))

    @classmethod
    def joined(cls, blocks: Sequence["Block"]) -> Self:
        held: Counter[Name] = Counter()
        for block in blocks:
            counts = (block.kinds > ABSENT).sum(axis=1).tolist()
            held.update(dict(zip(block.names, counts, strict=True)))
        whole, start = cls.blank(_commonest(held), sum(map(len, blocks))), 0
        lines = {name: line for line, name in enumerate(whole.names)}
        for block in blocks:
            own = [line for line, name in enumerate(block.names) if name in lines]
            place = [lines[block.names[line]] for line in own], slice(start, start + len(block))
            whole.kinds[place], whole.values[place] = block.kinds[own], block.values[own]
            start += len(block)
        return whole


NO_ROWS = Block.blank([], 0)


def last_rows(batches: Iterable[Rows], most: int) -> list[Rows]:
    """The last rows of these batches, with runs of dicts and of small tables made one list."""
    kept: list[Rows] = []
    for batch in reversed(list(batches)):
        if most <= 0:
            break
        rows = batch[-most:] if len(batch) > most else batch
        most -= len(rows)
        if isinstance(rows, Table) and (len(rows) > SMALL_TABLE or len(rows.names) > MOST_FEATURES):
            kept.append(rows)
            continue
        if isinstance(rows, Table):
            rows = [dict.fromkeys(rows.names) | rows.row(i) for i in range(len(rows))]
        if not kept or not isinstance(kept[-1], list):
            kept.append([])
        kept[-1].extend(map(_narrowed, reversed(rows)))  # type: ignore[union-attr]
    return [rows if isinstance(rows, Table) else rows[::-1] for rows in reversed(kept)]


def read_block(rows: Rows, codes: Collection[Name]) -> Block:
    """The numbers of the features in `codes` are categories."""
    batch = as_numbers(read_batch(rows))
    if isinstance(batch, Table):
        table = batch
    else:  # rows with names of their own, of which reading has dropped the nulls
        named = Counter(name for row in batch for name in row)
        named.update(name for row in rows for name, value in row.items() if value is None)  # type: ignore[union-attr]
        names = [name for name in _commonest(named) if named[name] >= RARE * len(batch)]
        columns = (Coded.of([row.get(name) for row in batch]) for name in names)
        table = from_columns(names, columns, len(batch))  # type: ignore[assignment]
    numbers = table.numbers[:, :MOST_FEATURES].T
    block = Block.blank(list(table.names[:MOST_FEATURES]), len(table))
    is_number = numbers == numbers
    block.kinds[:] = np.where(is_number, NUMBER, NULL)
    np.copyto(block.values, numbers.clip(-LARGEST, LARGEST), "same_kind", is_number)
    for j, name in enumerate(block.names):
        kinds, values = block.kinds[j], block.values[j]
        if name in codes:
            kinds[is_number[j]] = CATEGORY
            values[:] = [hash(n) & HASH_MASK for n in np.nan_to_num(numbers[j]).tolist()]
        elif name in table.dates:
            kinds[is_number[j]] = DATE
        if (texts := table.texts.get(j)) is not None:
            hashes = np.array([zlib.crc32(text.encode()) & HASH_MASK for text in texts.values])
            is_text = texts.codes >= 0
            kinds[is_text], values[is_text] = CATEGORY, hashes[texts.codes[is_text]]
        if table is not batch and not isinstance(rows, Table):
            kinds[(kinds == NULL) & [name not in row for row in rows]] = ABSENT
    return block


def _narrowed(row: Mapping[Any, Any]) -> Mapping[Any, Any]:
    return row if len(row) <= MOST_FEATURES else dict(islice(row.items(), MOST_FEATURES))


def _commonest(counts: Counter[Name]) -> list[Name]:
    return [name for name, n in counts.most_common(MOST_FEATURES) if n]
