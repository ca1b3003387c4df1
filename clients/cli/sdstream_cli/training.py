"""Building a model from files, in this process or in shards on Ray. Both read and learn alike."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sdstream
from sdstream.estimator.base import Estimator
from sdstream.inputs.batches import Coded, Floats, Table
from sdstream.inputs.rows import Label
from sdstream_cli import screens
from sdstream_cli.files.datafile import open_file
from sdstream_cli.files.options import FileOptions

PIECES_PER_SHARD = 8  # of each file, so that a shard's rows are spread over it
SMALLEST_PIECE = 1_000


@dataclass(frozen=True)
class Survey:
    """What the files read so far hold. A later file's columns and labels are matched to theirs."""

    features: tuple[str, ...] = ()
    classes: tuple[Label, ...] = ()

    def __or__(self, later: "Survey") -> "Survey":
        return Survey(
            tuple(dict.fromkeys(self.features + later.features)),
            tuple(dict.fromkeys(self.classes + later.classes)),
        )


@dataclass(frozen=True)
class Piece:
    """Some rows of a file, with what a shard must know of that file."""

    table: Table
    labels: Coded[Label]
    weights: Floats | None
    survey: Survey
    settings: dict[str, Any]


def train_here(
    paths: Sequence[str], options: FileOptions, kind: str, settings: dict[str, Any]
) -> Estimator:
    def pieces() -> Iterator[Piece]:
        survey = Survey()
        for path in paths:
            for piece in read_pieces(options, survey, 1, path):
                survey = piece.survey
                yield piece

    return _learn(kind, settings, pieces())


def train_on_ray(
    paths: Sequence[str], options: FileOptions, settings: dict[str, Any], n_shards: int | None
) -> tuple[Estimator, int]:
    """The merged model, and how many shards got rows. Needs a connection to Ray."""
    from sdstream_cluster import backfill

    n_shards = n_shards or backfill.count_processors()

    def read(files: Sequence[str], known: Survey) -> list[list[Any]]:
        reader = functools.partial(read_pieces, options, known, n_shards)
        return backfill.read(files, reader, n_shards)

    pieces: list[Any] = []
    known = Survey()
    for path, own in zip(paths, read(paths, Survey()), strict=True):
        survey = backfill.fetch(own[0]).survey
        if pieces and known | survey != known:
            # What looks like a new column or class may be an earlier file's, spelled another way.
            [own] = read([path], known)
            survey = backfill.fetch(own[0]).survey
        known |= survey
        pieces += own
    files = backfill.train(pieces, n_shards, functools.partial(learn_shard, settings))
    shards: list[Any] = [sdstream.loads(file) for file in files]
    return (sdstream.merge(shards) if shards[1:] else shards[0]), len(shards)


def read_pieces(options: FileOptions, known: Survey, n_shards: int, path: str) -> Iterator[Piece]:
    with (
        open_file(path, options, known.features, known.classes) as file,
        screens.progress("Learning", file.rows) as advance,
    ):
        survey = known | Survey(tuple(file.features.values()), tuple(file.target.counts))
        most = max(file.rows / (PIECES_PER_SHARD * n_shards), SMALLEST_PIECE)
        for chunk in file.chunks():
            step = math.ceil(len(chunk) / math.ceil(len(chunk) / most))
            for start in range(0, len(chunk), step):
                rows = slice(start, start + step)
                weights = None if chunk.weights is None else chunk.weights[rows]
                yield Piece(chunk.table[rows], chunk.labels[rows], weights, survey, file.settings())
            advance(len(chunk))


def _learn(kind: str, settings: dict[str, Any], pieces: Iterable[Piece]) -> Estimator:
    model = None
    for piece in pieces:
        if model is None:
            model = sdstream.create(kind, **piece.settings | settings)
        model.learn_batch(piece.table, piece.labels, piece.weights)
    assert model is not None  # a file without rows is refused when it is opened
    return model


def learn_shard(settings: dict[str, Any], shard: int, pieces: Iterator[Piece]) -> bytes:
    # Shards that grew the same rectangles would have less to give each other.
    return _learn("sd", settings | {"seed": settings["seed"] + shard}, pieces).to_bytes()
