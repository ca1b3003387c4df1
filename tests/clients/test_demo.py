import os
import re
import subprocess
import sys


def test_the_demo_learns_a_real_stream_says_what_to_do_next_and_leaves_nothing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    output = subprocess.run(
        [sys.executable, "-m", "sdstream_cli", "demo"],
        env=os.environ | {"TMPDIR": str(folder), "SDSTREAM_SHARD": "1/9"},
        cwd=folder,
        capture_output=True,
        check=True,
        text=True,
        timeout=300,
    ).stdout
    accuracy, recall = re.search(r"49,097 +([\d.]+)% +([\d.]+)% +[\d,]+", output).groups()
    assert float(accuracy) > 99 and float(recall) > 90
    assert "sdstream serve" in output and "Client()" in output
    assert not list(folder.iterdir())
