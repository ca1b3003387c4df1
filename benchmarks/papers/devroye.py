"""Each of Devroye's rules, with default settings, closing in on the Bayes error."""

import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import sdstream
from benchmarks.pages import markdown_table
from benchmarks.papers.common import paragraphs, shown, verdict
from tests.problems import BAYES_PROBLEMS, Sample

RULES = (
    "sequential-nn",
    "registered-nn",
    "knn",
    "rank-knn",
    "kernel",
    "recursive-kernel",
    "partition",
)
SIZES = (32, 160, 800, 4_000, 20_000)


def _excesses(kind: str, sample: Sample, fresh: Sample) -> list[float]:
    settings = {"queries": fresh.X.to_dict("records")} if kind == "registered-nn" else {}
    model, found = sdstream.create(kind, **settings), []
    for start, stop in itertools.pairwise((0, *SIZES)):
        model.learn_many(sample.X[start:stop], sample.y[start:stop])
        found.append(fresh.excess(model.predict_many(fresh.X)))
    return found


def convergence(folder: Path) -> str:
    figure = Figure((9, 6), layout="constrained")
    bayes, finals, worst = [], {kind: [] for kind in RULES}, 0.0
    for axes, (name, problem) in zip(
        figure.subplots(2, 2).flat, BAYES_PROBLEMS.items(), strict=True
    ):
        fresh, samples = problem(2_000, 10), [problem(SIZES[-1], seed) for seed in (11, 12, 13)]
        bayes.append(problem(1_000_000, 0).bayes_error)
        for kind in RULES:
            runs = np.array([_excesses(kind, sample, fresh) for sample in samples])
            axes.semilogx(SIZES, bayes[-1] + runs.mean(axis=0), "o-", ms=3, lw=1.2, label=kind)
            finals[kind].append(f"+{runs[:, -1].mean():.2f}")
            worst = max(worst, runs[:, -1].max())
        axes.axhline(bayes[-1], color="black", ls="--", lw=1, label="Bayes error")
        axes.set(title=name, xlabel="rows learned", ylabel="error, %")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    rows = [["Bayes error, %", *(f"{error:.2f}" for error in bayes)]]
    rows += [[f"`{kind}`", *excesses] for kind, excesses in finals.items()]
    return paragraphs(
        shown(figure, "bayes", "Each rule's error falls toward the Bayes error"),
        markdown_table(["Points above it at 20,000 rows", *BAYES_PROBLEMS], rows),
        verdict(worst < 2, f"every run within 2 points; the worst is {worst:.2f} above"),
    )
