"""Small generated streams for the tests."""

import numpy as np


def threshold(n, seed=0):
    """Rows whose class is whether `a` passes one half; `b` is noise."""
    numbers = np.random.default_rng(seed).random((n, 2)).tolist()
    return [{"a": a, "b": b} for a, b in numbers], [a > 0.5 for a, _ in numbers]


def restless(n, seed=0):
    """Numbers, categories and gaps, with features and classes that arrive late."""
    rng = np.random.default_rng(seed)
    rows, labels = [], []
    for i, (a, b, c, noise) in enumerate(rng.random((n, 4)).tolist()):
        row = {"a": a, "b": b, "time": float(i), "town": f"t{int(c * c * 40)}"}
        if noise < 0.1:
            row["b"] = None
        if i > n // 3:
            row["late", 1] = c + noise
        if i > 2 * n // 3 and noise > 0.7:
            row[7] = "on" if a > 0.3 else 2.5
        label = "high" if a + b > 1 + 0.2 * (noise - 0.5) else "low"
        rows.append(row)
        labels.append("new" if i > 0.8 * n and c > 0.9 else label)
    return rows, labels


def accuracy(predicted, labels):
    return np.mean([a == b for a, b in zip(predicted, labels, strict=True)])
