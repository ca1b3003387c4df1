"""One model's backtest: it answers each event on arrival, and learns it when its label is due."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from sdstream.errors import InputError
from sdstream.history.replay import Replay
from sdstream.inputs.batches import Batch, Coded, Floats, Table
from sdstream.inputs.rows import Name
from sdstream.scoring import decisions
from sdstream.scoring.columns import aligned
from sdstream.scoring.figures import Counts, Figures, ratio
from sdstream.scoring.scores import Scoreboard
from sdstream.scoring.windows import DAY, FIRST_MONDAY
from sdstream_cli.evaluation.plan import Arrival, Budget, Plan
from sdstream_cli.files.chunks import Chunk

if TYPE_CHECKING:
    from sdstream.estimator.base import Estimator

CURVE_POINTS = 100
MOST_DAYS = 4_000
NO_ENTITY = np.iinfo(np.int64).min


class Trial:
    """One model's run through a file."""

    def __init__(self, name: str, model: "Estimator", plan: Plan) -> None:
        self.name, self.model, self._plan = name, model, plan
        self.seconds = 0.0
        self._replay = Replay(model)
        self._board = Scoreboard(MOST_DAYS)
        self._curve = np.zeros((2, min(CURVE_POINTS, plan.n_rows)))  # answers, and right ones
        self._kept: list[dict[Any, Any]] = []  # columns of the rows, for `decisions`

    def answer(self, arrival: Arrival) -> Floats:
        """The chunk's probabilities, with a column for each of the plan's classes."""
        chunk, started = arrival.chunk, time.perf_counter()
        proba = self._replay.feed(chunk.examples, arrival.arrived)
        self.seconds += time.perf_counter() - started
        return aligned(proba, self.model.classes, self._plan.classes)

    def score(self, arrival: Arrival, proba: Floats) -> None:
        plan, chunk, scored = self._plan, arrival.chunk, arrival.scored
        truth, *guesses = (
            Coded(codes[scored], plan.classes) for codes in (arrival.truth, *arrival.guesses)
        )
        times = None if chunk.times is None else chunk.times[scored]
        self._board.update(plan.classes, proba[scored], truth, times, guesses=guesses)

        rows, best = np.arange(len(chunk))[scored], proba.argmax(axis=1)
        rows = rows[proba[rows, best[rows]] > 0]
        n_points = self._curve.shape[1]
        points = (arrival.first_row + rows) * n_points // plan.n_rows
        self._curve[0] += np.bincount(points, minlength=n_points)
        self._curve[1] += np.bincount(points, best[rows] == arrival.truth[rows], n_points)
        if plan.budget or plan.against:
            # As `--output` rounds them, so that the figures can be worked out again from it.
            columns: dict[Any, Any] = {"proba": proba.astype(np.float32), "truth": arrival.truth}
            if plan.against:
                columns["against"] = _probabilities(chunk.against, plan.against)
            if plan.budget:
                columns["times"] = chunk.times
                columns |= {(name,): _keys(chunk.table, name) for name in plan.entities}
            self._kept.append({name: column[rows] for name, column in columns.items()})

    def finish(self) -> None:
        """Learn the rows whose labels were still on their way."""
        self._replay.finish()

    def report(self) -> Figures:
        plan, report = self._plan, self._board.report(self._plan.by)
        ends = -(-np.arange(1, self._curve.shape[1] + 1) * plan.n_rows // self._curve.shape[1])
        curve = zip(ends.tolist(), *self._curve.tolist(), strict=True)
        report = {
            "kind": self.name,
            **report,
            "seconds": self.seconds,
            "memory_bytes": self.model.describe()["memory_bytes"],
            "curve": [{"rows": end, "accuracy": right / n} for end, n, right in curve if n],
        }
        if self._kept and report["rows"]:
            rows = {name: np.concatenate([c[name] for c in self._kept]) for name in self._kept[0]}
            positive = plan.classes.index(report["positive_class"])
            proba = rows["proba"][:, [1 - positive, positive]].astype(np.float64)
            is_positive = rows["truth"] == positive
            if plan.budget:
                report["budget"] = self._budget(plan.budget, proba[:, 1], is_positive, rows)
            if plan.against:
                report["against"] = self._against(proba, is_positive, rows["against"])
        return report

    def _budget(self, budget: Budget, risk: Floats, is_positive: Any, rows: Any) -> Figures:
        monday = FIRST_MONDAY * DAY
        periods = ((rows["times"] - monday) // budget.seconds).astype(np.int64)

        def catch(entity: Name | None) -> Figures:
            if entity is None:
                figures = decisions.within_budget(risk, is_positive, periods, budget.most)
            else:
                known = rows[entity,] != NO_ENTITY
                columns = risk[known], is_positive[known], periods[known]
                figures = decisions.within_budget(*columns, budget.most, rows[entity,][known])
            for period in figures["periods"]:
                start = np.datetime64(int(period["start"] * budget.seconds + monday), "s")
                period["start"] = str(start).removesuffix("T00:00:00")
            return figures

        by_entity = [{"entity": name, **catch(name)} for name in self._plan.entities]
        return {
            "most": budget.most,
            "seconds": budget.seconds,
            **catch(None),
            "by_entity": by_entity,
        }

    def _against(self, proba: Floats, is_positive: Any, theirs: Floats) -> Figures:
        name, both = self._plan.against, ~np.isnan(theirs)
        if not both.any():
            raise InputError(f"no row that the model answered has a probability in {name!r}")
        rival = np.column_stack([1 - theirs, theirs])
        figures = decisions.compared(proba[both], rival[both], is_positive[both])
        return {"column": name, "share": ratio(both.sum(), len(both)), **figures}


def run(
    trials: list[Trial],
    arrivals: Iterable[Arrival],
    write: Callable[[Chunk, Floats], None],
    advance: Callable[[int], None],
) -> None:
    """Each chunk is scored and written while the models take the next."""

    def record(arrival: Arrival, answers: list[Floats]) -> None:
        for trial, proba in zip(trials, answers, strict=True):
            trial.score(arrival, proba)
        write(arrival.chunk, answers[0])
        advance(len(arrival.chunk))

    with ThreadPoolExecutor(1) as recorder:
        recorded = recorder.submit(lambda: None)
        for arrival in arrivals:
            answers = [trial.answer(arrival) for trial in trials]
            recorded.result()
            recorded = recorder.submit(record, arrival, answers)
        recorded.result()


def _probabilities(column: Any, name: str) -> Any:
    for wrong in column[(column < 0) | (column > 1)][:1].tolist():
        raise InputError(f"--against needs probabilities from 0 to 1, and {name!r} holds {wrong:g}")
    return column


def _keys(batch: Batch, name: Name) -> Counts:
    """A number for each row, which is the same where the rows name the same entity."""
    if not isinstance(batch, Table):
        return np.array([_key(row.get(name)) for row in batch], np.int64)
    if name not in batch.names:
        return np.full(len(batch), NO_ENTITY)
    numbers = batch.numbers[:, (j := batch.names.index(name))] + 0.0
    keys = np.where(np.isnan(numbers), NO_ENTITY, numbers.view(np.int64))
    if (texts := batch.texts.get(j)) is not None:
        np.copyto(
            keys, np.array([*map(_key, texts.values), 0])[texts.codes], where=texts.codes >= 0
        )
    return keys


def _key(value: float | str | None) -> int:
    if value is None:
        return int(NO_ENTITY)
    return hash(value) if isinstance(value, str) else int(np.float64(value + 0.0).view(np.int64))
