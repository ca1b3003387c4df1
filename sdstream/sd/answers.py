"""From a row's cells to its probabilities, its served record and its features' shares."""

import numpy as np

from sdstream.native.bits import cell_bits, popcount
from sdstream.native.floats import LANES, leading, log, softmax
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import F32, F64, I32, I64, F32x2, F64x2, State, opened
from sdstream.native.vectors import largest, less, load, store, zeros
from sdstream.rectangles.bins import bin_row
from sdstream.rectangles.index import find_cover
from sdstream.sd.ballot import N_SCORES, score_cheaply, score_dearly, share_votes
from sdstream.sd.core import Core, Reading
from sdstream.sd.mix import Mix, combine, record_served
from sdstream.sd.pairs import derive
from sdstream.sd.runs import Runs
from sdstream.sd.texts import Texts
from sdstream.sd.unknown import Unknown, is_unknown
from sdstream.sd.votes.rectangles import Rectangles
from sdstream.sd.votes.sparse import Sparse


class Learner(State):
    core: Core
    mix: Mix
    unknown: Unknown
    runs: Runs
    reading: Reading
    rectangles: Rectangles  # these two votes are also called by name
    sparse: Sparse
    longest_round: int
    round_end: int
    faded: int  # the row count when counts last faded
    next_recut: int
    n_recuts: int
    n_corrections: int  # in a row
    n_refreshed: int  # old rows that were learned again in this round
    wants_worker: int
    needs: int  # why `learn` last returned to Python


class Rows(State):
    """A call's arrays, of which those that it does not use are empty.

    Those of a single row are bound once, which saves a microsecond a row.
    """

    cells: F64x2
    texts: Texts
    out: F64x2
    served: F32x2  # written for rows that are answered, and read for rows that are learned
    shares: F64x2
    shift: F64  # per class, what balancing adds to its score
    # Of rows to learn
    classes: I32
    weights: F64
    replaced: I32
    is_released: int  # they are not checked for runs
    # Of rows that are answered while others are learned
    arrived: I64
    n_answered: int


@inline
def take_row(reading: Reading, cells: F64x2, i: int, width: int) -> None:
    for f in range(width):
        reading.cells[0, f] = cells[i, f]


@tight
def read(model: Learner, reading: Reading) -> None:
    """Work out the probabilities of the row in `reading.cells`."""
    core, scores, stride, n = model.core, reading.scores, len(reading.p), model.core.n_classes
    derive(core.pairs, reading.cells, 0)
    bin_row(core.bins, reading.cells, 0, reading.row, 0)
    find_cover(core.bins, core.job.indexes[core.job.live], reading.row, 0, reading.cover)
    for c in range(0, N_SCORES * stride, LANES):
        store(scores, c, zeros(np.float32, LANES))
    score_cheaply(core, reading)
    combine(model.mix, model.mix.offsets, scores, stride)
    if _is_close(scores, N_SCORES * stride, n, reading.margin):
        score_dearly(core, reading)
        combine(model.mix, model.mix.offsets, scores, stride)
    softmax(scores, N_SCORES * stride, n, reading.p)
    n_unknown = 0
    for k in range(len(model.unknown.features)):
        n_unknown += is_unknown(model.unknown, k, reading.row)
    reading.n_unknown = n_unknown


@inline
def _is_close(scores: F32, start: int, n: int, margin: float) -> bool:
    top = np.float32(-np.inf)
    for c in range(0, n, LANES):
        top = max(top, largest(leading(load(scores, start + c, LANES), n - c, -1e30)))
    rivals = 0
    for c in range(0, n, LANES):
        rivals += popcount(
            less(top - margin, leading(load(scores, start + c, LANES), n - c, -1e30))
        )
    return rivals > 1


@tight
def _read_with_donors(model: Learner, reading: Reading) -> None:
    """Leave the mean of the probabilities, and the rest of the reading as the last donor's."""
    unknown, mean, stride = model.unknown, reading.step, len(reading.p)
    is_lent, n_unknown = reading.shares, reading.n_unknown
    for k in range(len(unknown.features)):
        is_lent[k] = is_unknown(unknown, k, reading.row)
    for c in range(0, stride, LANES):
        store(mean, c, zeros(np.float32, LANES))
    for donor in range(len(unknown.donors)):
        for k in range(len(unknown.features)):
            if is_lent[k]:
                reading.cells[0, unknown.features[k]] = unknown.donors[donor, k]
        read(model, reading)
        for c in range(0, stride, LANES):
            store(
                mean, c, load(mean, c, LANES) + load(reading.p, c, LANES) * unknown.weights[donor]
            )
    for c in range(0, stride, LANES):
        store(reading.p, c, load(mean, c, LANES))
        store(reading.scores, N_SCORES * stride + c, log(load(mean, c, LANES) + 1e-30))
    reading.n_unknown = n_unknown


@inline
def read_row(model: Learner, reading: Reading, rows: Rows, i: int) -> None:
    take_row(reading, rows.cells, i, rows.cells.shape[1])
    reading.texts, reading.place, reading.is_old = rows.texts, i, 0
    read(model, reading)
    reading.is_current = 1


@tight
def write_answer(model: Learner, reading: Reading, out: F64x2, i: int) -> None:
    if reading.n_unknown:
        _read_with_donors(model, reading)
        reading.is_current = 0
    mass = 0.0
    for c in range(out.shape[1]):
        mass += reading.p[c]
    for c in range(out.shape[1]):
        out[i, c] = reading.p[c] / mass


@tight
def answer(model: Learner, reading: Reading, rows: Rows, i: int) -> None:
    core = model.core
    read_row(model, reading, rows, i)
    write_answer(model, reading, rows.out, i)
    if len(rows.served):
        rows.served[i, 0] = np.nan
    if core.n_classes < 2:
        return
    if len(rows.served) and not reading.n_unknown:
        _rank(reading, core.n_classes, rows.shift[:0])
        record_served(model.mix, reading, core.n_classes, core.ring.rows, rows.served[i])
    if len(rows.shares):
        _rank(reading, core.n_classes, rows.shift)
        _share(model, reading, rows, i)


@tight
def _rank(reading: Reading, n_classes: int, shift: F64) -> None:
    start, top, second = N_SCORES * len(reading.p), -np.inf, -np.inf
    reading.best, reading.rival = 0, 1
    for c in range(n_classes):
        score = reading.scores[start + c] + (shift[c] if len(shift) else 0.0)
        if score > top:
            top, second, reading.best, reading.rival = score, top, c, reading.best if c else 1
        elif score > second:
            second, reading.rival = score, c


@tight
def _share(model: Learner, reading: Reading, rows: Rows, i: int) -> None:
    shares, pairs, unknown = reading.shares, model.core.pairs, model.unknown
    for f in range(len(shares)):
        shares[f] = 0
    share_votes(model.core, reading)
    for k in range(len(pairs)):
        half = shares[len(shares) - len(pairs) + k] / 2
        shares[pairs[k, 0]] += half
        shares[pairs[k, 1]] += half
    for k in range(len(unknown.features) if reading.n_unknown else 0):
        f = unknown.features[k]
        if cell_bits(rows.cells[i, f]) != cell_bits(reading.cells[0, f]):  # a donor lent it
            shares[f] = 0
    for f in range(rows.shares.shape[1]):
        rows.shares[i, f] = shares[f]


@kernel
def predict(address: int, reading_address: int, rows_address: int) -> None:
    model, rows = opened(Learner, address), opened(Rows, rows_address)
    for i in range(len(rows.cells)):
        answer(model, opened(Reading, reading_address), rows, i)
