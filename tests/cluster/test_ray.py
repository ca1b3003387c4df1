import subprocess
import sys

import pytest

from tests.ray_nodes import ROOT, isolated


def test_the_promises_hold_on_a_real_cluster_of_two_nodes():
    if subprocess.run(isolated("true"), cwd=ROOT).returncode:
        pytest.skip("this system allows no network namespace, and Ray is not run outside one")
    tests = [sys.executable, "-m", "pytest", "-x", "--durations=5", "tests/cluster/on_ray.py"]
    assert subprocess.run(isolated(*tests), cwd=ROOT, timeout=900).returncode == 0
