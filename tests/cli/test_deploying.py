"""The shipped unit and Containerfile, each run in a sandbox that follows its own lines.

With SDSTREAM_TEST_COLD=1 the unit starts from an empty cache, and the Containerfile's RUN steps are
run too. That takes several minutes, and pip must reach a package index.
"""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from string import Template

import psutil
import pytest
import zmq.auth

import sdstream
from sdstream_client import Client
from tests.daemon import sandbox
from tests.daemon.sandbox import ROOT, as_user, confined, own_folder, read_unit, unit_filter
from tests.daemons import START_SECONDS, eventually

COLD = os.environ.get("SDSTREAM_TEST_COLD") == "1"
UNIT = (ROOT / "systemd/sdstream.service").read_text()
SDSTREAM = [sys.executable, "-m", "sdstream_cli"]

pytestmark = pytest.mark.skipif(
    not (shutil.which("systemd-analyze") and sandbox.can_confine()),
    reason="needs systemd-analyze, and a system that lets bubblewrap make namespaces",
)


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:  # pytest's are too deep for a socket's path
        yield Path(name)


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """A cache of only what `sdstream warm-up` makes, taken from this user's. Empty if `COLD`."""
    cache = tmp_path_factory.mktemp("kernels")
    if not COLD:
        env = os.environ | {"NUMBA_DEBUG_CACHE": "1"}
        said = subprocess.check_output([*SDSTREAM, "warm-up"], env=env, text=True)
        for used in {Path(index).parent for index in re.findall(r"'(.*\.nbi)'", said)}:
            shutil.copytree(used, cache / used.name)
    return cache


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def running(command, log, **popen):
    """The sandbox's process and the daemon's, once it serves."""
    with log.open("w") as file, subprocess.Popen(command, stderr=file, **popen) as box:
        try:
            eventually(lambda: "ready with" in log.read_text() or box.poll(), 10 * START_SECONDS)
            assert box.poll() is None, log.read_text()
            daemon = psutil.Process(box.pid).children()[0]
            assert daemon.uids().real == sandbox.USER != 0
            yield box, daemon
        finally:
            for child in psutil.Process(box.pid).children() if box.poll() is None else ():
                child.kill()


def use(client, folder):
    """What makes the daemon compute, sync, start threads and write temporary files."""
    client.learn_many([{"x": i % 10} for i in range(3000)], [i % 10 > 4 for i in range(3000)])
    assert client.predict_one({"x": 9}, id="a") is True
    client.label("a", True)
    client.rollback(client.snapshot())
    shop = client.for_model("shop")
    shop.create_model(settings={"entities": ["card"], "time": "t", "label_delay": "5s"})
    events = [{"card": t % 9, "t": t, "sum": t % 7, "note": f"order {t}"} for t in range(600)]
    shop.learn_many(events, [t % 3 for t in range(600)])
    shop.predict_many(events[-2:], ids=["a", "b"])
    for label in (1, 2):
        shop.label_many(["a", "b"], [0, label])
    assert shop.lookup("b")["reasons"] and shop.explain_one(events[-1]) and shop.strongest_rules()
    shop.erase("card", [1])
    client.backup(folder / "backup.tar")
    assert b"state.db" in (folder / "backup.tar").read_bytes()


