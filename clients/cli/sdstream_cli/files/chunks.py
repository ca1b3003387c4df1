"""From a checked file's Arrow tables to the rows that a model takes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sdstream.inputs.examples import Examples
from sdstream.inputs.rows import Label
from sdstream.inputs.tables import Batch, Coded, Floats, Table
from sdstream_cli.files.cells import read_columns, read_ids, read_numbers, with_exact_ids
from sdstream_cli.files.options import FileOptions
from sdstream_cli.files.spelling import Spelling
from sdstream_cli.files.target import Target

POSITION = "\0position"  # the column that carries each row's index in the file


@dataclass(frozen=True)
class Chunk:
    """Some rows. A part that the options did not ask for is empty, or None."""

    table: Batch
    labels: Coded[Label]
    weights: Floats | None
    ids: list[str]
    times: Floats | None
    against: Floats | None
    positions: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.table)

    @property
    def examples(self) -> Examples:
        return Examples(self.table, self.labels, self.weights)


@dataclass(frozen=True)
class Reading:
    """All that checking a file has settled. With it, any process can read the file's tables."""

    options: FileOptions  # with columns spelled as in the file
    features: dict[str, str]  # the model's name for each column that is one
    codes: frozenset[str]  # entities and categorical columns, by the model's names
    spellings: dict[str, Spelling]
    target: Target

    def chunk(self, table: pa.Table) -> Chunk:
        options = self.options
        names = {name: self.features[name] for name in table.column_names if name in self.features}
        columns = {known: column_of(table, name) for name, known in names.items()}
        for name in columns.keys() & self.codes:
            columns[name] = with_exact_ids(columns[name])
        spellings = {known: self.spellings.get(name, Spelling()) for name, known in names.items()}
        weights, times, against = (
            self.numbers(table, name)[0] if name else None
            for name in (options.weight, options.time, options.against)
        )
        return Chunk(
            read_columns(columns, spellings, len(table)),
            self.labels(table),
            weights,
            read_ids(column_of(table, options.id)).to_pylist() if options.id else [],
            times,
            against,
            table[POSITION].to_numpy(),
        )

    def labels(self, table: pa.Table) -> Coded[Label]:
        name = self.options.target
        return self.target.read(column_of(table, name)) if name else Coded.of([])

    def numbers(self, table: pa.Table, name: str) -> tuple[Floats, bool]:
        return read_numbers(column_of(table, name), self.spellings.get(name, Spelling()))


def first_reuse(
    tables: Callable[[], Iterable[pa.Table]], reading: Reading
) -> tuple[str, int, int] | None:
    """An id that names two different rows, with their positions. Most ids cost only a hash."""

    def hashes(table: pa.Table) -> NDArray[np.int64]:
        ids = read_ids(column_of(table, reading.options.id)).to_pylist()
        return np.fromiter(map(hash, ids), np.int64, len(ids))

    every = np.sort(np.concatenate([np.empty(0, np.int64), *map(hashes, tables())]))
    repeated = np.unique(every[1:][every[1:] == every[:-1]])
    seen: dict[str, tuple[int, int]] = {}
    for table in tables() if len(repeated) else ():
        own = hashes(table)
        is_repeated = repeated.take(repeated.searchsorted(own), mode="clip") == own
        if not is_repeated.any():
            continue
        chunk = reading.chunk(table.filter(is_repeated))
        for i, (name, position) in enumerate(zip(chunk.ids, chunk.positions.tolist(), strict=True)):
            row = chunk.table.row(i) if isinstance(chunk.table, Table) else chunk.table[i]
            content = hash(frozenset(map(repr, row.items())))  # as numbers, -1 and -2 hash alike
            first, first_content = seen.setdefault(name, (position, content))
            if content != first_content:
                return name, first, position
    return None


def column_of(table: pa.Table, name: str | None) -> pa.Array:
    """A table of JSON lacks the keys that none of its rows has."""
    if name is None or table.schema.get_field_index(name) < 0:
        return pa.nulls(len(table), pa.string())
    column = table[name]
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
