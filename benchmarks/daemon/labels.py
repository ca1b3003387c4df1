"""Late labels through a real daemon. Writes its results into docs/labels.md."""

import argparse
import itertools
import multiprocessing
import tempfile
import textwrap
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import sdstream
from benchmarks.daemon.common import milliseconds, timed
from benchmarks.daemon.writes import rate
from benchmarks.pages import machine, markdown_table, rewrite
from sdstream_client import Client
from tests.daemon.measures import stream
from tests.daemons import START_SECONDS, Daemon, Plain
from tests.labels.schedules import NEVER, SAMPLES, SCHEDULES, in_order, mean_range, replay

SETTINGS = {"seed": 1, "time": "time"}
DAYS, WARM_ROWS = 100, 10_000
SAMPLE_DAYS, SAMPLE_WARM_ROWS = 75, {"letter": 4_000, "elec2": 10_000, "covtype": 10_000}
RARE = 0.003
WAYS = "Warm", "Cold", "Warm, one at a time", "Cold, one at a time"

_numbers = itertools.count()
_in_order = {}  # most schedules give the same labels in the end


def load(folder, name):
    frame = pd.read_csv(folder / f"{name}.csv.gz", nrows=60_000)
    y = pd.factorize(frame.pop("label"), sort=True)[0]
    return frame.to_numpy(float), y


def thinned(X, y):
    kept = RARE / (1 - RARE) / (y.mean() / (1 - y.mean()))
    rows = (y == 0) | (np.random.default_rng(0).random(len(y)) < kept)
    return X[rows], y[rows]


def served(daemon, X, y, day_rows, schedule, n_warm, singly):
    """A replay through the daemon, and the risks and answers of the same labels in order."""
    with Client(daemon.endpoint, f"model-{next(_numbers)}", timeout=START_SECONDS) as client:
        client.create_model(settings=SETTINGS, **schedule.policy)
        run = replay(client, X, y, day_rows, schedule, n_warm, singly)
        client.drop_model()
    reported = np.zeros_like(run.reported) if schedule.policy else run.reported
    key = y.tobytes(), (reported < NEVER).tobytes(), n_warm
    if key not in _in_order:
        model = sdstream.create("sd", **SETTINGS)
        _in_order[key] = in_order(model, X, y, day_rows, reported, n_warm)
    return run, *_in_order[key]


