import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import sdstream
from sdstream.scoring.decisions import compared
from sdstream_cli.files.formats import base
from sdstream_cli.main import COMMANDS

EVALUATE = "evaluate orders.csv --target y --id id"


def plain_loop(orders, is_due, **settings):
    """The model, each row's probabilities, and how often the last label was right beside them."""
    model, learned, answers, repeated = sdstream.SDClassifier(seed=1, **settings), 0, [], 0
    events = []
    for i, order in enumerate(orders):
        while learned < i and is_due(learned, i):
            model.learn_one(events[learned], orders[learned]["y"])
            learned += 1
        events.append(model.observe_one({k: order[k] for k in ("time", "amount", "shop")}))
        answers.append(model.predict_proba_one(events[i]))
        repeated += learned > 0 and orders[learned - 1]["y"] == order["y"]
    for event, order in zip(events[learned:], orders[learned:], strict=True):
        model.learn_one(event, order["y"])
    return model, answers, repeated


def accuracy(orders, answers):
    right = [max(p, key=p.get) == row["y"] for row, p in zip(orders, answers, strict=True) if p]
    return sum(right) / len(right) if right else None


def written(name="scores.csv"):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


@pytest.mark.parametrize(
    ("flags", "settings", "is_due"),
    [
        ("", {}, lambda j, i: True),
        ("--delay 1", {}, lambda j, i: j < i - 1),
        ("--delay 250 --entities SHOP", {"entities": ["shop"]}, lambda j, i: j < i - 250),
        ("--delay 5000", {}, lambda j, i: False),
        (
            "--delay 2d --time TIME --entities shop",
            {"time": "time", "entities": ["shop"]},
            lambda j, i: j // 3 + 48 <= i // 3,
        ),
        ("--delay 1s --order-by time", {"time": "time"}, lambda j, i: j // 3 < i // 3),
    ],
)
def test_answers_scores_and_saved_model_are_those_of_a_plain_loop(
    run, orders, monkeypatch, flags, settings, is_due
):
    monkeypatch.setattr(base, "CHUNK_ROWS", 100)
    report = json.loads(run(f"{EVALUATE} {flags} --json --save m.sd --output scores.csv").stdout)
    model, answers, repeated = plain_loop(orders, is_due, **settings)
    for line, order, answer in zip(written(), orders, answers, strict=True):
        assert list(line) == ["id", "prediction", "probability", "p_fraud", "p_ok"]
        assert line["id"] == order["id"]
        if answer:
            assert np.float32(line["p_ok"]) == np.float32(answer.get("ok", 0))
        else:
            assert set(line.values()) == {order["id"], ""}
    answered = sum(map(bool, answers))
    assert (report["rows"], report["unanswered"]) == (1200, 1200 - answered)
    assert report["accuracy"] == accuracy(orders, answers)
    assert report["repeat_last_accuracy"] == (repeated / answered if answered else None)
    x = {"time": "2024-02-01", "amount": 410, "shop": 2}
    assert sdstream.load("m.sd").predict_proba_one(x) == model.predict_proba_one(x)


def test_flipping_labels_that_have_not_arrived_changes_no_answer(run, orders):
    line = f"{EVALUATE} --time time --entities shop --delay 3d --output"
    run(f"{line} scores.csv")
    frame = pd.read_csv("orders.csv")
    frame.loc[600:, "y"] = frame["y"][600:].map({"ok": "fraud", "fraud": "ok"})
    frame.to_csv("orders.csv", index=False)
    run(f"{line} flipped.csv")
    first_to_know = 600 + 3 * 72
    assert written()[:first_to_know] == written("flipped.csv")[:first_to_know]
    assert written()[first_to_know] != written("flipped.csv")[first_to_know]


@pytest.mark.parametrize("row", [0, 99, 100])
def test_an_absurd_time_brings_no_label_early(run, orders, monkeypatch, row):
    monkeypatch.setattr(base, "CHUNK_ROWS", 100)
    frame = pd.read_csv("orders.csv")[:400]
    frame.loc[row, "time"] = "2034-01-01 00:00:00"
    frame.to_csv("orders.csv", index=False)
    report = json.loads(run(f"{EVALUATE} --time time --ignore time --delay 3d --json").stdout)
    assert report["unanswered"] == 3 * 72
    assert report["accuracy"] > report["majority_accuracy"]


def test_the_output_follows_the_file_and_has_its_unlabelled_rows(run, orders):
    frame = pd.read_csv("orders.csv")[::3]
    frame.loc[::7, "y"] = None
    frame.to_csv("orders.csv", index=False)
    frame.sample(frac=1, random_state=1).to_csv("mixed.csv", index=False)
    flags = "-t y --id id --order-by time --delay 10 --json --output"
    report = json.loads(run(f"evaluate orders.csv {flags} scores.csv").stdout)
    run(f"evaluate mixed.csv {flags} mixed-scores.csv")
    by_id = {line["id"]: line for line in written()}
    assert written("mixed-scores.csv") == [by_id[line["id"]] for line in written("mixed.csv")]
    assert (len(by_id), report["rows"], report["unlabelled"]) == (400, 342, 58)
    assert all(line["prediction"] for line in written()[12:])


@pytest.fixture
def backtest(run, orders):
    """The report of a noisy file that has the present system's scores, and its scored rows."""
    rng, frame = np.random.default_rng(0), pd.read_csv("orders.csv")
    frame["y"] = (frame["y"] == "fraud") ^ (rng.random(1200) < 0.08)
    frame["card"] = rng.choice([*(f"c{n}" for n in range(20)), "7", "8", None], 1200)
    frame["old"] = (0.1 + frame["amount"] // 200 / 10).mask(rng.random(1200) < 0.1)
    frame.to_csv("orders.csv", index=False)
    line = f"{EVALUATE} --time time --entities card --delay 1d --since 2024-01-04 --by week "
    line += "--budget 10/d --against old"
    report = json.loads(run(f"{line} --json --output scores.csv").stdout)
    frame["p"], frame["day"] = pd.read_csv("scores.csv")["p_True"], frame["time"].str[:10]
    return line, report, frame[frame["day"] >= "2024-01-04"]


def test_the_backtests_figures_are_a_plain_computation_from_the_output(run, backtest):
    line, report, rows = backtest
    assert (report["rows"], report["warm_up_rows"], report["features"]) == (len(rows), 216, 4)
    assert [week["rows"] for week in report["weeks"]] == [4 * 72, 7 * 72, 192]
    for threshold in report["thresholds"]:
        assert threshold["flagged"] == (rows["p"] >= threshold["threshold"]).sum()

    ranked = rows.sort_values("p", ascending=False, kind="stable")
    cards = ranked.groupby(["day", "card"], sort=False)["y"].max().reset_index()
    for figures, table in (report["budget"], ranked), (report["budget"]["by_entity"][0], cards):
        flagged = table.groupby("day").head(10)
        assert figures["precision"] == flagged["y"].mean()
        assert figures["recall"] == flagged["y"].sum() / table["y"].sum()
        caught = {period["start"]: period["caught"] for period in figures["periods"]}
        assert caught == flagged.groupby("day")["y"].sum().to_dict()

    both = rows.dropna(subset="old")
    assert report["against"]["rows"] == len(both)
    for key, score in (
        ("log_loss", metrics.log_loss),
        ("roc_auc", metrics.roc_auc_score),
        ("average_precision", metrics.average_precision_score),
    ):
        figures = report["against"][key]
        assert figures["model"] == pytest.approx(score(both["y"], both["p"]))
        assert figures["against"] == pytest.approx(score(both["y"], both["old"]))
        assert figures["low"] < figures["model"] - figures["against"] < figures["high"]

    text = run(f"{line} --plot run.svg").stdout
    assert f"{report['budget']['precision']:.2%}" in text
    assert f"{report['against']['roc_auc']['difference']:+.4f}" in text
    assert "The riskiest 10 in 1 d" in Path("run.svg").read_text()


def test_the_interval_is_as_wide_as_the_difference_varies():
    def difference(seed, n=3000):
        rng = np.random.default_rng(seed)
        truth = rng.random(n) < 0.1
        ours, theirs = (1 / (1 + np.exp(3 - gap * truth - rng.normal(size=n))) for gap in (2, 1.5))
        return truth, ours, theirs

    truth, *systems = difference(0)
    figures = compared(*(np.column_stack([1 - p, p]) for p in systems), truth)
    for key, score in ("roc_auc", metrics.roc_auc_score), ("log_loss", metrics.log_loss):
        gaps = [score(y, a) - score(y, b) for y, a, b in map(difference, range(60))]
        width = figures[key]["high"] - figures[key]["low"]
        assert width == pytest.approx(2 * 1.96 * np.std(gaps), rel=0.3)


@pytest.mark.parametrize("since", ["216", "3d", "2024-01-04T00:00"])
def test_a_warm_up_is_rows_a_span_or_a_date(run, orders, since):
    report = json.loads(run(f"{EVALUATE} --time time --since {since} --json").stdout)
    assert (report["rows"], report["days"][0]["start"]) == (1200 - 216, "2024-01-04")


def test_with_many_classes_doubtful_rows_are_left_to_a_person(run, orders):
    text = run("evaluate orders.csv -t shop --ignore id,time --plot run.svg").stdout
    assert "left to a person" in text
    assert "left to a person" in Path("run.svg").read_text()


def test_kinds_are_compared_side_by_side_each_with_its_settings(run, orders):
    line = f"{EVALUATE} --kind sd:size=small,sd --categorical SHOP --json"
    report = json.loads(run(line).stdout)
    small = plain_loop(orders, lambda j, i: True, size="small", categorical=["shop"])[1]
    assert (report["kind"], report["accuracy"]) == ("sd:size=small", accuracy(orders, small))
    assert [other["kind"] for other in report["others"]] == ["sd"]


def test_a_pipe_is_read_and_gets_plain_text_and_a_plot(run, orders):
    text = Path("orders.csv").read_text().replace("fraud", "[b]$\\x^$\x1b[2J")
    result = run("evaluate - -t y --ignore id,time --plot run.png", input=text)
    assert "standard input: 1,200 rows, 2 features, 2 classes" in result.stdout
    assert "as [b]$\\x^$\\x1b[2J" in result.stdout
    assert "ROC AUC" in result.stdout
    assert not result.stderr
    assert Path("run.png").read_bytes().startswith(b"\x89PNG")


def test_a_class_that_begins_with_weight_zero_is_scored_under_its_own_name(run):
    text = "x,w,y\n0,0,a\n" + "1,1,b\n" * 30
    report = json.loads(run("evaluate - -t y --weight w --json", input=text).stdout)
    assert report["confusion"] == [[0, 0], [0, 29]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("evaluate nowhere.csv -t y", "nowhere.csv: cannot be read: No such file"),
        ("evaluate . -t y", "Is a directory"),
        ("evaluate orders.csv -t amont", "did you mean 'amount'?"),
        ("evaluate orders.csv -t amount", "line 2: column 'amount' is not a class"),
        (f"{EVALUATE} --kind forest", "no kind of model 'forest'"),
        (f"{EVALUATE} --set depth=3", "no setting 'depth'"),
        (f"{EVALUATE} --delay 3d", "needs --time"),
        (f"{EVALUATE} --delay soon", "--delay"),
        (f"{EVALUATE} --delay 1.5 --time time", "--delay"),
        (f"{EVALUATE} --budget 100/d", "--budget 100/d needs --time"),
        (f"{EVALUATE} --time time --budget 100", "such as 100/d"),
        (f"{EVALUATE} --time time --since 03/01/2024", "such as 2025-03-01"),
        (f"{EVALUATE} --time time --since 2030-01-01", "leaves no row"),
        (f"{EVALUATE} --time time --since 5000 --budget 5/d", "leaves no row"),
        (f"{EVALUATE} --against amount", "from 0 to 1"),
        ("evaluate orders.csv -t shop --against amount", "needs two classes"),
        (f"{EVALUATE} --output orders.csv", "would be overwritten"),
        (f"{EVALUATE} --plot run.txt", "must end in .png"),
        (f"{EVALUATE} --save no/m.sd", "no folder 'no'"),
        (f"{EVALUATE} --save orders.csv", "would be overwritten"),
        (f"{EVALUATE} --encoding klingon", "unknown encoding"),
        ("predict orders.csv --model-file orders.csv", "orders.csv: "),
    ],
)
def test_a_mistake_gets_its_cause_and_exit_code_2(run, orders, line, cause):
    assert cause in run(line, code=2).stderr


def test_help_imports_nothing_heavy():
    program = """
import sys
from sdstream_cli.main import main
for words in (word.split() for word in sys.argv[1:]):
    main([*words, "--help"], standalone_mode=False)
sys.exit(" ".join({"numpy", "numba", "pyarrow", "zmq", "rich"} & sys.modules.keys()) or None)
"""
    light = COMMANDS.keys() - {"serve", "keygen", "cluster", "demo", "train"}
    done = subprocess.run([sys.executable, "-c", program, "", *light], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert all(f"  {name} ".encode() in done.stdout for name in COMMANDS)
