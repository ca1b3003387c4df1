import datetime as dt
import itertools
import random

import msgpack
import numpy as np
import pytest
from scipy.stats import ks_2samp

from sdstream import SDClassifier
from sdstream.alerts.answers import AnswerShares
from sdstream.alerts.features import _kolmogorov
from sdstream.alerts.monitor import Monitor
from sdstream.errors import ModelFileError
from sdstream.inputs.batches import Coded, read_batch
from sdstream.scoring.scores import Scoreboard

MODEL = SDClassifier(categorical=["plan"])  # only its settings matter
CLASSES = [False, True]


def orders(n, start=0, **changes):
    """Ordinary traffic: its ids, times and text never repeat. A change of `...` drops the name."""
    rng, rows = random.Random(start), []
    for i in range(start, start + n):
        row = {
            "amount": round(rng.lognormvariate(3, 1), 2),
            "age": rng.gauss(40, 10),
            "refund": rng.random() * 50 if rng.random() < 0.1 else 0,
            "country": rng.choice(["BR", "DE", "FR", "JP"]),
            "plan": rng.randrange(1, 4),
            "coupon": "spring" if rng.random() < 0.4 else None,
            "device": {"os": rng.choice(["ios", "android"])},
            "order": i + rng.randrange(5),
            "email": f"buyer{rng.getrandbits(40)}@example.com",
            "note": " ".join(rng.choices(["late", "parcel", "thanks", str(i // 300)], k=9)),
            "time": dt.datetime(2025, 1, 1) + dt.timedelta(minutes=i),
            "month": 1 + i // 7000,
            "minute_of_day": i % 1440,
        }
        for name, change in changes.items():
            row[name] = change(row.get(name)) if callable(change) else change
        rows.append({name: value for name, value in row.items() if value is not ...})
    return rows


def answers(n, flagged):
    is_flagged = np.random.default_rng(n).random(n) < flagged
    return np.column_stack([~is_flagged, is_flagged]) * 0.8 + 0.1


def serve(monitor, rows, flagged=0.02):
    monitor.served(rows, CLASSES, answers(len(rows), flagged))
    return {(alert.kind, alert.feature) for alert in monitor.check(MODEL)}


def restarted(monitor):
    return Monitor.from_state(msgpack.unpackb(msgpack.packb(monitor.state(MODEL))))


@pytest.fixture(scope="module")
def learned():
    monitor = Monitor()
    monitor.learned(read_batch(orders(6000)))
    return msgpack.packb(monitor.state(MODEL))


@pytest.fixture
def monitor(learned):
    return Monitor.from_state(msgpack.unpackb(learned))


@pytest.mark.parametrize(
    ("changes", "kind", "says"),
    [
        ({"amount": None}, "missing", "missing in 100% of the rows, against 0%"),
        ({"age": lambda age: None if age % 1 < 0.25 else age}, "missing", "missing in 2"),
        ({"coupon": ""}, "missing", "missing in 100%"),
        ({"country": ...}, "vanished", "absent or null in every row"),
        ({"total": 5}, "new", "is new"),
        ({"amount": lambda amount: f"n{amount}"}, "type", "text in 100%"),
        ({"country": 49}, "type", "a number in 100%"),
        ({"amount": lambda amount: amount * 100}, "rescaled", "about 100 times its usual size"),
        ({"age": lambda age: age / 1000}, "rescaled", "about 1/1,000 times"),
        ({"refund": lambda refund: refund * 100}, "rescaled", "times its usual size"),
        ({"time": lambda time: time.timestamp() * 1000}, "rescaled", "about 1,000 times"),
        ({"age": lambda age: age + 10}, "shifted", "higher than usual"),
        ({"age": lambda age: -1 if age % 1 < 0.17 else age}, "shifted", "lower than usual"),
        ({"amount": 0}, "shifted", "is 0 in 100%"),
        ({"age": 45}, "shifted", "is stuck: one value makes up 100%"),
        ({"email": "unknown"}, "shifted", "is stuck"),
        ({"amount": lambda a: a * 100 if a % 1 < 0.15 else a}, "shifted", "higher than usual"),
        ({"country": lambda c: c.replace("BR", "DE")}, "shifted", "changed category"),
        ({"country": str.lower}, "unfamiliar", "unfamiliar category in 100%"),
        ({"plan": lambda plan: plan + 10}, "unfamiliar", "unfamiliar category in 100%"),
    ],
)
def test_a_breakage_is_named_and_clears_by_itself(monitor, changes, kind, says):
    assert serve(monitor, orders(1000, 6000, **changes)) == {(kind, *changes)}
    assert says in monitor.alerts[0].message
    assert serve(monitor, orders(500, 7000)) == set()


@pytest.mark.parametrize("learns", [False, True])
def test_ids_times_and_text_are_no_alert(monitor, learns):
    for start in range(6000, 15_000, 500):
        rows = orders(500, start)
        assert serve(monitor, rows) == set()
        monitor.learned(rows if learns else [])


def test_entities_and_times_may_move_but_not_stick_or_change_their_unit():
    def events(start, card=None, unit=1):
        rows = range(start, start + 3000)
        return [{"card": card or f"c{i // 3}", "at": (1.8e9 + i) * unit} for i in rows]

    model, monitor = SDClassifier(entities=["card"], time="at"), Monitor()
    monitor.learned(events(0))
    for rows, expected in [
        (events(9000), []),
        (events(9000, card="unknown"), [("shifted", "card")]),
        (events(9000, unit=1000), [("rescaled", "at")]),
    ]:
        monitor.served(rows, [], [])
        assert [alert[:2] for alert in monitor.check(model)] == expected


def test_a_daily_cycle_does_not_hide_a_shift():
    def readings(start, stop, shift=0):
        return [{"load": 500 + i % 900 + shift} for i in range(start, stop)]

    monitor = Monitor()
    monitor.learned(readings(0, 10_000))
    for start in range(10_000, 14_500, 500):
        assert serve(monitor, readings(start, start + 500)) == set()
    monitor = restarted(monitor)
    assert serve(monitor, readings(15_000, 16_500, shift=220)) == {("shifted", "load")}
    assert serve(monitor, readings(16_500, 18_000)) == set()


def test_the_last_of_a_thousand_features_is_watched():
    X, monitor = np.random.default_rng(0).random((1500, 1000)), Monitor()
    monitor.learned(read_batch(X[:1000].copy()))
    X[:, -1] = np.nan
    assert serve(monitor, read_batch(X[1000:])) == {("missing", 999)}


def test_single_rows_and_small_tables_count_like_a_batch(monitor):
    for i, row in enumerate(orders(600, 6000, amount=None, device={"system": "ios"})):
        monitor.served(read_batch([row]) if i % 2 else [row], CLASSES, [[0.9, 0.1]])
        if i % 70 == 0:
            monitor.check(MODEL)
    expected = {("missing", "amount"), ("vanished", "device.os"), ("new", "device.system")}
    assert serve(monitor, []) == expected


def test_a_lasting_change_keeps_its_start_and_ends_once_it_is_learned(monitor):
    sinces = []
    for start in itertools.count(6000, 1000):
        monitor.learned(rows := read_batch(orders(1000, start, age=lambda age: age * 12)))
        if not serve(monitor, rows):
            break
        sinces += [alert.since for alert in monitor.alerts]
    assert 5 < len(sinces) < 20
    assert len(set(sinces)) == 1


def test_a_model_that_learned_elsewhere_is_held_to_its_first_traffic():
    monitor = Monitor()
    for start in range(0, 3000, 500):
        assert serve(monitor, orders(500, start)) == set()
    assert serve(restarted(monitor), orders(500, 3000, age=None)) == {("missing", "age")}


@pytest.mark.parametrize(("usual", "now"), [(0.01, 0.1), (0.1, 0.0), (0.4, 0.65)])
def test_a_jump_in_the_share_flagged(monitor, usual, now):
    rows = read_batch(orders(1000, 6000))
    for n in range(990, 1000):
        assert serve(monitor, rows[:n], usual) == set()
    monitor = restarted(monitor)
    assert serve(monitor, rows, now) == {("flagged", None)}
    assert "the answer is " in monitor.alerts[0].message
    assert serve(monitor, rows, usual) == set()


def test_bursts_do_not_hide_a_lasting_jump_in_the_share_flagged(monitor):
    rows = read_batch(orders(500, 6000))
    alerts = [serve(monitor, rows, share) for share in [0.05, 0.3, 0.05] * 8]
    assert not any(alerts[-12:])
    assert [bool(serve(monitor, rows, 0.3)) for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(("rows_learned", "is_alert"), [(1000, False), (20_000, True)])
def test_only_a_young_model_may_leap_to_the_labels_own_share(rows_learned, is_alert):
    shares, board = AnswerShares(), Scoreboard()
    board.update(CLASSES, answers(400, 0.05), Coded.of([False, True] * 200))
    for n_flagged in [50] * 8 + [400]:
        shares.add([i * n_flagged % 1000 < n_flagged for i in range(1000)])
        message = shares.check(board, rows_learned, None, False)
    assert bool(message) == is_alert


def test_ranking_that_falls_while_accuracy_holds(monitor):
    rng = np.random.default_rng(0)

    def label(n, separation):
        truth = rng.random(n) < 0.01
        risk = 1 / (1 + np.exp(6 - separation * truth - rng.normal(size=n)))
        labels = Coded(truth.astype(np.int32), CLASSES)
        monitor.scores.update(CLASSES, np.column_stack([1 - risk, risk]), labels)
        return [alert.message for alert in monitor.check(MODEL)]

    assert not any(label(2000, 3.5) for _ in range(30))
    assert "average precision is 0." in label(8000, 1.5)[0]
    assert monitor.scores.summary()["recent_accuracy"] > 0.98
    assert not label(12_000, 3.5)


@pytest.mark.parametrize(("first", "is_usual"), [(0.74, True), (0.4, False)])
def test_a_dip_that_passed_is_usual_but_a_collapse_never_is(first, is_usual):
    def label(monitor, n, accuracy):
        labels = Coded(np.arange(n, dtype=np.int32) % 3, ["a", "b", "c"])
        is_right = np.arange(n) % 100 < 100 * accuracy
        proba = np.eye(3)[(labels.codes + ~is_right) % 3]
        monitor.scores.update(labels.values, proba, labels)
        return bool(monitor.check(MODEL))

    monitor = Monitor()
    alerts = [label(monitor, *step) for step in [(20_000, 0.9), (1000, first), (2000, 0.9)]]
    assert alerts == [False, True, False]
    monitor = restarted(monitor)
    assert label(monitor, 1000, 0.74) != is_usual
    assert label(monitor, 1000, 0.5)


@pytest.mark.parametrize(("first", "is_usual"), [(0.45, True), (0.9, False)])
def test_a_mild_jump_that_passed_is_usual_but_a_glaring_one_never_is(monitor, first, is_usual):
    rows = read_batch(orders(1000, 6000))
    shares = [0.25] * 10 + [first] + [0.25] * 6
    assert [share for share in shares if serve(monitor, rows, share)] == [first]
    assert bool(serve(monitor, rows, 0.45)) != is_usual
    assert serve(monitor, rows, 0.9)


@pytest.mark.parametrize(("feature", "value"), [("age", 4321.5), ("plan", 7654321)])
def test_an_erased_number_leaves_the_sample(monitor, feature, value):
    monitor.learned(orders(500, 6000, **{feature: value}))
    kept = np.float32(value).tobytes()
    assert kept in msgpack.packb(monitor.state(MODEL))
    monitor.erase(feature, [value])
    assert kept not in msgpack.packb(monitor.state(MODEL))


def test_a_stall_is_an_alert_for_as_long_as_it_is_reported(monitor):
    (first,) = monitor.check(MODEL, "set default_label")
    assert monitor.check(MODEL, "set default_label") == [first]
    assert (first.kind, first.feature, monitor.check(MODEL)) == ("stalled", None, [])


def test_nothing_saved_holds_a_value_and_a_name_can_be_erased(monitor):
    monitor.learned(orders(1000, 6000, email="ann@example.com", tags=["ann-was-here"]))
    assert serve(monitor, orders(1000, 7000, tags=["ann-was-here"]))
    assert b"example.com" not in msgpack.packb(monitor.state())
    assert b"ann-was-here" in msgpack.packb(monitor.state())
    monitor.erase("tags", ["ann-was-here"])
    assert b"ann" not in msgpack.packb([monitor.state(), monitor.alerts]).replace(b"answers", b"")


def test_odd_rows_are_taken(monitor):
    odd = [{}, {"amount": float("inf"), ("a", 1): -1e300, 3: "x", "plan": 1e300}] * 500
    monitor.learned(odd)
    monitor.served(odd, [], [[]] * 1000)
    assert ("vanished", "age") in serve(monitor, [])
    assert restarted(monitor).state() == monitor.state()
    state = monitor.state()
    state["watch"]["version"] += 1
    with pytest.raises(ModelFileError, match="newer"):
        Monitor.from_state(state)


@pytest.mark.parametrize("levels", [2, 10, 10_000])
def test_the_distance_between_samples_is_kolmogorovs(levels):
    rng = np.random.default_rng(levels)
    a, b = (np.sort(rng.integers(levels, size=n)).astype(np.float32) for n in (300, 70))
    for shift in -1, 0, 1:
        assert _kolmogorov(a, b + shift)[0] == pytest.approx(ks_2samp(a, b + shift).statistic)
