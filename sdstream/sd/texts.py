"""Which columns hold text, and how a text becomes tokens: words, word pairs and pieces of words."""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from sdstream.inputs.rows import Name, Row
from sdstream.inputs.tables import Batch, Table
from sdstream.native.jit import inline, tight
from sdstream.native.rng import scrambled
from sdstream.native.state import F32, I64, U32, U64, I32x2, State, aligned

MOST_TERMS = 4_096  # of one row; the rest of a longer text is not read
PIECE = 4  # letters, counting a word's two ends
WORDS_IN_PROSE = 3
VARIED = 0.05  # distinct values per row, above which short strings are read as text too

_SPACE, _LETTER, _DIGIT, _SIGN = range(4)  # a sign is a word by itself
_FIRST_IDEOGRAPH = 0x2E80  # from here on, most characters are whole words or syllables
_WORD = re.compile(r"[\u2e80-\U0010ffff]|[^\W_]+")
_CODE = re.compile(r"[a-z]*\d[a-z\d]*|[a-f\d-]{32,36}", re.I | re.A)  # such as N14228, or a UUID
_PAIR_SALT, _PIECE_SALT = np.uint64(1 << 40), np.uint64(2 << 40)


class Texts(State):
    """The text of some rows. Row i has the spans from `starts[i]` to `starts[i + 1]`."""

    starts: I64  # empty if no row has text
    spans: I32x2  # a column, and where its text begins and ends in `letters`
    letters: U32  # lower-cased code points
    # A merge has only the terms that the texts once gave. Then `starts` counts these.
    keys: U64
    values: F32


class Terms(State):
    """The hashed terms of one row, without repeats."""

    keys: U64
    values: F32
    origins: I32x2  # a column, another column or -1, and the span of the words in `Texts.letters`
    size: int
    seen: U64  # a small set of this row's keys
    serial: int  # differs from row to row, so that `seen` need not be cleared


NO_TEXTS = Texts()


def make_terms(most: int) -> Terms:
    return Terms(
        keys=aligned(most, np.uint64),
        values=aligned(most, np.float32),
        origins=aligned((most, 4), np.int32),
        seen=aligned(MOST_TERMS if most >= MOST_TERMS else 0, np.uint64),
    )


