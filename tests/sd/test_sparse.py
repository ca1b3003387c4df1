"""The sparse vote: ids, pairs of categories, text and dates."""

import datetime as dt
import pickle

import numba
import numpy as np
import pandas as pd
import pytest

import sdstream
from sdstream import SDClassifier, merge
from sdstream.inputs.examples import read_examples
from sdstream.native.state import aligned
from sdstream.sd import adagrad, layout, texts
from sdstream.sd.votes import sparse
from tests.streams import accuracy

TOPICS = {
    "refund": ["refund", "refunded", "退款", "возврат", "คืนเงิน"],
    "login": ["password", "passwords", "密码", "пароль", "รหัสผ่าน"],
    "parcel": ["delivery", "deliveries", "快递", "посылка", "พัสดุ"],
}


def tickets(n, seed=0):
    """Each has one telling word among others. Chinese and Thai are written without spaces."""
    rng, rows = np.random.default_rng(seed), []
    fillers = ["abcdefghijklmnop"] * 2 + [
        "的一是不了人我在有他这中",
        "абвгдежзиклм",
        "กขคงจฉชซญดตถ",
    ]
    labels = rng.choice(list(TOPICS), n).tolist()
    for label, script in zip(labels, rng.integers(5, size=n), strict=True):
        words = ["".join(rng.choice(list(fillers[script]), 4)) for _ in range(5)]
        words.insert(rng.integers(6), TOPICS[label][script].upper())
        rows.append({"text": ("" if script in (2, 4) else " ").join(words), "age": rng.random()})
    return rows, labels


def test_raw_text_is_learned_in_any_script():
    model, (rows, labels) = SDClassifier(seed=1), tickets(1_500)
    assert accuracy(model.predict_then_learn_many(rows, labels)[-500:], labels[-500:]) > 0.98
    assert model.predict_one({"text": "Where is my DELIVERY?"}) == "parcel"
    assert model.predict_one({"text": "refunding"}) == "refund"


def test_two_sentences_are_enough_to_start():
    model = SDClassifier(seed=1)
    for _ in range(3):
        model.learn_one({"text": "my card was stolen"}, "theft")
        model.learn_one({"text": "the parcel is late"}, "parcel")
    assert model.predict_one({"text": "stolen card"}) == "theft"
    assert model.predict_one({"text": "a late parcel"}) == "parcel"


def test_the_end_of_a_long_text_counts():
    rows, labels = tickets(600)
    rows = [{"text": "and so on " * 100 + row["text"]} for row in rows]
    predicted = SDClassifier(seed=1).predict_then_learn_many(rows, labels)
    assert accuracy(predicted[-200:], labels[-200:]) > 0.9


def test_rows_frames_and_saving_give_the_same_bits_on_text():
    rows, labels = tickets(900)
    for i, row in enumerate(rows):
        row |= {"shop": f"s{i % 7}", "note": "see above" if i % 3 else None}
    by_row, by_frame, expected = SDClassifier(seed=1), SDClassifier(seed=1), []
    for x, y in zip(rows, labels, strict=True):
        expected.append(by_row.predict_proba_one(x).get(y, 0.0))
        by_row.learn_one(x, y)
    for start in range(0, 900, 150):
        part = slice(start, start + 150)
        proba = by_frame.learn_examples(read_examples(pd.DataFrame(rows[part]), labels[part]), True)
        assert (
            proba[range(150), list(map(by_frame.classes.index, labels[part]))].tolist()
            == expected[part]
        )
        by_frame = pickle.loads(pickle.dumps(by_frame))


def test_a_merge_keeps_the_shards_words():
    shards, (rows, labels) = [SDClassifier(seed=seed) for seed in range(2)], tickets(300, 9)
    for seed, shard in enumerate(shards):
        shard.learn_many(*tickets(600, seed))
    assert accuracy(merge(shards).predict_many(rows), labels) > 0.97


