"""The estimator around the kernels."""

from collections.abc import Callable, Iterable, Sequence
from threading import Thread
from typing import Any

import numpy as np

from sdstream.estimator.answers import Answers, Schedule
from sdstream.estimator.base import Classes
from sdstream.estimator.locking import signals_held
from sdstream.estimator.settings import one_of
from sdstream.inputs.cells import are_among
from sdstream.inputs.examples import Examples
from sdstream.inputs.rows import Name, read_row
from sdstream.inputs.tables import Batch, Floats
from sdstream.native.rng import check_seed, seeded
from sdstream.native.state import I32, U64x2
from sdstream.rectangles import workers
from sdstream.rectangles.covers import cover_words
from sdstream.rectangles.handover import IDLE, RUNNING
from sdstream.rectangles.recut import kept_columns
from sdstream.sd import layout, learner, saving
from sdstream.sd.answers import Rows, predict
from sdstream.sd.core import NO_CLASS
from sdstream.sd.erasure import erase
from sdstream.sd.inspection import Inspecting
from sdstream.sd.job import work
from sdstream.sd.migrations import from_first_release
from sdstream.sd.mix import N_SERVED
from sdstream.sd.pairs import calendar_pairs, derive_all, is_sum
from sdstream.sd.runs import Held, HeldRow
from sdstream.sd.sizes import SIZES
from sdstream.sd.texts import NO_TEXTS, pack_texts, read_texts, row_texts, texts_of_row

SHARED_ROWS = 1_024  # from which a batch of predictions is worth another thread
WORKER_ROWS = 200  # before these, rounds are too short to be worth handing over
NEW_FEATURE_ROWS = 64  # at least, that a new feature is watched for before it gets its bins


