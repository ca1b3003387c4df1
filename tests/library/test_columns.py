"""Which features a model takes up, what it makes of their values, and what it refuses."""

import datetime as dt
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from river import feature_extraction
from scipy import sparse

import sdstream
from sdstream import InputError, KNNClassifier, SDClassifier
from sdstream.inputs.admission import BULK_SIGHTINGS, LEAST_ROOM
from tests.streams import accuracy, threshold

every_kind = pytest.mark.parametrize("kind", sdstream.KINDS)


def stray(width, start=0):
    return dict.fromkeys((f"s{i}" for i in range(start, start + width)), 1.0)


@every_kind
def test_stray_wide_rows_in_mid_stream_leave_no_trace(kind):
    rows, labels = threshold(200)
    plain, model = sdstream.create(kind, seed=1), sdstream.create(kind, seed=1)
    plain.learn_many(rows, labels)
    model.learn_many([x | stray(9_998) if 50 <= i < 53 else x for i, x in enumerate(rows)], labels)
    assert model.features == plain.features
    assert np.array_equal(model.predict_proba_many(rows), plain.predict_proba_many(rows))


@every_kind
def test_the_columns_of_stray_first_rows_are_taken_back(kind):
    rows, labels = threshold(700)
    rows = [stray(1_500), stray(1_500), stray(1_500, 700), *rows[3:]]
    plain, model, by_row = (sdstream.create(kind, seed=1) for _ in range(3))
    plain.learn_many(rows[3:], labels[3:])
    assert accuracy(model.predict_then_learn_many(rows, labels)[-300:], labels[-300:]) > 0.9
    assert sorted(model.features) == ["a", "b"]
    assert len(model.to_bytes()) < 1.5 * len(plain.to_bytes())
    for i, (x, y) in enumerate(zip(rows, labels, strict=True)):
        by_row.learn_one(x, y)
        if i in (40, 128):
            by_row = sdstream.loads(by_row.to_bytes())
    assert np.array_equal(by_row.predict_proba_many(rows), model.predict_proba_many(rows))


def test_many_new_features_that_stay_are_taken_up_and_kept():
    rows, labels = threshold(1_300)
    model = KNNClassifier()
    model.learn_many(rows[:100], labels[:100])
    wider = [x | stray(100) for x in rows[100:]]
    model.learn_many(wider[:BULK_SIGHTINGS], labels[:BULK_SIGHTINGS])
    assert len(model.features) == 102
    model.learn_many(wider, labels[100:])
    model.learn_many(rows * 10, labels * 10)
    assert len(model.features) == 102


