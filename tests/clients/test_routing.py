"""A client given the endpoints of two writers and a replica. No Ray is involved."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from sdstream import InputError
from sdstream.protocol import errors
from sdstream.protocol.addresses import shard_of
from sdstream_client import AsyncClient, Client, NoDaemonError
from tests.clients.helpers import frozen, stream
from tests.daemons import ForkedDaemon, eventually

NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    def daemon(*flags):
        return ForkedDaemon(tmp_path_factory.mktemp("node"), *flags)

    with (
        daemon("--shard", "0/2") as writer,
        daemon("--shard", "1/2") as other,
        daemon("--shard", "0/2", "--follow", writer.endpoint, "--follow-every", "0.1") as replica,
    ):
        endpoints = [replica.endpoint, other.endpoint, writer.endpoint]
        yield SimpleNamespace(writer=writer, other=other, replica=replica, endpoints=endpoints)


def name_on(shard):
    return next(name for n in NUMBERS if shard_of(name := f"model-{n}", 2) == shard)


def predictions_by(daemon, model):
    operations = Client(daemon.endpoint, model).stats()["daemon"]["operations"]
    return operations.get("predict", {"requests": 0})["requests"]


@pytest.fixture
def client(cluster):
    """A client whose model, which knows one class, has reached the replica."""
    client = Client(cluster.endpoints, name_on(0), timeout=120)
    client.learn_one({"a": 1}, "yes")
    eventually(lambda: Client(cluster.replica.endpoint, client.model).classes())
    return client


def test_each_model_goes_to_its_own_writer_and_all_are_listed(cluster):
    client = Client(",".join(cluster.endpoints))
    names = [name_on(0), name_on(1)]
    for name, daemon in zip(names, [cluster.writer, cluster.other], strict=True):
        client.for_model(name).learn_many(*stream(50))
        assert Client(daemon.endpoint, name).stats()["rows_learned"] == 50
    assert {model["name"] for model in client.models()} >= set(names)


def test_predictions_are_spread_unless_they_must_be_fresh(cluster, client):
    def share_of_replica(client):
        before = predictions_by(cluster.replica, client.model)
        assert {client.predict_one({"a": 1}) for _ in range(100)} == {"yes"}
        return predictions_by(cluster.replica, client.model) - before

    eventually(lambda: share_of_replica(client) == 50)
    assert share_of_replica(Client(cluster.endpoints, client.model, max_stale=0)) == 0


def test_a_model_that_the_replica_lacks_is_asked_of_the_writer(cluster, client):
    for _ in range(10):
        new = client.for_model(name_on(0))
        with pytest.raises(errors.UnknownModelError):
            new.predict_one({})
        new.learn_one({"a": 1}, "new")
        assert [new.predict_one({}), new.predict_one({})] == ["new", "new"]


def test_predictions_pass_over_a_frozen_replica_and_return_to_it(cluster, client):
    with frozen(cluster.replica):
        assert {client.predict_one({"a": 1}) for _ in range(100)} == {"yes"}
    before = predictions_by(cluster.replica, client.model)
    eventually(
        lambda: (
            client.predict_one({}) and predictions_by(cluster.replica, client.model) > before + 1
        )
    )


def test_without_the_writer_predictions_go_on_and_writes_wait(cluster, client):
    cluster.writer.kill()
    newcomer = AsyncClient(cluster.endpoints, client.model, timeout=120)
    assert {client.predict_one({"a": 1}) for _ in range(10)} == {"yes"}
    with pytest.raises(NoDaemonError, match=f"no answer from .*{cluster.writer.endpoint}"):
        Client(cluster.endpoints, client.model, timeout=0.5).learn_one({"a": 1}, "no")
    with pytest.raises(NoDaemonError):
        Client(cluster.endpoints, client.model, timeout=0.5, max_stale=0.1).predict_one({})

    async def scenario():
        write = asyncio.create_task(newcomer.learn_one({"a": 2}, "no"))
        assert list(await newcomer.predict_many([{"a": 1}])) == ["yes"]
        assert not write.done()
        await asyncio.gather(asyncio.to_thread(cluster.writer.start), write)

    asyncio.run(scenario())
    assert client.stats()["rows_learned"] == 2


def test_a_wrong_list_of_endpoints_is_refused_and_makes_no_second_writer(cluster, served):
    partial = Client([cluster.writer.endpoint, cluster.replica.endpoint], name_on(1), timeout=1)
    with pytest.raises(NoDaemonError, match="writer of model"):
        partial.learn_one({"a": 1}, True)
    mixed = Client([cluster.writer.endpoint, served.endpoint])
    with pytest.raises(InputError, match="not one cluster"):
        eventually(lambda: mixed.predict_one({}))
