"""Noticing a new concept, beside a plain CUSUM."""

import numba
import numpy as np
import pytest

from sdstream.native.state import opened
from sdstream.rectangles.ring import Ring
from sdstream.sd import change
from sdstream.sd.change import Watch, has_changed, make_watch, volatility


@numba.njit
def _follow(watch_address, ring_address, alarms):
    watch, ring = opened(Watch, watch_address), opened(Ring, ring_address)
    for row in range(len(alarms)):
        ring.rows += 1
        alarms[row] = watch.began if has_changed(watch, ring) else -1
    return volatility(watch, ring.rows)


def follow(misses):
    """Each alarm's row with the start that it finds, and the volatility at the end."""
    padded = np.zeros(1 << 16, np.float32)
    padded[: len(misses)] = misses
    watch, ring = make_watch(), Ring(misses=padded, classes=np.zeros(len(padded), np.uint16))
    alarms = np.zeros(len(misses), np.int64)
    last = _follow(watch.address, ring.address, alarms)
    return [(row, alarms[row]) for row in np.flatnonzero(alarms >= 0)], last


def misses_at(*rates):
    """10,000 rows at each rate."""
    rng = np.random.default_rng(0)
    return rng.beta(np.repeat(rates, 10_000), 1 - np.repeat(rates, 10_000)).astype(np.float32)


def plain_rise(misses):
    """The first alarm of a rise on a stream that is not bursty."""
    usual, surprise, level, threshold, calm = 0.0, 0.0, 1.0, np.inf, 0
    for row, miss in enumerate(misses.tolist()):
        usual += (miss - usual) / min(row + 1, change.USUAL_ROWS)
        surprise = max(surprise + miss - usual - change.RISE_SLACK, 0)
        if surprise == 0:
            calm, threshold = row + 1, change.LEAST_THRESHOLD + change.PER_LEVEL * level
        level += (surprise - level) / min(row + 1 + change.PRIOR_ROWS, change.MEMORY)
        if surprise > threshold:
            return row, calm
    return None


def test_a_rise_is_found_when_a_plain_cusum_finds_it():
    misses = misses_at(0.1, 0.5)
    assert follow(misses)[0] == [plain_rise(misses)]


@pytest.mark.parametrize("rates", [(0.1, 0.5), (0.5, 0.1)])
def test_a_jump_is_found_soon_and_dated(rates):
    [(row, began)] = follow(misses_at(*rates))[0]
    assert 10_000 < row < 10_200
    assert abs(began - 10_000) < 50


def test_a_still_stream_raises_no_alarm_and_settles():
    alarms, last = follow(misses_at(0.2, 0.2, 0.2, 0.2))
    assert alarms == []
    assert last == pytest.approx(change.SETTLING_ROWS / (change.SETTLING_ROWS + 40_000))


def test_a_bursty_stream_stays_volatile_and_soon_raises_no_alarm():
    bursts = np.repeat(misses_at(0.2)[:2_000], 20)
    alarms, last = follow(bursts + misses_at(0.5, 0.5, 0.5, 0.5) / 100)
    assert all(row < 1_000 for row, _ in alarms)
    assert last == 1
