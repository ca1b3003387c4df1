"""exp, log and softmax on float32 vectors, good to about six digits."""

from typing import Any

import numpy as np

from sdstream.native.jit import inline, tight
from sdstream.native.state import F32
from sdstream.native.vectors import (
    convert,
    largest,
    load,
    maximum,
    positions,
    store,
    total,
    view,
    where_less,
    zeros,
)

LANES = 8
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits


def padded(n: int, lanes: int = LANES) -> int:
    return -(-n // lanes) * lanes


@inline
def exp(x: Any) -> Any:
    """For x up to 0; below -60 it stays at exp(-60)."""
    power = maximum(x, -60.0) * 1.442695041
    shifted = power + _ROUNDER
    f = power - (shifted - _ROUNDER)
    f2 = f * f
    low = (1.0 + f * 0.6931472) + f2 * (0.2402211 + f * 0.05550327)
    fraction = low + f2 * f2 * (0.009676037 + f * 0.001340043)
    return view(view(fraction, np.int32) + (view(shifted, np.int32) << 23), np.float32)


@inline
def log(x: Any) -> Any:
    """For positive x."""
    bits = view(x, np.int32) + (0x3F800000 - 0x3F3504F3)
    power = convert((bits >> 23) - 127, np.float32)
    m = view((bits & 0x007FFFFF) + 0x3F3504F3, np.float32)  # from sqrt(1/2) to sqrt(2)
    t = (m - 1.0) / (m + 1.0)
    t2 = t * t
    return power * 0.6931472 + t * (2.0 + t2 * (0.6666357 + t2 * 0.4086))


@inline
def leading(vector: Any, n: int, rest: float) -> Any:
    """The first n lanes, with `rest` in the others."""
    return where_less(positions(np.float32, LANES), n, vector, rest)


@tight
def softmax(scores: F32, start: int, n: int, out: F32) -> None:
    """Of the n scores from `start`. `out` is filled with zeros up to a whole vector."""
    top = zeros(np.float32, LANES) - 1e30
    for c in range(0, n, LANES):
        top = maximum(top, leading(load(scores, start + c, LANES), n - c, -1e30))
    peak, mass = largest(top), zeros(np.float32, LANES)
    for c in range(0, n, LANES):
        odds = leading(exp(load(scores, start + c, LANES) - peak), n - c, 0.0)
        store(out, c, odds)
        mass += odds
    scale = np.float32(1) / total(mass)
    for c in range(0, n, LANES):
        store(out, c, load(out, c, LANES) * scale)
