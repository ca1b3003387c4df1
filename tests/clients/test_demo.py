import os
import re
import subprocess
import sys

import pandas as pd


def demo(folder, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "sdstream_cli", "demo", *arguments],
        env=os.environ | {"TMPDIR": str(folder), "SDSTREAM_SHARD": "1/9"},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_the_demo_catches_fraud_says_why_and_what_to_do_next_and_leaves_nothing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    result = demo(folder)
    assert result.returncode == 0, result.stderr
    caught, right = re.search(r"(?m)^ +8 .* (\d+)% +(\d+)%$", result.stdout).groups()
    assert int(caught) > 50 and int(right) > 60
    assert "× this card's usual" in result.stdout and "this shop's" in result.stdout
    assert "sdstream serve" in result.stdout and "Client()" in result.stdout
    assert not list(folder.iterdir())


def test_the_orders_can_be_saved_but_not_over_another_file(tmp_path):
    assert demo(tmp_path, "--save", "orders.csv").returncode == 0
    orders = pd.read_csv(tmp_path / "orders.csv")
    assert orders["time"].is_monotonic_increasing and orders["id"].is_unique
    assert 0.01 < orders["fraud"].mean() < 0.04
    assert "orders.csv" in demo(tmp_path, "--save", "orders.csv").stderr