def test_frequent_names_take_over_the_columns_of_rare_ones():
    model = KNNClassifier(k=1, max_rows=8)
    rare = [{"steady": 1} | stray(8, i // 3 * 8) for i in range(LEAST_ROOM // 2)]
    model.learn_many(rare, [0] * len(rare))
    assert len(model.features) == LEAST_ROOM
    model.learn_many([{"steady": 1, "frequent": 1, i // 20: 1} for i in range(1_100)], [0] * 1_100)
    assert {"steady", "frequent"} <= set(model.features)
    assert len(model.features) == LEAST_ROOM


def test_a_frame_or_array_that_is_not_the_models_is_refused():
    rows, labels = threshold(50)
    frame, named, numbered = pd.DataFrame(rows), KNNClassifier(), KNNClassifier()
    array = np.column_stack([frame, frame, np.full(50, np.nan)])
    named.learn_many(frame, labels)
    numbered.learn_many(array, labels)
    numbered = sdstream.loads(numbered.to_bytes())
    for model, X, cause in (
        (named, frame.to_numpy(), "none of these columns"),
        (named, frame.add_prefix("x"), "none of these columns"),
        (named, sparse.csr_array(frame), "none of these columns"),
        (numbered, frame, "none of these columns"),
        (numbered, array[:, :4], "4 columns.*learned 5"),
        (numbered, np.hstack([array, array]), "10 columns.*learned 5"),
        (numbered, sparse.csr_array(array[:, :3]), "3 columns.*learned 5"),
    ):
        with pytest.raises(InputError, match=cause):
            model.predict_many(X)
        with pytest.raises(InputError, match=cause):
            model.learn_many(X, labels)
        assert model.rows_learned == 50
    assert len(numbered.predict_many(np.ones((2, 5)))) == len(named.predict_many(frame[:2][["a"]]))
    assert named.predict_many([{"unseen": 1}]).tolist() == [named.predict_one({"unseen": 1})]


def test_a_bag_of_words_learned_in_a_batch_answers_single_rows():
    rng = np.random.default_rng(0)
    labels = rng.integers(7, size=1_700).tolist()
    texts = [" ".join([f"topic{y}", *(f"w{i}" for i in rng.integers(200, size=5))]) for y in labels]
    model = feature_extraction.BagOfWords() | SDClassifier(seed=1)
    model.learn_many(pd.Series(texts[:1_500]), pd.Series(labels[:1_500]))
    assert accuracy(map(model.predict_one, texts[1_500:]), labels[1_500:]) >= 0.99


@every_kind
def test_classes_and_columns_are_sorted_whichever_came_first(kind):
    X = np.arange(400.0).reshape(-1, 1) % 4
    y = [["b", 1, "a", 0][i % 4] for i in range(400)]
    model = sdstream.create(kind, seed=1)
    assert model.predict_then_learn_many(X, y)[-4:].tolist() == y[:4]
    assert model.classes == list(model.predict_proba_one({0: 0})) == [0, 1, "a", "b"]
    assert model.predict_proba_many(X[:4]).argmax(axis=1).tolist() == [3, 1, 2, 0]
    assert [model.explain_one({0: i}).label for i in range(4)] == y[:4]


def test_amounts_are_numbers_in_one_unit_to_a_feature():
    rows, labels = threshold(200)
    plain, by_batch, by_row = KNNClassifier(), KNNClassifier(), KNNClassifier()
    plain.learn_many([*rows, {"a": "other", "b": 1}], [*labels, True])
    written = [*({"a": f"${x['a']:.20f}", "b": f"{x['b']:.20f} kg"} for x in rows)]
    written.append({"a": "1 kg", "b": "1 kg"})
    by_batch.learn_many(written, [*labels, True])
    for x, y in zip(written, [*labels, True], strict=True):
        by_row.learn_one(x, y)
    assert by_row.to_bytes() == by_batch.to_bytes()
    assert np.array_equal(by_batch.predict_proba_many(written[:-1]), plain.predict_proba_many(rows))
    assert by_row.neighbours(written[-1])[0].x == {"a": "1 kg", "b": 1}
    assert by_row.predict_proba_one(written[-1]) == plain.predict_proba_one({"a": "other", "b": 1})


@pytest.mark.parametrize("kind", sorted(sdstream.KINDS.keys() - {"sd"}))
def test_the_time_column_is_no_feature_of_the_papers_rules(kind):
    rows, labels = threshold(60)
    plain, timed = sdstream.create(kind, seed=1), sdstream.create(kind, seed=1, time="at")
    plain.learn_many(rows, labels)
    timed.learn_many([x | {"at": dt.date(2024, 1, 1)} for x in rows], labels)
    assert sdstream.loads(timed.to_bytes()).time == "at"
    assert timed.features == ["a", "b"]
    assert timed.predict_proba_one(rows[0] | {"at": 5}) == plain.predict_proba_one(rows[0])
    assert timed.predict_proba_one({"a": 1, "at": 5}) == plain.predict_proba_one({"a": 1})


@pytest.mark.parametrize("first", ["unknown", 0])
def test_a_features_first_date_reshapes_the_model_at_its_row(first):
    rows = [{"day": first if i < 40 else dt.date(2024, 1, 1)} for i in range(60)]
    model, calls, reshape = KNNClassifier(), [], KNNClassifier._reshape

    def record(self, *arguments):
        calls.append((self.rows_learned, set(self._columns.dates)))
        reshape(self, *arguments)

    with patch.object(KNNClassifier, "_reshape", record):
        model.learn_many(rows, [0] * 60)
    assert calls == [(0, set()), (40, {"day"})]


def test_long_texts_are_told_apart_and_remembered_in_little_room():
    texts = [f"{'x' * 60_000}{i}" for i in range(20)]
    model = KNNClassifier(k=1)
    model.learn_many([{"text": text} for text in texts], range(20))
    assert [model.predict_one({"text": text}) for text in texts] == list(range(20))
    assert sum(map(len, model._columns.texts().values())) < 20 * 256


@pytest.mark.parametrize("categorical", [[], ["a"]])
def test_the_quick_way_with_single_rows_agrees_with_batches(categorical):
    values = [3, 3.5, "3", " 3", True, None, "NA", "red", "5 kg", "6 lb", np.float32(2), "inf"]
    values += [dt.date(2024, 1, 1), "2024-01-02", "x" * 300, ["tag"], 10**400, "e\u0301"]
    rng = np.random.default_rng(0)
    rows = [
        {name: values[rng.integers(i // 20 + 1)] for name in "abct" if rng.random() < 0.9}
        for i in range(20 * len(values))
    ]
    labels = rng.integers(2, size=len(rows)).tolist()
    by_row, by_batch, by_table = (KNNClassifier(categorical=categorical, time="t") for _ in "123")
    for x, y in zip(rows, labels, strict=True):
        assert (
            list(by_row.predict_proba_one(x).values()) == by_row.predict_proba_many([x])[0].tolist()
        )
        by_row.predict_one(x)
        by_row.learn_one(x, y)
        by_table.learn_many([x], [y])
    by_batch.learn_many(rows, labels)
    assert by_row.to_bytes() == by_batch.to_bytes() == by_table.to_bytes()
