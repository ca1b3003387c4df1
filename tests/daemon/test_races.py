"""Orders of events that sockets cannot be made to give, on the daemon's parts in this process."""

import asyncio
import errno
import math
import random
import threading
from pathlib import Path

import numpy as np
import pytest

import sdstream
from sdstream.protocol import errors
from sdstream.protocol import operations as ops
from sdstream.protocol.request import Form
from sdstream_daemon.commands import handlers
from sdstream_daemon.models import lifecycle
from sdstream_daemon.models.model import Model
from sdstream_daemon.settings import Settings
from tests.daemon.measures import stream

X, Y = stream(300)
ROWS = {"X": [dict(enumerate(row)) for row in X.tolist()], "y": Y.tolist()}
SHARES = {ops.Learn: 4, ops.PredictThenLearn: 4, ops.PredictWithIds: 6, ops.LabelMany: 6}
SHARES |= {ops.Snapshot: 3, ops.Pause: 1, ops.Resume: 2, ops.Rollback: 2, ops.Erase: 1}


@pytest.fixture
def run(tmp_path):
    """Runs `scenario(registry, send)`."""
    settings = Settings(
        bind=(),
        state_dir=tmp_path,
        socket_mode=0o600,
        kind="sd",
        all_kinds=False,
        seed=1,
        max_models=100,
        snapshot_every=math.inf,
        snapshot_rows=10**6,
        keep_snapshots=3600,
        key=None,
        allow_read=(),
        allow_write=(),
        metrics=None,
        shard=(0, 1),
        follow=None,
        follow_key=None,
        follow_every=1,
    )

    async def main(scenario):
        async with lifecycle.running(settings) as registry:

            def send(kind, **fields):
                request = Form(kind).read({"seq": 0} | fields)
                return asyncio.ensure_future(handlers()[kind](registry, request))

            await asyncio.wait_for(scenario(registry, send), 120)

    return lambda scenario: asyncio.run(main(scenario))


def test_a_rollback_that_comes_as_a_write_is_committed_leaves_it_its_answer(run):
    async def scenario(registry, send):
        await send(ops.LearnMany, **ROWS)
        good, real, rollbacks = await send(ops.Snapshot), registry.store.run, []

        def roll_back(_):
            if not rollbacks:
                rollbacks.append(send(ops.Rollback, **good))

        def watched(job):
            committed = real(job)
            if job.__name__ == "job":
                committed.add_done_callback(roll_back)
            return committed

        registry.store.run = watched
        assert await send(ops.PredictThenLearn, **ROWS)
        await rollbacks[0]
        assert registry.find("default").estimator.rows_learned == len(X)

    run(scenario)


def test_a_short_write_waits_for_one_long_write_however_many_are_waiting(run):
    async def scenario(registry, send):
        names, go = ["a", "b", "c", "d"], threading.Event()
        registry.store.run(lambda db: go.wait(60))
        writes = [send(ops.LearnMany, model=name, **ROWS) for name in names]
        writes.append(send(ops.Learn, model="short", x={"a": 1}, y=1))
        await asyncio.sleep(0)
        go.set()
        await asyncio.gather(*writes)
        assert registry.find("short").id == 2

    run(scenario)


def test_an_export_that_waited_for_a_learner_that_failed_is_not_of_the_broken_model(run):
    async def scenario(registry, send):
        await send(ops.LearnMany, **ROWS)
        model, exports = registry.find("default"), []

        async def fail(entry, score):
            model.estimator.learn_examples(entry.examples[:7])
            exports.append(send(ops.Export))
            await asyncio.sleep(0)
            raise MemoryError

        model.learn = fail
        await send(ops.LearnMany, **ROWS)
        with pytest.raises(errors.BusyError):
            await exports[0]
        assert sdstream.loads((await send(ops.Export))["data"]).rows_learned == 2 * len(X)

    run(scenario)


