"""Single words: counting bits, and telling what a cell holds."""

from typing import Any

from llvmlite import ir
from numba.core import types

from sdstream.cells import TAG, TAG_SHIFT
from sdstream.native.jit import inline, intrinsic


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
