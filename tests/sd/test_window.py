"""The neighbours' window and metric, beside brute force."""

import numpy as np
import pytest

from sdstream import SDClassifier, loads
from sdstream.sd import layout, metric
from sdstream.sd.votes.neighbours import ALL, TILES, Neighbours
from sdstream.sd.window import MIDDLE, NO_POINT, TAG_BITS, TAGS, TILE


def rings(n, seed=0):
    """Two features hold rings, and six are noise."""
    X = np.random.default_rng(seed).normal(size=(n, 8))
    return X, (np.hypot(X[:, 0], X[:, 1]) * 2).astype(int) % 3


def trained(X, y, **settings):
    model = SDClassifier(seed=1, background=False)
    model.learn_many(X, y, **settings)
    return model


@pytest.fixture(scope="module")
def model():
    return trained(*rings(12_000))


def vote_of(model):
    return layout.vote_of(model._learner, Neighbours)


def points_of(window):
    """A row for each place."""
    by_lane = window.tiles.reshape(len(window.tiles), -1, TILE, 4).transpose(0, 2, 1, 3)
    return by_lane.reshape(TILE * len(window.tiles), -1).astype(int)


def leaf_places(window):
    places = np.arange(TILE * window.first_leaf, TILE * (window.first_leaf + window.n_leaves))
    return places[window.keys[places] < NO_POINT]


def plain_points(model):
    """The remembered rows' coordinates and classes."""
    vote, core = vote_of(model), model._learner.core
    rows = np.arange(vote.first, core.ring.rows) % len(core.ring.classes)
    points = vote.metric.places[core.bins.first[:-1] + core.ring.bins[rows]]
    return points[:, vote.metric.features].astype(int), core.ring.classes[rows]


def searches(model, n):
    reading = model._learner.reading
    reading.margin, margin = np.inf, reading.margin
    for x in rings(n, seed=1)[0]:
        model.predict_one(dict(enumerate(x.tolist())))
        search = layout.room_of(reading, Neighbours)
        yield search, MIDDLE - search.query.point[:8].astype(int)
    reading.margin = margin


def test_every_row_is_in_the_leaf_whose_cell_holds_it(model):
    window, (points, classes) = vote_of(model).window, plain_points(model)
    places = leaf_places(window)
    numbers = window.numbers[places]
    assert sorted(numbers) == list(range(len(points)))
    assert np.array_equal(points_of(window)[places], points[numbers])
    assert np.array_equal(window.keys[places] & TAGS, classes[numbers])
    for place, point in zip(places[::40], points[numbers[::40]], strict=True):
        link = window.links[0]
        while link > 0:
            axis, cut = window.splits[link]
            link = window.links[2 * link + (point[axis] > cut)]
        assert place // TILE == window.first_leaf - link


def test_each_blocks_nearest_row_agrees_with_brute_force(model):
    window, (points, _) = vote_of(model).window, plain_points(model)
    held, n_found = points_of(window), 0
    for search, query in searches(model, 100):
        found = search.nearest.reshape(-1, TILE) >> TAG_BITS
        halves = np.square(points - query).sum(axis=1) / 2
        for k in range(ALL):
            start = TILE * ((len(points) - 1) // TILE + 1 - TILES[k])
            least = [halves[start + block :: TILE].min() for block in range(TILE)]
            assert np.allclose(found[k], least, atol=1)
        places = TILE * search.query.probed[:, None] + np.arange(TILE)
        probed = np.square(held[places] - query).sum(axis=2) / 2
        least = np.where(window.keys[places] < NO_POINT, probed, np.inf).min(axis=0)
        assert np.allclose(found[ALL][least < np.inf], least[least < np.inf], atol=1)
        n_found += found[ALL].min() <= halves.min() + 1
    assert n_found >= 95


def test_a_step_of_the_metric_follows_the_slope_of_its_loss():
    X, y = rings(4_000)
    model = trained(X[:2_999], y[:2_999])
    vote, x = vote_of(model), dict(enumerate(X[2_999].tolist()))
    model._learner.reading.margin = np.inf
    model.predict_one(x)
    query = layout.room_of(model._learner.reading, Neighbours).query
    places = (TILE * query.probed[: metric.LEAVES, None] + np.arange(TILE)).ravel()
    places = places[vote.window.keys[places] < NO_POINT]
    squares = np.square(points_of(vote.window)[places] - MIDDLE + query.point[:8].astype(int))
    label = model.classes[0]
    is_right = vote.window.keys[places] & TAGS == model._numbers[label]
    before = vote.metric.pending.astype(float)
    least = np.sqrt(squares @ before / 2 + 1).min()

    def weights(pending):
        behind = np.sqrt(squares @ pending / 2 + 1) - least
        return np.exp(-behind * metric.SHARPNESS / (least + metric.SOFTENING))

    def gain(pending):
        right, every = weights(pending)[is_right].sum(), weights(pending).sum()
        return np.log((right + metric.FLOOR) / (every + 3 * metric.FLOOR))

    slopes = (
        np.array([gain(before * (1 + 1e-6 * axis)) - gain(before) for axis in np.eye(8)]) / 1e-6
    )
    spread = weights(before) @ squares * before
    expected = metric.rate_at.py_func(3_000) * (slopes - slopes.sum() * spread / spread.sum())
    model.learn_one(x, label)
    assert np.abs(expected).max() > 1e-4
    steps = expected.clip(-metric.LONGEST_STEP, metric.LONGEST_STEP)
    assert np.allclose(np.log(vote.metric.pending / before), steps, rtol=0.01, atol=1e-5)


def test_the_metric_learns_which_features_matter(model):
    stretches = vote_of(model).metric.stretches
    assert stretches[:2].min() > stretches[2:8].max()
    X, y = rings(2_000, seed=2)
    assert np.mean(model.predict_many(X) == y) > 0.8


@pytest.mark.parametrize("n_values", [1, 3])
def test_rows_that_repeat_fill_no_more_leaves_than_there_are_different_ones(n_values):
    X = np.random.default_rng(0).integers(n_values, size=(3_000, 2)) * 1.0
    y = (X[:, 0] > 0) ^ (np.random.default_rng(1).random(3_000) < 0.1)
    model = trained(X, y)
    assert vote_of(model).window.n_leaves == n_values**2
    assert np.array_equal(model.predict_many(X), X[:, 0] > 0)


def test_a_loaded_model_has_the_same_window_after_light_rows_and_a_new_concept():
    X, _ = rings(5_600)
    y = (X[:, 0] > 0) ^ (np.arange(len(X)) >= 5_300)
    model = trained(X, y, w=np.where(np.arange(len(X)) % 3, 1.0, 0.2))
    window, again = vote_of(model).window, vote_of(loads(model.to_bytes())).window
    assert vote_of(model).first > 5_000
    assert 0 < len(leaf_places(window)) < window.size
    assert np.array_equal(places := leaf_places(window), leaf_places(again))
    assert np.array_equal(window.keys[places], again.keys[places])
    assert np.array_equal(points_of(window)[places], points_of(again)[places])
