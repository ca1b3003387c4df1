import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sdstream import InputError, SDClassifier
from sdstream.protocol import errors
from sdstream_client import BufferedWriter, Client, ReplyTimeoutError
from tests.clients.helpers import frozen, rows_of, stream
from tests.daemons import eventually


def test_rows_are_learned_in_order_and_in_batches(client):
    X, y = stream(5000)
    w = 1.0 + (np.arange(len(X)) > 3000)
    reports = []
    with client.writer(max_rows=500, max_delay=60, on_acknowledged=reports.append) as writer:
        for row in zip(rows_of(X), y, w, strict=True):
            writer.learn_one(*row)
    local = SDClassifier(seed=1)
    local.learn_many(X, y, w)
    np.testing.assert_array_equal(client.predict_proba_many(X), local.predict_proba_many(X))
    assert reports == sorted(reports) and reports[-1] == writer.acknowledged == 5000
    with pytest.raises(ValueError, match="closed"):
        writer.learn_one({}, "low")


def test_a_lone_row_is_sent_after_the_delay_or_at_once_on_flush(client):
    with client.writer(max_delay=0.01) as prompt, client.writer(max_delay=3600) as slow:
        prompt.learn_one({"a": 1}, True)
        eventually(lambda: prompt.acknowledged == 1)
        slow.learn_one({"a": 1}, True)
        assert slow.acknowledged == 0 and slow.flush() == 1


def test_a_bad_row_is_refused_at_once_and_costs_no_other(client):
    client.learn_one({"a": 1}, 1)
    with client.writer() as writer:
        writer.learn_one({"a": 1}, 0)
        for x, y in [({"a": object()}, 0), ({"a": 1}, None), ({"a": 1}, "1")]:
            with pytest.raises(InputError):
                writer.learn_one(x, y)
        writer.learn_one({"a": 2}, 1)
    assert client.stats()["rows_learned"] == 3


def test_threads_can_share_a_writer(client):
    with client.writer(max_rows=50) as writer, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda i: writer.learn_one({"a": i}, i % 2), range(2000)))
    assert client.stats()["rows_learned"] == 2000


def test_a_failed_batch_stops_the_writer_which_hands_back_the_rest(served, client):
    writer = Client(served.endpoint, client.model, timeout=2).writer(max_rows=3, max_delay=3600)
    writer.learn_one({"a": 0}, 0)
    writer.flush()
    with frozen(served), pytest.raises(ReplyTimeoutError) as caught:
        for i in range(1, 100):
            writer.learn_one({"a": i}, 0)
    assert (caught.value.acknowledged, caught.value.in_doubt) == (1, 3)
    assert writer.unacknowledged() == [({"a": a}, 0, 1) for a in range(1, 7)]
    with pytest.raises(errors.DaemonError):
        writer.close()


@pytest.mark.parametrize(
    ("callback", "error"), [(sys.exit, SystemExit), (BufferedWriter.flush, RuntimeError)]
)
def test_a_callback_that_exits_or_calls_its_writer_is_an_error_and_no_hang(client, callback, error):
    with (
        pytest.raises(error) as caught,
        client.writer(on_acknowledged=lambda n_rows: callback(writer)) as writer,
    ):
        writer.learn_one({"a": 1}, True)
    assert (caught.value.acknowledged, caught.value.in_doubt) == (1, 0)


LEFT_OPEN = """
import os, sys
from sdstream_client import Client

writer = Client(*sys.argv[1:]).writer(max_delay=3600)
writer.learn_one({"a": 1}, True)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
else:
    try:
        writer.learn_one({"a": 1}, True)
        os._exit(1)
    except RuntimeError:
        pass
"""


def test_a_writer_left_open_is_flushed_at_exit_and_not_again_by_a_forked_child(served, client):
    script = [sys.executable, "-c", LEFT_OPEN, served.endpoint, client.model]
    subprocess.run(script, check=True, timeout=120)
    assert client.stats()["rows_learned"] == 1
