"""Labels joined by id are learned in the order of their events."""

import numpy as np
import pytest

import sdstream
from benchmarks.daemon import labels
from benchmarks.daemon.common import stream
from sdstream.protocol import errors
from tests.daemons import eventually

X, Y = stream(600)
ROW = {"a": 1.0}


def learned(client):
    return client.stats()["rows_learned"]


def equals_twin(client, y):
    twin = sdstream.create("sd", seed=3)
    twin.learn_many(X[: len(y)], y)
    return np.array_equal(client.predict_proba_many(X), twin.predict_proba_many(X))


def test_a_file_of_positives_is_held_until_the_negatives_come(client):
    client.predict_many(X, ids=range(600))
    positives, negatives = np.flatnonzero(Y == 1)[1:], np.flatnonzero(Y == 0)
    client.label_many(positives, Y[positives])
    stats = client.stats()
    assert (stats["rows_learned"], stats["rows_held"]) == (0, len(positives))
    assert "only one class" in stats["held_reason"]
    rest = [*negatives[::-1], Y.argmax()]
    client.label_many(rest, Y[rest])
    assert equals_twin(client, Y)


def test_labels_sent_one_at_a_time_in_any_order_are_all_learned(client):
    client.predict_many(X[:200], ids=range(200))
    for i in np.random.default_rng(0).permutation(200):
        client.label(str(i), Y[i])
    assert learned(client) == 200


def test_each_bad_id_gets_its_own_error(client):
    client.predict_many([ROW, ROW, ROW], ids=["done", "open", "old"])
    client.label("done", 1)
    with pytest.raises(errors.AlreadyLearnedError):
        client.label("done", 0)
    with pytest.raises(errors.UnknownIdError):
        client.label("never", 0)
    with pytest.raises(errors.IdConflictError) as refusal:
        client.predict_many([ROW, {"a": 2}], ids=["new", "open"])
    assert refusal.value.prediction is not None
    client.predict_one({"a": "1", "b": None}, id="open")  # the same row again
    assert client.label_many(["open", "new", "done"], [0, 0, 0]) == [
        "ok",
        "unknown_id",
        "already_learned",
    ]
    client.configure(retention=0.001)
    eventually(lambda: client.stats()["rows_expired"] == 1)
    with pytest.raises(errors.ExpiredIdError):
        client.label("old", 0)


def test_a_held_label_counts_against_one_that_differs_only_in_type(client):
    client.predict_many([ROW, ROW], ids=[1, 2])
    client.label(2, 1)
    with pytest.raises(errors.BadInputError, match="differ only in type"):
        client.learn_one(ROW, "1")
    with pytest.raises(errors.BadInputError, match="differ only in type"):
        client.label(1, "1")
    assert client.stats()["rows_waiting"] == 1


def test_rows_take_their_last_label_or_the_default_when_their_time_is_up(client):
    client.create_model(label_after="60d", default_label=0)
    client.predict_many(X, ids=range(600))
    client.label_many(range(600), np.ones(600, int))
    client.label_many(np.flatnonzero(Y == 0), Y[Y == 0])
    client.predict_many(X[:10], ids=range(600, 610))
    assert learned(client) == 0
    client.configure(label_after=0.001, default_label=0)
    eventually(lambda: learned(client) == 610)
    twin = sdstream.create("sd", seed=3)
    twin.learn_many(np.vstack([X, X[:10]]), [*Y, *[0] * 10])
    assert np.array_equal(client.predict_proba_many(X), twin.predict_proba_many(X))


def test_an_operator_can_release_held_rows(client):
    client.predict_many(X, ids=range(600))
    client.label_many(range(1, 600), [1] * 599)
    assert client.release() == learned(client) == 599


def test_a_late_label_is_scored_against_the_prediction_that_was_given(client):
    client.create_model(score=False)
    client.learn_many([ROW] * 20, ["new"] + ["old"] * 19)
    given = client.predict_proba_one(ROW, id=1)
    client.learn_many([ROW] * 500, ["new"] * 500)
    assert client.predict_one(ROW) == "new" != max(given, key=given.get)
    client.label(1, "new")
    stats = client.stats()
    assert (stats["rows_scored"], stats["accuracy"]) == (1, 0)
    assert stats["log_loss"] == pytest.approx(-np.log(given["new"]))


