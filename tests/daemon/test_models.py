"""Many named models, managed and watched while the daemon serves."""

import asyncio
import re
import threading
import urllib.request

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import sdstream
from sdstream.protocol import errors
from sdstream_client import Client, access
from sdstream_daemon.models.replay import Replayer
from tests.daemon import crowd
from tests.daemon.measures import MB, learned_rows, stream, waiting_rows
from tests.daemons import ForkedDaemon, Refused

X, Y = stream(1200)


def twin_of(*parts, kind="sd", **settings):
    twin = sdstream.create(kind, **{"seed": 3} | settings)
    for rows in parts:
        twin.learn_many(X[rows], Y[rows])
    return twin


def same(client, twin):
    return np.array_equal(client.predict_proba_many(X), twin.predict_proba_many(X))


def test_a_model_has_its_own_kind_and_settings_and_can_be_dropped(client):
    with pytest.raises(errors.BadInputError, match="no setting 'kk'"):
        client.create_model("knn", {"kk": 3})
    client.create_model("knn", {"k": 3})
    with pytest.raises(errors.ModelExistsError):
        client.create_model()
    client.learn_many(X, Y)
    assert same(client, twin_of(slice(None), kind="knn", k=3))
    assert {m["name"]: m["kind"] for m in client.models()}[client.model] == "knn"
    nearest = client.call("neighbours", x=dict(enumerate(X[7])), top=1)["neighbours"][0]
    assert (nearest["row_number"], nearest["y"], len(nearest["x"])) == (7, Y[7], 10)
    with pytest.raises(errors.UnsupportedError):
        client.strongest_rules()
    client.drop_model()
    assert client.model not in [model["name"] for model in client.models()]
    client.learn_one({"a": 1}, "again")
    assert client.stats()["classes"] == ["again"]


def test_a_client_waits_out_a_create_that_takes_as_long_as_a_compile(shared, client, monkeypatch):
    process = psutil.Process(shared.pid)
    with Client(shared.endpoint, client.model) as hasty:
        hasty.hello()
        monkeypatch.setattr(access, "TIMEOUT", 0.1)
        process.suspend()
        threading.Timer(0.6, process.resume).start()
        hasty.create_model("knn")
    assert client.stats()["kind"] == "knn"


def test_many_creates_of_a_new_kind_take_one_thread_to_compile_it(monkeypatch):
    async def warm_up_together():
        replayer = Replayer(None, None, scores=False)
        await asyncio.gather(*(replayer.warm_up("knn") for _ in range(50)))

    compiled = []
    monkeypatch.setattr(sdstream, "warm_up", compiled.append)
    asyncio.run(warm_up_together())
    assert compiled == ["knn"]


def test_a_name_is_never_used_as_a_path(shared, client):
    odd = client.for_model("../../escape'; DROP TABLE models; --")
    odd.learn_one({"a": 1}, 1)
    odd.snapshot()
    assert not list(shared.folder.parent.rglob("*escape*"))


def test_an_imported_model_goes_on_learning_and_keeps_the_waiting_rows(client):
    client.predict_many(X[600:], ids=range(600))
    file = twin_of(slice(600), seed=9).to_bytes()
    with pytest.raises(errors.ModelExistsError):
        client.import_model(file)
    with pytest.raises(errors.BadModelFileError):
        client.import_model(file[:-1], replace=True)
    client.import_model(file, replace=True)
    client.label_many(range(600), Y[600:])
    assert same(client, twin_of(slice(None), seed=9))
    assert same(client, sdstream.loads(client.export_model()))


@pytest.mark.parametrize("discard", [False, True])
def test_writes_during_a_pause_outlast_a_rollback_unless_discarded(client, discard):
    client.learn_many(X[:300], Y[:300])
    good = client.snapshot()
    client.learn_many(X[300:600], 1 - Y[300:600])
    client.pause()
    frozen = client.predict_many(X[600:900])
    assert list(client.predict_then_learn_many(X[600:900], Y[600:900])) == list(frozen)
    with pytest.raises(errors.UnknownSnapshotError):
        client.rollback(good + 10**6)
    client.rollback(good)
    assert same(client, twin_of(slice(300)))
    client.resume(discard=discard)
    client.learn_many(X[900:], Y[900:])
    assert same(client, twin_of(slice(300), slice(900 if discard else 600, None)))


@pytest.mark.parametrize("slip", ["rollback", "import"])
def test_a_rollback_or_an_import_made_by_mistake_can_be_undone(client, slip):
    client.learn_many(X[:300], Y[:300])
    first = client.snapshot()
    client.learn_many(X[300:600], Y[300:600])
    client.snapshot()
    client.learn_many(X[600:], Y[600:])
    if slip == "rollback":
        client.rollback(first)
    else:
        client.import_model(twin_of(slice(300)).to_bytes(), replace=True)
    kept = {snapshot["rows_learned"]: snapshot["snapshot"] for snapshot in client.snapshots()}
    assert kept.keys() == {300, 600, 1200}
    client.rollback(kept[1200])
    assert same(client, twin_of(slice(None)))


def test_a_snapshot_is_not_overtaken_by_a_write_sent_after_it(call):
    for op in ("learn", "snapshot", "learn"):
        call.send(op, x={"a": 1}, y=1)
    assert all("result" in call.receive() for _ in range(3))
    assert call("snapshots")["snapshots"][0]["rows_learned"] == 1


