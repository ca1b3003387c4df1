"""Labels joined by id are learned in the order of their events."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import sdstream
from sdstream.inputs.batches import Coded
from sdstream.protocol import errors
from sdstream.protocol.policy import DAY
from tests.daemon.measures import stream
from tests.daemons import eventually
from tests.labels import schedules

X, Y = stream(600)
ROW = {"a": 1.0}


def learned(client):
    return client.stats()["rows_learned"]


def equals_twin(client, y, rows=X):
    """Whether the model is one that answered all the rows first, and then learned them in order."""
    twin = sdstream.create("sd", seed=3)
    twin.learn_many(twin.observe_many(rows)[: len(y)], y)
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


def test_a_shuffled_batch_of_labels_is_learned_in_the_order_of_its_events(client):
    client.predict_many(X, ids=range(600))
    shuffled = np.random.default_rng(0).permutation(600)
    client.label_many(shuffled, Y[shuffled])
    assert equals_twin(client, Y)


def test_each_bad_id_gets_its_own_error(client):
    client.predict_many([ROW, ROW, ROW], ids=["done", "open", "old"])
    client.label("done", 1)
    with pytest.raises(errors.UnknownIdError):
        client.label("never", 0)
    with pytest.raises(errors.IdConflictError) as refusal:
        client.predict_many([ROW, {"a": 2}], ids=["new", "open"])
    assert refusal.value.prediction is not None
    client.predict_one({"a": "1", "b": None}, id="open")  # the same row again
    assert client.label_many(["open", "new", "done"], [0, 0, 0]) == ["ok", "unknown_id", "ok"]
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
    assert equals_twin(client, [*Y, *[0] * 10], np.vstack([X, X[:10]]))


def test_an_operator_can_release_held_rows_but_not_a_run_of_one_class(client):
    client.create_model(label_after="60d")
    client.learn_many(X, Y)
    client.predict_many(X, ids=range(600))
    client.label_many(np.flatnonzero(Y), Y[Y == 1])
    assert client.release() < 10
    client.label_many(np.flatnonzero(Y == 0)[1:], Y[Y == 0][1:])
    assert client.release() > 589
    assert learned(client) == 1199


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
    client.learn_many(X[:2], [0, 1])
    client.predict_many(X, ids=range(600))
    positives = np.flatnonzero(Y[1:]) + 1
    client.label_many(positives, Y[positives])
    client.rollback(client.snapshot())
    client.resume()  # which waits for any release
    stats = client.stats()
    assert (stats["rows_learned"], stats["rows_held"]) == (2, len(positives))
    assert "the labels of 0 are behind" in stats["held_reason"]
    assert "default_label=0" in stats["stalled"]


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
    client.label_many(np.flatnonzero(Y == 0), Y[Y == 0])  # these no longer take the default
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
    eventually(lambda: learned(client) == 600)  # a step that a chore began may end after the reply
    assert equals_twin(client, Y)


def test_undoing_a_rollback_brings_back_its_labels_and_learns_none_twice(client):
    client.predict_many(X, ids=range(600))
    client.label_many(range(300), Y[:300])
    early = client.snapshot()
    client.label_many(range(300, 600), Y[300:])
    late = client.snapshot()
    client.rollback(early)
    client.label_many(range(300, 400), 1 - Y[300:400])
    client.rollback(late)
    assert [given["label"] for given in client.lookup(300)["labels"]] == [Y[300]]
    assert set(client.label_many(range(600), Y)) == {"ok"}
    assert learned(client) == client.stats()["rows_scored"] == 600
    assert equals_twin(client, Y)


def test_a_corrected_row_is_learned_and_scored_once_with_its_last_label(client):
    client.create_model(score=False)
    client.learn_many(X, Y)
    answers = np.array(client.predict_many(X, ids=range(600)))
    client.label_many(range(600), np.zeros(600, int))
    assert set(client.label_many(np.flatnonzero(Y), Y[Y == 1])) == {"ok"}
    stats = client.stats()
    assert (stats["rows_learned"], stats["rows_scored"], stats["rows_held"]) == (1200, 600, 0)
    assert stats["accuracy"] == pytest.approx(np.mean(answers == Y))
    assert np.mean(client.predict_many(X) == Y) > 0.85


def test_a_lookup_shows_the_answer_that_was_given_then(client):
    client.learn_many(X, Y)
    row = dict(enumerate(X[0]))
    given, revision = client.predict_proba_one(row, id="a"), client.stats()["revision"]
    reasons = client.reasons_one(row)
    assert client.lookup("a")["state"] == "waiting"
    client.learn_many(X, 1 - Y)
    client.label("a", 0)
    client.label("a", 1, w=2)
    event = client.lookup("a")
    assert (event["x"], event["proba"], event["revision"]) == (row, given, revision)
    assert event["reasons"] == pytest.approx(reasons)
    assert [(given["label"], given["weight"]) for given in event["labels"]] == [(0, 1), (1, 2)]
    assert event["time"] <= event["labels"][0]["time"] <= event["labels"][1]["time"]
    assert event["state"] == "learned"
    with pytest.raises(errors.UnknownIdError):
        client.lookup("b")


def test_a_review_lists_the_riskiest_or_least_sure_of_the_waiting_events(client):
    client.learn_many(X, Y)
    rows, y = stream(9000, seed=1)
    risk = client.predict_proba_many(rows, ids=range(9000))[:, 1]
    client.label_many(range(0, 9000, 2), y[::2])
    for by, score in ("risk", risk), ("doubt", -abs(risk - 0.5)):
        listed = [int(event["id"]) for event in client.review(top=20, by=by)]
        assert score[listed] == pytest.approx(np.sort(score[1::2])[::-1][:20])
        assert all(n % 2 for n in listed)


def test_risk_is_the_chance_of_any_class_but_the_commonest(client):
    client.learn_many(X, np.where(X[:, 0] > 0.8, "bad", "good"))
    client.predict_many(np.array([[0.99] * 10, [0.1] * 10, [0.98] * 10]), ids=["a", "b", "c"])
    assert client.review()[-1]["id"] == "b"


def test_an_id_is_observed_once_and_its_label_reaches_the_history_at_once(client):
    settings = {"entities": ["card"], "time": "time"}
    client.create_model(settings=settings, label_after="60d")
    twin = sdstream.create("sd", seed=3, **settings)
    rows = [{"card": "ab"[n % 2], "amount": 1.0 + n, "time": 1e9 + n * n} for n in range(12)]
    events = []

    def serve(*numbers):
        client.predict_many([rows[n] for n in numbers], ids=numbers)
        events.extend(
            twin.history.observe([row])[0] for row in rows[len(events) : max(numbers) + 1]
        )
        assert [client.lookup(n)["x"] for n in numbers] == [events[n] for n in numbers]

    def label(n, y, was=None):
        client.label(n, y)
        twin.history.hear([events[n]], Coded.of([y]), None if was is None else Coded.of([was]))

    serve(0, 1, 2, 3)
    serve(2, 3, 4, 4, 5)
    label(0, False)
    label(1, True)
    serve(6, 7)
    label(0, True, was=False)
    with pytest.raises(errors.IdConflictError):
        client.predict_many([rows[8], rows[9]], ids=[8, 0])
    serve(8, 9)
    assert learned(client) == 0
    assert events[8].keys() > events[0].keys() >= rows[0].keys()


def test_rows_age_by_their_own_times(client):
    client.create_model(settings={"time": "time"}, label_after="7d", default_label=0)
    for day in range(10):
        rows = [{"a": n, "time": 1e9 + day * DAY} for n in range(10)]
        client.predict_many(rows, ids=range(10 * day, 10 * day + 10))
    eventually(lambda: learned(client) == 30)
    assert client.lookup(0)["time"] == 1e9
    with pytest.raises(errors.BadInputError, match="time column"):
        client.predict_one(ROW, id="no time")


@pytest.mark.parametrize(
    "name",
    [
        "Positives next day, negatives monthly",
        "All good the next day, chargebacks a week later",
    ],
)
def test_labels_on_a_schedule_teach_like_labels_in_order(client, name):
    X, _ = stream(16_000, n_features=4)
    y = (np.random.default_rng(1).random(len(X)) < 0.4 * X[:, 0] ** 5).astype(int)
    client.create_model(settings={"time": "time", "size": "small"})
    served = schedules.replay(client, X, y, 300, schedules.SCHEDULES[name], n_warm=4000)
    model = sdstream.create("sd", seed=3, time="time", size="small")
    best, _ = schedules.in_order(model, X, y, 300, served.reported, n_warm=4000)
    assert schedules.mean_range(served.risk, y.mean(), 300)[1] < 2.5
    late = slice(-4000, None)
    assert roc_auc_score(y[late], served.risk[late]) > roc_auc_score(y[late], best[late]) - 0.015
    assert served.risk[late].mean() == pytest.approx(y.mean(), rel=0.3)


def test_an_imported_model_takes_back_only_what_it_has_learned(client):
    other = sdstream.create("sd", seed=3)
    other.learn_many(*stream(100, seed=9))
    client.predict_many(X, ids=range(600))
    client.label_many(range(600), Y)
    before = client.snapshot()
    client.import_model(other.to_bytes(), replace=True)
    for y in 1 - Y[0], Y[0]:  # the first is a new row to it, and the second a correction
        client.label(0, y)
        client.release()
        assert (learned(client), client.stats()["rows_held"]) == (101, 0)
    client.rollback(before)
    client.label(0, 1 - Y[0])
    client.release()
    assert (learned(client), client.stats()["rows_held"]) == (600, 0)
