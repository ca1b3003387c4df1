"""Starts daemons by forking a process that has loaded the kernels, which is much quicker."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.daemons import Daemon


class Child:
    """The parts of `Popen` that `Daemon` uses."""

    def __init__(self, zygote):
        self._zygote, self._code = zygote, None
        self.pid = int(zygote.stdout.readline())

    def poll(self):
        return self._code if Path(f"/proc/{self.pid}").exists() else self.wait()

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self):
        if self._code is None:
            self._code = int(self._zygote.stdout.readline())
        return self._code


class ForkedDaemon(Daemon):
    _zygote = None

    def launch(self):
        self._zygote = self._zygote or subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=Path(__file__).parents[2],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._seen = len(self.log())
        arguments = ["serve", "--state-dir", str(self.state_dir), "--bind", self.endpoint]
        print(
            json.dumps([str(self._log), *arguments, *self.flags]),
            file=self._zygote.stdin,
            flush=True,
        )
        self.process = Child(self._zygote)
        return self

    def close(self):
        super().close()
        if self._zygote:
            self._zygote.communicate()


def main():
    import runpy

    import sdstream
    import sdstream_daemon.main  # noqa: F401
    from sdstream_daemon.labels import fairness

    for kind in "sd", "knn":
        sdstream.warm_up(kind)
    fairness.warm_up()
    for line in sys.stdin:
        log, *sys.argv[1:] = json.loads(line)
        if not (pid := os.fork()):
            with Path(log).open("ab") as file:
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            runpy.run_module("sdstream_cli", run_name="__main__")
            return
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