def test_running_out_of_descriptors_is_not_taken_for_damaged_snapshots(run, monkeypatch):
    def load(path):
        raise OSError(errno.EMFILE, "Too many open files")

    async def scenario(registry, send):
        for _ in range(2):
            await send(ops.LearnMany, **ROWS)
            last = await send(ops.Snapshot)
        model = registry.find("default")
        with monkeypatch.context() as patch:
            patch.setattr(sdstream, "load", load)
            with pytest.raises((OSError, errors.DaemonError)):
                await send(ops.Erase, feature=0, values=[0.5])
            assert last["snapshot"] in [
                kept["snapshot"] for kept in (await send(ops.Snapshots))["snapshots"]
            ]
            model.failed = True
            await registry.repair(model)
        assert model.damage
        assert model.retry_at < math.inf

    run(scenario)


def test_a_removal_under_way_spares_the_files_that_a_backup_needs(run, monkeypatch):
    async def scenario(registry, send):
        shelf, go, unlink = registry.snapshots, threading.Event(), Path.unlink
        (needed := shelf.folder / "needed.sdm").touch()
        monkeypatch.setattr(Path, "unlink", lambda path, **how: go.wait(60) and unlink(path, **how))
        removal = asyncio.create_task(shelf.remove(["old.sdm"]))
        await asyncio.sleep(0)
        async with shelf.alone():
            await shelf.remove([needed.name])
            go.set()
            await removal
            assert needed.exists()
        assert not needed.exists()

    run(scenario)


@pytest.mark.parametrize("seed", range(2))
def test_a_model_equals_its_replay_after_requests_that_overlap_and_commits_that_fail(run, seed):
    rng, ids, kept = random.Random(seed), [], []

    def row():
        return {"user": f"u{rng.randrange(6)}", "a": rng.random(), "t": 1.7e9 + 600 * len(ids)}

    def request():
        n = rng.choice([1, 5, 40])
        rows, y = [row() for _ in range(n)], [rng.random() < 0.5 for _ in range(n)]
        kind = rng.choices(list(SHARES), list(SHARES.values()))[0]
        if kind is ops.PredictWithIds:
            ids.extend(f"e{len(ids)}" for _ in range(n))
        return kind, {
            ops.Learn: {"x": rows[0], "y": y[0]},
            ops.PredictThenLearn: {"X": rows, "y": y},
            ops.PredictWithIds: {"X": rows, "ids": ids[-n:]},
            ops.LabelMany: {"ids": rng.choices(ids[-80:] or ["e0"], k=n), "y": y},
            ops.Resume: {"discard": y[0]},
            ops.Rollback: {"snapshot": rng.choice(kept)},
            ops.Erase: {"feature": "user", "values": [rows[0]["user"]]},
        }.get(kind, {})

    async def scenario(registry, send):
        settings = {"size": "small", "entities": ["user"], "time": "t"}
        await send(ops.Create, settings=settings, label_after=20_000, default_label=False)
        kept.append((await send(ops.Snapshot))["snapshot"])
        real = registry.store.run

        def failing(job):
            def fail(db):
                job(db)
                raise errors.StorageError("the disk failed")

            is_write = getattr(job, "__name__", "") in ("job", "commit")
            return real(fail if is_write and rng.random() < 0.05 else job)

        for _ in range(10):
            registry.store.run, sent = failing, []
            for _ in range(8):
                kind, fields = request()
                sent.append(send(kind, **fields))
                await asyncio.sleep(rng.choice([0, 0, 0.002]))
            for result in await asyncio.gather(*sent, return_exceptions=True):
                if isinstance(result, Exception):
                    assert isinstance(result, errors.StorageError), repr(result)
                elif "snapshot" in result:
                    kept.append(result["snapshot"])
            registry.store.run = real
            async with registry.exclusive("default"):
                model = registry.find("default")
                twin = Model(model.record, sdstream.create("sd"))
                await registry.replayer.rebuild(twin)
                assert twin.estimator.rows_learned == model.estimator.rows_learned
                rows = [row() for _ in range(20)]
                ours, theirs = (m.estimator.predict_proba_many(rows) for m in (model, twin))
                assert np.array_equal(ours, theirs)

    run(scenario)