class SDClassifier(Inspecting):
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
    entities
        Features that name a card, a shop or a user. The model keeps a history of each.
    time
        The feature that holds each event's time.
    label_delay
        How late labels come, as a duration such as "7d" or a number of rows. When past rows are
        learned, the history sees each label only after that long, as it would have live.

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
    n_served = N_SERVED
    has_shares = keeps_schedules = reads_time = True
    migrations = (from_first_release,)

    def __init__(
        self,
        size: str = "default",
        seed: int | None = None,
        background: bool = True,
        balanced: bool = False,
        categorical: Sequence[Name] = (),
        entities: Sequence[Name] = (),
        time: Name | None = None,
        label_delay: int | str | None = None,
    ) -> None:
        super().__init__(balanced, categorical, time, entities, label_delay)
        self.size = one_of("size", size, tuple(SIZES))
        self.seed = check_seed(seed)
        self.background = one_of("background", background, (True, False))
        self._learner = layout.make_learner(SIZES[size], seeded(seed))
        self._held = Held(self._learner.runs)
        # The votes of the last single row that was answered, and those of the next to be learned.
        self._row_votes, self._told_votes = np.full((2, N_SERVED), np.nan, np.float32)
        self._named = 0  # columns that have held a feature
        self._text_columns: dict[Name, int] = {}
        self._row_texts: list[tuple[int, str]] = []
        self._bind_row()

    # Columns and classes

    def _reshape(self, width: int, n_classes: int, renamed: list[int]) -> None:
        model, core = self._learner, self._learner.core
        cleared = [slot for slot in renamed if slot < self._named]
        self._named, old_width = len(self._columns.slots), layout.n_features(model)
        calendar = core.pairs[~is_sum(core.pairs)]
        has_dates = np.array_equal(calendar, calendar_pairs(self._dates()))
        if cleared or width != old_width or not core.n_classes or not has_dates:
            self._settle()
            self._lay_out(kept_columns(old_width, width, cleared), n_classes)
        elif layout.class_capacity(n_classes) != core.capacity:
            self._settle()
            layout.resize(model, len(core.job.born), n_classes)
            layout.make_room(model, SIZES[self.size])
        elif n_classes != core.n_classes:
            workers.finish_here(work, core.job)
            layout.resize(model, len(core.job.born), n_classes)
        if renamed:
            model.next_recut = min(model.next_recut, core.ring.rows + max(NEW_FEATURE_ROWS, width))
            layout.name_columns(core, self.features)
            self._find_text_columns()
        model.reading.is_current = 0
        self._bind_row()

    def _keep_columns(self, kept: I32) -> None:
        self._settle()
        self._named = len(kept)
        self._lay_out(kept, len(self.classes))
        self._bind_row()

    def _lay_out(self, kept: I32, n_classes: int) -> None:
        columns = self._columns
        declared = [columns.slots[name] for name in self._declared() & columns.slots.keys()]
        time = None if self.time is None else columns.slots.get(self.time)
        features = layout.Features(columns.names, self._dates(), time, declared, columns.texts)
        layout.lay_out(self._learner, SIZES[self.size], features, kept, n_classes)
        self._held.move_columns(kept)
        self._find_text_columns()

    def _declared(self) -> set[Name]:
        return {*self.categorical, *self.entities}

    def _dates(self) -> list[int]:
        slots, dates = self._columns.slots, self._columns.dates
        timed = dates if self.time is None else dates | {self.time}
        return sorted(slots[name] for name in timed & slots.keys())

    def _find_text_columns(self) -> None:
        plain, declared = set(self._learner.sparse.plain.tolist()), self._declared()
        slots = self._columns.slots.items()
        self._text_columns = {
            n: slot for n, slot in slots if slot not in plain and n not in declared
        }
        self._reads_text = bool(self._text_columns)
        self._bind_texts([])

    def _erase(self, slot: int, cells: Floats) -> None:
        self._settle()
        erase(self._learner, slot, cells)
        self._held.keep(~are_among(self._held.cells(self._columns.width)[:, slot].copy(), cells))
        self._keep_columns(np.arange(layout.n_features(self._learner), dtype=np.int32))

    # Single rows

    def _bind_row(self) -> None:
        cells, out = self._columns.row, np.empty((1, len(self.classes)))
        self._asked = Rows(cells=cells, out=out, texts=NO_TEXTS)
        self._told = Rows(
            cells=cells, classes=np.zeros(1, np.int32), weights=np.zeros(1), texts=NO_TEXTS
        )
        self._asked.served, self._told.served = self._row_votes[None], self._told_votes[None]
        self._released = Rows(cells=cells.copy(), classes=np.zeros(1, np.int32), is_released=1)
        self._released.weights = np.zeros(1)
        self._row_texts = []
        # Python reads and writes single numbers faster through these than through numpy.
        self._views: tuple[Any, ...] = self._told.classes.data, self._told.weights.data, out[0].data

    def _read_text(self, x: Any) -> None:
        self._bind_texts(row_texts(read_row(x), self._text_columns))

    def _bind_texts(self, found: list[tuple[int, str]]) -> None:
        if found != self._row_texts:
            self._row_texts = found
            self._asked.texts = self._told.texts = pack_texts([len(found)], found)

    def _learn_row(self, number: int, weight: float) -> None:
        classes, weights, _ = self._views
        classes[0], weights[0] = number, weight
        if (start := learner.learn(self._learner.address, self._told.address, 0, 0)) >= 0:
            if self._learner.needs == learner.NEW_ROUND and not self._is_recut_due():
                return self._call_worker()
            with self._changing():
                self._run(self._told, start)

    def _predict_row(self) -> list[float]:
        model = self._learner
        predict(model.address, model.reading.address, self._asked.address)
        proba: list[float] = self._views[2].tolist()
        return proba

    # Learning

    def _learn(self, cells: Floats, classes: Classes, weights: Floats, out: Floats) -> None:
        self._run(Rows(cells=cells, classes=classes, weights=weights, out=out, texts=NO_TEXTS))

    def _learn_examples(
        self,
        examples: Examples,
        cells: Floats,
        classes: Classes,
        weights: Floats,
        out: Floats,
        schedule: Schedule | None,
    ) -> None:
        rows, asked = Rows(cells=cells, classes=classes, weights=weights, out=out), None
        if examples.votes is not None:
            rows.served = np.require(examples.votes, np.float32, ["C", "W"])
        if examples.replaced is not None:
            rows.replaced = self._class_numbers(examples.replaced)
        if schedule:
            asked = self._questions(self._encode(schedule.batch), schedule.answers)
            asked.arrived = schedule.arrived

        def bind_texts() -> None:
            rows.texts = read_texts(examples.batch, self._text_columns)
            if asked and schedule:
                asked.texts = read_texts(schedule.batch, self._text_columns)

        bind_texts()
        self._run(rows, asked=asked, bind_texts=bind_texts)

    def _run(
        self,
        rows: Rows,
        start: int | None = None,
        asked: Rows | None = None,
        bind_texts: Callable[[], None] | None = None,
    ) -> None:
        """Learn rows, and do what the kernel stops for. `start` is where it has already stopped."""
        model, address = self._learner, asked.address if asked else 0
        if start is None:
            start = learner.learn(model.address, rows.address, 0, address)
        while start != learner.FINISHED:
            text_columns = self._text_columns
            self._meet_needs(rows, start - 1)
            self._call_worker()
            if bind_texts and text_columns != self._text_columns:
                bind_texts()
            start = learner.learn(model.address, rows.address, start, address)

    def _meet_needs(self, rows: Rows, last: int) -> None:
        model, needs = self._learner, self._learner.needs
        if needs & learner.NEW_ROUND and self._is_recut_due():
            self._lay_out(np.arange(self._columns.width, dtype=np.int32), len(self.classes))
            learner.next_round(model.address, True)
            self._consider_workers()
        if needs & learner.ROOM:
            model.sparse.grow(model.core, layout.room_of(model.reading, type(model.sparse)))
        if needs & learner.HOLD:
            label, weight = int(rows.classes[last]), float(rows.weights[last])
            texts = texts_of_row(rows.texts, last)
            row = HeldRow(rows.cells[last].copy(), texts, label, weight)
            if model.reading.replaced == NO_CLASS:
                self._held.add(row)
            else:
                self._held.correct(row, model.reading.replaced)
        while needs & learner.RELEASE and model.runs.due >= 1:
            cells, texts, label, weight = self._held.take()
            released = self._released
            released.cells[0], released.classes[0], released.weights[0] = cells, label, weight
            released.texts = pack_texts([len(texts)], texts)
            model.reading.is_current = 0
            self._run(released)

    def _is_recut_due(self) -> bool:
        """At the end of a round. The kernel then posts no job."""
        return bool(self._learner.core.job.status[0] == IDLE)

    def _call_worker(self) -> None:
        if self._learner.wants_worker and not self._learner.core.job.has_worker:
            workers.pool.call(work, self._learner.core.job)

    def _consider_workers(self) -> None:
        is_worthwhile = self._learner.core.ring.rows >= WORKER_ROWS and workers.n_threads() > 0
        self._learner.wants_worker = self.background and is_worthwhile

    def _settle(self) -> None:
        """Install the job in flight early, so that the arrays may be laid out anew."""
        workers.finish_here(work, self._learner.core.job)
        learner.next_round(self._learner.address, False)

    # Answering

    def _predict(self, cells: Floats, out: Floats) -> None:
        self._answer_rows([], cells, Answers(out))

    def _questions(self, cells: Floats, answers: Answers) -> Rows:
        rows = Rows(cells=cells, out=answers.proba)
        if answers.votes is not None:
            rows.served = answers.votes
        if answers.shares is not None:
            rows.shares, rows.shift = answers.shares, self._shift()
        return rows

    def _answer_rows(self, batch: Batch, cells: Floats, answers: Answers) -> None:
        model, n = self._learner, 1
        if self.background and len(cells) >= SHARED_ROWS:
            n = min(workers.n_threads() + 1, 2 * len(cells) // SHARED_ROWS)

        def answer(k: int) -> None:
            part = slice(k * len(cells) // n, (k + 1) * len(cells) // n)
            rows = self._questions(cells[part], answers.rows(part))
            rows.texts = (
                read_texts(batch[part], self._text_columns) if self._reads_text else NO_TEXTS
            )
            predict(model.address, readings[k].address, rows.address)

        readings = [model.reading, *(layout.make_reading(model) for _ in range(n - 1))]
        if n == 1:
            return answer(0)
        threads = [Thread(target=answer, args=[k]) for k in range(1, n)]
        with signals_held():
            for thread in threads:
                thread.start()
            answer(0)
            for thread in threads:
                thread.join()

    # What the model says of itself

    def room(self) -> int:
        model, job = self._learner, self._learner.core.job
        is_running = RUNNING in (job.status[0], job.rehearsal_status[0])
        return max(model.round_end - model.core.ring.rows, 1) - is_running

    def describe(self) -> dict[str, Any]:
        job = self._learner.core.job
        return super().describe() | {
            "rectangles": job.n_live,
            "rectangles_grown": job.n_grown,
            "rectangles_retired": job.n_grown + 1 - job.n_live,
            "terms": self._learner.sparse.vocabulary.size,
            "rows_queued": len(self._held.rows),
        }

    def _covers(self, cells: Floats) -> U64x2:
        core = self._learner.core
        cells = np.pad(cells, ((0, 0), (0, len(core.pairs))))
        derive_all(core.pairs, cells)
        return cover_words(core.bins, core.job.indexes[core.job.live], cells)

    def _held_cells(self) -> Iterable[Floats]:
        core = self._learner.core
        return core.ring.cells, core.bins.marks, self._held.cells(layout.n_features(self._learner))

    def _state(self) -> dict[str, Any]:
        workers.finish_here(work, self._learner.core.job)
        return saving.state_of(self._learner) | {"held": self._held.state(self._columns.width)}

    def _restore(self, state: dict[str, Any]) -> None:
        width, n_classes, self._named = self._columns.width, len(self.classes), len(self.features)
        self._learner = saving.restore(state, SIZES[self.size], self.features, width, n_classes)
        self._held = Held(self._learner.runs)
        self._held.restore(state["held"], width, n_classes)
        self._bind_row()
        self._find_text_columns()
        self._consider_workers()
