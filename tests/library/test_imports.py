"""Imports point one way, between modules and between packages."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = ROOT, ROOT / "daemon", ROOT / "clients/python", ROOT / "clients/cli"
MODULES = {
    ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in SOURCES
    for path in folder.glob("sdstream*/**/*.py")
}


def imports(node):
    """The names that are imported at run time, also inside functions."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            module = f"{node.module}.{alias.name}"
            yield module if module in MODULES else node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


@pytest.fixture(scope="module")
def graph():
    trees = {name: ast.parse(path.read_text()) for name, path in MODULES.items()}
    return {name: set(imports(tree)) & MODULES.keys() for name, tree in trees.items()}


def grouped(graph, depth):
    groups = {}
    for name, used in graph.items():
        own, *others = (".".join(module.split(".")[:depth]) for module in (name, *used))
        groups.setdefault(own, set()).update(set(others) - {own})
    return groups


def test_no_modules_import_each_other(graph):
    assert "sdstream.inputs.rows" in graph["sdstream.inputs.tables"]
    graphlib.TopologicalSorter(graph).prepare()


def test_no_packages_import_each_other(graph):
    library = {name: used for name, used in graph.items() if name.startswith("sdstream.")}
    graphlib.TopologicalSorter(grouped(library, 2)).prepare()
    assert not grouped(graph, 1)["sdstream"]
    daemon = {name: used for name, used in graph.items() if name.startswith("sdstream_daemon")}
    clients = {name for name, used in daemon.items() if any("_client" in other for other in used)}
    assert clients <= {"sdstream_daemon.models.replica"}  # which is a client of its writer


def test_devroyes_rules_need_no_rectangles(graph):
    reached = {name for name in graph if name.startswith("sdstream.devroye")}
    while new := set().union(*map(graph.get, reached)) - reached:
        reached |= new
    assert not any(name.startswith("sdstream.rectangles") for name in reached)


def test_no_test_imports_a_benchmark():
    for path in (ROOT / "tests").rglob("*.py"):
        names = imports(ast.parse(path.read_text()))
        assert not any(name.startswith("benchmarks") for name in names), path
