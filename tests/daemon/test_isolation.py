"""A model that is slow or fails holds up no other, and either recovers or says that it cannot."""

import numpy as np
import pytest

import sdstream
from sdstream.protocol import errors
from sdstream_client import Client
from tests.daemon.measures import stream
from tests.daemon.traps import Trapped
from tests.daemons import START_SECONDS, Plain, eventually

X, Y = stream(600)
ROW = dict(enumerate(X[0].tolist()))
SD = "sdstream.sd.classifier:SDClassifier"
SLOW = {
    "strongest_rules": ("rules", {}),
    "feature_importances": ("importances", {}),
    "explain_one": ("explain", {"x": ROW}),
    "learn_examples": ("learn", {"x": ROW, "y": 1}),
    "describe": ("stats", {}),
    "freeze": ("export", {}),
    "erase": ("erase", {"feature": 0, "values": [0.5]}),
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    targets = [f"{SD}.{name}" for name in [*SLOW, "_learn_examples"]]
    targets += ["sdstream.persistence.modelfile:save", "sdstream:load"]
    with Trapped(tmp_path_factory.mktemp("isolation"), targets=targets) as daemon:
        yield daemon
        assert "private-value" not in daemon.log()


@pytest.fixture
def client(daemon, request):
    with Client(daemon.endpoint, request.node.name[-100:], timeout=START_SECONDS) as client:
        client.learn_many(X[:200], Y[:200])
        yield client


def equals_twin(client, n_rows):
    twin = sdstream.create("sd", seed=1)
    twin.learn_many(X[:n_rows], Y[:n_rows])
    return np.array_equal(client.predict_proba_many(X), twin.predict_proba_many(X))


@pytest.mark.parametrize("method", [*SLOW, "load"])
def test_another_model_answers_while_one_is_stuck(daemon, client, method):
    op, fields = SLOW.get(method, ("rollback", {"snapshot": client.snapshot()}))
    other = client.for_model("other")
    other.learn_one(ROW, 1)
    with Plain(daemon.endpoint, model=client.model) as call:
        with daemon.holding(method):
            call.send(op, **fields)
            daemon.wait_for(method)
            call.send("predict", x=ROW)  # which may have to wait, but not on the event loop
            assert other.predict_one(ROW) == other.predict_one(ROW, id=method) == 1
            assert client.models()
        assert [call.receive().get("error") for _ in range(2)] == [None, None]


def test_models_that_are_stuck_in_long_batches_do_not_keep_others_from_theirs(daemon, client):
    rows = [dict(enumerate(row)) for row in X.tolist()]
    with Plain(daemon.endpoint) as call:
        with daemon.holding("learn_examples"):
            for number in range(4):
                call.send("learn_many", model=f"stuck-{number}", X=rows, y=Y.tolist())
            daemon.wait_for("learn_examples")
            assert len(client.predict_many(np.tile(X, (10, 1)))) == 6000
        assert [call.receive()["result"] for _ in range(4)] == [{"rows": 600}] * 4


def test_a_model_answers_with_ids_while_it_is_being_saved(daemon, client):
    with Plain(daemon.endpoint, model=client.model) as call:
        with daemon.holding("save"):
            call.send("snapshot")
            daemon.wait_for("save")
            call.send("learn", x=ROW, y=1)
            assert client.predict_one(ROW, id=1) == client.predict_one(ROW)
        assert [call.receive().get("error") for _ in range(2)] == [None, None]
    assert [s["rows_learned"] for s in client.snapshots()] == [200]


def test_a_model_that_runs_out_of_memory_once_is_rebuilt_and_the_write_gets_its_answer(
    daemon, client
):
    client.snapshot()
    client.learn_many(X[200:300], Y[200:300])
    daemon.set("_learn_examples", "fail once")
    answers = client.predict_then_learn_many(X[300:], Y[300:])
    daemon.wait_for("_learn_examples")
    assert list(answers) == list(sdstream.create("sd", seed=1).predict_then_learn_many(X, Y))[300:]
    assert equals_twin(client, 600)
    assert (client.stats()["damaged"], client.stats()["rows_scored"]) == (False, 600)


def test_a_model_that_goes_on_failing_says_so_and_has_lost_nothing(daemon, client):
    daemon.set("_learn_examples", "fail")
    client.learn_many(X[200:], Y[200:])  # stored, so not an error
    daemon.clear("_learn_examples")
    assert client.stats()["damaged"]
    with pytest.raises(errors.BadModelFileError, match=r"damaged.*MemoryError"):
        client.learn_one(ROW, 1)
    assert daemon.stop() == 0
    daemon.start()
    assert equals_twin(client, 600)


def test_a_dropped_model_leaves_no_rows_and_its_name_starts_afresh(daemon, client):
    client.predict_many(np.tile(X, (5, 1)), ids=range(3000))
    client.drop_model()
    client.predict_one({"a": 1}, id=7)
    assert client.stats()["rows_waiting"] == 1
    eventually(lambda: not daemon.query("SELECT * FROM dropped"))
    assert daemon.query("SELECT count(*) FROM events")[0][0] < 100
    assert not daemon.query("SELECT 1 FROM log WHERE model NOT IN (SELECT id FROM models)")
