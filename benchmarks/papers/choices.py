"""The defaults beside their neighbours, on training rows and generated problems only."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.pages import markdown_table
from benchmarks.papers.common import accuracy, paragraphs, split
from sdstream import KleinbergClassifier, SequentialNNClassifier
from tests.problems import BAYES_PROBLEMS

KLEINBERG: list[dict[str, Any]] = [
    {},
    {"combine": "mean"},
    {"combine": "least"},
    {"form": "U"},
    {"enrichment": 0.02},
    {"enrichment": 0.1},
    {"enrichment": 0.3},
    {"depth": 3},
    {"depth": 12},
    {"tries": 8},
    {"tries": 128},
]
SEQUENTIAL: list[dict[str, Any]] = [
    {},
    {"block_length": 1},
    {"block_length": 64},
    {"block_growth": 0.5, "weight_growth": 0.5},
    {"block_growth": 2},
    {"weight_growth": 0},
]


def _name(settings: dict[str, Any]) -> str:
    return ", ".join(f"`{name}={value!r}`" for name, value in settings.items()) or "defaults"


def _folds(settings: dict[str, Any], X: Any, y: Any) -> str:
    scores = []
    for k in range(5):
        out = np.arange(len(y)) % 5 == k
        model = KleinbergClassifier(seed=k, **settings).fit(X[~out], y[~out])
        scores.append(accuracy(model, X[out], y[out]))
    return f"{np.mean(scores):.1f}"


def _excess(settings: dict[str, Any], problem: Any) -> str:
    sample, fresh = problem(20_000, 3), problem(3_000, 98)
    model = SequentialNNClassifier(**settings)
    model.learn_many(sample.X, sample.y)
    return f"+{fresh.excess(model.predict_many(fresh.X)):.2f}"


def report(folder: Path) -> str:
    tables = [split(folder, name)[:2] for name in ("dna", "usps")]
    folds = [[_name(s), *(_folds(s, *table) for table in tables)] for s in KLEINBERG]
    blocks = [[_name(s), *(_excess(s, p) for p in BAYES_PROBLEMS.values())] for s in SEQUENTIAL]
    return paragraphs(
        markdown_table(["`KleinbergClassifier`, five-fold accuracy", "DNA", "USPS"], folds),
        markdown_table(["`SequentialNNClassifier`, points above Bayes", *BAYES_PROBLEMS], blocks),
    )
