"""Brings scores that an earlier release saved up to today's version."""

from typing import Any

import numpy as np

from sdstream.errors import ModelFileError
from sdstream.scoring import figures
from sdstream.scoring.figures import CALIBRATION_BINS, MAX_LOG_ODDS, ODDS_BINS, THRESHOLDS
from sdstream.scoring.windows import OUTCOME

State = dict[str, Any]


def _from_version_1(state: State) -> State:
    """Version 1 ranked unanswered rows at even odds, and kept no thresholds and no days."""
    n_classes, n_rows = len(state["classes"]), state["rows"]
    old = {name: np.frombuffer(data, "<i8").copy() for name, data in state["counts"].items()}
    unanswered = old["confusion"].reshape(n_classes, n_classes + 1)[:2, :1].ravel()
    odds = figures.padded(old["odds"].reshape(-1, ODDS_BINS), (2, ODDS_BINS))
    if n_classes <= 2:
        odds[:n_classes, ODDS_BINS // 2] -= unanswered

    # Each row's threshold is taken from the bin that it was counted in.
    thresholds = np.zeros((3, 2, len(THRESHOLDS)), np.int64)
    second = 1 / (1 + np.exp((1 - (np.arange(ODDS_BINS) + 0.5) * 2 / ODDS_BINS) * MAX_LOG_ODDS))
    by_tenth = old["calibration"].reshape(3, n_classes, CALIBRATION_BINS).sum(axis=1)[:2]
    for table, probability, counts in (
        (thresholds[0], 1 - second, [odds.sum(axis=0), odds[0]]),
        (thresholds[1], second, [odds.sum(axis=0), odds[1]]),
        (thresholds[2], np.arange(CALIBRATION_BINS) / CALIBRATION_BINS, by_tenth),
    ):
        np.add.at(table.T, figures.threshold_bins(probability), np.transpose(counts))

    # The ring knew whether an answer was right, but not its classes: these are below zero.
    ring = old["recent"].reshape(3, -1)
    right, answered, loss = np.roll(ring, -n_rows, axis=1)
    recent = np.zeros(len(loss), OUTCOME)
    recent["truth"], recent["answer"], recent["loss"] = -2, np.where(right, -2, -3), loss
    counts = {
        "odds": odds,
        "thresholds": thresholds,
        "loss": np.array([state["loss"]]),
        "baselines": np.append(old["baselines"], n_rows),
    }
    return {
        **state,
        "counts": {
            **state["counts"],
            **{name: array.astype("<i8").tobytes() for name, array in counts.items()},
        },
        "recent": recent[answered > 0].tobytes(),
        "days": [],
    }


MIGRATIONS = [_from_version_1]
VERSION = len(MIGRATIONS) + 1


def migrated(state: State) -> State:
    if state["version"] > VERSION:
        raise ModelFileError(f"scores of version {state['version']} need a newer sdstream")
    for migration in MIGRATIONS[state["version"] - 1 :]:
        state = migration(state)
    return state
