"""What the history keeps, as the kernel sees it."""

from typing import Annotated, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from sdstream.native.state import I32, I64, U8, F32x2, F64x2, F64x3, I32x2, State, U8x2

N_AMOUNTS = 2  # numeric features whose usual level an entity keeps
N_TALLIES = 4  # classes whose shares an entity keeps
N_RECENT, CODE_BITS = 10, 3  # a recent label's code is 0 for none, else 1 + min(class, N_TALLIES)
CODE_MASK = (1 << CODE_BITS) - 1
N_TRIALS = 4_096  # entities on which every numeric feature is tried as an amount

# An entity. Its events are numbered from 0, and the fields leave no padding.
RECORD = np.dtype(
    [
        ("key", "<u8"),  # 0 once it is erased
        ("time", "<f8"),  # of its last event
        ("label_time", "<f8"),  # of its newest labelled event
        ("other_time", "<f8"),  # of its newest event with another label than that one
        ("undo_age", "<f4"),  # before `label_time`, of whichever of those two it displaced
        ("waiting", "<u4"),  # the low bits of its newest waiting label's place in the queue
        ("count", "<i4"),
        ("labelled", "<i4"),  # the number of its newest labelled event, or -1
        ("gap", "<f4"),
        ("recent", "<u4"),  # a code for each of its last labels, the newest in the lowest bits
        ("usual", "<f4", N_AMOUNTS),
        ("lately", "<f4", N_AMOUNTS),
        ("tallies", "<f4", N_TALLIES),
        ("classes", "<i2", N_TALLIES),  # of the tallies; -1 where free
        ("label", "<i2"),
        ("undo_label", "<i2"),
        ("amounts", "i1", N_AMOUNTS),  # the numeric feature that each pair of means belongs to
        ("amount_counts", "u1", N_AMOUNTS),
    ]
)
# A backfilled label that one entity has yet to hear.
WAITING = np.dtype(
    [
        ("key", "<u8"),
        ("due", "<f8"),  # never falls along the queue
        ("time", "<f8"),
        ("back", "<i4"),  # how far back the same entity's previous label is, or 0
        ("event", "<i4"),
        ("label", "<i2"),
        ("entity", "<i2"),
    ]
)
Records: TypeAlias = Annotated[NDArray[Any], RECORD, 1]
Queue: TypeAlias = Annotated[NDArray[Any], WAITING, 1]

# A row reaches the kernel as cells: its time, then for each entity column its value and the
# number that the event was given, then the numeric features.
TIME_CELL, FIRST_ENTITY_CELL = 0, 1

# A step of the kernel is an action, a row, its class and the class that this one replaces.
READ, OBSERVE, HEAR, ERASE = range(4)

# An entity's features.
COUNT, SHARE, SINCE_EVENT, GAP, SINCE_OTHER_LABEL = range(5)
LAST_LABEL, LIKELIEST_LABEL, LIKELIEST_SHARE, RUNNER_UP = range(5, 9)
OVER_USUAL = 9
LATELY_OVER_USUAL = OVER_USUAL + N_AMOUNTS
RECENT_SHARE = LATELY_OVER_USUAL + N_AMOUNTS
CLASS_SHARE = RECENT_SHARE + N_TALLIES
N_FIGURES = CLASS_SHARE + N_TALLIES


class Ledger(State):
    n_entity_columns: int
    has_time: int  # otherwise the clock counts events
    delay: float
    is_delay_in_rows: int

    events: int
    stamp: float  # the last event's time
    clock: float  # the latest time that two events in a row have reached
    doubts: int  # absurd times in a row

    records: Records
    n_records: int
    n_erased: int
    most_records: int
    hand: int  # where the search for a stale record goes on
    heads: I32  # the hash table's chains
    links: I32
    multiplier: int  # secret, so that no choice of ids makes a long chain
    shift: int

    queue: Queue
    first: int  # the place of queue[0]; places only rise
    head: int
    tail: int
    most_waiting: int

    # Features use the totals and the classes heard as of the last event, so that reading a row
    # gives exactly what observing it would.
    totals: F64x2  # (entity columns, N_TALLIES + 1) labels heard; the last is all other classes
    base_totals: F64x2
    n_heard: int
    base_n_heard: int
    is_shown: U8x2  # (classes heard, class): whether its shares are features

    amounts: I32x2  # (entity columns, N_AMOUNTS) which numeric feature, or -1
    trial_keys: I64
    trial_seen: I64
    trial_counts: I32
    trial_means: F32x2  # (trials, numeric features)
    evidence: F64x3  # (entity columns, numeric features, N_TALLIES × sums); see `amounts`
    levels: F64x3  # (entity columns, numeric features, sums), the same
    next_review: int

    # While another thread copies the records, their old contents are kept before each change.
    n_frozen: int
    is_kept: U8
    kept: Records
    kept_slots: I32
    n_kept: int

    outputs: I32x2  # (entity columns, N_FIGURES) the column that each goes to, or -1
    scratch: Records
    stack: I32
    slots: I64
