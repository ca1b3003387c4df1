import uuid

import pytest

from sdstream_client import Client
from tests.daemons import ForkedDaemon
from tests.http.web import Web, free_port


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    """It keeps its port through a restart, and has the token that it wrote itself."""
    with ForkedDaemon(
        tmp_path_factory.mktemp("http"), "--http", free_port(), "--seed", 1
    ) as daemon:
        yield daemon
        assert "internal error" not in daemon.log() and "Traceback" not in daemon.log()


@pytest.fixture
def web(daemon):
    """Calls about a model that no other test uses."""
    return Web(daemon, f"test/{uuid.uuid4().hex} é{{}}")


@pytest.fixture
def client(daemon, web):
    with Client(daemon.endpoint, web.model, timeout=120) as client:
        yield client
