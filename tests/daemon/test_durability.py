"""No acknowledged write is lost or doubled, whatever happens to the process or the disk."""

import resource
import sqlite3
import subprocess
import tarfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import sdstream
from sdstream.protocol import errors
from sdstream.protocol.policy import DAY
from sdstream_client import Client
from sdstream_daemon.storage.snapshots import Snapshot, outdated
from tests.daemon.measures import stream
from tests.daemons import START_SECONDS, Daemon, ForkedDaemon, Plain, eventually

X, Y = stream(3000)
ROW = dict(enumerate(X[0].tolist()))


def equals_twin(client, n_rows, kind="sd"):
    twin = sdstream.create(kind, seed=1)
    twin.learn_many(X[:n_rows], Y[:n_rows])
    return np.array_equal(client.predict_proba_many(X[:200]), twin.predict_proba_many(X[:200]))


def snapshot_files(daemon):
    return sorted(daemon.state_dir.glob("snapshots/*.sdm"))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


def test_replies_scores_waiting_rows_and_a_pause_all_survive_a_kill(tmp_path):
    with ForkedDaemon(tmp_path) as daemon:
        with Plain(daemon.endpoint) as call:
            call("learn_many", X=[{"a": 1}, {"a": 2}], y=[0, 1])
            call("snapshot")
            rows = [{"a": i % 5} for i in range(99)]
            request = call.pack("predict_then_learn", X=rows, y=[0, 1, 1] * 33, proba=True)
            call.socket.send(request)
            first = call.receive()
            call("predict_many", X=rows[:2], ids=["early", "held"])
            call("label", id="held", y=1)
            call("pause")
            call("learn", x=ROW, y=0)
            before = call("stats")
        daemon.kill()
        with closing(sqlite3.connect(daemon.state_dir / "state.db")) as db, db:
            # As if the kill had come between learning the rows and storing their predictions.
            db.execute("UPDATE receipts SET result = NULL WHERE seq = ?", (first["seq"],))
        daemon.start()
        with Plain(daemon.endpoint) as call:
            call.socket.send(request)
            assert call.receive() == first
            after = call("stats")
            for key in ("rows_learned", "log_loss", "rows_held", "paused", "writes_pending"):
                assert after[key] == before[key]
            call("label", id="early", y=0)
            call("resume")
            assert call("stats")["rows_learned"] == 104


def test_a_damaged_snapshot_costs_nothing_and_two_cost_only_their_model(tmp_path):
    with ForkedDaemon(tmp_path) as daemon, Client(daemon.endpoint) as client:
        for start in (0, 500, 1000):
            client.learn_many(X[start : start + 500], Y[start : start + 500])
            client.snapshot()
        client.learn_many(X[1500:2000], Y[1500:2000])
        daemon.kill()
        flip_a_bit(snapshot_files(daemon)[-1])
        daemon.start()
        assert "damaged snapshot" in daemon.log()
        assert equals_twin(client, 2000)

        assert daemon.stop() == 0
        newest = snapshot_files(daemon)[-1]
        newest.write_bytes(newest.read_bytes()[:1000])
        daemon.start()
        assert equals_twin(client, 2000)

        other = client.for_model("other")
        other.learn_one(ROW, 1)
        daemon.kill()
        flip_a_bit(snapshot_files(daemon)[1])
        daemon.start()
        assert other.predict_one(ROW) == 1
        with pytest.raises(errors.BadModelFileError, match="roll it back"):
            client.predict_one(ROW)
        client.rollback(client.snapshots()[0]["snapshot"])
        assert equals_twin(client, 500)


def test_a_backup_taken_while_serving_restores_models_and_waiting_rows(tmp_path):
    with ForkedDaemon(tmp_path / "a") as daemon, Client(daemon.endpoint) as client:
        client.learn_many(X[:1000], Y[:1000])
        client.snapshot()
        client.learn_many(X[1000:2000], Y[1000:2000])
        client.predict_one(dict(enumerate(X[2000])), id="waiting")
        client.backup(tmp_path / "backup.tar")
        client.learn_many(X, Y)
    with tarfile.open(tmp_path / "backup.tar") as archive:
        archive.extractall(tmp_path / "b" / "state", filter="data")
    with ForkedDaemon(tmp_path / "b") as daemon, Client(daemon.endpoint) as client:
        client.label("waiting", Y[2000])
        assert equals_twin(client, 2001)


def refuses_then_recovers(daemon, fill, free, error):
    with Client(daemon.endpoint, timeout=START_SECONDS) as client:
        client.learn_many(X[:1000], Y[:1000])
        answer = client.predict_one(ROW)
        fill()
        with pytest.raises(error, match=r"disk.*full"):
            client.learn_many(X[1000:], ["a class that must leave no trace"] * 2000)
        with pytest.raises(error):
            client.snapshot()
        with pytest.raises(error) as refusal:
            client.predict_one(ROW | {"note": "x" * 200} | dict.fromkeys(range(10, 999), 1), id=1)
        assert refusal.value.prediction == answer
        assert client.predict_one(ROW) == answer
        assert client.stats()["rows_learned"] == 1000
        free()
        client.learn_many(X[1000:], Y[1000:])
        client.snapshot()
        assert equals_twin(client, 3000)


