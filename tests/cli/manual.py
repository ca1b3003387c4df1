"""Runs the examples of the pages that show commands against a daemon of their own.

`python -m tests.cli.manual` writes what they print back into the pages.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.daemons import ForkedDaemon

PAGES = [
    Path(__file__).parents[2] / "docs" / name
    for name in ("tutorial.md", "commands.md", "backtests.md")
]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.M | re.S)
ROLLBACK = re.compile(r"models rollback \S+ \d+")


def rerun(folder):
    """Each page's text, with the output that its commands give today."""
    with ForkedDaemon(folder / "daemon", "--seed", 1) as daemon:
        env = os.environ | {"SDSTREAM_ENDPOINT": daemon.endpoint, "XDG_STATE_HOME": str(folder)}
        env["TZ"] = "UTC"
        sdstream = f'sdstream() {{ "{sys.executable}" -m sdstream_cli "$@"; }}; '

        def run(*command):
            done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
            assert done.returncode == 0, (command, done.stderr)
            return re.sub("sdstream: compiling.*\n", "", done.stderr) + done.stdout

        def redo(block):
            if block[1] == "python":
                run(sys.executable, "-c", block[2])
                return block[0]
            text = ""
            for line in re.findall(r"^\$ (.*)", block[2], re.M):
                if printed := ROLLBACK.findall(text):  # a reader too takes the number just printed
                    line = ROLLBACK.sub(printed[-1], line)
                text += f"$ {line}\n{run('sh', '-c', sdstream + line)}"
            return f"```console\n{text}```"

        return {page: BLOCK.sub(redo, page.read_text()) for page in PAGES}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for page, text in rerun(Path(name)).items():
            page.write_text(text)
