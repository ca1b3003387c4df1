import numpy as np
import pandas as pd
import pytest

import sdstream
from sdstream import InputError, KNNClassifier
from sdstream.inputs.batches import read_batch
from sdstream.inputs.erasure import Erasure
from sdstream.inputs.examples import Examples, read_examples
from tests.streams import accuracy, threshold

CARD = 4_000_123_412_341_234


def customers(n):
    rows, labels = threshold(n)
    for i, x in enumerate(rows):
        x |= {"email": f"user{i % 7}@example.org", "card": i % 5, "tags": ["new"]}
        if i % 9 == 0:
            x |= {"email": "ann@example.org", "street": "Secret Lane"}
        elif i % 9 == 1:
            x |= {"card": CARD, "street": "Hidden Road"}
        elif i % 9 == 2:
            x |= {"tags": ["new", "private-tag"], "street": "Quiet Close"}
    return rows, labels


@pytest.mark.parametrize("kind", sdstream.KINDS)
def test_erased_rows_leave_no_text_and_the_model_goes_on(kind):
    model, (rows, labels) = sdstream.create(kind, seed=1), customers(900)
    model.learn_many(rows, labels)
    for feature, value, traces in (
        ("email", "ann@example.org", [b"ann@", b"Secret"]),
        ("card", str(CARD), [np.float64(CARD).tobytes(), b"Hidden"]),
        ("tags", "private-tag", [b"private-tag", b"Quiet"]),
    ):
        assert all(trace in model.to_bytes() for trace in traces)
        model.erase(feature, [value])
        assert not any(trace in model.to_bytes() for trace in traces)
    assert b"user3@example.org" in model.to_bytes()
    twin, others = sdstream.loads(model.to_bytes()), [i for i in range(450) if i % 9 > 2]
    rows, labels = [rows[i] for i in others], [labels[i] for i in others]
    assert accuracy(model.predict_then_learn_many(rows, labels), labels) > 0.8
    twin.learn_many(rows, labels)
    assert np.array_equal(model.predict_proba_many(rows), twin.predict_proba_many(rows))


@pytest.mark.parametrize("kind", sdstream.KINDS)
def test_a_model_survives_losing_every_row_and_erasing_what_it_never_had(kind):
    model = sdstream.create(kind, seed=1)
    model.erase("id", ["only"])
    model.learn_many([{"id": "only"}] * 20, [0, 1] * 10)
    model.erase("other", ["only"])
    model.erase("id", ["only"])
    assert b"only" not in model.to_bytes()
    model = sdstream.loads(model.to_bytes())
    model.learn_one({"id": "next"}, 1)
    assert sum(model.predict_proba_one({"id": "next"}).values()) == pytest.approx(1)


def test_the_rows_that_stay_keep_their_numbers_and_order():
    model = KNNClassifier(k=9, max_rows=4)
    model.learn_many([{"n": n} for n in range(6)], [0] * 6)
    model.erase("n", [3])
    model.learn_many([{"n": 6}, {"n": 7}], [0, 0])
    found = sorted((row.row_number, row.x["n"]) for row in model.neighbours({"n": 0}, 9))
    assert found == [(4, 4), (5, 5), (6, 6), (7, 7)]


def test_a_neighbour_rule_takes_a_corrected_label():
    model = KNNClassifier(k=1)
    model.learn_many([{"n": 1}, {"n": 9}], ["good", "bad"])
    wrong, right = (read_examples([{"n": 1}], [y]) for y in ("good", "bad"))
    model.learn_examples(Examples(right.batch, right.labels, replaced=wrong.labels))
    assert sdstream.loads(model.to_bytes()).predict_proba_one({"n": 1}) == {"bad": 1, "good": 0}
    assert model.rows_learned == 2


def test_tables_and_rows_agree_on_which_events_hold_a_value():
    rows = [{"id": 17}, {"id": "17"}, {"id": "x"}, {"id": None}, {"id.x": 1}, {"other": "x"}]
    for X in rows, pd.DataFrame(rows):
        assert Erasure("id", [17, "x"]).rows(read_batch(X)).tolist() == [1, 1, 1, 0, 1, 0]
    with pytest.raises(InputError, match="None"):
        Erasure("id", [None])


@pytest.mark.parametrize("kind", sdstream.KINDS)
def test_tags_and_keys_that_only_erased_rows_had_go_with_them(kind):
    model, (rows, labels) = sdstream.create(kind, seed=1), customers(300)
    for x in rows[::9]:
        x |= {"tags": ["new", "diabetic"], "devices": {"anns-phone": 3}}
    model.learn_many(rows, labels)
    assert {"tags.diabetic", "devices.anns-phone"} <= set(model.features)
    model.erase("email", ["ann@example.org"])
    assert b"diabetic" not in model.to_bytes() and b"anns-phone" not in model.to_bytes()
    assert {"tags.new", "tags.private-tag"} <= set(model.features)


def test_erasing_reaches_old_rows_and_those_that_wait_in_a_run():
    model, rng = sdstream.SDClassifier("small", seed=1), np.random.default_rng(0)
    model.learn_many([{"who": "Ann Early", "tags": ["first"]}, {"tags": ["kept"]}] * 8, [0] * 16)
    model.learn_many([{"who": "Bo"}] * 5_000, rng.random(5_000) < 0.1)
    model.learn_many([{"who": "Bo"}] * 20 + [{"who": "Cy Late", "tags": ["last"]}] * 9, [1] * 29)
    assert b"cy late" in model.to_bytes().lower() and model.describe()["rows_queued"] > 9
    model.erase("who", ["Cy Late"])
    assert b"cy late" not in model.to_bytes().lower()
    assert set(model.features) == {"who", "tags.first", "tags.kept"}
    model.erase("who", ["Ann Early"])
    assert set(model.features) == {"who", "tags.kept"}
