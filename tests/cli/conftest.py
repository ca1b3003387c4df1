import csv
import datetime as dt

import numpy as np
import pytest
from click.testing import CliRunner

from sdstream_cli.main import main
from sdstream_client import Client
from tests.daemons import ForkedDaemon


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with ForkedDaemon(tmp_path_factory.mktemp("daemon"), "--seed", 1) as running:
        yield running


@pytest.fixture
def client(daemon, monkeypatch):
    """The module's daemon with no models, which commands find through the environment."""
    monkeypatch.setenv("SDSTREAM_ENDPOINT", daemon.endpoint)
    with Client(daemon.endpoint) as client:
        for model in client.models():
            client.for_model(model["name"]).drop_model()
        yield client


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder, and checks its exit code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # a killed command leaves its scratch folder

    def run(line, code=0, input=None):
        result = CliRunner().invoke(main, line, input=input, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def orders(tmp_path):
    """The rows of orders.csv, in which large amounts from shop 2 are fraud."""
    rng = np.random.default_rng(0)
    rows = []
    for i in range(1200):
        amount, shop = round(rng.uniform(0, 1000), 2), int(rng.integers(1, 4))
        rows.append(
            {
                "id": f"o{i}",
                "time": str(dt.datetime(2024, 1, 1) + dt.timedelta(hours=i // 3)),
                "amount": str(amount),
                "shop": str(shop),
                "y": "fraud" if amount > 400 and shop == 2 else "ok",
            }
        )
    with (tmp_path / "orders.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return rows
