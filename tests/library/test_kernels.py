"""Each clever kernel beside a few plain lines."""

import numpy as np
import pytest

from sdstream import SDClassifier
from sdstream.inputs.cells import are_categories
from sdstream.sd import mix
from sdstream.sd.inspection import recent_rows
from sdstream.sd.votes import neighbours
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
        scores = reading.scores.reshape(mix.N_VOTES + 1, -1)[:, : len(proba)]
        yield model._learner, reading, scores, np.array(list(proba.values()))


def plain_bin(bins, f, cell):
    marks, n = bins.marks[bins.first[f] : bins.first[f + 1]], bins.numbers[f]
    if cell == cell:
        return 1 + np.searchsorted(marks[1:n], cell)
    if not are_categories(np.array([cell]))[0]:
        return 0
    same = np.flatnonzero(marks.view(np.int64) == np.float64(cell).view(np.int64))
    return same[0] if len(same) else n + 1


def plain_cover(learner, index, row):
    rejecting = np.bitwise_or.reduce(index[learner.bins.first[:-1] + row])
    return np.flatnonzero(
        np.unpackbits((rejecting | index[-1]).view(np.uint8), bitorder="little") == 0
    )


def test_bins_agree_with_a_search(model):
    learner = model[0]._learner
    cells, _ = recent_rows(learner, 50)
    for i, row in enumerate(cells, learner.ring.rows - 50):
        expected = [plain_bin(learner.bins, f, cell) for f, cell in enumerate(row)]
        assert learner.ring.bins[i, : len(row)].tolist() == expected


def test_the_cover_and_its_sums_agree_with_testing_every_feature(model):
    for learner, reading, _, _ in readings(model):
        assert 0 < len(learner.bins.dense) < len(learner.bins.numbers)
        cover = plain_cover(learner, learner.job.indexes[learner.job.live], reading.row[0])
        assert reading.cover.ids[: reading.cover.size].tolist() == cover.tolist()
        sums = learner.votes[cover].sum(axis=0)
        assert np.allclose(reading.sums[: len(sums)], sums, atol=1e-4)


def test_probabilities_are_the_softmax_of_the_mixed_votes(model):
    for learner, _, scores, proba in readings(model):
        odds = np.exp(
            learner.mix.weights[: mix.N_VOTES] @ scores[:-1] + learner.mix.offsets[: len(proba)]
        )
        assert np.allclose(proba, odds / odds.sum(), atol=1e-5)


def test_each_blocks_nearest_row_agrees_with_brute_force(model):
    for learner, reading, _, _ in readings(model):
        window, ring, first = learner.window, learner.ring, learner.bins.first[:-1]
        newest = (ring.rows - 1) // 64
        points = window.places[first + ring.bins[: ring.rows]][:, window.features].astype(int)
        query = window.places[first + reading.row[0]][window.features]
        halves = np.square(points - query).sum(axis=1) / 2
        found = reading.search.nearest.reshape(-1, 64) >> neighbours.CLASS_BITS
        for vote, n_tiles in enumerate(np.minimum(neighbours.TILES, len(window.tiles))):
            start = 64 * max(newest + 1 - n_tiles, ring.oldest // 64)
            assert np.allclose(
                found[vote], [halves[start + b :: 64].min() for b in range(64)], atol=1
            )


def test_a_new_rectangles_counts_are_those_of_the_recent_rows_inside_it(model):
    learner = model[0]._learner
    job, ring = learner.job, learner.ring
    counts = np.zeros((len(learner.votes), learner.n_classes))
    for row in range(max((job.end - 1) // 64 * 64 - 960, job.oldest), job.end):
        counts[
            plain_cover(learner, job.indexes[1 - job.live], ring.bins[row]), ring.classes[row]
        ] += 1
    assert job.n_new > 0
    assert np.array_equal(job.new_counts[: job.n_new], counts[job.new_slots[: job.n_new]])
