"""Events through `SDClassifier`."""

import datetime as dt
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import average_precision_score

import sdstream
from sdstream import InputError, SDClassifier
from sdstream.history import observing, served
from sdstream.history.replay import Replay
from sdstream.history.wording import phrase, sentence
from sdstream.inputs.batches import read_batch
from sdstream.inputs.examples import Examples, read_examples
from sdstream.inputs.tables import Coded
from sdstream_cli.orders import make_orders
from tests.history.events import DAY, stream


def make(**settings):
    settings = {"entities": ["card", "shop"], "time": "time"} | settings
    return SDClassifier(size="small", seed=1, **settings)


def replayed(model, rows, labels, delay, step):
    """Each row's probabilities by label."""
    coded = Coded.of([y for y in labels if y is not None] + labels)
    values = [y for y in coded.values if y is not None]
    codes = np.where(coded.codes < len(values), coded.codes, -1)[-len(labels) :]
    examples = Examples(read_batch(pd.DataFrame(rows)), Coded(codes, values))
    replay, answers = Replay(model), []
    arrived = np.maximum(np.arange(len(rows)) - delay, 0)
    for start in range(0, len(rows), step):
        proba = replay.feed(examples[start : start + step], arrived[start : start + step])
        answers += [{y: p for y, p in zip(model.classes, row, strict=True) if p} for row in proba]
    replay.finish()
    return answers


@pytest.mark.parametrize(("entities", "gaps"), [(["card", "shop"], 0), (["card"], 3), ([], 0)])
@pytest.mark.parametrize("delay", [0, 50])
def test_a_replay_answers_as_observing_predicting_and_learning_row_by_row(entities, gaps, delay):
    rows, labels = stream(700, classes="cab")
    labels = [None if gaps and (i < 40 or i % gaps) else y for i, y in enumerate(labels)]
    model, events, answers = make(entities=entities), [], []
    for i, row in enumerate(rows):
        if i > delay and labels[i - delay - 1]:
            model.learn_one(events[i - delay - 1], labels[i - delay - 1])
        events.append(model.observe_one(row))
        answers.append(model.predict_proba_one(events[-1]))
        if i == 400:
            model = pickle.loads(pickle.dumps(model))
    for step in 33, 700:
        assert replayed(make(entities=entities), rows, labels, delay, step) == answers


@pytest.mark.parametrize("classes", [(False, True), "abcdef"])
def test_flipping_labels_that_have_not_arrived_changes_no_answer(classes):
    rows, labels = stream(2_200, classes=classes, numbers="vwxyz")
    answers = replayed(make(), rows, labels, 400, 2_200)
    other = [classes[classes.index(y) - 1] for y in labels]
    for first in 0, 900:
        flipped = replayed(make(), rows, labels[:first] + other[first:], 400, 2_200)
        assert flipped[: first + 401] == answers[: first + 401]
        assert flipped[first + 401 :] != answers[first + 401 :]


@pytest.mark.parametrize("batch", [list, pd.DataFrame, pl.DataFrame])
def test_batches_of_events_and_plain_rows_teach_what_single_ones_do(batch):
    rows, labels = stream(600, classes="abcde")
    one, many, answers = make(label_delay="1d"), make(label_delay="1d"), []
    for x, y in zip(rows[:300], labels, strict=False):
        answers.append(one.predict_one(x))
        one.learn_one(x, y)
    assert list(many.predict_then_learn_many(batch(rows[:300]), labels[:300]))[1:] == answers[1:]

    events, observed = list(map(one.observe_one, rows[300:])), many.observe_many(batch(rows[300:]))
    assert type(observed) is batch
    expected = [list(one.predict_proba_one(event).values()) for event in events]
    assert np.asarray(many.predict_proba_many(observed)).tolist() == expected
    for event, label in zip(events, labels[300:], strict=True):
        one.learn_one(event, label)
    many.learn_many(observed, labels[300:])
    assert one.to_bytes() == many.to_bytes()
    assert "event number" not in one.features


def test_a_batch_may_mix_events_with_plain_rows():
    rows, labels = stream(200)
    one, many = make(), make()
    mixed = [one.observe_one(x) if i % 3 else x for i, x in enumerate(rows)]
    many.observe_many([x for i, x in enumerate(rows) if i % 3])
    for x, y in zip(mixed, labels, strict=True):
        one.learn_one(x, y)
    many.learn_many(pd.DataFrame(mixed), labels)
    assert one.to_bytes() == many.to_bytes()
    assert many.predict_many(mixed).tolist() == list(map(one.predict_one, mixed))


