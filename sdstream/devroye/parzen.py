"""The kernel rule: every stored row votes, the less the farther it is."""

from collections.abc import Sequence

import numpy as np

from sdstream.devroye.neighbours import EuclideanRule
from sdstream.devroye.points import held
from sdstream.devroye.rule import MAX_ROWS
from sdstream.devroye.space import Space, enlist
from sdstream.estimator.settings import real
from sdstream.inputs.rows import Name
from sdstream.native.jit import inline, kernel
from sdstream.native.state import opened

BANDWIDTHS = (1.6, 0.8, 0.4, 0.2, 0.1, 0.05)
FAINTEST = 20.0  # a vote below exp(-20) times the strongest is not counted


class KernelClassifier(EuclideanRule):
    """Parzen's rule: a row at distance r has a vote of `exp(-r² / 2h²)`.

    With n rows of d features, `h = bandwidth * n ** (-1 / (d + 4))`. Votes are taken relative to
    the strongest, so they do not underflow however many features there are.

    Parameters
    ----------
    bandwidth
        The factor in h. A scaled column spans about 1. By default the model chooses among six
        values by trial on the stream; with `scale=False`, give one in the units of your data.
    scale, max_rows, balanced, categorical, time
        As for `KNNClassifier`.

    Examples
    --------
    >>> model = KernelClassifier(bandwidth=1.0, scale=False)
    >>> model.learn_many([{"x": 0}, {"x": 2}], ["left", "right"])
    >>> round(model.predict_proba_one({"x": 0.5})["left"], 3)
    0.789
    """

    kind = "kernel"

    def __init__(
        self,
        bandwidth: float | None = None,
        scale: bool = True,
        max_rows: int | None = MAX_ROWS,
        balanced: bool = False,
        categorical: Sequence[Name] = (),
        time: Name | None = None,
    ) -> None:
        self.bandwidth = None if bandwidth is None else real("bandwidth", bandwidth, 1e-12, 1e12)
        smoothings = (self.bandwidth,) if self.bandwidth else BANDWIDTHS
        super().__init__(smoothings, scale, max_rows, balanced, categorical, time)

    def _elect(self, query: int, smoothing: float) -> None:
        h = smoothing * self._points.held ** (-1 / (self._space.n_features + 4))
        elect_by_kernel(self._space.address, query, 2 * h * h)


@inline
def _decay(t: float) -> float:
    """exp(-t) for t up to FAINTEST, to 1e-9. Unlike a call to `exp`, it vectorises."""
    x = t * (-1 / 32)
    y = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    for _ in range(5):
        y *= y
    return y


@kernel
def elect_by_kernel(address: int, query: int, spread: float) -> None:
    """Give each point a vote of exp(-distance / spread), relative to the nearest point's."""
    space = opened(Space, address)
    keys, distances = space.keys[query], space.distances[query]
    least = keys[0]
    for slot in range(held(space.points)):
        least = min(least, keys[slot])
    nearest = float(np.int32(least).view(np.float32))
    bound = np.float32(min(nearest + FAINTEST * spread, 1e38))
    space.n_voters = n = enlist(space, keys, int(bound.view(np.int32)))
    votes, voters, rate = space.votes, space.voters, 1 / spread
    for i in range(n):
        votes[i] = distances[np.uint32(voters[i])]
    for i in range(n):
        votes[i] = _decay(min((votes[i] - nearest) * rate, FAINTEST))
