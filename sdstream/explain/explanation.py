"""Why a model said what it said, as plain data that prints well. Nothing here needs numba."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from sdstream.explain.notebook import table_html
from sdstream.explain.values import shown as shown
from sdstream.inputs.rows import Label, Name

MOST_RULES = 10_000  # that may be asked for

_KEPT_COUNTS, _MOST_COUNTS = 32, 3  # classes that a rule has counts for, and prints
_BY_FEATURE = "The features that weigh most:"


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
    # Other views of the same score: the row's values that weigh most in all, and in nearby rows.
    features: dict[str, float] = field(default_factory=dict)
    nearby: dict[str, float] = field(default_factory=dict)

    @property
    def remainder(self) -> float:
        return math.fsum(self.rest.values())

    def to_dict(self) -> dict[str, Any]:
        rules = [rule.to_dict() for rule in self.rules]
        return vars(self) | {"rules": rules, "remainder": self.remainder}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        given: dict[str, Any] = {
            each.name: data[each.name] for each in fields(cls) if each.name in data
        }
        given["rules"] = [Rule.from_dict(rule) for rule in data["rules"]]
        return cls(**given)

    def __str__(self) -> str:
        sums = (f"{vote:+8.3f}  {name}" for name, vote in self._sums())
        features = [f"{share:+8.3f}  {fact}" for fact, share in self.features.items()]
        features = features and [_BY_FEATURE, *features]
        return "\n".join([self._title(), *map(str, self.rules), *sums, *features])

    def _repr_html_(self) -> str:
        rows = [(f"{r.vote:+.3f}", r.text + r._alike_text(), r._counts_text()) for r in self.rules]
        rows += [(f"{vote:+.3f}", name, "") for name, vote in self._sums()]
        html = table_html(self._title(), ("Vote", "Rule", "Recent rows"), rows)
        shares = [(f"{share:+.3f}", fact) for fact, share in self.features.items()]
        return html + (table_html(_BY_FEATURE, ("Share", "Value"), shares) if shares else "")

    def _title(self) -> str:
        if self.label is None:
            return "The model has learned nothing yet."
        if self.rival is None:
            return f"{shown(self.label)}: the only class that the model knows."
        return f"{shown(self.label)} ({self.probability:.1%}), rather than {shown(self.rival)}:"

    def _sums(self) -> list[tuple[str, float]]:
        alike = "; ".join(list(self.nearby)[:_MOST_COUNTS])
        names = {"nearby rows": f"nearby rows, chiefly by {alike}"} if alike else {}
        parts = [
            (names.get(name, name), vote) for name, vote in self.rest.items() if round(vote, 3)
        ]
        return [] if self.rival is None else [*parts, ("in all", self.score)]


def class_counts(labels: Sequence[Label], counts: Any) -> dict[Label, float]:
    """A rule's counts. Of very many classes, those that it holds most of."""
    kept = np.sort(np.argsort(-counts, kind="stable")[:_KEPT_COUNTS]).tolist()
    return {labels[c]: count for c, count in zip(kept, counts[kept].tolist(), strict=True)}


def heaviest(features: Sequence[Name], shares: Any, top: int) -> list[dict[Name, float]]:
    """For each row of `Answers.shares`, its largest shares by feature, the heaviest first."""
    order = (-abs(shares)).argsort(axis=1, kind="stable")[:, :top]
    rows = zip(order.tolist(), shares[np.arange(len(order))[:, None], order].tolist(), strict=True)
    return [{features[j]: share for j, share in zip(*row, strict=True) if share} for row in rows]
