import json
import re
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

import sdstream
from sdstream_cli.main import main
from sdstream_cluster.layout import lay_out
from tests.cluster.files import frame, write_stream
from tests.ray_nodes import ROOT


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stream("rows.csv", 100, seed=0)
    return lambda line: CliRunner().invoke(main, line.split())


def test_files_that_are_spelled_differently_train_the_model_of_their_rows_in_order(run):
    first, second = frame(3000, seed=1), frame(2000, seed=2)
    first.to_parquet("first.parquet")
    second.rename(columns=str.upper).to_csv("second.csv", sep=";", decimal=",", index=False)
    result = run("train first.parquet second.csv --target label --output m --set size=small --json")
    assert json.loads(result.stdout)["rows"] == 5000
    rows = pd.concat([first, second], ignore_index=True)
    labels, expected = rows.pop("label"), sdstream.SDClassifier(seed=1, size="small")
    expected.learn_many(rows, labels)
    pd.testing.assert_frame_equal(
        sdstream.load("m").predict_proba_many(rows), expected.predict_proba_many(rows)
    )


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("train rows.csv ./rows.csv -t label -o m", "given twice"),
        ("train rows.csv -t label -o rows.csv", "would be overwritten"),
        ("train rows.csv absent.csv -t label -o m", "absent.csv"),
        ("train rows.csv -t label -o m --shards 2", "goes with --ray"),
        ("train rows.csv -t label -o m --set colour=red", "no setting 'colour'"),
        ("train rows.csv -t label -o m --kind knn --ray nowhere", "--kind sd"),
        ("train rows.csv -t label -o m --ray nowhere", "not a Ray address"),
        ("cluster start --node a --node a --state-dir /s --ray nowhere", "named twice"),
        ("cluster start --node a --replicas 1 --state-dir /s --ray nowhere", "at most 0"),
        ("cluster start --node a --state-dir s --ray nowhere", "absolute"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(run, line, reason):
    result = run(line)
    assert result.exit_code == 2 and reason in result.stderr
    assert [path.name for path in Path().iterdir()] == ["rows.csv"]


def test_no_node_holds_two_copies_of_a_shard_and_no_two_daemons_share_anything():
    places = lay_out(["a", "b", "c", "d"], 2, 7400, Path("/state"))
    writers = {place.shard: place.endpoint for place in places if place.role == "writer"}
    assert len(writers) == 4 and len(places) == 12
    assert all(place.follows in (None, writers[place.shard]) for place in places)
    for key in (lambda p: (p.node, p.shard), lambda p: p.endpoint, lambda p: p.folder):
        assert len(set(map(key, places))) == 12


def test_only_the_cluster_package_imports_ray():
    importers = {
        path.parent.name
        for top in ("sdstream", "daemon", "clients")
        for path in (ROOT / top).rglob("*.py")
        if re.search(r"^\s*(import|from) ray\b", path.read_text(), re.MULTILINE)
    }
    assert importers == {"sdstream_cluster"}
