"""The units, the manager's side of their protocols, and the sources of settings."""

import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from click.testing import CliRunner

from sdstream_cli.commands import serve
from sdstream_cli.main import main
from sdstream_client import Client
from sdstream_daemon import systemd
from tests.daemons import START_SECONDS, Daemon, Plain

ROOT = Path(__file__).parents[2]
UNITS = ROOT / "systemd"
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="no systemd-analyze")


def analyze(*arguments):
    done = subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_systemd
def test_systemd_accepts_the_units(tmp_path):
    for name in ("sdstream.service", "sdstream.socket"):
        # `verify` wants each program to exist.
        unit = re.sub(r"(?m)^(Exec\w+=)\S+", rf"\1{sys.executable}", (UNITS / name).read_text())
        (tmp_path / name).write_text(unit)
    assert analyze("verify", "--recursive-errors=no", *tmp_path.iterdir()) == ""


@needs_systemd
def test_the_service_has_an_exposure_of_at_most_two():
    report = analyze("security", "--offline=true", "--threshold=20", UNITS / "sdstream.service")
    assert float(re.search(r"exposure level for \S+ (\d+\.\d)", report)[1]) <= 2.0


def test_under_a_manager_it_takes_the_socket_reports_and_drains(tmp_path):
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        manager.bind(f"{folder}/notify")
        manager.settimeout(START_SECONDS)
        listener.bind(f"{folder}/socket")
        listener.listen()

        def hear(line):
            heard = []
            while line not in heard:
                heard += manager.recv(4096).decode().splitlines()
            return heard

        env = {"NOTIFY_SOCKET": f"{folder}/notify", "WATCHDOG_USEC": "200000", "LISTEN_FDS": "1"}
        script = 'export LISTEN_PID=$$ WATCHDOG_PID=$$; exec "$@" 3<&0 </dev/null'
        daemon = Daemon(
            tmp_path,
            *("--config", UNITS / "sdstream.toml"),
            bind=False,
            env=env | {"JOURNAL_STREAM": "1:1"},
            prefix=["sh", "-c", script, "sh"],
            stdin=listener,
        )
        with Plain(f"ipc://{folder}/socket") as call:
            call.send("learn", x={"a": 1}, y=1)  # as the request that activates the service
            with daemon:
                assert any(line.startswith("EXTEND_TIMEOUT") for line in hear("READY=1"))
                assert call.receive()["result"] == {"rows": 1}
                hear("WATCHDOG=1")
                hear("WATCHDOG=1")

                call.send("learn_many", X=[{"a": i % 9} for i in range(9000)], y=[0, 1] * 4500)
                call.send("hello")
                first = call.receive()  # whichever it is, the batch has been read
                daemon.process.terminate()
                hear("STOPPING=1")
                assert {"rows": 9000} in (first["result"], call.receive()["result"])
                assert daemon.process.wait(60) == 0
                assert Path(folder, "socket").is_socket()
                assert daemon.log().endswith("<6>stopped\n")
                daemon.start()
                with Plain(f"ipc://{folder}/socket") as again:
                    assert again("snapshots")["snapshots"][-1]["rows_learned"] == 9001


def test_ready_reaches_a_manager_whose_queue_is_full(monkeypatch):
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
    ):
        manager.bind(f"{folder}/notify")
        manager.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", f"{folder}/notify")
        for _ in range(2000):
            systemd.feed_watchdog()
        (sender := threading.Thread(target=systemd.notify, args=["READY=1"])).start()
        sender.join(0.1)
        assert set(iter(lambda: manager.recv(99), b"READY=1")) == {b"WATCHDOG=1"}


def test_flags_come_before_the_environment_and_that_before_the_file(tmp_path, monkeypatch):
    config = tmp_path / "sdstream.toml"
    config.write_text(
        'seed = 7\nretention = "1d"\nlabel-after = 60\ndefault_label = "0"\n[set]\nsize = "small"',
        "utf-8-sig",
    )
    with tempfile.TemporaryDirectory() as runtime:
        monkeypatch.delenv("SDSTREAM_ENDPOINT", raising=False)
        monkeypatch.setenv("XDG_RUNTIME_DIR", runtime)
        env = {"SDSTREAM_CONFIG": str(config), "SDSTREAM_SEED": "8", "SDSTREAM_RETENTION": "2d"}
        with Daemon(tmp_path, "--seed", 9, bind=False, env=env), Client() as client:
            stats = client.stats()
    assert (stats["settings"]["seed"], stats["settings"]["size"]) == (9, "small")
    assert (stats["retention"], stats["label_after"], stats["default_label"]) == (172_800, 60, "0")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("sed = 1", "'sed'"),
        ("seed = ", "Invalid value"),
        ('retention = "soon"', "duration"),
        ('shard = "2/2"', "INDEX/COUNT"),
        ("default-label = false", "needs label_after"),
    ],
)
def test_a_slip_in_the_file_is_named(tmp_path, text, named):
    (config := tmp_path / "sdstream.toml").write_text(text)
    result = CliRunner().invoke(main, ["serve", "--config", str(config)])
    assert result.exit_code == 2
    assert named in result.output


def test_the_manual_mentions_every_option():
    page = (ROOT / "docs" / "operations.md").read_text()
    assert [p.opts[0] for p in serve.command.params if f"`{p.opts[0]}" not in page] == []
