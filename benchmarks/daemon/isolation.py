"""How long one model's predictions wait while another is asked for something slow."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import sdstream
from benchmarks.pages import markdown_table
from sdstream_client import Client
from tests.daemon.measures import stream
from tests.daemons import START_SECONDS, Daemon, Plain, eventually

MOST_SECONDS = 1800


def probe(endpoint, with_ids, stop, results):
    """A prediction every two milliseconds, each with its start and its latency."""
    timings, deadline = [], time.monotonic() + MOST_SECONDS
    with Plain(endpoint, model=f"bystander-{with_ids}") as call:
        call("learn", x={"a": 1}, y=1)
        results.put(None)
        while not stop.is_set() and (began := time.monotonic()) < deadline:
            call("predict", x={"a": 1}, id=len(timings) if with_ids else None)
            timings.append((began, time.monotonic() - began))
            time.sleep(0.002)
    results.put(np.array(timings))


def jobs(daemon, client, n_rows):
    """Each job's name, and the call to time."""
    many, wide, events, cards = map(client.for_model, ("many", "wide", "events", "cards"))
    X, y = stream(n_rows)
    classes, columns = np.arange(3000) % 1000, stream(100, n_features=10_000)
    yield "Nothing", lambda: time.sleep(2)
    yield "Create one of a new kind", lambda: client.for_model("near").create_model("knn")
    yield "Learn 1,000 classes", lambda: many.learn_many(stream(3000)[0], classes)
    yield "Their `strongest_rules`", many.strongest_rules
    yield "Learn 10,000 features", lambda: wide.learn_many(*columns)
    yield "Their `feature_importances`", wide.feature_importances
    yield "Their `explain_one`", lambda: wide.explain_one(dict(enumerate(columns[0][0])))

    def learn_at_once():
        models = [client.for_model(f"one of many {n}") for n in range(32)]
        with ThreadPoolExecutor(len(models)) as pool:
            list(pool.map(lambda model: model.learn_many(*stream(10_000)), models))

    yield "Have 32 models learn at once", learn_at_once

    events.learn_many(X[:1000], y[:1000])
    first, ids = events.snapshot(), range(n_rows)
    yield f"Predict {n_rows:,} rows with ids", lambda: events.predict_many(X, ids=ids)
    yield "Label them", lambda: events.label_many(ids, y)
    yield "Roll that back", lambda: events.rollback(first)
    yield "Back up", lambda: client.backup(daemon.folder / "backup.tar")
    yield "Erase one of them", lambda: events.erase(0, [X[0, 0]])

    def drop():
        events.drop_model()
        eventually(lambda: not daemon.query("SELECT * FROM dropped"), MOST_SECONDS)

    yield "Drop their model", drop

    model = sdstream.create("sd", size="small", entities=["card"])
    rows = [{"card": f"card-{n}", "amount": amount} for n, amount in enumerate(X[:, 0].tolist())]
    model.learn_many(rows[:1000], y[:1000])
    model.observe_many(rows[1000:])
    data = model.to_bytes()
    yield f"Import {n_rows:,} entities", lambda: cards.import_model(data)
    yield "Take their snapshot", cards.snapshot
    yield "Export them", cards.export_model


def report(folder, scaled):
    spawn, periods = multiprocessing.get_context("spawn"), {}
    stop, queues = spawn.Event(), [spawn.Queue(), spawn.Queue()]
    with Daemon(folder) as daemon, Client(daemon.endpoint, timeout=MOST_SECONDS) as client:
        for with_ids, queue in enumerate(queues):
            spawn.Process(target=probe, args=(daemon.endpoint, with_ids, stop, queue)).start()
            queue.get(timeout=START_SECONDS)
        try:
            for name, job in jobs(daemon, client, scaled(1_000_000)):
                began = time.monotonic()
                job()
                periods[name] = began, time.monotonic()
        finally:
            stop.set()
            timings = [queue.get(timeout=START_SECONDS).T for queue in queues]

    def waits(began, ended):
        for starts, latencies in timings:
            met = latencies[(starts + latencies > began - 0.005) & (starts < ended)] * 1000
            yield f"{np.quantile(met, 0.99):.1f}, {met.max():.0f}"

    return markdown_table(
        ["Asked of one model", "Seconds", "Another's prediction, ms", "The same with an id"],
        [
            [name, f"{end - start:.1f}", *waits(start, end)]
            for name, (start, end) in periods.items()
        ],
    )
