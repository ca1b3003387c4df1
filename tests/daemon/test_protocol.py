"""The daemon, driven with plain pyzmq and msgpack, does what docs/protocol.md says."""

import asyncio
import re
import struct
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import msgpack
import numpy as np
import pytest

import sdstream
from sdstream.protocol import codec, errors, jsonform, limits
from sdstream.protocol.operations import OPERATIONS, VARIANTS, Pause
from sdstream_daemon.commands import handlers
from sdstream_daemon.dispatch import Access, Dispatcher
from sdstream_daemon.fronts.http import Exchange
from sdstream_daemon.storage.store import Db
from tests.daemon import malformed
from tests.daemon.measures import stream
from tests.daemons import Plain, Refused

PAGE = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text()
ROW = {"a": 1.0}


def table_in(section):
    text = PAGE.split(f"## {section}\n")[1].split("\n## ")[0]
    return dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", text, re.MULTILINE))


def test_the_page_lists_exactly_the_operations_errors_and_limits(call):
    assert {op: access == "write" for op, access in table_in("Operations").items()} == {
        op: form.kind.writes for op, form in OPERATIONS.items()
    }
    assert table_in("Errors").keys() == errors.ERRORS.keys()
    hello = call("hello")
    assert table_in("Limits") == {name: f"{value:,}" for name, value in hello["limits"].items()}
    assert f"version **{hello['protocol']}**" in PAGE


def test_a_binary_table_gives_the_predictions_of_a_model_in_process(call):
    X, y = stream(3000, n_features=3)
    colours = np.arange(3000, dtype="<i4") % 3 - 1
    table = {
        "rows": 3000,
        "names": ["a", ["b", 2], "c"],
        "numbers": X.astype("<f8").tobytes(),
        "texts": {2: {"codes": colours.tobytes(), "values": ["red", "blue"]}},
    }
    labels = {"codes": y.astype("<i4").tobytes(), "values": ["no", "yes"]}
    result = call("predict_then_learn", X=table, y=labels, proba=True)

    twin, expected = sdstream.create("sd", seed=3), []
    for (a, b, c), colour, label in zip(X, colours, y, strict=True):
        row = {"a": a, ("b", 2): b, "c": ["red", "blue", c][colour]}
        expected.append([twin.predict_proba_one(row).get(c, 0) for c in result["classes"]])
        twin.learn_one(row, ["no", "yes"][label])
    assert np.array_equal(np.frombuffer(result["proba"], "<f8").reshape(3000, 2), expected)
    assert np.frombuffer(result["best"], "<i4").tolist() == [-1, *np.argmax(expected[1:], 1)]
    assert call("predict", x=row)["proba"] == list(twin.predict_proba_one(row).values())


def test_labels_keep_their_type_and_a_date_may_be_text_or_an_extension(call):
    days = [f"2024-01-{day:02}" for day in range(1, 29)] * 8
    call("learn_many", X=[{"t": day} for day in days], y=[day > "2024-01-14" for day in days])
    answer = call("predict", x={"t": "2024-01-27"})
    assert answer["label"] is True
    assert call("predict", x={"t": msgpack.ExtType(1, struct.pack("<d", 1706313600))}) == answer
    assert call("predict", x={"t": msgpack.Timestamp(1706313600)}, id=1) == answer
    assert call("lookup", id=1)["x"] == {"t": msgpack.ExtType(1, struct.pack("<d", 1706313600))}
    with pytest.raises(Refused, match="bad_request"):
        call("predict", x={"t": msgpack.Timestamp(2**62)})


def test_maps_and_lists_in_a_row_become_features_up_to_the_limit_on_nesting(call):
    x = {"shop": {"town": "Cork"}, "tags": ["new"], "at": [5, 6]}
    call("predict_many", X=[x, x], ids=[1, 2])
    call("predict", x=x, id=3)
    flat = {"shop.town": "Cork", "tags.new": 1, "at.0": 5, "at.1": 6}
    assert call("lookup", id=2)["x"] == call("lookup", id=3)["x"] == flat
    for _ in range(limits.MAX_DEPTH):
        x = {"in": x}
    with pytest.raises(Refused, match=r"^limit: .*nested"):
        call("predict", x=x)


