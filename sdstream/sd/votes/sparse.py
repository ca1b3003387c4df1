"""A softmax regression over category values, pairs of them, the bins of numbers, and tokens.

A value with its weights is the smallest rectangle, and this vote has room for millions. It is
trained by AdaGrad, on each new row and on a few remembered ones.
"""

from typing import Any, ClassVar

import numpy as np

from sdstream.inputs.cells import are_categories
from sdstream.native.bits import cell_bits, is_category, lowest_bit
from sdstream.native.floats import LANES, padded, softmax
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.rng import below, scrambled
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
    aligned,
    enlarged,
)
from sdstream.native.vectors import (
    largest,
    load,
    maximum,
    square_roots,
    store,
    where_less,
    zeros,
)
from sdstream.persistence.modelfile import expect, expect_array
from sdstream.rectangles.bins import unusual
from sdstream.rectangles.ring import last_rows, slot_of
from sdstream.rectangles.saving import within
from sdstream.sd.core import Change, Core, Reading, Vote, expect_classes
from sdstream.sd.crosses import choose_crosses
from sdstream.sd.sizes import Size
from sdstream.sd.texts import (
    MOST_TERMS,
    Terms,
    add_pieces,
    add_term,
    add_words,
    is_text,
    make_terms,
)
from sdstream.sd.vocabulary import ABSENT, Vocabulary, find, put, reserve, stalest

K = np.array(
    [0.12, 0.06, 1.5, 1.5, 0.06, 0.06, 0.25, 0.001, 1, 2, 0.003, 0, 24, 48, 1, 0, 0, 0, 0, 0],
    np.float64,
)
(
    CATEGORY,
    CROSS,
    WORD,
    PIECE,
    FINE,
    COARSE,
    FIRST,
    FORGET,
    REPLAY,
    REPLAY_T,
    SKIP,
    DECAY,
    NUMS,
    CROSSES,
    SALT,
    IDF,
    K16,
    K17,
    K18,
    K19,
) = range(20)

GROUPS = 8  # of neighbouring bins, which also have weights
MOST_BYTES = 128 << 20  # of the weights and their keys
MOST_REMEMBERED = 1 << 22  # terms of past rows

# A term is packed in 32 bits: its row of the table, and below that its value.
VALUE_BITS = 10
VALUE_UNIT = 1 / 2_048
MOST_ENTRIES = 1 << (32 - VALUE_BITS)
_BYTES_BESIDE = 32  # per entry: its key, its last use and up to four places in the index


class SparseRoom(State):
    terms: Terms
    entries: I32  # of each of the `terms`, or ABSENT
    packed: U32  # the terms that have entries
    n_packed: int
    lines: U32  # the packed terms of the numbers


@inline
def _packed(entry: int, value: float) -> int:
    return entry << VALUE_BITS | min(int(value / VALUE_UNIT + 0.5), (1 << VALUE_BITS) - 1)


@tight
def _add_up(table: F32x2, terms: U32, begin: int, end: int, n: int, out: F32, start: int) -> None:
    """`terms` is a ring. The lanes of `out` from n on are left meaningless."""
    width, mask = table.shape[1], len(terms) - 1
    for c in range(0, n, LANES):
        total = zeros(np.float32, LANES)
        for k in range(begin, end):
            term = np.int64(terms[np.uint64(k & mask)])
            weights = load(table, (term >> VALUE_BITS) * width + c, LANES)
            total += weights * np.float32(term & ((1 << VALUE_BITS) - 1))
        store(out, start + c, load(out, start + c, LANES) + total * VALUE_UNIT)


