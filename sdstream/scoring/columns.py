"""Columns of probabilities, matched by their class."""

from collections.abc import Sequence

import numpy as np

from sdstream.inputs.batches import Floats
from sdstream.inputs.rows import Label


def aligned(proba: Floats, classes: Sequence[Label], wanted: Sequence[Label]) -> Floats:
    """`proba`, whose columns are `classes`, with a column for each class in `wanted` instead.

    >>> aligned(np.array([[0.7, 0.3]]), ["a", "c"], ["c", "b", "a"]).tolist()
    [[0.3, 0.0, 0.7]]
    """
    if classes is wanted or list(classes) == list(wanted):
        return proba
    column = {label: j for j, label in enumerate(classes)}
    with_zeros = np.hstack([proba, np.zeros((len(proba), 1))])
    return with_zeros[:, [column.get(label, -1) for label in wanted]]
