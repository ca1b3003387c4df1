"""A batch with a name has each of its rows learned once, or gets an error."""

import sqlite3
from contextlib import closing

import numpy as np
import polars as pl
import pytest

from sdstream import InputError
from sdstream_client import Client
from tests.clients.helpers import stream

X, Y = stream(9_001)  # two chunks


def learn(client, rows=slice(9_000)):
    client.learn_many(X[rows], Y[rows], once="march")
    return client.stats()["rows_learned"]


@pytest.mark.parametrize(
    "other",
    [(X[1:], Y[1:]), (X, Y), (X[:8_999], Y[:8_999]), (X[:9_000], Y[1:]), (X[:9_000], Y[:9_000], 2)],
    ids=["other rows", "one more", "one fewer", "other labels", "other weights"],
)
def test_anything_else_under_the_same_name_is_refused(client, other):
    learn(client)
    with pytest.raises(InputError, match="other rows under the name once='march'"):
        client.learn_many(*other, once="march")
    assert learn(client) == 9_000


def test_rows_that_the_model_has_lost_are_learned_again(client):
    client.learn_one(dict(enumerate(X[0])), "low")
    before, file = client.snapshot(), client.export_model()
    assert learn(client) == 9_001
    after = client.snapshot()
    client.rollback(before)
    assert learn(client) == learn(client) == 9_001
    client.rollback(after)
    assert learn(client) == 9_001
    client.import_model(file, replace=True)
    assert learn(client) == 9_001
    client.drop_model()
    assert learn(client) == 9_000


def test_the_name_outlasts_a_restart_and_the_receipts_of_a_day(served, client):
    learn(client)
    served.kill()
    with closing(sqlite3.connect(served.state_dir / "state.db")) as db, db:
        db.execute("UPDATE receipts SET time = time - 25 * 3600")
    served.start()
    assert learn(Client(served.endpoint, client.model, timeout=120)) == 9_000


def test_categories_that_are_coded_in_another_order_are_the_same_rows(client):
    for order in (["red", "blue"], ["blue", "red"]):
        frame = pl.DataFrame({"colour": pl.Series(["red", "blue"] * 5, dtype=pl.Enum(order))})
        client.learn_many(frame, np.arange(10) % 2, once="colours")
    assert client.stats()["rows_learned"] == 10
