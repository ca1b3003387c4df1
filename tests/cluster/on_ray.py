"""Tests on two real Ray nodes. `test_ray.py` runs them where there is no network but loopback."""

import contextlib
import json
from pathlib import Path

import numpy as np
import psutil
import pytest

import sdstream
from sdstream.protocol import errors
from sdstream_cli import training
from sdstream_cli.files.options import FileOptions
from sdstream_client import Client, NoDaemonError
from tests.cluster.faults import Serving, survive
from tests.cluster.files import frame, write_stream
from tests.daemons import eventually
from tests.ray_nodes import HOSTS, Nodes


@pytest.fixture(scope="module")
def nodes():
    return Nodes()


def test_no_fault_loses_or_doubles_a_row_and_a_lost_disk_is_waited_for(nodes, tmp_path):
    serving = Serving(nodes, tmp_path)
    daemons = serving.start()
    assert [(d["role"], d["state"]) for d in daemons] == [
        (role, "serving") for role in ("writer", "replica") * 2
    ]
    for daemon in daemons:
        score = Path(f"/proc/{daemon['pid']}/oom_score_adj").read_text()
        assert score == Path("/proc/self/oom_score_adj").read_text()
        assert psutil.Process(daemon["pid"]).nice() == psutil.Process().nice()
    with pytest.raises(errors.ForbiddenError):
        Client(serving.endpoints, timeout=60).predict_one({})
    survive(serving)

    client = Client(serving.endpoints, serving.models[1], **serving.keys)
    rows = client.stats()["rows_learned"]
    serving.kill_daemon(serving.writer)
    disk = (tmp_path / "shard-1").rename(tmp_path / "elsewhere")
    eventually(lambda: serving.status()[serving.writer]["state"] == "waiting for its state")
    with pytest.raises(NoDaemonError):
        Client(serving.writer, **serving.keys | {"timeout": 0.2}).hello()
    assert client.predict_one({0: 0.9, 1: 0.9}) == "high"
    disk.rename(tmp_path / "shard-1")
    assert client.stats()["rows_learned"] == rows

    assert "daemons stopped: 4" in nodes.run("cluster", "stop")
    assert not any(map(serving.process, serving.endpoints.split(",")))


def test_a_daemon_that_cannot_start_is_named_with_its_reason(nodes, tmp_path):
    where = [f"--node={HOSTS[0]}", f"--state-dir={tmp_path}"]
    start = nodes.sdstream("cluster", "start", *where, flags=["--no-such-flag"])
    assert "did not start: Error: No such option" in start.communicate(timeout=120)[1]
    assert start.returncode == 2


def test_a_fault_in_a_file_is_one_line_that_names_it(nodes, tmp_path):
    (tmp_path / "rows.csv").write_text("a,label\n1,x\n")
    train = nodes.sdstream("train", tmp_path / "rows.csv", "-t", "lable", "-o", tmp_path / "model")
    said = train.communicate(timeout=120)[1]
    assert "has no column 'lable'; did you mean 'label'?" in said
    assert "Traceback" not in said and "Warning" not in said
    assert train.returncode == 2 and not (tmp_path / "model").exists()


def test_losing_a_node_while_it_trains_changes_nothing_in_the_model(nodes, tmp_path):
    files = [write_stream(tmp_path / f"{n}.csv", 20_000, seed=n) for n in range(3)]
    shouting = tmp_path / "shouting.csv"
    frame(20_000, seed=2).rename(columns=str.upper).to_csv(shouting, index=False)
    given = [*files[:2], shouting]
    train = nodes.sdstream("train", *given, "-t", "label", "-o", tmp_path / "model", "--json")

    def is_training():
        assert train.poll() is None, train.communicate()
        with contextlib.suppress(psutil.Error):
            return any("_train_shard" in "".join(p.cmdline()) for p in nodes.family(HOSTS[1]))

    eventually(is_training, 120)
    nodes.kill(HOSTS[1])
    output, said = train.communicate(timeout=180)
    assert train.returncode == 0, said
    assert json.loads(output).items() >= {"rows": 60_000, "shards": 2}.items()

    options, known = FileOptions(target="label"), training.Vocabulary()
    pieces = [p for file in files for p in training.read_pieces(options, known, 2, str(file))]
    shards = [training.learn_shard({"seed": 1}, 2, shard, pieces) for shard in (0, 1)]
    unharmed = sdstream.merge([sdstream.loads(shard) for shard in shards])
    rows = pieces[0].examples().batch
    np.testing.assert_array_equal(
        sdstream.load(tmp_path / "model").predict_batch(rows), unharmed.predict_batch(rows)
    )
