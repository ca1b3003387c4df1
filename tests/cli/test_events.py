"""Entities, corrections, look-ups, erasure and pipes, through a real daemon."""

import csv
import io
import json
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import sdstream
from tests.daemons import eventually

EVENTS = "--entities shop --time time --label-delay 2d"
LEARN = f"learn orders.csv -t y --id id {EVENTS}"


def lines_of(text):
    return [json.loads(line) for line in text.splitlines()]


def undo(run, result):
    [command] = re.findall(r"To undo this.*: sdstream (.*)", result.stderr)
    run(command if "--discard" in command else f"{command} --yes")


def test_every_command_that_makes_a_model_gives_it_the_same_history(run, client, orders):
    model = sdstream.SDClassifier(seed=1, entities=["shop"], time="time", label_delay="2d")
    rows = [{name: o[name] for name in ("time", "amount", "shop")} for o in orders]
    model.learn_many(rows, [o["y"] for o in orders])
    expected = model.predict_proba_many(rows[-50:]).tolist()

    run(LEARN.replace("shop", "SHOP"))
    run(f"train orders.csv -t y --id id {EVENTS} -o m.sd")
    run(f"models create made {EVENTS}")
    run("learn orders.csv -t y --id id -m made")
    for source in ("", "--model-file m.sd", "-m made"):
        result = run(f"predict orders.csv --format jsonl {source}")
        assert [
            list(a["probabilities"].values()) for a in lines_of(result.stdout)[-50:]
        ] == expected
        assert not result.stderr
    run(LEARN.replace("2d", "48h"))
    assert "without --label-delay 3d" in run(LEARN.replace("2d", "3d"), code=2).stderr
    assert "time column" in run("predict -", code=2, input="amount,shop\n5,1\n").stderr


def test_a_file_is_undone_by_the_command_that_learn_prints(run, client, orders):
    undo(run, run("learn orders.csv -t y --id id -m new"))
    assert "new" not in [model["name"] for model in client.models()]
    assert "one class" not in run("learn orders.csv -t y --id id --ignore time").stderr
    before = client.predict_proba_one({"amount": 5, "shop": 1})
    chargebacks = "amount,shop,y\n" + "5,1,fraud\n" * 1500
    result = run("learn - -t y", input=chargebacks)
    assert "all 1,500 rows are of one class, 'fraud'" in result.stderr
    undo(run, result)
    assert client.predict_proba_one({"amount": 5, "shop": 1}) == before
    client.pause()
    undo(run, run("learn - -t y", input=chargebacks))
    assert client.stats()["rows_learned"] == 1200


def test_label_counts_corrections_and_can_be_undone(run, client):
    run("predict - --id id --remember", input="id,x\na,1\nb,2\n")
    run("label - -t y", input="id,y\na,ok\nb,ok\n")
    result = run("label - -t y", input="id,y\na,ok\nb,fraud\n")
    assert "Stored 2 labels for 'default', of which 1 corrected" in result.stdout
    assert client.lookup("b")["labels"][-1]["label"] == "fraud"
    undo(run, result)
    assert client.lookup("b")["labels"][-1]["label"] == "ok"


def test_an_id_with_two_rows_is_refused_before_any_row_is_kept(run, client):
    many = "id,x\n" + "".join(f"e{i},-1\n" for i in range(20_000))
    result = run("predict - --id id --remember", code=2, input=many + "e0,-1.0\ne1,-2\n")
    assert "line 20003: the id 'e1' has another row at line 3" in result.stderr
    assert not result.stdout
    assert "'e0'" in run("lookup e0", code=1).stderr
    run("predict - --id id --remember", input="id,x\na,1\na,1.0\n")


def test_a_long_integer_in_a_pipe_keeps_its_digits(run, client):
    run("predict - --follow --id id --remember", input=json.dumps({"id": "a", "card": 2**60 + 1}))
    assert str(2**60 + 1) in run("lookup a").stdout


def test_configure_changes_only_what_it_is_given(run, client):
    def policy():
        stats = client.for_model("m").stats()
        names = ("retention", "label_after", "default_label", "default_label_from", "score")
        return tuple(stats[name] for name in names)

    run("models create m --retention 300d --label-after 60 --default-label FALSE")
    run("models configure m --no-score")
    assert repr(policy()) == repr((300 * 86400.0, 60.0, False, None, False))
    run("models configure m --default-label-from prediction")
    assert policy() == (300 * 86400, 60, None, "prediction", False)
    run("models configure m --reset --retention 200d")
    assert policy() == (200 * 86400, None, None, None, True)
    assert "missing value" in run("models configure m --default-label NA", code=2).stderr


