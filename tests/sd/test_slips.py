"""Runs of one class, features that go missing, late labels and corrected ones."""

from dataclasses import replace

import numpy as np
import pytest

import sdstream
from sdstream import SDClassifier
from sdstream.inputs.examples import read_examples
from sdstream.inputs.tables import Coded
from sdstream.sd import sizes


def noisy(n, rate, seed=0):
    """The last column tells nothing. The run's rows differ there."""
    rng = np.random.default_rng(seed)
    X = rng.random((n, 4))
    return X, rng.random(n) < rate * 3 * X[:, 0] ** 2


def mean_probability(model):
    return model.predict_proba_many(noisy(2_000, 0, seed=9)[0])[:, 1].mean()


@pytest.mark.parametrize(
    ("rate", "length"), [(0.07, 100), (0.07, 1_000), (0.004, 1_000), (0.5, 1_000)]
)
def test_a_run_of_one_class_keeps_the_rate_and_is_still_learned(rate, length):
    model, run = SDClassifier(seed=1), noisy(length, 0, seed=1)[0] + [0, 0, 0, 2]
    model.learn_many(*noisy(20_000, rate))
    model.learn_many(run, np.ones(length, bool))
    assert model.rows_learned == 20_000 + length
    assert rate / 2 < mean_probability(model) < min(2 * rate, 0.6)
    twin = sdstream.loads(model.to_bytes())
    for each in model, twin:
        each.learn_many(*noisy(min(int(2 * length / rate), 10_000), rate, seed=2))
    assert rate / 2 < mean_probability(model) < 2 * rate
    assert np.median(model.predict_proba_many(run)[:, 1]) > min(4 * rate, 0.7)
    assert np.array_equal(model.predict_proba_many(run), twin.predict_proba_many(run))


def test_many_files_of_a_rare_class_do_not_become_a_habit():
    model = SDClassifier("small", seed=1)
    model.learn_many(*noisy(10_000, 0.003))
    for seed in range(12):
        model.learn_many(*noisy(300, 0.003, seed))
        model.learn_many(noisy(50, 0, seed)[0], np.ones(50, bool))
    assert model.describe()["rows_queued"] > 12 * 44


def test_a_very_long_run_is_believed():
    model = SDClassifier(seed=1)
    model.learn_many(*noisy(5_000, 0.07))
    model.learn_many(noisy(1_500, 0)[0], np.ones(1_500, bool))
    assert model.describe()["rows_queued"] == 0
    assert mean_probability(model) > 0.9


def test_weekly_files_of_one_class_do_not_pile_up():
    model, (X, y) = SDClassifier("small", seed=1), noisy(100_000, 0.07)
    model.learn_many(X[:2_000], y[:2_000])
    for week in np.split(np.arange(2_000, 100_000), 14):
        week = week[np.argsort(y[week], kind="stable")]
        model.learn_many(X[week], y[week])
    assert model.describe()["rows_queued"] < 3_000


def test_a_stream_that_comes_in_runs_is_followed():
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(100) % 2, rng.integers(20, 200, 100))
    model = SDClassifier(seed=1)
    predicted = model.predict_then_learn_many(rng.random((len(y), 3)), y)
    assert model.describe()["rows_queued"] == 0
    assert np.mean(predicted[1:] == y[1:]) > 0.7


@pytest.mark.parametrize("low", [0.99, 0.495, 0])
def test_a_feature_that_was_never_missing_is_unknown(low):
    X = np.random.default_rng(0).random((20_000, 3))
    model = SDClassifier(seed=1)
    model.learn_many(X, (low < X[:, 0]) & (X[:, 0] < low + 0.01))
    X[:, 0] = np.nan
    assert 0.005 < model.predict_proba_many(X[:500])[:, 1].mean() < 0.02
    assert model.predict_proba_one({1: 0.5, 2: 0.5})[True] < 0.02
    for stray in "oops", "-":
        assert model.predict_proba_one({0: stray, 1: 0.5, 2: 0.5})[True] < 0.02
    assert model.reasons_one({1: 0.5, 2: 0.5}).get(0, 0) == 0
    model.learn_many(X[:1], [False])
    assert model.predict_proba_many(X[:500])[:, 1].mean() < 0.02


