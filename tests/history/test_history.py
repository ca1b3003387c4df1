"""The history by itself: batches, delays, corrections, odd times, its bound, and saving."""

import random
import threading

import numpy as np
import pandas as pd
import pytest

from sdstream import InputError, ModelFileError
from sdstream.history import storage
from sdstream.history.history import History
from sdstream.history.layout import OBSERVE, RECORD, WAITING
from sdstream.persistence import modelfile
from tests.history.events import DAY, START, backfill, hear, observe, read, stream

ENTITIES = ["card", "shop"]
SHARE = "shop: recent share of label True"


def saved(history):
    return modelfile.dumps(history.freeze().state())


def figures(event):
    return {name: value for name, value in event.items() if ": " in name}


def reloaded(history, *settings):
    new = History(ENTITIES, *settings)
    new.restore(modelfile.unpack(saved(history)))
    return new


@pytest.mark.parametrize("settings", [("time", "2d"), ("time", 30), (None, 30), (None, None)])
@pytest.mark.parametrize("classes", [(False, True), tuple("abcdefg")])
def test_rows_frames_and_reloading_give_the_same_bits(settings, classes):
    rows, labels = stream(2_500, classes=classes, numbers="vwxyz", disorder=3)
    for i, row in enumerate(rows):  # so that a review changes the amounts on the way
        row["z"] = (
            row.get("z", 1.0) * 3 ** (row.get("card", 0) % 8) * (labels[i] == classes[0] or 9)
        )
    whole = History(ENTITIES, *settings)
    expected = backfill(whole, pd.DataFrame(rows), labels)
    assert "card: z over usual" in set().union(*expected[-9:]) - set().union(*expected[:999])

    rng, history, events = random.Random(1), History(ENTITIES, *settings), []
    while (i := len(events)) < len(rows):
        part = slice(i, i + rng.choice([1, 1, 1, 2, 7, 300]))
        if part.stop == i + 1:
            foreseen = read(history, rows[i])
            events.append(history.take_row(rows[i], OBSERVE, labels[i]))
            assert foreseen == events[-1]
        else:
            events += backfill(history, rng.choice([list, pd.DataFrame])(rows[part]), labels[part])
        if rng.random() < 0.3:
            history = reloaded(history, *settings)
    assert events == expected
    assert saved(history) == saved(whole)


@pytest.mark.parametrize("delay", ["2d", 30])
def test_a_backfill_gives_the_features_that_live_traffic_would_have(delay):
    rows, labels = stream(600)
    live, events, heard = History(ENTITIES, "time"), [], 0
    for i, row in enumerate(rows):
        while heard < i - 30 if delay == 30 else rows[heard]["time"] + 2 * DAY <= row["time"]:
            hear(live, events[heard], labels[heard])
            heard += 1
        events += observe(live, row)
    assert backfill(History(ENTITIES, "time", delay), rows, labels) == events


def test_reading_sees_the_labels_that_are_due_by_then_and_changes_nothing():
    history = History(ENTITIES, "time", "7d")
    backfill(history, [{"time": START, "shop": "s"}], [True])
    before = saved(history)
    assert SHARE not in read(history, {"time": START + 7 * DAY - 1, "shop": "s"})
    assert read(history, {"time": START + 7 * DAY, "shop": "s"})[SHARE] == 1
    assert saved(history) == before


def test_an_id_is_one_entity_however_it_is_written():
    history = History(["card"])
    events = [observe(history, {"card": card})[0] for card in (17, 17.0, "17", np.int8(17), "017")]
    assert [event["card: earlier events"] for event in events] == [0, 1, 2, 3, 0]
    assert observe(history, {"card": 0.0}, {"card": -0.0})[1]["card: earlier events"] == 1


def told(labels, order, corrections=()):
    """The features of a last event, after the labels of the others came in this order."""
    rows = [{"time": START + i * DAY, "shop": "s"} for i in range(len(labels) + 1)]
    history = History(["shop"], "time")
    events = observe(history, *rows[:-1])
    for i in order:
        hear(history, events[i], labels[i])
    for i, label in corrections:
        hear(history, events[i], label, replaced=labels[i])
    observe(history, {"time": rows[-1]["time"]})
    return figures(read(history, rows[-1]))


def test_the_order_in_which_labels_come_does_not_matter():
    labels = [i % 7 in (2, 3) for i in range(20)]
    shuffled = random.Random(0).sample(range(20), 20)
    assert told(labels, shuffled) == pytest.approx(told(labels, range(20)), rel=1e-5)


