"""A real Ray cluster on this machine, inside a network namespace that has only loopback.

Left to its defaults, Ray opens a socket towards a public DNS server to find its own address, asks
the clouds' metadata services where it runs, looks for accelerators and reports its use. All of
that is turned off here, and the namespace makes sure of it. `python -m tests.ray_nodes COMMAND...`
is the step inside the namespace that brings loopback up and applies those settings.
"""

import contextlib
import fcntl
import os
import secrets
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

HOSTS = ("127.0.0.2", "127.0.0.3")
ROOT = Path(__file__).parent.parent


def isolated(*command):
    """The command line that runs `command` with only loopback, and ends all it started with it."""
    user = ["--map-root-user"] if os.geteuid() else []
    spaces = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return ["unshare", *user, *spaces, sys.executable, "-m", "tests.ray_nodes", *command]


def is_isolated():
    return os.environ.get("SDSTREAM_ISOLATED") == "1" and socket.if_nameindex() == [(1, "lo")]


def quiet_settings(home):
    # With usage reporting off, Ray still probes the metadata services unless this file exists,
    # and still sends one report unless there is no address to send it to.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "SDSTREAM_ISOLATED": "1",
        "HOME": str(home),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: take loopback as the address
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "300",
    }


class Nodes:
    """One Ray node with one processor on each of `HOSTS`; the first is the head."""

    def __init__(self):
        assert is_isolated(), "Ray may only run under isolated()"
        from ray.cluster_utils import Cluster

        self.cluster = Cluster(shutdown_at_exit=False)
        self.nodes = {}
        for host in HOSTS:
            self.start(host)
        self.address = self.cluster.address

    def start(self, host):
        from ray._private.accelerators import get_all_accelerator_resource_names

        self.nodes[host] = self.cluster.add_node(
            node_ip_address=host,
            num_cpus=1,
            num_gpus=0,
            # Ray probes for each kind of accelerator whose number it is not told.
            resources=dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0),
            object_store_memory=500_000_000,
            include_dashboard=False,
            no_monitor=True,
        )

    def family(self, host):
        """Every process of the node: Ray's own, its workers and their daemons."""
        roots = [psutil.Process(process.pid) for _, process in self.nodes[host].live_processes()]
        return [process for root in roots for process in (root, *root.children(recursive=True))]

    def kill(self, host):
        """End the node as a power cut would."""
        for process in self.family(host):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def sdstream(self, *arguments, flags=()):
        """Start the `sdstream` command on this cluster."""
        words = [*arguments, "--ray", self.address, "--", *flags]
        command = [sys.executable, "-m", "sdstream_cli", *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, text=True, **pipes)

    def run(self, *arguments, flags=()):
        """Run the `sdstream` command, which must succeed, and return what it printed."""
        process = self.sdstream(*arguments, flags=flags)
        output, errors = process.communicate(timeout=300)
        assert process.returncode == 0, errors
        return output


def main(command):
    assert socket.if_nameindex() == [(1, "lo")], "start this through isolated()"
    set_flags, up = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))
    # Ray's sockets live below this folder, so its path must be short.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        child = subprocess.Popen(command, env=os.environ | quiet_settings(Path(home)))
        # As the namespace's first process, this one reaps its orphans, and takes them along.
        while (ended := os.wait())[0] != child.pid:
            pass
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
