"""Numbers the keys that a model has met. Once it is full, the stalest give up their numbers."""

import numpy as np

from sdstream.native.jit import inline, kernel, tight
from sdstream.native.state import I64, U32, U64, State, aligned, enlarged, opened

ABSENT = -1
BYTES_PER_KEY = 32  # itself, its last use and up to four places in the index
CANDIDATES = 16  # entries, of which the stalest gives way


class Vocabulary(State):
    index: U32  # open addressing with linear probes: an entry's number plus 1, or 0
    keys: U64  # per entry
    used: I64  # per entry, the last row that held it
    size: int
    most: int
    hand: int  # where the search for a stale entry goes on


def reserve(vocabulary: Vocabulary, n_entries: int) -> None:
    """Make room for this many. How much there is never changes a number."""
    vocabulary.keys = enlarged(vocabulary.keys, (n_entries,))
    vocabulary.used = enlarged(vocabulary.used, (n_entries,))
    if len(vocabulary.index) < 2 * n_entries:
        vocabulary.index = aligned(1 << (2 * n_entries - 1).bit_length(), np.uint32)
        _fill_index(vocabulary.address)


@kernel
def _fill_index(address: int) -> None:
    vocabulary = opened(Vocabulary, address)
    for entry in range(vocabulary.size):
        vocabulary.index[_place(vocabulary, vocabulary.keys[entry])] = entry + 1


@inline
def _place(vocabulary: Vocabulary, key: np.uint64) -> int:
    """Where in the index the key is, or else would go."""
    index, mask = vocabulary.index, len(vocabulary.index) - 1
    place = np.int64(key) & mask
    while index[place] and vocabulary.keys[index[place] - 1] != key:
        place = (place + 1) & mask
    return int(place)


@inline
def find(vocabulary: Vocabulary, key: np.uint64) -> int:
    if vocabulary.size == 0:
        return ABSENT
    return int(np.int64(vocabulary.index[_place(vocabulary, key)]) - 1)


@tight
def stalest(vocabulary: Vocabulary) -> int:
    chosen = vocabulary.hand
    for _ in range(CANDIDATES):
        if vocabulary.used[vocabulary.hand] < vocabulary.used[chosen]:
            chosen = vocabulary.hand
        vocabulary.hand = (vocabulary.hand + 1) % vocabulary.size
    return chosen


@tight
def put(vocabulary: Vocabulary, key: np.uint64, entry: int) -> None:
    """Give an absent key this number: the next new one, or that of a key which is forgotten."""
    index, mask = vocabulary.index, len(vocabulary.index) - 1
    if entry == vocabulary.size:
        vocabulary.size += 1
    else:
        hole = _place(vocabulary, vocabulary.keys[entry])
        place = (hole + 1) & mask
        while index[place]:  # close the gap, so that probes do not end there
            home = np.int64(vocabulary.keys[index[place] - 1]) & mask
            if (place - home) & mask >= (place - hole) & mask:
                index[hole], hole = index[place], place
            place = (place + 1) & mask
        index[hole] = 0
    vocabulary.keys[entry] = key
    index[_place(vocabulary, key)] = entry + 1
