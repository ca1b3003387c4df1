"""The rectangles' votes from round to round, beside a few plain lines."""

import numpy as np
import pytest

from sdstream import SDClassifier
from sdstream.rectangles.covers import unpacked
from sdstream.sd import learner
from sdstream.sd.votes import rectangles


def noisy(n, sharpness, offset=0.0, seed=0):
    """Rows, their classes, and each one's true chance of class 1."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 6))
    chances = 1 / (1 + np.exp(-sharpness * np.tanh(X[:, 0] * X[:, 1] + X[:, 2]) - offset))
    return X, (rng.random(n) < chances).astype(int), chances


def trained(X, y):
    model = SDClassifier(seed=1, background=False)
    model.learn_many(X, y)
    return model


def loss(chances, p):
    return -np.mean(chances * np.log(p) + (1 - chances) * np.log1p(-p))


def settled_chances(model, X):
    settled = model._learner.rectangles.parts(2)["settled"]
    leads = settled[:, model._numbers[1]] - settled[:, model._numbers[0]]
    return 1 / (1 + np.exp(-(unpacked(model._covers(X)) @ leads)))


@pytest.mark.parametrize("offset", [0, -3])
def test_the_settled_votes_do_not_learn_noise_by_heart(offset):
    model = trained(*noisy(20_000, 1.5, offset)[:2])
    X, _, chances = noisy(2_000, 1.5, offset, seed=1)
    assert model._learner.rectangles.penalty > 20
    assert loss(chances, settled_chances(model, X)) < 1.08 * loss(chances, chances)


def test_a_clean_problem_is_hardly_penalised():
    assert trained(*noisy(20_000, 100)[:2])._learner.rectangles.penalty < 5


@pytest.mark.parametrize("n_classes", [2, 5, 21])
def test_a_round_fades_the_counts_and_averages_the_settled_votes(n_classes):
    X, _, chances = noisy(5_000, 1)
    model = trained(X, np.argsort(np.argsort(chances)) * n_classes // len(X))
    model.to_bytes()  # waits for the job
    vote, job = model._learner.rectangles, model._learner.core.job
    n_rows, new = 5_000 - model._learner.faded, job.new_slots[: job.n_new].copy()
    before = {name: part.astype(float) for name, part in vote.parts(n_classes).items()}
    counts, recent = before["counts"] / vote.count_gains[:, None], before["recent"]
    counts[new], recent[new] = job.new_counts[: job.n_new], 0
    learner.next_round(model._learner.address, False)

    after = vote.parts(n_classes)
    counts *= rectangles.COUNT_FADE**n_rows
    gains = (counts.sum(axis=1) + rectangles.PRIOR_COUNT) ** -0.5
    assert min(len(new), n_rows) > 0
    assert np.allclose(vote.gains, gains, rtol=1e-4)
    assert np.allclose(after["counts"], counts * gains[:, None] ** 4, rtol=1e-4)
    assert np.allclose(after["recent"], recent * rectangles.RECENT_FADE**n_rows, rtol=1e-4)
    spans = (job.end - np.maximum(job.born, job.oldest)) * rectangles.AVERAGED
    shares = (job.end - job.start) / np.maximum(spans, job.end - job.start)
    moved = before["settled"] + (job.settled[:, :n_classes] - before["settled"]) * shares[:, None]
    assert np.allclose(after["settled"], moved, atol=1e-6)
    assert not after["settled"][new].any()
    assert np.allclose(job.strengths, np.square(moved).sum(axis=1), atol=1e-5)
