"""A user's file as chunks of rows. All of it is checked before the first row is given out."""

import difflib
import errno
import lzma
import sys
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sdstream.errors import InputError
from sdstream.inputs.rows import MAX_TEXT, Label, check_width, read_name, read_row
from sdstream.inputs.tables import Floats
from sdstream_cli.failures import listed, note
from sdstream_cli.files.cells import NESTED, plain_numbers, python_values, read_ids, text_bytes
from sdstream_cli.files.chunks import POSITION, Chunk, Reading, column_of, first_reuse
from sdstream_cli.files.formats import open_format
from sdstream_cli.files.formats.base import fold, is_within
from sdstream_cli.files.options import FileOptions, code_columns
from sdstream_cli.files.ordering import regrouped, reordered, spool, spooled
from sdstream_cli.files.remarks import Remarks
from sdstream_cli.files.spelling import SpellingSurvey
from sdstream_cli.files.storage import Storage
from sdstream_cli.files.target import Target

T = TypeVar("T")

# Times are too far out of order if the average row is this far from its place.
DISPLACED_ROWS, DISPLACED_SHARE = 10, 0.02
# Arrow gives up the interpreter's lock at each call, and by default waits 5 ms to get it back.
SWITCH_SECONDS = 0.0002
UNREADABLE = (
    OSError,
    EOFError,
    UnicodeError,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pa.ArrowException,
)


@contextmanager
def open_file(
    path: str,
    options: FileOptions,
    features: Sequence[str] = (),
    classes: Sequence[Label] = (),
    meanwhile: Callable[[], object] | None = None,
) -> Iterator["DataFile"]:
    """Check a file (`-` is standard input) for a model that knows these features and classes.

    `meanwhile` gets something ready in another thread. If it fails, its later use will say why.
    """

    def get_ready() -> None:
        with suppress(Exception):
            meanwhile and meanwhile()

    sys.setswitchinterval(SWITCH_SECONDS)
    (helper := threading.Thread(target=get_ready, daemon=True)).start()
    with tempfile.TemporaryDirectory(prefix="sdstream-") as scratch:
        try:
            data = DataFile(path, options, features, classes, Path(scratch))
        finally:
            helper.join()
        yield data


