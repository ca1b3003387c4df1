"""Why a model said what it said, as plain data that prints well. Nothing here needs numba."""

import math
from dataclasses import dataclass
from typing import Any, Self

from sdstream.inputs.rows import Label, Name

MOST_RULES = 10_000  # that may be asked for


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
        frequent = sorted(self.counts.items(), key=lambda item: -item[1])[:3]
        counts = ", ".join(f"{shown(label)}: {n:,.1f}" for label, n in frequent if n >= 0.05)
        alike = f"  (and {self.rectangles - 1} like it)" if self.rectangles > 1 else ""
        return f"{self.vote:+8.3f}  {self.text}" + (f"  [{counts}]" if counts else "") + alike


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
        if self.label is None:
            return "The model has learned nothing yet."
        if self.rival is None:
            return f"{shown(self.label)}: the only class that the model knows."
        lines = [
            f"{shown(self.label)} ({self.probability:.1%}), rather than {shown(self.rival)}:",
            *map(str, self.rules),
            *(f"{vote:+8.3f}  {name}" for name, vote in self.rest.items() if abs(vote) >= 5e-4),
            f"{self.score:+8.3f}  in all",
        ]
        return "\n".join(lines)


def shown(value: Name | Label) -> str:
    """A user's name, category or label, quoted where it could be misread or control a terminal."""
    if isinstance(value, str) and value.isprintable() and value == value.strip() != "":
        return value if set(value).isdisjoint(",{}") else repr(value)
    return repr(value)
