"""Each of Devroye's rules against a few lines of numpy written from the paper."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata

import sdstream
from sdstream import (
    InputError,
    KernelClassifier,
    KNNClassifier,
    PartitionClassifier,
    RankKNNClassifier,
    RecursiveKernelClassifier,
    RegisteredNNClassifier,
    SequentialNNClassifier,
)
from tests.problems import BAYES_PROBLEMS, mixed

KINDS = ["sequential-nn", "knn", "rank-knn", "kernel", "recursive-kernel", "partition"]


def table(n=700, d=5, levels=None):
    """Rows, classes that are first seen in order, and queries."""
    rng = np.random.default_rng(0)
    X = rng.integers(levels, size=(n + 23, d)) * 1.0 if levels else rng.normal(size=(n + 23, d))
    return X[:n], np.r_[0, 1, 2, rng.integers(3, size=n - 3)], X[n:]


def answers(model, X, y, queries):
    model.learn_many(X, y)
    return model.predict_proba_many(queries)


def squares(queries, X):
    return ((queries[:, None] - X) ** 2).sum(axis=2)


def shares(votes, y):
    return votes @ np.eye(3)[y] / votes.sum(axis=1, keepdims=True)


def royall(distances, votes):
    """Each point's vote by its place in the order. Tied points share theirs."""
    sums = np.cumsum([0, *votes, *[0] * distances.shape[1]])
    first, last = rankdata(distances, "min", axis=1) - 1, rankdata(distances, "max", axis=1)
    first, last = first.astype(int), last.astype(int)
    return (sums[last] - sums[first]) / (last - first)


@pytest.mark.parametrize("levels", [None, 3])
@pytest.mark.parametrize(
    ("settings", "votes"),
    [
        ({"k": 1}, [1]),
        ({"k": 90}, [1] * 90),
        ({"k": 5000}, [1] * 700),
        ({"k": 9, "votes": "linear"}, range(9, 0, -1)),
        ({"k": 40, "votes": "harmonic"}, 1 / np.arange(1, 41)),
        ({"votes": [5, 5, 2, 0]}, [5, 5, 2, 0]),
    ],
)
def test_knn_gives_the_ith_nearest_row_the_ith_vote(settings, votes, levels):
    X, y, queries = table(levels=levels)
    found = answers(KNNClassifier(scale=False, **settings), X, y, queries)
    assert found == pytest.approx(shares(royall(squares(queries, X), votes), y))


def test_unequal_categories_and_missing_values_are_three_quarters_apart():
    rng = np.random.default_rng(1)
    values = [0.25, 0.5, 2.0, "a", "b", None]
    rows = [{j: values[i] for j, i in enumerate(rng.integers(6, size=4))} for _ in range(320)]

    def gap(a, b):
        return 0 if a == b else a - b if type(a) is type(b) is float else 0.75

    model = KNNClassifier(k=7, scale=False)
    y = np.arange(300) % 3
    distances = [[sum(gap(q[j], x[j]) ** 2 for j in q) for x in rows[:300]] for q in rows[300:]]
    expected = shares(royall(np.array(distances), [1] * 7), y)
    assert np.asarray(answers(model, rows[:300], y, rows[300:])) == pytest.approx(expected)


@pytest.mark.parametrize("max_rows", [None, 250])
@pytest.mark.parametrize("levels", [None, 6])
def test_rank_knn_orders_rows_by_their_largest_gap_in_rank(levels, max_rows):
    X, y, queries = table(levels=levels)
    found = answers(RankKNNClassifier(k=11, max_rows=max_rows), X, y, queries)
    X, y = X[-(max_rows or 700) :], y[-(max_rows or 700) :]

    def ranks(rows):
        return (np.sign(rows[:, None] - X) + 1).sum(axis=1) / 2

    gaps = abs(ranks(queries)[:, None] - ranks(X))
    distances = gaps.max(axis=2) * 1e8 + (gaps**2).sum(axis=2)
    assert found == pytest.approx(shares(royall(distances, [1] * 11), y))


def test_rank_knn_is_unchanged_by_strictly_monotone_maps():
    X, y, queries = table(d=3)

    def bent(rows):
        return np.column_stack([np.exp(9 * rows[:, 0]), -(rows[:, 1] ** 3), rows[:, 2] * 1e-200])

    plain = answers(RankKNNClassifier(max_rows=500), X, y, queries)
    assert (answers(RankKNNClassifier(max_rows=500), bent(X), y, bent(queries)) == plain).all()


