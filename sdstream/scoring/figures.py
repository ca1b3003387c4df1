"""Scores from tables of counts. The backtest and the daemon both get theirs here."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.batches import Floats

Integers: TypeAlias = NDArray[np.integer[Any]]
Counts: TypeAlias = NDArray[np.int64]
Figures: TypeAlias = dict[str, Any]

NO_ANSWER = -1
UNIT = 2**24  # losses and probabilities are summed as integers, in parts of this size
SMALLEST_PROBABILITY = 1e-15  # as in river's LogLoss
CALIBRATION_BINS = 10
ODDS_BINS = 2048  # of equal width in log odds, which keeps rare events apart
MAX_LOG_ODDS = 16.0
THRESHOLDS = (0.0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def padded(array: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """`array` cut or filled with zeros to `shape`."""
    if array.shape == shape:
        return array
    whole = np.zeros(shape, array.dtype)
    shared = tuple(slice(min(sizes)) for sizes in zip(array.shape, shape, strict=True))
    whole[shared] = array[shared]
    return whole


def fixed(values: Floats) -> Counts:
    return np.rint(values * UNIT).astype(np.int64)


def ratio(part: Any, whole: Any) -> float | None:
    return float(part / whole) if whole else None


def log_losses(given_to_truth: Floats) -> Floats:
    return -np.log(np.maximum(given_to_truth, SMALLEST_PROBABILITY))


def odds_bins(pair: Floats) -> Counts:
    """The bin of each row's log odds in favour of the second of two classes."""
    odds = (pair[:, 1] + SMALLEST_PROBABILITY) / (pair[:, 0] + SMALLEST_PROBABILITY)
    position = (np.log(odds) / MAX_LOG_ODDS + 1) * (ODDS_BINS / 2)
    bins: Counts = position.clip(0, ODDS_BINS - 1).astype(np.int64)
    return bins


def threshold_bins(probability: Floats) -> Counts:
    """The highest threshold that each reaches, at the precision that output files have."""
    edges = np.array(THRESHOLDS, np.float32)
    return edges.searchsorted(probability.astype(np.float32), "right") - 1


def ranking(hits: NDArray[Any], misses: NDArray[Any]) -> Figures:
    """Areas under the ROC and precision curves, from counts in order of falling score."""
    found, false = hits.cumsum(dtype=np.float64), misses.cumsum(dtype=np.float64)
    n_hits, n_misses = found[-1:].sum(), false[-1:].sum()
    return {
        "roc_auc": ratio((misses * (found - hits / 2)).sum(), n_hits * n_misses),
        "average_precision": ratio((hits * found / np.maximum(found + false, 1)).sum(), n_hits),
    }


def ranking_of_odds(odds: NDArray[Any], positive: int | None) -> Figures:
    """The same from the counts of two classes by `odds_bins`, if one of them is `positive`."""
    if positive is None:
        return dict.fromkeys(("positives", "roc_auc", "average_precision"))
    misses, hits = odds[:, ::-1] if positive else odds[::-1]
    return {"positives": int(hits.sum()), **ranking(hits, misses)}


def calibration(table: Counts) -> Figures:
    rows, happened, promised = table
    return {
        "calibration_error": ratio(np.abs(promised / UNIT - happened).sum(), rows.sum()),
        "calibration": [
            {"rows": n, "predicted": p / UNIT / n, "observed": h / n}
            for n, h, p in table.T.tolist()
            if n
        ],
    }


def flagging(table: Counts) -> list[Figures]:
    """What each threshold would flag, from the rows and the positives by `threshold_bins`."""
    (rows, positives), *above = _at_least(table)
    return [
        {
            "threshold": threshold,
            "flagged": flagged,
            "share": ratio(flagged, rows),
            "precision": ratio(caught, flagged),
            "recall": ratio(caught, positives),
        }
        for threshold, (flagged, caught) in zip(THRESHOLDS[1:], above, strict=True)
    ]


def deferring(table: Counts) -> list[Figures]:
    """The accuracy that remains if answers below each threshold are left to a person."""
    kept = _at_least(table)
    rows = kept[0][0]
    return [
        {
            "threshold": threshold,
            "deferred": rows - n,
            "share": ratio(rows - n, rows),
            "accuracy": ratio(right, n),
        }
        for threshold, (n, right) in zip(THRESHOLDS, kept, strict=True)
    ]


def _at_least(table: Counts) -> list[list[int]]:
    return table[:, ::-1].cumsum(axis=1)[:, ::-1].T.tolist()  # type: ignore[no-any-return]
