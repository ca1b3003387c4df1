import zlib
from collections import Counter
from pathlib import Path

import msgpack
import numpy as np
import pytest
from sklearn import metrics

from sdstream.errors import ModelFileError
from sdstream.inputs.batches import Coded
from sdstream.scoring.baselines import Baselines
from sdstream.scoring.scores import Scoreboard

DAY = 86_400


def answers(n, shares, seed=0):
    """Calibrated probabilities, and labels drawn from them."""
    rng = np.random.default_rng(seed)
    proba = rng.dirichlet(shares, n)
    return proba, (rng.random((n, 1)) > proba.cumsum(axis=1)).sum(axis=1)


def scored(classes, proba, truth, times=None):
    board = Scoreboard()
    board.update(list(classes), proba, Coded(truth, list(classes)), times)
    return board


def restarted(board):
    return Scoreboard.from_state(msgpack.unpackb(msgpack.packb(board.state())))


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
        list(row) for row in zip("abc", rows, precision, recall, np.bincount(said), strict=True)
    ]
    assert report["roc_auc"] is None
    assert report["calibration_error"] < 0.02
    for line in report["deferral"]:
        kept = proba.max(axis=1) >= line["threshold"]
        assert (line["deferred"], line["accuracy"]) == ((~kept).sum(), (said == truth)[kept].mean())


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
    for line in report["thresholds"]:
        flagged = score >= line["threshold"]
        assert (line["flagged"], line["recall"]) == (flagged.sum(), flagged[hit].mean())
        assert line["precision"] == (hit[flagged].mean() if flagged.any() else None)


def test_a_mistyped_label_does_not_end_the_ranking():
    board = scored(["bad", "good"], *answers(5000, [0.1, 1]))
    before = board.report()["roc_auc"]
    board.update(["bad", "good"], np.array([[0.5, 0.5]]), Coded.of(["bda"]))
    assert board.report()["roc_auc"] == before


def test_rows_without_an_answer_are_counted_apart():
    empty = Scoreboard()
    empty.update([], np.zeros((0, 0)), Coded.of([]))
    assert empty.report()["accuracy"] is None
    proba, truth = answers(3000, [2, 1])
    board = scored("ab", np.zeros((1000, 2)), truth[:1000])
    board.update([], np.zeros((1, 0)), Coded.of(["a"]))
    board.update(["a", "b"], proba[1000:], Coded(truth[1000:], ["a", "b"]))
    report, answered = board.report(), scored("ab", proba[1000:], truth[1000:]).report()
    assert (report["rows"], report["unanswered"]) == (3001, 1001)
    for key in ("accuracy", "log_loss", "roc_auc", "per_class", "thresholds", "recent_accuracy"):
        assert report[key] == answered[key]
    assert report["majority_accuracy"] == (truth[1000:] == 0).mean()


def test_recent_scores_reach_back_to_a_hundred_rows_of_the_rare_class():
    proba, truth = answers(60_000, [5, 0.02])
    report = scored([False, True], proba, truth).report()
    start = np.flatnonzero(truth)[-100]
    assert (report["recent_rows"], report["recent_positives"]) == (60_000 - start, 100)
    assert report["recent_average_precision"] == pytest.approx(
        metrics.average_precision_score(truth[start:], proba[start:, 1]), abs=5e-3
    )


def test_scores_are_kept_by_day_and_week_whatever_the_order():
    proba, truth = answers(12_000, [2, 1])
    days = np.random.default_rng(0).integers(20_000, 20_010, len(truth))  # from a Friday
    board = scored([0, 1], proba, truth, days * DAY + 5.0)
    assert board.report()["days"][0]["start"] == "2024-10-04"
    weeks = board.report("week")["weeks"]
    assert [week["start"] for week in weeks] == ["2024-09-30", "2024-10-07"]
    for figures, rows in (board.report()["days"][1], days == 20_001), (weeks[1], days > 20_002):
        assert figures["rows"] == rows.sum()
        assert figures["log_loss"] == pytest.approx(metrics.log_loss(truth[rows], proba[rows]))
        assert figures["roc_auc"] == pytest.approx(
            metrics.roc_auc_score(truth[rows], proba[rows, 1]), abs=1e-3
        )


