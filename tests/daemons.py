"""A real daemon in a process of its own, and a client written from docs/protocol.md alone."""

import itertools
import multiprocessing
import os
import re
import runpy
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import msgpack
import zmq

START_SECONDS = 300  # the first start compiles the kernels


class Daemon:
    """`with Daemon(tmp_path, "--kind", "knn") as daemon:` gives `daemon.endpoint`.

    `bind` replaces the private ipc socket; `bind=False` passes none, so that the daemon's default
    applies. `endpoints` lists what it really bound, such as the port for `tcp://127.0.0.1:*`.
    """

    def __init__(self, folder, *flags, bind=None, env=None, prefix=(), **popen):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.state_dir = self.folder / "state"
        self.flags = [str(flag) for flag in flags]
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("SDSTREAM_")}
        self.env.update(env or {})
        self.prefix, self.popen = list(prefix), popen
        # pytest's folders can be too deep for a socket's path.
        self._sockets = tempfile.TemporaryDirectory(prefix="sd")
        self.endpoint = f"ipc://{self._sockets.name}/s" if bind is None else bind
        self._binds = bind is not False
        self._log = self.folder / "daemon.log"
        self.process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exception):
        self.close()

    @property
    def pid(self):
        return self.process.pid

    def launch(self):
        arguments = ["serve", "--state-dir", str(self.state_dir)]
        arguments += ["--bind", self.endpoint] if self._binds else []
        self._seen = len(self.log())
        self.process = self._spawn(arguments + self.flags)
        return self

    def _spawn(self, arguments):
        command = [*self.prefix, sys.executable, "-m", "sdstream_cli", *arguments]
        with self._log.open("ab") as log:
            return subprocess.Popen(command, env=self.env, stdout=log, stderr=log, **self.popen)

    def wait_until_ready(self):
        deadline = time.monotonic() + START_SECONDS
        while not (ready := re.search(r"listening on (.*)\n", self.log()[self._seen :])):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the daemon did not start:\n{self.log()[self._seen :]}")
            time.sleep(0.01)
        self.endpoints = ready[1].split()
        self.endpoint = self.endpoints[0]
        return self

    def start(self):
        return self.launch().wait_until_ready()

    def stop(self):
        """SIGTERM. Returns the exit code."""
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(120)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        if self.process:
            self.kill()
        self._sockets.cleanup()

    def query(self, sql):
        with closing(sqlite3.connect(self.state_dir / "state.db")) as db:
            return db.execute(sql).fetchall()

    def log(self):
        return self._log.read_text() if self._log.exists() else ""


class ForkedDaemon(Daemon):
    """Starts in a fraction of a second, as a fork of a process that has loaded the kernels."""

    prepare = None  # called in the new process, before it serves

    def _spawn(self, arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.daemon.preloaded"])
        args = self._log, self.env, self.prepare, arguments
        return Fork(context.Process(target=_serve, args=args, daemon=True))


def _serve(log, env, prepare, arguments):
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.clear()
    os.environ.update(env)
    if prepare:
        prepare()
    sys.argv[1:] = arguments
    runpy.run_module("sdstream_cli", run_name="__main__")


class Fork:
    """The parts of `Popen` that the tests use."""

    def __init__(self, process):
        process.start()
        self._process, self.pid, self.kill = process, process.pid, process.kill

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()


class Refused(Exception):
    def __init__(self, reply):
        self.seq, error = reply["seq"], reply["error"]
        super().__init__(f"{error['code']}: {error['message']}")
        self.error = error


class Plain:
    """Plain pyzmq and msgpack: `Plain(endpoint, model="m")("learn", x={...}, y=1)`."""

    def __init__(self, endpoint, options=None, **envelope):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, START_SECONDS * 1000
        for option, value in (options or {}).items():
            self.socket.set(option, value)
        self.socket.connect(endpoint)
        self.envelope = {"v": 1, "client": os.urandom(16), **envelope}
        self._seqs = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def pack(self, op, **fields):
        return msgpack.packb({**self.envelope, "seq": next(self._seqs), "op": op, **fields})

    def send(self, op, **fields):
        self.socket.send(self.pack(op, **fields))

    def receive(self):
        return msgpack.unpackb(self.socket.recv(), strict_map_key=False)

    def __call__(self, op, **fields):
        self.send(op, **fields)
        reply = self.receive()
        if "error" in reply:
            raise Refused(reply)
        return reply["result"]


def eventually(condition, seconds=60):
    """Wait for a condition, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value
