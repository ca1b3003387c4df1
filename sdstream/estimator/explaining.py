"""The frame of `explain_one` for the rules of the two papers."""

import abc
from typing import Any

import numpy as np

from sdstream.estimator.base import Estimator
from sdstream.estimator.settings import whole
from sdstream.explain.explanation import MOST_RULES, Explanation, Rule
from sdstream.inputs.batches import Floats


class Explaining(Estimator):
    @abc.abstractmethod
    def _reasons(self, best: int, rival: int, top: int) -> tuple[list[Rule], dict[str, float]]:
        """For `self._columns.row`: the rules that weigh most, and any named parts of the lead."""

    def _lead(self, proba: Floats, best: int, rival: int) -> float:
        return float(proba[best] - proba[rival])

    def explain_one(self, x: Any, top: int = 5) -> Explanation:
        """The `top` stored rows, boxes or rectangles that weigh most in the answer for `x`."""
        top = whole("top", top, 0, MOST_RULES)
        with self._lock:
            proba = np.array(self._answer(x))
            if len(proba) < 2:
                return Explanation(
                    next(iter(self.classes), None), len(proba) * 1.0, None, 0.0, [], {}
                )
            best, rival = sorted(self._order, key=lambda number: -proba[number])[:2]
            plain = np.array(self._predict_row())
            score, unbalanced = (self._lead(p, best, rival) for p in (proba, plain))
            rules, named = self._reasons(best, rival, top)
            others = unbalanced - sum(named.values()) - sum(rule.vote for rule in rules)
            rest = {"all other votes": others} | named
            if self.balanced:
                rest["balancing the classes"] = score - unbalanced
            label, other = self._labels[best], self._labels[rival]
            return Explanation(label, float(proba[best]), other, score, rules, rest)
