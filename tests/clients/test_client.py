import datetime as dt
import os
import pickle
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest

import sdstream
from sdstream import InputError, LimitError, SDClassifier
from sdstream.protocol import errors, limits
from sdstream_client import Client
from tests.clients.helpers import rows_of, stream


def mixed_frame(n_rows):
    X, y = stream(n_rows)
    return pd.DataFrame(
        {
            "amount": np.where(X[:, 2] < 0.1, np.nan, X[:, 0]),
            "shop": [f"shop {int(v * 40)}" for v in X[:, 1]],
            "when": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(n_rows), "h"),
        },
        index=np.arange(n_rows)[::-1],
    ), pd.Series(y)


def test_rows_one_at_a_time_get_the_answers_of_a_model_in_the_process(client):
    local = SDClassifier(seed=1)
    client.create_model()
    for i, (x, y) in enumerate(zip(rows_of(stream(400)[0]), stream(400)[1], strict=True)):
        x |= {("pair", i % 3): "red", "day": dt.date(2020, 1, 1 + i % 28), "gap": None}
        assert client.predict_proba_one(x) == local.predict_proba_one(x)
        assert client.predict_one(x) == local.predict_one(x)
        client.learn_one(x, y, w=1 + i % 2)
        local.learn_one(x, y, w=1 + i % 2)
    assert client.explain_one(x) == local.explain_one(x)
    assert client.feature_importances() == local.feature_importances()
    assert client.strongest_rules(3) == local.strongest_rules(3) != []


def test_a_frame_of_many_chunks_gets_the_answers_of_a_model_in_the_process(client):
    X, y = mixed_frame(25_000)
    y[24_000:24_500] = "late"
    w = 1.0 + np.arange(len(X)) % 3
    local = SDClassifier(seed=1)
    pd.testing.assert_series_equal(
        client.predict_then_learn_many(X, y, w), local.predict_then_learn_many(X, y, w)
    )
    pd.testing.assert_frame_equal(
        client.predict_proba_many(X), local.predict_proba_many(X), check_exact=True
    )
    assert client.classes() == local.classes


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        lambda X: pl.DataFrame(X, schema=list("abcd")),
        lambda X: [{j: v for j, v in x.items() if v > 0.2} for x in rows_of(X)],
        lambda X: X[:0],
    ],
    ids=["array", "polars", "sparse rows", "empty"],
)
def test_every_form_of_batch_comes_back_as_it_would_in_the_process(client, form):
    X, y = stream(300)
    X = form(X)
    local = SDClassifier(seed=1)
    client.create_model()
    for model in (client, local):
        model.learn_many(X, y[: len(X)])
    for method in ("predict_many", "predict_proba_many"):
        theirs, ours = getattr(client, method)(X), getattr(local, method)(X)
        assert type(theirs) is type(ours)
        np.testing.assert_array_equal(theirs, ours)


@pytest.mark.parametrize("fault", ["value", "label", "weight", "clash", "size"])
def test_a_fault_in_the_last_row_of_a_split_batch_changes_nothing(client, fault):
    client.learn_one({"a": 1}, 7)
    n = 2 * limits.MAX_BATCH_ROWS + 1
    X, y, w = [{"a": 1.0}] * n, ["x"] * n, [1] * n
    match fault:
        case "value":
            X[-1] = {"a": object()}
        case "label":
            y[-1] = 0.5
        case "weight":
            w[-1] = -1
        case "clash":
            y[-1] = "7"
        case "size":
            X[-1] = {f"{j:01000}": 1 for j in range(5000)}
    with pytest.raises(InputError):
        client.learn_many(X, y, w)
    assert client.stats()["rows_learned"] == 1


def test_rows_that_are_too_many_bytes_for_one_message_are_split_by_size(client):
    ids = [f"{i:0250}" for i in range(20_000)]
    X = [{"note": f"{i:0200}x"} for i in range(len(ids))]
    assert len(client.predict_many(X, ids=ids)) == len(ids)
    assert client.label_many(ids[-2:], [True, False]) == ["ok", "ok"]


def test_a_row_too_large_for_any_message_is_refused_by_name_and_the_client_goes_on(client):
    with pytest.raises(LimitError, match="message_bytes"):
        client.learn_one({f"{j:01000}": 1 for j in range(5000)}, True)
    client.learn_one({"a": 1}, True)
    assert client.stats()["rows_learned"] == 1


def test_a_batch_that_the_daemon_refuses_midway_says_how_many_rows_were_acknowledged(client):
    X, _ = stream(40_000)
    client.predict_one({"other": 1}, id=25_100)
    with pytest.raises(errors.IdConflictError, match="of 40,000 rows were acknowledged") as caught:
        client.predict_many(X, ids=range(len(X)))
    done = caught.value.acknowledged
    assert 0 < done <= 25_100 and caught.value.in_doubt == 0
    assert client.label_many([done - 1, done, 39_999], [1, 1, 1]) == ["ok", *["unknown_id"] * 2]


def test_one_id_for_two_rows_of_a_batch_is_refused_before_any_is_sent(client):
    X, _ = stream(30_000)
    with pytest.raises(errors.IdConflictError, match="rows 5 and 29999"):
        client.predict_many(X, ids=pd.Series([*range(len(X) - 1), 5]))
    assert client.model not in [model["name"] for model in client.models()]


