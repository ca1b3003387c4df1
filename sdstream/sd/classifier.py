"""The estimator around the kernels."""

from collections.abc import Iterable, Sequence
from threading import Thread
from typing import Any

import numpy as np

from sdstream.estimator.base import Classes, Estimator
from sdstream.estimator.locking import signals_held
from sdstream.estimator.settings import one_of, whole
from sdstream.explain.explanation import MOST_RULES, Explanation, Rule
from sdstream.inputs.batches import Floats
from sdstream.inputs.rows import Name
from sdstream.native.rng import check_seed, seeded
from sdstream.native.state import U64x2
from sdstream.rectangles import workers
from sdstream.rectangles.covers import cover_words
from sdstream.rectangles.handover import IDLE, RUNNING
from sdstream.sd import inspection, layout, learner, saving
from sdstream.sd.job import work
from sdstream.sd.learner import Rows
from sdstream.sd.pairs import derive_all
from sdstream.sd.sizes import SIZES

SHARED_ROWS = 1_024  # from which a batch of predictions is worth another thread


class SDClassifier(Estimator):
    """Stochastic discrimination on a stream: thousands of random rectangles that vote.

    Parameters
    ----------
    size
        "small" is several times faster than "default" and makes more errors. "large" is several
        times slower, and pays on long, hard streams.
    seed
        With one, the model is a pure function of its labelled rows.
    background
        Whether other threads may grow rectangles and share large batches of predictions. It costs
        some processor time and saves wall time; the answers are the same to the bit.
    balanced
        Answer as if all classes were equally frequent. That finds more of a rare class, at the
        cost of precision and of probabilities that match the true rates.
    categorical
        Features whose numbers are only codes, such as postcodes.

    Examples
    --------
    >>> model = SDClassifier(seed=1)
    >>> for amount in list(range(0, 1000, 10)) * 5:
    ...     model.learn_one({"amount": amount, "country": "NG"}, amount > 410)
    >>> model.predict_one({"amount": 800, "country": "RO"})
    True

    References
    ----------
    E. M. Kleinberg, "An overtraining-resistant stochastic modeling method for pattern
    recognition", Annals of Statistics 24 (1996).
    """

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
        self.size = one_of("size", size, tuple(SIZES))
        self.seed = check_seed(seed)
        self.background = one_of("background", background, (True, False))
        self._learner = layout.make_learner(SIZES[size], seeded(seed))
        self._named = 0  # columns that have held a feature
        self._bind_row()

    def explain_one(self, x: Any, top: int = 5) -> Explanation:
        """The `top` rectangles that weigh most in the answer for `x`, and the rest of its score."""
        top = whole("top", top, 0, MOST_RULES)
        with self._lock:
            if not (proba := self._answer(x)):
                return Explanation(None, 0.0, None, 0.0, [], {})
            shift = -np.log(self._totals + 1)  # all zero unless balanced
            return inspection.explain(
                self._learner, self._columns, self.classes, np.array(proba), shift, top
            )

    def strongest_rules(self, top: int = 10) -> list[Rule]:
        """Up to `top` rules per class. A vote is the log of the class's lift inside the rule."""
        top = whole("top", top, 0, MOST_RULES)
        with self._lock:
            if not self.classes:
                return []
            return inspection.strongest_rules(self._learner, self._columns, self.classes, top)

    def feature_importances(self) -> dict[Name, float]:
        """Each feature's share of what is lost when it is shuffled among recent rows."""
        with self._lock:
            if not self.classes:
                return {}
            shares = inspection.importances(self._learner, self._columns.width).tolist()
            return dict(sorted(zip(self.features, shares, strict=False), key=lambda item: -item[1]))

    def _reshape(self, width: int, n_classes: int, renamed: list[int]) -> None:
        model, size = self._learner, SIZES[self.size]
        cleared = [slot for slot in renamed if slot < self._named]
        self._named = len(self._columns.slots)
        if cleared or width != len(model.bins.numbers) - len(model.pairs) or not model.n_classes:
            self._settle()
            layout.lay_out(model, size, width, n_classes, cleared)
        elif n_classes != model.n_classes:
            self._settle()
            layout.resize_tables(model, len(model.votes), n_classes)
            layout.make_room(model, size)
        if renamed:
            model.next_recut = min(model.next_recut, model.ring.rows + max(64, width))
        self._bind_row()

    def _bind_row(self) -> None:
        cells, out = self._columns.row, np.empty((1, len(self.classes)))
        self._asked = Rows(cells=cells, out=out)
        self._told = Rows(cells=cells, classes=np.zeros(1, np.int32), weights=np.zeros(1))
        # Python reads and writes single numbers faster through these than through numpy.
        self._views: tuple[Any, ...] = self._told.classes.data, self._told.weights.data, out[0].data

    def _learn_row(self, number: int, weight: float) -> None:
        classes, weights, _ = self._views
        classes[0], weights[0] = number, weight
        if learner.learn(self._learner.address, self._told.address, 0):
            self._between_rounds()

    def _predict_row(self) -> list[float]:
        model = self._learner
        learner.predict(model.address, model.reading.address, self._asked.address)
        proba: list[float] = self._views[2].tolist()
        return proba

    def _learn(self, cells: Floats, classes: Classes, weights: Floats, out: Floats) -> None:
        rows, done = Rows(cells=cells, classes=classes, weights=weights, out=out), 0
        while done := learner.learn(self._learner.address, rows.address, done):
            self._between_rounds()

    def _between_rounds(self) -> None:
        model = self._learner
        if model.job.status[0] == IDLE:
            with self._changing():
                layout.lay_out(model, SIZES[self.size], self._columns.width, model.n_classes, [])
                learner.next_round(model.address, True)
            self._consider_workers()
        if model.wants_worker and not model.job.has_worker:
            workers.pool.call(work, model.job)

    def _consider_workers(self) -> None:
        """Early rounds are too short to be worth handing over."""
        is_worthwhile = self._learner.ring.rows >= 200 and workers.n_threads() > 0
        self._learner.wants_worker = self.background and is_worthwhile

    def _settle(self) -> None:
        """Install the job in flight early, so that the arrays may be laid out anew."""
        workers.finish_here(work, self._learner.job)
        learner.next_round(self._learner.address, False)

    def _predict(self, cells: Floats, out: Floats) -> None:
        model, n = self._learner, 1
        if self.background and len(cells) >= SHARED_ROWS:
            n = min(workers.n_threads() + 1, 2 * len(cells) // SHARED_ROWS)

        def predict(k: int) -> None:
            part = slice(k * len(cells) // n, (k + 1) * len(cells) // n)
            rows = Rows(cells=cells[part], out=out[part])
            learner.predict(model.address, readings[k].address, rows.address)

        readings = [model.reading, *(layout.make_reading(model) for _ in range(n - 1))]
        if n == 1:
            return predict(0)
        threads = [Thread(target=predict, args=[k]) for k in range(1, n)]
        with signals_held():
            for thread in threads:
                thread.start()
            predict(0)
            for thread in threads:
                thread.join()

    def room(self) -> int:
        model = self._learner
        is_running = RUNNING in (model.job.status[0], model.job.rehearsal_status[0])
        return model.round_end - model.ring.rows - is_running

    def describe(self) -> dict[str, Any]:
        job = self._learner.job
        return super().describe() | {
            "rectangles": job.n_live,
            "rectangles_grown": job.n_grown,
            "rectangles_retired": job.n_grown + 1 - job.n_live,
        }

    def _covers(self, cells: Floats) -> U64x2:
        model = self._learner
        cells = np.pad(cells, ((0, 0), (0, len(model.pairs))))
        derive_all(model.pairs, cells)
        return cover_words(model.bins, model.job.indexes[model.job.live], cells)

    def _held_cells(self) -> Iterable[Floats]:
        return self._learner.ring.cells, self._learner.bins.marks

    def _state(self) -> dict[str, Any]:
        workers.finish_here(work, self._learner.job)
        return saving.state_of(self._learner)

    def _restore(self, state: dict[str, Any]) -> None:
        size, self._named = SIZES[self.size], len(self._columns.slots)
        self._learner = saving.restore(state, size, self._columns.width, len(self.classes))
        self._bind_row()
        self._consider_workers()
