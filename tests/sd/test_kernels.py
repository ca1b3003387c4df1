"""Each clever kernel beside a few plain lines."""

import numba
import numpy as np
import pytest

from sdstream import SDClassifier
from sdstream.inputs.cells import are_categories
from sdstream.native.state import aligned, opened
from sdstream.rectangles.bins import blank_bins
from sdstream.rectangles.cuts import TAIL_BINS, choose_bins, sort_columns
from sdstream.rectangles.ring import last_rows
from sdstream.sd import layout, mix, pairs
from sdstream.sd.ballot import N_SCORES, SCORES
from sdstream.sd.votes.linear import Linear
from sdstream.sd.votes.rectangles import Rectangles
from tests.streams import restless


@pytest.fixture(scope="module", params=[3, 21])
def model(request):
    rows, labels = restless(5_000)
    rng = np.random.default_rng(0)
    for i, row in enumerate(rows):  # sparse features, some of which matter
        flags = rng.integers(90, size=4).tolist()
        row |= {f"flag{flag}": 1 for flag in flags}
        labels[i] += str(min(flags) % (request.param // 3))
    model = SDClassifier(seed=1)
    model.learn_many(rows, labels)
    model.to_bytes()  # waits for the job
    model._learner.reading.margin = np.inf
    return model, rows[-200::10]


def readings(model):
    model, rows = model
    for x in rows:
        proba = model.predict_proba_one(x | {"a": 0.4})
        reading = model._learner.reading
        scores = reading.scores.reshape(N_SCORES + 1, -1)[:, : len(proba)]
        yield model._learner, reading, scores, np.array([proba[c] for c in model._labels])


def plain_bin(bins, f, cell):
    marks, n = bins.marks[bins.first[f] : bins.first[f + 1]], bins.numbers[f]
    if cell == cell:
        return 1 + np.searchsorted(marks[1:n], cell)
    if not are_categories(np.array([cell]))[0]:
        return 0
    same = np.flatnonzero(marks.view(np.int64) == np.float64(cell).view(np.int64))
    return same[0] if len(same) else n + 1


def plain_cover(learner, index, row):
    rejecting = np.bitwise_or.reduce(index[learner.core.bins.first[:-1] + row])
    return np.flatnonzero(
        np.unpackbits((rejecting | index[-1]).view(np.uint8), bitorder="little") == 0
    )


def test_bins_agree_with_a_search(model):
    learner = model[0]._learner
    cells = learner.core.ring.cells[last_rows(learner.core.ring, 50) % len(learner.core.ring.cells)]
    for i, row in enumerate(cells, learner.core.ring.rows - 50):
        expected = [plain_bin(learner.core.bins, f, cell) for f, cell in enumerate(row)]
        assert learner.core.ring.bins[i, : len(row)].tolist() == expected


def test_the_cover_and_its_sums_agree_with_testing_every_feature(model):
    for learner, reading, _, _ in readings(model):
        assert 0 < len(learner.core.bins.dense) < len(learner.core.bins.numbers)
        cover = plain_cover(
            learner, learner.core.job.indexes[learner.core.job.live], reading.row[0]
        )
        assert reading.cover.ids[: reading.cover.size].tolist() == cover.tolist()
        sums = learner.rectangles.table[cover].sum(axis=0)
        assert np.allclose(layout.room_of(reading, Rectangles).sums[: len(sums)], sums, atol=1e-4)


def test_probabilities_are_the_softmax_of_the_mixed_votes(model):
    for learner, _, scores, proba in readings(model):
        odds = np.exp(
            learner.mix.weights[:N_SCORES] @ scores[:-1] + learner.mix.offsets[: len(proba)]
        )
        assert np.allclose(proba, odds / odds.sum(), atol=1e-5)


def test_a_new_rectangles_counts_are_those_of_the_recent_rows_inside_it(model):
    learner = model[0]._learner
    job, ring = learner.core.job, learner.core.ring
    counts = np.zeros((len(learner.rectangles.table), learner.core.n_classes))
    for row in range(max((job.end - 1) // 64 * 64 - 960, job.oldest), job.end):
        counts[
            plain_cover(learner, job.indexes[1 - job.live], ring.bins[row]), ring.classes[row]
        ] += 1
    assert job.n_new > 0
    assert np.array_equal(job.new_counts[: job.n_new], counts[job.new_slots[: job.n_new]])


def test_the_linear_vote_is_a_dot_product_of_standardised_numbers_and_bins(model):
    for learner, reading, scores, proba in readings(model):
        core, weights = learner.core, layout.vote_of(learner, Linear).weights
        expected = weights[-1].astype(float)
        for f, (cell, b) in enumerate(zip(reading.cells[0], reading.row[0], strict=True)):
            if f in core.bins.dense or b != core.bins.usual[f]:
                standard = np.clip((cell - core.centres[f]) * core.scales[f], -3, 3)
                line, value = (1, standard) if cell == cell else (int(b), 1)
                expected += weights[core.bins.first[f] + line] * value
        assert np.allclose(scores[SCORES.index("linear")], expected[: len(proba)], atol=1e-4)


@numba.njit
def tune(address, scores, p, n_classes, y):
    mix.tune(opened(mix.Mix, address), scores, p, n_classes, y, 1.0)


def test_tuning_is_a_newton_step_with_the_inverted_curvature():
    rng, tuned = np.random.default_rng(0), mix.make_mix()
    tuned.weights[:N_SCORES], tuned.most_recent, tuned.delay = 0.4, 1.0, 1e30
    weights, curvature = np.full(N_SCORES, 0.4), np.eye(N_SCORES) / mix.FIRST_SPREAD
    for y in rng.integers(3, size=20):
        scores, p = aligned((N_SCORES + 1, 8), np.float32), aligned(8, np.float32)
        scores[:N_SCORES, :3] = rng.normal(0, 0.2, (N_SCORES, 3))
        odds = np.exp(weights @ scores[:N_SCORES, :3])
        p[:3] = odds / odds.sum()
        gaps = scores[:N_SCORES, :3] - (scores[:N_SCORES] @ p)[:, None]
        curvature += gaps * np.where(np.arange(3) == y, p[:3].clip(mix.LEAST_CURVE), p[:3]) @ gaps.T
        weights += np.linalg.solve(curvature, gaps[:, y])
        tune(tuned.address, scores.ravel(), p, 3, y)
    assert np.allclose(tuned.weights[:N_SCORES], weights, atol=1e-5)


def test_bins_hold_their_shares_and_the_commonest_categories():
    from sdstream.inputs.cells import category_cells

    rng = np.random.default_rng(0)
    towns = category_cells([f"t{i}" for i in range(600)])
    town = np.repeat(np.arange(600), np.where(np.arange(600) < 100, 5, 1))
    sample = np.column_stack([rng.lognormal(size=1_000), rng.integers(5, size=1_000), towns[town]])
    bins = choose_bins(blank_bins(3), np.arange(3, dtype=np.int32), sort_columns(sample), 40, True)
    found = [[plain_bin(bins, f, cell) for cell in sample[:, f]] for f in range(3)]
    widths = 0.5 ** (TAIL_BINS - np.minimum(np.arange(40), np.arange(40)[::-1])).clip(0)
    assert np.allclose(np.bincount(found[0])[1:], 1_000 * widths / widths.sum(), atol=2)
    assert found[1] == (sample[:, 1] + 1).tolist()
    assert len(set(found[2][:500])) == 100
    assert min(found[2][:500]) > bins.numbers[2] + 1


@pytest.mark.parametrize("sign", [-1, 1, 0])
def test_the_chosen_pair_is_the_one_that_a_search_finds(sign):
    sample = np.random.default_rng(0).normal(size=(1_000, 5))
    y = abs(sample[:, 1] + sign * sample[:, 3]) < 0.5

    def misses(a, b, kind):
        band = np.rint(2 * (sample[:, a] + kind * sample[:, b]))
        return sum(min(y[band == k].sum(), (~y[band == k]).sum()) for k in np.unique(band))

    every = [(a, b, kind) for b in range(5) for a in range(b) for kind in (-1, 1)]
    best = min(every, key=lambda pair: misses(*pair))
    expected = [list(best)] if misses(*best) < min(misses(f, f, 0) for f in range(5)) else []
    chosen = pairs.choose_pairs(
        np.zeros((0, 3), np.int32), sample, y.astype(np.uint16), np.arange(5), 0
    )
    assert chosen.tolist() == expected
    assert len(expected) == abs(sign)
