"""What the votes said of each event when it was observed, kept until its label comes."""

from typing import Any

import numpy as np

from sdstream.inputs.examples import Votes
from sdstream.inputs.tables import Floats
from sdstream.native.state import enlarged
from sdstream.persistence.modelfile import expect, expect_array

MOST_EVENTS = 1 << 17
# An event that still waits keeps its place for this many turns of the ring. So when labels take
# longer than one turn, a sample of events still have their votes.
PATIENCE = 16
FREE = -1


class Served:
    def __init__(self, width: int) -> None:
        self.count = 0  # events so far, which is the next one's number
        self._numbers = np.empty(0, np.int64)
        self._votes = np.empty((0, width), np.float32)

    def add(self, votes: Votes) -> Floats:
        """Number the events, and keep their votes."""
        numbers = np.arange(self.count, self.count + len(votes))
        self._make_room(self.count + len(votes))
        for start in range(0, len(votes), MOST_EVENTS):
            part = numbers[start : start + MOST_EVENTS]
            held = self._numbers[part % MOST_EVENTS]
            part = part[(held == FREE) | (part - held >= PATIENCE * MOST_EVENTS)]
            self._numbers[part % MOST_EVENTS] = part
            self._votes[part % MOST_EVENTS] = votes[part - self.count]
        self.count += len(votes)
        return numbers.astype(np.float64)

    def add_one(self, votes: Votes) -> int:
        number, place = self.count, self.count % MOST_EVENTS
        self._make_room(number + 1)
        held = self._numbers.item(place)
        if held == FREE or number - held >= PATIENCE * MOST_EVENTS:
            self._numbers[place], self._votes[place] = number, votes
        self.count += 1
        return number

    def take(self, numbers: Floats) -> Votes:
        """The events' votes, which are then forgotten. NaN where they are not known."""
        votes = np.full((len(numbers), self._votes.shape[1]), np.nan, np.float32)
        rows = np.flatnonzero((numbers >= 0) & (numbers < self.count))
        wanted, firsts = np.unique(numbers[rows].astype(np.int64), return_index=True)
        is_held = self._numbers[wanted % MOST_EVENTS] == wanted
        places = wanted[is_held] % MOST_EVENTS
        votes[rows[firsts[is_held]]], self._numbers[places] = self._votes[places], FREE
        return votes

    def take_one(self, number: Any) -> Votes | None:
        if not isinstance(number, float) or not 0 <= number < self.count:
            return None
        if self._numbers.item(place := int(number) % MOST_EVENTS) != int(number):
            return None
        self._numbers[place] = FREE
        return self._votes[place, :]

    def state(self) -> dict[str, Any]:
        held = self._numbers != FREE
        votes = self._votes[held]
        votes[np.isnan(votes).any(axis=1)] = np.nan  # the rest of an unknown record is left over
        return {"count": self.count, "numbers": self._numbers[held], "votes": votes}

    def restore(self, state: dict[str, Any]) -> None:
        count, shape = state["count"], (len(state["numbers"]), self._votes.shape[1])
        expect(type(count) is int and 0 <= count < 2**53, "the event count")
        numbers = expect_array(state["numbers"], np.int64, shape[:1], "the events' numbers")
        expect(((numbers >= 0) & (numbers < count)).all(), "the events' numbers")
        self.count = count
        self._make_room(count)
        self._numbers[numbers % MOST_EVENTS] = numbers
        votes = expect_array(state["votes"], np.float32, shape, "the events' votes")
        self._votes[numbers % MOST_EVENTS] = votes

    @property
    def memory_bytes(self) -> int:
        return self._numbers.nbytes + self._votes.nbytes

    def _make_room(self, count: int) -> None:
        if len(self._numbers) < min(count, MOST_EVENTS):
            size = min(2 * count, MOST_EVENTS)
            self._votes = enlarged(self._votes, (size, self._votes.shape[1]))
            self._numbers = enlarged(self._numbers, (size,), FREE)
