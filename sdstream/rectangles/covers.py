"""Which rectangles cover which rows, for looking at a model from outside."""

import numpy as np
from numpy.typing import NDArray

from sdstream.native.state import F64x2, U64x2
from sdstream.rectangles.bins import Bins, bin_rows, binned_rows


def cover_words(bins: Bins, index: U64x2, cells: F64x2) -> U64x2:
    """For each row, a bit for every slot whose rectangle covers it."""
    rows = binned_rows(*cells.shape)
    bin_rows(bins.address, cells, rows)
    rejected = np.tile(index[-1], (len(cells), 1))
    for lines in (rows[: len(cells)] + bins.first[:-1]).T:
        rejected |= index[lines]
    return ~rejected


def unpacked(words: U64x2) -> NDArray[np.uint8]:
    """The paper's χ: a 1 or a 0 for each row and slot."""
    return np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
