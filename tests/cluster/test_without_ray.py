import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import sdstream
from sdstream_cli import training
from sdstream_cli.files.options import FileOptions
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


def test_shards_learn_text_and_keep_the_history_that_one_process_would(tmp_path):
    rng = np.random.default_rng(0)
    cards, is_angry = rng.integers(0, 300, 6000), rng.random(6000) < 0.2
    notes = [
        f"order {i} was {'awful' if angry else 'fine'} today" for i, angry in enumerate(is_angry)
    ]
    rows = pd.DataFrame({"card": cards, "note": notes, "label": is_angry | (cards < 30)})
    rows.to_csv(path := str(tmp_path / "rows.csv"), index=False)
    options = FileOptions(target="label", entities=("card",), label_delay="100")
    pieces = list(training.read_pieces(options, training.Vocabulary(), 2, path))
    settings = pieces[0].settings | {"seed": 1, "size": "small"}
    shards = [sdstream.loads(training.learn_shard(settings, 2, shard, pieces)) for shard in (0, 1)]
    merged, alone = sdstream.merge(shards), training.train_here([path], options, "sd", settings)
    assert merged.rows_learned == 6000
    new = [
        {"card": c, "note": f"it was {w}"} for c, w in [(5, "fine"), (99, "awful"), (99, "fine")]
    ]
    assert merged.predict_many(new).tolist() == [True, True, False]
    for row in new:  # merging hears the labels that were on their way, which moves the base rate
        events = [model.observe_one(row) | {"event number": 0} for model in (merged, alone)]
        assert events[0] == pytest.approx(events[1], abs=1e-3)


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
