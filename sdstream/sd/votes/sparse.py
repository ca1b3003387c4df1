"""A softmax regression over category values, pairs of them, the bins of numbers, and tokens.

A value with its weights is the smallest rectangle, and this vote has room for millions. It is
trained on each new row and on a few remembered ones.
"""

from typing import Any, ClassVar

import numpy as np

from sdstream.native.floats import LANES, leading, softmax
from sdstream.native.jit import inline, tight
from sdstream.native.rng import below
from sdstream.native.state import (
    F32,
    F64,
    I32,
    I64,
    U32,
    U64,
    F32x2,
    I32x2,
    State,
    U8x2,
    aligned,
    enlarged,
)
from sdstream.native.vectors import load, maximum, store, where_less, zeros
from sdstream.persistence.modelfile import expect, expect_array
from sdstream.rectangles.ring import last_rows, slot_of
from sdstream.rectangles.saving import within
from sdstream.sd.adagrad import (
    MOST_ROWS,
    SPARE_ROWS,
    VALUE_BITS,
    VALUE_MASK,
    VALUE_UNIT,
    add_scores,
    descend,
    lead,
    packed,
    row_width,
    widened,
)
from sdstream.sd.core import Change, Core, Reading, Vote, expect_classes
from sdstream.sd.sizes import Size
from sdstream.sd.terms import CATEGORY, key_of, list_terms, sort_out_columns
from sdstream.sd.texts import MOST_TERMS, Terms, make_terms
from sdstream.sd.vocabulary import ABSENT, BYTES_PER_KEY, Vocabulary, find, put, reserve, stalest

MOST_NUMERIC = 10  # the most telling columns of numbers, whose bins have weights
GROUPS = 8  # of a column's neighbouring bins, which have weights too
BIN, GROUP = 0.04, 0.07  # their values
# Old rows replayed for each new one with hashed terms: more with many classes, and early on.
REPLAYS, MANY_CLASSES, EARLY_REPLAYS, EARLY_ROWS = 2, 8, 4, 1_000
NEGLIGIBLE = 0.003  # a gradient that is skipped, which makes many classes cheap

MOST_BYTES = 128 << 20  # of the weights and their keys
MOST_REMEMBERED = 1 << 22  # terms of past rows


class SparseRoom(State):
    terms: Terms
    entries: I32  # of each of the `terms`, or ABSENT
    packed: U32  # the terms that have entries
    lines: U32  # the packed terms of the numbers, and the intercept


@inline
def _list_lines(vote: "Sparse", core: Core, rows: U8x2, i: int, lines: U32) -> None:
    bins, n = core.bins, len(vote.numeric)
    for k in range(n):
        f = np.uint64(vote.numeric[k])
        line = bins.first[f] + rows[i, f]
        lines[2 * k] = packed(line, BIN)
        lines[2 * k + 1] = packed(vote.groups[np.uint64(line)], GROUP)
    lines[2 * n] = packed(len(vote.by_line) - SPARE_ROWS, CATEGORY)


@tight
def score(vote: "Sparse", room: SparseRoom, core: Core, reading: Reading, row: int) -> None:
    terms, n, scores, n_known = (
        room.terms,
        core.n_classes,
        reading.scores[row * len(reading.p) :],
        0,
    )
    list_terms(terms, vote.crosses, core, reading)
    for k in range(terms.size):
        room.entries[k] = entry = find(vote.vocabulary, terms.keys[k])
        room.packed[n_known] = packed(entry, terms.values[k])
        n_known += entry != ABSENT
    _list_lines(vote, core, reading.row, 0, room.lines)
    add_scores(vote.by_line, room.lines, 0, 2 * len(vote.numeric) + 1, n, scores)
    if n_known:
        add_scores(vote.table, room.packed, 0, n_known, n, scores)
    last = (n - 1) & -LANES
    store(scores, last, leading(load(scores, last, LANES), n - last, 0.0))