@tight
def _descend(
    vote: "Sparse", table: F32x2, terms: U32, begin: int, end: int, n: int, step: F32
) -> None:
    """A row of the table is a weight for each class, then the squared gradients behind each."""
    width, mask, k_ = table.shape[1], len(terms) - 1, vote.knobs
    for c in range(0, n, LANES):
        gradient = load(step, c, LANES)
        squared = gradient * gradient
        if largest(squared) == 0:
            continue
        kept = where_less(0.0 - squared, 0.0, 1 - k_[FORGET], 1.0)
        for k in range(begin, end):
            here = (np.int64(terms[np.uint64(k & mask)]) >> VALUE_BITS) * width + c
            weights, squares = load(table, here, LANES), load(table, here + width // 2, LANES)
            squares = squares * kept + squared
            # Spare lanes reach into other rows, which are written back as they were.
            rate = 1.0 / square_roots(maximum(squares, 0.0) + k_[FIRST])
            moved = weights + (gradient - weights * square_roots(squared) * k_[DECAY]) * rate
            store(table, here, moved)
            store(table, here + width // 2, squares)


@inline
def _list_lines(vote: "Sparse", core: Core, rows: Any, i: int, lines: U32) -> int:
    bins, n = core.bins, len(vote.numeric)
    fine, coarse = _packed(0, vote.knobs[FINE]), _packed(0, vote.knobs[COARSE])
    for k in range(n):
        f = np.uint64(vote.numeric[k])
        line = bins.first[f] + rows[i, f]
        lines[2 * k] = line << VALUE_BITS | fine
        lines[2 * k + 1] = vote.groups[np.uint64(line)] << VALUE_BITS | coarse
    return 2 * n


@inline
def _key(name: np.uint64, cell: float) -> np.uint64:
    return scrambled(name + np.uint64(cell_bits(cell)))


@kernel
def category_key(name: np.uint64, cell: float) -> np.uint64:
    return _key(name, cell)


@inline
def _add_category(terms: Terms, core: Core, reading: Reading, f: int) -> None:
    cell = reading.cells[0, f]
    if is_category(cell):
        add_term(terms, _key(core.names[f], cell), f, -1, 0, 0)


@inline
def _set_values(terms: Terms, start: int, value: float) -> int:
    for k in range(start, terms.size):
        terms.values[k] = value
    return terms.size


@tight
def _list_terms(vote: "Sparse", terms: Terms, core: Core, reading: Reading) -> None:
    bins, cells, texts, k_ = core.bins, reading.cells, reading.texts, vote.knobs
    terms.size, terms.serial = 0, terms.serial + 1
    for k in range(len(bins.dense)):
        _add_category(terms, core, reading, bins.dense[k])
    for word in range(len(bins.sparse)):
        features = unusual(bins, reading.row, 0, word)
        while features:
            _add_category(terms, core, reading, 64 * word + lowest_bit(features))
            features &= features - np.uint64(1)
    done = _set_values(terms, 0, k_[CATEGORY])
    for k in range(len(vote.crosses)):
        f, g = vote.crosses[k, 0], vote.crosses[k, 1]
        if reading.row[0, f] and reading.row[0, g]:
            key = _key(core.names[f], cells[0, f]) + _key(core.names[g], cells[0, g])
            add_term(terms, scrambled(key), f, g, 0, 0)
    done = _set_values(terms, done, k_[CROSS])
    if reading.is_old or len(texts.starts) == 0:
        return
    for k in range(texts.starts[reading.place], texts.starts[reading.place + 1]):
        if len(texts.keys):
            add_term(terms, texts.keys[k], 0, -1, 0, 0)
            done = _set_values(terms, done, texts.values[k])
            continue
        f, begin, end = texts.spans[k, 0], texts.spans[k, 1], texts.spans[k, 2]
        if not is_category(cells[0, f]):  # an amount with its unit
            continue
        salt = core.names[f] * np.uint64(k_[SALT])
        add_words(terms, texts.letters, f, begin, end, salt)
        done = _set_values(terms, done, k_[WORD] / np.sqrt(terms.size - done + k_[K16]))
        add_pieces(terms, texts.letters, f, begin, end, salt)
        done = _set_values(terms, done, k_[PIECE] / np.sqrt(terms.size - done + k_[K16]))


@tight
def score(vote: "Sparse", room: SparseRoom, core: Core, reading: Reading, row: int) -> None:
    terms, n, start, n_packed = room.terms, core.n_classes, row * len(reading.p), 0
    _list_terms(vote, terms, core, reading)
    for k in range(terms.size):
        room.entries[k] = entry = find(vote.vocabulary, terms.keys[k])
        room.packed[n_packed] = _packed(entry, terms.values[k])
        n_packed += entry != ABSENT
    room.n_packed = n_packed
    n_lines = _list_lines(vote, core, reading.row, 0, room.lines)
    _add_up(
        vote.by_line,
        room.lines,
        0,
        n_lines + _with_intercept(vote, room, n_lines),
        n,
        reading.scores,
        start,
    )
    _add_up(vote.table, room.packed, 0, n_packed, n, reading.scores, start)
    for c in range(n, len(reading.p)):
        reading.scores[start + c] = 0


@inline
def _with_intercept(vote: "Sparse", room: SparseRoom, n_lines: int) -> int:
    room.lines[n_lines] = _packed(len(vote.by_line) - LANES, vote.knobs[CATEGORY])
    return 1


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
        vote.remembered[place] = _packed(entry, terms.values[k])
    vote.starts[slot_of(ring, row)] = vote.n_remembered
    vote.n_remembered += terms.size
    vote.oldest = max(vote.oldest, ring.oldest)
    while vote.starts[slot_of(ring, vote.oldest)] < vote.n_remembered - len(vote.remembered):
        vote.oldest += 1


@tight
def _train(
    vote: "Sparse", room: SparseRoom, core: Core, reading: Reading, row: int, is_scored: bool
) -> None:
    """One step on a row of the ring. If it `is_scored`, `reading.step` has its probabilities."""
    ring, n, step, slot = core.ring, core.n_classes, reading.step, slot_of(core.ring, row)
    begin = end = 0
    if len(vote.starts):
        begin, is_last = vote.starts[slot], row == ring.rows - 1
        end = vote.n_remembered if is_last else vote.starts[slot_of(ring, row + 1)]
    n_lines = 2 * len(vote.numeric) + 1
    if not is_scored:
        _list_lines(vote, core, ring.bins, int(np.int64(slot)), room.lines)
        for c in range(0, n, LANES):
            store(step, c, zeros(np.float32, LANES))
        _add_up(vote.by_line, room.lines, 0, n_lines, n, step, 0)
        _add_up(vote.table, vote.remembered, begin, end, n, step, 0)
        softmax(step, 0, n, step)
    step[ring.classes[slot]] -= 1
    for c in range(0, n, LANES):
        gradient = load(step, c, LANES)
        gradient = where_less(maximum(gradient, 0.0 - gradient), vote.knobs[SKIP], 0.0, gradient)
        store(step, c, gradient * -ring.weights[slot])
    _descend(vote, vote.by_line, room.lines, 0, n_lines, n, step)
    _descend(vote, vote.table, vote.remembered, begin, end, n, step)


@tight
def learn(vote: "Sparse", room: SparseRoom, core: Core, reading: Reading, row: int) -> None:
    ring = core.ring
    if not reading.is_old:
        if len(vote.starts):
            _remember(vote, room, core)
        expect_classes(core, reading, row)
        _train(vote, room, core, reading, ring.rows - 1, True)
    oldest = max(vote.oldest, ring.oldest)
    for _ in range(int(vote.knobs[REPLAY_T if room.terms.size else REPLAY])):
        _train(vote, room, core, reading, oldest + below(vote.rng, ring.rows - oldest), False)


@inline
def _lead(table: F32x2, term: int, reading: Reading) -> float:
    weights = table[term >> VALUE_BITS]
    value = (term & ((1 << VALUE_BITS) - 1)) * VALUE_UNIT
    return float((weights[reading.best] - weights[reading.rival]) * value)


@tight
def share(vote: "Sparse", room: SparseRoom, core: Core, reading: Reading, row: int) -> None:
    terms, shares, weight = room.terms, reading.shares, reading.mix_weights[row]
    for k in range(2 * len(vote.numeric)):
        shares[vote.numeric[k >> 1]] += weight * _lead(vote.by_line, room.lines[k], reading)
    for k in range(terms.size):
        if room.entries[k] != ABSENT:
            half = (
                weight / 2 * _lead(vote.table, _packed(room.entries[k], terms.values[k]), reading)
            )
            f, g = terms.origins[k, 0], terms.origins[k, 1]
            shares[f] += half
            shares[f if g < 0 else g] += half


class Sparse(Vote):
    name: ClassVar = "sparse"
    first_weights: ClassVar = {"sparse": 0.3}
    Room: ClassVar = SparseRoom
    steps: ClassVar = {"score": score, "learn": learn, "share": share}

    # Both tables end in spare rows, which vector loads may touch.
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
    knobs: F64

    def __init__(self) -> None:
        super().__init__(vocabulary=Vocabulary(), rng=np.zeros(1, np.uint64), knobs=K)
        self.table, self.crosses = aligned((LANES, 0), np.float32), np.zeros((0, 2), np.int32)
        self.by_line = aligned((LANES, 0), np.float32)

    def recut(self, core: Core, change: Change) -> None:
        bins, ring, kept = core.bins, core.ring, change.kept
        numeric = bins.dense[bins.numbers[bins.dense] > 1]
        ranked = np.argsort(-change.relevance[numeric], kind="stable")
        old, old_numeric, n_old_lines = self.by_line, self.numeric.tolist(), len(self.groups)
        self.numeric = np.sort(numeric[ranked[: int(K[NUMS])]])
        self._lay_out_lines(core, old.shape[1])
        sources, n_lines = change.new.sources, len(self.groups)
        self.by_line[:n_lines][sources >= 0] = old[sources[sources >= 0]]
        for k, f in enumerate(kept[self.numeric].tolist()):
            if f in old_numeric:
                groups = old[n_old_lines + old_numeric.index(f) * (GROUPS + 1) :][: GROUPS + 1]
                self.by_line[n_lines + k * (GROUPS + 1) :][: GROUPS + 1] = groups
        self.by_line[-LANES] = old[-LANES]

        self.plain, is_prose = _plain_columns(change)
        self.crosses = choose_crosses(self.crosses, core, change, is_prose, int(K[CROSSES]))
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
        n_rows = n_lines + len(self.numeric) * (GROUPS + 1) + LANES
        self.by_line = aligned((n_rows, width), np.float32)

    def resize(self, core: Core, old_capacity: int) -> None:
        n, vocabulary = core.capacity, self.vocabulary
        half = n if n <= LANES else padded(n)
        vocabulary.most = max(
            min(MOST_BYTES // (8 * half + _BYTES_BESIDE), MOST_ENTRIES - 1), 2 * MOST_TERMS
        )
        if vocabulary.size > vocabulary.most and half != self.table.shape[1] // 2:
            self._keep_freshest(core, vocabulary.most)
        self.table, self.by_line = _widened(self.table, half), _widened(self.by_line, half)

    def _keep_freshest(self, core: Core, n: int) -> None:
        old = self.vocabulary
        kept = np.sort(np.argsort(-old.used[: old.size], kind="stable")[:n])
        self._take(old.keys[kept], old.used[kept], self.table[kept], old.most)
        self.oldest = core.ring.rows  # the remembered terms name the old entries

    def _take(self, keys: U64, used: I64, table: F32x2, most: int) -> None:
        self.vocabulary = Vocabulary(keys=keys, used=used, size=len(keys), most=most)
        reserve(self.vocabulary, len(keys))
        self.table = enlarged(table, (len(keys) + LANES, table.shape[1]))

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
            self.table = enlarged(self.table, (len(vocabulary.keys) + LANES, self.table.shape[1]))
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
        packed = self.remembered[places]
        values = (packed & (1 << VALUE_BITS) - 1) * VALUE_UNIT
        return counts, self.vocabulary.keys[packed >> VALUE_BITS], values.astype(np.float32)

    def erase(self, core: Core, column: int, categories: F64, rows: I64) -> I64:
        """Blank these categories, and the terms of these rows and of all that hold a category.

        Returns the rows that were blanked.
        """
        keys = np.array([category_key(core.names[column], cell) for cell in categories], np.uint64)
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
        packed = room.packed[: len(known)]
        weights = self.table[packed >> VALUE_BITS].astype(np.float64)
        values = (packed & (1 << VALUE_BITS) - 1) * VALUE_UNIT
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
        expect(n < MOST_ENTRIES and 0 <= self.vocabulary.hand <= max(n - 1, 0), "the vocabulary")
        expect(len(np.unique(self.vocabulary.keys)) == n, "the vocabulary")
        expect(within(terms >> VALUE_BITS, len(self.table) - LANES + 1), "the remembered terms")
        expect(len(self.starts) in (len(ring.classes), self.n_remembered and -1), "the terms' rows")
        expect(within(self.starts, self.n_remembered + 1), "the terms' rows")
        expect(0 <= self.oldest <= ring.rows, "the terms' rows")


_SAVED_WHOLE = "by_line", "numeric", "crosses", "plain", "starts", "rng"


def _widened(table: F32x2, half: int) -> F32x2:
    if (old := table.shape[1] // 2) == half:
        return table
    wider = aligned((len(table), 2 * half), np.float32)
    wider[:, :old], wider[:, half : half + old] = table[:, :old], table[:, old:]
    return wider


def _plain_columns(change: Change) -> tuple[I32, Any]:
    """The columns that hold no text, and a flag for those that do. An empty column may yet."""
    columns = change.new.sorted_columns  # categories come last
    is_plain, is_prose = np.zeros((2, len(columns)), np.bool_)
    if columns.size:
        has_strings = are_categories(columns[:, -1].copy())
        is_plain = ~np.isnan(columns[:, 0])
        has_strings[change.declared] = False
        text_of = change.text_of() if has_strings.any() else {}
        for f in np.flatnonzero(has_strings).tolist():
            cells = columns[f][are_categories(columns[f])].view(np.int64)
            values = [text_of.get(bits, "") for bits in np.unique(cells).tolist()]
            is_prose[f] = is_text(values, len(cells))
            is_plain[f] = not is_prose[f]
    is_plain[change.declared] = True
    return np.flatnonzero(is_plain).astype(np.int32), is_prose