def is_text(values: list[str], n_rows: int) -> bool:
    """Whether a column is worth splitting into tokens, given the distinct values in some rows."""
    some = values[:: len(values) // 32 + 1]
    if 2 * sum(bool(_CODE.fullmatch(value)) for value in some) >= len(some):
        return False
    n_words = sum(len(_WORD.findall(value, 0, 200)) for value in some)
    return len(values) > VARIED * n_rows or n_words >= WORDS_IN_PROSE * len(some)


def read_texts(batch: Batch, columns: Mapping[Name, int]) -> Texts:
    """The strings that a batch has in these columns."""
    if not columns or not len(batch):
        return NO_TEXTS
    if not isinstance(batch, Table):
        found = [row_texts(row, columns) for row in batch]
        return pack_texts([len(texts) for texts in found], [t for texts in found for t in texts])
    coded = sorted((columns[batch.names[j]], j) for j in batch.texts if batch.names[j] in columns)
    if not coded:
        return NO_TEXTS
    parts = [batch.texts[j] for _, j in coded]
    letters, ends = _letters(value for part in parts for value in part.values)
    codes = np.column_stack([part.codes for part in parts])
    rows, places = np.nonzero(codes >= 0)
    firsts = np.cumsum([0, *(len(part.values) for part in parts)])
    values = codes[rows, places] + firsts[places]
    slots = np.array([slot for slot, _ in coded])[places]
    spans = np.column_stack([slots, ends[values], ends[values + 1]]).astype(np.int32)
    return Texts(starts=rows.searchsorted(np.arange(len(batch) + 1)), spans=spans, letters=letters)


def row_texts(row: Row, columns: Mapping[Name, int]) -> list[tuple[int, str]]:
    """Each column and its text, in the columns' order."""
    return sorted(
        (columns[name], text) for name, text in row.items() if type(text) is str and name in columns
    )


def pack_texts(counts: list[int], found: list[tuple[int, str]]) -> Texts:
    if not found:
        return NO_TEXTS
    letters, ends = _letters(text for _, text in found)
    spans = np.empty((len(found), 3), np.int32)
    spans[:, 0], spans[:, 1], spans[:, 2] = [column for column, _ in found], ends[:-1], ends[1:]
    return Texts(starts=np.cumsum([0, *counts]), spans=spans, letters=letters)


def texts_of_row(texts: Texts, i: int) -> list[tuple[int, str]]:
    spans = texts.spans[texts.starts[i] : texts.starts[i + 1]].tolist() if len(texts.starts) else []
    return [(column, spelled(texts, begin, end)) for column, begin, end in spans]


def spelled(texts: Texts, begin: int, end: int) -> str:
    return texts.letters[begin:end].tobytes().decode("utf-32-le")


def _letters(texts: Iterable[str]) -> tuple[U32, I64]:
    # No text can give more terms than it has letters to spare.
    lowered = [text[: 2 * MOST_TERMS].lower() for text in texts]
    letters = np.frombuffer(bytearray("".join(lowered), "utf-32-le"), np.uint32)
    return letters, np.cumsum([0, *map(len, lowered)])


@inline
def add_term(terms: Terms, key: np.uint64, column: int, other: int, begin: int, end: int) -> None:
    n = terms.size
    if n == len(terms.keys):
        return
    if len(terms.seen):
        place, mark = key & np.uint64(len(terms.seen) - 1), key + np.uint64(terms.serial)
        if terms.seen[place] == mark:
            return
        terms.seen[place] = mark
    origins = terms.origins
    origins[n, 0], origins[n, 1], origins[n, 2], origins[n, 3] = column, other, begin, end
    terms.keys[n], terms.size = key, n + 1


@inline
def _kind(letter: int) -> int:
    if letter < 128:
        if 97 <= letter <= 122:
            return _LETTER
        if 48 <= letter <= 57:
            return _DIGIT
        return _SIGN if letter == 33 or letter == 36 or letter == 37 or letter == 63 else _SPACE
    if letter < 0xC0 or 0x2000 <= letter < 0x2070 or 0x3000 <= letter < 0x3004:  # punctuation
        return _SIGN if 0xA2 <= letter <= 0xA5 else _SPACE
    return _SIGN if letter >= _FIRST_IDEOGRAPH or 0x20A0 <= letter < 0x2C00 else _LETTER


@inline
def _hashed(state: np.uint64, letter: int) -> np.uint64:
    """One step of FNV-1a, on a whole code point."""
    return (state ^ np.uint64(letter)) * np.uint64(0x100000001B3)


@tight
def add_words(
    terms: Terms, letters: U32, column: int, begin: int, end: int, salt: np.uint64
) -> None:
    """Add each word of a text, and each two words in a row."""
    previous, previous_start, i = salt, begin, begin
    while i < end:
        start, kind = i, _kind(letters[i])
        word = _hashed(salt, letters[i])
        i += 1
        if kind == _SPACE:
            continue
        while kind != _SIGN and i < end and _SPACE < _kind(letters[i]) < _SIGN:
            word = _hashed(word, letters[i])
            i += 1
        word = scrambled(word)
        add_term(terms, word, column, -1, start, i)
        if previous != salt:
            pair = scrambled(previous * np.uint64(3) + word + _PAIR_SALT)
            add_term(terms, pair, column, -1, previous_start, i)
        previous, previous_start = word, start


@tight
def add_pieces(
    terms: Terms, letters: U32, column: int, begin: int, end: int, salt: np.uint64
) -> None:
    """Add the pieces of each run of letters, which its other forms and misspellings share."""
    i = begin
    while i < end:
        start = i
        while i < end and _kind(letters[i]) == _LETTER:
            i += 1
        for first in range(start - 1, i + 2 - PIECE):
            piece = salt + _PIECE_SALT
            for k in range(first, first + PIECE):
                piece = _hashed(piece, letters[k] if start <= k < i else 0)
            add_term(terms, scrambled(piece), column, -1, start, i)
        i += 1