def test_the_kernel_rule_sums_parzen_windows():
    X, y, queries = table()
    h = 1.5 * 700 ** (-1 / 9)
    expected = shares(np.exp(-squares(queries, X) / (2 * h**2)), y)
    found = answers(KernelClassifier(1.5, scale=False), X, y, queries)
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("max_rows", [None, 400])
def test_the_recursive_rule_keeps_each_rows_bandwidth(max_rows):
    X, y, queries = table()
    held = max_rows or 700
    h = 1.5 * np.minimum(np.arange(1, 701), held) ** (-1 / 9)
    votes = np.exp(-squares(queries, X) / (2 * h**2)) / h**5
    found = answers(RecursiveKernelClassifier(1.5, False, max_rows), X, y, queries)
    assert found == pytest.approx(shares(votes[:, -held:], y[-held:]), abs=1e-5)


@pytest.mark.parametrize("levels", [None, 3])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2.5, 0.5, 0), (64, 0, 2)])
def test_the_sequential_rule_takes_a_neighbour_from_each_block(shape, levels):
    X, y, queries = table(levels=levels)
    distances, votes, start = squares(queries, X), np.zeros((len(queries), 700)), 0
    for j in range(1, 701):
        length = int(np.ceil(shape[0] * j ** shape[1]))
        if (block := distances[:, start : start + length]).size:
            weight = j ** shape[2] * block.shape[1] / length
            votes[np.arange(len(queries)), start + block.argmin(axis=1)] = weight
        start += length
    found = answers(SequentialNNClassifier(*shape, scale=False), X, y, queries)
    assert found == pytest.approx(shares(votes, y))
    rows = [dict(enumerate(query)) for query in queries]
    low_storage = RegisteredNNClassifier(rows, *shape, scale=False, max_rows=4)
    assert answers(low_storage, X, y, queries) == pytest.approx(found)


def test_registered_queries_reach_the_bayes_error_in_constant_memory_and_survive_saving():
    sample, asked = mixed(20_000, 1), mixed(300, 2)
    model = RegisteredNNClassifier(asked.X.to_dict("records"), max_rows=256)
    model.learn_many(sample.X[:1000], sample.y[:1000])
    size, copy = len(model.to_bytes()), sdstream.loads(model.to_bytes())
    for each in model, copy:
        each.learn_many(sample.X[1000:], sample.y[1000:])
    assert len(model.to_bytes()) < size + 100
    assert copy.to_bytes() == model.to_bytes()
    assert asked.excess(model.predict_many(asked.X)) < 3
    assert model.neighbours(asked.X.iloc[0].to_dict()) == []
    assert model.clone().queries == model.queries


