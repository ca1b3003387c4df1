"""Made store-1.tar.xz, the state of a killed 0.1.0 daemon, and store-1.json, what it holds.

Run it with release 0.1.0's Python, from that release's checkout. The frozen files must not change.
"""

import json
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, ".")
from sdstream_client import Client
from tests.daemons import Daemon, Plain, eventually

HERE = Path(__file__).parent
SMALL = {"size": "small"}
KEPT = (
    *("kind", "settings", "classes", "rows_learned", "rows_scored", "accuracy", "log_loss"),
    *("rows_waiting", "rows_held", "rows_released", "rows_expired", "paused"),
    *("retention", "label_after", "default_label", "score"),
)

rng = np.random.default_rng(1)
ROWS = [
    {"amount": round(float(amount), 2), "shop": f"shop-{shop}", "on": f"2026-03-{day:02d}"}
    for amount, shop, day in zip(
        rng.uniform(0, 100, 700), rng.integers(0, 6, 700), rng.integers(1, 29, 700), strict=True
    )
]
LABELS = ["fraud" if row["amount"] > 75 or row["shop"] == "shop-0" else "fine" for row in ROWS]


def learn(client, start, stop, **more):
    client.learn_many(ROWS[start:stop], LABELS[start:stop], **more)


def label(client, numbers):
    assert set(client.label_many(numbers, [LABELS[n] for n in numbers])) == {"ok"}


def fill_orders(client, call):
    """Every sort of log entry, and waiting, held, late and learned events."""
    client.create_model(settings=SMALL)
    learn(client, 0, 200)
    client.snapshot()
    learn(client, 200, 300)
    client.snapshot()
    learn(client, 300, 340, w=[0, 1, 2, 0.5] * 10)
    call("learn", x=ROWS[340], y=LABELS[340], w=3)
    request = call.pack("predict_then_learn", X=ROWS[341:360], y=LABELS[341:360], proba=True)
    call.socket.send(request)
    reply = call.socket.recv()

    client.predict_many(ROWS[400:500], ids=range(400, 500))
    late = [n for n in range(400, 440) if LABELS[n] == "fraud"][:6]
    label(client, [n for n in range(400, 460) if n not in late])
    label(client, late)
    held = [n for n in range(470, 500) if LABELS[n] == "fraud"]
    client.label(held[0], "fine")  # which the next line replaces
    label(client, held)
    waiting = [n for n in range(460, 500) if n not in held]
    return {"request": request.hex(), "reply": reply.hex(), "waiting": waiting, "late": late}


def fill_paused(client):
    client.create_model(settings=SMALL, score=False)
    learn(client, 0, 100)
    client.snapshot()
    learn(client, 100, 150)
    client.predict_many(ROWS[500:520], ids=range(500, 520))
    client.pause()
    learn(client, 150, 200)
    label(client, list(range(500, 510)))


def fill_near(client):
    """Another kind, with no snapshot at all."""
    client.create_model("knn", {"k": 3}, label_after="60d", default_label="fine")
    learn(client, 0, 120)
    client.predict_many(ROWS[600:610], ids=range(600, 610))
    label(client, [603])


def fill_brief(client):
    client.create_model(settings=SMALL, retention=0.2)
    client.predict_many(ROWS[:5], ids=range(5))
    eventually(lambda: client.stats()["rows_expired"] == 5)


def describe(client):
    stats = client.stats()
    return {
        "stats": {key: stats[key] for key in KEPT},
        "snapshots": [[s["snapshot"], s["rows_learned"]] for s in client.snapshots()],
        "answers": [client.predict_proba_one(row) for row in ROWS[650:]],
    }


with tempfile.TemporaryDirectory() as folder, Daemon(folder) as daemon:
    with Client(daemon.endpoint, timeout=300) as client:
        with Plain(daemon.endpoint, model="orders") as call:
            expected = fill_orders(client.for_model("orders"), call)
        fill_paused(client.for_model("paused"))
        fill_near(client.for_model("near"))
        fill_brief(client.for_model("brief"))
        names = "orders", "paused", "near", "brief"
        expected["models"] = {name: describe(client.for_model(name)) for name in names}
    daemon.kill()
    expected |= {"time": time.time(), "rows": ROWS, "labels": LABELS}
    (HERE / "store-1.json").write_text(json.dumps(expected) + "\n")

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(HERE / "store-1.tar.xz", "w:xz") as archive:
        archive.add(daemon.state_dir, ".", filter=anonymous)
