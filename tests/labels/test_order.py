"""The rules that take months, on a real database and on event time."""

import time

import numpy as np
import pytest

from sdstream.protocol.policy import DAY
from sdstream_daemon.labels.clock import Clock
from tests.labels.desk import Desk
from tests.labels.schedules import START

RATE = 0.07


def predict(desk, numbers, day=0.0):
    desk.predict_batch([{"n": n, "time": START + day * DAY} for n in numbers], list(numbers))


def label(desk, numbers, y):
    return set(desk.label_many(list(numbers), [y] * len(numbers)))


def learned(desk):
    """The number and the label of each row, in the order in which they were learned."""
    return [
        (int(n), examples.labels.values[code])
        for examples in desk.learned
        for n, code in zip(examples.batch.numbers[:, 0], examples.labels.codes, strict=True)
    ]


def densest(desk, window=100):
    """The largest share of positives among consecutive learned rows."""
    y = [y == 1 for _, y in learned(desk)]
    return np.convolve(y, np.ones(window) / window).max() if y else 0


def truth(numbers):
    return [int(n % 14 == 5) for n in numbers]


def day_of(desk, day, positives=True, negatives=True, n_rows=280):
    numbers = range(day * n_rows, (day + 1) * n_rows)
    predict(desk, numbers, day)
    for y, is_reported in (1, positives), (0, negatives):
        if is_reported:
            label(desk, [n for n, its in zip(numbers, truth(numbers), strict=True) if its == y], y)


def test_positives_alone_are_never_learned_and_expire():
    desk = Desk(retention=20 * DAY)
    for day in range(30):
        day_of(desk, day, negatives=False)
        assert desk.release() <= 2
    stats = desk.stats()
    assert len(learned(desk)) <= 2
    assert stats["rows_held"] == 20 * 20
    assert stats["rows_expired"] + stats["rows_released"] == 10 * 280
    assert "labels of 0 are behind" in stats["stalled"]
    assert "default_label=0" in stats["stalled"]


def test_learning_resumes_beyond_a_long_unfair_stretch_which_is_then_mixed_in():
    desk = Desk()
    for day in range(70):
        day_of(desk, day, negatives=not 2 <= day < 40)
        assert bool(desk.stats()["stalled"]) == (4 <= day < 40) or day in (2, 3, 40)
    assert len(learned(desk)) > 32 * 280
    assert densest(desk) < 2 * RATE


def test_a_class_that_has_really_gone_is_not_waited_for():
    desk, rng = Desk(proba=(0.4, 0.3, 0.3)), np.random.default_rng(0)
    for day in range(12):
        predict(desk, numbers := range(day * 400, day * 400 + 400), day)
        desk.label_many(numbers[::10], rng.integers(3 if day < 4 else 2, size=40))
    assert desk.stats()["rows_held"] <= 40


def test_a_sample_among_many_classes_is_learned_in_whatever_order_it_comes():
    desk, rng = Desk(proba=[1 / 77] * 77), np.random.default_rng(0)
    for day in range(12):
        predict(desk, numbers := range(day * 500, day * 500 + 500), day)
        for n in rng.permutation(numbers[::10]):
            desk.label(n, int(rng.integers(77)))
    assert len(learned(desk)) >= 550


def test_one_mistyped_label_holds_nothing_up():
    desk = Desk()
    predict(desk, [-1])
    desk.label(-1, "Ture")
    for day in range(3):
        predict(desk, numbers := range(day * 900, day * 900 + 900), day)
        desk.label_many(numbers[::3], truth(numbers[::3]))
    assert desk.stats()["rows_held"] <= 1


@pytest.mark.parametrize("slip", [[], [598]])
def test_a_model_that_knows_nothing_does_not_learn_from_one_class(slip):
    desk = Desk(proba=())
    predict(desk, range(600))
    label(desk, range(0, 600, 14), 1)
    label(desk, slip, "Ture")
    assert desk.release() == len(learned(desk)) == 0
    assert "default_label" in desk.stats()["stalled"]
    for n in range(600):  # and not from the positives that the first negatives let through either
        if n % 14 and n not in slip:
            desk.label(n, 0)
    assert len(learned(desk)) == 600
    assert densest(desk) < 2 * RATE


