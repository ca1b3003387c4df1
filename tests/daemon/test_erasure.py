"""After `erase`, no file of a writer or of its replica holds the value."""

import signal

import numpy as np
import pytest

import sdstream
from sdstream.protocol import errors
from sdstream_client import Client
from tests.daemon.traps import Trapped
from tests.daemons import START_SECONDS, ForkedDaemon, Plain, eventually

KEPT = "stays@example.org"


def orders(address, start, stop):
    """One row in ten is from the address, and those are the frauds."""
    rng = np.random.default_rng(start)
    emails = [
        (address, KEPT, f"user{n % 7}@example.org")[min(n % 10, 2)] for n in range(start, stop)
    ]
    rows = [{"email": email, "amount": rng.uniform(0, 100)} for email in emails]
    return rows, [email == address for email in emails]


def files_with(daemon, text):
    found = []
    for path in daemon.state_dir.rglob("*"):
        try:
            found += [path.name] * (path.is_file() and text.encode() in path.read_bytes())
        except FileNotFoundError:
            continue
    return found


def fill(client, address, kind="sd", **settings):
    """The address is in snapshots, the log, events of each state, receipts and a backlog."""
    client.create_model(kind, settings)
    for start in (0, 200):
        client.learn_many(*orders(address, start, start + 200))
        client.snapshot()
    rows, labels = orders(address, 400, 600)
    client.predict_many(rows, ids=range(400, 600))
    client.label_many(range(400, 500), labels[:100])
    client.label_many(range(550, 600, 10), [True] * 5)
    client.pause()
    client.learn_many(*orders(address, 600, 700))
    client.label_many(range(500, 520), labels[100:120])


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    targets = ["sdstream.persistence.modelfile:save", "sdstream_daemon.storage.store:Store.scrub"]
    with Trapped(tmp_path_factory.mktemp("erasure"), targets=targets) as daemon:
        yield daemon
        assert "ERROR" not in daemon.log()


@pytest.fixture
def client(daemon, request):
    with Client(daemon.endpoint, request.node.name[-100:], timeout=START_SECONDS) as client:
        yield client


def test_nothing_is_left_on_the_writer_or_its_replica_and_the_rest_is_whole(
    daemon, client, tmp_path
):
    address = "erase.me@example.org"
    with ForkedDaemon(tmp_path, "--follow", daemon.endpoint, "--follow-every", 0.05) as replica:
        fill(client, address, size="small", entities=["email"])
        eventually(lambda: files_with(replica, address))
        assert len(files_with(daemon, address)) >= 3
        kept = [s["snapshot"] for s in client.snapshots()]

        erased = client.erase("email", [address])
        assert (erased["events"], erased["log_rows"]) == (20, 10)
        assert files_with(daemon, address) == []
        assert files_with(daemon, KEPT)
        eventually(lambda: not files_with(replica, address))

    with pytest.raises(errors.UnknownIdError):
        client.lookup(400)
    assert client.lookup(401)["x"]["email"] == KEPT
    assert address not in repr(client.strongest_rules())
    before = client.stats()["rows_learned"]
    client.resume()
    assert client.stats()["rows_learned"] >= before + 90
    client.rollback(kept[0])
    assert client.stats()["rows_learned"] == 200
    assert address.encode() not in client.export_model()
    assert files_with(daemon, address) == []


@pytest.mark.parametrize(("trap", "skip"), [("save", 1), ("save", 3), ("scrub", 0)])
def test_a_resend_finishes_an_erasure_that_was_killed(daemon, client, trap, skip):
    address = f"killed.at.{trap}.{skip}@example.org"
    fill(client, address, size="small")
    daemon.set(trap, "kill", skip)
    with Plain(daemon.endpoint, model=client.model) as call:
        request = call.pack("erase", feature="email", values=[address])
        call.socket.send(request)
        assert daemon.process.wait(START_SECONDS) == -signal.SIGKILL
        assert files_with(daemon, address)
        daemon.start()
        call.socket.send(request)
        assert "result" in call.receive()
    assert files_with(daemon, address) == []
    client.resume()
    assert client.stats()["rows_learned"] >= 400 + 90 + 90


def test_a_tag_goes_from_feature_names_and_stored_reasons_too(daemon, client):
    tag = "tagged.person"
    rows = [{"to": [tag] if n % 3 else ["else"], "n": n % 2} for n in range(300)]
    client.learn_many(rows, [bool(n % 3) for n in range(300)])
    client.snapshot()
    with Plain(daemon.endpoint, model=client.model) as call:
        assert tag in repr(call("predict", x=rows[1], id=1, reasons=3))
    client.predict_one(rows[0], id=0)
    assert client.erase("to", [tag])["events"] == 1
    assert files_with(daemon, tag) == []
    assert sdstream.loads(client.export_model()).rows_learned == 300
