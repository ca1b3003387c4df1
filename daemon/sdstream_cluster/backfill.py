"""Training in shards: tasks read the files into pieces, and a task learns each shard's share.

A task starts from nothing and takes its pieces in a fixed order. So when Ray runs it again after
losing a worker, it builds the same model, and no row counts twice.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray

RETRIES = 5


def count_processors() -> int:
    return max(int(ray.cluster_resources().get("CPU", 0)), 1)


def read(paths: Sequence[str], read_file: Callable[[str], Iterator[object]]) -> list[list[Any]]:
    """For each file, references to its pieces, which stay in Ray's object store."""
    task = ray.remote(max_retries=RETRIES)(_read_file)
    streams: list[Any] = [task.remote(read_file, path) for path in paths]
    pieces = [list(stream) for stream in streams]
    ray.get([stream.completed() for stream in streams])  # raises what a task did
    return pieces


def _read_file(read_file: Callable[[str], Iterator[object]], path: str) -> Iterator[object]:
    yield from read_file(path)


def fetch(reference: Any) -> Any:
    return ray.get(reference)


def train(pieces: list[Any], n_shards: int, learn: Callable[..., bytes]) -> list[bytes]:
    """The result of `learn(shard, pieces, fetch)` for each shard."""
    task = ray.remote(max_retries=RETRIES)(_train_shard)
    return ray.get([task.remote(learn, shard, pieces) for shard in range(n_shards)])


def _train_shard(learn: Callable[..., bytes], shard: int, pieces: list[Any]) -> bytes:
    return learn(shard, pieces, fetch)
