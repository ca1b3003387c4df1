"""Tokens, TLS, readiness, and connections that say nothing."""

import asyncio
import signal
import socket
import ssl
import subprocess
from contextlib import ExitStack

import pytest

from sdstream_client import Client
from sdstream_daemon.fronts import listener
from tests.daemons import Daemon, ForkedDaemon, eventually
from tests.http.web import Web

ROW = {"a": 1.0}
READER, WRITER = "reader-0123456789", "writer-0123456789"


def refusal(folder, *flags):
    with pytest.raises(RuntimeError) as failure, ForkedDaemon(folder, *flags):
        pass
    assert "Traceback" not in str(failure.value)
    return str(failure.value)


def test_all_but_three_paths_need_the_token_which_only_the_owner_can_read(daemon, web):
    assert (daemon.state_dir / "http-token").stat().st_mode & 0o077 == 0
    assert web.token not in daemon.log()
    for token in ("", "wrong", web.token[:-1], "é"):
        web.token = token
        assert web.refusal("hello") == web.refusal("nothing") == (401, "unauthorized")
        assert web.request("GET", "/")[0] == 401
        for path in ("/healthz", "/readyz", "/openapi.json"):
            assert web.request("GET", path)[0] == 200


def test_a_slip_in_the_options_stops_the_start(tmp_path):
    # A name other than localhost never counts as local, and this one is refused before any use.
    assert "--http-behind-proxy" in refusal(tmp_path, "--http", "localhost.localdomain:0")
    (tmp_path / "short").write_text("secret\n")
    assert "at least 16" in refusal(tmp_path, "--http", 0, "--http-read-token", tmp_path / "short")


def test_one_daemon_with_tls_given_tokens_and_few_files(tmp_path):
    cert, key, readers, writers = (tmp_path / name for name in ("cert", "key", "r", "w"))
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=localhost -days 1"
    subprocess.run([*command.split(), "-out", cert, "-keyout", key], check=True)
    readers.write_bytes(f"\ufeff# the shop\r\n{READER}\r\n".encode())
    writers.write_text(WRITER)
    flags = ["--http", 0, "--http-cert", cert, "--http-key", key]
    flags += ["--http-read-token", readers, "--http-write-token", writers]
    daemon = Daemon(tmp_path, *flags, prefix=["prlimit", "--nofile=256"])
    with ExitStack() as stack:
        stack.callback(daemon.close)
        daemon.launch()
        eventually(lambda: "HTTP at" in daemon.log())
        tls = ssl.create_default_context(cafile=cert)
        reader, writer = (Web(daemon, token=token, tls=tls) for token in (READER, WRITER))
        early = writer.request("GET", "/healthz")[0], writer.request("GET", "/readyz")[0]
        assert early == (200, 503) or "listening on" in daemon.log()
        eventually(lambda: writer.request("GET", "/readyz")[0] == 200)
        assert not (daemon.state_dir / "http-token").exists()

        for _ in range(400):  # more than it has files for, and none says a word
            stack.enter_context(socket.create_connection(("127.0.0.1", writer.port)))
        writer("learn", x=ROW, y="yes")
        assert reader("predict", x=ROW)["label"] == Client(daemon.endpoint).predict_one(ROW)
        assert reader.refusal("learn", x=ROW, y="no") == (403, "forbidden")
        assert reader.refusal("predict", x=ROW, id=1) == (403, "forbidden")
        writer("backup", "guessable")
        assert reader.refusal("download", "guessable", offset=0) == (400, "bad_request")

        readers.write_text("")
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: "reloaded 1 tokens" in daemon.log())
        assert reader.refusal("predict", x=ROW) == (401, "unauthorized")
        assert daemon.stop() == 0 and "Traceback" not in daemon.log()


def test_requests_that_break_off_or_are_no_http_hold_up_nobody(daemon, web):
    head = f"POST {web.path('learn')} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {web.token}\r\n"
    with ExitStack() as stack:
        for text in (head, head + 'Content-Length: 99\r\n\r\n{"x"', head + "\0\r\n\r\n"):
            peer = stack.enter_context(socket.create_connection(("127.0.0.1", web.port)))
            peer.sendall(text.encode())
        assert web("learn", x=ROW, y=1) == {"rows": 1}
    assert web("stats")["rows_learned"] == 1
    assert web.token not in daemon.log()


def test_a_silent_connection_is_ended_unless_the_daemon_owes_it_a_reply(monkeypatch):
    monkeypatch.setattr(listener, "PATIENCE_SECONDS", 0)

    async def scenario():
        made = asyncio.Queue()

        class Connection(asyncio.Protocol):
            def connection_made(self, transport):
                self.transport = transport
                made.put_nowait(self)

        door = listener.Listener(("127.0.0.1", 0), None, Connection)
        with door.socket:
            accepting = asyncio.create_task(door.accept())
            patient = await asyncio.open_connection(*door.socket.getsockname())
            door.work_for(served := await made.get())
            silent = await asyncio.open_connection(*door.socket.getsockname())
            await made.get()
            door.end_silent()
            served.transport.write(b"late\n")
            accepting.cancel()
            return await silent[0].read(), await patient[0].readline()

    assert asyncio.run(asyncio.wait_for(scenario(), 60)) == (b"", b"late\n")
