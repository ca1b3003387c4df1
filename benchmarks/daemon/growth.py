"""Memory, disk and fairness as rows, waiting rows and models pile up."""

import multiprocessing
import time

from benchmarks.daemon.common import milliseconds, timed
from sdstream_client import Client
from tests.daemon.measures import MB, learned_rows, memory, stream, waiting_rows
from tests.daemons import START_SECONDS, Daemon

MILLION = 1_000_000


def learn(endpoint, n_rows, seed, started):
    X, y = stream(n_rows, seed)
    with Client(endpoint, timeout=START_SECONDS) as client:
        started.set()
        client.learn_many(X, y)


def beside_a_batch(daemon, n_rows):
    """The latencies of predictions while another process sends one `learn_many`."""
    spawn = multiprocessing.get_context("spawn")
    started, latencies = spawn.Event(), []
    row = dict(enumerate(stream(1)[0][0].tolist()))
    with Client(daemon.endpoint) as client:
        client.learn_one(row, 0)
        writer = spawn.Process(target=learn, args=(daemon.endpoint, n_rows, 0, started))
        writer.start()
        started.wait(START_SECONDS)
        while writer.is_alive():
            latencies.append(timed(client.predict_one, row))
            time.sleep(0.002)
    assert writer.exitcode == 0
    return latencies


def many_models(daemon, n_models, n_rows):
    X, y = stream(n_rows)
    with Client(daemon.endpoint) as client:
        for number in range(n_models):
            model = client.for_model(f"model-{number}")
            model.create_model(settings={"size": "small"})
            model.learn_many(X, y)
    return memory(daemon)


def _megabytes(sizes):
    return ", ".join(f"{size / MB:.0f}" for size in sizes)


def report_rows(folder, scaled):
    n_rows = scaled(MILLION)
    with Daemon(folder / "batch") as daemon:
        latencies = beside_a_batch(daemon, n_rows)
    with Daemon(folder / "rows") as daemon:
        sizes, disks = learned_rows(daemon, 5, n_rows)
    return (
        f"Over {5 * n_rows:,} rows of 10 features, the peak in each fifth was {_megabytes(sizes)} "
        f"MB of memory and {_megabytes(disks)} MB of disk. During one `learn_many` of {n_rows:,} "
        f"rows, {len(latencies):,} predictions from another client took {milliseconds(latencies)}."
    )


def report_waiting(folder, scaled):
    n_rows = scaled(MILLION // 4)
    with Daemon(folder) as daemon:
        sizes, disks = waiting_rows(daemon, 4, n_rows)
    return (
        f"As {4 * n_rows:,} rows came to wait for labels, the peak in each quarter was "
        f"{_megabytes(sizes)} MB of memory. They took {disks[-1] / MB:.0f} MB of disk."
    )


def report_models(folder, scaled):
    n_models = scaled(1000)
    with Daemon(folder) as daemon:
        size = many_models(daemon, n_models, 10_000)
        stopping, starting = timed(daemon.stop), timed(daemon.start)
    return (
        f'{n_models:,} models of `size="small"`, each past a full ring with 10,000 rows of 10 '
        f"features, made a daemon of {size / MB:,.0f} MB. It stopped in {stopping:.0f} s and "
        f"started again in {starting:.0f} s."
    )
