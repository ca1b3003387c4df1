"""A replica behind a slow link gets each file once, and then only the log."""

import socket
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

import sdstream
from sdstream_client import Client
from tests.daemon.measures import stream
from tests.daemon.traps import Trapped
from tests.daemons import START_SECONDS, ForkedDaemon, eventually

X, Y = stream(3000)
BYTES_PER_SECOND = 1.25e6  # 10 Mbit/s


class SlowLink:
    """A proxy on loopback, which counts what it carries."""

    def __init__(self, port):
        self.carried, self._port = 0, port
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.endpoint = f"tcp://127.0.0.1:{self._sockets[0].getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for end in self._sockets:
            with end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):  # closed
            while near := self._sockets[0].accept()[0]:
                try:
                    far = socket.create_connection(("127.0.0.1", self._port))
                except ConnectionError:  # the writer is down
                    near.close()
                    continue
                self._sockets += near, far
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                time.sleep(len(data) / BYTES_PER_SECOND)
                self.carried += len(data)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    folder, targets = tmp_path_factory.mktemp("replicas"), ["sdstream.persistence.modelfile:dump"]
    with Trapped(folder / "writer", targets=targets, bind="tcp://127.0.0.1:*") as writer:
        link = SlowLink(int(writer.endpoint.rpartition(":")[2]))
        replica = ForkedDaemon(folder / "replica", "--follow", link.endpoint, "--follow-every", 0.1)
        with (
            replica,
            Client(writer.endpoint, timeout=START_SECONDS) as client,
            Client(replica.endpoint, timeout=START_SECONDS) as copy,
        ):
            yield writer, link, replica, client, copy
        link.close()


def matches(client, copy, name):
    def revision(of):
        return [model["revision"] for model in of.models() if model["name"] == name]

    eventually(lambda: revision(copy) == revision(client), 120)
    return np.array_equal(*(c.for_model(name).predict_proba_many(X[:50]) for c in (client, copy)))


def test_a_large_file_crosses_once_and_holds_up_no_small_model(nodes):
    writer, link, replica, client, copy = nodes
    small, large = client.for_model("small"), client.for_model("large")
    small.create_model(settings={"size": "small"})
    assert matches(client, copy, "small")
    big = sdstream.create("knn")
    big.learn_many(*stream(20_000, n_features=40))
    data, before = big.to_bytes(), link.carried
    assert len(data) > 4.2 * BYTES_PER_SECOND
    large.import_model(data)
    eventually(lambda: link.carried > before + 500_000)
    small.learn_many(X[:100], Y[:100])
    assert matches(client, copy, "small")
    assert "large" not in [model["name"] for model in copy.models()]

    def is_copied():
        rows = {model["name"]: model["rows_learned"] for model in copy.models()}
        return rows.get("large") == large.stats()["rows_learned"]

    eventually(is_copied, 120)
    for node in (None, replica, writer):
        if node:
            node.kill()
            node.start()
        large.learn_many(*stream(100, seed=1, n_features=40))
        eventually(is_copied, 120)
    probes = stream(50, seed=2, n_features=40)[0]
    expected = large.predict_proba_many(probes)
    assert np.array_equal(copy.for_model("large").predict_proba_many(probes), expected)
    assert link.carried - before < 1.5 * len(data)


def test_a_model_that_the_writer_cannot_send_blocks_no_other(nodes):
    writer, _, _, client, copy = nodes
    client.for_model("free").create_model(settings={"size": "small"})
    assert matches(client, copy, "free")
    with writer.holding("dump"):
        client.for_model("stuck").create_model(settings={"size": "small"})
        writer.wait_for("dump")
        client.for_model("free").learn_many(X, Y)
        assert matches(client, copy, "free")
    assert matches(client, copy, "stuck")
    client.for_model("free").drop_model()
    eventually(lambda: "free" not in [model["name"] for model in copy.models()])
