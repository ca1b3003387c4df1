import datetime as dt
import json
import math
import re

import numpy as np
import pytest

from sdstream import InputError, SDClassifier
from sdstream.explain.explanation import Explanation
from sdstream.plots import plot_regions
from tests.streams import restless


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
    return eval(code.replace("any row", "True"), {}, x)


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
