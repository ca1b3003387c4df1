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


def category_cell(text: str) -> float:
    digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
    bits = TAG << TAG_SHIFT | digest >> (64 - TAG_SHIFT)
    return float(struct.unpack("d", struct.pack("q", bits))[0])


def are_categories(cells: NDArray[np.float64]) -> NDArray[np.bool_]:
    return np.asarray(cells.view(np.int64) >> TAG_SHIFT == TAG)
