"""A user's file as chunks of rows. All of it is checked before the first row is given out."""

import difflib
import lzma
import re
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sdstream.errors import InputError
from sdstream.inputs.batches import Coded, Floats, Table
from sdstream.inputs.rows import MAX_TEXT, Label, check_width
from sdstream_cli.failures import listed, note
from sdstream_cli.files.cells import read_columns, read_ids
from sdstream_cli.files.formats import chunk_rows, fold, open_format
from sdstream_cli.files.options import FileOptions
from sdstream_cli.files.ordering import joined, reordered
from sdstream_cli.files.spelling import Spelling, Survey
from sdstream_cli.files.storage import Storage
from sdstream_cli.files.target import Target

MANY_ROWS = 200
FEW_WORDS = 20
WITH_UNIT = re.compile(r"[$€£] ?-?\d[\d.,]*|-?\d[\d.,]* ?[%$€£]|-?\d[\d.,]*\s\S{1,4}")


@dataclass(frozen=True)
class Chunk:
    """Some rows. A part that the options did not ask for is empty, or None."""

    table: Table
    labels: Coded[Label]
    weights: Floats | None
    ids: list[str]
    times: Floats | None

    def __len__(self) -> int:
        return len(self.table)


@contextmanager
def open_file(
    path: str, options: FileOptions, features: Sequence[str] = (), classes: Sequence[Label] = ()
) -> Iterator["DataFile"]:
    """Survey a file (`-` is standard input) for a model that knows these features and classes."""
    with tempfile.TemporaryDirectory(prefix="sdstream-") as scratch:
        yield DataFile(path, options, features, classes, Path(scratch))


