"""Hand a kernel many arrays and numbers as one address.

numba spends about 60 ns on each array argument and counts references to it in every call. A
`State` keeps the address and shape of each array in one block of memory instead:

    class Counts(State):
        table: F32x2
        rows: int

    @kernel
    def add(address: int) -> None:
        s = opened(Counts, address)
        s.table[s.rows, 0] += 1
        s.rows += 1

Python assigns arrays, and both sides read and write numbers. A field may be another `State`.
"""

import ctypes
import math
import typing
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeAlias, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.imputils import lower_constant, lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import models, register_model, typeof_impl
from numba.np.arrayobj import populate_array
from numpy.typing import NDArray

from sdstream.native.jit import intrinsic

# An array's element type and number of dimensions.
U8: TypeAlias = Annotated[NDArray[np.uint8], np.uint8, 1]
I8: TypeAlias = Annotated[NDArray[np.int8], np.int8, 1]
U8x2: TypeAlias = Annotated[NDArray[np.uint8], np.uint8, 2]
U8x3: TypeAlias = Annotated[NDArray[np.uint8], np.uint8, 3]
U16: TypeAlias = Annotated[NDArray[np.uint16], np.uint16, 1]
U32: TypeAlias = Annotated[NDArray[np.uint32], np.uint32, 1]
I32: TypeAlias = Annotated[NDArray[np.int32], np.int32, 1]
I32x2: TypeAlias = Annotated[NDArray[np.int32], np.int32, 2]
I32x3: TypeAlias = Annotated[NDArray[np.int32], np.int32, 3]
I64: TypeAlias = Annotated[NDArray[np.int64], np.int64, 1]
I64x2: TypeAlias = Annotated[NDArray[np.int64], np.int64, 2]
U64: TypeAlias = Annotated[NDArray[np.uint64], np.uint64, 1]
U64x2: TypeAlias = Annotated[NDArray[np.uint64], np.uint64, 2]
U64x3: TypeAlias = Annotated[NDArray[np.uint64], np.uint64, 3]
F32: TypeAlias = Annotated[NDArray[np.float32], np.float32, 1]
F32x2: TypeAlias = Annotated[NDArray[np.float32], np.float32, 2]
F32x3: TypeAlias = Annotated[NDArray[np.float32], np.float32, 3]
F64: TypeAlias = Annotated[NDArray[np.float64], np.float64, 1]
F64x2: TypeAlias = Annotated[NDArray[np.float64], np.float64, 2]
F64x3: TypeAlias = Annotated[NDArray[np.float64], np.float64, 3]

# In a kernel, numpy's scalars are plain machine numbers.
Int: TypeAlias = int | np.integer[Any]
Float: TypeAlias = float | np.floating[Any]

S = TypeVar("S", bound="State")

_WORD = ir.IntType(64)
_LINE = 64
_NOTHING = np.zeros(_LINE, np.uint8)  # where empty arrays lie: a row of no features is still loaded


def _address(array: NDArray[Any]) -> int:
    """Faster than `array.ctypes.data`, and it refuses all but writable C-ordered arrays."""
    if not array.size:
        return _NOTHING.ctypes.data
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))


def aligned(shape: int | tuple[int, ...], dtype: Any, fill: float = 0) -> NDArray[Any]:
    """A new array that starts on a cache line, so that no vector load straddles two."""
    n_bytes = math.prod(shape if isinstance(shape, tuple) else (shape,)) * np.dtype(dtype).itemsize
    raw = np.zeros(n_bytes + _LINE, np.uint8)
    array: NDArray[Any] = np.ndarray(shape, dtype, raw, -_address(raw) % _LINE)
    if fill:
        array.fill(fill)
    return array


def enlarged(array: NDArray[Any], shape: tuple[int, ...], fill: float = 0) -> NDArray[Any]:
    """`array` in the corner of one with this shape."""
    if array.shape == shape:
        return array
    larger = aligned(shape, array.dtype, fill)
    larger[tuple(map(slice, array.shape))] = array
    return larger


