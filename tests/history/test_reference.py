"""The kernel against each feature's definition, worked out afresh from an entity's past events."""

import numpy as np
import pytest

from sdstream.history import amounts, figures
from sdstream.history.history import History
from sdstream.history.layout import N_RECENT, N_TALLIES
from tests.history.events import backfill, stream

DELAY = 25  # rows


def running_mean(values, length):
    mean = 0.0
    for n, value in enumerate(values, 1):
        mean += (value - mean) / min(n, length)
    return mean


def plain_features(rows, labels, i, entity, is_timed, shown):
    row, unit = rows[i], "seconds" if is_timed else "rows"
    past = [j for j in range(i) if rows[j].get(entity) == row[entity]]
    times = [rows[j]["time"] if is_timed else j for j in [*past, i]]
    found = {"earlier events": len(past), "share of all events": len(past) / max(i, 1)}
    if past:
        found[f"{unit} since last event"] = times[-1] - times[-2]
    if len(past) > 1:
        gaps = np.diff(times[:-1])
        found[f"{unit} between recent events"] = running_mean(gaps, figures.GAP_EVENTS)

    earlier = [rows[j]["amount"] for j in past if "amount" in rows[j]]
    if earlier and "amount" in row:
        usual = running_mean(earlier, figures.USUAL_EVENTS)
        found["amount over usual"] = row["amount"] / usual
        found["amount lately over usual"] = running_mean(earlier, figures.LATELY_EVENTS) / usual

    heard = [labels[j] for j in past if j < i - DELAY]
    if others := [k for k, label in enumerate(heard) if label != heard[-1]]:
        if is_timed:
            found["seconds since label changed"] = times[-1] - times[others[-1]]
        else:
            found["events since label changed"] = len(past) - others[-1]
    base = [labels[j] for j in range(i - 1 - DELAY) if entity in rows[j]]  # as of the last event
    ages = np.arange(len(heard))[::-1]
    fast, slow = figures.RECENT_FADE**ages * (ages < N_RECENT), figures.TALLY_FADE**ages
    for label in shown:
        hits = np.array([y == label for y in heard], bool)
        prior = figures.PRIOR_ROWS * (base.count(label) + 0.5) / (len(base) + 1)
        found[f"share of label {label!r}"] = (slow @ hits + prior) / (
            slow.sum() + figures.PRIOR_ROWS
        )
        if heard:
            found[f"recent share of label {label!r}"] = fast @ hits / fast.sum()
    return {f"{entity}: {name}": value for name, value in found.items()}


@pytest.mark.parametrize("is_timed", [True, False])
@pytest.mark.parametrize(
    ("classes", "shown"), [((False, True), [True]), ("ba", "b"), ("bac", "abc")]
)
def test_each_feature_is_what_its_definition_says(is_timed, classes, shown):
    rows, labels = stream(1_000, classes=classes, cards=5)
    for row in rows:  # no amount so wild that it would be capped
        if "amount" in row:
            row["amount"] = 1 + row["amount"] % 50
        if not is_timed:
            del row["time"]
    history = History(["card", "shop"], "time" if is_timed else None, DELAY)
    events = backfill(history, rows, labels)
    for i in range(60, len(rows), 9):
        expected = {}
        for entity in rows[i].keys() & {"card", "shop"}:
            expected |= plain_features(rows, labels, i, entity, is_timed, shown)
        made = {name: value for name, value in events[i].items() if name not in rows[i]}
        assert made == pytest.approx(expected, rel=1e-4, abs=1e-7)


def test_one_wild_amount_barely_moves_the_usual():
    rows = [{"card": 1, "amount": a} for a in [10] * 200 + [1e25, float("inf"), 10]]
    assert backfill(History(["card"]), rows, [0] * 203)[-1]["card: amount over usual"] > 0.5


def test_usefulness_is_the_chi_squared_of_the_regressions_residual():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=500)
    v = rng.normal(size=500) + y
    d = 0.5 * v + rng.normal(size=500) + 0.3 * (y == 2)
    sums = np.column_stack([np.ones(500), v, d, v * v, v * d, d * d])
    evidence = np.array([sums[y == c].sum(axis=0) for c in range(N_TALLIES)]).reshape(1, 1, -1)
    left = d - np.polyval(np.polyfit(v, d, 1), v)
    expected = sum((y == c).sum() * left[y == c].mean() ** 2 for c in range(3)) / left.var()
    assert amounts.usefulness(evidence).item() == pytest.approx(expected)


def test_an_amount_is_dropped_where_entities_have_no_level_of_their_own():
    rng = np.random.default_rng(0)
    cards, shops = rng.integers(50, size=(2, 5_000)).tolist()
    rows = [
        {"card": card, "shop": shop, "amount": 1.2**card * rng.lognormal(2, 0.3), "day": i // 20}
        for i, (card, shop) in enumerate(zip(cards, shops, strict=True))
    ]
    events = backfill(History(["card", "shop"]), rows, [False] * len(rows))
    assert sum(name.endswith("lately over usual") for name in events[500]) == 4
    assert [n for n in events[-1] if n.endswith("lately over usual")] == [
        "card: amount lately over usual"
    ]
