"""The k-nearest-neighbour rule, with Royall's weighted votes."""

import functools
from collections.abc import Sequence

import numpy as np

from sdstream.devroye.nearest import ROOT_FACTORS, check_k, elect_nearest, how_many, vote_by_order
from sdstream.devroye.neighbours import EuclideanRule
from sdstream.devroye.rule import MAX_ROWS
from sdstream.errors import InputError
from sdstream.estimator.settings import one_of, real
from sdstream.inputs.batches import Floats
from sdstream.inputs.rows import Name


class KNNClassifier(EuclideanRule):
    """The k nearest stored rows vote (Fix and Hodges 1951, Royall 1966, Stone 1977).

    Rows at the same distance share the votes of the places that they fill.

    Parameters
    ----------
    k
        How many rows vote. By default it grows as the root of the number of rows held, times a
        factor that the model chooses by trial on the stream.
    votes
        The say of the ith nearest row: `"equal"`, `"linear"` (k + 1 - i), `"harmonic"` (1 / i),
        or a list of numbers that never rise, whose length is then k.
    scale
        Put every column on one scale. Without it, numbers are used as they are, in float32.
    max_rows
        The oldest rows give way past this many. A cap ends the guarantee of reaching the Bayes
        error; `None` removes the cap.
    balanced
        Answer as if all classes were equally frequent.
    categorical
        Features whose numbers are only codes.
    time
        The column that holds each event's time, which is then no feature.

    Examples
    --------
    >>> model = KNNClassifier(k=2, votes="linear")
    >>> for size, kind in [(1, "small"), (2, "small"), (40, "large"), (50, "large")]:
    ...     model.learn_one({"size": size}, kind)
    >>> model.predict_one({"size": 44})
    'large'
    >>> [(n.x, round(n.share, 2)) for n in model.neighbours({"size": 44})]
    [({'size': 40.0}, 0.67), ({'size': 50.0}, 0.33)]
    """

    kind = "knn"

    def __init__(
        self,
        k: int | None = None,
        votes: str | Sequence[float] = "equal",
        scale: bool = True,
        max_rows: int | None = MAX_ROWS,
        balanced: bool = False,
        categorical: Sequence[Name] = (),
        time: Name | None = None,
    ) -> None:
        self.k = check_k(k)
        self.votes = _check_votes(votes)
        self._k = self.k if isinstance(self.votes, str) else len(self.votes)
        if self.k not in (None, self._k):
            raise InputError(f"k is {k}, but there are {self._k} votes")
        super().__init__(
            (1.0,) if self._k else ROOT_FACTORS, scale, max_rows, balanced, categorical, time
        )

    def _elect(self, query: int, smoothing: float) -> None:
        k = how_many(self._k, smoothing, self._points.held)
        elect_nearest(self._space.address, query, k)
        if self.votes != "equal":
            vote_by_order(self._space.address, _running_sums(self.votes, k))

    @classmethod
    def warm_up(cls) -> None:
        super().warm_up()
        model = cls(votes="linear")
        model.learn_one({}, 0)
        model.predict_one({})


def _check_votes(votes: object) -> str | tuple[float, ...]:
    if not isinstance(votes, list | tuple | np.ndarray):
        return one_of("votes", votes, ("equal", "linear", "harmonic"))
    listed = tuple(real("a vote", vote, 0, 1e100) for vote in votes)
    if not listed or not listed[0] or list(listed) != sorted(listed, reverse=True):
        raise InputError("a list of votes must start above 0 and never rise")
    return listed


@functools.lru_cache(maxsize=64)
def _running_sums(votes: str | tuple[float, ...], k: int) -> Floats:
    places = np.arange(1.0, k + 1)
    if isinstance(votes, str):
        return np.cumulative_sum(
            places[::-1] if votes == "linear" else 1 / places, include_initial=True
        )
    return np.cumulative_sum(np.array(votes[:k]) / votes[0], include_initial=True)
