"""Choose the pairs of columns whose values the sparse vote also takes together."""

import numpy as np
from numpy.typing import NDArray

from sdstream.native.state import I32x2
from sdstream.sd.core import Change, Core


def choose_crosses(
    old: I32x2, core: Core, change: Change, is_text: NDArray[np.bool_], most: int
) -> I32x2:
    bins, dense = core.bins, core.bins.dense
    n_categories = np.diff(bins.first) - bins.numbers - 2
    usable = dense[(n_categories[dense] > 1) & ~is_text[dense]]
    usable = usable[np.argsort(-change.relevance[usable], kind="stable")[:16]]
    a, b = (usable[side] for side in np.triu_indices(len(usable), 1))
    worth = change.relevance[a] * change.relevance[b]
    ranked = np.argsort(-worth, kind="stable")[:most]
    return np.column_stack([a, b]).astype(np.int32)[ranked]