def schedule_cell(daemon, X, y, day_rows, schedule, n_warm, singly):
    X, y = X[: n_warm + DAYS * day_rows], y[: n_warm + DAYS * day_rows]
    run, best, _ = served(daemon, X, y, day_rows, schedule, n_warm, singly)
    if np.isnan(run.risk).all():
        return "no answer" if run.stalled[-1] else "NO ANSWER, AND NO REASON"
    rows = ~np.isnan(run.risk + best) & (np.arange(len(best)) >= len(best) // 2)
    auc, best_auc = (roc_auc_score(y[n_warm:][rows], risk[rows]) for risk in (run.risk, best))
    _, highest = mean_range(run.risk, y.mean(), day_rows * (7 if y.mean() < 0.01 else 1))
    return f"{auc:.3f} ({auc - best_auc:+.3f}), {highest:.1f}×"


def schedules(daemon, options):
    usual, day_rows = load(options.data, "gmsc"), options.day_rows
    chosen = list(SCHEDULES.items())[: options.first]
    ways = [(n_warm, singly) for singly in (False, True) for n_warm in (WARM_ROWS, 0)]
    ways = ways if options.singly else ways[:2]
    tables = [
        f"A day is {day_rows} rows, and {len(chosen)} of the {len(SCHEDULES)} schedules were run."
    ]
    for title, (X, y) in ("6.7% positive", usual), ("0.3% positive", thinned(*usual)):
        rows = []
        for number, (name, schedule) in enumerate(chosen):
            own = ways if number < options.singly else ways[:2]
            cells = [schedule_cell(daemon, X, y, day_rows, schedule, *way) for way in own]
            rows.append([name, *cells, *[""] * (len(ways) - len(own))])
            print(*rows[-1], sep=" | ", flush=True)
        tables.append(markdown_table([title, *WAYS[: len(ways)]], rows))
    return "\n\n".join(tables)


def samples(daemon, options):
    rows, day_rows, n_ways = [], options.day_rows, 3 if options.singly else 2
    for name, n_warm in SAMPLE_WARM_ROWS.items():
        X, y = load(options.data, name)
        for title, schedule in SAMPLES.items():
            rows.append([f"{title} of {name}"])
            for warm, singly in [(n_warm, False), (0, False), (n_warm, True)][:n_ways]:
                end = warm + SAMPLE_DAYS * day_rows
                run, _, best = served(daemon, X[:end], y[:end], day_rows, schedule, warm, singly)
                right, best_right = (np.mean(a == y[warm:end]) for a in (run.answers, best))
                rows[-1].append(f"{run.prompt_share:.0%}; {right:.3f} ({right - best_right:+.3f})")
            print(*rows[-1], sep=" | ", flush=True)
    return f"A day is {day_rows} rows.\n\n" + markdown_table(["Labels", *WAYS[:n_ways]], rows)


def speed(daemon, options):
    X, y = stream(100_000)
    n_waiting = max(options.waiting // len(X), 1) * len(X)
    n_labels = n_waiting // 10
    rows, rng = [dict(enumerate(x)) for x in X[:20_000].tolist()], np.random.default_rng(0)

    def random_ids(n):
        """Ids in no order are the hard case for the index."""
        return [f"{number:016x}" for number in rng.integers(2**63, size=n).tolist()]

    def id_rate(call):
        jobs = [{"x": x, "id": n} for x, n in zip(rows, random_ids(len(rows)), strict=True)]
        return rate(call, "predict", jobs)

    def latencies(model, with_ids, is_done):
        with Client(daemon.endpoint, model) as client:
            seconds = []
            for x, event in zip(itertools.cycle(rows), itertools.count()):
                if is_done.wait(0.002):
                    return seconds
                seconds.append(timed(client.predict_one, x, id=event if with_ids else None))

    with Client(daemon.endpoint, "m") as client, Plain(daemon.endpoint, model="m") as call:
        client.learn_many(X[:10_000], y[:10_000])
        empty, ids = id_rate(call), []
        for _ in range(n_waiting // len(X)):
            client.predict_many(X, ids=(some := random_ids(len(X))))
            ids += some[: n_labels - len(ids)]
        full, reviewing = id_rate(call), timed(client.review)
        done = threading.Event()
        with ThreadPoolExecutor(2) as pool:
            plain, kept = (pool.submit(latencies, "m", way, done) for way in (False, True))
            try:
                seconds = label_from_another_process(daemon.endpoint, ids, np.resize(y, len(ids)))
            finally:
                done.set()
    return textwrap.fill(
        f"On {machine()}, with random ids and 64 requests in flight, the daemon made {empty:,.0f} "
        f"durable predictions a second with no row waiting, and {full:,.0f} with {n_waiting:,} "
        f"waiting. A review of those took {reviewing:.1f} s. Then {n_labels:,} labels were stored "
        f"and learned in {seconds:.0f} s. Meanwhile the same model's plain predictions took "
        f"{milliseconds(plain.result())}, and those with ids {milliseconds(kept.result())}.",
        100,
    )


def label_from_another_process(endpoint, ids, y):
    """So that the sender does not hold the GIL of the threads that take the times."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(label, endpoint, ids, y).result()


def label(endpoint, ids, y):
    with Client(endpoint, "m", timeout=START_SECONDS) as client:
        return timed(client.label_many, ids, y)


def main():
    trials = {trial.__name__: trial for trial in (schedules, samples, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="+", choices=trials)
    parser.add_argument("--data", type=Path, help="a folder of streams")
    parser.add_argument("--day-rows", type=int, default=400, help="events in a day")
    parser.add_argument("--first", type=int, help="run only this many of the schedules")
    parser.add_argument(
        "--singly", type=int, default=10, help="schedules also run with one label to a request"
    )
    parser.add_argument("--waiting", type=int, default=10_000_000, help="events stored for speed")
    options = parser.parse_args()
    if not options.data and options.trials != ["speed"]:
        parser.error("these trials need --data")
    for name in options.trials:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder, Daemon(folder) as daemon:
            rewrite("labels.md", name, trials[name](daemon, options))
        print(f"({name}: {time.monotonic() - began:.0f} s)\n")


if __name__ == "__main__":
    main()
