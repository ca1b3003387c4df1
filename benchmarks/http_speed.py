"""Rewrites the speed table of docs/http.md: python -m benchmarks.http_speed"""

import json
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from http.client import HTTPConnection
from typing import Any

from benchmarks.pages import machine, markdown_table, rewrite
from benchmarks.serving import CALLS, TURNS, round_trips
from sdstream_client import Client
from tests.clients.helpers import stream
from tests.daemons import Daemon, eventually
from tests.http.web import Web, free_port

TARGET = 1.5
FEATURES = 8
EMPTY_SERVER = """
import sys
from aiohttp import web

async def empty(request):
    return web.Response(body=b"{}", content_type="application/json")

app = web.Application()
app.router.add_post("/v1/models/{model}/{op}", empty)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, print=None)
"""


def with_library(port: int, web: Web) -> Callable[[bytes], Any]:
    connection, path = HTTPConnection("127.0.0.1", port), web.path("predict")

    def call(body: bytes) -> None:
        connection.request("POST", path, body, {"Authorization": f"Bearer {web.token}"})
        response = connection.getresponse()
        assert response.read() and response.status == 200

    return call


def with_socket(port: int, web: Web) -> Callable[[bytes], Any]:
    connection = socket.create_connection(("127.0.0.1", port))
    head = (
        f"POST {web.path('predict')} HTTP/1.1\r\nHost: localhost\r\n"
        f"Authorization: Bearer {web.token}\r\nContent-Length: %d\r\n\r\n%s"
    ).encode()

    def call(body: bytes) -> None:
        connection.sendall(head % (len(body), body))
        response = connection.recv(1 << 16)
        while not response.endswith(b"}"):
            response += connection.recv(1 << 16)
        assert response.startswith(b"HTTP/1.1 200")

    return call


def listens(port: int) -> bool:
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def main() -> None:
    X, y = stream(20_000, n_features=FEATURES)
    rows = [{f"feature {j}": value for j, value in enumerate(row)} for row in X.tolist()]
    bodies = [json.dumps({"x": x}).encode() for x in rows]
    lines, port = [], free_port()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        daemon = stack.enter_context(Daemon(folder, "--http", 0))
        empty = subprocess.Popen([sys.executable, "-c", EMPTY_SERVER, str(port)])
        stack.callback(empty.kill)
        Client(daemon.endpoint).learn_many(rows, y)
        eventually(lambda: listens(port))
        web = Web(daemon)
        for name, make in (("Python's `http.client`", with_library), ("A socket", with_socket)):
            ours, theirs = round_trips(bodies, make(web.port, web), make(port, web))
            times = [f"{seconds * 1e6:,.0f} µs" for seconds in (ours, theirs)]
            lines.append([name, *times, f"{ours / theirs:.2f}"])
    table = markdown_table(["Client", "A prediction", "An empty aiohttp handler", "Ratio"], lines)
    method = (
        f"Median round trips of {TURNS * CALLS:,} rows of {FEATURES} numbers, on a kept connection "
        f"over loopback. The two servers took turns every {CALLS} calls, on {machine()}. "
        f"The empty handler is a route of an `aiohttp.web.Application`. "
        f"The target is a ratio of at most {TARGET}."
    )
    rewrite("http.md", "speed", f"{table}\n\n{method}")


if __name__ == "__main__":
    main()
