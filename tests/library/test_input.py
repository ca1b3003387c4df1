import datetime as dt
import math
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from sdstream import InputError, LimitError
from sdstream.estimator.weights import Weights
from sdstream.inputs.batches import read_batch, read_labels
from sdstream.inputs.cells import category_cell, category_cells
from sdstream.inputs.columns import SPARE_WORDS, Columns
from sdstream.inputs.examples import read_examples
from sdstream.inputs.rows import MAX_DEPTH, read_row
from sdstream.inputs.units import as_numbers, read_quantity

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
        ("Infinity", math.inf),
        ("-inf", -math.inf),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        ("café".encode(), "café"),
        pytest.param("long " * 99, "long " * 99, id="long"),
        ("2024-13-45", "2024-13-45"),
        ("2024-01-02", DAY),
        ("2024-01-02T01:00:00+01:00", DAY),
        (dt.date(2024, 1, 2), DAY),
        (np.datetime64("2024-01-02"), DAY),
        (pd.Timestamp("2024-01-02 00:00:00.01"), DAY + 0.01),
        (pd.Timestamp("2024-01-02 01:00", tz="Europe/Paris"), DAY),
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
        ([{"a": b"\xff"}], "Unicode"),
        ([{"a.b": 1, "a": {"b": 2}}], "twice"),
        (pd.DataFrame({"a.0": [1], "a": [[2]]}), "twice"),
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


def rows_of(X):
    batch = read_batch(X)
    return list(batch) if isinstance(batch, list) else list(map(batch.row, range(len(batch))))


def arrow_backed(columns):
    return pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype)


def from_parquet(columns):
    """pandas then holds each list as an array."""
    return pa.table(columns).to_pandas()


@pytest.mark.parametrize(
    "frame", [pd.DataFrame, pl.DataFrame, pa.table, arrow_backed, from_parquet]
)
@pytest.mark.parametrize("with_tags", [False, True])
def test_maps_and_lists_are_flattened_alike_in_rows_and_frames(frame, with_tags):
    rows = [
        {"shop": {"town": "Cork", "at": {"x": 1}}, "v": [0.5, 2.0], "tags": ["b", "a", "b"]},
        {"shop": {"town": None, "at": {"x": 2}}, "v": [1.0, 3.0], "tags": []},
        {"shop": None, "v": None, "tags": ["7"]},
    ]
    flat = [
        {"shop.town": "Cork", "shop.at.x": 1, "v.0": 0.5, "v.1": 2, "tags.a": 1, "tags.b": 1},
        {"shop.at.x": 2, "v.0": 1, "v.1": 3},
        {"tags.7": 1},
    ]
    if not with_tags:
        rows, flat = ([{k: x[k] for k in x if "tags" not in k} for x in xs] for xs in (rows, flat))
    assert list(map(read_row, rows)) == list(map(read_row, flat)) == rows_of(rows) == flat
    assert rows_of(frame({name: [x[name] for x in rows] for name in rows[0]})) == flat


def test_nesting_has_limits():
    loop, repeated = {}, []
    loop["a"] = loop
    for _ in range(12):
        repeated = [repeated] * 10
    deepest = 1
    for _ in range(MAX_DEPTH + 1):
        deepest = {"a": deepest}
    assert rows_of([deepest]) == [read_row(deepest)]
    for x, cause in (
        ({"a": deepest}, "deep"),
        (loop, "deep"),
        ({"a": repeated}, "values"),
        ({"a": [0] * 10_001}, "features"),
    ):
        for read in read_row, lambda x: read_batch([x]):
            with pytest.raises(LimitError, match=cause):
                read(x)


def test_a_sparse_columns_fill_value_is_an_absent_key():
    matrix = sparse.coo_array(([2, 0, 1, 1], ([0, 0, 2, 2], [1, 2, 0, 0])), shape=(3, 20_000))
    assert rows_of(matrix) == rows_of(sparse.csc_matrix(matrix)) == [{1: 2}, {}, {0: 2}]
    words = pd.arrays.SparseArray([0, 3, 0], fill_value=0)
    frame = pd.DataFrame({"word": words, "n": [0, 1, None]})
    assert rows_of(frame) == [{"n": 0}, {"word": 3, "n": 1}, {}]


def test_the_rarer_types_of_column():
    assert rows_of(pl.DataFrame({"a": pl.Series([2**70, None], dtype=pl.Int128)})) == [
        {"a": 2.0**70},
        {},
    ]
    maps = {"m": pa.array([[("a", 1)], [("b", 2)]], pa.map_(pa.string(), pa.int64()))}
    assert rows_of(pa.table(maps)) == rows_of(arrow_backed(maps)) == [{"m.a": 1}, {"m.b": 2}]
    assert rows_of(np.array([([1, 2],)], [("v", "f4", 2)])) == [{"v.0": 1, "v.1": 2}]
    ids = pa.array([UUID(int=1).bytes], pa.uuid())
    assert rows_of(pa.table({"id": ids})) == [{"id": str(UUID(int=1))}]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_labels_may_be_a_frame_of_one_column(frame):
    labels = read_examples(np.zeros((2, 1)), frame({"y": ["b", "a"]})).labels
    assert [labels.values[code] for code in labels.codes] == ["b", "a"]


@pytest.mark.parametrize(
    ("text", "quantity"),
    [
        ("7.69%", (7.69, "%")),
        ("$1,200", (1200, "$")),
        ("$-3", (-3, "$")),
        ("1.200,50 €", (1200.5, "€")),
        ("5 kg", (5, "kg")),
        ("1 year", (1, "year")),
        ("5 ms", (5, "ms")),
        *((text, None) for text in ["5", "1,200", "$5 kg", "3rd", "007 m", "$", "-$-3", "1..2%"]),
    ],
)
def test_amounts_with_units(text, quantity):
    assert read_quantity(text) == quantity
    expected = [{"a": quantity[0] if quantity else read_row({"a": text})["a"]}]
    assert as_numbers([read_row({"a": text})]) == expected
    assert rows_of(as_numbers(read_batch([{"a": text}]))) == expected


def test_many_categories_get_the_cells_that_each_would():
    texts = ["a", "é", "long " * 99]
    assert category_cells(texts).tobytes() == np.array(list(map(category_cell, texts))).tobytes()