def test_requests_in_one_frame_are_each_answered(call):
    requests = [call.pack("learn", x=ROW, y=y) for y in (0, 0.5, 1)]
    call.socket.send(b"\x93" + b"".join(requests))
    replies = []
    while len(replies) < 3:
        replies += call.receive()
    assert {reply["seq"]: "result" in reply for reply in replies} == {1: True, 2: False, 3: True}


def test_each_kind_of_request_has_a_handler():
    forms = [*OPERATIONS.values(), *(form for _, form in VARIANTS.values())]
    assert handlers().keys() == {form.kind for form in forms}


def test_only_a_write_creates_a_model_and_the_error_lists_the_names(call):
    with pytest.raises(Refused, match=r"unknown_model.*'default'") as refusal:
        call("predict", x=ROW)
    assert "default" in refusal.value.error["models"]
    with pytest.raises(Refused, match="bad_input"):
        call("learn_many", X=[ROW, ROW], y=[1, "1"])
    with pytest.raises(Refused, match="unknown_model"):
        call("stats")
    assert call("predict", x=ROW, id=1) == {"label": None, "classes": [], "proba": []}
    assert call("stats")["rows_waiting"] == 1


def test_a_resend_gets_the_first_reply_and_is_not_learned_again(shared, call):
    request = call.pack("predict_then_learn", X=[{"a": i} for i in range(50)], y=[0, 1] * 25)
    call.socket.send(request)
    first = call.receive()
    with Plain(shared.endpoint) as other:
        other.socket.send(request)
        assert other.receive() == first
    assert call("stats")["rows_learned"] == 50


@pytest.mark.parametrize("op", ["create", "drop", "snapshot"])
def test_a_resent_change_to_a_model_is_not_refused_for_being_done(call, op):
    if op != "create":
        call("create")
    assert call(op, seq=100) == call(op, seq=100)


def test_a_resent_resume_does_not_undo_a_later_pause(call):
    call("create")
    call("resume", seq=100, discard=True)
    call("pause", seq=101)
    call("learn", seq=102, x=ROW, y=0)
    call("resume", seq=100, discard=True)
    assert call("stats")["writes_pending"] == 1


def test_writes_that_wait_together_share_a_sync(call):
    call("create")
    before = call("stats")["daemon"]["commits"]
    for request in [call.pack("learn", x=ROW, y=0) for _ in range(60)]:
        call.socket.send(request)
    assert [call.receive()["result"] for _ in range(60)] == [{"rows": 1}] * 60
    assert call("stats")["daemon"]["commits"] - before < 60


def test_writes_may_come_out_of_order_within_the_window_but_not_beyond(call):
    for seq in range(1000, 1000 + limits.REPLY_WINDOW - 1):
        call("learn", x=ROW, y=0, seq=seq)
    call("learn", x=ROW, y=0, seq=6)
    with pytest.raises(Refused, match="stale"):
        call("learn", x=ROW, y=0, seq=5)
    assert call("stats")["rows_learned"] == limits.REPLY_WINDOW


def test_the_writes_behind_a_refused_one_are_aborted(call):
    for seq, y in enumerate([1, 0, "1", 0, 1], 1):
        call.send("learn", x=ROW, y=y, after=seq - 1 or None)
    replies = sorted((call.receive() for _ in range(5)), key=lambda reply: reply["seq"])
    codes = [reply.get("error", {}).get("code") for reply in replies]
    assert codes == [None, None, "bad_input", "aborted", "aborted"]
    assert call("stats")["rows_learned"] == 2


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"X": [{}], "y": [0], "padding": bytes(limits.MAX_MESSAGE_BYTES)}, "message_bytes"),
        ({"X": [{}] * 4_000_000, "y": [0]}, "maps and arrays"),
        ({"X": [{}] * 10_001, "y": [0] * 10_001}, "batch_rows"),
        ({"X": [dict.fromkeys(range(10_001), 1)], "y": [0]}, "features"),
        ({"X": [{"a": "x" * 65_537}], "y": [0]}, "characters"),
        ({"X": [{}] * 1001, "y": list(range(1001))}, "classes"),
        ({"X": [{}], "y": [0], "model": "m" * 129}, "model_name_length"),
    ],
)
def test_each_limit_is_refused_by_name(call, fields, named):
    with pytest.raises(Refused, match=f"^limit: .*{named}") as refusal:
        call("learn_many", **fields, seq=77)
    assert refusal.value.seq == 77


