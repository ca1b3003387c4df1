"""What SDClassifier learns, and that it does so as a pure function of its rows."""

import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest
from river import datasets, evaluate, metrics, preprocessing

import sdstream
from sdstream import InputError, SDClassifier, merge
from sdstream.inputs.batches import read_batch
from sdstream.inputs.examples import read_examples
from tests.streams import accuracy, restless, threshold


def prequential(model, rows, labels):
    return model.learn_examples(read_examples(rows, labels), predict=True)


@pytest.mark.parametrize(("size", "n"), [("small", 30_000), ("default", 140_000), ("large", 3_000)])
def test_threads_batches_and_saving_change_no_bit_past_the_rings_end(size, n):
    rows, labels = restless(n)
    X = read_batch(pd.DataFrame(rows))
    expected = prequential(SDClassifier(size, seed=1, background=False), X, labels)
    assert np.array_equal(prequential(SDClassifier(size, seed=1), X, labels), expected)
    model, step = SDClassifier(size, seed=1), n // 11 + 1
    for start in range(0, n, step):
        proba = prequential(model, X[start : start + step], labels[start : start + step])
        assert np.array_equal(proba, expected[start : start + step, : proba.shape[1]])
        model = pickle.loads(pickle.dumps(model))
    assert np.array_equal(
        model.predict_proba_many(X[-3_000:])[::100],
        [list(model.predict_proba_one(x).values()) for x in rows[-3_000::100]],
    )


def test_a_model_can_be_saved_after_any_row():
    model, twin = SDClassifier(seed=1), SDClassifier(seed=1)
    for x, y in zip(*restless(250), strict=True):
        model.learn_one(x, y)
        twin.learn_one(x, y)
        model = sdstream.loads(model.to_bytes())
        assert model.predict_proba_one(x) == twin.predict_proba_one(x)


def test_it_works_in_a_pipeline_with_late_labels():
    model = preprocessing.StandardScaler() | SDClassifier(seed=1)
    score = evaluate.progressive_val_score(datasets.Phishing(), model, metrics.Accuracy(), delay=30)
    assert score.get() > 0.88


def test_it_recovers_from_a_change_of_concept_as_a_new_model_would():
    rows, labels = threshold(6_000)
    labels[5_000:] = [not y for y in labels[5_000:]]
    predicted = SDClassifier(seed=1).predict_then_learn_many(rows, labels)
    assert accuracy(predicted[5_100:], labels[5_100:]) > 0.97


def test_it_finds_that_two_features_are_equal():
    X = np.random.default_rng(0).integers(20, size=(4_000, 6))
    y = X[:, 1] == X[:, 4]
    predicted = SDClassifier(seed=1).predict_then_learn_many(X, y)
    assert accuracy(predicted[-1_000:], y[-1_000:]) > 0.995


def test_one_positive_in_a_thousand_is_found_and_its_rate_is_right():
    rng = np.random.default_rng(0)
    X = rng.random((60_000, 3))
    findable = prequential(SDClassifier(seed=1), X, X[:, 0] > 0.999)[30_000:, 1]
    is_rare = X[30_000:, 0] > 0.999
    assert np.median(findable[is_rare]) > 0.5 > np.quantile(findable[~is_rare], 0.999)
    chance = prequential(SDClassifier(seed=1), X, rng.random(60_000) < 0.001)[30_000:, 1]
    assert 0.0006 < chance.mean() < 0.0016


def test_bag_of_words_rows_are_learned_in_bounded_memory():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=6_000).tolist()
    rows = [
        {f"w{word}": 1 for word in rng.zipf(1.2, 20) % 100_000} | {f"cue{y}.{rng.integers(20)}": 1}
        for y in labels
    ]
    model = SDClassifier(seed=1)
    assert accuracy(model.predict_then_learn_many(rows, labels)[-1_000:], labels[-1_000:]) > 0.97
    assert len(model.features) <= 1_024
    assert sdstream.loads(model.to_bytes()).predict_one(rows[0]) == labels[0]


def test_many_models_share_a_few_threads():
    before, stream = threading.active_count(), threshold(700)
    for _ in range(20):
        SDClassifier("small").learn_many(*stream)
    assert threading.active_count() <= before + 4


def test_threads_may_share_a_model():
    model, (rows, labels) = SDClassifier(seed=1), threshold(2_000)
    learners = [
        threading.Thread(target=lambda: list(map(model.learn_one, rows, labels))) for _ in range(3)
    ]
    for thread in learners:
        thread.start()
    for thread in learners:
        thread.join()
    assert model.rows_learned == 6_000
    assert accuracy(model.predict_many(rows), labels) > 0.99


FORKS = """
import os, numpy as np, sdstream
X = np.random.default_rng(0).random((9_000, 4))
y = X[:, 0] > X[:, 1]
model = sdstream.SDClassifier(seed=1)
model.learn_many(X[:4_500], y[:4_500])
child = os.fork()
model.learn_many(X[4_500:], y[4_500:])
if child:
    assert os.waitpid(child, 0)[1] == 0
print(model.predict_proba_many(X[:3]).tolist())
"""


