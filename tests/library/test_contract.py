"""What every kind of model promises, on the streams that break other online learners."""

import copy
import math
import pickle
import signal
from unittest.mock import Mock

import numpy as np
import pandas as pd
import polars as pl
import pytest
from river import checks

import sdstream
from sdstream import InputError, LimitError
from tests.streams import accuracy, restless, threshold

KINDS = list(sdstream.KINDS)


@pytest.fixture(params=KINDS)
def make(request):
    return lambda **settings: sdstream.create(request.param, seed=1, **settings)


@pytest.fixture
def trained(make):
    model = make()
    model.learn_many(*threshold(300))
    return model


def late_accuracy(model, rows, labels, last=500):
    return accuracy(model.predict_then_learn_many(rows, labels)[-last:], labels[-last:])


def test_sd_passes_every_check_of_river():
    model = sdstream.SDClassifier()
    assert not model._unit_test_skips()
    checks.check_estimator(model)


def test_rows_batches_and_restarts_give_the_same_bits(make):
    rows, labels = restless(900)
    weights = np.random.default_rng(0).choice([0, 0.5, 1, 3], len(rows))
    by_row, by_batch, restarted = (make(balanced=True) for _ in range(3))
    predicted = []
    for x, y, w in zip(rows, labels, weights, strict=True):
        predicted.append(by_row.predict_one(x))
        by_row.learn_one(dict(reversed(x.items())), y, w)
    assert by_batch.predict_then_learn_many(rows, labels, weights).tolist() == predicted
    for start in range(0, len(rows), 131):
        part = slice(start, start + 131)
        restarted.learn_many(pd.DataFrame(rows[part]), labels[part], weights[part])
        restarted = pickle.loads(pickle.dumps(restarted))
    expected = [list(by_row.predict_proba_one(x).values()) for x in rows[-50:]]
    assert by_batch.predict_proba_many(rows[-50:]).tolist() == expected
    assert restarted.predict_proba_many(rows[-50:]).tolist() == expected


def test_every_way_to_be_missing_predicts_alike(trained):
    answer = trained.predict_proba_one({"b": 0.3})
    cuda_nan = np.uint32(0x7FFFFFFF).view(np.float32)
    for missing in math.nan, cuda_nan, None, pd.NA, pd.NaT, "", "NA", "N/A", "?", "null", "NaN":
        assert trained.predict_proba_one({"a": missing, "b": 0.3}) == answer
    assert math.isclose(sum(trained.predict_proba_one({}).values()), 1)


def test_the_sign_of_zero_is_nothing(make):
    rows, labels = threshold(600)
    rows = [x | {"b": [0.0, -0.0, None, 0.0, 1.0][int(x["b"] * 5)]} for x in rows]
    by_row, by_batch = make(), make()
    by_batch.learn_many(rows, labels)
    for x, y in zip(rows, labels, strict=True):
        by_row.learn_one(x, y)
    assert np.array_equal(by_row.predict_proba_many(rows), by_batch.predict_proba_many(rows))


def test_ctrl_c_in_a_batch_leaves_a_whole_model(make, monkeypatch):
    model, twin, (rows, labels) = make(), make(), threshold(300)
    reshape = type(model)._reshape

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        reshape(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(model), "_reshape", interrupted)
        model.learn_many(rows, labels)
    model = sdstream.loads(model.to_bytes())
    model.learn_many(rows[model.rows_learned :], labels[model.rows_learned :])
    twin.learn_many(rows, labels)
    assert np.array_equal(model.predict_proba_many(rows), twin.predict_proba_many(rows))


