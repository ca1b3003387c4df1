"""The tables that a notebook shows. Every cell is escaped, since any may hold a user's text."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from sdstream.explain.values import shown

_MOST_LISTED = 20


def table_html(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [_line("th", header), *(_line("td", row) for row in rows)]
    # These classes stop MathJax from taking the text between two dollar signs for a formula.
    start = '<table class="tex2jax_ignore mathjax_ignore">'
    return f"{start}<caption>{html.escape(title)}</caption>{''.join(lines)}</table>"


def model_html(name: str, description: dict[str, Any]) -> str:
    """From a model's `describe()`."""
    facts = {key.replace("_", " "): value for key, value in description.items()}
    facts |= facts.pop("settings")
    return table_html(name, ("Property", "Value"), [(k, _text(v)) for k, v in facts.items()])


def _line(tag: str, cells: Sequence[str]) -> str:
    parts = (f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{''.join(parts)}</tr>"


def _text(value: Any) -> str:
    if not isinstance(value, list):
        return shown(value)
    more = [f"and {len(value) - _MOST_LISTED:,} more"] if len(value) > _MOST_LISTED else []
    return ", ".join([*map(shown, value[:_MOST_LISTED]), *more])
