"""What release 0.1.0 left in a state directory opens whole, even if the upgrade is killed."""

import signal
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from sdstream.inputs.batches import Coded, read_batch
from sdstream.inputs.examples import Examples
from sdstream_client import Client
from sdstream_daemon import migrations
from sdstream_daemon.storage import entries, log, store
from tests.daemon.states import EXPECTED, unpack_store_1
from tests.daemon.traps import Trapped
from tests.daemons import START_SECONDS, Plain, eventually

ROWS, LABELS = EXPECTED["rows"], EXPECTED["labels"]
# These come from the learner, which a later release may have improved.
ANSWERS = {"accuracy", "log_loss"}


def contents(state_dir):
    with closing(sqlite3.connect(state_dir / "state.db")) as db:
        return store.scalar(db, "PRAGMA user_version"), list(db.iterdump())


def at_rest(model):
    """Its figures, unless they were read while held rows were being learned."""
    first, second = model.stats(), model.stats()
    is_steady = all(first[key] == second[key] for key in first if key.startswith("rows_"))
    return is_steady and (first["paused"] or not first["writes_pending"]) and first


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    targets = ["sdstream_daemon.storage.log:put"]
    daemon = Trapped(tmp_path_factory.mktemp("upgrade"), targets=targets)
    unpack_store_1(daemon.state_dir)
    before = contents(daemon.state_dir)
    # Among the log's entries, and then with those done and the events half moved.
    for skip in (5, 13):
        daemon.set("put", "kill", skip)
        assert daemon.launch().process.wait(START_SECONDS) == -signal.SIGKILL
        assert contents(daemon.state_dir) == before
    with daemon:
        yield daemon
        assert "ERROR" not in daemon.log()


@pytest.fixture
def client(daemon):
    with Client(daemon.endpoint, timeout=START_SECONDS) as client:
        yield client


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_each_model_has_its_rows_policy_scores_and_snapshots(client, name):
    model, expected = client.for_model(name), EXPECTED["models"][name]
    stats, wanted = eventually(lambda: at_rest(model)), expected["stats"]
    assert stats["settings"].items() >= wanted["settings"].items()
    # This release may find that some held rows can be learned.
    released = stats["rows_released"] - wanted["rows_released"]
    assert released >= 0
    for key, sign in {
        "rows_learned": 1,
        "rows_scored": 1,
        "rows_released": 1,
        "rows_held": -1,
    }.items():
        stats[key] -= sign * released
    for key in wanted.keys() - ANSWERS - {"settings"}:
        assert stats[key] == wanted[key], key
    if wanted["accuracy"]:
        assert stats["accuracy"] == pytest.approx(wanted["accuracy"], abs=0.03)
    assert [[s["snapshot"], s["rows_learned"]] for s in model.snapshots()] == expected["snapshots"]
    agreed = [
        model.predict_one(row) == max(answer, key=answer.get, default=None)
        for row, answer in zip(ROWS[650:], expected["answers"], strict=True)
    ]
    assert np.mean(agreed) >= 0.9


def test_a_write_that_0_1_0_answered_gets_the_same_answer_and_is_not_learned_again(daemon, client):
    before = client.for_model("orders").stats()["rows_learned"]
    with Plain(daemon.endpoint) as call:
        call.socket.send(bytes.fromhex(EXPECTED["request"]))
        assert call.socket.recv().hex() == EXPECTED["reply"]
    assert client.for_model("orders").stats()["rows_learned"] == before


def test_waiting_rows_take_labels_a_pause_ends_and_an_old_snapshot_is_rolled_back_to(client):
    orders, waiting = client.for_model("orders"), EXPECTED["waiting"]
    assert set(orders.label_many(waiting, [LABELS[n] for n in waiting])) == {"ok"}
    orders.release()
    assert orders.stats()["rows_learned"] == 350 + 100
    orders.rollback(1)
    assert (orders.stats()["rows_learned"], orders.stats()["rows_waiting"]) == (200, 100)

    paused = client.for_model("paused")
    paused.resume()
    assert paused.stats()["rows_learned"] == 200 + 10


def test_an_upgraded_store_has_the_tables_of_a_new_one_and_a_damaged_entry_stays_so(tmp_path):
    def layout(db):
        names = db.execute("SELECT type, name FROM sqlite_master WHERE sql NOT NULL").fetchall()
        return {name: db.execute(f"PRAGMA table_info({name})").fetchall() for _, name in names}

    unpack_store_1(tmp_path)
    with closing(sqlite3.connect(tmp_path / "state.db")) as db, db:
        db.execute("UPDATE log SET lesson = x'c1' WHERE model = 4")
    with (
        closing(store.connect(tmp_path / "state.db", migrations.upgrade)) as old,
        closing(store.connect(tmp_path / "new.db", migrations.upgrade)) as new,
    ):
        assert layout(old) == layout(new)
        assert len(log.read(old, 2, 1, 9)) == 8
        with pytest.raises(Exception, match=r"entry 1 .* is damaged"):
            log.read(old, 4, 0, 1)


def test_an_entry_is_read_back_without_being_checked_again():
    too_long = "x" * 100_000
    table = read_batch([{"a": 1.5, "b": "u", "on": "2026-03-01"}, {"a": 2, "b": None, "on": None}])
    for batch in (table, [{("a", 1): too_long}, {}]):
        examples = Examples(batch, Coded.of([too_long, 1.5]), np.array([-1.0, 2.0]))
        data = entries.pack(entries.Learn(examples, asker=entries.Asker(b"c", 7, True)))
        entry = entries.unpack(data)
        assert entries.pack(entry) == data
        assert (entry.examples.labels.values, entry.asker.seq) == ([too_long, 1.5], 7)
