"""Events as they are: maps and lists inside a row become features of their own."""

import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from sdstream.errors import InputError, LimitError

MAX_DEPTH = 16  # of maps and lists inside one another
MAX_PARTS = 100_000  # in one row's maps and lists, counting empty and repeated ones

_NESTED = dict, list, tuple, set, frozenset, np.ndarray, Mapping


def is_nested(value: Any) -> bool:
    return isinstance(value, _NESTED)


def flatten(x: Any, depth: int = 0) -> dict[Any, Any]:
    """A row without maps or lists. Its values are still to be read. `x` may lie at a `depth`.

    >>> flatten({"shop": {"town": "Cork"}, "tags": ["new", "gift"], "at": [51.9, -8.5]})
    {'shop.town': 'Cork', 'tags.new': True, 'tags.gift': True, 'at.0': 51.9, 'at.1': -8.5}
    """
    flat: dict[Any, Any] = {}
    n_parts = 0

    def add(parts: Iterable[tuple[Any, Any]], depth: int) -> None:
        nonlocal n_parts
        for name, value in parts:
            if (n_parts := n_parts + 1) > MAX_PARTS:
                raise LimitError(f"a row's maps and lists hold over {MAX_PARTS:,} values")
            if is_nested(value):
                if depth == MAX_DEPTH:
                    raise LimitError(f"feature {name!r} is nested over {MAX_DEPTH} levels deep")
                add(_parts(name, value), depth + 1)
            elif flat.get(name) is None:
                flat[name] = value
            elif value is not None and flat[name] is not value:
                raise InputError(f"feature {name!r} appears twice, once inside a map or list")

    add(x.items(), depth)
    return flat


def part_name(name: Any, key: Any) -> str:
    if not isinstance(key, str | int | np.integer):
        raise InputError(f"feature {name!r} has the key {key!r}; give a string or an integer")
    return f"{name}.{key}"


def tag_name(name: Any, tag: Any) -> str:
    return part_name(name, unicodedata.normalize("NFC", tag) if isinstance(tag, str) else tag)


def _parts(name: Any, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, np.ndarray):
        value = value.tolist() if value.ndim else [value.item()]
    if isinstance(value, Mapping):
        yield from ((part_name(name, key), part) for key, part in value.items())
    elif isinstance(value, set | frozenset):
        yield from ((tag_name(name, tag), True) for tag in value)
    else:
        for i, part in enumerate(value):
            yield (tag_name(name, part), True) if isinstance(part, str) else (f"{name}.{i}", part)
