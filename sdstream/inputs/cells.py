"""A cell is a float64 that holds a number, a category or nothing.

A category is a NaN that carries a tag and 49 bits of its text's hash. Any other NaN is a missing
value. So kernels see one array type, and need no vocabulary to tell categories apart.
"""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

TAG_SHIFT = 49
TAG = 0x7FFA_0000_0000_0000 >> TAG_SHIFT  # unlike the NaNs that processors make
_LONGEST_CATEGORY, _KEPT_START = 256, 200  # characters


def shortened(text: str) -> str:
    """What a model remembers of a category's text. A long one is its start and a digest."""
    if len(text) <= _LONGEST_CATEGORY:
        return text
    return f"{text[:_KEPT_START]}…{_digest(text).hex()}"


def category_cell(text: str) -> float:
    bits = TAG << TAG_SHIFT | int.from_bytes(_digest(shortened(text))) >> (64 - TAG_SHIFT)
    return float(struct.unpack("d", struct.pack("q", bits))[0])


def category_cells(texts: list[str]) -> NDArray[np.float64]:
    digests = np.frombuffer(b"".join(map(_digest, map(shortened, texts))), ">u8")
    return np.asarray(digests >> (64 - TAG_SHIFT) | TAG << TAG_SHIFT, np.uint64).view(np.float64)


def are_categories(cells: NDArray[np.float64]) -> NDArray[np.bool_]:
    return np.asarray(cells.view(np.int64) >> TAG_SHIFT == TAG)


def are_present(cells: NDArray[np.float64]) -> NDArray[np.bool_]:
    return np.asarray((cells == cells) | are_categories(cells))


def are_among(cells: NDArray[np.float64], wanted: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Which cells hold one of these numbers or categories."""
    codes = wanted[are_categories(wanted)].view(np.int64)
    return np.isin(cells, wanted[wanted == wanted]) | np.isin(cells.view(np.int64), codes)


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=8).digest()