def test_thousands_of_values_and_their_pairs_are_told_apart():
    rng = np.random.default_rng(0)
    user, item, kind = (rng.integers(n, size=40_000) for n in (3_000, 100, 10))
    X = pd.DataFrame({"user": user, "item": item, "kind": kind})
    for y in rng.random(3_000)[user] < 0.5, rng.random((100, 10))[item, kind] < 0.5:
        model = SDClassifier("small", seed=1, categorical=list(X))
        assert accuracy(model.predict_then_learn_many(X, y)[-3_000:], y[-3_000:]) > 0.97


def test_the_stalest_values_give_way_and_the_frequent_stay(monkeypatch):
    monkeypatch.setattr(sparse, "MOST_BYTES", 0)
    rng = np.random.default_rng(0)
    regular, y = rng.integers(1_000, size=50_000), rng.random(1_000) < 0.5
    X = pd.DataFrame({"id": np.where(np.arange(50_000) % 2, regular, 1_000 + np.arange(50_000))})
    model = SDClassifier("small", seed=1, categorical=["id"])
    model.learn_many(X[:30_000], y[regular[:30_000]])
    twin = sdstream.loads(model.to_bytes())
    for each in model, twin:
        each.learn_many(X[30_000:], y[regular[30_000:]])
    assert model.describe()["terms"] == 2 * texts.MOST_TERMS
    asked = pd.DataFrame({"id": range(1_000)})
    assert accuracy(model.predict_many(asked), y) > 0.98
    assert model.predict_proba_many(asked).equals(twin.predict_proba_many(asked))


def test_a_date_gives_its_hour_and_weekday():
    start = dt.datetime(2026, 1, 1)
    times = [start + dt.timedelta(minutes=37 * i) for i in range(4_000)]
    labels = [when.hour < 6 or when.weekday() == 6 for when in times]
    model = SDClassifier(seed=1)
    model.learn_many([{"when": when} for when in times[:3_000]], labels[:3_000])
    assert accuracy(model.predict_many([{"when": t} for t in times[3_000:]]), labels[3_000:]) > 0.98


def test_a_texts_terms_are_its_words_their_pairs_and_their_pieces():
    model = SDClassifier(seed=1)
    model.learn_one({"text": "a start"}, 0)
    model.predict_one({"text": "Pay €12, pay now!"})
    terms = layout.room_of(model._learner.reading, sparse.Sparse).terms
    spans = [texts.spelled(model._asked.texts, *span) for span in terms.origins[1 : terms.size, 2:]]
    words = ["pay", "€", "pay €", "12", "€12", "12, pay", "now", "pay now", "!", "now!"]
    assert spans == [*words, "pay", "pay", "now", "now"]  # " pay", "pay ", " now" and "now "


@numba.njit
def score_and_descend(table, terms, n, scores, step):
    adagrad.add_scores(table, terms, 0, len(terms), n, scores)
    adagrad.descend(table, terms, 0, len(terms), n, step)


@pytest.mark.parametrize("n", [2, 3, 8, 11, 45])
def test_adagrad_agrees_with_its_formula(n):
    rng, half = np.random.default_rng(n), adagrad.row_width(n) // 2
    table = rng.random((6 + adagrad.SPARE_ROWS, 2 * half), np.float32)
    rows, values = np.array([4, 1, 2, 5]), np.array([100, 200, 7, 1_023])
    scores, step = aligned((2, 48), np.float32)
    step[:n], expected = rng.normal(size=n), table.copy()
    total = values * adagrad.VALUE_UNIT @ table[rows, :n]
    expected[rows, half : half + n] += step[:n] ** 2
    expected[rows, :n] += step[:n] / np.sqrt(
        expected[rows, half : half + n] + adagrad.FIRST_SQUARES
    )
    score_and_descend(
        table, (rows << adagrad.VALUE_BITS | values).astype(np.uint32), n, scores, step
    )
    assert np.allclose(scores[:n], total)
    assert np.allclose(table, expected, atol=1e-6)
