"""The stored points as places, their distances from a few queries, and the vote taken on them."""

import numpy as np

from sdstream.devroye.points import TILE, Points, held
from sdstream.inputs.batches import Floats
from sdstream.native.bits import cell_bits, is_category, lowest_bit
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import (
    F32,
    F64,
    I32,
    I64,
    F32x2,
    F32x3,
    I32x2,
    I32x3,
    State,
    enlarged,
    opened,
)
from sdstream.native.vectors import less, load

MISSING = 0x7FC0_0000  # the code of a missing value; other NaNs are categories
GROUP = 16  # queries that share one pass over the store
SPARE = GROUP  # one more row of distances, for a rule's own use


class Space(State):
    """A place is a cell as float32 on a common scale; a code is the same memory read as int32."""

    points: Points
    places: F32x3  # laid out like the points' cells
    codes: I32x3
    present: F32  # per slot: how many features the point holds
    mismatch: float  # the gap between two things that are neither equal nor both numbers
    n_features: int
    plain_since: int  # from this row of the stream on, every feature of every row is a number

    queries: F32x2
    query_codes: I32x2
    columns: I32x2  # per query: the columns that it holds
    n_columns: I64
    is_plain: int  # the queries and all points hold nothing but numbers

    distances: F32x2  # (query, slot)
    keys: I32x2  # the distances as integers, which sort alike and compare faster
    scratch: I32

    # The outcome of a vote: who took part, and with what say before the rows' own weights.
    voters: I32
    votes: F64
    n_voters: int

    def follow(self) -> None:
        """Take the shape of the point store."""
        tiles, width, _ = shape = self.points.cells.shape
        if self.places.shape == shape:
            return
        self.places = enlarged(self.places, shape, np.nan)
        self.codes = self.places.view(np.int32)
        self.present = enlarged(self.present, (tiles * TILE,))
        self.queries = enlarged(self.queries, (GROUP, width))
        self.query_codes = self.queries.view(np.int32)
        self.columns = enlarged(self.columns, (GROUP, width))
        self.n_columns = enlarged(self.n_columns, (GROUP,))
        self.distances = enlarged(self.distances, (GROUP + 1, tiles * TILE))
        self.keys = self.distances.view(np.int32)
        self.scratch = enlarged(self.scratch, (tiles * TILE,))
        self.voters = enlarged(self.voters, (tiles * TILE,))
        self.votes = enlarged(self.votes, (tiles * TILE,))

    def clear(self, columns: list[int], n_features: int) -> None:
        """No stored point holds these columns any more."""
        self.present -= (self.codes[:, columns] != MISSING).sum(axis=1).ravel()
        self.codes[:, columns] = MISSING
        self.n_features = n_features
        if columns:
            self.plain_since = self.points.seen

    def recount(self) -> None:
        """Bring the summaries in line with places that were all written anew."""
        self.present[:] = (self.codes != MISSING).sum(axis=1).ravel()
        numbers = self.places.size - int(np.count_nonzero(np.isnan(self.places)))
        self.plain_since = 0 if numbers == self.points.held * self.n_features else self.points.seen


@inline
def code_of(cell: float) -> int:
    """The place of a cell that holds no number. A category keeps 22 bits of its hash."""
    return MISSING + 1 + int(cell_bits(cell) % (2**22 - 1)) if is_category(cell) else MISSING


@kernel
def settle(address: int) -> None:
    """Give the newest point the place of the first query."""
    space = opened(Space, address)
    slot = (space.points.seen - 1) % space.points.limit
    present = numbers = 0
    for column in range(space.codes.shape[1]):
        space.codes[slot // TILE, column, slot % TILE] = space.query_codes[0, column]
        present += space.query_codes[0, column] != MISSING
        numbers += space.queries[0, column] == space.queries[0, column]
    space.present[slot] = present
    if numbers < space.n_features:
        space.plain_since = space.points.seen


@tight
def enlist(space: Space, keys: I32, bound: int) -> int:
    """Make voters of the points whose key is at most `bound`. Their keys go to `scratch`."""
    n, voters, scratch = 0, space.voters, space.scratch
    for start in range(0, held(space.points), TILE):
        mask = less(load(keys, start, TILE), bound + 1)
        while mask:
            slot = start + lowest_bit(mask)
            voters[n], scratch[n] = slot, keys[slot]
            n += 1
            mask &= mask - np.uint64(1)
    return n


@kernel
def tally(address: int, out: Floats, row: int) -> None:
    """Write each class's share of the vote to a row of `out`."""
    space = opened(Space, address)
    classes, weights = space.points.classes, space.points.weights
    shares, voters, votes = out[row], space.voters, space.votes
    for c in range(len(shares)):
        shares[c] = 0
    for i in range(space.n_voters):
        slot = np.uint32(voters[i])
        shares[np.uint32(classes[slot])] += votes[i] * weights[slot]
    total = 0.0
    for share in shares:
        total += share
    for c in range(len(shares)):
        shares[c] /= total
