"""Closed by default, and replicas that keep the same rules."""

import signal
import socket
import stat
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from sdstream.protocol import errors
from sdstream.protocol.addresses import shard_of
from sdstream_cli.main import main
from sdstream_client import Client
from sdstream_daemon.fronts.endpoints import is_local
from tests.daemon.measures import stream
from tests.daemons import Daemon, ForkedDaemon, eventually

ROW = {"a": 1.0}
ANY_PORT = "tcp://127.0.0.1:*"


def refusal(folder, *flags, kind=ForkedDaemon, **options):
    """What a daemon says that must not start."""
    with pytest.raises(RuntimeError) as failure, kind(folder, *flags, **options):
        pass
    assert "Traceback" not in str(failure.value)
    return str(failure.value)


@pytest.fixture
def keys(tmp_path):
    for name in ("server", "writer", "readers/one", "stranger", "replica"):
        assert CliRunner().invoke(main, ["keygen", str(tmp_path / name)]).exit_code == 0
    return tmp_path


def connect(daemon, keys, name, server="server"):
    return Client(
        daemon.endpoint, key=keys / f"{name}.key_secret", server_key=keys / f"{server}.key"
    )


def test_keygen_keeps_the_secret_private_and_never_overwrites(keys):
    secret = keys / "server.key_secret"
    before = secret.read_bytes()
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    assert "secret-key" not in (keys / "server.key").read_text()
    assert CliRunner().invoke(main, ["keygen", str(keys / "server")]).exit_code != 0
    assert secret.read_bytes() == before


def test_the_socket_and_the_state_are_for_their_owner_only(shared, client):
    client.learn_one(ROW, 1)
    client.snapshot()
    paths = [shared.state_dir, *shared.state_dir.rglob("*"), shared.state_dir / shared.endpoint[6:]]
    assert [path for path in paths if path.exists() and path.stat().st_mode & 0o077] == []


def test_a_second_daemon_on_the_state_or_the_socket_is_refused(shared, client, tmp_path):
    assert "already using the state" in refusal(tmp_path, "--state-dir", shared.state_dir)
    assert "already using the socket" in refusal(tmp_path, bind=shared.endpoint)
    client.learn_one(ROW, 1)
    assert client.predict_one(ROW) == 1


def test_a_file_at_the_sockets_path_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("precious")
    assert "not a socket" in refusal(tmp_path, bind="ipc://notes", kind=Daemon, cwd=tmp_path)
    assert (tmp_path / "notes").read_text() == "precious"


def test_only_loopback_counts_as_local():
    hosts = ["127.0.0.1", "localhost", "[::1]", "*", "0.0.0.0", "[::]", "eth0", "127.0.0.1.example"]
    assert [host for host in hosts if is_local(f"tcp://{host}:1")] == hosts[:3]


def test_an_endpoint_that_is_not_local_needs_keys(keys):
    # An interface's name never counts as local, and this one would open nothing to others.
    assert "sdstream keygen" in refusal(keys, bind="tcp://lo:*")
    server = "--key", keys / "server.key_secret"
    assert "--allow-read" in refusal(keys, *server, bind="tcp://lo:*")


def test_keys_decide_who_reads_and_writes_and_can_be_withdrawn(keys):
    flags = ["--key", keys / "server.key_secret", "--allow-write", keys / "writer.key"]
    with ForkedDaemon(keys, *flags, "--allow-read", keys / "readers", bind=ANY_PORT) as daemon:
        with connect(daemon, keys, "writer") as writer:
            writer.learn_one(ROW, "yes")
        with connect(daemon, keys, "stranger") as stranger:
            with pytest.raises(errors.ForbiddenError, match="rejected the key"):
                stranger.predict_one(ROW)
            assert "unlisted key" in daemon.log()
        with Client(daemon.endpoint, timeout=30) as plain, pytest.raises(errors.ForbiddenError):
            plain.predict_one(ROW)
        with connect(daemon, keys, "readers/one") as reader:
            assert reader.predict_one(ROW) == "yes"
            for write in (
                lambda: reader.learn_one(ROW, "no"),
                lambda: reader.predict_one(ROW, id=1),
                lambda: reader.backup(keys / "backup.tar"),
                reader.drop_model,
            ):
                with pytest.raises(errors.ForbiddenError, match="read-only"):
                    write()
            (keys / "readers" / "one.key").unlink()
            daemon.process.send_signal(signal.SIGHUP)
            eventually(lambda: "reloaded" in daemon.log())
            with pytest.raises(errors.ForbiddenError, match="no longer"):
                reader.predict_one(ROW)


