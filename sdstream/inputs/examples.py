"""Labelled rows, with everything that travels beside them."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.batches import Batch, Coded, Floats, read_batch, read_labels, read_weights
from sdstream.inputs.rows import Label

Votes: TypeAlias = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Examples:
    batch: Batch
    labels: Coded[Label]
    weights: Floats | None = None
    # What the model's votes said when each row was served (`Answers.votes`), or NaN if unknown.
    votes: Votes | None = None
    # For a row whose label is corrected, the label that it was learned with; otherwise no value.
    replaced: Coded[Label] | None = None
    # Whether the entities' history has already counted these rows and heard their labels.
    observed: bool = False

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, rows: slice) -> "Examples":
        return Examples(
            self.batch[rows],
            self.labels[rows],
            None if self.weights is None else self.weights[rows],
            None if self.votes is None else self.votes[rows],
            None if self.replaced is None else self.replaced[rows],
            self.observed,
        )


def read_examples(X: Any, y: Any, w: Any = None) -> Examples:
    batch = read_batch(X)
    return Examples(batch, read_labels(y, len(batch)), read_weights(w, len(batch)))
