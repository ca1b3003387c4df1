"""Generated problems whose best possible error is known."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray


@dataclass(frozen=True)
class Sample:
    X: pd.DataFrame
    y: NDArray[np.int64]
    truth: NDArray[np.float64]  # each class's true probability at each row

    def excess(self, answers: Any) -> float:
        """Points of expected error above the Bayes rule's on these rows, free of label noise."""
        chosen = self.truth[np.arange(len(self.y)), np.asarray(answers, int)]
        return float(100 * (self.truth.max(axis=1) - chosen).mean())

    @property
    def bayes_error(self) -> float:
        return float(100 * (1 - self.truth.max(axis=1)).mean())


def _labelled(rng: np.random.Generator, columns: dict[str, Any], truth: Any) -> Sample:
    if truth.ndim == 1:
        truth = np.column_stack([1 - truth, truth])
    y = (rng.random((len(truth), 1)) > truth.cumsum(axis=1)[:, :-1]).sum(axis=1)
    return Sample(pd.DataFrame(columns), y, truth)


def gaussians(n: int, seed: int) -> Sample:
    """Kleinberg's: centres at (80, 80) and (120, 120), and a standard deviation of 20."""
    rng = np.random.default_rng(seed)
    x, y = rng.normal(80 + 40 * rng.integers(2, size=n), 20, (2, n))
    return _labelled(rng, {"x": x, "y": y}, 1 / (1 + np.exp((200 - x - y) / 10)))


def badly_scaled(n: int, seed: int) -> Sample:
    """Signal in a tiny column and a heavy-tailed one, beside epoch milliseconds that hold none."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, n))
    columns = {"tiny": a * 1e-30, "heavy": np.exp(5 * b), "time": 1.7e12 + np.round(1e3 * c)}
    return _labelled(rng, columns, 1 / (1 + np.exp(-3 * (a + b))))


def discrete(n: int, seed: int) -> Sample:
    """Only 60 distinct rows, so that nearly every distance is a tie."""
    rng = np.random.default_rng(seed)
    count, flag, colour = (rng.integers(k, size=n) for k in (10, 2, 3))
    columns = {"count": count, "flag": flag, "colour": np.array(["red", "green", "blue"])[colour]}
    return _labelled(rng, columns, np.where((count // 2 + flag + colour) % 2, 0.8, 0.25))


def mixed(n: int, seed: int) -> Sample:
    """Three classes, from a category and two numbers, one of which is often missing."""
    rng = np.random.default_rng(seed)
    shop, amount, hour = rng.integers(3, size=n), rng.lognormal(4, 1, n), rng.uniform(0, 24, n)
    hour[rng.random(n) < 0.2] = np.nan
    likeliest = (shop + (amount > 60) + (hour > 16)) % 3
    columns = {"shop": np.array(["web", "app", "till"])[shop], "amount": amount, "hour": hour}
    return _labelled(rng, columns, 0.1 + 0.7 * np.eye(3)[likeliest])


def picture(side: int = 128) -> Sample:
    """Every pixel of a picture with three classes: a ring with a dot, a wave, and the ground."""
    x, y = (axis.ravel() / side for axis in np.mgrid[:side, :side])
    radius = np.hypot(x - 0.36, y - 0.64)
    classes = np.where(y < 0.22 + 0.3 * x**2 + 0.08 * np.sin(9 * x), 2, 0)
    classes[radius < 0.27] = 1
    classes[radius < 0.11] = 2
    return Sample(pd.DataFrame({"x": x, "y": y}), classes, np.eye(3)[classes])


BAYES_PROBLEMS = {
    "two Gaussians": gaussians,
    "badly scaled": badly_scaled,
    "discrete": discrete,
    "mixed, with missing": mixed,
}
