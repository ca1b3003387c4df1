"""Model files from released versions must open, whole, in every later one.

`python -m tests.library.test_old_files` adds those of a new kind or version. Never replace one.
"""

import json
import lzma
from pathlib import Path

import pytest

import sdstream
from sdstream.persistence.modelfile import VERSION
from tests.streams import accuracy, restless

FOLDER = Path(__file__).parent / "models"
QUERIES = [{"a": i / 5, "b": 0.5, "town": f"t{i}"} for i in range(5)]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.xz")), ids=lambda path: path.stem)
def test_a_released_file_answers_as_it_did_and_goes_on_learning(path):
    model = sdstream.loads(lzma.decompress(path.read_bytes()))
    answers = json.loads(path.with_suffix(".json").read_text())
    assert (model.rows_learned, sorted(model.classes)) == (120, ["high", "low", "new"])
    for x, answer in zip(QUERIES, answers, strict=True):
        assert model.predict_proba_one(x) == pytest.approx(answer, abs=1e-4)
    model.learn_many(QUERIES * 100, ["later"] * 500)
    assert accuracy(model.predict_many(QUERIES), ["later"] * 5) == 1


def test_every_kind_has_a_file_of_this_version():
    assert all((FOLDER / f"{kind}-{VERSION}.xz").exists() for kind in sdstream.KINDS)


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
