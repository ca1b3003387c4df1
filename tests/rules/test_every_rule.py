"""What each rule of the two papers promises beyond the library's contract."""

import functools

import numpy as np
import pytest
from river import checks

import sdstream
from sdstream import KleinbergClassifier, ModelFileError
from sdstream.explain.explanation import Explanation
from sdstream.persistence import modelfile
from sdstream_client import Client
from tests.daemons import START_SECONDS, Daemon
from tests.library.test_model_file import leaves
from tests.problems import mixed

KINDS = [kind for kind in sdstream.KINDS if kind != "sd"]


def small(kind, **settings):
    sizes = {"kleinberg": {"n_rectangles": 64}, "registered-nn": {"queries": [{"hour": 3}]}}
    return sdstream.create(kind, seed=1, **sizes.get(kind, {}), **settings)


@pytest.mark.parametrize("kind", KINDS)
def test_every_check_of_river_passes(kind):
    model = KleinbergClassifier(64) if kind == "kleinberg" else sdstream.create(kind)
    assert not model._unit_test_skips()
    checks.check_estimator(model)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("balanced", [False, True])
def test_an_explanation_adds_up_and_changes_nothing(kind, balanced):
    sample, model = mixed(1_500, 1), small(kind, balanced=balanced)
    assert model.explain_one({}).label is None
    model.learn_one({"hour": 1}, 2)
    assert (model.explain_one({}).label, model.explain_one({}).rival) == (2, None)
    model.learn_many(sample.X, sample.y)
    before = model.to_bytes()
    for x in sample.X[:10].to_dict("records"):
        found, proba = model.explain_one(x, top=3), model.predict_proba_one(x)
        p, q = proba[found.label], proba[found.rival]
        assert (found.label, found.probability) == (model.predict_one(x), p)
        assert found.score == pytest.approx(np.log(p / q) if kind == "kleinberg" else p - q)
        assert sum(r.vote for r in found.rules) + found.remainder == pytest.approx(found.score)
        assert 0 < len(found.rules) <= 3
        assert Explanation.from_dict(found.to_dict()) == found
        if kind != "kleinberg":
            everything = model.explain_one(x, top=10_000)
            assert everything.rest["all other votes"] == pytest.approx(0, abs=1e-9)
    assert model.to_bytes() == before


def test_a_rectangles_vote_is_what_covering_the_row_adds():
    X, y = [{"x": i} for i in range(100)], ["low"] * 50 + ["high"] * 50
    model = KleinbergClassifier(1, seed=1).fit(X, y)
    low, high = (model.explain_one({"x": x}) for x in (3, 97))
    (rule,) = low.rules + high.rules
    assert rule.text[:3] in ("x <", "x >")
    assert rule.vote == pytest.approx(low.score + high.score)


def test_a_box_and_a_neighbour_are_named_in_the_users_terms():
    X = [{"day": f"2024-05-{1 + i % 20:02}", "shop": "ab"[i // 20 % 2]} for i in range(400)]
    y = [x["shop"] == "a" and x["day"] <= "2024-05-10" for x in X]
    texts = []
    for kind in "partition", "sequential-nn":
        model = sdstream.create(kind)
        model.learn_many(X, y)
        texts.append(model.explain_one(X[0]).rules[0].text)
    assert "day <= 2024-05-10" in texts[0]
    assert "shop in {a}" in texts[0] or "shop not in {b}" in texts[0]
    assert texts[1].endswith(": day = 2024-05-01, shop = a")


@pytest.mark.parametrize("kind", KINDS)
def test_words_from_a_large_vocabulary_teach_their_signal_in_bounded_memory(kind):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=1_500).tolist()
    words = (np.minimum(rng.zipf(1.1, 12), 100_000) for _ in y)
    rows = [dict.fromkeys([*map(int, w), f"cue{c}"], 1) for w, c in zip(words, y, strict=True)]
    model = small(kind)
    model.learn_many(rows[:1_300], y[:1_300])
    assert np.mean(model.predict_many(rows[1_300:]) == y[1_300:]) > 0.85
    assert len(model.features) <= 1_024


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "registered-nn"])
def test_one_positive_in_a_thousand_is_found_and_not_overrated(kind):
    rng = np.random.default_rng(0)
    X, y = rng.random((16_000, 2)), np.arange(16_000) % 1_000 == 500
    hidden, apart = small(kind), small(kind)
    hidden.learn_many(X, y)
    assert 0.0003 < hidden.predict_proba_many(rng.random((4_000, 2)))[:, 1].mean() < 0.003
    apart.learn_many(X + 2 * y[:, None], y)
    assert apart.predict_many(X[:100] + 2).mean() > 0.9
    assert apart.predict_many(X[:1_000]).mean() < 0.01


def wrong_values(value):
    if not isinstance(value, np.ndarray):
        return [-1, 0, 2**40, float("nan"), None]
    extremes = [np.nan, -1, 0, np.inf] if value.dtype.kind == "f" else [-2, 0, 30_000]
    filled = [np.full(value.shape, extreme).astype(value.dtype) for extreme in extremes]
    return [*filled, value[1:], value[..., 1:], value[::-1].copy()]


@pytest.mark.parametrize("kind", KINDS)
def test_wrong_contents_under_a_right_checksum_are_refused_or_harmless(kind):
    sample, model = mixed(100, 1), small(kind)
    rows, y = sample.X.to_dict("records"), sample.y.tolist()
    model.learn_many(rows, y)
    state, refused = modelfile.unpack(model.to_bytes()), 0
    for path in list(leaves(state["model"], ("model",))):
        place = functools.reduce(dict.get, path[:-1], state)
        right = place[path[-1]]
        for wrong in wrong_values(right):
            place[path[-1]] = wrong
            try:
                loaded = sdstream.loads(modelfile.dumps(state))
            except ModelFileError:
                refused += 1
                continue
            loaded.learn_many(rows[:8], y[:8])
            assert loaded.predict_proba_many(rows[:8]).sum(axis=1) == pytest.approx(1), path
        place[path[-1]] = right
    assert refused > 20


def test_a_killed_daemon_restores_every_rule_to_the_bit(tmp_path):
    sample = mixed(600, 1)
    rows, y = sample.X.to_dict("records"), sample.y.tolist()
    models = {kind: small(kind) for kind in KINDS}
    with Daemon(tmp_path, "--kind", "sequential-nn") as daemon:
        for kind, model in models.items():
            with Client(daemon.endpoint, model=kind, timeout=START_SECONDS) as client:
                client.create_model(kind, model.describe()["settings"])
                for learner in client, model:
                    learner.learn_many(rows[:590], y[:590])
                    learner.learn_one(rows[590], y[590])
        daemon.kill()
        daemon.start()
        for kind, model in models.items():
            with Client(daemon.endpoint, model=kind, timeout=START_SECONDS) as client:
                for x in *rows[591:], {"hour": 3}:
                    assert client.predict_proba_one(x) == model.predict_proba_one(x)
                assert client.explain_one(rows[599]) == model.explain_one(rows[599])
