"""Rewrites the speed table of docs/clients.md: python -m benchmarks.clients FOLDER_OF_STREAMS"""

import asyncio
import functools
import itertools
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click

from benchmarks.pages import machine, markdown_table, rewrite
from benchmarks.serving import load, seconds
from sdstream_client import AsyncClient, Client
from tests.daemons import Daemon

CALLS = 2_000
THREADS = 8, 64


def measure(endpoint: str, folder: Path) -> list[list[str]]:
    X, y = load(folder, "elec2")
    rows, labels = X.to_dict("records"), y.tolist()
    pairs = list(zip(rows, labels, strict=True))
    client, remote = Client(endpoint), AsyncClient(endpoint)
    client.learn_many(X, y)

    def buffered() -> None:
        with client.writer() as writer:
            for x, label in pairs:
                writer.learn_one(x, label)

    def one_at_a_time(method: str, calls: list[Any]) -> list[float]:
        blocking, awaited = getattr(client, method), getattr(remote, method)

        async def in_turn() -> None:
            for arguments in calls:
                await awaited(*arguments)

        async def together() -> None:
            await asyncio.gather(*itertools.starmap(awaited, calls))

        def threaded(n: int) -> None:
            with ThreadPoolExecutor(n) as threads:
                list(threads.map(in_a_loop, [calls[i::n] for i in range(n)]))

        def in_a_loop(part: list[Any] = calls) -> None:
            list(itertools.starmap(blocking, part))

        ways = [
            in_a_loop,
            *(functools.partial(threaded, n) for n in THREADS),
            lambda: asyncio.run(in_turn()),
            lambda: asyncio.run(together()),
        ]
        return [len(calls) / seconds(way) for way in ways]

    def rate(work: Callable[..., Any], *arguments: Any) -> float:
        return len(rows) / seconds(work, *arguments)

    names = [
        "`Client`, a loop",
        *(f"`Client`, {n} threads" for n in THREADS),
        "`AsyncClient`, in turn",
    ]
    learning = one_at_a_time("learn_one", pairs[:CALLS])
    predicting = one_at_a_time("predict_one", [(x,) for x in rows[:CALLS]])
    table: list[tuple[str, float, float | None]] = [
        *zip([*names, "`AsyncClient`, gathered"], learning, predicting, strict=True),
        ("`client.writer()`", rate(buffered), None),
        ("A list of dicts", rate(client.learn_many, rows, labels), rate(client.predict_many, rows)),
        ("A pandas frame", rate(client.learn_many, X, y), rate(client.predict_many, X)),
    ]
    return [[name, *(f"{n:,.0f}" if n else "" for n in rates)] for name, *rates in table]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, Daemon(scratch) as daemon:
        lines = measure(daemon.endpoint, folder)
    table = markdown_table(["Through", "Rows learned a second", "Rows predicted a second"], lines)
    method = (
        f"Rows of elec2, a default model and an ipc socket. Client and daemon shared {machine()}."
    )
    rewrite("clients.md", "speed", f"{table}\n\n{method}")


if __name__ == "__main__":
    main()