@inline
def is_cramped(vote: "Sparse", room: SparseRoom, core: Core) -> bool:
    """Whether `grow` must be called before the row in `room` is learned."""
    n, vocabulary = room.terms.size, vote.vocabulary
    return n > 0 and (
        min(vocabulary.size + n, vocabulary.most) > len(vocabulary.keys)
        or min(vote.n_remembered + n, MOST_REMEMBERED) > len(vote.remembered)
    )


@tight
def _remember(vote: "Sparse", room: SparseRoom, core: Core) -> None:
    """Give the new row's terms entries, and keep them for replay."""
    vocabulary, terms, ring, row = vote.vocabulary, room.terms, core.ring, core.ring.rows - 1
    for k in range(terms.size):
        if room.entries[k] != ABSENT:
            vocabulary.used[room.entries[k]] = row
    for k in range(terms.size):
        entry = room.entries[k]
        if entry == ABSENT:  # unless the row has it twice
            entry = find(vocabulary, terms.keys[k])
        if entry == ABSENT:
            entry = vocabulary.size
            if entry >= vocabulary.most:
                entry = stalest(vocabulary)
                vote.oldest = max(vote.oldest, min(vocabulary.used[entry] + 1, row))
                for c in range(vote.table.shape[1]):
                    vote.table[entry, c] = 0
            put(vocabulary, terms.keys[k], entry)
            vocabulary.used[entry] = row
        place = (vote.n_remembered + k) & (len(vote.remembered) - 1)
        vote.remembered[place] = packed(entry, terms.values[k])
    vote.starts[slot_of(ring, row)] = vote.n_remembered
    vote.n_remembered += terms.size
    vote.oldest = max(vote.oldest, ring.oldest)
    while vote.starts[slot_of(ring, vote.oldest)] < vote.n_remembered - len(vote.remembered):
        vote.oldest += 1


@tight
def _train(vote: "Sparse", room: SparseRoom, core: Core, step: F32, row: int, is_new: bool) -> None:
    """One step on a row of the ring. For the new row, `step` already has its probabilities."""
    ring, n, slot = core.ring, core.n_classes, slot_of(core.ring, row)
    begin, end, n_lines = 0, 0, 2 * len(vote.numeric) + 1
    if len(vote.starts):
        begin, is_last = vote.starts[slot], row == ring.rows - 1
        end = vote.n_remembered if is_last else vote.starts[slot_of(ring, row + 1)]
    if not is_new:
        _list_lines(vote, core, ring.bins, int(np.int64(slot)), room.lines)
        for c in range(0, n, LANES):
            store(step, c, zeros(np.float32, LANES))
        add_scores(vote.by_line, room.lines, 0, n_lines, n, step)
        add_scores(vote.table, vote.remembered, begin, end, n, step)
        softmax(step, 0, n, step)
    step[ring.classes[slot]] -= 1
    for c in range(0, n, LANES):
        gradient = load(step, c, LANES)
        gradient = where_less(maximum(gradient, 0.0 - gradient), NEGLIGIBLE, 0.0, gradient)
        store(step, c, gradient * -ring.weights[slot])
    descend(vote.by_line, room.lines, 0, n_lines, n, step)
    if end > begin:
        descend(vote.table, vote.remembered, begin, end, n, step)


@tight
def learn(vote: "Sparse", room: SparseRoom, core: Core, reading: Reading, row: int) -> None:
    ring = core.ring
    if not reading.is_old:
        if len(vote.starts):
            _remember(vote, room, core)
        expect_classes(core, reading, row)
        _train(vote, room, core, reading.step, ring.rows - 1, True)
    # The bins of numbers gain too little from replay to pay for it.
    if room.terms.size or reading.is_old:
        oldest = max(vote.oldest, ring.oldest)
        span = ring.rows - oldest
        n_replays = REPLAYS * (2 if core.n_classes > MANY_CLASSES else 1)
        n_replays += EARLY_REPLAYS * EARLY_ROWS // (EARLY_ROWS + ring.rows)
        for _ in range(n_replays if span else 0):
            _train(vote, room, core, reading.step, oldest + below(vote.rng, span), False)


