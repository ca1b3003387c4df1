"""What every vote sees of the model and of a row, and what a vote must provide."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from sdstream.native.floats import LANES, softmax
from sdstream.native.jit import inline
from sdstream.native.state import F32, F64, I32, I64, U64, F64x2, I32x2, State, U8x2
from sdstream.native.vectors import store, zeros
from sdstream.rectangles.bins import Bins
from sdstream.rectangles.index import Cover
from sdstream.rectangles.recut import Recut
from sdstream.rectangles.ring import Ring
from sdstream.sd.change import Watch
from sdstream.sd.job import Job
from sdstream.sd.sizes import Size
from sdstream.sd.texts import Texts

NO_CLASS = -1


class Core(State):
    bins: Bins
    ring: Ring
    job: Job
    watch: Watch
    pairs: I32x2  # the derived columns, which come after the features
    names: U64  # per column, a hash of its name
    centres: F64  # per column, with `scales`, what standardises its numbers
    scales: F64
    n_classes: int
    capacity: int  # the classes that tables have room for
    votes: I64  # the address of each `Vote`


class Reading(State):
    """What the model makes of one row."""

    cells: F64x2
    row: U8x2  # its bins
    texts: Texts
    place: int  # the row's number in `texts`
    cover: Cover
    scores: F32  # a padded row of classes for each score of each vote, and then for their mix
    p: F32
    rooms: I64  # the address of each vote's `Room`
    margin: float  # costly votes are asked only if a class is this near the best one's score
    is_current: int  # nothing was learned since `cells` was read
    n_unknown: int  # features that are missing here, and have never been before
    # For learning. The row is already the ring's last, unless it is an old one, read again.
    label: int
    weight: float
    replaced: int  # the class that this row was learned with before, or NO_CLASS
    is_old: int
    step: F32
    # For sharing out the lead of one class over another.
    best: int
    rival: int
    mix_weights: F64
    shares: F32  # per column


class Change(NamedTuple):
    """A recut, as the votes see it. `Core` already has its new bins."""

    size: Size
    old_bins: Bins
    new: Recut
    kept: I32  # for each column, the old column that it continues, or -1
    relevance: F64  # for each column, the strength of the rectangles that test it
    text_of: Callable[[], dict[int, str]]  # each remembered category, by its cell's bits
    declared: list[int]  # the columns that the user called categorical


class Vote(State):
    """One way to score the classes. To add one, write a module and name it in `ballot.py`.

    The three steps are `tight` functions of (vote, room, core, reading, row), where `row` is the
    first of this vote's rows in `reading.scores`:

    - `score` fills in those rows.
    - `learn` learns the row that was scored.
    - `share` adds to `reading.shares` each column's part in the weighted lead of `reading.best`.
    """

    name: ClassVar[str]  # in the model file
    first_weights: ClassVar[dict[str, float]]  # in the mix, for each of its scores
    is_costly: ClassVar[bool] = False
    Room: ClassVar[type[State]]  # what one thread needs to work on a row
    steps: ClassVar[dict[str, Callable[..., None]]]

    def recut(self, core: Core, change: Change) -> None:
        """Follow the columns and bins to their new places."""

    def resize(self, core: Core, old_capacity: int) -> None:
        """Make room for `core.capacity` classes, and for all the job's rectangles."""

    def make_room(self, core: Core) -> State:
        raise NotImplementedError

    def state(self, core: Core) -> dict[str, Any]:
        raise NotImplementedError

    def restore(self, core: Core, size: Size, saved: dict[str, Any]) -> None:
        """Check and take over a `state`."""
        raise NotImplementedError


@inline
def expect_classes(core: Core, reading: Reading, row: int) -> None:
    """Put in `reading.step` what one row of scores expected, from which a vote steps away.

    For a corrected row that is its old class, so that the earlier step is taken back.
    """
    if reading.replaced == NO_CLASS:
        softmax(reading.scores, row * len(reading.p), core.n_classes, reading.step)
    else:
        for c in range(0, core.n_classes, LANES):
            store(reading.step, c, zeros(np.float32, LANES))
        reading.step[reading.replaced] = 1
