"""Short vectors inside kernels, as portable LLVM operations.

`load` makes a vector, the usual operators work on it lane by lane, and a number beside a vector
is repeated in every lane. Offsets count elements from the start of a C-ordered array, and nothing
checks them. Sums run in a fixed order, so they are the same on every processor.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import models, register_model

from sdstream.native.jit import PROCESSOR, intrinsic

PROCESSOR_FEATURES = PROCESSOR[2].split(",")

_I32, _I64 = ir.IntType(32), ir.IntType(64)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.is_float = isinstance(dtype, types.Float)
        super().__init__(f"{dtype}x{lanes}")

    @property
    def llvm(self) -> Any:
        floats = {32: ir.FloatType(), 64: ir.DoubleType()}
        width = self.dtype.bitwidth
        return ir.VectorType(floats[width] if self.is_float else ir.IntType(width), self.lanes)


register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))


def _spread(context: Any, builder: Any, value: Any, given: Any, kind: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    number = context.cast(builder, value, given, kind.dtype)
    vector = builder.insert_element(kind.llvm(ir.Undefined), number, _I32(0))
    return _shuffle(builder, vector, [0] * kind.lanes)


def _shuffle(builder: Any, vector: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, len(lanes))(list(lanes)))


def _call(builder: Any, name: str, kind: Vector, *arguments: Any) -> Any:
    suffix = f"v{kind.lanes}{'f' if kind.is_float else 'i'}{kind.dtype.bitwidth}"
    signature = ir.FunctionType(kind.llvm, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, arguments)


def _compare(builder: Any, kind: Vector, how: str, a: Any, b: Any) -> Any:
    if kind.is_float:
        return builder.fcmp_ordered(how, a, b)
    return (builder.icmp_signed if kind.dtype.signed else builder.icmp_unsigned)(how, a, b)


def _first_vector(operands: Any) -> Any:
    return next((kind for kind in operands if isinstance(kind, Vector)), None)


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = _first_vector(signature.args)
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, kind, *(_spread(context, builder, *pair, kind) for pair in pairs))

    return lower


def _operator(functions: tuple[Any, ...], on_integers: str, on_floats: str = "") -> None:
    class Typing(AbstractTemplate):  # type: ignore[misc]
        def generic(self, operands: Any, _: Any) -> Any:
            return (kind := _first_vector(operands)) and kind(*operands)

    lower = _lowering(lambda b, k, *v: getattr(b, on_floats if k.is_float else on_integers)(*v))
    for function in functions:
        infer_global(function)(Typing)
        for operands in (Vector,), (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(function, *operands)(lower)


_operator((operator.add, operator.iadd), "add", "fadd")
_operator((operator.sub, operator.isub), "sub", "fsub")
_operator((operator.mul, operator.imul), "mul", "fmul")
_operator((operator.truediv,), "", "fdiv")
_operator((operator.and_, operator.iand), "and_")
_operator((operator.or_, operator.ior), "or_")
_operator((operator.xor, operator.ixor), "xor")
_operator((operator.lshift,), "shl")
_operator((operator.rshift,), "lshr")
_operator((operator.invert,), "not_")


def _pairwise(emit: Callable[..., Any], result: Any = None) -> Callable[..., Any]:
    def typed(typer: Any, a: Any, b: Any) -> Any:
        return (result or _first_vector((a, b)))(a, b), _lowering(emit)

    return intrinsic(typed)


def _as_bits(how: str) -> Callable[..., Any]:
    def emit(builder: Any, kind: Vector, a: Any, b: Any) -> Any:
        mask = builder.bitcast(_compare(builder, kind, how, a, b), ir.IntType(kind.lanes))
        return builder.zext(mask, _I64)

    return _pairwise(emit, types.uint64)


def _reduction(emit: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(builder: Any, kind: Vector, vector: Any) -> Any:
        while (half := vector.type.count // 2) > 0:
            low, high = (_shuffle(builder, vector, range(i, i + half)) for i in (0, half))
            vector = emit(builder, kind, low, high)
        return builder.extract_element(vector, _I32(0))

    return intrinsic(lambda typer, vector: (vector.dtype(vector), _lowering(reduce)))


def _least(builder: Any, kind: Vector, a: Any, b: Any) -> Any:
    return builder.select(_compare(builder, kind, "<", a, b), a, b)


def _most(builder: Any, kind: Vector, a: Any, b: Any) -> Any:
    return builder.select(_compare(builder, kind, ">", a, b), a, b)


minimum = _pairwise(_least)
maximum = _pairwise(_most)
saturating_add = _pairwise(lambda builder, kind, a, b: _call(builder, "uadd.sat", kind, a, b))
less = _as_bits("<")  # a uint64 with a bit for each lane
equal = _as_bits("==")
smallest = _reduction(_least)
largest = _reduction(_most)
total = _reduction(
    lambda builder, kind, a, b: (builder.fadd if kind.is_float else builder.add)(a, b)
)


def _address(context: Any, builder: Any, signature: Any, values: Any, kind: Vector) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), kind.llvm.as_pointer())


@intrinsic
def load(typer: Any, array: Any, offset: Any, lanes: Any) -> Any:
    kind = Vector(array.dtype, lanes.literal_value)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, kind), align=1)

    return kind(array, types.int64, lanes), lower


@intrinsic
def store(typer: Any, array: Any, offset: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values, vector), align=1)

    return (types.void(array, types.int64, vector), lower) if array.dtype == vector.dtype else None


@intrinsic
def zeros(typer: Any, dtype: Any, lanes: Any) -> Any:
    kind = Vector(dtype.instance_type, lanes.literal_value)
    return kind(dtype, lanes), lambda *_: kind.llvm(None)


@intrinsic
def positions(typer: Any, dtype: Any, lanes: Any) -> Any:
    """The vector 0, 1, 2, …"""
    kind = Vector(dtype.instance_type, lanes.literal_value)
    return kind(dtype, lanes), lambda *_: kind.llvm(list(range(kind.lanes)))


@intrinsic
def where_less(typer: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
    def emit(builder: Any, kind: Vector, a: Any, b: Any, yes: Any, no: Any) -> Any:
        return builder.select(_compare(builder, kind, "<", a, b), yes, no)

    return a(a, b, yes, no), _lowering(emit)


@intrinsic
def multiply_add(typer: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one step where the processor has one."""
    return a(a, b, c), _lowering(lambda builder, kind, *v: _call(builder, "fmuladd", kind, *v))


