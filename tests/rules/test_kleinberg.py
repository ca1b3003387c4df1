"""Kleinberg's discriminant, measures and embedding against the paper's formulas in numpy."""

import functools
import itertools

import numpy as np
import pandas as pd
import pytest
from river import checks, datasets, linear_model, optim

import sdstream
from sdstream import (
    InputError,
    KleinbergClassifier,
    SDClassifier,
    StochasticEmbedding,
    measure,
)
from sdstream.inputs.batches import read_batch
from sdstream.kleinberg.discriminant import VACANT
from sdstream.rectangles.covers import unpacked
from tests.problems import gaussians, mixed, picture


@functools.cache
def pixels():
    whole = picture()
    lot = np.random.default_rng(0).random(len(whole.y))
    X = whole.X.to_numpy()
    return X[lot < 0.1], whole.y[lot < 0.1], X[lot > 0.8], whole.y[lot > 0.8]


def covers(model, X):
    return unpacked(model._covers(model._encode(read_batch(X)))).astype(float)


def rates_and_slots(model, X, y):
    """r(M, TR_c) for each class, and which rectangles each ordered pair of classes has."""
    chi = covers(model, X)
    r = [chi[y == label].mean(axis=0) for label in model.classes]
    pairs = itertools.permutations(range(len(r)), 2)
    return r, {(i, j): model._slots_of(model._order[i], model._order[j]) for i, j in pairs}


def scores(model, X):
    return np.array([list(model.scores_one(dict(enumerate(x))).values()) for x in X])


def accuracy(model, X, y):
    return np.mean(model.predict_many(X) == y)


@pytest.mark.parametrize(("combine", "reduce"), [("mean", np.nanmean), ("least", np.nanmin)])
def test_a_fitted_models_scores_are_the_papers_k(combine, reduce):
    X, y, queries, _ = pixels()
    model = KleinbergClassifier(120, combine=combine, seed=1, balanced=True).fit(X, y)
    r, slots = rates_and_slots(model, X, y)
    chi, Y = covers(model, queries[::20]), np.full((len(queries[::20]), 3, 3), np.nan)
    for (i, j), own in slots.items():
        assert abs(r[i] - r[j])[own].min() >= 0.1
        Y[:, i, j] = (2 * (chi[:, own] - r[j][own]) / (r[i] - r[j])[own] - 1).mean(axis=1)
    k = reduce(Y, axis=2)
    assert scores(model, queries[::20]) == pytest.approx(k)
    assert accuracy(model, queries[::20], np.array(model.classes)[k.argmax(axis=1)]) > 0.99


def test_the_type_u_form_compares_the_share_of_covers_with_its_midpoint():
    sample = gaussians(1_500, 1)
    X = sample.X.to_numpy()
    model = KleinbergClassifier(60, form="U", seed=1).fit(X, sample.y)
    r, slots = rates_and_slots(model, X, sample.y)
    favoured = np.where(r[0] > r[1], covers(model, X), 1 - covers(model, X))[:, slots[0, 1]]
    U = favoured.mean(axis=1)
    first, second = (U[sample.y == label].mean() for label in model.classes)
    assert scores(model, X)[:, 0] == pytest.approx((2 * U - first - second) / (first - second))


def test_two_gaussians_are_within_half_a_point_of_bayes_by_150_rectangles():
    sample, fresh = gaussians(2_000, 1), gaussians(20_000, 2)
    model = KleinbergClassifier(150, seed=1).fit(sample.X, sample.y)
    assert fresh.excess(model.predict_many(fresh.X)) < 0.5


def test_more_rectangles_sharpen_the_picture_and_the_least_is_chosen_where_the_mean_fails():
    X, y, *test = pixels()
    models = [KleinbergClassifier(n, seed=1).fit(X, y) for n in (6, 60, 600)]
    found = [accuracy(model, *test) for model in models]
    assert found == sorted(found)
    assert found[-1] > 0.95
    assert models[-1].describe()["combine"] == "least"


def test_fit_starts_afresh_takes_a_table_sorted_by_class_and_can_go_on_learning():
    sample, fresh = mixed(18_000, 1), mixed(1_000, 2)
    order = np.argsort(sample.y, kind="stable")
    model = KleinbergClassifier(600, 0.05, seed=1)
    model.learn_one({"other": 1}, "other")
    assert model.fit(sample.X.iloc[order], sample.y[order]) is model
    assert (model.classes, model.rows_learned) == ([0, 1, 2], 18_000)
    assert fresh.excess(model.predict_many(fresh.X)) < 6
    copy = sdstream.loads(model.to_bytes())
    for each in model, copy:
        each.learn_many(sample.X[:600], sample.y[:600])
    assert model.predict_proba_many(fresh.X).equals(copy.predict_proba_many(fresh.X))


