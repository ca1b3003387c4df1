"""Answer rows and learn them in the order in which late labels would have come."""

import numpy as np
from numpy.typing import NDArray

from sdstream.estimator.answers import Answers, Schedule
from sdstream.estimator.learning import NO_CLASSES, Learning
from sdstream.inputs.batches import Floats
from sdstream.inputs.examples import Examples

_NO_ROWS = np.empty((0, 0))


class Replaying(Learning):
    def replay_examples(self, examples: Examples, arrived: NDArray[np.int64]) -> Floats:
        """Answer the last `len(arrived)` rows, and learn each row when its label arrives.

        Row i of those is answered once the first `arrived[i]` examples have been learned. Its
        votes are written into `examples.votes`, from where they are read when it is learned.
        """
        with self._lock:
            new = examples[len(examples) - len(arrived) :]
            out = np.zeros((len(new), len(self._numbers.keys() | examples.labels.values)))
            learned = answered = 0
            while answered < len(new):
                step, classes = self._chunk_rows(), NO_CLASSES
                if self.classes and self.keeps_schedules and not self.balanced:
                    last = arrived[min(answered + step, len(new)) - 1]
                    classes = self._known_classes(examples[learned : min(last, learned + step)])
                end = min(
                    int(arrived.searchsorted(learned + len(classes), "right")), answered + step
                )
                due = new[answered:end]
                if len(classes):
                    answers = Answers(np.empty((len(due), len(self.classes))), due.votes)
                    schedule = Schedule(due.batch, arrived[answered:end] - learned, answers)
                    told = examples[learned : learned + len(classes)]
                    with self._changing():
                        self._learn_known(told, classes, _NO_ROWS, schedule)
                    learned += len(classes)
                elif len(due):
                    answers = self._answer_all(due.batch, votes=True)
                    if due.votes is not None:
                        due.votes[:] = answers.votes
                else:
                    start, learned = learned, int(arrived[answered])
                    Learning.learn_examples(self, examples[start:learned])
                    continue
                out[answered:end, : answers.proba.shape[1]] = answers.proba
                answered = end
            return self._sorted(out)
