"""Requests that are wrong by construction, drawn by Hypothesis."""

import math
import sqlite3
import struct
from collections import Counter
from contextlib import closing

import msgpack
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.daemons import Daemon, Plain

PER_EXAMPLE = 25


def table(**changes):
    numbers = struct.pack("<4d", 1, 2, 3, 4)
    return {"rows": 2, "names": ["a", "b"], "numbers": numbers} | changes


def coded(*codes, values=("u", "v")):
    return {"codes": struct.pack(f"<{len(codes)}i", *codes), "values": values}


ROWS = [{"a": 1.5, "b": "red"}, {"a": 2}]
VALID = {
    "predict": {"x": ROWS[0], "id": "new"},
    "predict_many": {"X": table(), "ids": ["p", "q"], "proba": True},
    "learn": {"x": ROWS[0], "y": 1, "w": 2.0},
    "learn_many": {"X": ROWS, "y": [0, 1], "w": [1, 2]},
    "predict_then_learn": {"X": table(texts={1: coded(0, -1)}), "y": coded(0, 1), "proba": True},
    "label": {"id": "waiting", "y": 1, "w": 1},
    "label_many": {"ids": ["waiting", "too"], "y": [0, 1], "w": [1, 2]},
    "explain": {"x": ROWS[0], "top": 3},
    "create": {"model": "new", "kind": "sd", "settings": {}, "retention": 5, "score": True},
    "configure": {"label_after": "1d", "default_label": 0},
    "resume": {"discard": True},
    "rollback": {"snapshot": 10**9},
    "upload": {"offset": 0, "data": b"x"},
    "import": {"size": 10**9},
    "download": {"offset": 10**9},
}

integers = st.integers(-(2**63), 2**64 - 1)
negatives = st.integers(-(2**63), -1)
scalars = st.booleans() | integers | st.floats() | st.text(max_size=8)
binaries = st.binary(max_size=7).map(lambda data: b"!" + data[:6])
extensions = st.builds(msgpack.ExtType, st.integers(2, 127), st.binary(max_size=8))
arrays = st.lists(scalars | st.lists(scalars, max_size=2), max_size=3)
maps = st.dictionaries(st.text(max_size=3), scalars, max_size=3)
deep = st.integers(6, 400).map(lambda n: msgpack.unpackb(b"\x91" * n + b"\x00"))
no_scalar = binaries | extensions | arrays | maps | deep
no_duration = no_scalar | negatives | st.sampled_from([0, math.nan, math.inf, "soon", "1y", True])
bad_rows = st.one_of(
    st.builds(lambda value: {"a": 1, "b": value}, extensions),
    st.builds(lambda name: {name: 1}, st.floats() | binaries | st.none()),
    st.just({"a": "x" * 70_000}),
    scalars,
    arrays,
)
bad_labels = no_scalar | st.sampled_from([0.5, math.nan, math.inf, "1", "x" * 2000, 2**63])
bad_weights = no_scalar | negatives | st.sampled_from([math.nan, math.inf, "1"])
bad_ids = no_scalar | st.floats() | st.booleans() | st.sampled_from(["", "x" * 257])
bad_codes = st.builds(coded, st.just(0), st.integers(2, 2**31 - 1) | st.integers(-(2**31), -2))
bad_batches = st.one_of(
    scalars,
    st.builds(lambda row: [ROWS[0], row], bad_rows),
    st.builds(table, rows=integers.filter(lambda n: n != 2) | no_scalar),
    st.builds(table, numbers=st.binary(max_size=31) | scalars),
    st.builds(table, names=st.sampled_from([["a"], ["a", "a"], ["a", 0.5], "ab"])),
    st.builds(table, texts=st.dictionaries(st.just(0), bad_codes | scalars, min_size=1)),
    st.builds(table, texts=st.dictionaries(negatives, st.just(coded(0, 1)), min_size=1)),
    st.just([{}] * 10_001),
)


def pairs(bad, good):
    return st.builds(lambda item: [good, item], bad) | st.sampled_from([[], [good] * 3]) | scalars


WRONG = {
    "v": (scalars | no_scalar).filter(lambda v: type(v) is not int or v not in (1, 2)),
    "seq": no_scalar | negatives | st.floats() | st.none(),
    "op": no_scalar | integers | st.text(max_size=3) | st.none(),
    "model": no_scalar | integers | st.sampled_from(["", "a\nb", "x" * 129]),
    "client": scalars | arrays | st.just(bytes(65)),
    "after": no_scalar | negatives | st.floats(),
    "x": bad_rows,
    "X": bad_batches,
    "id": bad_ids,
    "ids": pairs(bad_ids, "waiting"),
    "y": bad_labels,
    "w": bad_weights,
    "top": no_scalar | negatives | st.integers(1001, 2**63),
    "kind": no_scalar | st.text(max_size=1).map("?".__add__),
    "settings": scalars
    | st.dictionaries(st.sampled_from(["size", "seed", "no", 1]), maps | binaries, min_size=1),
    "default_label": bad_labels,
    "snapshot": no_scalar | negatives,
    "data": scalars | arrays,
    **dict.fromkeys(["retention", "label_after"], no_duration),
    **dict.fromkeys(["proba", "score", "discard"], no_scalar | integers),
    **dict.fromkeys(["offset", "size"], no_scalar | negatives | st.integers(2**31, 2**63)),
}
WRONG_IN_BATCHES = {"y": pairs(bad_labels, 0) | bad_codes, "w": pairs(bad_weights, 1)}


def wrong_requests(op):
    valid = {"v": 1, "seq": 1, "op": op, "model": "m", "client": b"c", "after": None} | VALID[op]
    wrong = WRONG | (WRONG_IN_BATCHES if valid.keys() & {"X", "ids"} else {})
    whole = msgpack.packb(valid)
    return st.one_of(
        *(wrong[name].map(lambda bad, n=name: msgpack.packb(valid | {n: bad})) for name in valid),
        st.integers(0, len(whole) - 1).map(lambda n: whole[:n]),
        st.binary(min_size=1, max_size=4).map(whole.__add__),
    )


requests = st.one_of(*map(wrong_requests, VALID), st.binary(max_size=12))


def state(daemon, call):
    with closing(sqlite3.connect(daemon.state_dir / "state.db")) as db:
        return list(db.iterdump()), call("models"), call("export")


def run(folder, n_requests):
    """Returns how often each code came back, and whether the state stayed the same."""
    codes = Counter()
    with Daemon(folder, "--snapshot-every", "1d") as daemon, Plain(daemon.endpoint) as call:
        call.envelope["model"] = "m"
        call("learn_many", X=ROWS * 50, y=[0, 1] * 50)
        call("predict_many", X=ROWS, ids=["waiting", "too"])
        before = state(daemon, call)

        @settings(
            max_examples=n_requests // PER_EXAMPLE,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(st.tuples(*[requests] * PER_EXAMPLE))
        def send(messages):
            for message in messages:
                call.socket.send(message)
                reply = call.receive()
                assert "error" in reply, message[:300]
                assert reply["error"]["code"] != "internal", daemon.log()
                codes[reply["error"]["code"]] += 1

        send()
        return codes, state(daemon, call) == before
