"""Building a model from files, in this process or in shards on Ray. Both read and learn alike."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

import sdstream
from sdstream.inputs.examples import Examples
from sdstream.inputs.rows import Label
from sdstream_cli import screens
from sdstream_cli.files.chunks import Reading
from sdstream_cli.files.datafile import DataFile, open_file
from sdstream_cli.files.options import FileOptions

if TYPE_CHECKING:
    from sdstream.estimator.base import Estimator

PIECES_PER_SHARD = 8  # of each file, so that a shard's rows are spread over it
SMALLEST_PIECE = 1_000


@dataclass(frozen=True)
class Vocabulary:
    """What the files read so far hold. A later file's columns and labels are matched to theirs."""

    features: tuple[str, ...] = ()
    classes: tuple[Label, ...] = ()

    @classmethod
    def of(cls, file: DataFile) -> "Vocabulary":
        return cls(tuple(file.features.values()), tuple(file.target.counts))

    def __or__(self, later: "Vocabulary") -> "Vocabulary":
        return Vocabulary(
            tuple(dict.fromkeys(self.features + later.features)),
            tuple(dict.fromkeys(self.classes + later.classes)),
        )


@dataclass(frozen=True)
class Piece:
    """Some rows of a file, still in Arrow's compact form, and how to read them."""

    stream: Any  # bytes as an array, which Ray hands over without a copy
    reading: Reading
    vocabulary: Vocabulary
    settings: dict[str, Any]

    def examples(self) -> Examples:
        return self.reading.chunk(pa.ipc.open_stream(self.stream).read_all()).examples


def train_here(
    paths: Sequence[str], options: FileOptions, kind: str, settings: dict[str, Any]
) -> "Estimator":
    model, known = None, Vocabulary()
    ready = functools.partial(sdstream.warm_up, kind)
    for path in paths:
        with (
            open_file(path, options, known.features, known.classes, ready) as file,
            screens.progress("Learning", file.rows) as advance,
        ):
            known |= Vocabulary.of(file)
            if model is None:
                model = sdstream.create(kind, **file.settings() | settings)
            for chunk in file.chunks():
                model.learn_examples(chunk.examples)
                advance(len(chunk))
    assert model is not None
    return model


def train_on_ray(
    paths: Sequence[str], options: FileOptions, settings: dict[str, Any], n_shards: int | None
) -> tuple["Estimator", int]:
    """The merged model, and how many shards got rows. Needs a connection to Ray."""
    from sdstream_cluster import backfill

    n_shards = n_shards or backfill.count_processors()

    def read(files: Sequence[str], known: Vocabulary) -> list[list[Any]]:
        return backfill.read(files, functools.partial(read_pieces, options, known, n_shards))

    pieces: list[Any] = []
    known = Vocabulary()
    for path, own in zip(paths, read(paths, Vocabulary()), strict=True):
        vocabulary = backfill.fetch(own[0]).vocabulary
        if pieces and known | vocabulary != known:
            # What looks like a new column or class may be an earlier file's, spelled another way.
            [own] = read([path], known)
            vocabulary = backfill.fetch(own[0]).vocabulary
        known |= vocabulary
        pieces += own
    used = min(n_shards, len(pieces))
    settings = backfill.fetch(pieces[0]).settings | settings
    files = backfill.train(pieces, used, functools.partial(learn_shard, settings, used))
    shards: list[Any] = [sdstream.loads(file) for file in files]
    return (sdstream.merge(shards) if shards[1:] else shards[0]), used


def read_pieces(
    options: FileOptions, known: Vocabulary, n_shards: int, path: str
) -> Iterator[Piece]:
    with open_file(path, options, known.features, known.classes) as file:
        next(file.chunks())  # for its remarks on the columns
        about = file.reading(), Vocabulary.of(file), file.settings()
        most = max(file.rows / (PIECES_PER_SHARD * n_shards), SMALLEST_PIECE)
        for table in filter(len, file.tables()):
            step = math.ceil(len(table) / math.ceil(len(table) / most))
            for start in range(0, len(table), step):
                sink = pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, table.schema) as stream:
                    stream.write(table[start : start + step])
                yield Piece(np.frombuffer(sink.getvalue(), np.uint8), *about)


def learn_shard(
    settings: dict[str, Any],
    n_shards: int,
    shard: int,
    pieces: Sequence[Any],
    fetch: Callable[[Any], Piece] = lambda piece: piece,
) -> bytes:
    """The pieces are dealt out in turn, so that every shard sees the whole span of time."""
    # Shards that grew the same rectangles would have less to give each other.
    model = sdstream.create(**settings | {"seed": settings["seed"] + shard})
    # An entity's history needs all of its events, so each shard follows every piece. Only the first
    # shard keeps that history, or the merged model would count each event once for every shard.
    history = (sdstream.create(**settings) if shard else model).history
    for number, piece in enumerate(pieces):
        is_own = number % n_shards == shard
        if is_own or history is not None:
            examples = fetch(piece).examples()
            examples = examples if history is None else history.backfill(examples)
            if is_own:
                model.learn_examples(examples)
    return model.to_bytes()