def test_the_daemon_serves_under_the_units_filter_and_sandbox(folder, kernels):
    unit, tcp, metrics, http = read_unit(UNIT), free_port(), free_port(), free_port()
    settings = own_folder(folder / "settings")
    server, client = (zmq.auth.create_certificates(settings, name) for name in ("server", "client"))
    shutil.copy(ROOT / "systemd/sdstream.toml", settings)
    places = {
        "/var/lib/sdstream": own_folder(folder / "state"),
        "/var/cache/sdstream": own_folder(folder / "cache", kernels),
        "/tmp": own_folder(folder / "tmp"),
    }
    variables = unit["Environment"][0].replace("%S", "/var/lib").replace("%C", "/var/cache")
    env = dict(pair.split("=") for pair in variables.split()) | {"LISTEN_FDS": "1"}
    start = unit["ExecStart"][0].replace("/etc/sdstream", "/run/settings").split()[1:]
    start += ["--bind", f"tcp://127.0.0.1:{tcp}", "--metrics", str(metrics), "--http", str(http)]
    start += ["--key", "/run/settings/server.key_secret"]
    start += ["--allow-write", "/run/settings/client.key"]
    line = confined(places, "--ro-bind", own_folder(settings), "/run/settings")
    line += [*as_user(unit_filter(unit)), *SDSTREAM, *start]
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        with running(line, folder / "log", env=env, stdin=listener) as (box, daemon):
            assert "Seccomp:\t2" in Path(f"/proc/{daemon.pid}/status").read_text()
            with Client(f"ipc://{folder}/socket") as local:
                use(local, folder)
            with Client(f"tcp://127.0.0.1:{tcp}", key=client[1], server_key=server[0]) as remote:
                assert remote.predict_one({"x": 0}) is False
            assert b"sdstream_" in fetch(f"http://127.0.0.1:{metrics}/metrics")
            token = (folder / "state/http-token").read_text().strip()
            headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
            url = f"http://127.0.0.1:{http}/v1/models/default/predict"
            assert json.loads(fetch(url, b'{"x": {"x": 9}}', **headers))["label"] is True
            daemon.send_signal(signal.SIGHUP)
            daemon.terminate()
            assert box.wait(120) == 0
    assert ("compiling" in (folder / "log").read_text()) == COLD


def fetch(url, body=None, **headers):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, body, headers), timeout=60) as reply:
        return reply.read()


def test_the_sandbox_refuses_what_a_stricter_unit_would():
    """Release 0.1.0's unit lacked this line, and could not start the daemon."""
    stricter = read_unit(UNIT.replace("SystemCallFilter=sched_setscheduler\n", ""))
    code = "import time, zmq; s = zmq.Context().socket(zmq.ROUTER); time.sleep(60)"
    line = [*confined({}), *as_user(unit_filter(stricter)), sys.executable, "-c", code]
    assert b"thread.cpp" in subprocess.run(line, capture_output=True).stderr


def read_containerfile():
    """Its variables at the end, each RUN step with those of its time, and its other lines."""
    env, steps, others = {"PATH": f"{sys.base_prefix}/bin:{os.defpath}:/usr/sbin"}, [], {}
    for word, rest in re.findall(r"(?m)^([A-Z]+) (.*)", (ROOT / "Containerfile").read_text()):
        if word in ("ARG", "ENV"):
            env |= dict(pair.split("=") for pair in shlex.split(Template(rest).substitute(env)))
        elif word == "RUN":
            steps.append((rest, dict(env)))
        else:
            others[word] = rest
    return env, steps, others


def build_image(places, steps, source):
    """Run the steps on what .dockerignore lets into the build."""
    for pattern in re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()):
        for path in ROOT.glob(pattern):
            (source / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, source / path.relative_to(ROOT))
    for step, env in steps:
        line = confined(places | {"/opt/source": source})
        subprocess.run([*line, "sh", "-c", step], env=os.environ | env, check=True)


def test_the_containers_command_serves_as_process_1_on_a_read_only_root(folder, kernels):
    env, steps, others = read_containerfile()
    image, volume = own_folder(folder / "image"), own_folder(folder / "volume")
    command = json.loads(others["ENTRYPOINT"]) + json.loads(others["CMD"])
    assert int(others["USER"]) > 0
    if COLD:
        places = {"/opt/sdstream": image, "/tmp": own_folder(folder / "tmp")}
        build_image(places | {others["VOLUME"]: volume}, steps, folder / "source")
    else:  # the installed package and its kernels, which are compiled for this very processor
        own_folder(image / "kernels", kernels)
        env = {name: value for name, value in env.items() if not name.startswith("NUMBA_CPU")}
        command[:1] = SDSTREAM
    alone = ["--unshare-pid", "--as-pid-1", "--ro-bind", image, "/opt/sdstream"]
    line = [*confined({others["VOLUME"]: volume}, *alone), *as_user(), *command]
    with running(line, folder / "log", env=env) as (box, daemon):
        assert re.search(r"NSpid:.*\t1\n", Path(f"/proc/{daemon.pid}/status").read_text())
        with Client(f"ipc://{volume}/socket") as client:
            use(client, folder)
            client.learn_one({"x": 1}, False)
        daemon.terminate()
        assert box.wait(120) == 0
    assert "compiling" not in (folder / "log").read_text()
    saved = [sdstream.load(path).rows_learned for path in volume.glob("state/snapshots/*.sdm")]
    assert 3002 in saved