def test_a_new_category_among_a_few_old_ones_is_unknown():
    plans = np.random.default_rng(0).choice(["free", "paid", "trial"], 8_000, p=[0.9, 0.08, 0.02])
    model = SDClassifier(seed=1)
    model.learn_many([{"plan": plan} for plan in plans.tolist()], plans == "trial")
    assert 0.01 < model.predict_proba_one({"plan": "Free"})[True] < 0.04


def test_being_missing_is_learned_once_there_is_evidence():
    X, y = noisy(9_000, 0.05)
    X[5_000::20, 3], y[5_000::20] = np.nan, True
    model = SDClassifier(seed=1)
    model.learn_many(X, y)
    assert model.predict_proba_many(X[5_000::20])[:, 1].mean() > 0.8


def test_late_labels_do_not_make_the_mix_overconfident():
    """The last few labels tell everything when they are fresh, and nothing when they are late."""
    rng = np.random.default_rng(0)
    y = np.repeat(rng.integers(2, size=500), 20)
    examples, model = read_examples(rng.random((len(y), 3)), y), SDClassifier(seed=1)
    votes = np.full((len(y), model.n_served), np.nan, np.float32)
    proba = model.replay_examples(replace(examples, votes=votes), (np.arange(len(y)) - 300).clip(0))
    assert -np.log(proba[np.arange(len(y)), y][5_000:]).mean() < 0.73


def test_a_replay_in_one_call_is_answering_and_learning_in_turn():
    X, y = noisy(700, 0.3)
    examples, (whole, single) = read_examples(X, y), (SDClassifier(seed=1) for _ in range(2))
    votes = np.full((700, whole.n_served), np.nan, np.float32)
    proba = whole.replay_examples(replace(examples, votes=votes), (np.arange(700) - 40).clip(0))
    served = []
    for i in range(700):
        if i > 40:
            single.learn_examples(replace(examples[i - 41 : i - 40], votes=served[i - 41].votes))
        served.append(single.answer_batch(examples.batch[i : i + 1], votes=True))
    assert np.array_equal(proba[100:], [answer.proba[0] for answer in served[100:]])


@pytest.mark.parametrize("n", [400, 3_000])
def test_a_block_of_corrections_is_reflected_and_is_no_run(n):
    model, (X, y) = SDClassifier(seed=1), noisy(n, 0.07, seed=3)
    model.learn_many(*noisy(5_000, 0.07))
    votes = model.answer_batch(read_examples(X, y).batch, votes=True).votes
    model.learn_examples(replace(read_examples(X, np.zeros(n, bool)), votes=votes))
    old = Coded.of([False] * y.sum())
    model.learn_examples(replace(read_examples(X[y], y[y]), votes=votes[y], replaced=old))
    assert model.rows_learned == 5_000 + n
    assert 0.035 < mean_probability(model) < 0.14


def test_corrections_overturn_what_was_learned():
    X = np.random.default_rng(0).random((2_000, 2))
    model, is_bad = SDClassifier(seed=1), X[:, 0] > 0.8
    model.learn_many(X, np.zeros(2_000, bool))
    corrections = read_examples(X[is_bad], is_bad[is_bad])
    model.learn_examples(replace(corrections, replaced=Coded.of([False] * is_bad.sum())))
    assert np.mean(model.predict_many(X[::-1, :] * [1, 0.9]) == is_bad[::-1]) > 0.95


def test_a_file_opens_after_its_size_is_retuned(monkeypatch):
    model, (X, y) = SDClassifier(seed=1), noisy(9_000, 0.3)
    model.learn_many(X, y)
    for other in "small", "large":
        monkeypatch.setitem(sizes.SIZES, "default", sizes.SIZES[other])
        opened = sdstream.loads(model.to_bytes())
        assert np.allclose(opened.predict_proba_many(X), model.predict_proba_many(X), atol=0.15)
        opened.learn_many(*noisy(20_000, 0.3, seed=1))
        assert 0.25 < mean_probability(sdstream.loads(opened.to_bytes())) < 0.35
        monkeypatch.undo()
