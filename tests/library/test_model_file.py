import copy
import struct

import numpy as np
import pytest

import sdstream
from sdstream import ModelFileError, SDClassifier
from sdstream.persistence import modelfile
from tests.streams import restless


@pytest.fixture(scope="module")
def saved():
    model = SDClassifier(size="default", seed=1)
    model.learn_many(*restless(300))
    return model.to_bytes()


def test_a_damaged_file_is_named_with_its_cause(saved, tmp_path):
    flipped = bytearray(saved)
    flipped[len(saved) // 2] ^= 1
    newer = saved[:8] + struct.pack("<I", modelfile.VERSION + 1) + saved[12:]
    for data, cause in (
        (saved[:-1], "checksum"),
        (flipped, "checksum"),
        (b"", "not an sdstream model"),
        (newer, "upgrade"),
    ):
        (tmp_path / "broken").write_bytes(data)
        with pytest.raises(ModelFileError, match=f"broken.*{cause}"):
            sdstream.load(tmp_path / "broken")


def leaves(state, path=()):
    for key, value in state.items():
        yield from leaves(value, (*path, key)) if isinstance(value, dict) else [(*path, key)]


def test_wrong_contents_under_a_right_checksum_are_refused_or_harmless(saved):
    state, (rows, labels), refused = modelfile.unpack(saved), restless(40), 0
    for *parents, key in leaves(state["model"]):
        for wrong in -3, 250, None:
            part = broken = copy.deepcopy(state)
            for parent in "model", *parents:
                part = part[parent]
            if isinstance(part[key], np.ndarray):
                part[key] = (
                    part[key][:-1] if wrong is None else np.full_like(part[key], wrong % 256)
                )
            else:
                part[key] = wrong
            try:
                model = sdstream.loads(modelfile.dumps(broken))
            except ModelFileError:
                refused += 1
            else:
                model.learn_many(rows, labels)
                assert model.predict_one(rows[0]) in model.classes
    assert refused > 60


def test_a_failed_save_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    (tmp_path / "model").write_bytes(b"old")

    def full_disk(descriptor):
        raise OSError("no space left")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        SDClassifier().save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
