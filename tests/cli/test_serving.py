import csv
import io
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sdstream
from sdstream_client import Client
from tests.daemons import ForkedDaemon, eventually

LEARN = "learn orders.csv --target y --id id --ignore time"


def records(result):
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_the_daemon_and_a_model_file_predict_what_the_library_does(run, client, orders):
    assert "Taught 'default' 1,200 rows" in run(f"{LEARN} --categorical shop").stdout
    model = sdstream.SDClassifier(seed=1, categorical=["shop"])
    rows = [{"amount": o["amount"], "shop": o["shop"]} for o in orders]
    model.learn_many(rows, [o["y"] for o in orders])

    # Another dialect, other capitals, and no --categorical: the columns still mean the same.
    text = Path("orders.csv").read_text().replace(",", ";").replace(".", ",").upper()
    served = run("predict - --id id", input=text)
    assert [r["ID"] for r in records(served)] == [o["id"].upper() for o in orders]
    assert [r["prediction"] for r in records(served)] == list(model.predict_many(rows))
    expected = [model.predict_proba_one(x)["fraud"] for x in rows]
    assert [float(r["p_fraud"]) for r in records(served)] == pytest.approx(expected)

    run("models export default m.sd")
    run("predict orders.csv --model-file m.sd -o out.jsonl")
    lines = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [line["probabilities"]["fraud"] for line in lines] == expected


def test_a_column_cannot_change_its_meaning_or_go_missing_unnoticed(run, client, orders):
    run(LEARN)
    assert "without --categorical" in run(f"{LEARN} --categorical shop", code=2).stderr
    assert "taken as missing: 'shop'" in run("predict -", input="amount\n5\n").stderr
    twins = run("predict -", input="amount,AMOUNT,shop\n900,1,2\n")
    assert twins.stdout == run("predict -", input="amount,shop\n900,2\n").stdout
    assert "none of the features" in run("predict -", code=2, input="cost\n5\n").stderr


def test_a_file_with_a_fault_at_its_end_teaches_nothing(run, client, orders):
    text = Path("orders.csv").read_text() * 30 + "cut,off"
    assert "line 36031 has 2 fields" in run("learn - -t y", code=2, input=text).stderr
    assert client.stats()["rows_learned"] == 0


def test_late_labels_are_joined_by_id_and_never_leak_from_the_file(run, client, orders):
    run(LEARN)
    assert "left out" in run("predict orders.csv --id id --remember").stderr
    assert re.search("waiting for a label +1,200", run("status").stdout)
    late = "id,y\n" + "".join(f"{o['id']},{o['y']}\n" for o in orders[::-1])
    result = run("label - -t y", code=4, input=late + "nobody,ok\n")
    assert "Stored 1,200 labels" in result.stdout
    assert "1 id unknown" in result.stderr
    run("models release default")
    eventually(lambda: client.stats()["rows_learned"] == 2400)
    assert client.stats()["features"] == 2
    again = json.loads(run("label - -t y --json", input=late).stdout)
    assert (again["ok"], again["corrected"]) == (1200, 0)
    assert client.stats()["rows_learned"] == 2400


def test_ids_stay_text_in_a_spreadsheet_and_still_find_their_rows(run, client):
    client.learn_one({"x": 1}, "@all")
    predicted = run("predict - --id id --remember", input="id,x\n=1+1,1\n-5,1\n007,1\n")
    assert [r["id"] for r in records(predicted)] == ["'=1+1", "-5", "007"]
    assert records(predicted)[0]["prediction"] == "'@all"
    assert "Stored 3 labels" in run("label - -t prediction", input=predicted.stdout).stdout
    assert client.classes() == ["@all"]


def test_a_carriage_return_in_an_id_starts_no_row_of_its_own(run, client):
    client.learn_one({"x": 1}, "ok")
    text = run("predict - --id id", input='id,x\n"a\r=1+1",1\n').stdout
    assert [row[0] for row in csv.reader(io.StringIO(text, newline=""))] == ["id", "a\r=1+1"]


