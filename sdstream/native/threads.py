"""What two threads need to pass work to each other without the GIL."""

from typing import Any

from numba.core import types

from sdstream.native.jit import intrinsic

yield_processor = types.ExternalFunction("sched_yield", types.int32())
sleep_microseconds = types.ExternalFunction("usleep", types.int32(types.uint32))


def _first(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return context.make_array(signature.args[0])(context, builder, values[0]).data


@intrinsic
def acquire(typer: Any, flag: Any) -> Any:
    """Read `flag[0]`, and with it see all that its writer did before."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = _first(context, builder, signature, values)
        return builder.load_atomic(place, "acquire", 8, typ=context.get_value_type(types.int64))

    return types.int64(flag), lower


@intrinsic
def exchange(typer: Any, flag: Any, old: Any, new: Any) -> Any:
    """If `flag[0]` is `old`, make it `new` in one step. Returns whether it was."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = _first(context, builder, signature, values)
        return builder.extract_value(builder.cmpxchg(place, *values[1:], "seq_cst"), 1)

    return types.boolean(flag, types.int64, types.int64), lower
