"""Runs a command as systemd or a container engine would, as far as bubblewrap and libseccomp go.

Run as a script, this is the last step inside the sandbox: it gives up root, loads a unit's system
call filter, and becomes the command.
"""

import errno
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
USER = 10001 if os.geteuid() == 0 else os.geteuid()
HIDDEN = ("/home", "/root", "/run", "/opt", "/var")


def can_confine():
    return shutil.which("bwrap") and not subprocess.run([*confined({}), "true"]).returncode


def confined(writable, *options):
    """bubblewrap's command line for a read-only root. `writable` maps places to real folders."""
    line = ["bwrap", "--die-with-parent", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    hidden = [place for place in (*HIDDEN, "/tmp") if Path(place).is_dir()]
    for place in hidden:
        line += ["--tmpfs", place]
    for place, folder in writable.items():
        line += ["--perms", "755", "--dir", Path(place).parent, "--bind", folder, place]
    # The tests' own Python may lie in a place that is hidden.
    for path in sorted({sys.base_prefix, sys.prefix, str(ROOT), *filter(None, sys.path)}):
        for parent in reversed(Path(path).parents):
            line += ["--dir", parent]
        line += ["--ro-bind-try", path, path]
    line += options
    for place in hidden:
        line += [] if place in writable else ["--remount-ro", place]
    return [*map(str, line), "--chdir", "/"]


def as_user(calls=None):
    """The words before a command that run it as `USER`, and under a filter from `unit_filter`."""
    return [sys.executable, __file__, json.dumps(calls)]


def own_folder(path, copy_of=None):
    if copy_of:
        shutil.copytree(copy_of, path)
    path.mkdir(exist_ok=True)
    for owned in (path, *path.rglob("*")):
        os.chown(owned, USER, -1)
    return path


def read_unit(text):
    """Each key's values, in the order of their lines."""
    unit = {}
    for line in text.splitlines():
        key, equals, value = line.partition("=")
        if equals and not line.startswith("#"):
            unit.setdefault(key, []).append(value)
    return unit


def unit_filter(unit):
    """The calls and address families that a unit allows, with groups as systemd lists them."""
    listing = subprocess.run(["systemd-analyze", "syscall-filter"], capture_output=True, text=True)
    groups = {}
    for block in listing.stdout.split("\n\n"):
        names = [name for line in block.splitlines() if (name := line.partition("#")[0].strip())]
        groups |= {names[0]: names[1:]} if names else {}

    def calls(names):
        return {call for n in names for call in (calls(groups[n]) if n[0] == "@" else [n])}

    allowed = calls(["@default"])
    for line in unit["SystemCallFilter"]:
        named = calls(line.removeprefix("~").split())
        allowed = allowed - named if line.startswith("~") else allowed | named
    assert unit["SystemCallErrorNumber"] == ["EPERM"]
    return {"calls": sorted(allowed), "families": unit["RestrictAddressFamilies"][0].split()}


def _load_filter(calls, families):
    from pyseccomp import ALLOW, EQ, ERRNO, Arg, SyscallFilter, resolve_syscall, system_arch

    restrictions = SyscallFilter(ALLOW)
    for family in set(range(64)) - {getattr(socket, name) for name in families}:
        restrictions.add_rule(ERRNO(errno.EAFNOSUPPORT), "socket", Arg(0, EQ, family))
    for policy in (os.SCHED_FIFO, os.SCHED_RR):  # RestrictRealtime
        restrictions.add_rule(ERRNO(errno.EPERM), "sched_setscheduler", Arg(1, EQ, policy))
    for call in (
        "clone3",
        "openat2",
    ):  # RestrictNamespaces and RestrictSUIDSGID cannot see into them
        restrictions.add_rule(ERRNO(errno.ENOSYS), call)
    allowed = SyscallFilter(ERRNO(errno.EPERM))
    for call in calls:
        if resolve_syscall(system_arch(), call) >= 0:
            allowed.add_rule(ALLOW, call)
    allowed.add_rule(ALLOW, "seccomp")  # of two filters that refuse a call, the later one answers
    allowed.load()
    restrictions.load()


if __name__ == "__main__":
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(USER)
        os.setuid(USER)
    if allowed := json.loads(sys.argv[1]):
        _load_filter(**allowed)
    if "LISTEN_FDS" in os.environ:  # the socket comes as standard input
        os.dup2(0, 3)
        os.environ["LISTEN_PID"] = str(os.getpid())
    os.execvp(sys.argv[2], sys.argv[2:])