def test_writes_sent_together_keep_their_order_around_a_pause_and_a_bad_one_fails_alone(
    client, call
):
    def send(numbers):
        for i in numbers:
            call.send("learn", x=dict(enumerate(X[i].tolist())), y=int(Y[i]))

    call("learn", x=dict(enumerate(X[0].tolist())), y=int(Y[0]))
    send(range(1, 30))
    call.send("learn", x={0: 0.5}, y="0")  # which cannot be a class beside 0
    call.send("pause")
    send(range(30, 60))
    replies = [call.receive() for _ in range(61)]
    assert [r["error"]["code"] for r in replies if "error" in r] == ["bad_input"]
    assert same(client, twin_of(slice(30)))
    client.resume()
    assert same(client, twin_of(slice(60)))


def test_configure_changes_only_what_it_is_given(client):
    client.create_model(retention="400d", label_after="60d", default_label=0)
    client.configure(score=False)
    stats = client.stats()
    kept = stats["retention"], stats["label_after"], stats["default_label"], stats["score"]
    assert kept == (400 * 86_400, 60 * 86_400, 0, False)


def test_a_named_batch_is_learned_again_only_if_a_rollback_took_it_back(client):
    client.create_model()
    empty = client.snapshot()
    for _ in range(2):
        client.learn_many(X, Y, once="march")
    client.rollback(empty)
    whole = next(s["snapshot"] for s in client.snapshots() if s["rows_learned"] == len(X))
    client.learn_many(X, Y, once="march")
    assert same(client, twin_of(slice(None)))
    client.rollback(whole)
    client.learn_many(X, Y, once="march")
    assert same(client, twin_of(slice(None)))


def test_a_label_that_the_model_would_refuse_is_refused_even_at_weight_zero(call):
    call("learn", x={"a": 1}, y=1)
    call("pause")
    with pytest.raises(Refused, match=r"bad_input.*differ only in type"):
        call("learn_many", X=[{"a": 1}, {"a": 2}], y=[1, "1"], w=[1, 0])
    call("learn_many", X=[{"a": 1}, {"a": 2}], y=[1, 2], w=[1, 0])
    call("learn", x={"a": 3}, y="2")
    call("resume")
    stats = call("stats")
    assert (stats["rows_learned"], stats["rows_skipped"], stats["classes"]) == (3, 0, [1, "2"])


def test_stats_score_each_row_before_it_is_learned(client):
    client.learn_many(X, Y)
    stats = client.stats()
    answers = sdstream.create("sd", seed=3).predict_then_learn_many(X, Y)
    assert stats["accuracy"] == pytest.approx(np.mean(answers[1:] == Y[1:]))
    assert stats["repeat_last_accuracy"] == pytest.approx(np.mean(Y[1:] == Y[:-1]))
    assert stats["roc_auc"] > 0.8
    assert min(stats["rectangles_grown"], stats["memory_bytes"]) > 0
    timing = stats["daemon"]["operations"]["learn_many"]
    assert 0 < timing["latency_seconds"]["p50"] <= timing["latency_seconds"]["p99"]


def test_prometheus_gets_the_same_figures_on_loopback_and_names_stay_text(shared, client):
    model = client.for_model('a"} 1 \\ b')
    model.learn_many(X, np.where(Y, 'say "yes"\n', "no"))
    url = re.search(r"http://127\.0\.0\.1:\d+/metrics", shared.log())[0]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        families = text_string_to_metric_families(response.read().decode())
        values = {
            (sample.name, *sorted(sample.labels.values())): sample.value
            for family in families
            for sample in family.samples
        }
    assert values["sdstream_model_accuracy", model.model] == model.stats()["accuracy"]
    assert values["sdstream_class_rows", model.model, 'say "yes"\n'] == Y[1:].sum()


def test_the_log_holds_no_feature_values(shared, client, call):
    client.predict_one({"card": "private-value"}, id=1)
    client.label(1, 0)
    client.snapshot()
    call.send("learn", x={"card": 1}, y=["private-value"])
    assert "private-value" in call.receive()["error"]["message"]
    assert "private-value" not in shared.log()


def test_a_crowd_is_served_beside_a_client_that_floods_and_one_that_never_reads(tmp_path):
    figures = crowd.run(tmp_path, rounds=15)
    assert (len(figures["latencies"]), figures["refused"]) == (15 * 198, 0)
    assert figures["peak"] < figures["before"] + 400 * MB


def test_predictions_are_answered_in_the_middle_of_a_batch(call):
    X, y = stream(10_000)
    call("learn", x=dict(enumerate(X[0].tolist())), y=0)
    call.send(
        "learn_many",
        X={"rows": len(X), "names": [*range(10)], "numbers": X.tobytes()},
        y=y.tolist(),
    )
    seen = set()
    while 10_001 not in seen:
        call.send("models")
        while "models" not in (result := call.receive())["result"]:
            assert result["result"] == {"rows": 10_000}
        seen |= {
            m["rows_learned"]
            for m in result["result"]["models"]
            if m["name"] == call.envelope["model"]
        }
    assert seen - {1, 10_001}


def test_neither_learned_nor_waiting_rows_grow_the_memory(tmp_path):
    with ForkedDaemon(tmp_path, "--set", "size=small") as daemon:
        for trial, n_rows in ((learned_rows, 200_000), (waiting_rows, 30_000)):
            sizes, _ = trial(daemon, 3, n_rows)
            assert sizes[-1] < sizes[0] + 30 * MB
