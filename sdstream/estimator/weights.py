"""Weights are relative: a stream weighted 1e-6 throughout is learned like one weighted 1."""

from typing import Any

import numpy as np

from sdstream.inputs.batches import Floats
from sdstream.native.jit import kernel
from sdstream.persistence.modelfile import expect, expect_array

WINDOW = 1_024
CAP = 100.0
FLOOR = 1e-12  # keeps products of weights within float32


class Weights:
    """Divides each weight by the mean of the last 1,024 without their largest, up to 100."""

    def __init__(self) -> None:
        self.history: Floats | None = None  # not kept while every weight has been 1

    def relative(self, weights: Floats | None, n_rows: int, rows_learned: int) -> Floats:
        out = np.ones(n_rows) if weights is None else np.array(weights, np.float64)
        if self.history is None:
            if weights is None or (weights == 1).all():
                return out
            self.history = np.ones(WINDOW)
        scale(out, self.history, rows_learned)
        return out

    def join(self, parts: list[tuple["Weights", int]]) -> None:
        """Go on at the scale of these weights, each given with its number of rows."""
        recent = [
            np.ones(1) if part.history is None else part.history[:rows] for part, rows in parts
        ]
        if any(part.history is not None for part, _ in parts):
            mixed = np.stack([np.resize(weights, WINDOW) for weights in recent], axis=1)
            self.history = mixed.ravel()[:WINDOW].copy()

    def restore(self, history: Any) -> None:
        if history is not None:
            self.history = expect_array(history, np.float64, (WINDOW,), "the weights")
            expect(np.isfinite(self.history).all() and self.history.min() > 0, "the weights")


@kernel
def scale(weights: Floats, history: Floats, seen: int) -> None:
    for i in range(len(weights)):
        history[(seen + i) % WINDOW] = weight = weights[i]
        n = min(seen + i + 1, WINDOW)
        largest, rest = history[0], 0.0
        share = 1 / max(n - 1, 1)
        for j in range(1, n):
            rest += min(history[j], largest) * share
            largest = max(history[j], largest)
        weights[i] = min(max(weight / rest, FLOOR), CAP) if rest > 0 else 1.0


@kernel
def balance(proba: Floats, totals: Floats, classes: Any, weights: Floats) -> None:
    """Turn probabilities into those of equally frequent classes. Labelled rows add to `totals`."""
    for i in range(max(len(proba), len(classes))):
        if i < len(proba):
            total = 0.0
            for c in range(len(totals)):
                proba[i, c] /= totals[c] + 1
                total += proba[i, c]
            for c in range(len(totals) if total > 0 else 0):
                proba[i, c] /= total
        if i < len(classes):
            totals[classes[i]] += weights[i]