def test_a_plain_row_is_answered_as_its_event_would_be_and_changes_nothing():
    rows, labels = stream(300)
    model = make(label_delay="2d")
    model.learn_many(rows[:-1], labels[:-1])
    row, before = rows[-1] | {"time": rows[-1]["time"] + DAY}, model.to_bytes()
    answer = model.predict_proba_one(row)
    assert model.predict_proba_many([row]).tolist() == [list(answer.values())]
    model.explain_one(row)
    assert model.to_bytes() == before
    assert model.predict_proba_one(model.observe_one(row)) == answer


def test_an_event_keeps_the_callers_values_and_a_frame_its_index():
    model, x = make(entities=["card"]), {"card": "17", "time": dt.date(2026, 1, 1), "note": None}
    assert model.observe_one(x).items() >= x.items() and len(x) == 3
    events = model.observe_many(pd.DataFrame([x, x], index=["a", "b"]))
    assert events["card: earlier events"].to_dict() == {"a": 1, "b": 2}
    assert model.observe_many(events)["event number"].tolist() == [3, 4]
    assert model.observe_many([]) == []


def test_an_array_names_its_entities_by_position():
    model, X = SDClassifier(entities=[0]), np.array([[1, 5.0], [1, 10.0]])
    events = model.observe_many(X)
    assert events[1]["0: 1 over usual"] == pytest.approx(2)
    model.learn_many(events, [0, 1])
    model.learn_many(X, [0, 1])
    with pytest.raises(InputError, match="3 columns"):
        model.predict_many(np.ones((1, 3)))


@pytest.mark.parametrize("batch", [list, pd.DataFrame, pl.DataFrame])
def test_long_ids_keep_their_last_digits(batch):
    model = SDClassifier(entities=["user"])
    model.learn_many(batch([{"user": 2**62}, {"user": 2**62 + 1}, {"user": 5}]), [0, 1, 1])
    users = 2**62, str(2**62 + 1), 2**62 + 2, 5
    assert [model.observe_one({"user": u})["user: earlier events"] for u in users] == [1, 1, 0, 1]


def test_a_long_backfill_is_checked_whole_and_teaches_the_same_in_parts(monkeypatch):
    rows, labels = stream(300)
    whole, parts = make(label_delay="1d"), make(label_delay="1d")
    whole.learn_many(rows, labels)
    monkeypatch.setattr(observing, "BACKFILL_ROWS", 70)
    with pytest.raises(InputError, match="row 300 of the batch"):
        parts.learn_many([*rows, {"card": 1}], [*labels, True])
    parts.learn_many(rows, labels)
    assert parts.to_bytes() == whole.to_bytes()


def test_a_frame_without_an_entitys_column_is_refused():
    with pytest.raises(InputError, match="entities names 'card', but there is no such column"):
        make().learn_many(pd.DataFrame({"Card": [1], "shop": [1], "time": [1]}), [True])


@pytest.mark.parametrize("how", ["learn_one", "learn_many", "observe_one", "observe_many"])
def test_a_misspelt_entity_in_dicts_is_named_once(how):
    rows, labels = stream(250)
    model = make(entities=["crad", "shop"])
    columns = (rows, labels) if how.startswith("learn") else (rows,)
    with pytest.warns(UserWarning, match="entities names 'crad'") as caught:
        for arguments in zip(*columns, strict=True) if how.endswith("one") else [columns]:
            getattr(model, how)(*arguments)
    assert len(caught) == 1


def test_a_misspelt_time_is_named_without_entities_too():
    rows, labels = stream(150)
    one, many = (make(entities=[], time="tiem") for _ in range(2))
    with pytest.raises(InputError, match="time names 'tiem'"):
        many.learn_many(pd.DataFrame(rows), labels)
    with pytest.warns(UserWarning, match="time names 'tiem'") as caught:
        many.learn_many(rows, labels)
        for x, y in zip(rows, labels, strict=True):
            one.learn_one(x, y)
    assert len(caught) == 2


@pytest.mark.parametrize("batch", [list, pd.DataFrame])
def test_an_event_that_has_lost_its_features_is_refused(batch):
    model, row = make(), {"time": 1.0, "card": "c", "shop": "s"}
    model.learn_one(row, True)
    bare = row | {"event number": model.observe_one(row)["event number"]}
    before = model.to_bytes()
    for call in (
        lambda: model.predict_one(bare),
        lambda: model.learn_one(bare, True),
        lambda: model.predict_many(batch([row, bare])),
        lambda: model.learn_many(batch([row, bare]), [True, False]),
    ):
        with pytest.raises(InputError, match="none of its history's features"):
            call()
    assert model.to_bytes() == before
    model.learn_one(model.observe_one({"time": 2.0}), True)