@tight
def share(vote: "Sparse", room: SparseRoom, core: Core, reading: Reading, row: int) -> None:
    terms, shares, weight = room.terms, reading.shares, reading.mix_weights[row]
    best, rival = reading.best, reading.rival
    for k in range(2 * len(vote.numeric)):
        shares[vote.numeric[k >> 1]] += weight * lead(vote.by_line, room.lines[k], best, rival)
    for k in range(terms.size):
        if room.entries[k] != ABSENT:
            term, f, g = (
                packed(room.entries[k], terms.values[k]),
                terms.origins[k, 0],
                terms.origins[k, 1],
            )
            half = weight * lead(vote.table, term, best, rival) / 2
            shares[f] += half
            shares[f if g < 0 else g] += half


class Sparse(Vote):
    name: ClassVar = "sparse"
    first_weights: ClassVar = {"sparse": 0.3}
    Room: ClassVar = SparseRoom
    steps: ClassVar = {"score": score, "learn": learn, "share": share}

    table: F32x2  # a row per entry of the vocabulary
    by_line: F32x2  # a row per line, then per group of each numeric column, then the intercept
    vocabulary: Vocabulary
    numeric: I32  # the columns whose bins have weights
    groups: I32  # per line, its group's row of `by_line`
    crosses: I32x2  # pairs of columns whose values are also taken together
    plain: I32  # the columns that are known to hold no text
    remembered: U32  # a ring of past rows' packed terms
    n_remembered: int
    starts: I64  # per slot of the model's ring, its first term; empty until a row has a term
    oldest: int  # the first row whose terms are still right
    rng: U64

    def __init__(self) -> None:
        super().__init__(vocabulary=Vocabulary(), rng=np.zeros(1, np.uint64))
        self.table, self.crosses = aligned((SPARE_ROWS, 0), np.float32), np.zeros((0, 2), np.int32)
        self.by_line = aligned((SPARE_ROWS, 0), np.float32)

    def recut(self, core: Core, change: Change) -> None:
        bins, ring, kept = core.bins, core.ring, change.kept
        numeric = bins.dense[bins.numbers[bins.dense] > 1]
        ranked = np.argsort(-change.relevance[numeric], kind="stable")
        old, old_numeric, n_old_lines = self.by_line, self.numeric.tolist(), len(self.groups)
        self.numeric = np.sort(numeric[ranked[:MOST_NUMERIC]])
        self._lay_out_lines(core, old.shape[1])
        sources, n_lines = change.new.sources, len(self.groups)
        self.by_line[:n_lines][sources >= 0] = old[sources[sources >= 0]]
        for k, f in enumerate(kept[self.numeric].tolist()):
            if f in old_numeric:
                groups = old[n_old_lines + old_numeric.index(f) * (GROUPS + 1) :][: GROUPS + 1]
                self.by_line[n_lines + k * (GROUPS + 1) :][: GROUPS + 1] = groups
        self.by_line[-SPARE_ROWS] = old[-SPARE_ROWS]

        self.plain, self.crosses = sort_out_columns(core, change)
        if len(self.starts) not in (0, len(ring.classes)):
            starts, rows = self.starts, last_rows(ring, len(self.starts), len(ring.classes))
            self.starts = aligned(len(ring.classes), np.int64)
            self.starts[rows % len(self.starts)] = starts[rows % len(starts)]

    def _lay_out_lines(self, core: Core, width: int) -> None:
        bins, n_lines = core.bins, int(core.bins.first[-1])
        self.groups = np.zeros(n_lines, np.int32)
        for k, f in enumerate(self.numeric.tolist()):
            first, n = bins.first[f], bins.numbers[f]
            self.groups[first : bins.first[f + 1]] = group = n_lines + k * (GROUPS + 1)
            self.groups[first + 1 : first + 1 + n] = group + 1 + np.arange(n) * GROUPS // n
        n_rows = n_lines + len(self.numeric) * (GROUPS + 1) + SPARE_ROWS
        self.by_line = aligned((n_rows, width), np.float32)

    def resize(self, core: Core, old_capacity: int) -> None:
        width, vocabulary = row_width(core.capacity), self.vocabulary
        fitting = MOST_BYTES // (4 * width + BYTES_PER_KEY)
        vocabulary.most = min(max(fitting, 2 * MOST_TERMS), MOST_ROWS - 1)
        if len(vocabulary.keys) > vocabulary.most and width != self.table.shape[1]:
            self._keep_freshest(core, vocabulary.most)
        self.table, self.by_line = widened(self.table, width), widened(self.by_line, width)

    def _keep_freshest(self, core: Core, n: int) -> None:
        old = self.vocabulary
        kept = np.sort(np.argsort(-old.used[: old.size], kind="stable")[:n])
        self._take(old.keys[kept], old.used[kept], self.table[kept], old.most)
        if len(kept) < old.size:  # the remembered terms name the old entries
            self.oldest, self.remembered[:] = core.ring.rows, 0
        else:
            self.vocabulary.hand = old.hand

    def _take(self, keys: U64, used: I64, table: F32x2, most: int) -> None:
        self.vocabulary = Vocabulary(keys=keys, used=used, size=len(keys), most=most)
        reserve(self.vocabulary, len(keys))
        self.table = enlarged(table, (len(keys) + SPARE_ROWS, table.shape[1]))

    def make_room(self, core: Core) -> SparseRoom:
        width = len(core.names)
        has_terms = len(self.starts) or len(self.plain) < width or len(self.crosses)
        most = MOST_TERMS if has_terms else min(width, MOST_TERMS)
        return SparseRoom(
            terms=make_terms(most),
            entries=aligned(most, np.int32),
            packed=aligned(1 << most.bit_length(), np.uint32),
            lines=aligned(1 << (2 * len(self.numeric) + 1).bit_length(), np.uint32),
        )

    def grow(self, core: Core, room: SparseRoom) -> None:
        n, vocabulary = room.terms.size, self.vocabulary
        if vocabulary.size + n > len(vocabulary.keys):
            n_entries = min(max(2 * (vocabulary.size + n), 256), vocabulary.most)
            reserve(vocabulary, max(n_entries, vocabulary.size))
            self.table = enlarged(
                self.table, (len(vocabulary.keys) + SPARE_ROWS, self.table.shape[1])
            )
        n_terms = min(1 << (self.n_remembered + n).bit_length(), MOST_REMEMBERED)
        self.remembered = enlarged(self.remembered, (max(n_terms, len(self.remembered)),))
        self.starts = enlarged(self.starts, (len(core.ring.classes),))

    def _places(self, core: Core, rows: I64) -> tuple[I64, I64]:
        """How many terms each of these rows of the ring still has, and where they all are."""
        if not len(self.starts):
            return np.zeros(len(rows), np.int64), np.zeros(0, np.int64)
        begins, ends = (self.starts[(rows + k) % len(self.starts)] for k in range(2))
        ends[rows == core.ring.rows - 1] = self.n_remembered
        counts = (ends - begins) * (rows >= self.oldest)
        places = np.repeat(begins - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        return counts, places % len(self.remembered)

    def terms_of(self, core: Core, rows: I64) -> tuple[I64, U64, F32]:
        """The number of terms in each of these rows, and the terms' keys and values."""
        counts, places = self._places(core, rows)
        terms = self.remembered[places]
        values = (terms & VALUE_MASK) * VALUE_UNIT
        return counts, self.vocabulary.keys[terms >> VALUE_BITS], values.astype(np.float32)

    def erase(self, core: Core, column: int, categories: F64, rows: I64) -> I64:
        """Blank these categories, and the terms of these rows and of all that hold a category.

        Returns the rows that were blanked.
        """
        keys = np.array([key_of(core.names[column], cell) for cell in categories], np.uint64)
        held = np.arange(max(self.oldest, core.ring.oldest), core.ring.rows)
        counts, places = self._places(core, held)
        owners, entries = np.repeat(held, counts), np.isin(self.vocabulary.keys, keys)
        rows = np.union1d(rows, owners[entries[self.remembered[places] >> VALUE_BITS]])
        self.remembered[places[np.isin(owners, rows)]] = 0
        self.table[: len(entries)][entries] = 0
        return rows

    def leads(self, room: SparseRoom, best: int, rival: int) -> tuple[I32x2, F64]:
        """For each term of the row in `room`, its `Terms.origins` and its part of the lead."""
        known = np.flatnonzero(room.entries[: room.terms.size] != ABSENT)
        terms = room.packed[: len(known)]
        weights = self.table[terms >> VALUE_BITS].astype(np.float64)
        values = (terms & VALUE_MASK) * VALUE_UNIT
        return room.terms.origins[known], (weights[:, best] - weights[:, rival]) * values

    def state(self, core: Core) -> dict[str, Any]:
        vocabulary, n = self.vocabulary, self.vocabulary.size
        return {
            "keys": vocabulary.keys[:n],
            "used": vocabulary.used[:n],
            "table": self.table[:n],
            "remembered": self.remembered[: self.n_remembered],
            "numbers": [self.n_remembered, self.oldest, vocabulary.hand],
        } | {name: getattr(self, name) for name in _SAVED_WHOLE}

    def restore(self, core: Core, size: Size, saved: dict[str, Any]) -> None:
        def array(name: str, *shape: int) -> Any:
            like = getattr(self.vocabulary if name in ("keys", "used") else self, name)
            shape = shape or (len(saved[name]), *like.shape[1:])
            return expect_array(saved[name], like.dtype, shape, f"the sparse vote's {name}")

        self.resize(core, 0)
        if not saved:  # from a release without this vote
            return self._lay_out_lines(core, self.table.shape[1])
        width, ring, n, most = len(core.names), core.ring, len(saved["keys"]), self.vocabulary.most
        for name in "numeric", "crosses", "plain":
            setattr(self, name, array(name))
            expect(within(getattr(self, name), width), f"the sparse vote's {name}")
        self._lay_out_lines(core, self.table.shape[1])
        self.by_line[:] = array("by_line", *self.by_line.shape)
        self._take(array("keys"), array("used", n), array("table", n, self.table.shape[1]), most)
        self.n_remembered, self.oldest, self.vocabulary.hand = saved["numbers"]
        self.rng, self.starts, terms = array("rng", 1), array("starts"), array("remembered")
        n_terms = min(1 << self.n_remembered.bit_length(), MOST_REMEMBERED)
        expect(len(terms) == min(self.n_remembered, n_terms), "the remembered terms")
        self.remembered = enlarged(terms, (n_terms if len(self.starts) else 0,))
        expect(np.isfinite(self.table).all() and np.isfinite(self.by_line).all(), "sparse weights")
        expect(n < MOST_ROWS and 0 <= self.vocabulary.hand <= max(n - 1, 0), "the vocabulary")
        expect(len(np.unique(self.vocabulary.keys)) == n, "the vocabulary")
        expect(
            within(terms >> VALUE_BITS, len(self.table) - SPARE_ROWS + 1), "the remembered terms"
        )
        expect(len(self.starts) in (len(ring.classes), self.n_remembered and -1), "the terms' rows")
        expect(within(self.starts, self.n_remembered + 1), "the terms' rows")
        expect(0 <= self.oldest <= ring.rows, "the terms' rows")


_SAVED_WHOLE = "by_line", "numeric", "crosses", "plain", "starts", "rng"
