"""Training in shards: Ray Data reads the files into pieces, and a task learns each shard's share.

A task starts from nothing and takes its pieces in a fixed order. So when Ray runs it again after
losing a worker, it builds the same model, and no row counts twice.
"""

import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray
import ray.data

RETRIES = 5


def count_processors() -> int:
    return max(int(ray.cluster_resources().get("CPU", 0)), 1)


def read(
    paths: Sequence[str], read_file: Callable[[str], Iterable[object]], n_tasks: int
) -> list[list[Any]]:
    """For each file, references to its pieces. Up to `n_tasks` files are read side by side."""
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.target_max_block_size = 1  # a block for each piece, so a shard fetches only its own
    context.enable_progress_bars = False
    context.raise_original_map_exception = True
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)

    def read_blocks(files: pa.Table) -> Iterator[pa.Table]:
        for path in files["item"].to_pylist():
            n_pieces = 0
            for piece in read_file(path):
                n_pieces += 1
                yield _block(piece)
            yield _block(n_pieces)

    files = ray.data.from_items(list(paths), override_num_blocks=len(paths))
    tasks = ray.data.TaskPoolStrategy(size=min(n_tasks, len(paths)))  # or Ray prints a warning
    dataset = files.map_batches(read_blocks, batch_size=None, batch_format="pyarrow", compute=tasks)
    blocks, by_file = list(dataset.materialize().to_arrow_refs()), []
    while blocks:  # each file ends in the count of its pieces
        n_pieces = fetch(blocks.pop())
        by_file.append([blocks.pop() for _ in range(n_pieces)][::-1])
    return by_file[::-1]


def _block(content: object) -> pa.Table:
    return pa.table({"piece": [pickle.dumps(content)]})


def fetch(reference: Any) -> Any:
    return pickle.loads(ray.get(reference)["piece"][0].as_py())


def train(
    pieces: list[Any], n_shards: int, learn: Callable[[int, Iterator[Any]], bytes]
) -> list[bytes]:
    """Deal the pieces out in turn, so that every shard sees the whole span of time."""
    task = ray.remote(max_retries=RETRIES)(_train_shard)
    shards = range(min(n_shards, len(pieces)))
    return ray.get([task.remote(learn, shard, pieces[shard::n_shards]) for shard in shards])


def _train_shard(
    learn: Callable[[int, Iterator[Any]], bytes], shard: int, pieces: list[Any]
) -> bytes:
    return learn(shard, map(fetch, pieces))
