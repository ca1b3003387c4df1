"""The Python examples in the manual and in docstrings run, and the manual's links work."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

from tests.daemons import Daemon

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their examples follow shell commands, and tests/cli runs the two together.
WITH_COMMANDS = {"tutorial.md", "commands.md"}


def examples(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.name not in WITH_COMMANDS], ids=lambda p: p.name
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, runner = {}, doctest.DocTestRunner()
    with Daemon(tmp_path) as daemon:
        monkeypatch.setenv("SDSTREAM_ENDPOINT", daemon.endpoint)
        for code in examples(page):
            if code.startswith(">>>"):
                session = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
                assert not runner.run(session, clear_globs=False).failed
                names = session.globs
            else:
                exec(compile(code, page.name, "exec"), names)


@pytest.mark.parametrize("package", ["sdstream", "sdstream_client", "sdstream_daemon"])
def test_docstring_examples_run(package):
    for found in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        assert not doctest.testmod(importlib.import_module(found.name)).failed


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
