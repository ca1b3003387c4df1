"""Checks for an estimator's settings, which may come from a command line, the wire or a file."""

import numbers
from typing import Any, TypeVar

from sdstream.errors import InputError

T = TypeVar("T")


def whole(name: str, value: Any, low: int, high: int) -> int:
    if (
        isinstance(value, numbers.Integral)
        and not isinstance(value, bool)
        and low <= int(value) <= high
    ):
        return int(value)
    raise InputError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}")


def real(name: str, value: Any, low: float, high: float) -> float:
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and low <= float(value) <= high
    ):
        return float(value)
    raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")


def one_of(name: str, value: Any, choices: tuple[T, ...]) -> T:
    for choice in choices:
        if isinstance(value, type(choice)) and value == choice:
            return choice
    raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
