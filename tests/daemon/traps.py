"""A real daemon in which a test can make chosen functions fail, wait, or kill the process."""

import os
import pkgutil
import signal
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.daemons import ForkedDaemon, eventually

MOST_SECONDS = 120
PRIVATE = "private-value"  # an error may quote a row, and the log must not


class Trapped(ForkedDaemon):
    """`targets` names each function as `module:Class.method` or `module:function`."""

    def __init__(self, folder, *flags, targets, **more):
        self.traps = Path(folder) / "traps"
        self.traps.mkdir(parents=True)
        self.prepare = partial(lay_all, self.traps, targets)
        super().__init__(folder, *flags, **more)

    def set(self, name, action, skip=0):
        """After `skip` calls, do `action`: "fail once", "fail", "wait" or "kill"."""
        (self.traps / f"{name}.sprung").unlink(missing_ok=True)
        (self.traps / "draft").write_text(f"{skip} {action}")
        (self.traps / "draft").replace(self.traps / name)

    def clear(self, name):
        (self.traps / name).unlink(missing_ok=True)

    def wait_for(self, name):
        eventually((self.traps / f"{name}.sprung").exists)

    @contextmanager
    def holding(self, name):
        self.set(name, "wait")
        try:
            yield
        finally:
            self.clear(name)


def lay_all(folder, targets):
    for target in targets:
        lay(folder, target)


def lay(folder, target):
    path, _, name = target.replace(":", ".").rpartition(".")
    owner = pkgutil.resolve_name(path)
    real, trap = getattr(owner, name), folder / name

    def trapped(*args, **kwargs):
        if trap.exists():
            skip, action = trap.read_text().split(maxsplit=1)
            if int(skip):
                trap.write_text(f"{int(skip) - 1} {action}")
            else:
                spring(trap, action)
        return real(*args, **kwargs)

    setattr(owner, name, trapped)


def spring(trap, action):
    trap.with_suffix(".sprung").touch()
    if action in ("kill", "fail once"):
        trap.unlink()
    if action == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if action != "wait":
        raise MemoryError(PRIVATE)
    deadline = time.monotonic() + MOST_SECONDS
    while trap.exists() and time.monotonic() < deadline:
        time.sleep(0.005)