def test_predictions_are_not_saved_under_the_name_of_another_format(run, orders):
    assert "not .parquet" in run("predict orders.csv -o out.parquet", code=2).stderr


def test_a_typed_decimal_comma_does_not_become_a_category_unnoticed(run, client):
    client.learn_many([{"x": 1}, {"x": 2}], ["p", "q"])
    assert "read as a category" in run("explain x=1,5").stderr


def test_an_operator_can_undo_a_bad_file(run, client, orders):
    run("models create shop --set size=small --label-after 60d --default-label 0")
    run("models configure shop --retention 100d --default-label ok")
    run(f"{LEARN} -m shop")
    stats = json.loads(run("status -m shop --json").stdout)
    assert (stats["settings"]["size"], stats["label_after"]) == ("small", 60 * 86400)
    run("models snapshot shop")
    good = json.loads(run("models snapshots shop --json").stdout)[-1]["snapshot"]
    assert "1,200" in run("models snapshots shop").stdout
    run(f"{LEARN} -m shop")
    run("models pause shop")
    assert "is paused" in run(f"{LEARN} -m shop").stderr
    assert re.search(r"shop +sd +2,400 +2 +paused", run("models").stdout)
    assert "--yes" in run(f"models rollback shop {good}", code=2).stderr
    run(f"models rollback shop {good} --yes")
    run("models resume shop --discard")
    assert re.search(r"shop +1,200 +0 +\d+\.\d\d%", run("top -n 2 --interval 0.05").stdout)

    run("models export shop m.sd")
    run("models import shop m.sd", code=1)
    run("models import copy m.sd")
    run("models drop shop --yes")
    assert [m["name"] for m in json.loads(run("models --json").stdout)] == ["copy", "default"]
    assert "copy" in run("predict orders.csv -m shop", code=1).stderr


def test_a_backup_starts_a_daemon_with_the_same_model_and_waiting_rows(run, client, orders):
    run(LEARN)
    client.predict_one({"amount": 1}, id="late")
    run("backup copy/state")
    assert Path("copy/state").stat().st_mode & 0o077 == 0
    assert "not empty" in run("backup copy/state", code=2).stderr
    with ForkedDaemon(Path("copy").resolve()) as restored, Client(restored.endpoint) as twin:
        assert twin.export_model() == client.export_model()
        twin.label("late", "ok")


@pytest.mark.parametrize("line", ["status", "top", "models", "backup b", LEARN])
def test_no_daemon_is_exit_code_3(run, orders, line):
    result = run(f"{line} --endpoint ipc://nobody --timeout 0.1", code=3)
    assert "sdstream serve" in result.stderr


def start_long_learn(client, *flags):
    """A real process, caught part-way through 100,000 rows."""
    x = np.random.default_rng(0).integers(0, 99, 100_000)
    Path("long.csv").write_text("x,y\n" + "".join(f"{v},{v % 2}\n" for v in x))
    line = " ".join(["learn long.csv -t y", *flags])
    command = [sys.executable, "-m", "sdstream_cli", *line.split()]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    eventually(lambda: client.stats()["rows_learned"])
    return line, process


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_learn_goes_on_without_repeating_a_row(run, client, blow):
    line, process = start_long_learn(client)
    process.send_signal(blow)
    message = process.communicate(timeout=60)[1]
    if blow == signal.SIGINT:
        assert process.returncode == 130
        assert f"{client.stats()['rows_learned']:,} of the file's 100,000 rows" in message
    assert "--resume" in run(line, code=2).stderr
    run(f"{line} --resume")
    assert client.stats()["rows_learned"] == 100_000
    assert "is unfinished" in run(f"{line} --resume", code=2).stderr
    run(f"{line} --skip 99990")
    assert client.stats()["rows_learned"] == 100_010


def test_a_learn_that_outlives_its_daemon_goes_on_without_repeating_a_row(run, client, daemon):
    _, process = start_long_learn(client, "--timeout 2")
    daemon.kill()
    assert "--resume" in process.communicate(timeout=60)[1]
    daemon.start()
    assert process.returncode == 3
    run("learn long.csv -t y --resume")
    assert client.stats()["rows_learned"] == 100_000
