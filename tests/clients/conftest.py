import uuid

import pytest

from sdstream_client import Client
from tests.daemons import ForkedDaemon


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with ForkedDaemon(tmp_path_factory.mktemp("served"), "--seed", "1") as daemon:
        yield daemon


@pytest.fixture
def client(served):
    """A client of a model that no other test uses."""
    with Client(served.endpoint, f"test-{uuid.uuid4().hex}", timeout=120) as client:
        yield client