def test_a_full_disk_refuses_writes_by_name_and_recovers(tmp_path):
    (state := tmp_path / "state").mkdir()
    script = 'mount -t tmpfs -o size=32m tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", script, str(state)]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this machine does not let a user mount a small file system")
    with Daemon(tmp_path, prefix=prefix) as daemon:
        filler = Path(f"/proc/{daemon.pid}/root{state}/filler")

        def fill():
            with pytest.raises(OSError, match="No space"):
                filler.write_bytes(bytes(33 << 20))

        refuses_then_recovers(daemon, fill, filler.unlink, errors.DiskFullError)


def test_failing_writes_to_disk_are_refused_and_leave_no_trace(tmp_path):
    with ForkedDaemon(tmp_path) as daemon:

        def limit(size):
            psutil.Process(daemon.pid).rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        refusals = errors.DiskFullError, errors.StorageError
        refuses_then_recovers(daemon, lambda: limit(8192), lambda: limit(-1), refusals)
        daemon.kill()
        with daemon, Client(daemon.endpoint) as client:
            assert equals_twin(client, 3000)


def test_the_log_and_the_snapshots_stay_bounded(tmp_path):
    with (
        ForkedDaemon(tmp_path, "--snapshot-rows", 1000) as daemon,
        Client(daemon.endpoint) as client,
    ):
        for n_rows in range(1000, 9000, 1000):
            client.learn_many(X[:1000], Y[:1000])
            eventually(lambda n=n_rows: n in [s["rows_learned"] for s in client.snapshots()])
        assert daemon.stop() == 0
        assert len(snapshot_files(daemon)) <= 3  # the last two, and one if midnight has passed
        with closing(sqlite3.connect(daemon.state_dir / "state.db")) as db:
            assert db.execute("SELECT count(*) FROM log").fetchone() == (1,)


def test_a_damaged_log_is_noticed_and_a_newer_state_is_left_alone(tmp_path):
    def change(statement):
        with closing(sqlite3.connect(daemon.state_dir / "state.db")) as db, db:
            db.execute(statement)

    with ForkedDaemon(tmp_path) as daemon, Client(daemon.endpoint) as client:
        client.learn_one(ROW, 1)
        daemon.kill()
        change("UPDATE log SET checksum = checksum + 1")
        daemon.start()
        with pytest.raises(errors.BadModelFileError, match="log is damaged"):
            client.predict_one(ROW)
        client.drop_model()
        assert client.predict_one(ROW) is None
        daemon.kill()
        change("PRAGMA user_version = 1000")
        with pytest.raises(RuntimeError, match="newer sdstream"):
            daemon.start()


def test_an_emptied_database_does_not_cost_the_snapshots(tmp_path):
    with ForkedDaemon(tmp_path) as daemon, Client(daemon.endpoint) as client:
        client.learn_one(ROW, 1)
        assert daemon.stop() == 0
        (daemon.state_dir / "state.db").write_bytes(b"")
        with pytest.raises(RuntimeError, match="has snapshots but no"):
            daemon.start()
        assert sdstream.load(*snapshot_files(daemon)).rows_learned == 1


def test_every_kind_of_model_comes_back_from_a_snapshot_and_the_log(tmp_path):
    with ForkedDaemon(tmp_path, "--all-kinds") as daemon, Client(daemon.endpoint) as client:
        for kind in sdstream.KINDS:
            model = client.for_model(kind)
            model.create_model(kind)
            model.learn_many(X[:300], Y[:300])
            model.snapshot()
            model.learn_many(X[300:600], Y[300:600])
        daemon.kill()
        daemon.start()
        assert [k for k in sdstream.KINDS if not equals_twin(client.for_model(k), 600, k)] == []


def test_a_week_of_daily_snapshots_is_kept_with_the_pinned_and_the_last_two():
    hourly = [Snapshot(hour, hour, hour * 3600.0, 0, 0, hour == 200, "") for hour in range(240)]
    kept = set(hourly) - set(outdated(hourly, base=238, oldest=3 * DAY))
    assert sorted(s.id for s in kept) == [71, 95, 119, 143, 167, 191, 200, 215, 238, 239]


def test_the_snapshot_from_before_a_long_quiet_time_is_kept():
    days = [0, 30, 30.1, 30.2]
    listed = [Snapshot(n, n, day * DAY, 0, 0, False, "") for n, day in enumerate(days)]
    assert outdated(listed, base=2, oldest=23 * DAY) == [listed[1]]


def test_a_clock_that_leaps_a_year_ahead_expires_no_snapshot(tmp_path):
    daemon = ForkedDaemon(tmp_path)
    daemon.prepare = partial(leap_while, tmp_path / "leap")
    with daemon, Client(daemon.endpoint) as client:
        client.learn_one(ROW, 1)
        kept = [client.snapshot() for _ in range(2)]
        (tmp_path / "leap").touch()
        kept += [client.snapshot() for _ in range(3)]
        assert [snapshot["snapshot"] for snapshot in client.snapshots()] == kept
        assert client.snapshots()[-1]["time"] > time.time() + 300 * DAY


def leap_while(path):
    real = time.time
    time.time = lambda: real() + 365 * DAY * path.exists()
