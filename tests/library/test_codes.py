import numpy as np
import pandas as pd
import polars as pl
import pytest

import sdstream
from sdstream.sklearn import SDClassifier

IDS, LABELS = [2**60 + i % 4 for i in range(200)], [i % 2 for i in range(200)]


@pytest.mark.parametrize("kind", ["knn", "sd"])
@pytest.mark.parametrize(
    ("name", "X"),
    [
        ("id", [{"id": n} for n in IDS]),
        ("id", pl.DataFrame({"id": IDS})),
        ("id", pd.DataFrame({"id": IDS})),
        *(("id", pd.DataFrame({"id": IDS}, dtype=t)) for t in ("UInt64", object, "category")),
        (0, pd.DataFrame(IDS)),
        (0, np.array(IDS)[:, None]),
        (0, [[n] for n in IDS]),
    ],
)
def test_long_codes_stay_apart_and_equal_their_digits(kind, name, X):
    model, twin = (sdstream.create(kind, seed=1, categorical=[name]) for _ in range(2))
    model.learn_many(X, LABELS)
    for n, label in zip(IDS, LABELS, strict=True):
        twin.learn_one({name: n}, label)
    assert model.to_bytes() == twin.to_bytes()
    assert list(model.predict_many(X)) == LABELS
    for spell in int, str, np.uint64:
        assert [model.predict_one({name: spell(n)}) for n in IDS[:4]] == LABELS[:4]


def test_a_gap_among_long_codes_stays_missing():
    model = sdstream.KNNClassifier(categorical=["id"])
    model.learn_many(pd.DataFrame({"id": [2**60, None]}, dtype="Int64"), [0, 1])
    assert model.neighbours({}, 1)[0].x == {}


def test_long_codes_stay_apart_in_scikit_learn():
    X = pd.DataFrame({"id": IDS})
    assert SDClassifier(categorical=["id"]).fit(X, LABELS).score(X, LABELS) == 1
