import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sdstream

SCRIPT = """
import numpy as np
from sdstream.estimator.weights import Weights
print(Weights().relative(np.array([2.0, 6.0]), 2, 0)[1])
"""


@pytest.fixture
def run(tmp_path):
    """Runs a kernel from a copy of the package, and returns what was said on standard error."""
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(sdstream.__file__).parent, tmp_path / "sdstream", ignore=ignored)

    def run(cache=tmp_path / "cache"):
        env = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
        command = [sys.executable, "-B", "-c", SCRIPT]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.stdout == "3.0\n", done.stderr
        return done.stderr

    return run


def test_kernels_compile_once_and_write_nothing_beside_the_package(run, tmp_path):
    assert "compiling" in run()
    assert run() == ""
    assert not list((tmp_path / "sdstream").rglob("__pycache__"))

    for path in (tmp_path / "cache").rglob("*.nb?"):
        path.write_bytes(path.read_bytes()[:100])
    assert "compiling" in run()

    for path in (tmp_path / "cache").rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:512] + bytes(4_096) + path.read_bytes()[4_608:])
    assert "compiling" in run()

    with (tmp_path / "sdstream/native/jit.py").open("a") as imported:
        imported.write("# a change in another file\n")
    assert "compiling" in run()


def test_kernels_work_with_nowhere_to_keep_them(run):
    assert "set NUMBA_CACHE_DIR" in run(cache="/dev/null/cache")
