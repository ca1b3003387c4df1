"""Run a labelled stream through a model as live traffic would have, with labels that come late."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from sdstream.estimator.base import Estimator
from sdstream.history.batches import joined, joined_codes, weighty_labels
from sdstream.inputs.examples import Examples
from sdstream.inputs.rows import Label
from sdstream.inputs.tables import Coded, Floats

_ANY_LABEL = "no label"


class Replay:
    """Observes and answers each row, and learns it on what was served once its label arrives.

    That is what `observe_one`, `predict_proba_one` and a later `learn_one` would do. The history
    does not depend on what is learned, so each takes a whole batch in one pass.
    """

    def __init__(self, model: Estimator) -> None:
        self.model = model
        self._waiting: deque[Examples] = deque()
        self._n_arrived = 0

    def feed(self, examples: Examples, arrived: NDArray[np.int64]) -> Floats:
        """The probabilities of the stream's next rows, in the order of the model's `classes`.

        Row i is answered when the labels of the stream's first `arrived[i]` rows have come. A row
        whose label has no value, or whose weight is 0, is never learned.
        """
        model, arrived = self.model, arrived - self._n_arrived
        if not len(examples):
            return np.empty((0, len(model.classes)))
        votes = np.full((len(examples), model.n_served), np.nan, np.float32)
        due, new = self._take(int(arrived[-1])), replace(examples, votes=votes, observed=True)
        n_due = sum(map(len, due))
        if model.history is not None:
            waiting = joined([part.batch for part in due] or [new.batch[:0]])
            labels = _labels([*due, new])
            model.check_labels(labels.values)
            new = replace(new, batch=model.history.replay(waiting, new.batch, labels, arrived))
        together = _joined([*due, new])
        proba = model.replay_examples(together, arrived)
        assert together.votes is not None
        votes[:] = together.votes[n_due:]
        self._waiting.append(new[max(int(arrived[-1]) - n_due, 0) :])
        self._n_arrived += int(arrived[-1])
        return proba

    def finish(self) -> None:
        """Learn the rows whose labels were still on their way."""
        while self._waiting:
            examples = self._waiting.popleft()
            self._n_arrived += len(examples)
            if self.model.history is not None:
                self.model.history.hear(examples.batch, _labels([examples]))
            self.model.learn_examples(_joined([examples]))

    def _take(self, most: int) -> list[Examples]:
        taken = []
        while self._waiting and most:
            part = self._waiting.popleft()
            if len(part) > most:
                self._waiting.appendleft(part[most:])
                part = part[:most]
            taken.append(part)
            most -= len(part)
        return taken


def _labels(parts: Sequence[Examples]) -> Coded[Label]:
    *starts, n_rows = accumulate(map(len, parts), initial=0)
    return joined_codes(zip(starts, map(weighty_labels, parts), strict=True), n_rows)


def _joined(parts: Sequence[Examples]) -> Examples:
    """Rows without a label get any label and no weight."""
    labels, weights = _labels(parts), None
    if (labels.codes < 0).any() or any(part.weights is not None for part in parts):
        given = [np.ones(len(part)) if part.weights is None else part.weights for part in parts]
        weights = np.where(labels.codes < 0, 0.0, np.concatenate(given))
        labels = Coded(np.maximum(labels.codes, 0), labels.values or [_ANY_LABEL])
    votes = np.concatenate([part.votes for part in parts if part.votes is not None])
    return Examples(joined([part.batch for part in parts]), labels, weights, votes, observed=True)
