"""Figures that need every row's score: a daily budget of reviews, and a rival system."""

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.batches import Floats
from sdstream.scoring.figures import Counts, Figures, log_losses, ranking, ratio

Flags = NDArray[np.bool_]

RESAMPLES = 1_000
STRETCHES = 100  # rows near in time err together, so whole stretches of them are resampled
RESAMPLED_LEVELS = 512
CONFIDENCE = 0.95
COMPARED = ("log_loss", "roc_auc", "average_precision")


def within_budget(
    risk: Floats, is_positive: Flags, periods: Counts, most: int, entities: Counts | None = None
) -> Figures:
    """What is caught by flagging the `most` riskiest rows of each period. Earlier rows win ties.

    With `entities`, those are flagged instead: each has the highest risk of its rows in the
    period, and is positive if any of them is.
    """
    order = np.lexsort((-risk, periods))
    periods, is_positive = periods[order], is_positive[order]
    if entities is not None:
        numbers = np.unique(entities, return_inverse=True)[1][order]
        keys = np.unique(periods, return_inverse=True)[1] * len(order) + numbers
        _, firsts, owners = np.unique(keys, return_index=True, return_inverse=True)
        is_positive = np.bincount(owners, is_positive)[firsts.argsort()] > 0
        periods = periods[np.sort(firsts)]
    found, starts, owners = np.unique(periods, return_index=True, return_inverse=True)
    is_flagged = np.arange(len(periods)) - starts[owners] < most
    counted = is_flagged, is_flagged & is_positive, is_positive
    sums = np.array([np.bincount(owners[which], minlength=len(found)) for which in counted])
    lines = zip(found.tolist(), sums.T.tolist(), strict=True)
    return _catch(*sums.sum(axis=1).tolist()) | {
        "periods": [{"start": period, **_catch(*counts)} for period, counts in lines]
    }


def _catch(flagged: int, caught: int, positives: int) -> Figures:
    return {
        "flagged": flagged,
        "caught": caught,
        "positives": positives,
        "precision": ratio(caught, flagged),
        "recall": ratio(caught, positives),
    }


def compared(ours: Floats, theirs: Floats, is_positive: Flags) -> Figures:
    """Two systems' scores on the same rows, with an interval for each difference.

    Each system gives two columns: the probabilities of the negative class and of the positive.
    """
    n_rows = len(is_positive)
    n_stretches = min(STRETCHES, n_rows)
    stretches = np.arange(n_rows) * n_stretches // n_rows
    draws = np.random.default_rng(0).multinomial(
        n_stretches, np.full(n_stretches, 1 / n_stretches), RESAMPLES
    )
    weights = np.vstack([np.ones(n_stretches), draws])  # the rows as they are come first
    (our_scores, our_resamples), (their_scores, their_resamples) = (
        _scores(proba, is_positive, stretches, weights) for proba in (ours, theirs)
    )
    figures: Figures = {"rows": n_rows}
    for key in COMPARED:
        our, their = our_scores[key], their_scores[key]
        line = {"model": our, "against": their, "difference": None, "low": None, "high": None}
        if our is not None:
            gaps = our_resamples[key] - their_resamples[key]
            tails = np.nanquantile(gaps[1:] - gaps[0], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
            low, high = (our - their + tails).tolist()
            line |= {"difference": our - their, "low": low, "high": high}
        figures[key] = line
    return figures


def _scores(
    proba: Floats, is_positive: Flags, stretches: Counts, weights: Floats
) -> tuple[Figures, dict[str, Floats]]:
    """The exact scores, and near ones for each line of `weights` of the stretches."""
    losses, safety = log_losses(np.where(is_positive, proba[:, 1], proba[:, 0])), -proba[:, 1]
    levels, ranks = np.unique(safety, return_inverse=True)
    misses, hits = np.bincount(2 * ranks + is_positive, minlength=2 * len(levels)).reshape(-1, 2).T
    exact = {"log_loss": float(losses.mean()), **ranking(hits, misses)}

    # A rank matters only among the positives' scores, and some hundreds of those tell enough.
    edges = levels[hits > 0]
    edges = edges[:: len(edges) // RESAMPLED_LEVELS + 1]
    ranks, width = (
        edges.searchsorted(safety) + edges.searchsorted(safety, "right"),
        2 * len(edges) + 1,
    )
    cells = (2 * stretches + is_positive) * width + ranks
    counts = np.bincount(cells, minlength=weights.shape[1] * 2 * width).reshape(-1, 2 * width)
    ranked = [ranking(line[width:], line[:width]) for line in weights @ counts]
    resamples = {key: np.array([line[key] for line in ranked], float) for key in COMPARED[1:]}
    mean_losses = weights @ np.bincount(stretches, losses) / (weights @ np.bincount(stretches))
    return exact, resamples | {"log_loss": mean_losses}