def test_a_connection_with_too_much_in_flight_is_told_so(call):
    X, y = stream(10_000, n_features=3)
    table = {"rows": len(X), "names": [0, 1, 2], "numbers": X.tobytes()}
    requests = [call.pack("learn_many", X=table, y=y.tolist()) for _ in range(4)]
    requests += [call.pack("learn", x=ROW, y=0) for _ in range(150)]
    for request in requests:
        call.socket.send(request)
    refused = [reply["error"] for _ in requests if "error" in (reply := call.receive())]
    assert {(error["code"], error["message"]) for error in refused} == {
        ("busy", "over the requests_in_flight limit of 64")
    }
    assert call("stats")["rows_learned"] == 40_150 - len(refused)


def test_extra_frames_and_other_versions_are_refused_and_unknown_fields_ignored(call):
    call.socket.send_multipart([b"", call.pack("hello")])
    assert call.receive()["error"]["code"] == "bad_request"
    with pytest.raises(Refused, match="version"):
        call("hello", v=3)
    assert call("hello", invented=1)["role"] == "writer"


def test_explanations_are_those_of_a_model_in_process(client, call):
    X, y = stream(2000)
    twin, row = sdstream.create("sd", seed=3), dict(enumerate(X[0]))
    twin.learn_many(X, y)
    client.learn_many(X, y)
    assert str(client.explain_one(row)) == str(twin.explain_one(row))
    assert client.feature_importances() == twin.feature_importances()
    assert call("rules", top=3)["rules"] == [rule.to_dict() for rule in twin.strongest_rules(3)]


def test_malformed_requests_get_errors_and_change_nothing(tmp_path):
    codes, unchanged = malformed.run(tmp_path, 2500)
    assert codes.total() == 2500
    assert {"bad_request", "bad_input", "limit", "version"} <= codes.keys()
    assert unchanged


@pytest.mark.parametrize(
    "result",
    [{"scores": {"confusion": [[1, 2]] * 50, "rows": 3}}, {"data": bytes(2 << 20), "size": 1}],
    ids=["nested", "bytes"],
)
def test_a_long_result_is_noticed_and_its_parts_make_the_same_bytes(result):
    assert codec.is_long(result) and jsonform.is_long(result)
    assert codec.encode_in_parts(result) == codec.encode(result)
    assert jsonform.encode_in_parts(result) == jsonform.encode(result)


def test_a_client_whose_receipts_have_expired_is_new_again(tmp_path):
    """Otherwise an Idempotency-Key would get 409 for as long as the daemon runs."""
    with closing(Db(tmp_path / "store")) as db:
        db.execute("CREATE TABLE receipts (client, seq, time, result)")
        db.execute("INSERT INTO receipts VALUES (?, 7, 0, NULL)", (b"key",))
        db.commit()

        async def run(job):
            with db:
                return job(db)

        store = SimpleNamespace(path=tmp_path / "store", run=run)
        dispatcher = Dispatcher(MagicMock(store=store, settings=MagicMock(follow=None)))
        again = {"op": "pause", "client": b"key", "seq": 8}
        before, after = (Exchange(Access.WRITE) for _ in range(2))
        dispatcher.dispatch(before, again, 1)
        asyncio.run(dispatcher.expire_receipts())
        dispatcher._handlers = {Pause: lambda registry, request: {}}
        dispatcher.dispatch(after, again, 1)
        asyncio.run(dispatcher.close())
    assert (before.status, after.status) == (409, 200)