@intrinsic
def popcounts(typer: Any, vector: Any) -> Any:
    return vector(vector), _lowering(lambda builder, kind, v: _call(builder, "ctpop", kind, v))


@intrinsic
def square_roots(typer: Any, vector: Any) -> Any:
    return vector(vector), _lowering(lambda builder, kind, v: _call(builder, "sqrt", kind, v))


def _mask(builder: Any, bits: Any, lanes: int) -> Any:
    wanted = builder.trunc(bits, ir.IntType(lanes))
    return builder.bitcast(wanted, ir.VectorType(ir.IntType(1), lanes))


@intrinsic
def only(typer: Any, vector: Any, bits: Any) -> Any:
    """The lanes whose bits are set, and zeros in the others."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(_mask(builder, values[1], vector.lanes), values[0], vector.llvm(None))

    return vector(vector, types.uint64), lower


@intrinsic
def compress(typer: Any, vector: Any, bits: Any) -> Any:
    """The lanes whose bits are set, moved to the front."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        mask, rest = _mask(builder, values[1], vector.lanes), vector.llvm(ir.Undefined)
        return _call(builder, "experimental.vector.compress", vector, values[0], mask, rest)

    return vector(vector, types.uint64), lower


@intrinsic
def add_byte_products(typer: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each int32 lane the dot product of its four `unsigned` bytes with the four `signed`.

    LLVM does not find the instruction for this by itself. Both ways give the same integers.
    """
    part = Vector(types.int32, 16)

    def add(builder: Any, lanes: Any, rows: Any, query: Any) -> Any:
        if "+avx512vnni" in PROCESSOR_FEATURES:
            query = _shuffle(builder, builder.bitcast(query, ir.VectorType(_I32, 1)), [0] * 16)
            signature = ir.FunctionType(part.llvm, [part.llvm] * 3)
            name = "llvm.x86.avx512.vpdpbusd.512"
            function = cgutils.get_or_insert_function(builder.module, signature, name)
            return builder.call(function, [lanes, rows, query])
        for i in range(4):
            byte = builder.and_(builder.lshr(rows, part.llvm([8 * i] * 16)), part.llvm([255] * 16))
            factor = builder.sext(_shuffle(builder, query, [i] * 16), part.llvm)
            lanes = builder.add(lanes, builder.mul(byte, factor))
        return lanes

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words, parts = builder.bitcast(values[1], sums.llvm), []
        for i in range(0, sums.lanes, 16):
            lanes, rows = (_shuffle(builder, v, range(i, i + 16)) for v in (values[0], words))
            parts.append(add(builder, lanes, rows, values[2]))
        while len(parts) > 1:
            n = 2 * parts[0].type.count
            order = ir.VectorType(_I32, n)(list(range(n)))
            parts = [
                builder.shuffle_vector(*parts[i : i + 2], order) for i in range(0, len(parts), 2)
            ]
        return parts[0]

    return sums(sums, unsigned, signed), lower


@intrinsic
def convert(typer: Any, vector: Any, dtype: Any) -> Any:
    """The same values in another type. Integers are taken to be unsigned when they widen."""
    kind = Vector(dtype.instance_type, vector.lanes)
    if vector.is_float != kind.is_float:
        how = "fptosi" if vector.is_float else "sitofp"
    elif kind.dtype.bitwidth > vector.dtype.bitwidth:
        how = "fpext" if kind.is_float else "zext"
    else:
        how = "fptrunc" if kind.is_float else "trunc"
    return kind(vector, dtype), lambda _, builder, __, v: getattr(builder, how)(v[0], kind.llvm)


@intrinsic
def view(typer: Any, vector: Any, dtype: Any) -> Any:
    """The same bits as another type of the same width."""
    kind = Vector(dtype.instance_type, vector.lanes)
    return kind(vector, dtype), lambda _, builder, __, v: builder.bitcast(v[0], kind.llvm)
