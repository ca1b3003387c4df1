"""The estimator around the kernels."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sdstream.base import Classes, Estimator
from sdstream.batches import Floats
from sdstream.errors import InputError
from sdstream.native.rng import check_seed, seeded
from sdstream.rectangles import layout, learner, saving, workers
from sdstream.rectangles.job import IDLE, RUNNING
from sdstream.rows import Name

_NO_ROWS = np.empty((0, 0))


class SDClassifier(Estimator):
    """Stochastic discrimination on a stream: thousands of random rectangles that vote."""

    kind = "sd"

    def __init__(
        self,
        size: str = "default",
        seed: int | None = None,
        background: bool = True,
        balanced: bool = False,
        categorical: Sequence[Name] = (),
    ) -> None:
        super().__init__(balanced, categorical)
        if not isinstance(size, str) or size not in layout.SIZES:
            raise InputError(f"size must be one of {', '.join(layout.SIZES)}, not {size!r}")
        if not isinstance(background, bool):
            raise InputError(f"background must be true or false, not {background!r}")
        self.size = size
        self.seed = check_seed(seed)
        self.background = background
        self._learner = layout.make_learner(layout.SIZES[size], seeded(seed))
        self._named = 0  # columns that have held a feature

    def _reshape(self, width: int, n_classes: int, renamed: list[int]) -> None:
        model, size = self._learner, layout.SIZES[self.size]
        cleared = [slot for slot in renamed if slot < self._named]
        self._named = len(self._columns.slots)
        if cleared or width != len(model.bins.numbers) or not model.n_classes:
            learner.install(model.address)
            layout.lay_out(model, size, width, n_classes, cleared)
        elif n_classes != model.n_classes:
            learner.install(model.address)
            layout.resize_tables(model, len(model.votes), n_classes)
            layout.make_room(model, size)
        if renamed:
            model.next_recut = min(model.next_recut, self.rows_learned + max(64, width))

    def _learn(self, cells: Floats, classes: Classes, weights: Floats, out: Floats) -> None:
        model = self._learner
        while (done := -learner.learn(model.address, cells, classes, weights, out)) > 0:
            self._between_rounds()
            cells, classes, weights, out = cells[done:], classes[done:], weights[done:], out[done:]

    def _between_rounds(self) -> None:
        model = self._learner
        if model.job.status[0] == IDLE:
            size = layout.SIZES[self.size]
            layout.lay_out(model, size, self._columns.width, model.n_classes, [])
            learner.post(model.address)
            model.wants_worker = (
                self.background and model.ring.rows >= 512 and workers.n_threads() > 0
            )
        if model.wants_worker and not model.has_worker:
            workers.pool.call(model)

    def _predict(self, cells: Floats, out: Floats) -> None:
        learner.predict(self._learner.address, self._learner.reading.address, cells, out)

    def room(self) -> int:
        model = self._learner
        return model.round_end - model.ring.rows - int(model.job.status[0] == RUNNING)

    def describe(self) -> dict[str, Any]:
        job = self._learner.job
        return super().describe() | {
            "rectangles": job.n_live,
            "rectangles_grown": job.n_grown,
            "rectangles_retired": job.n_grown + 1 - job.n_live,
        }

    def _held_cells(self) -> Iterable[Floats]:
        return self._learner.ring.cells, self._learner.bins.marks

    def _state(self) -> dict[str, Any]:
        return saving.state_of(self._learner)

    def _restore(self, state: dict[str, Any]) -> None:
        size, self._named = layout.SIZES[self.size], len(self._columns.slots)
        self._learner = saving.restore(state, size, self._columns.width, len(self.classes))
