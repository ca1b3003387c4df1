"""`--follow`: JSON Lines are answered as they come. Lines that wait together make one batch."""

import dataclasses
import fcntl
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import click

from sdstream.errors import InputError
from sdstream.inputs.batches import Batch, read_batch
from sdstream.inputs.codes import with_long_ids_as_text
from sdstream.inputs.rows import Label, Row, read_label, read_row, read_text, read_weight
from sdstream.protocol.errors import IdConflictError
from sdstream_cli.failures import Failure, explained, interrupt_deferred, listed, note
from sdstream_cli.files.cells import read_class, text_id
from sdstream_cli.files.formats.base import LINE_BYTES, fold, is_within
from sdstream_cli.files.formats.objects import MOST_DOTS, read_object
from sdstream_cli.files.options import SPELLING, FileOptions
from sdstream_cli.model_source import ModelSource

FILE_ONLY = ("order_by", "shuffle", *SPELLING)
MOST_REMEMBERED_KEYS = 100_000


class Line(NamedTuple):
    number: int
    x: Row
    id: str
    y: Label | None
    w: float


def follow(
    path: str,
    options: FileOptions,
    source: ModelSource,
    answer: Callable[[list[Line]], None],
    known_only: bool = False,
) -> None:
    """Give `answer` the lines until the input ends. `known_only` leaves out unlearned keys."""
    reader = _LineReader(options, source, known_only)
    done = n_bad = 0

    def pass_over(number: int, cause: object) -> None:
        nonlocal n_bad
        n_bad += 1
        note(f"line {number} is passed over: {cause}")

    def send(lines: list[Line]) -> None:
        """A batch is refused whole, so it is halved until the line at fault stands alone."""
        try:
            answer(lines)
        except (InputError, IdConflictError) as error:
            if len(lines) == 1:
                return pass_over(lines[0].number, error)
            send(lines[: len(lines) // 2])
            send(lines[len(lines) // 2 :])

    try:
        with explained():
            for texts in _waiting_lines(path):
                with interrupt_deferred():
                    lines = []
                    for number, text in enumerate(texts, done + 1):
                        try:
                            lines += [reader.read(number, text)] if text.strip() else []
                        except InputError as error:
                            pass_over(number, error)
                    if lines:
                        send(lines)
                    done += len(texts)
    except Failure as failure:
        said = f"{failure.message}. The lines up to {done:,} were dealt with"
        raise Failure(said, failure.exit_code) from failure
    if n_bad:
        note(f"lines passed over: {n_bad:,} of {done:,}")


def prepare(source: ModelSource, options: FileOptions) -> None:
    """Check the options, and give a new model their settings."""
    for field in dataclasses.fields(options):
        if field.name in FILE_ONLY and getattr(options, field.name) != field.default:
            raise click.UsageError(f"--{field.name.replace('_', '-')} does not go with --follow")
    source.declare(options.settings())


def batch_of(lines: list[Line]) -> Batch:
    return read_batch([line.x for line in lines])


def labels_of(lines: list[Line]) -> tuple[list[Label | None], list[float] | None]:
    """With their weights, unless each is 1."""
    weights = [line.w for line in lines]
    return [line.y for line in lines], None if set(weights) == {1.0} else weights


def _waiting_lines(path: str) -> Iterator[list[bytes]]:
    """Each time, all the whole lines that have come. One that is too long is cut short."""
    rest = b""
    with click.open_file(path, "rb") as stream:
        with suppress(OSError, AttributeError):  # a wider pipe makes larger batches under load
            fcntl.fcntl(stream, fcntl.F_SETPIPE_SZ, LINE_BYTES)
        while piece := stream.read1(LINE_BYTES):  # type: ignore[attr-defined]
            *lines, rest = (rest + piece).split(b"\n")
            rest = rest[: LINE_BYTES + 1]
            if lines:
                yield lines
    if rest:
        yield [rest]


class _LineReader:
    """Reads a line as the same line of a file would be read."""

    def __init__(self, options: FileOptions, source: ModelSource, known_only: bool) -> None:
        self._options, self._source, self._known_only = options, source, known_only
        self._classes = {str(label): label for label in source.facts["classes"]}
        self._spellings = {fold(name): name for name in source.features}
        roles = {"id": options.id, "y": options.target, "w": options.weight}
        self._roles = {fold(name): role for role, name in roles.items() if name}
        self._uses: dict[str, tuple[str, str] | None] = {}  # each key's role or feature

    def read(self, number: int, text: bytes) -> Line:
        if len(text) > LINE_BYTES:
            raise InputError(f"it is over {LINE_BYTES:,} bytes long")
        try:
            event = read_object(text)
        except InputError as error:
            raise InputError(f"it {error}") from error
        x: dict[str, Any] = {}
        parts: dict[str, Any] = {}
        self._sort(event, "", x, parts)
        options = self._options
        row_id = text_id(parts.get("id"))
        if options.id and not read_label(row_id):  # which also refuses what is not Unicode
            raise InputError(f"it has no {options.id!r}")
        y = read_class(parts.get("y"), self._classes)
        if options.target and y is None:
            raise InputError(f"it has no label in {options.target!r}")
        w = parts.get("w") if options.weight else 1.0
        row = read_row(with_long_ids_as_text(x, x.keys()))
        return Line(number, row, row_id, y, read_weight(read_text(w) if type(w) is str else w))

    def _sort(
        self, event: dict[str, Any], stem: str, x: dict[str, Any], parts: dict[str, Any]
    ) -> None:
        for key, value in event.items():
            name = stem + key
            if type(value) is dict and name.count(".") < MOST_DOTS:
                self._sort(value, f"{name}.", x, parts)
                continue
            if name not in self._uses:
                if len(self._uses) > MOST_REMEMBERED_KEYS:
                    self._uses.clear()
                self._uses[name] = self._use(name)
            if use := self._uses[name]:
                (x if use[0] == "x" else parts)[use[1]] = value

    def _use(self, name: str) -> tuple[str, str] | None:
        options, source = self._options, self._source
        if role := self._roles.get(fold(name)):
            return "role", role
        if not (name and options.features) or any(is_within(name, n) for n in options.ignore):
            return None
        known = name if source.knows(name) else self._spellings.get(fold(name), name)
        if source.features and not source.knows(known):
            if self._known_only:
                note(f"left out, without --new-columns: {listed([name])}")
                return None
            note(f"new to {source.name!r}: {listed([name])}")
        return "x", known