class DataFile:
    """`chunks()` gives `rows` rows: with a target, only those that have a label."""

    def __init__(
        self,
        path: str,
        options: FileOptions,
        features: Sequence[str],
        classes: Sequence[Label],
        scratch: Path,
    ) -> None:
        self.name = "standard input" if path == "-" else path
        self.rows = self.unlabelled = 0
        self.columns: dict[str, None] = {}
        self._options, self._scratch = options, scratch
        self._known = set(features)
        self._by_fold = {fold(name): name for name in features}
        self._unused = {""}
        self._remarked: set[str] = set()
        self._spellings: dict[str, Spelling] = {}
        self._surveyed: int | None = None  # rows, with or without a label
        self._order: NDArray[np.intp] | None = None
        with self._blamed():
            self.storage = Storage(path, options.encoding, scratch)
            self._format = open_format(self.storage, [*options.roles(), *features])
            self.target = Target(options.target or "", classes, self._format.place)
            self._survey()
            self._check_numbers()

    @property
    def features(self) -> dict[str, str]:
        """The columns that are features, with the model's spelling of each name."""
        return self._features(self.columns)

    def column(self, name: str) -> str:
        """The file's own spelling of a column's name."""
        if (found := _find(name, self.columns)) is not None:
            return found
        folded = {fold(column): column for column in self.columns}
        near = [folded[match] for match in difflib.get_close_matches(fold(name), folded)]
        hint = "did you mean" if near else "its columns are"
        listed = ", ".join(map(repr, near or list(self.columns)[:20]))
        raise InputError(f"has no column {name!r}; {hint} {listed}{'?' if near else ''}")

    def settings(self) -> dict[str, Any]:
        """What a new model must be told, so that these columns mean the same in later rows."""
        features, options = self.features, self._options
        codes = tuple(name for name in options.categorical if self.column(name) in features)
        time = options.time if options.time and self.column(options.time) in features else None
        options = replace(options, categorical=codes, time=time)
        return options.settings(lambda name: features[self.column(name)])

    def ignore(self, names: Iterable[str]) -> None:
        self._unused.update(names)

    def chunks(self, skip: int = 0) -> Iterator[Chunk]:
        """The rows after the first `skip`. Each chunk is read while the last one is being used."""
        chunks = self._chunks(skip)
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(next, chunks, None)
            while (chunk := ahead.result()) is not None:
                ahead = reader.submit(next, chunks, None)
                yield chunk

    def _chunks(self, skip: int) -> Iterator[Chunk]:
        options = self._options
        with self._blamed():
            tables = self._tables()
            if self._order is not None:
                tables = _regrouped(reordered(tables, self._order, self._scratch))
            for table in tables:
                labels: Coded[Label] = Coded.of([])
                if options.target:
                    labels = self.target.read(_column(table, options.target))
                    if (labels.codes < 0).any():
                        table, labels = table.filter(labels.codes >= 0), labels[labels.codes >= 0]
                skipped = min(skip, len(table))
                table, labels, skip = table[skipped:], labels[skipped:], skip - skipped
                if len(table):
                    yield Chunk(
                        self._read_features(table),
                        labels,
                        self._numbers(table, options.weight) if options.weight else None,
                        read_ids(_column(table, options.id)).to_pylist() if options.id else [],
                        self._numbers(table, options.time) if options.time else None,
                    )

    def _tables(self, only: Iterable[str] | None = None) -> Iterator[pa.Table]:
        needed = {fold(name) for name in only or self._options.roles()}
        ignored = {fold(name) for name in self._options.ignore}
        everything = only is None and self._options.features

        def wanted(name: str) -> bool:
            self.columns[name] = None
            return fold(name) in needed or (everything and fold(name) not in ignored)

        tables = _regrouped(self._format.tables(wanted))
        return tables if self._surveyed is None else _first_rows(tables, self._surveyed)

    def _survey(self) -> None:
        options = self._options
        survey = Survey(options.decimal, options.date_format)
        codes = {fold(name) for name in (options.target, options.id) if name}
        for table in self._tables():
            used = np.ones(len(table), bool)
            if options.target:
                labels = self.target.read(_column(table, options.target), self.rows)
                self.target.see(labels)
                used = labels.codes >= 0
            for name, column in zip(table.column_names, table.columns, strict=True):
                if column.type == pa.string():
                    if column.nbytes - 4 * len(column) > MAX_TEXT:  # the text, without its offsets
                        too_long = pc.greater(pc.binary_length(column), MAX_TEXT).fill_null(False)
                        self._refuse(too_long, self.rows, name, f"is over {MAX_TEXT:,} bytes long")
                    if fold(name) not in codes:
                        survey.see(name, column.chunk(0), self.rows)
            if options.id and _find(options.id, self.columns) is not None:
                empty = pc.and_(pc.equal(read_ids(_column(table, options.id)), ""), used)
                self._refuse(empty, self.rows, options.id, "is empty")
            self.rows += len(table)
        self._surveyed = self.rows
        for name in (*options.roles(), *options.ignore, *options.categorical):
            self.column(name)
        for name in (*options.entities, options.time) if options.entities else ():
            if name and self.column(name) not in self.features:
                raise InputError(f"column {name!r} is left out, but --entities needs it")
        self._spellings = survey.conclude(self._format.place)
        check_width(len(self.features))
        if options.target:
            if not self.rows:
                raise InputError("has no rows")
            if options.features and not self.features:
                raise InputError("has no column left to use as a feature")
            if fold(options.order_by or "") == fold(options.target):
                raise InputError("cannot be learned in the order of its target")
            self.target.check(options.features and not (options.shuffle or options.order_by))
            self.unlabelled = self.rows - self.target.counts.total()
        if options.shuffle:
            self._order = np.random.default_rng(options.seed).permutation(self.rows)
        self.rows -= self.unlabelled
        if self.unlabelled:
            note(f"{self.name}: rows left out for having no label: {self.unlabelled:,}")
        for typed, known in self.target.adopt_spellings().items():
            note(f"{self.name}: label {typed!r} is read as the model's class {known!r}")
        if strangers := self.target.strangers():
            note(f"{self.name}: every label is a new class to the model: {listed(strangers)}")
        if lookalikes := self.target.lookalikes():
            note(f"{self.name}: these count as different classes: {', '.join(lookalikes)}")

    def _check_numbers(self) -> None:
        """Check weights and times, and find the order. These need the survey's spellings."""
        options = self._options
        names = [name for name in (options.weight, options.time, options.order_by) if name]
        if not names:
            return
        keys, first, latest = [], 0, -np.inf
        for table in self._tables(filter(None, [options.target, *names])):
            used = np.ones(len(table), bool)
            if options.target:
                used = self.target.read(_column(table, options.target)).codes >= 0
            numbers = {name: self._numbers(table, name) for name in names}
            for name, values in numbers.items():
                self._refuse(used & ~np.isfinite(values), first, name, "is not a number or date")
            if options.weight:
                self._refuse(numbers[options.weight] < 0, first, options.weight, "is negative")
            if options.order_by:
                keys.append(numbers[options.order_by])
            elif options.time:
                times = np.fmax.accumulate(np.where(used, numbers[options.time], latest))
                early = used & (numbers[options.time] < np.fmax(times, latest))
                self._refuse(early, first, options.time, "goes back in time; use --order-by")
                latest = max(latest, times[-1])
            first += len(table)
        if keys:
            self._order = np.concatenate(keys).argsort(kind="stable")

    def _refuse(self, faulty: pa.Array, first_row: int, name: str, cause: str) -> None:
        for row in np.flatnonzero(faulty)[:1].tolist():
            raise InputError(f"{self._format.place(first_row + row)}: {name!r} {cause}")

    def _numbers(self, table: pa.Table, name: str) -> Floats:
        columns = {self.column(name): _column(table, name)}
        return read_columns(columns, self._spellings, len(table)).numbers[:, 0]

    def _features(self, columns: Iterable[str]) -> dict[str, str]:
        options = self._options
        roles = filter(None, (options.target, options.id, options.weight))
        unused = {*self._unused, *(_find(name, self.columns) for name in roles)}
        ignored = set(map(fold, options.ignore))
        features = {}
        for name in columns:
            if options.features and name not in unused and fold(name) not in ignored:
                known = self._by_fold.get(fold(name), name)
                features[name] = name if name in self._known or known in self.columns else known
        return features

    def _read_features(self, table: pa.Table) -> Table:
        names = self._features(table.column_names)
        columns = {known: table[name].chunk(0) for name, known in names.items()}
        spellings = {known: self._spellings.get(name, Spelling()) for name, known in names.items()}
        features = read_columns(columns, spellings, len(table))
        for j, words in features.texts.items():
            self._remark(str(features.names[j]), words.values, features.numbers[:, j])
        return features

    def _remark(self, name: str, words: list[str], numbers: Floats) -> None:
        """Point out text that is probably not meant as categories."""
        if name in self._remarked or fold(name) in map(fold, self._options.categorical):
            return
        if np.isnan(numbers).mean() < 0.5:
            hint = " (--categorical if all are codes)" if words[0].isdigit() else ""
            remark = f"has text among its numbers{hint}"
        elif len(words) > FEW_WORDS and all(map(WITH_UNIT.fullmatch, words[:FEW_WORDS])):
            remark = "has numbers with units or gaps"
        elif len(words) > max(MANY_ROWS, len(numbers) / 2):
            remark = "has other text in most rows (--ignore it if these are ids)"
        else:
            return
        self._remarked.add(name)
        note(f"{self.name}: column {name!r} {remark}; {words[0][:40]!r} is read as a category")

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error
        except (
            OSError,
            EOFError,
            UnicodeError,
            lzma.LZMAError,
            zipfile.BadZipFile,
            pa.ArrowException,
        ) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{self.name}: cannot be read: {cause}") from error


def _find(name: str, columns: Iterable[str]) -> str | None:
    matches = [column for column in columns if fold(column) == fold(name)]
    return name if name in matches else next(iter(matches), None)


def _column(table: pa.Table, name: str) -> pa.Array:
    found = _find(name, table.column_names)
    return pa.nulls(len(table), pa.string()) if found is None else table[found].combine_chunks()


def _first_rows(tables: Iterable[pa.Table], n_rows: int) -> Iterator[pa.Table]:
    """The rows that were checked, of a file such as a log that may have grown since."""
    for table in tables:
        yield table[:n_rows]
        n_rows -= len(table)
        if n_rows <= 0:
            return
    if n_rows:
        raise InputError("became shorter while it was being read")


def _regrouped(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows in contiguous tables, large enough that Python's work per column is small."""
    held: list[pa.Table] = []
    for table in tables:
        size = chunk_rows(table.num_columns)
        for start in range(0, len(table), size):
            if held and held[0].schema != table.schema:
                yield joined(held).combine_chunks()
                held = []
            held.append(table[start : start + size])
            if sum(map(len, held)) >= size:
                yield joined(held).combine_chunks()
                held = []
    if held:
        yield joined(held).combine_chunks()
