import copy
import gc
import itertools
import pickle

import pytest
from river import checks, datasets, evaluate, metrics, preprocessing

from sdstream import SDClassifier
from sdstream.protocol import errors
from sdstream_client import RemoteClassifier

CHECKED_ROWS = 20


def names(client):
    gc.collect()
    return {model["name"] for model in client.models()}


def test_it_passes_every_check_of_river_and_leaves_no_model_behind(served, client):
    before = names(client)
    assert not RemoteClassifier()._unit_test_skips()
    for check in checks.yield_checks(RemoteClassifier()):
        # river gives each check up to 2,000 rows, and here every row waits for the disk.
        rows = getattr(check, "keywords", {}).get("dataset")
        fewer = {} if rows is None else {"dataset": itertools.islice(rows, CHECKED_ROWS)}
        check(RemoteClassifier(served.endpoint, timeout=120), **fewer)
    assert names(client) == before


def test_in_a_pipeline_with_late_labels_it_scores_as_the_local_model_does(served, client):
    def score(model):
        pipeline = preprocessing.StandardScaler() | model
        rows = datasets.Phishing().take(400)
        return evaluate.progressive_val_score(rows, pipeline, metrics.LogLoss(), delay=20).get()

    remote = RemoteClassifier(served.endpoint, client.model, settings={"size": "small", "seed": 5})
    assert score(remote) == score(SDClassifier(size="small", seed=5))


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_an_unnamed_model_takes_it_along_and_then_goes_its_own_way(served, twin_of):
    model = RemoteClassifier(served.endpoint)
    model.learn_one({"a": 1}, "first")
    twin = twin_of(model)
    assert model.clone().predict_one({"a": 1}) is None
    model.learn_one({"a": 2}, "second")
    del model
    assert twin.predict_proba_one({"a": 2}) == {"first": 1.0}


def test_a_named_model_is_shared_outlives_its_estimators_and_is_not_made_by_predicting(
    served, client
):
    model = RemoteClassifier(served.endpoint, client.model)
    assert list(model.predict_many([{"a": 1}])) == [None]
    assert client.model not in names(client)
    model.clone().learn_one({"a": 1}, "shared")
    assert client.model in names(client)
    model.learn_one({"a": 1}, "shared")
    assert client.stats()["rows_learned"] == 2
    client.drop_model()
    with pytest.raises(errors.UnknownModelError):
        model.predict_one({"a": 1})


def test_an_event_can_be_labelled_looked_up_and_erased(served):
    model = RemoteClassifier(served.endpoint, settings={"entities": ["card"]}, timeout=120)
    assert model.predict_one({"card": "c1"}, id=1) is None
    assert [event["id"] for event in model.review()] == ["1"]
    model.label(1, "ok")
    assert model.lookup(1)["labels"][0]["label"] == "ok"
    assert model.erase("card", ["c1"])["events"] == 1