def test_labels_that_missed_their_turn_are_spread_among_the_next_rows():
    desk = Desk()
    for day in range(40):
        day_of(desk, day, positives=day >= 10)
        if day == 12:
            predict(
                desk, [-1], day
            )  # with no row waiting, they would be left to the model to spread
            label(desk, range(5, 2800, 14), 1)
    assert len(learned(desk)) == 40 * 280
    assert densest(desk) < 2 * RATE


def chargebacks(desk):
    """Every row is called good the next day, and the positives are corrected a week later."""
    for day in range(40):
        predict(desk, range(day * 280, day * 280 + 280), day)
        label(desk, range(day * 280 - 280, day * 280) if day else [], 0)
        if day >= 8:
            assert label(desk, range((day - 8) * 280 + 5, (day - 7) * 280, 14), 1) == {"ok"}
    return [e.replaced for e in desk.learned if e.replaced is not None]


def test_a_file_of_corrections_is_not_a_run():
    replaced = chargebacks(desk := Desk(label_after=2 * DAY))
    assert sum((column.codes >= 0).sum() for column in replaced) >= 29 * 20
    assert {label for column in replaced for label in column.values} == {0}
    assert desk.stats()["rows_released"] == 38 * 280
    assert densest(desk) < 2 * RATE


def test_labels_that_are_usually_corrected_wait_for_their_corrections():
    chargebacks(desk := Desk())
    assert all(y == truth([n])[0] for n, y in learned(desk)[280:])
    assert desk.release() == 8 * 280


def test_rows_are_each_learned_once_whatever_the_order_of_their_labels():
    desk, rng = Desk(proba=(0.5, 0.3, 0.2)), np.random.default_rng(0)
    predict(desk, range(5000))
    y = rng.choice(3, 5000, p=desk.proba)
    for group in np.array_split(rng.permutation(5000), 40):
        desk.label_many(group, y[group])
    assert sorted(learned(desk)) == list(enumerate(y))


def test_the_default_retention_covers_a_90_day_chargeback_and_then_rows_expire():
    desk = Desk()
    day_of(desk, 0, positives=False)
    day_of(desk, 91)
    assert desk.label(5, 1) == "ok"
    day_of(desk, 105)
    day_of(desk, 121)
    assert desk.label_many([5, 19], [0, 1]) == ["ok", "expired_id"]
    day_of(desk, 151)
    assert desk.label(5, 1) == "ok"  # after the leap of 91 days, nothing is deleted for a while
    predict(desk, range(-10_000, 0), 152)
    assert desk.label_many([5, 19], [0, 1]) == ["unknown_id"] * 2
    assert desk.stats()["rows_expired"] == 19


@pytest.mark.parametrize("wrong_day", [-15_000, 0.9, 365])
@pytest.mark.parametrize("place", [0, 7, 14])
def test_a_wrong_stamp_moves_nothing_and_blocks_nothing(wrong_day, place):
    desk = Desk(label_after=DAY / 2, default_label=0)
    for n in range(20):
        predict(desk, [n], wrong_day if n == place else 0)
    assert len(learned(desk)) <= (wrong_day < 0 == place)
    predict(desk, range(100, 110), 0.6)
    assert [n for n, _ in learned(desk)] == list(range(20))


def test_a_burst_of_stamps_from_next_year_deletes_nothing():
    desk = Desk()
    predict(desk, range(100))
    predict(desk, range(100, 300), 365)
    predict(desk, range(300, 400), 1)
    assert set(desk.label_many(range(400), truth(range(400)))) == {"ok"}
    assert len(learned(desk)) == 400


