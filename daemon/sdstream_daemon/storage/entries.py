"""The entries of a model's log.

An entry holds values that were checked before it was written, and it is never checked again: a
stricter rule in a later release must not make an acknowledged write unreadable. A change to these
forms needs a new version of the store.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.batches import Batch, Coded, Floats, Table
from sdstream.inputs.examples import Examples
from sdstream.inputs.rows import Label
from sdstream.protocol import codec


class Served(NamedTuple):
    """The answers that some events were given, and the events' times."""

    classes: list[Label]
    proba: Floats
    times: Floats


class Asker(NamedTuple):
    """A request that wants each row's prediction from just before the row is learned."""

    client: bytes
    seq: int
    proba: bool


@dataclass(frozen=True, eq=False)
class Learn:
    """Rows for the learner, with their history features if the model has any."""

    examples: Examples
    served: Served | None = None
    # To predict and score rows that were never served: the time of each, or NaN if unknown.
    score_at: Floats | None = None
    asker: Asker | None = None


@dataclass(frozen=True, eq=False)
class Observe:
    """Events for the history to count."""

    batch: Batch


@dataclass(frozen=True, eq=False)
class Hear:
    """Labels for the history, of events that it has counted."""

    batch: Batch
    labels: Coded[Label]
    replaced: Coded[Label] | None = None


@dataclass(frozen=True, eq=False)
class Backfill:
    """Labelled rows for the history, which never were events of their own."""

    examples: Examples


@dataclass(frozen=True, eq=False)
class Mark:
    """Only takes a position, so that a write to other tables has its place in the order."""


Entry: TypeAlias = Learn | Observe | Hear | Backfill | Mark

# A part is stored as its place in this list and then its fields, so new ones go at the end.
_PARTS = (Learn, Observe, Hear, Backfill, Mark, Examples, Served, Asker, Table, Coded)
_ARRAY, _PLAIN = -1, -2
_NUMBERS = {part: number for number, part in enumerate(_PARTS)}


def pack(entry: Entry) -> bytes:
    return codec.encode(_flatten(entry))


def unpack(data: bytes) -> Entry:
    entry: Entry = _rebuild(codec.decode(data))
    return entry


def _flatten(part: Any) -> list[Any]:
    match part:
        case np.ndarray():
            return [_ARRAY, part.dtype.str, part.shape, part.tobytes()]
        case Table():
            texts = {column: _flatten(coded) for column, coded in part.texts.items()}
            fields = [part.names, _flatten(part.numbers), texts, list(part.dates), part.declared]
        case Learn():
            fields = _each(part.examples, part.served, part.score_at, part.asker)
        case Observe():
            fields = _each(part.batch)
        case Hear():
            fields = _each(part.batch, part.labels, part.replaced)
        case Backfill():
            fields = _each(part.examples)
        case Mark():
            fields = []
        case Examples():
            fields = _each(
                part.batch, part.labels, part.weights, part.votes, part.replaced, part.observed
            )
        case Coded():
            fields = _each(part.codes, part.values)
        case Served() | Asker():
            fields = _each(*part)
        case _:
            return [_PLAIN, part]
    return [_NUMBERS[type(part)], *fields]


def _each(*parts: Any) -> list[Any]:
    return [_flatten(part) for part in parts]


def _rebuild(flat: tuple[Any, ...]) -> Any:
    number, *fields = flat
    if number == _PLAIN:
        return list(fields[0]) if type(fields[0]) is tuple else fields[0]
    if number == _ARRAY:
        dtype, shape, data = fields
        # The copy is aligned and writable, which is the only type the kernels are compiled for.
        return np.frombuffer(data, dtype).reshape(shape).copy()
    if _PARTS[number] is Table:
        names, numbers, texts, dates, declared = fields
        coded = {column: _rebuild(text) for column, text in texts.items()}
        return Table(names, _rebuild(numbers), coded, frozenset(dates), declared)
    return _PARTS[number](*map(_rebuild, fields))


def rows_of(entry: Entry) -> Batch:
    if isinstance(entry, Mark):
        return []
    return entry.batch if isinstance(entry, Observe | Hear) else entry.examples.batch


def keeping(entry: Entry, rows: NDArray[np.intp]) -> Entry:
    """The entry with only these rows."""

    def kept(part: Any) -> Any:
        if part is None or isinstance(part, np.ndarray | Coded):
            return part if part is None else part[rows]
        if isinstance(part, Table):  # as rows, which keep no name or text of the others
            return [part.row(i) for i in rows.tolist()]
        if isinstance(part, Examples):
            columns = part.batch, part.labels, part.weights, part.votes, part.replaced
            return Examples(*map(kept, columns), observed=part.observed)  # type: ignore[misc]
        if isinstance(part, Served):
            return Served(part.classes, part.proba[rows], part.times[rows])
        return [part[i] for i in rows]

    if not len(rows):
        return Mark()
    if isinstance(entry, Learn):
        return Learn(kept(entry.examples), kept(entry.served), kept(entry.score_at))
    return type(entry)(*map(kept, vars(entry).values()))