@pytest.mark.parametrize("i", [3, 17, 19])
def test_a_correction_leaves_what_the_right_label_would_have(i):
    first, right = [k == 9 for k in range(20)], [k in (9, i) for k in range(20)]
    corrected = told(first, range(20), [(i, True)])
    assert corrected == pytest.approx(told(right, range(20)), abs=1e-6)
    assert corrected != pytest.approx(told(first, range(20)), abs=1e-6)


def test_with_many_classes_an_entity_keeps_its_likeliest():
    history = History(["user"])
    labels = [f"topic {i % 30}" if i % 3 else "topic 7" for i in range(300)]
    backfill(history, [{"user": 1}] * 300, labels)
    event = read(history, {"user": 1})
    assert event["user: usual label"] == "label:topic 7"
    assert event["user: last label"] == f"label:{labels[-1]}"
    assert len(event) < 25


def test_the_amount_that_matters_is_found_among_many_numbers():
    rng, rows, labels = np.random.default_rng(0), [], []
    usual = rng.lognormal(3, 1.5, (100, 12))
    for card in rng.integers(100, size=6_000).tolist():
        values, is_fraud = usual[card] * rng.lognormal(0, 0.3, 12), rng.random() < 0.03
        values[7] *= 4 if is_fraud else 1
        rows.append({"card": card} | {f"x{j}": value for j, value in enumerate(values)})
        labels.append(is_fraud)
    last = backfill(History(["card"], None, 100), rows, labels)[-1]
    assert {name.split()[1] for name in last if "usual" in name} == {"x7"}


def test_an_amount_may_be_written_with_its_currency():
    for batch in list, pd.DataFrame:
        rows = batch([{"card": 1, "amount": "$10"}, {"card": 1, "amount": "$1,000"}])
        event = backfill(History(["card"]), rows, [0, 0])[1]
        assert event["card: amount over usual"] == pytest.approx(100)


@pytest.mark.parametrize("stamp", [0.0, START + 365 * DAY, 253_402_300_799.0, -1e300, 1e300])
@pytest.mark.parametrize("place", [0, 1, 200])
def test_one_absurd_time_does_no_harm(stamp, place):
    rows, labels = stream(400)
    odd = {"card": 99.0, "shop": "shop-1", "time": stamp}

    def run(odd):
        history = History(ENTITIES, "time", "2d")
        return backfill(history, [*rows[:place], odd, *rows[place:]], [False, *labels])

    events, usual = run(odd), run(odd | {"time": rows[max(place - 1, 0)]["time"]})
    after = 201 if place == 200 else 300  # at the start it takes a few events to know better
    for event, expected in zip(events[after:], usual[after:], strict=True):
        assert figures(event) == pytest.approx(figures(expected), rel=0 if place == 200 else 0.01)


def test_a_time_that_is_a_few_weeks_wrong_holds_up_no_label():
    history = History(ENTITIES, "time", "1d")
    times = [0, 0.1, 40, 0.2, 0.3]
    backfill(history, [{"time": START + t * DAY, "shop": "s"} for t in times], [0, 0, 0, 0, 1])
    event = read(history, {"time": START + 1.5 * DAY, "shop": "s"})
    assert event["shop: recent share of label 1"] > 0.5
    assert event["shop: seconds since last event"] == pytest.approx(1.2 * DAY)


@pytest.mark.parametrize("days", [5, 30, 170])
def test_a_time_that_is_weeks_ahead_lets_no_label_be_heard_early(days):
    rows, labels = stream(500)

    def run(ahead):
        odd = {"time": rows[299]["time"] + ahead * DAY}
        history = History(ENTITIES, "time", "7d")
        return backfill(history, [*rows[:300], odd, *rows[300:]], [False, *labels])[301:]

    assert run(days) == run(0)


def test_after_a_real_pause_the_waiting_labels_are_heard():
    rows, labels = stream(300)
    history = History(ENTITIES, "time", "7d")
    backfill(history, rows, labels)
    row = {"time": rows[-1]["time"] + 30 * DAY, "shop": "shop-1"}
    for _ in range(2):
        assert read(history, row) == observe(history, row)[0]
    assert not len(history.freeze().state()["queue"])