@pytest.mark.parametrize("one_by_one", [False, True])
def test_a_corrected_row_counts_once_with_its_last_label(one_by_one):
    proba, truth = answers(4000, [2, 1])
    proba[:50], times = 0, np.arange(4000) * 100.0
    wrong = np.flatnonzero(truth)[::3]
    first = truth.copy()
    first[wrong] = 0
    board = restarted(scored([False, True], proba, first, times))
    for rows in np.split(wrong, len(wrong) if one_by_one else 1):
        for old, new in (False, True), (True, False), (False, True):
            labels, replaced = Coded.of([new] * len(rows)), Coded.of([old] * len(rows))
            board.update([True, False], proba[rows, ::-1], labels, times[rows], replaced)
    report, expected = board.report(), scored([False, True], proba, truth, times).report()
    assert report["majority_accuracy"] == pytest.approx(expected["majority_accuracy"], abs=0.002)
    for key in ("majority_accuracy", "repeat_last_accuracy", "drift_alarms", "last_drift_row"):
        del report[key], expected[key]
    assert report == expected


@pytest.mark.parametrize("n_classes", [2, 5])
def test_slicing_late_classes_and_restarts_change_no_figure(n_classes):
    proba, truth = answers(20_000, [1] * n_classes)
    known = np.minimum(1 + np.arange(len(truth)) // 700, n_classes)
    proba[np.arange(n_classes) >= known[:, None]] = 0
    truth %= known
    names, times = list("edcba"[:n_classes]), np.arange(len(truth)) * 50.0
    rng, board, start = np.random.default_rng(1), Scoreboard(), 0
    while start < len(truth):
        rows = slice(start, min(start + rng.choice([0, 1, 1, 7, 255, 900]), len(truth)))
        width = known[max(rows.stop - 1, 0)]  # the columns are sorted, so a new one comes first
        columns = proba[rows, :width][:, ::-1]
        board.update(names[:width][::-1], columns, Coded(truth[rows], names), times[rows])
        board = restarted(board) if rng.random() < 0.1 else board
        start = rows.stop
    whole = scored(names, proba, truth, times)
    assert board.state() == whole.state()
    assert msgpack.unpackb(msgpack.packb(board.report())) == whole.report()
    assert [c["label"] for c in whole.report()["per_class"]] == sorted(names)


@pytest.mark.parametrize(("name", "shares"), [("two", [0.3, 2]), ("three", [1, 2, 0.5])])
def test_the_scores_that_the_first_release_saved_go_on(name, shares):
    """The files hold the state and the report of these rows, from sdstream 0.1.0."""
    frozen = Path(__file__).parent / "states" / f"{name}-1.msgpack.z"
    saved = msgpack.unpackb(zlib.decompress(frozen.read_bytes()))
    classes, (proba, truth) = saved["state"]["classes"], answers(2500, shares)
    proba[:7] = 0
    board, today = Scoreboard.from_state(saved["state"]), scored(classes, proba, truth)
    report, expected = board.report(), today.report()
    for key in ("rows", "log_loss", "recent_log_loss", "majority_accuracy", "calibration"):
        assert report[key] == saved["report"][key]
    for key in ("accuracy", "recent_accuracy", "roc_auc", "average_precision", "confusion"):
        assert report[key] == expected[key]
    for old, new in zip(report["thresholds"], expected["thresholds"], strict=True):
        assert old["flagged"] == pytest.approx(new["flagged"], abs=4)
    assert report["deferral"][4:13] == expected["deferral"][4:13]

    proba, truth = answers(2000, shares, seed=1)
    for each in (board := restarted(board)), today:
        each.update(classes, proba, Coded(truth, classes))
    for key in ("rows", "log_loss", "recent_accuracy", "recent_roc_auc"):
        assert board.report()[key] == today.report()[key]


def test_scores_from_a_newer_release_or_damaged_ones_are_refused():
    state = Scoreboard().state()
    with pytest.raises(ModelFileError, match="need a newer sdstream"):
        Scoreboard.from_state(state | {"version": state["version"] + 1})
    with pytest.raises(ModelFileError, match="cannot be read"):
        Scoreboard.from_state(state | {"classes": ["a"]})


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
    small, large = (
        scored("ab", *answers(n, [1, 1]), np.linspace(0, n * 3600, n)).state()
        for n in (5000, 100_000)
    )
    assert len(msgpack.packb(large)) < len(msgpack.packb(small)) + 1000 < 1_000_000
