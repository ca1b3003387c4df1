"""Random numbers whose state is one word of the model's own, so it is saved with the model."""

import secrets

import numpy as np

from sdstream.errors import InputError
from sdstream.native.jit import inline
from sdstream.native.state import U64


def check_seed(seed: int | None) -> int | None:
    if seed is None or (isinstance(seed, int | np.integer) and -(2**63) <= seed < 2**64):
        return seed
    raise InputError(f"seed must be None or a 64-bit integer, not {seed!r}")


def seeded(seed: int | None) -> U64:
    return np.array([secrets.randbits(64) if seed is None else int(seed) % 2**64], np.uint64)


@inline
def bits(rng: U64) -> np.uint64:
    """SplitMix64 (Steele, Lea and Flood, 2014)."""
    rng[0] += np.uint64(0x9E3779B97F4A7C15)
    return scrambled(rng[0])


@inline
def scrambled(z: np.uint64) -> np.uint64:
    """SplitMix64's last step, which also serves as a hash."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.uint64(z ^ (z >> np.uint64(31)))


@inline
def below(rng: U64, n: int) -> int:
    """An integer from 0 to n - 1, for n below 2**31."""
    return int(np.int64(bits(rng) >> np.uint64(32)) * n >> 32)


@inline
def uniform(rng: U64) -> float:
    return float(np.int64(bits(rng) >> np.uint64(11)) * 2.0**-53)


@inline
def part(word: np.uint64, k: int, n: int) -> int:
    """An integer below n from the k-th quarter of a word of `bits`, for n below 2**14."""
    return int((np.int64(word >> np.uint64(16 * k)) & 0xFFFF) * n >> 16)
