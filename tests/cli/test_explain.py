import json
from pathlib import Path

import pytest

import sdstream


@pytest.fixture
def model(run, client, orders):
    """One model, both served and saved in m.sd."""
    run("evaluate orders.csv -t y --ignore id,time --save m.sd")
    run("models import default m.sd --replace")
    return sdstream.load("m.sd")


@pytest.mark.parametrize("source", ["", "--model-file m.sd"])
def test_a_row_typed_or_picked_gets_the_librarys_explanation(run, model, orders, source):
    x = {"amount": orders[6]["amount"], "shop": orders[6]["shop"]}
    expected = model.explain_one(x, 3)
    for row in (f"AMOUNT={x['amount']} shop={x['shop']}", "orders.csv --row 7"):
        assert str(expected) in run(f"explain {row} --top 3 {source}").stdout
    answer = json.loads(run(f"explain orders.csv --id id --row o6 --top 3 --json {source}").stdout)
    assert answer == {"row": "o6", **json.loads(json.dumps(expected.to_dict()))}


def test_with_no_row_the_whole_model_is_explained_and_drawn(run, model):
    overview = json.loads(run("explain --json --plot regions.svg").stdout)
    importances = {item["feature"]: item["importance"] for item in overview["importances"]}
    assert importances == model.feature_importances()
    assert str(model.strongest_rules(5)[0]) in run("explain").stdout
    assert "<svg" in Path("regions.svg").read_text()


def test_a_feature_or_row_that_does_not_exist_is_named(run, model):
    assert "no feature 'cost', only 'amount', 'shop'" in run("explain cost=1", code=2).stderr
    assert "no row '1201'" in run("explain orders.csv --row 1201", code=2).stderr
    assert "two different" in run("explain --plot p.png --axes shop shop", code=2).stderr
    run("models drop default --yes")
    assert "learned nothing" in run("explain", code=2).stderr
