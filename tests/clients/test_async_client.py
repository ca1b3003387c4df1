import asyncio

import numpy as np
import psutil
import pytest

from sdstream.protocol import errors
from sdstream_client import AsyncClient, Client
from tests.clients.helpers import frozen, rows_of, stream


@pytest.fixture
def remote(served, client):
    return AsyncClient(served.endpoint, client.model, timeout=120)


def test_both_clients_have_the_same_methods():
    public = [{name for name in dir(kind) if name[0] != "_"} for kind in (Client, AsyncClient)]
    assert public[0] - public[1] == {"writer"} and public[1] <= public[0]


def test_a_thousand_tasks_each_get_their_own_answer_in_any_loop(client, remote):
    X, y = stream(12_000)

    async def ask():
        async with remote:
            await remote.learn_many(X, y)
            with pytest.raises(errors.UnknownIdError):
                await remote.label("nobody", "low")
            return await asyncio.gather(*map(remote.predict_proba_one, rows_of(X[:1000])))

    for _ in range(2):
        answers = [list(proba.values()) for proba in asyncio.run(ask())]
        np.testing.assert_array_equal(answers, client.predict_proba_many(X[:1000]))


def test_the_loop_runs_while_a_call_waits_and_a_cancelled_call_harms_no_other(served, remote):
    async def scenario():
        await remote.learn_one({"a": 1}, "only")
        with frozen(served):
            patient = asyncio.create_task(remote.predict_one({"a": 1}))
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(remote.stats(), 0.2)
        return await patient, await remote.predict_one({"a": 2})

    assert asyncio.run(scenario()) == ("only", "only")


def test_concurrent_writes_ride_out_a_restart_exactly_once(served, remote):
    async def scenario():
        writes = [asyncio.create_task(remote.learn_one({"a": i}, i % 2)) for i in range(500)]
        await writes[100]
        served.kill()
        await asyncio.gather(asyncio.to_thread(served.start), *writes)
        return await remote.stats()

    assert asyncio.run(scenario())["rows_learned"] == 500


def test_calls_about_many_models_share_one_limit_on_connections(remote):
    async def scenario():
        await asyncio.gather(*(remote.for_model(f"m{i}").hello() for i in range(300)))

    before = psutil.Process().num_fds()
    asyncio.run(scenario())
    assert psutil.Process().num_fds() - before < 300