def test_an_event_that_was_edited_is_read_again():
    model = make()
    model.learn_many(*stream(300))
    event = model.observe_one(stream(301)[0][-1] | {"shop": "shop-1"})
    answer = model.predict_proba_one(event)
    event["shop"] = "shop-2"
    assert model.predict_proba_one(event) != answer


def test_tags_are_no_amounts_so_erasing_one_leaves_no_trace():
    rows = [{"card": i % 9, "tags": ["secret"], "item": {"count": 1 + i // 50}} for i in range(99)]
    one, many = make(time=None), make(time=None)
    for i, row in enumerate(rows):
        one.learn_one(row, i % 2)
    many.learn_many(rows, [i % 2 for i in range(99)])
    assert one.to_bytes() == many.to_bytes()
    assert "card: item.count over usual" in many.features
    many.erase("tags", ["secret"])
    assert b"secret" not in many.to_bytes()


def test_a_refused_label_leaves_the_history_alone():
    model = SDClassifier(entities=["user"])
    model.learn_one({"user": 1}, 1)
    before = model.to_bytes()
    with pytest.raises(InputError):
        model.learn_one({"user": 1}, "1")
    with pytest.raises(InputError):
        model.learn_many([{"user": 1}] * 2, [1, "1"])
    assert model.to_bytes() == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"entities": "card"}, "must be a list"),
        ({"entities": ["card", "card"]}, "twice"),
        ({"entities": ["time"]}, "both the time and"),
        ({"entities": list(range(33))}, "the limit is 32"),
        ({"label_delay": "a week"}, "label_delay must be a duration"),
        ({"label_delay": -1}, "number of rows"),
        ({"label_delay": 1.5}, "number of rows"),
        ({"label_delay": "7d", "time": None}, "`time` must name the column"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        make(**settings)


def test_a_delay_is_saved_however_it_was_given():
    for delay, kept in (dt.timedelta(days=1), "86400.000000s"), ("20", 20), (np.int64(3), 3):
        assert sdstream.loads(make(label_delay=delay).to_bytes()).label_delay == kept


def test_when_labels_outlast_the_ring_a_sample_of_events_keep_their_votes(monkeypatch):
    monkeypatch.setattr(served, "MOST_EVENTS", 8)
    one, many, votes = served.Served(1), served.Served(1), np.arange(200, dtype=np.float32)[:, None]
    assert many.add(votes).tolist() == [one.add_one(row) for row in votes]
    taken = many.take(np.array([*range(200), 130, np.nan, -1]))[:, 0]
    assert taken[taken == taken].tolist() == list(range(128, 136))
    assert [n for n in range(200) if one.take_one(float(n)) is not None] == list(range(128, 136))


def test_merged_models_keep_every_entity_and_erasing_forgets_one():
    rows, labels = stream(400, cards=300)
    shards = [make(label_delay="1d"), make(label_delay="1d")]
    for k, shard in enumerate(shards):
        shard.learn_many(rows[k::2], labels[k::2])
    merged, row = sdstream.merge(shards), rows[-1] | {"shop": "shop-1"}
    count = sum(x.get("shop") == "shop-1" for x in rows)
    assert merged.observe_one(row)["shop: earlier events"] == count
    merged.erase("shop", ["shop-1"])
    assert b"shop-1" not in merged.to_bytes()
    assert merged.observe_one(row)["shop: earlier events"] == 0
    with pytest.raises(InputError, match="entities"):
        sdstream.merge([shards[0], make(entities=["card"], label_delay="1d")])


@pytest.mark.parametrize("time", ["time", None])
def test_every_feature_has_plain_words(time):
    rows, labels = stream(300, classes="abcdef")
    model = make(time=time)
    model.learn_many(rows, labels)
    event = model.observe_one(rows[-1])
    names = event.keys() - rows[-1].keys() - {"event number"}
    assert len(names) > 20
    for name in names:
        assert "this card" in phrase(name) or "this shop" in phrase(name)
        assert "{" not in sentence(name, event[name])
    assert phrase("card: colour") is None and not model.history.is_feature("user: earlier events")


def test_history_finds_fraud_that_the_raw_columns_hide():
    orders = pd.DataFrame([order for day in make_orders(28) for order in day])
    X, y, last = orders.drop(columns=["id", "fraud"]), orders["fraud"], slice(-10_000, None)
    precision = {}
    for entities in (), ("card", "shop"):
        model = SDClassifier(seed=1, entities=entities, time="time")
        proba = Replay(model).feed(read_examples(X, y), np.maximum(np.arange(len(y)) - 3_000, 0))
        precision[bool(entities)] = average_precision_score(y[last], proba[last, 1])
    assert precision[True] > max(0.6, precision[False] + 0.1)
