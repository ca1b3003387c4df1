import datetime as dt
import math
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from sdstream import InputError
from sdstream.estimator.weights import Weights
from sdstream.inputs.batches import read_batch, read_labels
from sdstream.inputs.columns import LEAST_ROOM, SPARE_WORDS, Columns
from sdstream.inputs.rows import read_row

DAY = 1_704_153_600.0  # 2024-01-02


@pytest.mark.parametrize(
    ("value", "meaning"),
    [
        (True, 1.0),
        (np.bool_(False), 0.0),
        ("TRUE", 1.0),
        (np.uint8(200), 200.0),
        (Decimal("1.25"), 1.25),
        (10**400, math.inf),
        (" 3.5 ", 3.5),
        ("-1e3", -1000.0),
        ("02139", "02139"),
        ("12345678901234567890", "12345678901234567890"),
        ("1_000", "1_000"),
        (np.str_("red"), "red"),
        ("e\u0301", "\u00e9"),
        ("2024-13-45", "2024-13-45"),
        ("2024-01-02", DAY),
        ("2024-01-02T01:00:00+01:00", DAY),
        (dt.date(2024, 1, 2), DAY),
        (np.datetime64("2024-01-02"), DAY),
        (pd.Timestamp("2024-01-02 00:00:00.01"), DAY + 0.01),
    ],
)
def test_a_value_means_the_same_in_a_row_and_in_a_batch(value, meaning):
    assert read_row({"a": value}) == {"a": meaning}
    assert read_batch([{"a": value}, {"a": None}]).row(0) == {"a": meaning}
    assert read_batch(pd.DataFrame({"a": [value]}, dtype=object)).row(0) == {"a": meaning}


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_every_kind_of_frame_reads_as_its_rows(frame):
    columns = {
        "count": [1, None, 3],
        "big": [2**60 + 1, 2, 3],
        "text": ["x", "3.5", None],
        "flag": [True, None, False],
        "day": [dt.date(2024, 1, 2), None, dt.date(1969, 1, 1)],
        "time": [dt.datetime(2024, 1, 2, 3, 4, 5, 6, tzinfo=dt.UTC)] * 3,
    }
    table = read_batch(frame(columns))
    for i in range(3):
        assert table.row(i) == read_row({name: values[i] for name, values in columns.items()})
    assert table.dates == {"day", "time"}


@pytest.mark.parametrize(
    ("X", "cause"),
    [
        (np.zeros(3), "shape"),
        ({"a": [1]}, "dataframe"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "twice"),
        (pd.DataFrame({"wait": [pd.Timedelta(1)]}), "'wait'"),
        ([{"a": "\ud800"}], "Unicode"),
        ([{"a": "x" * 70_000}], "limit"),
    ],
)
def test_a_bad_batch_is_refused_with_its_cause(X, cause):
    with pytest.raises(InputError, match=cause):
        read_batch(X)


def test_pandas_dates_kept_by_arrow_may_be_missing():
    days = pd.Series([dt.date(2024, 1, 2), None], dtype="date32[pyarrow]")
    table = read_batch(pd.DataFrame({"day": days}))
    assert [table.row(0), table.row(1)] == [{"day": DAY}, {}]


def test_labels_must_match_the_rows():
    with pytest.raises(InputError, match="3 rows but 2 labels"):
        read_labels([1, 2], 3)


def test_frequent_names_take_over_the_columns_of_rare_ones():
    columns = Columns()

    def learn(row, number):
        if seats := columns.count(row, number):
            columns.seat(seats)

    for i in range(4 * LEAST_ROOM):
        learn({"steady": 1.0}, i)
        learn({f"rare{i // 3}": 1.0}, i)
    assert len(columns.slots) == columns.width == LEAST_ROOM
    for i in range(1_100):
        learn({"steady": 1.0}, 9_999)
        learn({"frequent": 1.0, f"burst{i // 20}": 1.0}, 9_999)
    assert "steady" in columns.slots
    assert "frequent" in columns.slots
    assert len(columns.slots) == LEAST_ROOM


def test_the_text_of_categories_that_are_no_longer_held_is_dropped():
    columns = Columns()
    columns.adopt(["id"])
    cells = columns.encode(read_batch([{"id": f"x{i}"} for i in range(SPARE_WORDS)]), True)
    columns.prune_words(lambda: [cells[:2]])
    assert sorted(columns.texts().values()) == ["x0", "x1"]


def test_relative_weights_agree_with_their_definition():
    weights = np.random.default_rng(0).lognormal(0, 3, 1_500)
    windows = (np.sort(weights[max(i - 1_023, 0) : i + 1])[:-1] for i in range(1, len(weights)))
    expected = np.minimum(weights[1:] / [window.mean() for window in windows], 100)
    assert np.allclose(Weights().relative(weights, len(weights), 0), [1, *expected])
