"""Which features deserve a column: a bounded set that favours frequent names."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sdstream.inputs.cells import are_present
from sdstream.inputs.rows import MAX_FEATURES, Name, read_name
from sdstream.inputs.tables import Floats

FREE_ROWS = 16  # the features of a stream's first rows get columns at once
SIGHTINGS = 3  # later ones wait this long, which keeps out names that never come again
LEAST_ROOM = 1_024  # columns for a stream of short rows with many names
MOST_WAITING = 65_536
# More new features than this in one row may be a stray from another stream. They wait longer,
# and are then on trial: they lose their columns if they fall out of use before they are common.
BULK, BULK_SIGHTINGS, COMMON_USES = 64, 16, 256
FIRST_REVIEW, REVIEW_ROWS = 32, 1_024  # the fewest and the most rows between two reviews
NEVER = 2**62


class Admission:
    """Counts features, and says which to admit or drop. `slots` is each feature's column.

    Uses are counted, and reviews held, only while there is something for a review to decide.
    """

    def __init__(self) -> None:
        self.room = LEAST_ROOM
        self.next_review = NEVER
        self.waiting: dict[Name, int] = {}  # sightings of the features that have no column
        self.on_trial: set[Name] = set()
        self.uses = np.zeros(0, np.int64)  # per column; each review halves them

    def count_uses(self, cells: Floats) -> None:
        if self.next_review != NEVER:
            self.uses += are_present(cells[:, : len(self.uses)]).sum(axis=0)

    def admit(self, new: list[Name], n_known: int, n_slots: int, rows: int) -> dict[Name, int]:
        """Count a row's features that have no column, and give free ones to those that are due.

        The row has `n_known` other features.
        """
        waiting = self.waiting
        for name in new:
            waiting[name] = waiting.get(name, 0) + 1
        ready = new
        if rows >= FREE_ROWS:
            ready = [name for name in new if waiting[name] >= SIGHTINGS]
            if len(ready) > BULK:
                ready = [name for name in ready if waiting[name] >= BULK_SIGHTINGS]
        self.room = min(max(self.room, 2 * (n_known + len(ready))), MAX_FEATURES)
        admitted = {}
        if n_slots < self.room:
            admitted = dict(zip(sorted(ready, key=repr), range(n_slots, self.room), strict=False))
        if admitted:
            self.uses = np.append(self.uses, [waiting.pop(name) - 1 for name in admitted])
            self.on_trial.update(admitted if len(admitted) > BULK else ())
        if len(waiting) > MOST_WAITING:
            self.next_review = rows + 1
        elif self.next_review == NEVER:
            self.plan_review(rows)
        return admitted

    def idle(self, slots: Mapping[Name, int]) -> list[Name]:
        """The features on trial that have fallen out of use, once they are half of all."""
        uses = self.uses.tolist()
        self.on_trial = {name for name in self.on_trial if uses[slots[name]] < COMMON_USES}
        idle = [name for name in self.on_trial if not uses[slots[name]]]
        return idle if 2 * len(idle) >= len(slots) else []

    def review(self, names: list[Name], rows: int) -> dict[Name, int]:
        """Give the columns of rare features to much more frequent ones, and fade all counts."""
        waiting, swapped = self.waiting, {}
        if is_full := len(names) == self.room:
            frequent = [name for name, count in waiting.items() if count >= 2 * SIGHTINGS]
            frequent.sort(key=lambda name: (-waiting[name], repr(name)))
            rare = np.lexsort((-np.arange(len(names)), self.uses)).tolist()
            for name, slot in zip(frequent, rare, strict=False):
                if waiting[name] > 2 * self.uses[slot] + SIGHTINGS:
                    swapped[name], self.uses[slot] = slot, waiting.pop(name)
                    self.on_trial.discard(names[slot])
        if is_full or len(waiting) > LEAST_ROOM:
            self.waiting = {name: count // 2 for name, count in waiting.items() if count > 1}
        self.uses //= 2
        self.plan_review(rows)
        return swapped

    def plan_review(self, rows: int) -> None:
        n_slots = len(self.uses)
        is_needed = (
            n_slots == self.room
            or 2 * len(self.on_trial) >= n_slots > 0
            or len(self.waiting) > LEAST_ROOM
        )
        self.next_review = rows + min(max(rows, FIRST_REVIEW), REVIEW_ROWS) if is_needed else NEVER

    def keep(self, names: list[Name], kept: list[int]) -> None:
        """Only these features remain. `kept` is the columns that they had."""
        self.uses = self.uses[kept]
        self.on_trial.intersection_update(names)
        self.room = min(max(LEAST_ROOM, 2 * len(names)), self.room)

    def state(self) -> dict[str, Any]:
        return {
            "uses": self.uses.tolist(),
            "waiting": sorted(self.waiting.items(), key=repr),
            "on_trial": sorted(self.on_trial, key=repr),
            "room": self.room,
            "next_review": self.next_review,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.uses = np.array(list(map(int, state["uses"])), np.int64)
        self.waiting = {read_name(name): int(count) for name, count in state["waiting"]}
        self.on_trial = set(map(read_name, state["on_trial"]))
        self.room, self.next_review = int(state["room"]), int(state["next_review"])
