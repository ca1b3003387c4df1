"""Over HTTP, the protocol's operations with the protocol's promises."""

import base64
import gzip
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import sdstream
from sdstream.protocol import errors, limits
from tests.clients.helpers import stream
from tests.daemons import eventually

PAGE = (Path(__file__).parents[2] / "docs" / "http.md").read_text()
ROW = {"a": 1.0}


def test_the_manuals_commands_print_what_it_shows(daemon, web):
    sessions = re.findall(r"(?ms)^```console\n(.*?)^```", PAGE)
    steps = re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:[^$].*\n)*)", "".join(sessions))
    script = "".join(f"{command}\necho; echo ---\n" for command, _ in steps)
    script = script.replace("~/.local/state/sdstream", str(daemon.state_dir))
    script = script.replace("http://localhost:8080", web.url)
    done = subprocess.run(["bash", "-e"], input=script, text=True, capture_output=True, timeout=120)
    assert done.returncode == 0 and len(steps) > 6, done.stderr
    for (_, shown), printed in zip(steps, done.stdout.split("---\n")[:-1], strict=True):
        assert re.fullmatch(re.escape(shown.strip()).replace("…", ".*"), printed.strip())


def test_the_manual_gives_each_errors_status():
    rows = re.findall(r"(?m)^\| (\d{3}) \| (.*?) \|", PAGE)
    listed = {code: int(status) for status, codes in rows for code in re.findall(r"`(\w+)`", codes)}
    assert listed == {code: error.status for code, error in errors.ERRORS.items()}


def test_batches_are_plain_arrays_and_get_the_answers_of_a_model_in_the_process(web):
    X, y = stream(400)
    local = sdstream.create("sd", seed=1)
    result = web("predict_then_learn", X=X.tolist(), y=y.tolist())
    assert result["labels"] == list(local.predict_then_learn_many(X, y))
    result = web("predict_many", X=X[:9].tolist(), proba=True, reasons=2)
    np.testing.assert_array_equal(result["proba"], local.predict_proba_many(X[:9]))
    assert [result["classes"][best] for best in result["best"]] == result["labels"]
    assert [len(reasons) for reasons in result["reasons"]] == [2] * 9
    assert web.refusal("predict_many", X=X[:9, :3].tolist()) == (400, "bad_input")


def test_a_nested_event_means_what_it_does_through_zeromq(web, client):
    def event(i):
        return {"user": {"age": i % 60}, "tags": ["new"] * (i % 2), "at": [i % 7, 1], "no": None}

    web("learn_many", X=[event(i) for i in range(300)], y=[i % 2 == 1 for i in range(300)])
    result = web("predict", x=event(5), id=5)
    assert result["proba"] == list(client.predict_proba_one(event(5)).values())
    assert result["label"] is True
    assert web("lookup", id="5")["x"] == {"user.age": 5, "tags.new": 1, "at.0": 5, "at.1": 1}


def test_names_and_dates_that_json_lacks_come_back_as_text(web, client):
    client.predict_one({("a", 1): 2, 3: "2024-05-06T07:08:09Z"}, id=1)
    assert web("lookup", id=1)["x"] == {"('a', 1)": 2, "3": "2024-05-06T07:08:09Z"}


def test_errors_keep_their_codes_under_a_fitting_status(web):
    assert web.refusal("predict", x=ROW) == (404, "unknown_model")
    web("predict", x=ROW, id=1)
    assert web.refusal("create") == (409, "model_exists")
    assert web.refusal("label", id=2, y=1) == (404, "unknown_id")
    assert web.refusal("learn", x=ROW) == (400, "bad_request")
    assert web.refusal("learn", x=ROW, y=0.5) == (400, "bad_input")
    assert web.refusal("configure", retension="1d") == (400, "bad_request")
    assert web.refusal("forecast") == (404, "bad_request")
    assert web.request("GET", web.path("stats"))[0] == 405
    status, body = web.post("predict_many", X=[{"a": 2}], ids=[1])
    assert (status, body["error"]["code"]) == (409, "id_conflict")


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b" " * limits.MAX_MESSAGE_BYTES + b"{}", "message_bytes"),
        ([b" " * 65_536] * 65, "message_bytes"),
        (b'{"X": [%s{}]}' % (b"{}," * 300_000), "maps and arrays"),
        (b'{"X": [%s{}], "y": []}' % (b"{}," * 10_000), "batch_rows"),
        (b'{"X": [%s1%s], "y": [1]}' % (b'{"a":' * 40, b"}" * 40), "16"),
        (b'{"X": [[1, %s1%s]], "y": [1]}' % (b"[" * 200, b"]" * 200), "16"),
        (b'{"X": %s%s}' % (b"[" * 100_000, b"]" * 100_000), "nesting"),
    ],
    ids=["size", "size in chunks", "containers", "rows", "maps", "arrays", "deep nesting"],
)
def test_each_limit_is_refused_by_name(web, body, named):
    status, result = web.request("POST", web.path("learn_many"), body)
    assert (status, result["error"]["code"]) == (413, "limit")
    assert named in result["error"]["message"]


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff", b'{"x": {"a": "\\ud800"}}', b'{"x": NaN}'])
def test_a_body_that_is_no_json_object_is_a_bad_request(web, body):
    assert web.request("POST", web.path("predict"), body)[0] == 400


