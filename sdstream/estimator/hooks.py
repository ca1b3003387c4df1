"""What a kind of model provides. `Estimator` builds the public methods on it."""

import abc
from collections.abc import Iterable
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray
from river import base

from sdstream.estimator.answers import Answers, Schedule
from sdstream.inputs.batches import Batch, Floats, read_batch
from sdstream.inputs.cells import are_present
from sdstream.inputs.codes import with_long_ids_as_text
from sdstream.inputs.columns import Columns
from sdstream.inputs.examples import Examples
from sdstream.inputs.rows import Label, Row, read_row
from sdstream.persistence.migrations import Step

Classes: TypeAlias = NDArray[np.int32]

_NO_ROWS = np.empty((0, 0))


class Hooks(base.Classifier):
    """These see only cells (see `inputs.cells`) and class numbers, always in writable C-ordered
    arrays, and are called with the model locked."""

    kind: ClassVar[str]
    n_served: ClassVar[int] = 0  # numbers in a row of `Answers.votes`
    has_shares: ClassVar[bool] = False
    keeps_schedules: ClassVar[bool] = False  # whether `_learn_examples` may be given one
    reads_time: ClassVar[bool] = False  # whether the `time` column is a feature too
    migrations: ClassVar[tuple[Step, ...]] = ()  # see `persistence.migrations`

    classes: list[Label]
    _columns: Columns

    @abc.abstractmethod
    def _reshape(self, width: int, n_classes: int, renamed: list[int]) -> None:
        """Make room for this many columns and classes, which are no fewer than before.

        The columns in `renamed` now hold a new feature, which earlier rows lack. A feature's first
        date brings a call too. The first call comes before any other method is used.
        """

    @abc.abstractmethod
    def _keep_columns(self, kept: NDArray[np.int32]) -> None:
        """Drop all columns but these, which keep their order."""

    @abc.abstractmethod
    def _erase(self, slot: int, cells: Floats) -> None:
        """Forget the remembered rows that hold one of these cells in this column."""

    @abc.abstractmethod
    def _learn(self, cells: Floats, classes: Classes, weights: Floats, out: Floats) -> None:
        """Learn rows in order. Unless `out` is empty, write each row's prior prediction there."""

    @abc.abstractmethod
    def _predict(self, cells: Floats, out: Floats) -> None:
        """Write probabilities that sum to 1, a row of `out` for each row of `cells`."""

    @abc.abstractmethod
    def _state(self) -> dict[str, Any]:
        """All that later answers depend on, as arrays and msgpack's plain types."""

    @abc.abstractmethod
    def _restore(self, state: dict[str, Any]) -> None:
        """Check and take over a `_state()`. Columns, classes and `rows_learned` are already set."""

    @abc.abstractmethod
    def _held_cells(self) -> Iterable[Floats]:
        """Arrays that hold every category whose text the model may still have to show.

        The first is its remembered rows, with the columns along its second axis.
        """

    def _held_features(self) -> NDArray[np.bool_]:
        """For each column, whether some remembered row has it."""
        is_held = are_present(next(iter(self._held_cells()))).swapaxes(0, 1)
        return np.asarray(is_held.any(axis=tuple(range(1, is_held.ndim))))

    def _learn_examples(
        self,
        examples: Examples,
        cells: Floats,
        classes: Classes,
        weights: Floats,
        out: Floats,
        schedule: Schedule | None,
    ) -> None:
        """`_learn`, for a model that also uses the rows' text, served votes or corrections."""
        self._learn(cells, classes, weights, out)

    def _answer_rows(self, batch: Batch, cells: Floats, answers: Answers) -> None:
        """`_predict`, for a model that also uses the rows' text, or fills in votes or shares."""
        self._predict(cells, answers.proba)

    def _read_batch(self, X: Any) -> Batch:
        return read_batch(with_long_ids_as_text(X, self._columns.categorical))

    def _read_row(self, x: Any) -> Row:
        is_dict = isinstance(x, dict)
        return read_row(with_long_ids_as_text(x, self._columns.categorical) if is_dict else x)

    def _read_text(self, x: Any) -> None:
        """Take what the cells leave out from the row that is now in `self._columns.row`."""

    def _learn_row(self, number: int, weight: float) -> None:
        """Learn `self._columns.row`."""
        self._learn(self._columns.row, np.array([number], np.int32), np.array([weight]), _NO_ROWS)

    def _predict_row(self) -> list[float]:
        """The probabilities of `self._columns.row`."""
        out = np.empty((1, len(self.classes)))
        self._predict(self._columns.row, out)
        proba: list[float] = out[0].tolist()
        return proba
