"""Words of bits: counting and listing the set ones, and telling what a cell holds."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from sdstream.inputs.cells import TAG, TAG_SHIFT
from sdstream.native.jit import inline, intrinsic
from sdstream.native.state import U16
from sdstream.native.vectors import PROCESSOR_FEATURES, compress, positions, store

LIST_SPARE = 64  # `list_bits` may write this far past its last entry

# Where the processor has no compress instruction, LLVM's stand-in is slower than a loop.
_CAN_COMPRESS = "+avx512vbmi2" in PROCESSOR_FEATURES


@intrinsic
def popcount(typer: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def lowest_bit(typer: Any, word: Any) -> Any:
    """The position of the lowest set bit, or 64 if there is none."""
    defined = ir.IntType(1)(0)
    return types.int64(types.uint64), lambda _, builder, __, args: builder.cttz(args[0], defined)


@intrinsic
def cell_bits(typer: Any, cell: Any) -> Any:
    """A cell as an integer, which is how categories are compared."""
    word = ir.IntType(64)
    return types.int64(types.float64), lambda _, builder, __, args: builder.bitcast(args[0], word)


@inline
def is_category(cell: float) -> bool:
    return bool(cell_bits(cell) >> TAG_SHIFT == TAG)


@inline
def low_bits(n: int) -> np.uint64:
    """A word whose lowest n bits are set, for any n from 0 up."""
    return ~np.uint64(0) if n >= 64 else (np.uint64(1) << np.uint64(n)) - np.uint64(1)


@inline
def list_bits(word: np.uint64, base: int, out: U16, n: int) -> int:
    """Append `base` plus the position of each set bit to the n entries of `out`. Returns new n."""
    end: int = n + popcount(word)
    if _CAN_COMPRESS:
        ids = positions(np.uint16, 32) + base
        store(out, n, compress(ids, word))
        store(out, n + popcount(word & low_bits(32)), compress(ids + 32, word >> np.uint64(32)))
    else:
        while n < end:  # eight at a time, which leaves the processor fewer branches to guess
            for i in range(8):
                out[np.uint64(n + i)] = base + lowest_bit(word)
                word &= word - np.uint64(1)
            n += 8
    return end