def test_a_prediction_that_cannot_be_kept_comes_with_the_error(client):
    X, y = stream(15_000)
    client.learn_many(X[:200], y[:200])
    client.predict_one({"other": 1}, id=0)
    with pytest.raises(errors.IdConflictError) as one:
        client.predict_proba_one({0: 0.5}, id=0)
    with pytest.raises(errors.IdConflictError) as many:
        client.predict_many(X, ids=range(len(X)))
    assert one.value.prediction == client.predict_proba_one({0: 0.5})
    np.testing.assert_array_equal(many.value.prediction, client.predict_many(X))


def test_a_batch_repeated_under_its_name_is_learned_once(client, served):
    X, y = stream(22_000)
    client.learn_many(X, y, once="monday")
    Client(served.endpoint, client.model).learn_many(X, y, once="monday")
    client.learn_many(X[:10], y[:10], once="tuesday")
    assert client.stats()["rows_learned"] == 22_010


def test_neighbours_are_those_of_the_rule_in_the_process(client):
    client.create_model("knn")
    local = sdstream.create("knn")
    rows = [{("a", 1): i, "b": "xy"[i % 2], "c": dt.date(2020, 1, 1 + i)} for i in range(20)]
    for model in (client, local):
        model.learn_many(rows, [i > 9 for i in range(20)])
    found = [vars(near) for near in client.neighbours(rows[7], top=3)]
    assert found and found == [vars(near) for near in local.neighbours(rows[7], top=3)]


def test_late_labels_are_joined_by_id(client):
    client.create_model(retention=dt.timedelta(days=3))
    assert client.predict_one({"a": 1}, id="first") is None
    assert client.predict_proba_one({"a": 2}, id=2) == {}
    client.label("2", True)
    assert client.label_many(["first", 2, 3], [False] * 3) == ["ok", "ok", "unknown_id"]
    assert (client.stats()["rows_learned"], client.release()) == (2, 0)
    with pytest.raises(errors.UnknownIdError):
        client.label(3, True)


def test_a_model_can_be_paused_rolled_back_moved_and_dropped(client, tmp_path):
    X, y = stream(300)
    client.create_model("sd", {"size": "small"})
    client.configure(label_after="60d", default_label="low")
    client.learn_many(X, y)
    before, snapshot = client.predict_proba_many(X), client.snapshot()
    assert snapshot in [kept["snapshot"] for kept in client.snapshots()]
    client.pause()
    client.learn_many(X, y[::-1])
    client.resume()
    assert (client.predict_proba_many(X) != before).any()
    client.rollback(snapshot)
    client.export_model(tmp_path / "model")
    client.drop_model()
    with pytest.raises(errors.UnknownModelError, match="default"):
        client.predict_one({})
    twin = client.for_model(f"{client.model}-twin")
    twin.import_model(tmp_path / "model")
    for model in (twin, sdstream.load(tmp_path / "model")):
        np.testing.assert_array_equal(model.predict_proba_many(X), before)
    with pytest.raises(errors.BadModelFileError):
        twin.import_model(b"not a model" * 200_000, replace=True)
    with pytest.raises(InputError, match="retension"):
        twin.configure(retension="1d")


def test_a_backup_is_an_archive_that_only_its_owner_can_read(client, tmp_path):
    client.backup(tmp_path / "state.tar")
    assert [path.name for path in tmp_path.iterdir()] == ["state.tar"]
    assert (tmp_path / "state.tar").stat().st_mode & 0o077 == 0
    with tarfile.open(tmp_path / "state.tar") as archive:
        assert archive.getnames()


def test_any_operation_can_be_called_by_name(client):
    assert client.call("learn", x={"a": 1}, y=1) == {"rows": 1}
    assert client.hello()["limits"].items() >= limits.LIMITS.items()


def test_threads_that_share_a_client_each_get_their_own_answers(client):
    def work(number):
        mine = client.for_model(f"{client.model}-{number}")
        for i in range(40):
            client.learn_one({"a": i}, number)
            mine.learn_one({"a": i}, number)
            assert mine.predict_one({"a": i}) == number

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    assert client.stats()["rows_learned"] == 320


def test_a_pickled_client_reaches_the_same_model(client):
    client.learn_one({"a": 1}, "here")
    assert pickle.loads(pickle.dumps(client)).predict_one({"a": 1}) == "here"


FORKS = """
import os, sys
from sdstream_client import Client

client = Client(*sys.argv[1:], timeout=60)
client.learn_one({"a": 0}, 0)
children = []
for _ in range(3):
    if not (child := os.fork()):
        children = []
        break
    children.append(child)
for i in range(20):
    client.learn_one({"a": i}, 1)
assert all(os.waitpid(child, 0)[1] == 0 for child in children)
client.learn_one({"a": 0}, 0)
assert not {"numba", "river"} & sys.modules.keys()
"""


def test_forked_children_go_on_with_the_client_and_all_exit_without_numba(client, served):
    script = [sys.executable, "-c", FORKS, served.endpoint, client.model]
    subprocess.run(script, check=True, timeout=120)
    assert client.stats()["rows_learned"] == 1 + 4 * 21


def test_clients_that_are_dropped_leave_no_descriptors_open(served):
    before = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    for _ in range(200):
        Client(served.endpoint).hello()
    assert len(os.listdir("/proc/self/fd")) < before + 100  # noqa: PTH208