def test_brackets_in_text_are_no_containers_and_a_byte_order_mark_is_no_fault(web):
    body = json.dumps({"X": [{"note": "[{" * 30_000}] * 5, "y": [1] * 5}).encode("utf-8-sig")
    assert web.request("POST", web.path("learn_many"), body) == (200, {"rows": 5})


def test_a_key_makes_a_write_happen_once_and_belongs_to_one_body(web):
    rows = {"X": [{"a": i} for i in range(500)], "y": [0, 1] * 250}
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda _: web("predict_then_learn", "k", **rows), range(6)))
    results.append(web("predict_then_learn", "k", y=rows["y"], X=rows["X"]))
    assert results == results[:1] * 7
    assert web.refusal("predict_then_learn", "k", X=[ROW], y=[1]) == (409, "id_conflict")
    assert web.refusal("learn", "k", x=ROW, y="1") == (400, "bad_input")
    web("learn", "k", x=ROW, y=1)  # another path, and a refusal uses up no key
    assert web("stats")["rows_learned"] == 501


def test_files_move_as_base64_under_one_key(web):
    web("learn", x=ROW, y="only")
    data = base64.b64decode(web("export")["data"])
    web("drop")
    for offset, piece in ((0, data[:99]), (99, data[99:])):
        web("upload", "file", offset=offset, data=base64.b64encode(piece).decode())
    assert web("import", "file", size=len(data)) == web("import", "file", size=len(data))
    assert web("predict", x=ROW)["label"] == "only"
    assert web("backup", "copy")["size"] >= len(web("download", "copy", offset=0)["data"]) / 2 > 0


def test_a_client_made_from_the_document_loses_and_doubles_nothing_through_a_kill(daemon, web):
    command = ["node", Path(__file__).with_name("client.mjs"), web.url, web.token, web.model, "240"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as node:
        try:
            assert node.stdout.readline() == "under way\n"
            daemon.kill()
            daemon.start()
            assert json.loads(node.communicate(timeout=240)[0])["retries"] > 0
        finally:
            node.kill()
    eventually(lambda: web("stats")["rows_learned"] >= 480)
    stats = web("stats")
    assert (stats["rows_learned"], stats["rows_waiting"], stats["rows_held"]) == (480, 0, 0)
    assert all(len(web("lookup", id=i)["labels"]) == 1 for i in range(240))


def test_a_large_body_from_curl_gets_its_go_ahead_and_a_long_reply(web, tmp_path):
    X, y = stream(4000)
    web("learn_many", X=X[:50].tolist(), y=y[:50].tolist())
    (tmp_path / "body").write_text(json.dumps({"X": X.tolist(), "proba": True}))
    command = ["curl", "-s", "--expect100-timeout", "600", "-H", "Expect: 100-continue"]
    command += ["--oauth2-bearer", web.token, "--json", f"@{tmp_path}/body"]
    printed = subprocess.check_output([*command, web.url + web.path("predict_many")], timeout=120)
    assert np.shape(json.loads(printed)["proba"]) == (4000, 2)


@pytest.mark.parametrize(
    ("op", "fields", "foreign"),
    [
        ("predict", {"x": ROW}, {"ids": [1]}),
        ("predict_many", {"X": [ROW]}, {"id": 1}),
        ("learn", {"x": ROW, "y": 1}, {"once": {"name": "a", "digest": "b"}}),
        ("configure", {}, {"settings": {"size": "small"}}),
    ],
)
def test_a_field_of_another_operation_is_refused_by_name(web, op, fields, foreign):
    status, body = web.post(op, **fields, **foreign)
    assert status == 400 and f"{op} has no field {min(foreign)!r}" in body["error"]["message"]


def test_a_compressed_body_and_a_nan_are_refused_with_their_cause(web):
    path, zipped = web.path("predict"), {"Content-Encoding": "gzip"}
    assert "compressed" in str(web.request("POST", path, gzip.compress(b"{}"), **zipped))
    assert "give null" in str(web.post("predict", x={"a": float("nan")}))
