"""What a model says of many rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.examples import Votes
from sdstream.inputs.tables import Batch, Floats


class Answers(NamedTuple):
    """What a model says of some rows. The parts that were not asked for are None."""

    proba: Floats
    votes: Votes | None = None  # to be handed back as `Examples.votes`
    shares: Floats | None = None  # each feature's share of the answer's lead over its rival

    def rows(self, rows: slice) -> "Answers":
        return Answers(
            self.proba[rows],
            None if self.votes is None else self.votes[rows],
            None if self.shares is None else self.shares[rows],
        )


class Schedule(NamedTuple):
    """Rows to answer in the course of learning others."""

    batch: Batch
    arrived: NDArray[np.int64]  # for each, how many of the others are learned before it
    answers: Answers
