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
from sdstream.inputs.tables import Coded, Floats, Table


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
        if (together.labels.codes < 0).any():
            proba = self._replay_in_pieces(together, arrived)
        else:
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
            self.model.learn_examples(_labelled(_joined([examples])))

    def _replay_in_pieces(self, together: Examples, arrived: NDArray[np.int64]) -> Floats:
        """`replay_examples`, which takes only labelled rows to learn, for rows with gaps.

        A piece learns copies of the labelled rows and then holds the rows to answer. The copies
        must already have their votes, unless labels come at once, when votes are of no use.
        """
        model, first = self.model, len(together) - len(arrived)
        n_labelled = np.append(0, np.cumsum(together.labels.codes >= 0))
        is_immediate = bool((arrived == np.arange(first, len(together))).all())
        answers, start, learned = [], 0, 0
        while start < len(arrived):
            end = len(arrived) if is_immediate else arrived.searchsorted(first + start, "right")
            due, new = together[learned : arrived[end - 1]], together[first + start : first + end]
            piece = _joined([_labelled(due), new])
            proba = model.replay_examples(
                piece, n_labelled[arrived[start:end]] - n_labelled[learned]
            )
            assert new.votes is not None and piece.votes is not None
            new.votes[:] = piece.votes[-len(new) :]
            answers.append((slice(start, end), model.classes, proba))
            start, learned = int(end), int(arrived[end - 1])
        out, places = (
            np.zeros((start, len(model.classes))),
            {y: j for j, y in enumerate(model.classes)},
        )
        for rows, classes, proba in answers:
            out[rows, [places[label] for label in classes]] = proba
        return out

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
    weights = None
    if any(part.weights is not None for part in parts):
        weights = np.concatenate(
            [np.ones(len(p)) if p.weights is None else p.weights for p in parts]
        )
    batch = joined([part.batch for part in parts])
    votes = np.concatenate([part.votes for part in parts if part.votes is not None])
    return Examples(batch, _labels(parts), weights, votes, observed=True)


def _labelled(examples: Examples) -> Examples:
    batch, weights, votes = examples.batch, examples.weights, examples.votes
    kept = np.flatnonzero(examples.labels.codes >= 0)
    return Examples(
        batch[kept] if isinstance(batch, Table) else [batch[i] for i in kept.tolist()],
        examples.labels[kept],
        None if weights is None else weights[kept],
        None if votes is None else votes[kept],
        observed=True,
    )
