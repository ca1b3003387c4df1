"""The Ray actor that stands for one daemon. Each ends with the other, and Ray restarts both."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sdstream_cluster.layout import Place

STARTING, SERVING, NO_STATE, FAILED = "starting", "serving", "waiting for its state", "failed"

_RESTART_DELAY = 1.0
_SET_PARENT_DEATH_SIGNAL = 1  # PR_SET_PDEATHSIG


class Report(NamedTuple):
    state: str
    pid: int | None = None
    detail: str = ""


class Keeper:
    def __init__(self, place: Place, flags: Sequence[str]) -> None:
        self._command = [sys.executable, "-m", "sdstream_cli", "serve", *flags, *place.flags()]
        self._report = Report(STARTING)
        self._daemon: subprocess.Popen[bytes] | None = None
        self._stopping = False
        self._lock = threading.Lock()
        threading.Thread(target=self._keep, args=[place], daemon=True).start()

    def report(self) -> Report:
        return self._report

    def stop(self) -> None:
        """Let the daemon drain and take its snapshots."""
        with self._lock:
            self._stopping = True
        if self._daemon:
            self._daemon.terminate()
            self._daemon.wait()

    def _keep(self, place: Place) -> None:
        # A writer that started empty on a node without its disk would silently forget every row,
        # and its replicas would follow it.
        while not place.follows and not place.folder.is_dir():
            self._report = Report(NO_STATE, detail=f"{place.node} has no folder {place.folder}")
            time.sleep(_RESTART_DELAY)
        last_words = self._run_daemon()
        if not self._stopping:
            self._report = Report(FAILED, detail=last_words)
            time.sleep(_RESTART_DELAY)
            os._exit(1)

    def _run_daemon(self) -> str:
        """Run the daemon to its end, and return the last line of its log."""
        notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        notices.bind("")  # the kernel picks an abstract address
        prctl = ctypes.CDLL(None).prctl
        oom_score = Path(f"/proc/{os.getppid()}/oom_score_adj").read_bytes()

        def prepare() -> None:
            prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
            # Ray marks its workers as the first to be killed. The daemon ranks with Ray's node.
            Path("/proc/self/oom_score_adj").write_bytes(oom_score)

        with self._lock:
            if self._stopping:
                return ""
            daemon = self._daemon = subprocess.Popen(
                self._command,
                env=os.environ | {"NOTIFY_SOCKET": f"@{notices.getsockname()[1:].decode()}"},
                stderr=subprocess.PIPE,
                preexec_fn=prepare,
            )
        self._report = Report(STARTING, daemon.pid)
        threading.Thread(target=self._listen, args=[notices, daemon.pid], daemon=True).start()
        line = b""
        for line in daemon.stderr or ():
            os.write(2, line)  # into the log that Ray keeps of this actor
        return line.decode(errors="replace").strip()

    def _listen(self, notices: socket.socket, pid: int) -> None:
        while True:
            if b"READY=1" in notices.recv(4096) and self._report.state == STARTING:
                self._report = Report(SERVING, pid)
