"""Writes measured figures into the docs."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def rewrite(page: str, name: str, text: str) -> None:
    """Print `text`, and put it between the page's `<!-- name -->` and `<!-- /name -->`."""
    print(text, flush=True)
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, after = re.split(f"(?s){start}(.*){end}", (DOCS / page).read_text())
    (DOCS / page).write_text(f"{before}{start}\n\n{text}\n\n{end}{after}")


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column is set left, and the figures right."""
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def machine() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{os.cpu_count()} cores ({name[1] if name else platform.machine()})"
