"""The rules that take months, on a real database with the time given."""

import numpy as np
import pytest

from sdstream.protocol import codec
from sdstream_daemon.labels import events, order
from sdstream_daemon.request import Request
from sdstream_daemon.settings import DAY, Policy
from sdstream_daemon.storage import receipts, store
from sdstream_daemon.storage.entries import Lesson
from sdstream_daemon.storage.records import Record
from sdstream_daemon.storage.snapshots import Snapshot, outdated


class Desk:
    """One model's late labels. A row's only feature is its number."""

    def __init__(self, db):
        self.db, self.learned = db, []
        self.record = Record(1, "m", "sd", {}, Policy())
        self.record.save(db)

    def predict(self, numbers, day=0):
        rows = [(str(n), codec.encode({"n": n}), b"") for n in numbers]
        events.remember(self.db, 1, day * DAY, codec.encode([]), rows)

    def label(self, numbers, y, day=0):
        results = events.label(self.db, self.record, day * DAY, [(str(n), y, 1.0) for n in numbers])
        self.advance(day)
        return set(results)

    def advance(self, day):
        due = 0
        while not due:
            release = order.advance(self.db, self.record, day * DAY)
            for _, data in release.lessons:
                self.learned += [row["n"] for row in Lesson.read(codec.decode(data)).batch]
            due = release.due
        order.purge(self.db, self.record, day * DAY)


@pytest.fixture
def db(tmp_path):
    db = store.connect(tmp_path / "state.db")
    db.execute("BEGIN")
    yield db
    db.close()


@pytest.fixture
def desk(db):
    return Desk(db)


def test_a_row_is_released_once_every_class_has_reached_it(desk):
    desk.predict(range(10))
    desk.label([2, 8], "fraud")
    assert desk.learned == []
    desk.label([1, 5], "fine")
    assert desk.learned == [1, 2, 5]
    assert "'fine'" in order.report(desk.db, desk.record, 0)["held_reason"]


def test_a_class_that_is_silent_for_a_month_stops_holding_the_others(desk):
    desk.predict(range(10))
    desk.label([1], "rare")
    desk.label([2, 5], "usual", day=20)
    desk.advance(day=29)
    assert desk.learned == [1]
    desk.advance(day=31)
    assert desk.learned == [1, 2, 5]


def test_the_default_retention_covers_a_90_day_chargeback_and_then_rows_expire(desk):
    desk.predict(range(3))
    assert desk.label([1], True, day=91) == {"ok"}
    assert desk.label([2], True, day=121) == {"expired_id"}
    assert desk.learned == [1]
    assert desk.label([1, 2], True, day=151) == {"already_learned", "expired_id"}
    assert desk.label([1, 2], True, day=152) == {"unknown_id"}
    assert order.report(desk.db, desk.record, 0)["rows_expired"] == 2


@pytest.mark.parametrize("rows_at_a_time", [20, 6000])
def test_labels_that_missed_their_turn_are_spread_among_the_next_rows(desk, rows_at_a_time):
    def run(numbers):
        desk.predict(numbers)
        desk.label([n for n in numbers if n % 20], False)
        desk.label([n for n in numbers if n % 20 == 0 and n not in late], True)

    late = set(range(0, 2000, 20))
    run(range(3000))
    desk.label(sorted(late), True)
    assert len(late & set(desk.learned)) <= 3
    for start in range(3000, 9000, rows_at_a_time):
        run(range(start, start + rows_at_a_time))
    places = np.flatnonzero([n in late for n in desk.learned])
    assert len(places) == len(late)
    assert (places[10:] - places[:-10]).min() > 40


def test_rows_are_each_released_once_whatever_the_order_of_their_labels(desk):
    rng = np.random.default_rng(0)
    desk.predict(range(5000))
    for group in np.array_split(rng.permutation(5000), 40):
        desk.label(group.tolist(), int(rng.integers(3)))
    desk.advance(day=121)
    assert sorted(desk.learned) == list(range(5000))


def test_receipts_are_trimmed_to_the_window_and_idle_clients_expire(db):
    for seq in range(300):
        receipts.add(db, Request(codec.encode({"v": 1, "seq": seq, "op": "", "client": b"c"})), {})
    receipts.trim(db, {b"c"})
    newest = store.scalar(db, "SELECT max(time) FROM receipts")
    receipts.expire(db, newest + DAY - 1)
    assert store.scalar(db, "SELECT min(seq) FROM receipts") == 300 - codec.REPLY_WINDOW
    receipts.expire(db, newest + DAY + 1)
    assert store.scalar(db, "SELECT count(*) FROM receipts") == 0


def test_a_week_of_daily_snapshots_is_kept_with_the_pinned_and_the_last_two():
    hourly = [Snapshot(hour, hour, hour * 3600.0, 0, 0, hour == 200, "") for hour in range(240)]
    kept = set(hourly) - set(outdated(hourly, base=238, oldest=3 * DAY))
    assert sorted(s.id for s in kept) == [71, 95, 119, 143, 167, 191, 200, 215, 238, 239]


def test_the_snapshot_from_before_a_long_quiet_time_is_kept():
    days = [0, 30, 30.1, 30.2]
    listed = [Snapshot(n, n, day * DAY, 0, 0, False, "") for n, day in enumerate(days)]
    assert outdated(listed, base=2, oldest=23 * DAY) == [listed[1]]


def test_a_replaced_label_is_deleted_with_its_row(desk):
    desk.predict([0, 1])
    desk.label([1], "first")
    desk.label([1], "second", day=1)
    assert store.scalar(desk.db, "SELECT count(*) FROM old_labels") == 1
    desk.advance(day=151)
    assert store.scalar(desk.db, "SELECT count(*) FROM old_labels") == 0
