import json
import subprocess
import sys
from pathlib import Path

import pytest

import sdstream
from sdstream_cli.files import formats
from sdstream_cli.main import COMMANDS

EVALUATE = "evaluate orders.csv --target y --id id"


def plain_loop(orders, is_due, **settings):
    """The model, and how many answers of its own and of the last label were right."""
    model, learned, right, repeated = sdstream.SDClassifier(seed=1, **settings), 0, 0, 0
    rows = [{k: row[k] for k in ("time", "amount", "shop")} for row in orders]
    for i, order in enumerate(orders):
        while learned < i and is_due(learned, i):
            model.learn_one(rows[learned], orders[learned]["y"])
            learned += 1
        right += model.predict_one(rows[i]) == order["y"]
        repeated += learned > 0 and orders[learned - 1]["y"] == order["y"]
    model.learn_many(rows[learned:], [order["y"] for order in orders[learned:]])
    return model, right, repeated


@pytest.mark.parametrize(
    ("flags", "is_due"),
    [
        ("", lambda j, i: True),
        ("--delay 1", lambda j, i: j < i - 1),
        ("--delay 250", lambda j, i: j < i - 250),
        ("--delay 5000", lambda j, i: False),
        ("--delay 2d --time TIME", lambda j, i: j // 3 + 48 <= i // 3),
        ("--delay 1s --order-by time", lambda j, i: j // 3 < i // 3),
    ],
)
def test_scores_and_saved_model_are_those_of_a_plain_loop(run, orders, monkeypatch, flags, is_due):
    monkeypatch.setattr(formats, "CHUNK_ROWS", 100)
    report = json.loads(run(f"{EVALUATE} {flags} --json --save m.sd").stdout)
    model, right, repeated = plain_loop(orders, is_due)
    assert (report["rows"], report["accuracy"]) == (1200, right / 1200)
    assert report["repeat_last_accuracy"] == repeated / 1200
    assert sum(p["accuracy"] for p in report["curve"]) / 100 == pytest.approx(right / 1200)
    x = {"amount": 410, "shop": 2}
    assert sdstream.load("m.sd").predict_proba_one(x) == model.predict_proba_one(x)


def test_kinds_are_compared_side_by_side_each_with_its_settings(run, orders):
    line = f"{EVALUATE} --kind sd:size=small,sd --categorical SHOP --json"
    report = json.loads(run(line).stdout)
    small = plain_loop(orders, lambda j, i: True, size="small", categorical=["shop"])[1]
    assert (report["kind"], report["accuracy"]) == ("sd:size=small", small / 1200)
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