def test_fit_heeds_weights_and_a_refused_table_changes_nothing():
    X, y = [{"x": i % 2} for i in range(200)], [i % 4 < 2 for i in range(200)]
    w = [1.0 if label == row["x"] else 0.01 for row, label in zip(X, y, strict=True)]
    model = KleinbergClassifier(20, seed=1).fit([*X, {"z": 1}], [*y, "never"], [*w, 0])
    assert [model.predict_one({"x": x}) for x in (0, 1)] == [False, True]
    assert set(model.classes) == {True, False}
    before = model.to_bytes()
    for table in ([], []), (X, y[1:]), ([{"x": object()}], [1]), (X, y, [0] * 200):
        with pytest.raises(InputError):
            model.fit(*table)
    assert model.to_bytes() == before


@pytest.mark.parametrize("rows", [[{}] * 6, [{"x": 1}] * 6])
@pytest.mark.parametrize("y", [[0] * 6, [0, 1, 1, 1, 1, 0]])
def test_rows_that_cannot_be_told_apart_get_the_class_frequencies(rows, y):
    model = KleinbergClassifier(seed=1).fit(rows, y)
    assert model.predict_proba_one({})[0] == pytest.approx(y.count(0) / 6, abs=1e-3)


def test_threads_batches_and_reloading_agree_to_the_bit_past_the_rings_length():
    sample = mixed(18_000, 3)
    inline, threaded = (KleinbergClassifier(96, seed=1, background=on) for on in (False, True))
    rows = sample.X[:700].to_dict("records")
    for row, label in zip(rows, sample.y.tolist(), strict=False):
        inline.learn_one(row, label)
    inline.learn_many(sample.X[700:], sample.y[700:])
    for start in range(0, 18_000, 1_111):
        threaded.learn_many(sample.X[start : start + 1_111], sample.y[start : start + 1_111])
        threaded = sdstream.loads(threaded.to_bytes())
    assert inline.predict_proba_many(sample.X).equals(threaded.predict_proba_many(sample.X))
    assert inline.describe()["rectangles_retired"] > 500


def test_live_rates_follow_a_reversal_and_faded_rectangles_are_dropped():
    rng = np.random.default_rng(0)
    X = rng.random((9_000, 2))
    model = KleinbergClassifier(128, seed=1)
    model.learn_many(X[:3_000], X[:3_000, 0] > 0.5)
    model.learn_many(X[3_000:], X[3_000:, 0] < 0.5)
    assert accuracy(model, X, X[:, 0] < 0.5) > 0.9
    model.learn_many(np.full((9_000, 2), 0.5), rng.random(9_000) < 0.5)
    assert model.describe()["rectangles"] < 64


def test_the_measures_follow_the_papers_definitions():
    X, y, X_test, y_test = pixels()
    model = KleinbergClassifier(300, seed=1).fit(X, y)
    found, (r, slots) = measure(model, X, y, X_test, y_test), rates_and_slots(model, X, y)
    assert len(found.pairs) == 6
    for (i, j), own in slots.items():
        pair, gaps = found.pairs[model.classes[i], model.classes[j]], (r[i] - r[j])[own]
        ours, theirs = (covers(model, X[y == model.classes[c]])[:, own] for c in (i, j))
        wins = [((2 * (chi - r[j][own]) / gaps - 1).mean(axis=1) >= 0) for chi in (ours, theirs)]
        d = abs(gaps).min()
        assert (pair.n_rectangles, pair.enrichment_degree) == (own.sum(), pytest.approx(d))
        assert pair.neutrality_degree == pytest.approx(((r[3 - i - j] - r[j])[own] / gaps).max())
        coverage = np.where(gaps > 0, ours, 1 - ours).mean(axis=1)
        assert pair.uniformity == pytest.approx(1 - 2 * coverage.std())
        assert pair.separation == pytest.approx(wins[0].mean() - wins[1].mean())
        assert pair.bound == pytest.approx(1 - 2 / (d * d * own.sum()))
        assert pair.separation > pair.bound
        assert pair.rectangles_needed(10) == pytest.approx(20 / d**2, abs=1)
    drop = accuracy(model, X, y) - accuracy(model, X_test, y_test)
    assert found.projectability == pytest.approx(1 - drop)
    assert 0.95 < found.weak_projectability < 1