def test_a_long_pause_is_believed_after_a_few_events():
    history = History(ENTITIES, "time")
    observe(history, *({"time": START + i, "card": i} for i in range(20)))
    later = observe(history, *({"time": START + 999 * DAY, "card": i} for i in range(20)))
    assert later[5]["card: seconds since last event"] == 999 * DAY - 5


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"card": 1}, "row 1 of the batch has no value for 'time'"),
        ({"card": 1, "time": "yesterday"}, "'yesterday' in the time column 'time'"),
        ({"card": 1, "time": float("inf")}, "inf in the time column"),
        ({"card": 2.0**60, "time": 5}, "give ids of 16 digits or more as text"),
    ],
)
@pytest.mark.parametrize("batch", [list, pd.DataFrame])
def test_a_bad_row_is_named_and_nothing_is_counted(bad, message, batch):
    history = History(ENTITIES, "time")
    before = saved(history)
    with pytest.raises(InputError, match=message):
        backfill(history, batch([{"card": 1, "time": 4, "amount": 2}, bad]), ["a", "b"])
    assert saved(history) == before


def test_at_the_bound_the_stalest_entities_give_way(monkeypatch):
    monkeypatch.setattr(storage, "MOST_ENTITIES", 500)
    monkeypatch.setattr(storage, "MOST_WAITING", 300)
    history = History(["card"], None, 10**6)
    rows = [{"card": i if i % 2 else -(i % 100)} for i in range(6_000)]
    events = backfill(history, rows, [True] * len(rows))
    assert len(history) == 500
    assert len(history.freeze().state()["queue"]) == 300
    assert np.mean([event["card: earlier events"] == 59 for event in events[-100::2]]) > 0.9
    counts = [read(history, row)["card: earlier events"] for row in rows[1::2]]
    assert not any(counts[:2_000]) and all(counts[-200:])


def test_a_frozen_history_stays_as_it_was_while_events_go_on():
    rows, labels = stream(4_000, cards=3_000, disorder=3)
    history, twin = History(ENTITIES, "time", "2d"), History(ENTITIES, "time", "2d")
    frozen, expected = [], []
    for start in range(0, 4_000, 1_000):
        for each in history, twin:
            backfill(each, rows[start : start + 1_000], labels[start : start + 1_000])
            each.erase("shop", [f"shop-{start // 1_000}"])
        frozen.append(history.freeze())
        expected.append(saved(twin))
    saver = threading.Thread(target=frozen[-1].state)
    saver.start()
    backfill(history, rows[-500:], labels[-500:])
    saver.join()
    assert [modelfile.dumps(each.state()) for each in frozen] == expected


def test_an_erased_entity_is_a_new_one_and_its_waiting_labels_are_gone():
    rows, labels = stream(300)
    history = History(ENTITIES, "time", "2d")
    backfill(history, rows, labels)
    row = {"time": rows[-1]["time"] + 3 * DAY, "card": 7, "shop": "shop-1"}
    before, n = read(history, row), len(history)
    history.erase("shop", ["shop-1", "never seen"])
    history.erase("card", ["7"])
    history.erase("amount", [1.0])
    assert len(reloaded(history, "time", "2d")) == len(history) == n - 2
    observe(history, row | {"time": rows[-1]["time"]})
    after = observe(history, row)[0]
    assert before["shop: earlier events"] > after["shop: earlier events"] == 1
    assert before["card: earlier events"] > after["card: earlier events"] == 1
    assert SHARE in before and SHARE not in after


def test_merging_two_halves_comes_close_to_one_history_of_all():
    rows, labels = stream(900, classes=("b", "a", "c"))
    whole, merged, first, second = (History(ENTITIES, "time", "1d") for _ in range(4))
    backfill(whole, rows, labels)
    backfill(first, rows[:500], labels[:500])
    backfill(second, rows[500:], labels[500:])
    before = saved(first)
    merged.merge([second, first])
    assert saved(first) == before
    row = {"time": rows[-1]["time"] + 2 * DAY, "shop": "shop-1"}
    event, expected = read(reloaded(merged, "time", "1d"), row), read(whole, row)
    assert figures(event) == pytest.approx(figures(expected), rel=0.02, abs=1e-3)


@pytest.mark.parametrize(
    ("part", "field", "value"),
    [
        ("records", "classes", 9),
        ("records", "amounts", 5),
        ("queue", "back", -1),
        ("queue", "entity", 2),
        ("queue", "label", -1),
        ("amounts", None, 1),
        ("hand", None, 10**6),
        ("stamp", None, float("nan")),
    ],
)
def test_a_saved_history_is_checked_before_the_kernel_sees_it(part, field, value):
    history = History(ENTITIES, "time", "2d")
    backfill(history, *stream(100))
    state = history.freeze().state()
    if field:
        state[part].view(RECORD if part == "records" else WAITING)[field] = value
    else:
        state[part] = state[part] * 0 + value
    with pytest.raises(ModelFileError):
        history.restore(state)
