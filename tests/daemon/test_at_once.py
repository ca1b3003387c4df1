"""Every operation at once, in any order, leaves a model that its log and its replica agree with."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sdstream.protocol import errors
from sdstream_client import Client
from tests.daemon.test_history import LABELS, ROWS, SETTINGS, answers, replicated
from tests.daemons import START_SECONDS, ForkedDaemon

N_CLIENTS, N_STEPS = 4, 25


def act(client, rng):
    start = rng.randrange(1300)
    rows = slice(start, start + rng.choice([1, 5, 100]))
    ids = range(rows.start, rows.stop)
    usual = [
        lambda: client.learn_one(ROWS[start], LABELS[start]),
        lambda: client.learn_many(ROWS[rows], LABELS[rows]),
        lambda: client.predict_then_learn_many(ROWS[rows], LABELS[rows]),
        lambda: client.predict_many(ROWS[rows], ids=ids),
        lambda: client.label_many(ids, LABELS[rows]),
        lambda: client.predict_one(ROWS[start]),
    ]
    rare = [
        client.snapshot,
        client.pause,
        client.resume,
        client.stats,
        lambda: client.resume(discard=True),
        lambda: client.rollback(rng.choice([s["snapshot"] for s in client.snapshots()] or [0])),
        lambda: client.import_model(client.export_model(), replace=True),
        lambda: client.erase("card", [ROWS[start]["card"]]),
    ]
    with suppress(errors.UnknownSnapshotError):  # pruned since it was listed
        rng.choice(usual * 3 + rare)()


def run(folder, seed, n_steps=N_STEPS):
    with (
        ForkedDaemon(folder / "writer", "--snapshot-rows", 300) as writer,
        ForkedDaemon(folder / "copy", "--follow", writer.endpoint, "--follow-every", 0.02) as copy,
        Client(writer.endpoint, "busy", timeout=START_SECONDS) as client,
    ):
        client.create_model(settings=SETTINGS)

        def work(number):
            rng = random.Random(seed * N_CLIENTS + number)
            for _ in range(n_steps):
                act(client, rng)

        with ThreadPoolExecutor(N_CLIENTS) as pool:
            list(pool.map(work, range(N_CLIENTS)))
        client.pause()  # so that no held label is released from here on
        before = answers(client), client.stats()["rows_learned"], client.stats()["log_loss"]
        assert replicated((writer, copy), client)
        writer.kill()
        writer.start()
        assert (
            answers(client),
            client.stats()["rows_learned"],
            client.stats()["log_loss"],
        ) == before
        client.resume()
        assert replicated((writer, copy), client)
        assert "ERROR" not in writer.log() + copy.log()


def test_a_mix_of_all_operations_from_several_threads(tmp_path):
    run(tmp_path, seed=0)
