"""Many calls and many clients at once, and a daemon with few files."""

import asyncio
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import msgpack
import pytest
import zmq
import zmq.asyncio

from sdstream.protocol.limits import MAX_IN_FLIGHT, REPLY_WINDOW
from sdstream_client import AsyncClient, Client, ReplyTimeoutError, dealer
from tests.daemons import Daemon, eventually


def test_busy_clients_and_a_crowd_of_connections_do_not_use_up_the_daemons_files(tmp_path):
    async def keep_busy(endpoint):
        async with AsyncClient(endpoint, timeout=120) as client:
            await asyncio.gather(*(client.learn_one({"a": i}, i % 2) for i in range(40)))

    async def together(endpoint):
        await asyncio.gather(*(keep_busy(endpoint) for _ in range(32)))

    with Daemon(tmp_path, prefix=["prlimit", "--nofile=64:512"]) as daemon:
        asyncio.run(together(daemon.endpoint))
        client = Client(daemon.endpoint, timeout=120)
        assert client.stats()["rows_learned"] == 32 * 40
        with ExitStack() as crowd:
            for _ in range(700):
                peer = crowd.enter_context(socket.socket(socket.AF_UNIX))
                peer.connect(daemon.endpoint.removeprefix("ipc://"))
                time.sleep(0.0005)
            eventually(lambda: "refusing connections" in daemon.log())
            assert client.snapshot()
        assert Client(daemon.endpoint, timeout=120).stats()["rows_learned"] == 32 * 40
        assert daemon.stop() == 0


@pytest.mark.parametrize("family", [socket.AF_UNIX, socket.AF_INET])
def test_a_daemon_that_is_slow_to_greet_is_not_taken_for_one_with_other_keys(
    served, family, monkeypatch
):
    # As under socket activation: the socket is there, and nobody accepts yet.
    monkeypatch.setitem(dealer.context(os.getpid()).sockopts, zmq.HANDSHAKE_IVL, 10)
    path = served.endpoint.removeprefix("ipc://") + "-slow"
    address = path if family == socket.AF_UNIX else ("127.0.0.1", 0)
    with socket.create_server(address, family=family) as listener:
        name = listener.getsockname()
        endpoint = f"ipc://{name}" if family == socket.AF_UNIX else "tcp://{}:{}".format(*name)
        with pytest.raises(ReplyTimeoutError, match="may still be starting"):
            Client(endpoint, timeout=1).hello()


def test_concurrent_calls_travel_together_and_a_slow_write_stays_recognisable():
    """The peer answers all but the first write, and notes what it is sent."""
    frames = []

    async def peer(router):
        while sum(map(len, frames)) < 400:
            identity, frame = await router.recv_multipart()
            requests = msgpack.unpackb(frame)
            frames.append(requests if type(requests) is list else [requests])
            replies = [{"seq": r["seq"], "result": {}} for r in frames[-1] if r["seq"] > 1]
            await router.send_multipart([identity, msgpack.packb(replies)])
        await router.send_multipart([identity, msgpack.packb({"seq": 1, "result": {}})])

    async def scenario():
        with zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as router:
            client = AsyncClient(f"tcp://127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}")
            await asyncio.gather(peer(router), *(client.learn_one({}, 1) for _ in range(400)))

    asyncio.run(asyncio.wait_for(scenario(), 60))
    assert len(frames[0]) == MAX_IN_FLIGHT and len(frames) < 10
    ids = [request["client"] for frame in frames for request in frame]
    assert ids.count(ids[0]) == REPLY_WINDOW


def test_one_bad_call_among_those_sent_together_fails_alone(served, client):
    async def scenario():
        remote = AsyncClient(served.endpoint, client.model, timeout=120)
        calls = (remote.learn_one({"a": i}, "1" if i == 20 else i % 2) for i in range(50))
        return await asyncio.gather(*calls, return_exceptions=True)

    assert [i for i, outcome in enumerate(asyncio.run(scenario())) if outcome] == [20]
    assert client.stats()["rows_learned"] == 49


def test_a_call_that_cannot_be_decoded_fails_alone_among_those_sent_together(served, client):
    async def scenario():
        remote = AsyncClient(served.endpoint, client.model, timeout=120)
        values = [1, msgpack.Timestamp(2**62), 2, msgpack.ExtType(9, b""), 3]
        calls = (remote.call("learn", x={"a": value}, y=1) for value in values)
        return await asyncio.gather(*calls, return_exceptions=True)

    outcomes = asyncio.run(scenario())
    assert outcomes[::2] == [{"rows": 1}] * 3
    assert [error.code for error in outcomes[1::2]] == ["bad_request"] * 2
    assert client.stats()["rows_learned"] == 3


def test_each_of_many_threads_gets_the_reply_to_its_own_call(client):
    client.predict_many([{"a": i} for i in range(600)], ids=range(600))
    with ThreadPoolExecutor(80) as threads:
        found = list(threads.map(client.lookup, range(600)))
    assert [event["x"] for event in found] == [{"a": i} for i in range(600)]


def test_threads_that_share_a_client_ride_out_a_restart_exactly_once(served, client):
    def work(number):
        for i in range(20):
            client.learn_one({"a": i}, number % 2)
            assert client.lookup(0)["id"] == "0"

    client.predict_one({"a": 0}, id=0)
    with ThreadPoolExecutor(16) as threads:
        done = threads.map(work, range(16))
        eventually(lambda: client.stats()["rows_learned"] > 50)
        served.kill()
        served.start()
        list(done)
    assert client.stats()["rows_learned"] == 320


def test_a_cancelled_write_is_not_sent_when_the_daemon_returns(served, client):
    async def scenario():
        remote = AsyncClient(served.endpoint, client.model, timeout=120)
        await remote.learn_one({"a": 1}, "kept")
        served.kill()
        patient = asyncio.create_task(remote.learn_one({"a": 2}, "kept"))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(remote.learn_one({"a": 3}, "cancelled"), 0.2)
        await asyncio.gather(asyncio.to_thread(served.start), patient)
        return await remote.classes(), (await remote.stats())["rows_learned"]

    assert asyncio.run(scenario()) == (["kept"], 2)