class State:
    """Fields declared by annotation. Arrays start empty, and numbers at zero."""

    _ints: memoryview
    _floats: memoryview
    fields: ClassVar[dict[str, tuple[int, Any]]]  # name -> first word in the block, numba type
    _n_words: ClassVar[int]
    _empty: ClassVar[dict[str, NDArray[Any]]]  # each array field's first value

    def __init_subclass__(cls) -> None:
        cls.fields, cls._n_words, cls._empty = {}, 0, {}
        for name, hint in typing.get_type_hints(cls, include_extras=True).items():
            if name in State.__annotations__ or typing.get_origin(hint) is ClassVar:
                continue
            if hint in (int, float):
                kind = types.int64 if hint is int else types.float64
                setattr(cls, name, _number(cls._n_words, hint))
            elif typing.get_origin(hint) is Annotated:
                dtype, ndim = hint.__metadata__
                kind = types.Array(numba.from_dtype(dtype), ndim, "C")
                cls._empty[name] = np.empty((0,) * ndim, dtype)
            else:
                kind = _Pointer(hint)
            cls.fields[name] = cls._n_words, kind
            cls._n_words += 1 + getattr(kind, "ndim", 0)

    def __init__(self, **values: Any) -> None:
        block = aligned(self._n_words, np.int64)
        vars(self).update(self._empty, _ints=block.data, _floats=block.view(np.float64).data)
        self.address = _address(block)
        for name, value in values.items():
            if name not in self.fields:
                raise TypeError(f"{type(self).__name__} has no field {name}")
            setattr(self, name, value)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            if (empty := self._empty.get(name)) is not None:
                if value.dtype != empty.dtype or value.ndim != empty.ndim:
                    raise TypeError(f"{name} must be {self.fields[name][1]}")
                words = enumerate((_address(value), *value.shape), self.fields[name][0])
                for word, number in words:
                    self._ints[word] = number
            elif isinstance(value, State):
                self._ints[self.fields[name][0]] = value.address
            super().__setattr__(name, value)


def _number(word: int, kind: type) -> property:
    view = "_ints" if kind is int else "_floats"
    return property(
        lambda state: getattr(state, view)[word],
        lambda state, value: getattr(state, view).__setitem__(word, value),
    )


class _Pointer(types.Type):  # type: ignore[misc]
    def __init__(self, cls: type[State]) -> None:
        self.cls = cls
        super().__init__(f"{cls.__module__}.{cls.__name__}*")


class _Class(types.Opaque):  # type: ignore[misc]
    def __init__(self, cls: type[State]) -> None:
        self.cls = cls
        super().__init__(f"{cls.__module__}.{cls.__name__}")


class _PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Pointer) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = _Pointer

    def generic_resolve(self, pointer: _Pointer, name: str) -> Any:
        return pointer.cls.fields[name][1] if name in pointer.cls.fields else None


def _field(context: Any, builder: Any, block: Any, word: int, kind: Any) -> Any:
    place = builder.gep(block, [_WORD(word)])
    return builder.bitcast(place, context.get_value_type(kind).as_pointer())


def _get(context: Any, builder: Any, pointer: _Pointer, block: Any, name: str) -> Any:
    word, kind = pointer.cls.fields[name]
    if not isinstance(kind, types.Array):
        return builder.load(_field(context, builder, block, word, kind))
    data = builder.load(_field(context, builder, block, word, types.CPointer(kind.dtype)))
    shape = [
        builder.load(_field(context, builder, block, word + 1 + i, types.int64))
        for i in range(kind.ndim)
    ]
    strides = [_WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(kind)(context, builder)
    populate_array(array, data, shape, strides, strides[-1], meminfo=None)
    return array._getvalue()


def _set(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    word, kind = signature.args[0].cls.fields[name]
    value = context.cast(builder, arguments[1], signature.args[1], kind)
    builder.store(value, _field(context, builder, arguments[0], word, kind))


_typeof_other_class = typeof_impl.dispatch(type)


def _typeof_class(cls: type, context: Any) -> Any:
    return _Class(cls) if issubclass(cls, State) else _typeof_other_class(cls, context)


register_model(_Pointer)(_PointerModel)
register_model(_Class)(models.OpaqueModel)
infer_getattr(_Fields)
lower_getattr_generic(_Pointer)(_get)
lower_setattr_generic(_Pointer)(_set)
typeof_impl.register(type)(_typeof_class)
lower_constant(_Class)(lambda context, *_: context.get_dummy_value())

if TYPE_CHECKING:

    def opened(cls: type[S], address: int) -> S:
        """Inside a kernel, the state of this class that lives at this address."""

else:

    @intrinsic
    def opened(typer, cls, address):
        def generate(context, builder, signature, arguments):
            return builder.inttoptr(arguments[1], _WORD.as_pointer())

        return _Pointer(cls.cls)(cls, types.int64), generate
