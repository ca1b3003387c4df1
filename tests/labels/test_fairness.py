"""The kernel of the fairness rule against its plain statement."""

import math

import numpy as np
import pytest

from sdstream_daemon.labels import fairness


def plain_debts(codes, gaps, own, around):
    """Each class's debt after each row, when none is forgiven."""
    debts, unlabelled = np.zeros(3), np.zeros(3)
    for code, gap, expected in zip(codes, gaps, 0.25 * own + 0.75 * around, strict=True):
        debts = debts - np.log(1 - expected + expected / 8)
        debts[code] -= math.log(8)
        unlabelled += gap
        debts = debts.clip(0, np.minimum(unlabelled, 40))
        unlabelled[debts == 0] = 0
        yield debts


@pytest.mark.parametrize("share", [0.1, 0.9, 1])
def test_the_debts_are_those_of_the_plain_rule(share):
    rng = np.random.default_rng(0)
    own, around = rng.dirichlet([6, 3, 1], 600), np.tile([0.6, 0.3, 0.1], (600, 1))
    codes = np.array([rng.choice(3, p=p) for p in own])
    codes[200:300] = 2
    gaps = rng.geometric(share, 600) - 1
    state, never = np.zeros(3, fairness.WALK), np.full(3, np.inf)
    labels = codes, gaps, rng.random(600) < 0.3
    verdicts = fairness.walk(state, *labels, own, around, np.zeros(600), never, never < 0)
    debts = np.array(list(plain_debts(codes, gaps * ~labels[2], own, around)))
    assert state["debt"] == pytest.approx(debts[-1])
    assert np.array_equal(verdicts == fairness.UNFAIR, debts.max(axis=1) > 5)
    assert (verdicts == fairness.UNFAIR).any() == (share < 1)
