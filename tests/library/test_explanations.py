import datetime as dt
import json
import math
import re

import numpy as np
import pandas as pd
import pytest

from sdstream import InputError, KNNClassifier, SDClassifier
from sdstream.explain.explanation import Explanation
from sdstream.inputs.batches import read_batch
from sdstream.plots import plot_regions
from sdstream.rectangles.bins import usual_bins
from sdstream.rectangles.covers import unpacked
from sdstream.sd.ballot import SCORES
from sdstream.sd.layout import room_of, votes_of
from sdstream.sd.reasons import MOST_FACTS
from sdstream.sd.votes.linear import CLIP
from sdstream.sd.votes.neighbours import Neighbours
from sdstream.sd.votes.rectangles import COUNT_FLOOR, SHARING_ROWS, SHARING_STRIDE
from sdstream.sd.votes.sparse import BIN, GROUP, Sparse
from sdstream.sd.window import NO_POINT, TAGS, TILE
from tests.streams import restless, threshold


def orders(n):
    rng = np.random.default_rng(0)
    rows = [
        {
            "amount": int(rng.integers(20)) * 50,
            "country": str(rng.choice(["NG", "RO", "DE", "FR", "US"])),
            "noise": rng.random(),
        }
        for _ in range(n)
    ]
    return rows, [x["amount"] > 412 and x["country"] in ("NG", "RO") for x in rows]


@pytest.fixture(scope="module")
def model():
    model = SDClassifier(seed=1)
    model.learn_many(*orders(4_000))
    return model


def holds(text, x):
    """Run a rule as Python."""
    code = re.sub(r"\{(.*?)\}", lambda found: repr(found[1].split(", ")), text)
    return eval(code.replace(" = ", " == ").replace("any row", "True"), {}, x)


@pytest.mark.parametrize("balanced", [False, True])
def test_the_votes_and_the_remainder_add_up_to_the_log_odds(balanced):
    rows, labels = restless(2_000)
    model = SDClassifier(seed=1, balanced=balanced)
    model.learn_many(rows, labels)
    for x in rows[-10:]:
        few, proba = model.explain_one(x), model.predict_proba_one(x)
        assert few.label == model.predict_one(x)
        assert few.score == pytest.approx(math.log(proba[few.label] / proba[few.rival]), abs=1e-4)
        assert sum(rule.vote for rule in few.rules) + few.remainder == pytest.approx(few.score)
        # With every rectangle listed, nothing is left for the remainder to hide.
        assert abs(model.explain_one(x, top=5_000).rest["0 other rectangles"]) < 1e-3


def test_each_rule_is_true_of_the_row_it_explains(model):
    for x in orders(20)[0]:
        rules = model.explain_one(x, top=20).rules
        assert rules
        assert all(holds(rule.text, x) for rule in rules)


def test_the_strongest_rule_is_the_true_one(model):
    rows, labels = orders(1_000)
    best = next(rule for rule in model.strongest_rules(3) if rule.label)
    assert [holds(best.text, x) for x in rows] == labels


def test_importances_tell_signal_from_noise(model):
    shares = model.feature_importances()
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["noise"] < 0.02 < 0.3 < min(shares["amount"], shares["country"])


def test_dates_read_as_dates_and_odd_text_stays_text():
    days = [dt.date(2024, 1, day) for day in range(1, 29)] * 10
    model = SDClassifier(seed=1)
    model.learn_many([{"day\x1b[2J": day} for day in days], [day.day > 14 for day in days])
    text = str(model.explain_one({"day\x1b[2J": "2024-01-20"}))
    assert "> 2024-01-14T" in text
    assert "\x1b" not in text


def test_an_explanation_survives_json(model):
    explanation = model.explain_one({"amount": 900, "country": "nowhere"})
    assert Explanation.from_dict(json.loads(json.dumps(explanation.to_dict()))) == explanation
    assert "nothing" in str(SDClassifier().explain_one({}))


