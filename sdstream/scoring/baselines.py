"""What a classifier has to beat."""

from dataclasses import dataclass, field

import numpy as np

from sdstream.scoring.figures import NO_ANSWER, Counts, Integers, padded


@dataclass
class Baselines:
    """Two classifiers that ignore the features: the commonest label so far, and the last."""

    counts: list[int] = field(default_factory=list)
    majority: int = NO_ANSWER
    last: int = NO_ANSWER

    def learn(self, truth: Integers) -> Counts:
        """Learn n labels; return both guesses after 0, 1, ... n of them, shape (2, n + 1)."""
        n = len(truth)
        added = np.bincount(truth, minlength=len(self.counts))
        before = padded(np.array(self.counts, np.int64), added.shape)
        # Sorting by class turns "how often has this row's class come so far" into a position.
        order = np.argsort(truth.astype(np.min_scalar_type(len(added))), kind="stable")
        so_far = np.empty(n + 1, np.int64)
        so_far[0] = before.max(initial=0)
        so_far[1:][order] = np.arange(1, n + 1) + np.repeat(before + added - added.cumsum(), added)
        records = np.flatnonzero(np.diff(np.maximum.accumulate(so_far), prepend=-1))

        guesses = np.empty((2, n + 1), np.int64)
        guesses[:, 0] = self.majority, self.last
        guesses[:, 1:] = truth
        guesses[0] = np.repeat(guesses[0, records], np.diff(records, append=n + 1))
        self.counts = (before + added).tolist()
        self.majority, self.last = guesses[:, -1].tolist()
        return guesses