def test_an_sd_classifier_is_measured_too_and_other_models_are_refused():
    sample = gaussians(2_000, 1)
    model = SDClassifier(seed=1)
    model.learn_many(sample.X, sample.y)
    found = measure(model, sample.X, sample.y)
    assert found.pairs[0, 1].n_rectangles > 300
    assert found.pairs[0, 1].separation > 0.6
    assert found.pairs[0, 1].neutrality_degree is found.projectability is None
    with pytest.raises(InputError, match="rectangles"):
        measure(sdstream.KNNClassifier(), sample.X, sample.y)
    with pytest.raises(InputError, match="class"):
        measure(KleinbergClassifier(), sample.X, sample.y)


def test_the_embeddings_mean_is_the_signed_distance_from_the_papers_hyperplane():
    sample = gaussians(500, 1)
    model = KleinbergClassifier(40, seed=1).fit(sample.X, sample.y)
    embedding, rows = StochasticEmbedding(model), sample.X.to_dict("records")
    table = embedding.transform_many(sample.X)
    assert table.equals(pd.DataFrame(map(embedding.transform_one, rows)))
    k = [model.scores_one(row)[model.classes[0]] for row in rows]
    assert table.mean(axis=1).tolist() == pytest.approx(k)
    assert StochasticEmbedding().transform_one(rows[0]) == {}


def test_a_linear_model_behind_the_embedding_learns_a_disc():
    X = np.random.default_rng(0).normal(size=(2_000, 2))
    pipeline = StochasticEmbedding(seed=1) | linear_model.LogisticRegression(optim.SGD(0.001))
    right = []
    for a, b in X.tolist():
        right.append(pipeline.predict_one({"a": a, "b": b}) == (a * a + b * b < 1.4))
        pipeline.learn_one({"a": a, "b": b}, a * a + b * b < 1.4)
    assert np.mean(right[-500:]) > 0.92


def test_the_embedding_passes_rivers_checks_when_they_give_it_classes():
    embedding = StochasticEmbedding(KleinbergClassifier(16, seed=1), seed=1)
    checks.check_estimator(embedding)
    for check in checks.yield_checks(embedding):
        if check.__name__ in embedding._unit_test_skips():
            check(embedding.clone(), dataset=datasets.Phishing().take(200))


@pytest.mark.parametrize(
    "settings",
    [{"n_rectangles": 0}, {"enrichment": 0}, {"depth": 16}, {"combine": "max"}, {"form": "x"}],
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(InputError, match=f"{next(iter(settings))} must be"):
        KleinbergClassifier(**settings)


def test_fit_tells_rare_classes_apart_in_a_table_longer_than_the_ring():
    X, y = np.random.default_rng(0).random((100_000, 2)), np.zeros(100_000, int)
    y[:15] = np.repeat([1, 2, 3], 5)
    X[:, 0] += 2 * y
    model = KleinbergClassifier(120, seed=1, balanced=True).fit(X, y)
    assert (model.predict_many(X[:100]) == y[:100]).all()


@pytest.mark.parametrize("learn", ["fit", "learn_many"])
def test_every_class_is_served_when_there_are_more_pairs_than_rectangles(learn):
    rng = np.random.default_rng(0)
    y = rng.integers(60, size=2_500)
    X = 4 * rng.normal(size=(60, 8))[y] + rng.normal(size=(2_500, 8))
    model = KleinbergClassifier(1_200, seed=1)
    getattr(model, learn)(X[:2_000], y[:2_000])
    assert (model.predict_many(X[2_000:]) == y[2_000:]).mean() > 0.85


def test_weak_projectability_counts_only_live_rectangles_and_needs_a_whole_test_set():
    X, y, X_test, y_test = pixels()
    model = KleinbergClassifier(60, seed=1).fit(X, y)
    pairs = model._collection.learner.pairs
    pairs[1:] = VACANT
    moves = [
        covers(model, X[y == c])[:, 0].mean() - covers(model, X_test[y_test == c])[:, 0].mean()
        for c in model.classes
    ]
    found = measure(model, X, y, X_test, y_test)
    assert found.weak_projectability == pytest.approx(1 - np.abs(moves).mean())
    with pytest.raises(InputError, match="both X_test and y_test"):
        measure(model, X, y, y_test=y_test)
