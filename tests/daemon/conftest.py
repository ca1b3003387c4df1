import itertools

import pytest

from sdstream_client import Client
from tests.daemons import START_SECONDS, ForkedDaemon, Plain

_numbers = itertools.count()


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """One daemon for the tests that need only a model of their own."""
    with ForkedDaemon(tmp_path_factory.mktemp("shared"), "--seed", 3, "--metrics", 0) as daemon:
        yield daemon
        assert "internal error" not in daemon.log()


@pytest.fixture
def client(shared):
    with Client(shared.endpoint, f"model-{next(_numbers)}", timeout=START_SECONDS) as client:
        yield client


@pytest.fixture
def call(shared, client):
    """A plain connection to the same model as `client`."""
    with Plain(shared.endpoint, model=client.model) as call:
        yield call