class DataFile:
    """`chunks()` gives `rows` rows: with a target, only those that have a label, unless the
    options keep the others."""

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
        self.order: NDArray[np.intp] | None = None  # of the file's rows, if it is not their own
        self.times_are_dates = False
        self.target = Target(options.target or "", classes)
        self._options, self._scratch = options, scratch
        self._model_features = features
        self._unused = {""}
        self._remarks = Remarks(options, is_for_new_model=not features)
        with self._blamed():
            self.storage = Storage(path, options.encoding, scratch)
            self._format = open_format(self.storage, options, features)
            self._check_rows()
            self._check_columns()
            self._check_numbers()
            self._check_target()

    @property
    def features(self) -> dict[str, str]:
        """The columns that are features, with the model's spelling of each name."""
        options = self._options
        roles = filter(None, (options.target, options.id, options.weight, options.against))
        unused = {*self._unused, *map(self.column, roles)}
        exact, by_fold = set(self._model_features), {fold(n): n for n in self._model_features}
        features = {}
        for name in self.columns:
            if options.features and name not in unused and not self._is_ignored(name):
                known = by_fold.get(fold(name), name)
                features[name] = name if name in exact or known in self.columns else known
        return features

    def column(self, name: str) -> str:
        """The file's own spelling of a column's name."""
        if (found := _find(name, self.columns)) is not None:
            return found
        folded = {fold(column): column for column in self.columns}
        near = [folded[match] for match in difflib.get_close_matches(fold(name), folded)]
        hint = "did you mean" if near else "its columns are"
        names = ", ".join(map(repr, near or list(self.columns)[:20]))
        raise InputError(f"has no column {name!r}; {hint} {names}{'?' if near else ''}")

    def settings(self) -> dict[str, Any]:
        """What a new model must be told, so that these columns mean the same in later rows."""
        features, options = self.features, self._options
        codes = tuple(name for name in options.categorical if self.column(name) in features)
        time = options.time if options.time and self.column(options.time) in features else None
        options = replace(options, categorical=codes, time=time)
        return options.settings(lambda name: features[self.column(name)])

    def ignore(self, names: Iterable[str]) -> None:
        self._unused.update(names)

    def reading(self) -> Reading:
        roles = ("target", "id", "weight", "time", "order_by", "against")
        named = {role: name for role in roles if (name := getattr(self._options, role))}
        spelled: dict[str, Any] = {role: self.column(name) for role, name in named.items()}
        codes = frozenset((*self._options.model_codes, *code_columns(self.settings())))
        options = replace(self._options, **spelled)
        return Reading(options, self.features, codes, self._spellings, self.target)

    def chunks(self, skip: int = 0) -> Iterator[Chunk]:
        """The rows after the first `skip`. Each chunk is read while the last one is being used."""
        return _ahead(self._chunks(skip))

    def _chunks(self, skip: int) -> Iterator[Chunk]:
        reading = self.reading()
        for table in self.tables():
            skipped = min(skip, len(table))
            table, skip = table[skipped:], skip - skipped
            if len(table):
                with self._blamed():
                    chunk = reading.chunk(table)
                for remark in self._remarks.on(chunk.table):
                    self._note(remark)
                yield chunk

    def tables(self) -> Iterator[pa.Table]:
        """The rows of `chunks`, still in Arrow's compact form, for `reading()` to read."""
        with self._blamed():
            tables, reading = self._checked_tables(), self.reading()
            if self.order is not None:
                tables = regrouped(reordered(tables, self.order, self._scratch))
            for table in tables:
                if self.unlabelled and not self._options.keep_unlabelled:
                    table = table.filter(reading.labels(table).codes >= 0)
                yield table

    def refuse_reused_ids(self) -> None:
        """The daemon would refuse an id with a second row only after keeping the rows before it."""
        with self._blamed():
            if reuse := first_reuse(self.tables, self.reading()):
                name, (first, second) = reuse[0], map(self._format.place, reuse[1:])
                raise InputError(f"{second}: the id {name!r} has another row at {first}")

    def _is_ignored(self, name: str) -> bool:
        return any(self._covers(ignored, name) for ignored in self._options.ignore)

    def _covers(self, name: str, column: str) -> bool:
        return is_within(column, name) if self._format.nests else fold(column) == fold(name)

    def _is_wanted(self, name: str) -> bool:
        self.columns[name] = None
        if any(fold(name) == fold(role) for role in self._options.roles()):
            return True
        return self._options.features and not self._is_ignored(name)

    def _parsed_tables(self) -> Iterator[pa.Table]:
        first = 0
        for table in regrouped(self._format.tables(self._is_wanted)):
            yield table.append_column(POSITION, pa.array(np.arange(first, first + len(table))))
            first += len(table)

    def _checked_tables(self) -> Iterator[pa.Table]:
        if self._format.is_quick:
            return self._parsed_tables()
        return regrouped(spooled(self._scratch / "checked"))

    def _check_rows(self) -> None:
        """The one pass that parses text. It keeps the tables, with plain numbers converted."""
        options = self._options
        survey = SpellingSurvey(options.decimal, options.date_format)
        (self._scratch / "checked").touch()
        for table in _ahead(self._parsed_tables()):
            columns = {name: column_of(table, name) for name in table.column_names}
            target, id_name = (n and _find(n, columns) for n in (options.target, options.id))
            used = np.ones(len(table), bool)
            if options.target:
                labels = self.target.read(column_of(table, target), self._place)
                self.target.see(labels)
                used = labels.codes >= 0
            if options.id and _find(options.id, self.columns) is not None:
                if (ids := column_of(table, id_name)).type == NESTED:
                    raise InputError(f"column {options.id!r} holds lists or maps, not ids")
                self._refuse(pc.and_(pc.equal(read_ids(ids), ""), used), options.id, "is empty")
            for name, column in columns.items():
                if column.type == NESTED:
                    self._check_nested(name, column)
                elif column.type == pa.string():
                    raw = text_bytes(column)
                    if len(raw) > MAX_TEXT:
                        too_long = pc.greater(pc.binary_length(column), MAX_TEXT).fill_null(False)
                        self._refuse(too_long, name, f"is over {MAX_TEXT:,} bytes long")
                    if name not in (target, id_name):
                        survey.see(name, column, raw, self.rows)
                        is_plain = survey.is_settled(name, has_points=b"." in raw)
                        if is_plain and (numbers := plain_numbers(column, raw)) is not None:
                            columns[name] = numbers
            if not self._format.is_quick:
                spool(pa.table(columns), self._scratch / "checked")
            self.rows += len(table)
        for name in options.roles():
            self.column(name)
        self._spellings = survey.conclude(self._format.place)
        for text in dict.fromkeys(self._format.notes):
            self._note(text)

    def _check_nested(self, name: str, column: pa.Array) -> None:
        for row, value in enumerate(python_values(column)):
            try:
                read_row({name: value})
            except InputError as error:
                raise InputError(f"{self._place(row)}: {error}; or use --ignore") from error

    def _check_columns(self) -> None:
        options, features = self._options, self.features
        for name in options.ignore:
            if not any(self._covers(name, column) for column in self.columns):
                self.column(name)
        for name in options.categorical:
            self.column(name)
        for name in filter(None, (*options.entities, options.time) if options.entities else ()):
            if self.column(name) not in features:
                raise InputError(f"column {name!r} is left out, but --entities needs it")
        check_width(len(features))
        for name in features:
            read_name(name)

    def _check_target(self) -> None:
        options = self._options
        if not options.target:
            return
        if not self.rows:
            raise InputError("has no rows")
        if options.features and not self.features:
            raise InputError("has no column left to use as a feature")
        self.target.check(order_matters=options.features and self.order is None)
        self.unlabelled = self.rows - self.target.counts.total()
        if self.unlabelled and not options.keep_unlabelled:
            self.rows -= self.unlabelled
            self._note(f"rows left out for having no label: {self.unlabelled:,}")
        for typed, known in self.target.adopt_spellings().items():
            self._note(f"label {typed!r} is read as the model's class {known!r}")
        if strangers := self.target.strangers():
            self._note(f"every label is a new class to the model: {listed(strangers)}")
        if lookalikes := self.target.lookalikes():
            self._note(f"these count as different classes: {', '.join(lookalikes)}")

    def _check_numbers(self) -> None:
        """Check weights and times, and find the order. These need the survey's spellings."""
        reading = self.reading()
        options = reading.options
        if options.order_by and options.order_by == options.target:
            raise InputError("cannot be learned in the order of its target")
        if options.shuffle:
            self.order = np.random.default_rng(options.seed).permutation(self.rows)
        clock = None
        if options.model_time and options.features and self.rows:
            clock = _find(options.model_time, self.features)
            if clock is None:
                raise InputError(f"lacks {options.model_time!r}, which is the model's time column")
        names = dict.fromkeys(filter(None, (options.weight, options.time, options.order_by, clock)))
        keys = []
        for table in self._checked_tables() if names else ():
            first = table[POSITION][0].as_py()
            used = np.ones(len(table), bool)
            if options.target:
                used = reading.labels(table).codes >= 0
            for name in names:
                values, are_dates = reading.numbers(table, name)
                needed = used | (options.keep_unlabelled and name != options.weight)
                self._refuse(needed & ~np.isfinite(values), name, "is not a number or date", first)
                if name == options.weight:
                    self._refuse(values < 0, name, "is negative", first)
                self.times_are_dates |= are_dates and name == (options.time or options.order_by)
                if name == (options.order_by or options.time):
                    keys.append(values)
        if keys and options.order_by:
            self.order = np.concatenate(keys).argsort(kind="stable")
        elif keys and options.target:
            self._check_times(np.concatenate(keys))

    def _check_times(self, times: Floats) -> None:
        rows = np.flatnonzero(times == times)
        if not len(steps_back := -np.diff(times[rows])) or steps_back.max() <= 0:
            return
        displacement = np.abs(times[rows].argsort(kind="stable") - np.arange(len(rows))).mean()
        if displacement > max(DISPLACED_ROWS, DISPLACED_SHARE * len(rows)):
            raise InputError(
                f"{self._format.place(int(rows[steps_back.argmax() + 1]))}: {self._options.time!r} "
                f"goes back in time, and the rows are far out of order; give --order-by"
            )

    def _place(self, row: int) -> str:
        """Of a row in the table that is being checked."""
        return self._format.place(self.rows + row)

    def _refuse(self, faulty: Any, name: str, cause: str, first_row: int | None = None) -> None:
        for row in np.flatnonzero(faulty)[:1].tolist():
            place = self._place(row) if first_row is None else self._format.place(first_row + row)
            raise InputError(f"{place}: {name!r} {cause}")

    def _note(self, text: str) -> None:
        note(f"{self.name}: {text}")

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error
        except UNREADABLE as error:
            cause = getattr(error, "strerror", None) or error
            if getattr(error, "errno", None) == errno.ENOSPC:
                cause = f"there is no room for a copy in {self._scratch.parent}; set TMPDIR"
            raise InputError(f"{self.name}: cannot be read: {cause}") from error


def _find(name: str, columns: Iterable[str]) -> str | None:
    matches = [column for column in list(columns) if fold(column) == fold(name)]
    return name if name in matches else next(iter(matches), None)


def _ahead(items: Iterator[T]) -> Iterator[T]:
    """Each item is made in another thread, while the one before it is being used."""
    with ThreadPoolExecutor(1) as maker:
        coming = maker.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = maker.submit(next, items, None)
            yield item