def test_the_clock_counts_only_time_that_has_passed(monkeypatch):
    clock = Clock()

    def at(date, uptime):
        monkeypatch.setattr(time, "time", lambda: START + date)
        monkeypatch.setattr(time, "monotonic", lambda: uptime)
        clock.tick()
        return clock.now - START

    assert at(0, 1000) == 0
    assert at(365 * DAY, 1002) == 2
    assert at(4, 1004) == 4
    assert at(-60, 1010) == 10
    assert at(9 * DAY, 30) == 40  # a reboot
    assert at(9 * DAY + 5, 50 * DAY) == 45  # another machine


def test_a_rollback_and_its_undoing_learn_no_row_twice():
    desk = Desk()
    day_of(desk, 0)
    first = desk.position
    day_of(desk, 1)
    desk.label(0, 1)
    second, before = desk.position, desk.stats()
    desk.rewind([(first, second)])
    assert (desk.stats()["rows_released"], desk.stats()["rows_waiting"]) == (280, 280)
    desk.learned.clear()
    desk.rewind([(second, desk.position)])
    assert desk.stats() == before
    assert set(desk.label_many(range(1, 560), truth(range(1, 560)))) == {"ok"}
    assert not desk.learned


def test_a_label_that_a_rollback_took_back_never_becomes_the_default():
    desk = Desk(label_after=2 * DAY, default_label=0)
    for day in range(12):
        day_of(desk, day, negatives=False)
        if day == 5:
            good = desk.position
    desk.learned.clear()
    desk.rewind([(good, desk.position)])
    for day in range(12, 15):
        day_of(desk, day, negatives=False)
    assert all(y == truth([n])[0] for n, y in learned(desk))
    assert label(desk, range(6 * 280 + 5, 12 * 280, 14), 1) == {"ok"}
    for day in range(15, 34):
        day_of(desk, day, negatives=False)
    numbers = range(4 * 280, 32 * 280)
    assert sorted(learned(desk)) == list(zip(numbers, truth(numbers), strict=True))


def test_an_unreported_row_can_take_its_prediction_for_its_label():
    desk = Desk(proba=(0.2, 0.8), label_after=DAY, default_label_from="prediction")
    predict(desk, range(10))
    desk.label(3, 0)
    predict(desk, range(10, 20), 2)
    assert learned(desk) == [(n, int(n != 3)) for n in range(10)]


def test_a_long_wait_costs_each_label_little():
    desk = Desk()
    day_of(desk, 0, negatives=False, n_rows=14_000)
    predict(desk, range(28_000, 29_400))
    statements = []
    desk.db.set_trace_callback(statements.append)
    for n in range(28_000, 29_400, 14):
        desk.label(n, 1)
    assert sum("around" in statement and "LIMIT 512" in statement for statement in statements) < 20


def test_release_does_not_take_rows_that_expired_for_labelled_ones():
    desk = Desk(label_after=DAY / 2)
    for day in range(110):
        day_of(desk, day, negatives=False, n_rows=56)
    desk.release()
    assert len(learned(desk)) <= 2


def test_rows_picked_by_doubt_are_learned_although_they_turn_out_to_be_of_one_class():
    desk = Desk()
    for n in range(400):
        desk.proba = (0.5, 0.5) if n % 10 == 9 else (0.3, 0.7)
        predict(desk, [n])
    label(desk, range(9, 400, 10), 0)
    assert len(learned(desk)) == 40


def test_rows_that_a_rollback_keeps_from_their_default_have_not_expired():
    desk = Desk(label_after=DAY, default_label=0)
    predict(desk, range(280))
    before = desk.position
    label(desk, range(5, 280, 14), 1)
    predict(desk, range(280, 560), 2)
    desk.rewind([(before, desk.position)])
    stats = desk.stats()
    assert stats["rows_released"] < 260
    assert stats["rows_expired"] <= stats["rows_released"] / 10  # the positives among those
    assert stats["rows_waiting"] == 560 - stats["rows_released"] - stats["rows_expired"]