def test_regions_are_drawn_for_numbers_and_categories(model, tmp_path):
    figure = plot_regions(model, "amount", "country", tmp_path / "regions.png")
    axes = figure.axes[0]
    image, countries = axes.images[0].get_array(), [t.get_text() for t in axes.get_yticklabels()]
    assert not np.allclose(
        image[countries.index("NG"), -1], image[countries.index("DE"), -1], atol=0.1
    )
    assert (tmp_path / "regions.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="did you mean amount"):
        plot_regions(model, "amuont", "country")


def names(n, seed=1):
    letters = np.random.default_rng(seed).choice(list("abcdefghijklmnop"), (n, 2, 6))
    return [" ".join(map("".join, name)).title() for name in letters]


@pytest.mark.parametrize("column", [names(900), [f"c{i}" for i in range(900)], names(450) * 2])
def test_a_column_of_names_has_no_importance_and_no_rule(column):
    rows, labels = threshold(900)
    flips = np.random.default_rng(1).random(900) < 0.2
    model = SDClassifier(seed=1)
    model.learn_many(pd.DataFrame(rows).assign(name=column), flips ^ labels)
    assert model.feature_importances()["name"] < 0.02
    rules = model.strongest_rules(5)
    assert {rule.label for rule in rules} == {False, True}
    assert not any("name" in rule.text for rule in rules)


def test_ids_that_tell_the_class_are_important_even_if_each_is_rare():
    rng = np.random.default_rng(0)
    ids = rng.integers(5_000, size=30_000)
    model = SDClassifier(seed=1, size="small")
    model.learn_many([{"id": f"c{i}", "noise": rng.random()} for i in ids], ids % 2)
    assert model.feature_importances()["id"] > 0.9


def test_words_are_named_and_their_text_is_important():
    rng, model = np.random.default_rng(0), SDClassifier(seed=1)
    labels = rng.choice(["refund", "parcel"], 800).tolist()
    rows = [
        {"text": f"Hello {n}, my {y}?", "n": rng.random()}
        for n, y in zip(names(800), labels, strict=True)
    ]
    model.learn_many(rows, labels)
    explanation = model.explain_one({"text": "Where is the Refund", "n": 0.5}, top=1)
    assert [rule.text for rule in explanation.rules] == ["text has 'refund'"]
    assert next(iter(explanation.features)) == "text = Where is the Refund"
    assert model.feature_importances()["text"] > 0.95
    assert [rule.text for rule in model.strongest_rules(1)] == [
        "text has 'parcel'",
        "text has 'refund'",
    ]


def test_history_and_the_calendar_are_put_in_plain_words():
    rng, start = np.random.default_rng(0), dt.datetime(2024, 1, 1)
    cards, is_odd = rng.integers(40, size=5_000).tolist(), rng.random(5_000) < 0.05
    rows = [
        {"card": card, "amount": 1.2**card * (1 + 4 * odd), "at": start + dt.timedelta(hours=i)}
        for i, (card, odd) in enumerate(zip(cards, is_odd.tolist(), strict=True))
    ]
    model = SDClassifier(seed=1, entities=["card"], time="at")
    model.learn_many(rows, is_odd)
    text = str(model.explain_one(rows[-1] | {"card": 3, "amount": 6 * 1.2**3}))
    assert re.search(r"amount is \d\S* × this card's usual", text)
    assert "amount over this card's usual > " in text
    model = SDClassifier(seed=1)
    model.learn_many([{"at": x["at"]} for x in rows], [x["at"].weekday() > 4 for x in rows])
    best = next(rule for rule in model.strongest_rules(1) if rule.label)
    assert "at's weekday in {Saturday, Sunday}" in best.text


@pytest.mark.parametrize("amount", [None, "a word"])
def test_no_rule_speaks_of_a_gap_that_was_never_seen(model, amount):
    x = {"country": "NG", "noise": 0.5, "amount": amount}
    explanation = model.explain_one(x, top=5_000)
    assert not any("amount" in rule.text for rule in explanation.rules)
    assert not any("missing" in rule.text for rule in model.strongest_rules(50))
    assert any("unknown (amount)" in name for name in explanation.rest)
    proba = model.predict_proba_one(x)
    odds = proba[explanation.label] / proba[explanation.rival]
    votes = sum(rule.vote for rule in explanation.rules)
    assert votes + explanation.remainder == pytest.approx(math.log(odds), abs=1e-4)


def test_the_features_behind_the_nearby_rows_add_up_to_their_vote():
    X = np.random.default_rng(0).normal(size=(3_000, 6))
    model = SDClassifier(seed=1)
    model.learn_many(X, np.hypot(X[:, 0], X[:, 1]) < 1.1)
    X[:, :2] *= 1.1 / np.hypot(X[:, :1], X[:, 1:2])  # on the boundary, where the vote is asked
    found = [model.explain_one(dict(enumerate(x))) for x in X[:60].tolist()]
    found = [why for why in found if abs(why.rest.get("nearby rows", 0)) > 0.01]
    for why in found:
        assert f"nearby rows, chiefly by {next(iter(why.nearby))}" in str(why)
        if len(why.nearby) < MOST_FACTS:
            assert sum(why.nearby.values()) == pytest.approx(why.rest["nearby rows"], 1e-3)
    is_real = [next(iter(why.nearby)).startswith(("x[0]", "x[1]")) for why in found]
    assert len(found) > 30 and np.mean(is_real) > 0.75


def test_changing_the_feature_that_a_reason_names_changes_the_answer(model):
    rows, _ = orders(300)
    frauds = [x for x in rows if model.predict_one(x)]
    reasons = model.reasons_many(rows)
    assert reasons == [model.reasons_one(x) for x in rows]
    assert all({*model.reasons_one(x, top=2)} == {"amount", "country"} for x in frauds)
    donors = pd.DataFrame(orders(50)[0])
    for x, found in zip(rows[:60], reasons, strict=False):
        label = model.predict_one(x)
        kept = {
            name: model.predict_proba_many(donors.assign(**x | {name: donors[name]}))[label].mean()
            for name in x
        }
        # Two features that each settle the answer alone can be changed one at a time to no effect.
        assert kept[next(iter(found))] < 0.8 or min(kept.values()) > 0.8
        assert abs(found.get("noise", 0)) < next(iter(found.values())) / 4
    with pytest.raises(InputError, match="explain_one"):
        KNNClassifier().reasons_one({})


def test_one_rows_reasons_are_those_of_a_batch_with_history_and_balancing():
    model, (rows, labels) = SDClassifier(seed=1, balanced=True, entities=["country"]), orders(400)
    assert model.reasons_one(rows[0]) == {}
    model.learn_many(rows, labels)
    rows = [*rows[:20], {"country": "NG"}, model.observe_one(rows[0])]
    assert [model.reasons_one(x) for x in rows] == model.reasons_many(rows)


def plain_shares(model, x, best, rival):
    """Each covering rectangle's vote, split among its tests by the sampled rows they keep out."""
    core, weights = model._learner.core, dict(zip(SCORES, model._learner.mix.weights, strict=False))
    slots = np.flatnonzero(unpacked(model._covers(model._encode(read_batch([x]))))[0])
    counts, recent, settled = model._learner.rectangles.votes_of(slots, len(model.classes))
    odds = counts.sum(axis=0) / counts.sum() + COUNT_FLOOR / len(model.classes)
    gaps = counts[:, best] - counts[:, rival]
    votes = weights["counts"] * np.log(odds[best] / odds[rival]) * gaps / gaps.sum()
    votes += weights["recent"] * (recent[:, best] - recent[:, rival])
    votes += weights["settled"] * (settled[:, best] - settled[:, rival])
    rejects, first = unpacked(core.job.indexes[core.job.live]), core.bins.first
    parts = [[f] for f in range(len(model.features))] + core.pairs[:, :2].tolist()
    shares = np.zeros(len(model.features))
    sampled = np.arange(core.job.end - SHARING_ROWS * SHARING_STRIDE, core.job.end, SHARING_STRIDE)
    lines = core.ring.bins[sampled % len(core.ring.classes)] + first[:-1]
    for slot, vote in zip(slots, votes, strict=True):
        tested = [f for f in range(len(parts)) if rejects[first[f] : first[f + 1], slot].any()]
        kept_out = rejects[lines[:, tested], slot].sum(axis=0) + 0.5
        for f, n in zip(tested, kept_out, strict=True):
            np.add.at(shares, parts[f], vote * n / kept_out.sum() / len(parts[f]))
    return dict(zip(model.features, shares, strict=True))


def test_the_rectangles_shares_agree_with_a_plain_reference():
    rows, labels = restless(2_000)
    model = SDClassifier(seed=1)
    model.learn_many(rows, labels)
    for k, name in enumerate(SCORES):
        model._learner.mix.weights[k] *= name in ("counts", "recent", "settled")
    for x in rows[-10:]:
        why = model.explain_one(x)
        expected = plain_shares(model, x, model._numbers[why.label], model._numbers[why.rival])
        found = dict.fromkeys(expected, 0) | model.reasons_one(x, top=10)
        assert found == pytest.approx(expected, abs=1e-3)


def linear_shares(learner, best, rival):
    core, reading = learner.core, learner.reading
    weights = next(vote for vote in votes_of(learner) if vote.name == "linear").weights
    leads, cells, first = weights[:, best] - weights[:, rival], reading.cells[0], core.bins.first
    row = reading.row[0, : len(cells)]
    of_numbers = leads[first[:-1] + 1] * np.clip((cells - core.centres) * core.scales, -CLIP, CLIP)
    shares = np.where(np.isnan(cells), leads[first[:-1] + row], of_numbers)
    return shares * (row != usual_bins(core.bins))


def sparse_shares(learner, best, rival):
    vote, reading = learner.sparse, learner.reading
    leads, shares = vote.by_line[:, best] - vote.by_line[:, rival], np.zeros(reading.cells.shape[1])
    for f in vote.numeric:
        line = learner.core.bins.first[f] + reading.row[0, f]
        shares[f] = BIN * leads[line] + GROUP * leads[vote.groups[line]]
    terms, entries = room_of(reading, Sparse).terms, vote.vocabulary.keys.tolist()
    for k, key in enumerate(terms.keys[: terms.size].tolist()):
        if key in entries:
            weights = vote.table[entries.index(key)]
            columns = [f for f in terms.origins[k, :2] if f >= 0]
            shares[columns] += (weights[best] - weights[rival]) * terms.values[k] / len(columns)
    return shares


def neighbour_shares(learner, best, rival):
    """From a search of the probed leaves, point by point."""
    vote = next(vote for vote in votes_of(learner) if vote.name == "neighbours")
    reading, window, axes = learner.reading, vote.window, vote.metric.features
    scores = reading.scores.reshape(len(SCORES) + 1, -1)[SCORES.index("all rows")]
    lead, shares = scores[best] - scores[rival], np.zeros(reading.cells.shape[1])
    query = room_of(reading, Neighbours).query
    tiles = query.probed[: query.n_probed]
    points = window.tiles[tiles].reshape(len(tiles), -1, TILE, 4).swapaxes(1, 2)
    points = points.reshape(len(tiles) * TILE, -1)[:, : len(axes)].astype(int)
    here = vote.metric.places[learner.core.bins.first[axes] + reading.row[0, axes]]
    keys, gaps = window.keys.reshape(-1, TILE)[tiles].ravel(), (points - here) ** 2
    means = []
    for c in (best, rival) if lead > 0 else (rival, best):
        own = gaps[(keys & TAGS == c) & (keys < NO_POINT)]
        if not len(own):
            return None
        means.append(own.mean(axis=0))
    parts = np.maximum(means[1] - means[0], 0)
    shares[axes] = lead * (parts / parts.sum() if parts.any() else 1 / len(axes))
    return shares


@pytest.mark.parametrize(
    ("score", "reference"),
    [("linear", linear_shares), ("sparse", sparse_shares), ("all rows", neighbour_shares)],
)
def test_the_other_votes_shares_agree_with_plain_references(score, reference):
    rng, rows, labels = np.random.default_rng(0), [], []
    for a, b, noise in rng.random((3_000, 3)).tolist():
        shop, town, mood = rng.integers(3, size=3).tolist()
        note = f"we {['love', 'like', 'hate'][mood]} order {rng.integers(500)}"
        rows.append({"a": a, "b": b, "shop": "xyz"[shop], "town": "pqr"[town], "note": note})
        labels.append(int(a + b + (shop == town) + mood / 2 + 2 * noise) % 3)
    model = SDClassifier(seed=1)
    model.learn_many(rows[:-30], labels[:-30])
    learner, n_checked = model._learner, 0
    learner.mix.weights[: len(SCORES)] = [name == score for name in SCORES]
    for x in rows[-30:]:
        found = dict.fromkeys(model.features, 0) | model.reasons_one(x)
        if (shares := reference(learner, learner.reading.best, learner.reading.rival)) is None:
            continue
        for pair, share in zip(learner.core.pairs, shares[len(found) :], strict=True):
            np.add.at(shares, pair[:2], share / 2)
        assert list(found.values()) == pytest.approx(shares[: len(found)], rel=0.01, abs=2e-3)
        n_checked += bool(shares.any())
    assert n_checked > 15


def test_a_notebook_shows_tables_in_which_text_stays_text():
    model = SDClassifier(seed=1, categorical=["<i>"])
    model.learn_many([{"<i>": "<script>"}, {"<i>": "b"}] * 50, ["<b>", "c"] * 50)
    for shown in model, model.explain_one({"<i>": "<script>"}):
        page = shown._repr_html_()
        assert all(f"<{tag}>" not in page for tag in ("i", "b", "script"))
        assert all(part in page for part in ("<table", "&lt;i&gt;", "&lt;b&gt;"))
