"""Why a model said what it said, as plain data that prints well. Nothing here needs numba."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from sdstream.explain.notebook import table_html
from sdstream.explain.values import shown as shown
from sdstream.inputs.rows import Label, Name

MOST_RULES = 10_000  # that may be asked for

_MOST_COUNTS = 3  # classes printed beside a rule


@dataclass(frozen=True)
class Rule:
    """A readable condition, the rows that met it, and its vote for a class."""

    text: str
    label: Label
    counts: dict[Label, float]  # recent rows of each class, the older ones counting less
    vote: float
    rectangles: int = 1  # on the same features as the one in `text`, whose votes are summed

    def to_dict(self) -> dict[str, Any]:
        counts = {"classes": list(self.counts), "counts": list(self.counts.values())}
        return vars(self) | counts

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        counts = dict(zip(data["classes"], data["counts"], strict=True))
        return cls(data["text"], data["label"], counts, data["vote"], data["rectangles"])

    def __str__(self) -> str:
        counts = self._counts_text()
        return f"{self.vote:+8.3f}  {self.text}" + (counts and f"  [{counts}]") + self._alike_text()

    def _counts_text(self) -> str:
        frequent = sorted(self.counts.items(), key=lambda item: -item[1])[:_MOST_COUNTS]
        return ", ".join(f"{shown(label)}: {n:,.1f}" for label, n in frequent if round(n, 1))

    def _alike_text(self) -> str:
        return f"  (and {self.rectangles - 1} like it)" if self.rectangles > 1 else ""


@dataclass(frozen=True)
class Explanation:
    """How `label` came to beat `rival`, the next likeliest class.

    The votes of the `rules` and the `remainder` add up to `score`. For `SDClassifier` that is
    log(p(label) / p(rival)).
    """

    label: Label | None
    probability: float
    rival: Label | None
    score: float
    rules: list[Rule]
    rest: dict[str, float]  # the parts of the remainder, by name

    @property
    def remainder(self) -> float:
        return math.fsum(self.rest.values())

    def to_dict(self) -> dict[str, Any]:
        rules = [rule.to_dict() for rule in self.rules]
        return vars(self) | {"rules": rules, "remainder": self.remainder}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        fields = {name: data[name] for name in ("label", "probability", "rival", "score", "rest")}
        return cls(**fields, rules=[Rule.from_dict(rule) for rule in data["rules"]])

    def __str__(self) -> str:
        sums = (f"{vote:+8.3f}  {name}" for name, vote in self._sums())
        return "\n".join([self._title(), *map(str, self.rules), *sums])

    def _repr_html_(self) -> str:
        rows = [(f"{r.vote:+.3f}", r.text + r._alike_text(), r._counts_text()) for r in self.rules]
        rows += [(f"{vote:+.3f}", name, "") for name, vote in self._sums()]
        return table_html(self._title(), ("Vote", "Rule", "Recent rows"), rows)

    def _title(self) -> str:
        if self.label is None:
            return "The model has learned nothing yet."
        if self.rival is None:
            return f"{shown(self.label)}: the only class that the model knows."
        return f"{shown(self.label)} ({self.probability:.1%}), rather than {shown(self.rival)}:"

    def _sums(self) -> list[tuple[str, float]]:
        parts = [(name, vote) for name, vote in self.rest.items() if round(vote, 3)]
        return [] if self.rival is None else [*parts, ("in all", self.score)]


def heaviest(features: Sequence[Name], shares: Any, top: int) -> list[dict[Name, float]]:
    """For each row of `Answers.shares`, its largest shares by feature, the heaviest first."""
    order = np.argsort(-abs(shares), axis=1, kind="stable")[:, :top]
    rows = zip(order.tolist(), np.take_along_axis(shares, order, 1).tolist(), strict=True)
    return [{features[j]: share for j, share in zip(*row, strict=True) if share} for row in rows]
