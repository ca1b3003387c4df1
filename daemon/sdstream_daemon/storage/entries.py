"""A lesson is one entry of the log: rows to learn, in order.

It is stored as the request that brought it, byte for byte, or as a `release` of late labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.batches import Batch, Coded, Floats
from sdstream.inputs.rows import Label, read_label, read_row, read_weight
from sdstream.protocol import codec


@dataclass(frozen=True)
class Lesson:
    batch: Batch
    labels: Coded[Label]
    weights: Floats | None
    # For late labels: the predictions that were given, as classes and probabilities.
    given: tuple[list[Label], Floats] | None = None
    # The request, if it wants each row's prediction from just before that row is learned.
    asked_by: codec.Message | None = None

    @classmethod
    def read(cls, fields: codec.Message) -> Self:
        if fields["op"] == "learn":
            weight = read_weight(1.0 if fields.get("w") is None else fields["w"])
            labels = Coded(np.zeros(1, np.int32), [read_label(fields.get("y"))])
            row = read_row(codec.field(fields, "x", dict))
            return cls([row], labels, None if weight == 1 else np.array([weight]))
        if fields["op"] == "release":
            rows, keys, weights, classes, proba = zip(*fields["events"], strict=True)
            return cls(
                [codec.decode(x) for x in rows],
                Coded.of([codec.decode(key) for key in keys]),
                None if set(weights) == {1} else np.array(weights, np.float64),
                _align(classes, proba),
            )
        batch = codec.unpack_batch(fields.get("X"))
        return cls(
            batch,
            codec.unpack_labels(fields, len(batch)),
            codec.unpack_weights(fields, len(batch)),
            asked_by=fields if fields["op"] == "predict_then_learn" else None,
        )

    def named(self) -> list[Label]:
        """The labels that its rows have. A model checks them all."""
        codes = self.labels.codes
        return self.labels.values if len(codes) == 1 else self._labels_of(codes)

    def taught(self) -> list[Label]:
        """The labels that become classes, which that of a row of weight 0 does not."""
        if self.weights is None:
            return self.named()
        return self._labels_of(self.labels.codes[self.weights > 0])

    def _labels_of(self, codes: NDArray[np.int32]) -> list[Label]:
        return [self.labels.values[code] for code in np.unique(codes).tolist()]


def pack_release(events: Sequence[Sequence[object]]) -> bytes:
    """Each event is its row, label, weight, classes and probabilities, as they are stored."""
    return codec.encode({"v": codec.VERSION, "op": "release", "events": events})


def _align(classes: Sequence[bytes], proba: Sequence[bytes]) -> tuple[list[Label], Floats]:
    """One matrix for predictions made while the model knew different classes."""
    versions = Coded.of(classes)
    lists = [codec.decode(packed) for packed in versions.values]
    columns = {label: j for j, label in enumerate(dict.fromkeys(c for cs in lists for c in cs))}
    matrix = np.zeros((len(proba), len(columns)))
    for code, known in enumerate(lists):
        rows = np.flatnonzero(versions.codes == code)
        values = np.frombuffer(b"".join(proba[i] for i in rows.tolist()), "<f8")
        places = np.array([columns[label] for label in known], np.intp)
        matrix[rows[:, None], places] = values.reshape(len(rows), len(known))
    return list(columns), matrix