def test_a_decision_is_reviewed_looked_up_with_its_reasons_and_erased(run, client, orders):
    run(LEARN)
    run("models export default m.sd")
    new = "id,time,amount,shop\nlow,2024-02-01,5,Cork\nhigh,2024-02-01,990,2\nlow2,2024-02-01,6,1\n"
    local = run("predict - --id id --reasons 2 --model-file m.sd", input=new).stdout
    assert run("predict - --id id --reasons 2", input=new).stdout == local
    kept = run("predict - --id id --reasons 2 --remember", input=new).stdout
    high = list(csv.DictReader(io.StringIO(kept)))[1]

    assert [e["id"] for e in json.loads(run("review --top 1 --json").stdout)] == ["high"]
    assert re.search(r"high +2024-0.* fraud \(.*amount \+", run("review --top 1").stdout)
    event = json.loads(run("lookup high --json").stdout)
    assert event["reasons"][high["reason_1"]] == pytest.approx(float(high["share_1"]), abs=0.01)
    assert re.search(r"amount +990 +\+\d", run("lookup high").stdout)

    assert "--yes" in run("erase shop Cork", code=2).stderr
    Path("values.txt").write_text("Cork\r\n\r\n")
    assert "1 event and" in run("erase shop --from values.txt --yes").stdout
    assert "low" in run("lookup low", code=1).stderr


@contextmanager
def following(line):
    """A real process, and a function that gives it a line and waits for the answer."""
    command = [sys.executable, "-m", "sdstream_cli", *line.split(), "--follow"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:

        def ask(text):
            print(text, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        try:
            yield process, ask
        finally:
            process.kill()


def test_a_pipe_is_answered_line_by_line_and_outlives_a_bad_line(run, client):
    client.learn_many([{"u": {"x": 1}, "tags": ["a"]}, {"u": {"x": 9}}] * 50, [False, True] * 50)
    with following("predict - --id order.id --remember") as (process, ask):
        first = ask('{"order": {"id": 7}, "U": {"x": 1}, "tags": ["b"], "y": true}')
        assert (first["order.id"], first["prediction"]) == ("7", False)
        assert client.lookup(7)["x"] == {"u.x": 1, "tags.b": 1}
        second = ask('oops\n\n{"u": {"x": 1}}\n{"order": {"id": "b"}, "u": {"x": 9}}')
        assert second["prediction"] is True
        process.send_signal(signal.SIGTERM)
        process.wait(60)
        said = process.stderr.read()
    assert "line 2 is passed over: it is not one JSON" in said
    assert "line 4 is passed over: it has no 'order.id'" in said
    labels = '{"id": 7, "y": "TRUE"}\n{"id": "nobody", "y": true}\n{"id": "b"}\n'
    answers = lines_of(run("label - -t y --follow", input=labels).stdout)
    assert [(a["line"], a["result"]) for a in answers] == [(1, "ok"), (2, "unknown_id")]
    assert client.lookup(7)["labels"][-1]["label"] is True


def test_a_queue_may_deliver_a_line_twice_but_not_another_row_under_its_id(run, client):
    ids_and_values = [(1, 1), (1, 1), (2, 1), (1, 5), ("\ud800", 1), ("a" * 999, 1), (3, 1)]
    text = "".join(json.dumps({"id": i, "x": x}) + "\n" for i, x in ids_and_values)
    result = run("predict - --id id --remember --follow", input=text)
    assert [(a["id"], a["prediction"]) for a in lines_of(result.stdout)] == [
        (i, None) for i in "1123"
    ]
    assert sorted(re.findall(r"line (\d) is passed over", result.stderr)) == ["4", "5", "6"]
    assert client.stats()["rows_waiting"] == 3


def test_a_followed_stream_teaches_what_its_file_does_except_for_bad_lines(run, client, orders):
    texts = [json.dumps(order) for order in orders]
    run(f"learn - -t y --id id {EVENTS} -m file", input="\n".join(texts))
    texts[700:700] = ['{"id": "x", "amount": 1, "y": "ok"}', "x" * 2_000_000, '{"y": 0.5}']
    result = run(f"learn - -t y --id id {EVENTS} --follow", input="\n".join(texts))
    assert [a["id"] for a in lines_of(result.stdout)] == [order["id"] for order in orders]
    assert set(re.findall(r"line (\d+) is passed over", result.stderr)) == {"701", "702", "703"}
    assert "lines passed over: 3 of 1,203" in result.stderr
    eventually(lambda: client.stats()["rows_learned"] == 1200)
    assert client.predict_proba_one(orders[-1]) == client.for_model("file").predict_proba_one(
        orders[-1]
    )
    assert "does not go with" in run("learn - -t y --follow --shuffle", code=2).stderr