def test_a_forked_child_goes_on_alike_and_both_exit():
    done = subprocess.run([sys.executable, "-c", FORKS], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    child, parent = done.stdout.splitlines()
    assert child == parent


def test_nothing_compiles_after_warming_up():
    from numba.core.event import install_recorder

    sdstream.warm_up("sd")
    with install_recorder("numba:compile") as compilations:
        for size in "small", "default":
            model = SDClassifier(size, balanced=True)
            rows, labels = restless(5_000)
            model.learn_many(rows, labels, w=np.arange(5_000.0)[::-1])
            model.predict_many(np.asfortranarray(np.zeros((3_000, 8), np.float32)))
            model.explain_one(rows[0]), model.strongest_rules(), model.feature_importances()
            sdstream.loads(model.to_bytes()).learn_one({}, "another")
    assert not compilations.buffer


def test_hash_seed_does_not_matter():
    script = (
        "import sdstream; from tests.streams import restless; m = sdstream.SDClassifier(seed=1);"
        "m.learn_many(*restless(500)); print(m.predict_proba_one({'town': 't3', 'a': 0.4}))"
    )
    answers = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": s}
        )
        for s in "12"
    }
    assert len(answers) == 1


def checkerboard(n, seed):
    X = np.random.default_rng(seed).random((n, 3))
    return X, (X * 4).astype(int).sum(axis=1) % 3


def test_a_merge_beats_its_shards_and_keeps_learning():
    shards, (X, y) = [SDClassifier(seed=seed) for seed in range(4)], checkerboard(2_000, 9)
    for seed, shard in enumerate(shards):
        shard.learn_many(*checkerboard(1_000, seed))
    before = [shard.to_bytes() for shard in shards]
    merged = sdstream.loads(merge(shards).to_bytes())
    assert [shard.to_bytes() for shard in shards] == before
    assert accuracy(merged.predict_many(X), y) > max(accuracy(s.predict_many(X), y) for s in shards)
    merged.learn_many(X, y)
    assert merged.rows_learned == 6_000


def test_a_merge_matches_features_categories_and_classes_by_name():
    left, right = SDClassifier(seed=1), SDClassifier(seed=2)
    left.learn_many(
        [{"town": "Oslo", "z": 1}, {"town": "Rome", "z": 1}] * 50, ["cold", "warm"] * 50
    )
    right.learn_many(
        [{"a": 1, "town": "Doha"}, {"a": 1, "town": "Oslo"}] * 50, ["hot", "cold"] * 50
    )
    merged = merge([left, SDClassifier(), right])
    towns = [{"town": town, "a": 1, "z": 1} for town in ("Oslo", "Rome", "Doha")]
    assert merged.predict_many(towns).tolist() == ["cold", "warm", "hot"]


def test_a_merge_keeps_the_scale_of_the_weights():
    shard, (rows, labels) = SDClassifier(seed=1), threshold(900)
    shard.learn_many(rows, labels, w=1e-6)
    merged = merge([shard])
    merged.learn_many(rows, [not y for y in labels], w=1e-6)
    assert accuracy(merged.predict_many(rows), labels) < 0.05


def test_a_fork_waits_for_a_thread_that_is_learning():
    script = """
import os, threading, numpy as np, sdstream
X, model = np.random.default_rng(0).random((50_000, 4)), sdstream.SDClassifier()
threading.Thread(target=model.learn_many, args=(X, X[:, 0] > 0.5)).start()
while not model.rows_learned:
    pass
if not os.fork():
    print(model.rows_learned, model.predict_one({0: 0.9}), flush=True)
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=300) == b"50000 True\n"


def test_a_crowd_of_names_is_counted_alike_in_rows_and_batches():
    rng = np.random.default_rng(0)
    rows = [
        {f"k{i // 8}.{k}": 1 for k in range(i % 2 * 12)} | {"a": rng.random()} for i in range(3_500)
    ]
    labels, by_row, by_batch = (
        [x["a"] > 0.5 for x in rows],
        SDClassifier(seed=1),
        SDClassifier(seed=1),
    )
    for x, y in zip(rows, labels, strict=True):
        by_row.learn_one(x, y)
    for start in range(0, len(rows), 700):
        by_batch.learn_many(rows[start : start + 700], labels[start : start + 700])
        by_batch = by_batch.clone(include_attributes=True)
    assert len(by_row.features) == 1_024
    assert by_row.features == by_batch.features
    assert by_row.predict_proba_one(rows[-1]) == by_batch.predict_proba_one(rows[-1])


def test_models_that_cannot_be_merged_are_refused():
    numbers, texts = SDClassifier(), SDClassifier()
    numbers.learn_one({}, 1)
    texts.learn_one({}, "1")
    for models, cause in (
        ([], "no models"),
        ([numbers, sdstream.KNNClassifier()], "KNNClassifier"),
        ([numbers, SDClassifier("small")], "size"),
        ([numbers, texts], "differ only in type"),
    ):
        with pytest.raises(InputError, match=cause):
            merge(models)
