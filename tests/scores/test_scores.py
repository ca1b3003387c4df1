from collections import Counter

import msgpack
import numpy as np
import pytest
from sklearn import metrics

from sdstream.scoring.scores import Baselines, Scoreboard


def answers(n, shares, seed=0):
    """Calibrated probabilities, and labels drawn from them."""
    rng = np.random.default_rng(seed)
    proba = rng.dirichlet(shares, n)
    return proba, (rng.random((n, 1)) > proba.cumsum(axis=1)).sum(axis=1)


def scored(classes, proba, truth):
    board = Scoreboard()
    board.update(classes, proba, truth)
    return board


def test_the_figures_agree_with_scikit_learn():
    proba, truth = answers(20_000, [1, 2, 0.5])
    report = scored("abc", proba, truth).report()
    said = proba.argmax(axis=1)
    assert report["accuracy"] == metrics.accuracy_score(truth, said)
    assert report["log_loss"] == pytest.approx(metrics.log_loss(truth, proba))
    assert report["recent_accuracy"] == metrics.accuracy_score(truth[-1000:], said[-1000:])
    assert report["recent_log_loss"] == pytest.approx(
        metrics.log_loss(truth[-1000:], proba[-1000:])
    )
    assert report["confusion"] == metrics.confusion_matrix(truth, said).tolist()
    precision, recall, _, rows = metrics.precision_recall_fscore_support(truth, said)
    assert [list(c.values()) for c in report["per_class"]] == [
        list(row) for row in zip("abc", rows, precision, recall, strict=True)
    ]
    assert report["roc_auc"] is None
    assert report["calibration_error"] < 0.02


@pytest.mark.parametrize(
    ("classes", "shares", "positive"),
    [("ab", [3, 0.1], 1), ("ab", [0.1, 3], 0), ([True, False], [2, 1], 0)],
)
def test_two_classes_are_ranked_for_true_or_else_the_rarer(classes, shares, positive):
    proba, truth = answers(30_000, shares)
    report = scored(classes, proba, truth).report()
    hit, score = truth == positive, proba[:, positive]
    assert report["positive_class"] == classes[positive]
    assert report["roc_auc"] == pytest.approx(metrics.roc_auc_score(hit, score), abs=1e-4)
    assert report["average_precision"] == pytest.approx(
        metrics.average_precision_score(hit, score), abs=2e-3
    )
    assert report["mean_probability"] == pytest.approx(score.mean())
    assert report["calibration"][0]["observed"] == pytest.approx(hit[score < 0.1].mean())


def test_no_answer_counts_as_wrong_and_an_empty_board_has_no_figures():
    assert Scoreboard().report()["accuracy"] is None
    board = scored(["a"], np.zeros((1, 0)), np.array([0]))
    board.update(["a"], np.array([[0.0], [1.0]]), np.array([0, 0]))
    report = board.report()
    assert (report["accuracy"], report["unanswered"], report["log_loss"]) == (1 / 3, 2, 0)


@pytest.mark.parametrize("n_classes", [2, 5])
def test_slicing_late_classes_and_restarts_change_no_figure(n_classes):
    proba, truth = answers(20_000, [1] * n_classes)
    known = np.minimum(1 + np.arange(len(truth)) // 700, n_classes)
    proba[np.arange(n_classes) >= known[:, None]] = 0
    truth %= known
    rng, board, start = np.random.default_rng(1), Scoreboard(), 0
    while start < len(truth):
        stop = min(start + rng.choice([0, 1, 1, 7, 255, 900]), len(truth))
        width = known[max(stop - 1, 0)]
        board.update(range(width), proba[start:stop, :width], truth[start:stop])
        if rng.random() < 0.1:
            board = Scoreboard.from_state(msgpack.unpackb(msgpack.packb(board.state())))
        start = stop
    whole = scored(range(n_classes), proba, truth)
    assert board.state() == whole.state()
    assert msgpack.unpackb(msgpack.packb(board.report())) == whole.report()


def test_the_baselines_agree_with_a_plain_loop():
    truth = np.random.default_rng(2).integers(0, 4, 500)
    counts, expected = Counter(), [(-1, -1)]
    for label in truth:
        counts[label] += 1
        leader = expected[-1][0]
        expected.append((label if counts[label] > counts[leader] else leader, label))
    baselines = Baselines()
    guesses = np.hstack([baselines.learn(truth[:123])[:, :-1], baselines.learn(truth[123:])])
    assert guesses.T.tolist() == [list(pair) for pair in expected]


@pytest.mark.parametrize("error_rate", [0.002, 0.1, 0.4])
def test_the_alarm_sounds_soon_after_errors_rise_and_not_before(error_rate):
    rates = np.repeat([error_rate, error_rate + 0.2], [200_000, 5000])
    truth = (np.random.default_rng(3).random(len(rates)) < rates).astype(int)
    report = scored("ab", np.tile([1.0, 0.0], (len(rates), 1)), truth).report()
    assert report["drift_alarms"] == 1
    assert 200_000 < report["last_drift_row"] <= 200_600


def test_the_state_does_not_grow_with_the_rows():
    small, large = (scored("ab", *answers(n, [1, 1])).state() for n in (10, 100_000))
    assert len(msgpack.packb(large)) < len(msgpack.packb(small)) + 50 < 60_000
