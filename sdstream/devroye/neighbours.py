"""Rules in which stored points vote by their distance, and how they choose their own smoothing."""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdstream.devroye.rule import PointRule
from sdstream.devroye.scale import MISMATCH, Scale, locate, place_all
from sdstream.devroye.scan import scan
from sdstream.devroye.space import GROUP, Space, settle, tally
from sdstream.estimator.settings import one_of, whole
from sdstream.explain.explanation import Rule
from sdstream.explain.values import feature_name
from sdstream.inputs.batches import Floats
from sdstream.inputs.rows import Label, Name, Row, read_row
from sdstream.persistence.modelfile import expect, expect_array

TRIAL_STRIDE = 16  # one row in this many of a common class tries out every smoothing
MOST_SHOWN = 8  # of a row's features, in an explanation
COMMON = 512  # rows of a class from which on it is common; a rare class's rows all count


@dataclass(frozen=True)
class Neighbour:
    """A stored row that took part in an answer."""

    row_number: int  # its place among the rows learned, from 0
    x: Row
    y: Label
    distance: float
    share: float  # of the whole vote


class NeighbourRule(PointRule):
    """A subclass says who votes (`_elect`) and how places are found (`_locate`).

    Each rule has one number that sets how much it smooths. Given several `smoothings`, it answers
    with the one that has had the least Brier score on rows that it had not yet learned.
    """

    def __init__(
        self,
        smoothings: tuple[float, ...],
        max_rows: int | None,
        balanced: bool,
        categorical: Sequence[Name],
        time: Name | None,
    ) -> None:
        super().__init__(max_rows, balanced, categorical, time)
        self._space = Space(points=self._points, mismatch=MISMATCH)
        self._smoothings = smoothings
        self._smoothing = smoothings[0]
        self._losses = np.zeros(len(smoothings))
        self._class_rows: list[int] = []

    @abc.abstractmethod
    def _locate(self, cells: Floats) -> None:
        """Make these rows, at most GROUP, the space's queries."""

    @abc.abstractmethod
    def _elect(self, query: int, smoothing: float) -> None:
        """From a query's distances, which must stay as they are, fill in the space's voters."""

    @abc.abstractmethod
    def _place_all(self) -> None:
        """Find the place of every stored point."""

    def _measure(self, cells: Floats) -> None:
        self._locate(cells)
        scan(self._space, len(cells))

    def _distances(self) -> Floats:
        """From the first query to each slot, as shown to users."""
        return np.sqrt(self._space.distances[0, : self._points.held], dtype=np.float64)

    def neighbours(self, x: Any, top: int = 5) -> list[Neighbour]:
        """The stored rows with most say in the answer for `x`; of equals, the nearest first."""
        top = whole("top", top, 0, 2**62)
        with self._lock:
            self._columns.fill_row(read_row(x))
            return self._voters(top, range(len(self.classes))) if self.classes else []

    def _voters(self, top: int, classes: Sequence[int]) -> list[Neighbour]:
        self._measure(self._columns.row)
        self._elect(0, self._smoothing)
        space, points, texts = self._space, self._points, self._columns.texts()
        slots = space.voters[: space.n_voters]
        shares = space.votes[: space.n_voters] * points.weights[slots]
        shares /= shares.sum()
        distances = self._distances()[slots]
        order = np.lexsort((distances, -shares))
        order = order[np.isin(points.classes[slots[order]], classes)][:top]
        return [
            Neighbour(
                int(points.numbers[slots[i]]),
                self._decode(cells, texts),
                self._labels[points.classes[slots[i]]],
                float(distances[i]),
                float(shares[i]),
            )
            for i, cells in zip(order, points.rows(slots[order]), strict=True)
        ]

    def _reasons(self, best: int, rival: int, top: int) -> tuple[list[Rule], dict[str, float]]:
        rules = []
        for voter in self._voters(top, [best, rival]):
            cells = [f"{feature_name(k)} = {self._value_text(k, v)}" for k, v in voter.x.items()]
            text = ", ".join(cells[:MOST_SHOWN] + ["…"] * (len(cells) > MOST_SHOWN))
            vote = voter.share if voter.y == self._labels[best] else -voter.share
            rules.append(
                Rule(f"row {voter.row_number}: {text}", self._labels[best], {voter.y: 1.0}, vote)
            )
        return rules, {}

    def _predict(self, cells: Floats, out: Floats) -> None:
        for start in range(0, len(cells), GROUP):
            group = cells[start : start + GROUP]
            self._measure(group)
            for query in range(len(group)):
                self._elect(query, self._smoothing)
                tally(self._space.address, out, start + query)

    def _take(self, row: Floats, number: int, weight: float) -> None:
        if len(self._smoothings) > 1:
            self._class_rows[number] = count = self._class_rows[number] + 1
            stride = min(1 + count * TRIAL_STRIDE // COMMON, TRIAL_STRIDE)
            if count > 1 and count % stride == 0:
                self._try_smoothings(row, number, weight * stride)
        super()._take(row, number, weight)

    def _try_smoothings(self, row: Floats, number: int, weight: float) -> None:
        misses = np.empty((len(self._smoothings), len(self.classes)))
        self._measure(row)
        for i, smoothing in enumerate(self._smoothings):
            self._elect(0, smoothing)
            tally(self._space.address, misses, i)
        misses[:, number] -= 1
        self._losses *= math.exp(-weight / self._points.held)
        self._losses += weight * np.square(misses).sum(axis=1)
        self._smoothing = self._smoothings[self._losses.argmin()]

    def _add(self, row: Floats, number: int, weight: float) -> None:
        super()._add(row, number, weight)
        self._locate(row)
        settle(self._space.address)

    def _resize(self, rows: int) -> None:
        super()._resize(rows)
        self._space.follow()

    def _reshape(self, width: int, n_classes: int, renamed: list[int]) -> None:
        super()._reshape(width, n_classes, renamed)
        self._space.clear(renamed, len(self._columns.slots))
        self._class_rows += [0] * (n_classes - len(self._class_rows))

    def _renew(self) -> None:
        self._space = Space(points=self._points, mismatch=MISMATCH)
        super()._renew()
        self._place_all()

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"losses": self._losses, "class_rows": self._class_rows}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._losses = expect_array(state["losses"], np.float64, self._losses.shape, "the losses")
        self._smoothing = self._smoothings[self._losses.argmin()]
        self._class_rows = [whole("a class's rows", n, 0, 2**62) for n in state["class_rows"]]
        expect(len(self._class_rows) == len(self.classes), "the classes' rows")

    def _memory_bytes(self) -> int:
        space = self._space
        return super()._memory_bytes() + space.places.nbytes + space.distances.nbytes


class EuclideanRule(NeighbourRule):
    """A neighbour rule on Euclidean distance, after `sdstream.devroye.scale` unless told not to."""

    def __init__(
        self,
        smoothings: tuple[float, ...],
        scale: bool,
        max_rows: int | None,
        balanced: bool,
        categorical: Sequence[Name],
        time: Name | None,
    ) -> None:
        super().__init__(smoothings, max_rows, balanced, categorical, time)
        self.scale = one_of("scale", scale, (True, False))
        self._scale = Scale(is_identity=int(not scale))

    def _locate(self, cells: Floats) -> None:
        locate(self._space.address, self._scale.address, cells)

    def _review(self) -> None:
        if self.scale:
            self._scale.fit(self._points)
            place_all(self._space.address, self._scale.address)

    def _reshape(self, width: int, n_classes: int, renamed: list[int]) -> None:
        super()._reshape(width, n_classes, renamed)
        self._scale.resize(width, renamed)

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"scale": self._scale.arrays()}

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._scale.restore(state["scale"])
        self._place_all()

    def _renew(self) -> None:
        self._scale = Scale(is_identity=int(not self.scale))
        super()._renew()

    def _place_all(self) -> None:
        place_all(self._space.address, self._scale.address)
        self._space.recount()
