"""The hashed terms of a row: its categories, some pairs of them, and the tokens of its text."""

import numpy as np
from numpy.typing import NDArray

from sdstream.inputs.cells import are_categories
from sdstream.native.bits import cell_bits, is_category, lowest_bit
from sdstream.native.jit import inline, kernel, tight
from sdstream.native.rng import scrambled
from sdstream.native.state import I32, I32x2
from sdstream.rectangles.bins import unusual
from sdstream.sd.core import Change, Core, Reading
from sdstream.sd.texts import Terms, add_pieces, add_term, add_words, is_text

# Each kind of term's value, which is its learning rate. Those of a text's tokens are divided by
# the root of their number, and grow with the number of classes, whose scores need a wider range.
CATEGORY, CROSS, WORD, PIECE = 0.12, 0.07, 0.23, 0.08

MOST_CROSSES = 40
CROSSED = 16  # the most telling columns, among which crosses are chosen
FEW_NUMBERS = 4  # bins; a rare number in a column with more is a term too, as exact amounts matter


def sort_out_columns(core: Core, change: Change) -> tuple[I32, I32x2]:
    """The columns that are known to hold no text, and the pairs of columns to take together."""
    columns, bins = change.new.sorted_columns, core.bins  # a column's categories come last
    is_plain, is_prose = np.zeros((2, len(columns)), np.bool_)
    if columns.size:
        is_plain, has_strings = ~np.isnan(columns[:, 0]), are_categories(columns[:, -1].copy())
        has_strings[change.declared] = False
        text_of = change.text_of() if has_strings.any() else {}
        for f in np.flatnonzero(has_strings).tolist():
            cells = columns[f][are_categories(columns[f])].view(np.int64)
            values = [text_of.get(bits, "") for bits in np.unique(cells).tolist()]
            is_prose[f] = is_text(values, len(cells))
            is_plain[f] = not is_prose[f]
    is_plain[change.declared] = True
    n_categories = np.diff(bins.first) - bins.numbers - 2
    crossed = bins.dense[(n_categories[bins.dense] > 1) & ~is_prose[bins.dense]]
    return np.flatnonzero(is_plain).astype(np.int32), _crosses(crossed, change.relevance)


def _crosses(columns: I32, relevance: NDArray[np.float64]) -> I32x2:
    if len(columns) < 2:
        return np.zeros((0, 2), np.int32)
    columns = columns[np.argsort(-relevance[columns], kind="stable")[:CROSSED]]
    pairs = columns[np.column_stack(np.triu_indices(len(columns), 1))]
    return pairs.take(np.argsort(-relevance[pairs].prod(axis=1), kind="stable")[:MOST_CROSSES], 0)


@inline
def _key(name: np.uint64, cell: float) -> np.uint64:
    return scrambled(name + np.uint64(cell_bits(cell)))


@kernel
def key_of(name: np.uint64, cell: float) -> np.uint64:
    """Of one value in the column whose name has this hash."""
    return _key(name, cell)


@inline
def _set_values(terms: Terms, start: int, value: float) -> int:
    for k in range(start, terms.size):
        terms.values[k] = value
    return terms.size


@tight
def list_terms(terms: Terms, crosses: I32x2, core: Core, reading: Reading) -> None:
    bins, names, cells = core.bins, core.names, reading.cells
    terms.size, terms.serial = 0, terms.serial + 1
    for k in range(len(bins.dense)):
        f = bins.dense[k]
        if is_category(cells[0, f]):
            add_term(terms, _key(names[f], cells[0, f]), f, -1, 0, 0)
    for word in range(len(bins.sparse)):
        features = unusual(bins, reading.row, 0, word)
        while features:
            g = 64 * word + lowest_bit(features)
            features &= features - np.uint64(1)
            if is_category(cells[0, g]) or (reading.row[0, g] and bins.numbers[g] > FEW_NUMBERS):
                add_term(terms, _key(names[g], cells[0, g]), g, -1, 0, 0)
    done = _set_values(terms, 0, CATEGORY)
    for k in range(len(crosses)):
        a, b = crosses[k, 0], crosses[k, 1]
        if reading.row[0, a] and reading.row[0, b]:
            both = _key(names[a], cells[0, a]) + _key(names[b], cells[0, b])
            add_term(terms, scrambled(both), a, b, 0, 0)
    _set_values(terms, done, CROSS)
    if not reading.is_old and len(reading.texts.starts):
        _list_tokens(terms, core, reading)


@inline
def _list_tokens(terms: Terms, core: Core, reading: Reading) -> None:
    texts, done, bits = reading.texts, terms.size, np.log2(max(core.n_classes, 2))
    for k in range(texts.starts[reading.place], texts.starts[reading.place + 1]):
        if len(texts.keys):
            add_term(terms, texts.keys[k], 0, -1, 0, 0)
            done = _set_values(terms, done, texts.values[k])
            continue
        f, begin, end = texts.spans[k, 0], texts.spans[k, 1], texts.spans[k, 2]
        if is_category(reading.cells[0, f]):  # and not an amount with its unit
            add_words(terms, texts.letters, f, begin, end, core.names[f])
            done = _set_values(terms, done, np.sqrt(bits) * WORD / np.sqrt(terms.size - done))
            add_pieces(terms, texts.letters, f, begin, end, core.names[f])
            done = _set_values(terms, done, bits * PIECE / np.sqrt(terms.size - done))