def test_after_a_bad_label_file_a_rollback_lets_the_rows_be_labelled_again(client):
    client.predict_many(X, ids=range(600))
    client.label_many(range(300), Y[:300])
    good = client.snapshot()
    client.label_many([*range(300, 500), *range(550, 600)], ["wrong"] * 250)
    client.pause()
    client.rollback(good)
    client.resume()
    stats = client.stats()
    assert (stats["rows_waiting"], stats["rows_held"], stats["rows_scored"]) == (300, 0, 300)
    assert set(client.label_many(range(300, 600), Y[300:])) == {"ok"}
    assert equals_twin(client, Y)


def test_a_rollback_does_not_let_go_of_the_positives_that_were_held(client):
    client.learn_many([ROW, ROW], [0, 1])
    client.predict_many(X, ids=range(600))
    positives = np.flatnonzero(Y[1:]) + 1
    client.label_many(positives, Y[positives])
    client.rollback(client.snapshot())
    client.resume()  # which waits for any release
    stats = client.stats()
    assert (stats["rows_learned"], stats["rows_held"]) == (2, len(positives))
    assert "the labels of 0 are behind" in stats["held_reason"]


def test_a_class_that_comes_through_learn_does_not_let_go_of_held_positives(client):
    client.predict_many(X, ids=range(600))
    client.label_many(range(1, 600), [1] * 599)
    client.learn_one(ROW, 0)
    client.resume()
    assert learned(client) == 1


def test_a_rollback_reaches_the_bad_labels_that_were_still_held_at_the_pause(client):
    client.predict_many(X, ids=range(600))
    good = client.snapshot()
    client.label_many(range(1, 600), ["wrong"] * 599)
    client.pause()
    client.label(0, Y[0])  # the row that all the others waited for
    assert "paused" in client.stats()["held_reason"]
    client.rollback(good)
    assert set(client.label_many(range(1, 600), Y[1:])) == {"ok"}
    client.resume()
    assert equals_twin(client, Y)


@pytest.mark.parametrize("discard", [False, True])
def test_undoing_a_bad_label_file_brings_back_the_labels_that_it_replaced(client, discard):
    client.create_model(label_after="60d", default_label=0)
    client.predict_many(X, ids=range(600))
    positives = np.flatnonzero(Y)
    client.label_many(positives, 1 - Y[positives])
    client.label_many(positives, Y[positives])  # a correction, which must stand
    good = client.snapshot()
    if discard:
        client.pause()
    for _ in range(2):
        client.label_many(range(600), ["wrong"] * 600, w=[2] * 600)
    if discard:
        client.resume(discard=True)
    else:
        client.release()
        client.rollback(good)
    assert client.stats()["rows_held"] == len(positives)
    client.configure(label_after=0.001, default_label=0)
    eventually(lambda: learned(client) == 600)
    assert equals_twin(client, Y)


@pytest.mark.parametrize("default_label", [None, 0])
def test_rows_whose_time_is_up_can_be_labelled_again_after_a_rollback(client, default_label):
    client.predict_many(X, ids=range(600))
    good = client.snapshot()
    client.label_many(range(600), 1 - Y)
    client.pause()
    client.configure(label_after=0.001, default_label=default_label)
    client.rollback(good)
    assert client.label_many(range(300), Y[:300]) == ["ok"] * 300
    assert client.label_many(range(300, 600), Y[300:]) == ["ok"] * 300
    client.resume()
    assert equals_twin(client, Y)


@pytest.mark.parametrize("schedule", [(1, 1, 7), (1, 12, 7)])
def test_labels_grouped_by_class_score_like_labels_in_order(client, schedule):
    X, _ = stream(24_000)
    y = (np.random.default_rng(1).random(len(X)) < 0.4 * X[:, 0] ** 5).astype(int)
    auc, mean = labels.score(y, labels.served(client, X, y, 600, schedule))
    best_auc, best_mean = labels.score(y, labels.in_order(X, y))
    assert auc > best_auc - 0.02
    assert mean == pytest.approx(best_mean, rel=0.2)