def test_a_change_that_fails_half_way_is_never_saved(trained, monkeypatch):
    monkeypatch.setattr(type(trained), "_reshape", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        trained.learn_one({}, "new")
    with pytest.raises(RuntimeError, match="MemoryError"):
        trained.to_bytes()


def test_rows_without_features_can_be_learned(make):
    model = make()
    model.learn_many([{}] * 20, [1, 2, 2, 2] * 5)
    assert model.predict_proba_one({"a": 1}).keys() == {1, 2}
    assert sdstream.loads(model.to_bytes()).predict_proba_one({}) == model.predict_proba_one({})


@pytest.mark.parametrize("first", [5e19, 1e-30, math.inf, -1.7e308])
def test_a_wild_first_row_spoils_nothing(make, first):
    rows, labels = threshold(1_500)
    assert late_accuracy(make(), [{"a": first, "b": first}, *rows], [True, *labels]) > 0.93


@pytest.mark.parametrize(
    "unit", [lambda a: a * 1e-30, lambda a: 1.7e12 + 10 * (a > 0.5), lambda a: np.uint8(a * 256)]
)
def test_values_of_any_scale_are_told_apart(make, unit):
    rows, labels = threshold(1_500)
    assert late_accuracy(make(), [x | {"a": unit(x["a"])} for x in rows], labels) > 0.93


def test_weights_are_relative(make):
    rows, labels = threshold(400)
    plain, tiny, wild = make(), make(), make()
    plain.learn_many(rows, labels)
    tiny.learn_many(rows, labels, w=2.0**-100)
    wild.learn_many(rows, labels, w=[1e-30, 1e9, 1, 1e308] * 100)
    assert accuracy(tiny.predict_many(rows), plain.predict_many(rows)) > 0.97
    assert np.allclose(wild.predict_proba_many(rows).sum(axis=1), 1)


@pytest.mark.parametrize(
    ("x", "y", "w", "cause"),
    [
        ({"new": 1}, True, -1, "weight"),
        ({"new": 1}, "sky", math.nan, "weight"),
        ({"new": 1, "a": {1.5: 1}}, "sky", 1, "feature 'a'"),
        ({"a": 1j, "b": 1}, True, 1, "feature 'a'"),
        ({1.5: 1}, True, 1, "feature name"),
        ({"new": 1}, None, 1, "label"),
        ({"new": 1}, 0.5, 1, "label"),
        ({"new": 1}, "1", 1, "differ only in type"),
    ],
)
def test_a_refused_row_or_batch_changes_nothing(trained, x, y, w, cause):
    before = trained.to_bytes()
    with pytest.raises(InputError, match=cause):
        trained.learn_one(x, y, w)
    with pytest.raises(InputError, match=cause):
        trained.learn_many([{"other": 1}, x], ["fine", y], [1, w])
    assert trained.to_bytes() == before


def test_input_past_a_limit_is_refused(trained):
    with pytest.raises(LimitError, match="features"):
        trained.learn_one(dict.fromkeys(range(10_001), 1), True)
    with pytest.raises(LimitError, match="classes"):
        trained.learn_many([{}] * 1_001, range(1_001))


def test_predicting_and_weight_zero_leave_no_trace(trained):
    before = trained.to_bytes()
    trained.predict_one({"a": "unseen", "new": 1})
    trained.predict_many(pd.DataFrame({"a": ["unseen"], "new": [1]}))
    trained.learn_one({"a": "unseen", "new": 1}, "sky", w=0)
    trained.learn_many([{"a": "unseen", "new": 1}], ["sky"], w=[0])
    assert trained.to_bytes() == before


def test_the_callers_dict_is_neither_changed_nor_kept(trained):
    x = {"a": 0.9, "b": "0.1"}
    trained.learn_one(x, True)
    twin = copy.deepcopy(trained)
    assert x == {"a": 0.9, "b": "0.1"}
    x["a"] = 0.1
    assert trained.predict_proba_one(x) == twin.predict_proba_one(x)


def test_a_late_feature_gets_used(make):
    rows, labels = threshold(4_000)
    rows = [{"b": x["b"]} if i < 1_000 else x for i, x in enumerate(rows)]
    assert late_accuracy(make(), rows, labels) > 0.9


def test_one_feature_may_hold_numbers_and_categories(make):
    values = np.random.default_rng(0).integers(4, size=1_500)
    rows = [{"a": [1.5, 7, "x", "y"][v]} for v in values]
    assert late_accuracy(make(), rows, (values % 2).tolist()) > 0.97


def test_numbers_can_be_declared_categories(make):
    codes = np.random.default_rng(0).integers(10, size=600)
    model = make(categorical=["zip"])
    model.learn_many(pd.DataFrame({"zip": codes}), codes % 2)
    assert model.predict_proba_one({"zip": "3"}) == model.predict_proba_one({"zip": 3.0})
    assert model.predict_proba_one({"zip": 3.1}) == model.predict_proba_one({"zip": 99})
    assert model.predict_one({"zip": 3}) == 1


def test_labels_keep_their_types_and_every_answer_lists_all(make, tmp_path):
    model = make()
    assert (model.predict_one({}), model.predict_proba_one({})) == (None, {})
    for n, label in enumerate([np.int64(-1), False, "sky", 2.0], 1):
        model.learn_one({"a": n}, label)
        answer = model.predict_proba_one({"a": 0})
        assert len(answer) == n
        assert math.isclose(sum(answer.values()), 1)
    model.learn_one({"a": 2}, 0)
    model.save(tmp_path / "model")
    assert repr(sdstream.load(tmp_path / "model").classes) == "[-1, False, 2, 'sky']"


def test_endless_new_names_cost_bounded_memory_and_hide_no_signal(make):
    rows, labels = threshold(3_000)
    rows = [x | {f"key{i}": 1, "id": f"id{i}"} for i, x in enumerate(rows)]
    model = make()
    assert late_accuracy(model, rows, labels) > 0.9
    assert len(model.features) < 30


def test_balanced_finds_more_of_a_rare_class(make):
    rng = np.random.default_rng(0)
    y = rng.random(5_000) < 0.03
    X = rng.normal(size=(5_000, 2)) + y[:, None]
    plain, balanced = (make(balanced=b).predict_then_learn_many(X, y) for b in (False, True))
    assert accuracy(balanced[y], y[y]) > accuracy(plain[y], y[y]) + 0.15


def test_answers_come_in_the_callers_kind_of_frame(trained):
    columns = {"a": [0.1, 0.9], "b": [None, 0.5]}
    frame = pd.DataFrame(columns, index=["p", "q"])
    assert trained.predict_many(frame).to_dict() == {"p": False, "q": True}
    assert set(trained.predict_proba_many(frame).columns) == {False, True}
    assert trained.predict_many(pl.DataFrame(columns)).to_list() == [False, True]
    assert set(trained.predict_proba_many(pl.DataFrame(columns)).columns) == {"False", "True"}
    assert len(trained.predict_many(frame[:0])) == 0