def test_a_replica_follows_over_curve_and_outlives_its_writer(keys):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    X, y = stream(500)
    allowed = ["--allow-write", keys / "writer.key", "--allow-read", keys / "replica.key"]
    following = ["--follow", address, "--follow-key", keys / "server.key", "--follow-every", 0.05]
    with (
        ForkedDaemon(
            keys / "w", "--key", keys / "server.key_secret", *allowed, bind=address
        ) as writer,
        ForkedDaemon(keys / "r", "--key", keys / "replica.key_secret", *following) as replica,
        connect(writer, keys, "writer") as source,
        Client(replica.endpoint) as copy,
    ):

        def rows():
            return {model["name"]: model["rows_learned"] for model in copy.call("models")["models"]}

        source.for_model("brief").learn_one(ROW, 1)
        source.learn_many(X, y)
        eventually(lambda: rows() == {"brief": 1, "default": 500})
        expected = source.predict_proba_many(X)
        source.for_model("brief").drop_model()
        eventually(lambda: rows() == {"default": 500})
        with pytest.raises(errors.ReadOnlyError):
            copy.learn_one(ROW, 1)

        writer.kill()
        replica.kill()
        replica.start()
        assert np.array_equal(copy.predict_proba_many(X), expected)
        eventually(lambda: copy.stats()["daemon"]["stale_seconds"] > 1)
        assert "needs its own" in refusal(keys / "w", "--follow", replica.endpoint)
        writer.start()
        source.learn_many(X, y)
        eventually(lambda: rows() == {"default": 1000})


def test_a_shard_holds_only_its_own_names_and_remembers_which_it_is(tmp_path):
    mine, also_mine, *_ = (name for name in "abcdefgh" if shard_of(name, 2) == 0)
    other = next(name for name in "abcdefgh" if shard_of(name, 2) == 1)
    flags = "--shard", "0/2", "--max-models", 1
    with ForkedDaemon(tmp_path, *flags) as daemon, Client(daemon.endpoint, mine) as client:
        client.learn_one(ROW, 1)
        with pytest.raises(errors.WrongShardError):
            client.for_model(other).learn_one(ROW, 1)
        with pytest.raises(errors.OverLimitError, match="models limit"):
            client.for_model(also_mine).learn_one(ROW, 1)
    assert "holds shard 0/2" in refusal(tmp_path, "--shard", "1/2")


def test_the_manuals_commands_for_keys_work(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "operations.md").read_text()
    block = page.split("## Keys")[1].split("```sh\n")[1].split("```")[0].replace("\\\n", "")
    *keygens, serve = (line.split()[1:] for line in block.splitlines())
    monkeypatch.chdir(tmp_path)
    assert [CliRunner().invoke(main, words).exit_code for words in keygens] == [0, 0, 0]
    assert serve[1] == "--bind"  # the address alone is replaced, to stay on loopback
    with (
        Daemon(tmp_path, *serve[3:], bind=ANY_PORT) as daemon,
        connect(daemon, tmp_path, "writers/ingest") as writer,
        connect(daemon, tmp_path, "readers/shop") as reader,
    ):
        writer.learn_one(ROW, 1)
        assert reader.predict_one(ROW) == 1
