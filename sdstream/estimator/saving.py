"""The part of the model file that every kind shares, and the ways to write it."""

import os
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from sdstream.errors import expect
from sdstream.estimator.schema import Schema
from sdstream.inputs.rows import (
    check_classes,
    read_label,
)
from sdstream.persistence import modelfile
from sdstream.persistence.migrations import Saved, migrated, newest


class Saving(Schema):
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file that `sdstream.load` opens, replacing it atomically."""
        modelfile.write_atomically(path, self.to_bytes())

    def to_bytes(self) -> bytes:
        """The contents of the model's file, which `sdstream.loads` opens."""
        with self._lock:
            return modelfile.dumps(self.freeze())

    def freeze(self, history: Any = None) -> Saved:
        """What `modelfile.dump` writes. It shares the model's arrays, so learning must wait.

        `history` is an earlier `self.history.freeze()`, to be saved in place of the present one.
        """
        with self._lock:
            if history is None and self.history is not None:
                history = self.history.freeze()
            return {
                "kind": self.kind,
                "version": newest(self.migrations),
                "settings": self.settings,
                "rows_learned": self.rows_learned,
                "corrections": self._corrections,
                "classes": self._labels,
                "totals": self._totals,
                "weights": self._weights.history,
                "model": self._state() if self.classes else None,
                "columns": self._columns.state(self._held_cells() if self.classes else ()),
                "history": history,
            }

    @classmethod
    def from_state(cls, state: Saved) -> Self:
        state = migrated(state, state["version"], cls.migrations, f"the {cls.kind} model")
        model = cls(**state["settings"])
        model.rows_learned, model._corrections = state["rows_learned"], state["corrections"]
        labels = [read_label(label) for label in state["classes"]]
        check_classes(labels)
        model._number_classes(labels)
        n_classes = len(labels)
        expect(len(model._numbers) == n_classes, "a class is named twice")
        for count in model.rows_learned, model._corrections:
            expect(type(count) is int and 0 <= count < 2**61, "the row count")
        model._totals = modelfile.expect_array(state["totals"], np.float64, (n_classes,), "totals")
        model._weights.restore(state["weights"])
        model._columns.restore(state["columns"])
        if n_classes:
            model._restore(state["model"])
        return model

    def _memory_bytes(self) -> int:
        return sum(_array_sizes(self._state()))


def _array_sizes(state: Any) -> Iterator[int]:
    if isinstance(state, np.ndarray):
        yield state.nbytes
    elif isinstance(state, dict):
        for value in state.values():
            yield from _array_sizes(value)
