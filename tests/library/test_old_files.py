"""Model files from released versions must open, whole, in every later one.

`python -m tests.library.test_old_files` adds those of a new kind or version. Never replace one.
`freeze.py` makes the larger ones.
"""

import copy
import json
import lzma
import pickle
import pickletools
from pathlib import Path

import pytest

import sdstream
from sdstream.persistence.modelfile import VERSION
from tests.library import freeze
from tests.streams import accuracy, restless

FOLDER = Path(__file__).parent / "models"
QUERIES = [{"a": i / 5, "b": 0.5, "town": f"t{i}"} for i in range(5)]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.xz")), ids=lambda path: path.stem)
def test_a_released_file_answers_as_it_did_and_goes_on_learning(path):
    model = sdstream.loads(lzma.decompress(path.read_bytes()))
    answers = json.loads(path.with_suffix(".json").read_text())
    assert (model.rows_learned, model.classes) == (120, ["high", "low", "new"])
    for x, answer in zip(QUERIES, answers, strict=True):
        assert model.predict_proba_one(x) == pytest.approx(answer, abs=1e-4)
    model.learn_many(QUERIES * 100, ["later"] * 500)
    assert accuracy(model.predict_many(QUERIES), ["later"] * 5) == 1


@pytest.mark.parametrize("path", sorted(freeze.FOLDER.glob("*.xz")), ids=lambda path: path.stem)
def test_a_released_model_answers_as_it_did_and_goes_on_through_a_restart(path):
    data = lzma.decompress(path.read_bytes())
    models = pickle.loads(data) if "pickled" in path.name else [sdstream.loads(data)]
    rows, labels = freeze.orders(300, seed=2)
    for model, answers in zip(
        models, json.loads(path.with_suffix(".json").read_text()), strict=True
    ):
        assert model.classes == [False, 7, "odd"]
        for x, answer in zip(freeze.QUERIES, answers, strict=True):
            assert model.predict_proba_one(x) == pytest.approx(dict(answer), abs=1e-4)
        twin = sdstream.loads(model.to_bytes())
        predicted = model.predict_then_learn_many(rows, labels)
        assert predicted.tolist() == twin.predict_then_learn_many(rows, labels).tolist()
        assert model.rows_learned < 1_000 or accuracy(predicted, labels) > 0.9


def test_a_model_that_stray_rows_had_made_wide_recovers():
    model = sdstream.loads(lzma.decompress((freeze.FOLDER / "wide.1.xz").read_bytes()))
    rows, labels = freeze.orders(2_200, seed=2)
    assert accuracy(model.predict_then_learn_many(rows, labels)[-150:], labels[-150:]) > 0.9
    assert set(model.features) == set(rows[0])


class Mine(sdstream.KNNClassifier):
    pass


def test_a_pickle_names_only_the_public_function_and_any_subclass():
    data = pickle.dumps(sdstream.SDClassifier())
    names = [name for _, name, _ in pickletools.genops(data) if isinstance(name, str)]
    assert names == ["sdstream", "loads"]
    assert type(copy.deepcopy(Mine())) is Mine


def test_a_kinds_steps_run_in_order_from_the_saved_version(monkeypatch):
    def times(factor):
        return lambda state: state | {"settings": {"k": state["settings"]["k"] * factor + 1}}

    steps, first = Mine.migrations, Mine(k=1).to_bytes()
    monkeypatch.setattr(Mine, "migrations", (*steps, times(2)))
    second = sdstream.loads(first, Mine).to_bytes()
    monkeypatch.setattr(Mine, "migrations", (*steps, times(2), times(10)))
    assert sdstream.loads(first, Mine).k == sdstream.loads(second, Mine).k == 31
    with pytest.raises(sdstream.ModelFileError, match=r"knn model has format version.*upgrade"):
        sdstream.loads(second)


def test_every_kind_has_a_released_file():
    assert all(any(FOLDER.glob(f"{kind}-[0-9]*.xz")) for kind in sdstream.KINDS)


if __name__ == "__main__":
    for kind in sdstream.KINDS:
        if not (path := FOLDER / f"{kind}-{VERSION}.xz").exists():
            model = sdstream.create(
                kind, seed=1, **({"queries": QUERIES} if kind == "registered-nn" else {})
            )
            model.learn_many(*restless(120))
            path.write_bytes(lzma.compress(model.to_bytes()))
            answers = [model.predict_proba_one(x) for x in QUERIES]
            path.with_suffix(".json").write_text(json.dumps(answers) + "\n")
