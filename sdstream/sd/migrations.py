"""From what earlier releases saved of an `SDClassifier` to what this one does."""

from typing import Any

import numpy as np

FIRST_SCORES = "latest rows", "recent rows", "all rows", "counts", "recent", "settled", "linear"


def from_first_release(state: dict[str, Any]) -> dict[str, Any]:
    """Each vote gets a part of its own. The habits of the labels are read from the ring."""
    if not (old := state["model"]):
        return state
    n, n_scores = len(state["classes"]), len(FIRST_SCORES)
    learner, job, mix, linear, ring = (old[k] for k in ("learner", "job", "mix", "linear", "ring"))
    votes, n_new = learner["votes"], job["n_new"]
    rows = np.arange(max(old["rows"] - len(ring["classes"]), ring["oldest"]), old["rows"])
    labels = ring["classes"][rows % len(ring["classes"])]
    new = {
        "learner": learner | {"n_corrections": 0, "n_refreshed": 0},
        "job": job | {"volatility": job["unrest"]},
        "core": {"centres": linear["centres"], "scales": linear["scales"]},
        "runs": dict.fromkeys(("previous", "label", "surprise", "length", "n_repeats", "due"), 0)
        | {"total": len(labels)},
        "tables": {
            "settled": job["settled"][:, :n],
            "new_slots": job["new_slots"][:n_new],
            "new_counts": job["new_counts"][:n_new],
            "offsets": mix["offsets"][:n],
            "evidence": mix["evidence"][:n],
            "counts": np.bincount(labels, minlength=n) * 1.0,
            "repeats": np.bincount(labels[1:][labels[1:] == labels[:-1]], minlength=n) * 1.0,
        },
        "votes": {
            "neighbours": _neighbours(old, state["settings"]["size"]),
            "rectangles": {
                "counts": votes[:, :n],
                "recent": votes[:, n : 2 * n],
                "settled": votes[:, 2 * n + 1 : 3 * n + 1],
                "gains": learner["gains"],
                "count_gains": learner["count_gains"],
                "penalty": 3.0,
                "spread": 1.0,
            },
            "linear": {"weights": linear["weights"][:, :n]},
        },
        "mix": {"delay": 0},
        "weights": {
            "scores": FIRST_SCORES,
            "weights": mix["weights"][:n_scores],
            "spread": mix["spread"][:n_scores, :n_scores],
        },
        "unknown": {
            "features": np.zeros(0, np.int32),
            "others": np.zeros(0, np.int32),
            "gaps": np.zeros((0, 2), np.int32),
            "donors": np.zeros((0, 0)),
            "weights": np.zeros(0),
        },
        "held": {"cells": np.zeros((0, state["columns"]["numbers"][0])), "rows": []},
    }
    # The new votes take up their columns at the next recut, so that comes with the next round.
    new["learner"]["next_recut"] = min(learner["next_recut"], max(learner["round_end"], 1))
    return state | {"model": old | new}


def _neighbours(old: dict[str, Any], size: str) -> dict[str, Any]:
    """The first release's window was the latest rows alone, in as many tiles as its bytes held."""
    window, ring = old["window"], old["ring"]
    n_axes, n_bytes = len(window["features"]), 524_288 if size == "large" else 131_072
    most = min(max(n_bytes // (64 * max(n_axes, 16)), 4), 256, max(len(ring["classes"]) // 64, 1))
    n_tiles = 1 << most.bit_length() - 1
    first_tile = max((old["rows"] - 1) // 64 + 1 - n_tiles, ring["oldest"] // 64)
    return {
        "features": window["features"],
        "places": window["places"],
        "stretches": np.ones(len(old["bins"]["sizes"])),
        "pending": np.ones(n_axes, np.float32),
        "first": 64 * first_tile,
        "tiles": np.minimum([4, 16, 256], n_tiles).astype(np.int32),
        "sharpnesses": np.array([4, 6, 13], np.int32),
        "floor": 0.1,
    }