def test_the_partition_rule_answers_with_the_class_shares_in_a_box():
    X, y, queries = table()
    y[3:] = np.where(X[3:, 0] > 0.3, 0, y[3:])
    model = PartitionClassifier(min_rows=20)
    found = answers(model, X, y, queries)
    boxes = model._boxes

    def box_of(row, box=0):
        while boxes.halves[box]:
            box = boxes.halves[box] + (row[boxes.columns[box]] > boxes.cuts[box])
        return box

    homes = np.array([box_of(row) for row in X])
    assert found == pytest.approx(shares(np.array([homes == box_of(q) for q in queries]) * 1.0, y))
    assert np.unique(homes, return_counts=True)[1].min() >= 20
    assert boxes.columns[0] == 0
    assert boxes.cuts[0] == pytest.approx(0.3, abs=0.2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("problem", BAYES_PROBLEMS.values(), ids=BAYES_PROBLEMS)
def test_defaults_come_within_two_points_of_the_bayes_error(kind, problem):
    sample, fresh = problem(20_000, 1), problem(1_500, 2)
    model = sdstream.create(kind)
    model.learn_many(sample.X, sample.y)
    assert fresh.excess(model.predict_many(fresh.X)) < 2


@pytest.mark.parametrize("kind", KINDS)
def test_five_hundred_features_do_not_underflow(kind):
    X, y, _ = table(300, 500)
    X = (X + 3 * y[:, None]) * 10.0 ** np.linspace(-30, 30, 500)
    found = answers(sdstream.create(kind), X[:250], y[:250], X[250:])
    assert found.sum(axis=1) == pytest.approx(1)
    assert (found.argmax(axis=1) == y[250:]).mean() > 0.9


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gaps", [False, True])
def test_single_rows_batches_and_reloading_agree_to_the_bit_past_the_cap(kind, gaps):
    sample = mixed(600, 3)
    X = sample.X if gaps else sample.X[["amount"]]
    rows, y = X.to_dict("records"), sample.y.tolist()
    single, batched = (sdstream.create(kind, max_rows=150) for _ in range(2))
    for row, label in zip(rows, y, strict=True):
        single.learn_one(row, label)
    for start in range(0, 600, 97):
        batched.learn_many(X[start : start + 97], y[start : start + 97])
        batched = sdstream.loads(batched.to_bytes())
    assert batched.to_bytes() == single.to_bytes()
    one_by_one = [list(single.predict_proba_one(row).values()) for row in rows[:50]]
    assert batched.predict_proba_many(X[:50]).to_numpy().tolist() == one_by_one


@pytest.mark.parametrize("kind", KINDS)
def test_the_cap_forgets_old_rows_and_none_removes_it(kind):
    capped, uncapped = (sdstream.create(kind, max_rows=cap) for cap in (100, None))
    for model in capped, uncapped:
        model.learn_many(np.zeros((300, 1)), ["old"] * 300)
        model.learn_many(np.ones((200, 1)), ["new"] * 200)
    assert [model.describe()["rows_stored"] for model in (capped, uncapped)] == [100, 500]
    assert [model.predict_one({0: 0}) for model in (capped, uncapped)] == ["new", "old"]


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_neighbours_are_the_stored_rows_and_add_up_to_the_answer(kind):
    sample = mixed(500, 4)
    rows = [row.dropna().to_dict() for _, row in sample.X.iterrows()]
    model = sdstream.create(kind, max_rows=200)
    assert model.neighbours(rows[0]) == []
    model.learn_many(rows, sample.y)
    voters = model.neighbours(rows[0], top=200)
    assert all((rows[v.row_number], sample.y[v.row_number]) == (v.x, v.y) for v in voters)
    assert model.neighbours(rows[0], top=2) == voters[:2]
    for label, p in model.predict_proba_one(rows[0]).items():
        assert sum(v.share for v in voters if v.y == label) == pytest.approx(p)


def test_a_scan_shared_among_threads_gives_the_same_answers(monkeypatch):
    X, y, queries = table()
    model = KernelClassifier()
    alone = answers(model, X, y, queries)
    monkeypatch.setattr("sdstream.devroye.scan.THREAD_CELLS", 100)
    assert (model.predict_proba_many(queries) == alone).all()


def test_smoothing_is_wide_on_noise_and_narrow_on_detail():
    X = np.random.default_rng(0).random((4000, 1))
    sizes = []
    for y in np.random.default_rng(1).integers(2, size=4000), (X[:, 0] * 300).astype(int) % 2:
        model = KNNClassifier()
        model.learn_many(X, y)
        sizes.append(len(model.neighbours({0: 0.5}, top=1000)))
    assert sizes[0] > 30
    assert sizes[1] < 5


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("knn", {"k": 0}, "k must be"),
        ("knn", {"k": 2.5}, "k must be"),
        ("knn", {"votes": "best"}, "votes must be"),
        ("knn", {"votes": [1, 2]}, "never rise"),
        ("knn", {"votes": [2, 1], "k": 3}, "2 votes"),
        ("knn", {"scale": "no"}, "scale must be"),
        ("kernel", {"bandwidth": float("nan")}, "bandwidth must be"),
        ("sequential-nn", {"block_growth": -1}, "block_growth must be"),
        ("registered-nn", {"queries": [1]}, "queries: a row must"),
        ("partition", {"max_rows": 0}, "max_rows must be"),
    ],
)
def test_a_bad_setting_is_refused_by_name(kind, settings, message):
    with pytest.raises(InputError, match=message):
        sdstream.create(kind, **settings)


@pytest.mark.parametrize("form", [np.array, np.ndarray.tolist, pd.DataFrame])
def test_queries_are_registered_in_any_form_that_a_batch_takes(form):
    X, y, queries = table(d=2)
    model = RegisteredNNClassifier(form(queries), max_rows=16)
    plain = RegisteredNNClassifier([dict(enumerate(query)) for query in queries], max_rows=16)
    assert (answers(model, X, y, queries) == answers(plain, X, y, queries)).all()
    assert model.clone().queries == sdstream.loads(model.to_bytes()).queries == plain.queries
