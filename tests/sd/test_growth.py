"""Growing a rectangle on bitsets, beside the same on rows."""

import numba
import numpy as np
import pytest

from sdstream import SDClassifier
from sdstream.native.state import opened
from sdstream.rectangles.grow import AGAINST, SMOOTHING, _best_test, _draw_tests, grow
from sdstream.sd.job import Job
from tests.streams import restless

LEAST = 40


@pytest.fixture(scope="module")
def job():
    model = SDClassifier(seed=1, background=False)
    model.learn_many(*(part[:3_000] for part in restless(4_000)))
    model.to_bytes()  # waits for the job, whose sample stays
    return model._learner.core.job


@numba.njit
def _grow(address, anchor):
    job = opened(Job, address)
    grow(job.sketch, job.sample, job.bins, anchor, LEAST, job.rng)


@numba.njit
def _choose(address, anchor, n_others, n_targets):
    job = opened(Job, address)
    sketch, sample, n_inside = job.sketch, job.sample, n_others + n_targets
    n = _draw_tests(sketch, sample.bins, job.bins, anchor, n_others, job.rng)
    return n, _best_test(sketch, sample, job.bins, anchor, n, n_inside, n_targets, LEAST)


def unpacked(words):
    return np.unpackbits(words.view(np.uint8), bitorder="little").astype(bool)


def test_the_rows_inside_are_those_that_pass_every_test(job):
    sketch, rows = job.sketch, job.sample.bins[: len(job.sample.classes)]
    for anchor in range(0, len(rows), 16):
        _grow(job.address, anchor)
        inside = np.ones(len(rows), bool)
        for f, rejected in zip(sketch.features[: sketch.n_features], sketch.rejected, strict=False):
            inside &= ~unpacked(rejected)[rows[:, f]]
        assert np.array_equal(unpacked(sketch.inside)[: len(rows)], inside)
        assert inside[anchor]
        assert LEAST <= inside.sum() < len(rows)


def plain_gain(values, is_target, mine, low, high, theirs):
    rate = is_target.mean()
    if low > high:
        likely = [b for b in set(values) - {theirs} if is_target[values == b].mean() >= rate]
        kept = np.isin(values, [mine, *likely])
    else:
        kept = ((low <= values) & (values <= high)) == (low <= mine <= high)
    excess = is_target[kept].sum() - kept.sum() * rate
    gain = excess**2 / (kept.sum() * (1 - kept.mean()) + SMOOTHING)
    return -1 if kept.sum() < LEAST else gain * (1 if excess > 0 else AGAINST)


def test_the_best_test_has_the_greatest_gain(job):
    sketch, classes, rng = job.sketch, job.sample.classes, np.random.default_rng(0)
    rows, n_subsets = job.sample.bins[: len(classes)], 0
    for anchor in range(0, len(rows), 8):
        inside = rng.random(len(rows)) < rng.uniform(0.04, 1)
        inside[anchor] = True
        targets = inside & (classes == classes[anchor])
        others = np.flatnonzero(inside & ~targets)
        for words, flags in (sketch.inside, inside), (sketch.targets, targets):
            words[: len(rows) // 64] = np.packbits(flags, bitorder="little").view(np.uint64)
        sketch.others[: len(others)] = others
        n, best = _choose(job.address, anchor, len(others), int(targets.sum()))
        gains = [
            plain_gain(rows[inside, f], targets[inside], rows[anchor, f], *test)
            for f, *test in sketch.tests[:n].tolist()
        ]
        assert (gains[best] if best >= 0 else -1) == pytest.approx(max(gains), rel=1e-3, abs=1e-6)
        n_subsets += sum(low > high for _, low, high, _ in sketch.tests[:n])
    assert n_subsets > 10
