"""A daemon's HTTP front, reached with the standard library alone."""

import http.client
import json
import re
import socket
from contextlib import closing
from urllib.parse import quote


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Web:
    def __init__(self, daemon, model="default", token=None, tls=None):
        self.url, port = re.findall(r"HTTP at (\S+:(\d+))", daemon.log())[-1]
        self.port, self.model, self.tls = int(port), model, tls
        own = daemon.state_dir / "http-token"
        self.token = own.read_text().strip() if token is None else token

    def path(self, op):
        return f"/v1/models/{quote(self.model, safe='')}/{op}"

    def request(self, method, path, body=None, **headers):
        """The status, and the decoded body."""
        if self.tls:
            connection = http.client.HTTPSConnection("localhost", self.port, context=self.tls)
        else:
            connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.timeout = 120
        if self.token:
            headers.setdefault("Authorization", f"Bearer {self.token}")
        with closing(connection):
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            assert response.getheader("Content-Type") == "application/json"
            return response.status, json.load(response)

    def post(self, op, key=None, **fields):
        headers = {} if key is None else {"Idempotency-Key": key}
        return self.request("POST", self.path(op), json.dumps(fields), **headers)

    def __call__(self, op, key=None, **fields):
        status, result = self.post(op, key, **fields)
        assert status == 200, result
        return result

    def refusal(self, op, key=None, **fields):
        status, result = self.post(op, key, **fields)
        return status, result["error"]["code"]
