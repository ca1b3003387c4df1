"""Policies, reasons, the record of decisions and the shape of batches, through the clients."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

from sdstream import InputError, SDClassifier
from sdstream_client import Client, RemoteClassifier, errors
from tests.clients.helpers import rows_of, stream
from tests.daemons import ForkedDaemon

POLICY = ("retention", "label_after", "default_label", "default_label_from", "score")


def policy(client):
    stats = client.stats()
    return [stats[name] for name in POLICY]


def test_configure_changes_only_what_it_is_given_and_none_unsets(client):
    day = 86_400
    client.create_model(retention="400d", label_after=dt.timedelta(60), default_label=False)
    client.configure(score=False)
    assert policy(client) == [400 * day, 60 * day, False, None, False]
    client.configure(default_label_from="prediction", score=None)
    assert policy(client) == [400 * day, 60 * day, None, "prediction", True]
    with pytest.raises(InputError, match="needs label_after"):
        client.configure(label_after=None)
    client.configure(label_after=None, default_label_from=None)
    assert policy(client) == [400 * day, None, None, None, True]
    with pytest.raises(InputError, match="default_label_from"):
        client.configure(default_label_from="guess")


def test_serve_reads_a_default_label_as_models_does_and_passes_on_the_columns(tmp_path):
    flags = "--label-after", "1d", "--default-label", "FALSE", "--time", "at"
    with ForkedDaemon(tmp_path, *flags, env={"SDSTREAM_ENTITIES": "card id,shop"}) as daemon:
        stats = Client(daemon.endpoint).stats()
    assert stats["default_label"] is False
    assert (stats["settings"]["entities"], stats["settings"]["time"]) == (["card id", "shop"], "at")


def test_classes_and_columns_are_sorted_even_if_a_class_first_comes_in_a_late_chunk(client):
    X, y = stream(9_000)
    y = np.where(y == "high", 9, 5)
    y[0], y[-50:] = 9, 7
    client.predict_then_learn_many(X, y)
    assert client.classes() == list(client.predict_proba_one({0: 1})) == [5, 7, 9]
    assert client.predict_batch(X)[0] == list(client.predict_proba_many(pd.DataFrame(X[:3])))


@pytest.mark.parametrize("ids", [None, range(200)])
def test_batches_of_the_wrong_columns_are_refused_as_in_the_process(served, client, ids):
    X, y = stream(200)
    frame, of_arrays = pd.DataFrame(X, columns=list("abcd")), client.for_model(f"{client.model}-2")
    client.learn_many(frame, y)
    of_arrays.learn_many(X, y)
    renamed, narrow = frame.add_prefix("new "), X[:, :3]
    cases = [(client, X), (client, renamed), (of_arrays, narrow), (of_arrays, csr_array(narrow))]
    for model, wrong in cases:
        with pytest.raises(InputError):
            model.predict_many(wrong, ids=ids)
        with pytest.raises(InputError):
            model.learn_many(wrong, y)
        with pytest.raises(InputError):
            RemoteClassifier(served.endpoint, model.model).predict_proba_many(wrong)
    assert len(client.predict_many([{"unseen": 1}, {"words": 1}])) == 2
    assert (client.stats()["rows_learned"], client.stats()["rows_waiting"]) == (200, 0)


def test_every_prediction_can_give_the_reasons_of_a_model_in_the_process(served, client):
    X, y = stream(9_000)
    local, [x] = SDClassifier(seed=1), rows_of(X[:1])
    for model in (client, local):
        model.learn_many(X[:900], y[:900])
    reasons = local.reasons_one(x, 2)
    assert len(reasons) == 2 and client.reasons_one(x, 2) == reasons
    assert RemoteClassifier(served.endpoint, client.model).reasons_one(x, 2) == reasons
    assert client.predict_one(x, reasons=2) == (local.predict_one(x), reasons)
    assert client.predict_proba_one(x, id="a", reasons=2) == (local.predict_proba_one(x), reasons)
    expected = local.reasons_many(X, 2)
    assert client.reasons_many(X, 2) == client.predict_many(X, reasons=2)[1] == expected
    assert client.predict_batch(X[:9], ids=range(9), reasons=2)[2] == expected[:9]


def test_an_event_is_on_record_with_its_history_until_it_is_erased(client):
    client.create_model(settings={"entities": ("card",), "time": "at", "label_delay": "1h"})
    past = [{"card": f"c{i % 9}", "at": 600 * i, ("sum", 1): i % 50} for i in range(300)]
    client.learn_many(past, [i % 50 > 40 for i in range(300)])
    x = {"card": "c3", "at": 600 * 300, ("sum", 1): 48}
    proba = client.predict_proba_one(x, id=17)
    assert [event["id"] for event in client.review(by="doubt")] == ["17"]
    assert client.label_many([17, 18], [False, False]) == ["ok", "unknown_id"]
    assert client.label_many([17], [True]).corrected == 1
    event = client.lookup(17)
    assert event["proba"] == proba and event["x"].items() > x.items() and event["reasons"]
    assert [given["label"] for given in event["labels"]] == [False, True]
    assert client.erase("card", "c3")["events"] == 1
    with pytest.raises(errors.UnknownIdError):
        client.lookup(17)
