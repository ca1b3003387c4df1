"""Test-then-train: each row is predicted, and learned once its label would have arrived."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sdstream.inputs.batches import Coded, Floats
from sdstream.inputs.rows import Label
from sdstream.scoring.baselines import Baselines
from sdstream.scoring.figures import Counts
from sdstream.scoring.scores import Scoreboard
from sdstream_cli.files.datafile import Chunk

if TYPE_CHECKING:
    from sdstream.estimator.base import Estimator

CURVE_POINTS = 100


@dataclass(frozen=True)
class Delay:
    """How long a label takes: a number of rows, or of seconds if the chunks have times."""

    rows: int = 0
    seconds: float = 0.0


class Trial:
    """One model's run through a file of `n_rows` rows."""

    def __init__(self, name: str, model: "Estimator", delay: Delay, n_rows: int) -> None:
        self.name, self.model = name, model
        self.seconds = 0.0
        self._delay = delay
        self._board = Scoreboard()
        self._baselines = Baselines()
        self._classes: dict[Label, int] = {}  # in the order first seen, as in the model
        self._rows = 0
        self._curve = np.zeros((2, min(CURVE_POINTS, n_rows)))  # rows, and right answers
        self._n_rows = n_rows
        self._chunks: deque[tuple[Chunk, Counts]] = deque()
        self._due: Floats = np.empty(0)  # when each waiting row's label arrives
        self._waiting = self._lessons()

    def feed(self, chunk: Chunk) -> None:
        truth = self._number(chunk.labels)
        started = time.perf_counter()
        if self._delay == Delay():
            proba = self.model.learn_batch(chunk.table, chunk.labels, chunk.weights, predict=True)
            guesses = None
        else:
            proba, guesses = self._predict_ahead(chunk, truth)
        self.seconds += time.perf_counter() - started

        classes = list(self._classes)
        if self.model.classes != classes[: proba.shape[1]]:  # a class began with weight 0
            proba, given = np.zeros((len(chunk), len(classes))), proba
            proba[:, [self._classes[label] for label in self.model.classes]] = given
        guessed = None if guesses is None else [Coded(g, classes) for g in guesses]
        self._board.update(classes[: proba.shape[1]], proba, chunk.labels, guesses=guessed)
        self._extend_curve(proba, truth)
        self._rows += len(chunk)

    def finish(self) -> None:
        """Learn the rows whose labels were still on their way."""
        for _ in self._due:
            next(self._waiting)

    def report(self) -> dict[str, Any]:
        rows, right = self._curve
        return {
            "kind": self.name,
            **self._board.report(),
            "seconds": self.seconds,
            "memory_bytes": self.model.describe()["memory_bytes"],
            "curve": [
                {"rows": int(end), "accuracy": accuracy}
                for end, accuracy in zip(rows.cumsum(), (right / rows).tolist(), strict=True)
            ],
        }

    def _number(self, labels: Coded[Label]) -> Counts:
        codes, firsts = np.unique(labels.codes, return_index=True)
        numbers = np.zeros(len(labels.values), np.int64)
        for code in codes[firsts.argsort()].tolist():
            numbers[code] = self._classes.setdefault(labels.values[code], len(self._classes))
        return numbers[labels.codes]

    def _predict_ahead(self, chunk: Chunk, truth: Counts) -> tuple[Floats, Counts]:
        """The model's and the baselines' answers, knowing only the labels that have arrived."""
        rows = np.arange(len(chunk))
        if chunk.times is None:
            now: Floats = rows.astype(np.float64) + self._rows
            wait = self._delay.rows + 1.0
        else:
            now, wait = chunk.times, self._delay.seconds
        due = np.concatenate([self._due, now + wait])
        arrived = np.minimum(due.searchsorted(now, "right"), len(self._due) + rows)
        self._due = due[arrived[-1] :]
        self._chunks.append((chunk, truth))

        proba = np.zeros((len(chunk), len(self._classes)))
        learned: list[int] = []
        for i, count in enumerate(arrived.tolist()):
            while len(learned) < count:
                learned.append(next(self._waiting))
            answer = list(self.model.predict_proba_one(chunk.table.row(i)).values())
            proba[i, : len(answer)] = answer
        guesses = self._baselines.learn(np.array(learned, np.int64))[:, arrived]
        return proba[:, : len(self.model.classes)], guesses

    def _lessons(self) -> Iterator[int]:
        """Each step learns the oldest waiting row, and gives its class."""
        while True:
            chunk, truth = self._chunks.popleft()
            for i, code in enumerate(chunk.labels.codes.tolist()):
                weight = 1.0 if chunk.weights is None else float(chunk.weights[i])
                self.model.learn_one(chunk.table.row(i), chunk.labels.values[code], weight)
                yield truth[i]

    def _extend_curve(self, proba: Floats, truth: Counts) -> None:
        rows = np.arange(len(truth))
        points = (self._rows + rows) * self._curve.shape[1] // self._n_rows
        np.add.at(self._curve[0], points, 1.0)
        if proba.size:
            best = proba.argmax(axis=1)
            np.add.at(self._curve[1], points, 1.0 * ((best == truth) & (proba[rows, best] > 0)))
