"""Explicit float32 vectors for kernels.

`Vector(n)` is LLVM's generic `<n x float>`, which it splits over the registers of the CPU at
hand: AVX-512, AVX2, SSE or NEON. Widths are compile-time constants. `+`, `-` and `*` work lane by
lane, and spread a scalar over the lanes. Positions count elements of a C-contiguous array,
whatever its shape, and are checked when Numba's bounds checks are on.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, models, register_model

LINE = 16
"""Floats in a cache line."""

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FAST = ("contract", "nsz", "reassoc")


def padded_width(n_numbers: int) -> int:
    """The vector width that holds `n_numbers` and never straddles a cache line needlessly."""
    if n_numbers > 8:
        return -(-n_numbers // LINE) * LINE
    return -(-n_numbers // 4) * 4


def aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """A float32 array of zeros that starts on a cache line."""
    size = math.prod(shape)
    buffer = np.zeros(size + LINE, np.float32)
    start = -buffer.ctypes.data // 4 % LINE
    return buffer[start : start + size].reshape(shape)


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector({width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(FLOAT, vector.width))


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(lanes))(lanes))


def _spread(context: Any, builder: Any, value: Any, kind: Any, width: int) -> Any:
    if isinstance(kind, Vector):
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    one = builder.insert_element(ir.VectorType(FLOAT, 1)(None), scalar, INT32(0))
    return shuffle(builder, one, one, [0] * width)


def _define_operator(function: Callable[..., Any], emit: Callable[..., Any]) -> None:
    @infer_global(function)
    class Typing(AbstractTemplate):
        key = function

        def generic(self, kinds: tuple[Any, ...], _: Any) -> Any:
            vectors = {kind for kind in kinds if isinstance(kind, Vector)}
            return signature(vectors.pop(), *kinds) if len(vectors) == 1 else None

    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        width = sig.return_type.width
        pairs = zip(args, sig.args, strict=True)
        operands = [_spread(context, builder, value, kind, width) for value, kind in pairs]
        return emit(builder, *operands, flags=FAST)

    for kinds in [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]:
        lower_builtin(function, *kinds)(lower)


for _functions, _emit in [
    ((operator.add, operator.iadd), ir.IRBuilder.fadd),
    ((operator.sub, operator.isub), ir.IRBuilder.fsub),
    ((operator.mul, operator.imul), ir.IRBuilder.fmul),
]:
    for _function in _functions:
        _define_operator(_function, _emit)


def point_at(context: Any, builder: Any, sig: Any, args: Any, checked_width: Any) -> Any:
    """Point at position `args[1]` of the array `args[0]`. The width is an int or an LLVM value."""
    array = context.make_array(sig.args[0])(context, builder, args[0])
    position = context.cast(builder, args[1], sig.args[1], types.intp)
    if checked_width and context.enable_boundscheck:
        width = INT64(checked_width) if isinstance(checked_width, int) else checked_width
        outside = builder.or_(
            builder.icmp_signed("<", position, INT64(0)),
            builder.icmp_signed(">", builder.add(position, width), array.nitems),
        )
        with cgutils.if_unlikely(builder, outside):
            context.call_conv.return_user_exc(builder, IndexError, ("vector out of bounds",))
    return builder.gep(array.data, [position])


def as_vector(builder: Any, pointer: Any, width: int) -> Any:
    return builder.bitcast(pointer, ir.VectorType(FLOAT, width).as_pointer())


def is_floats(array: Any) -> bool:
    return array.dtype == types.float32 and array.layout == "C"


@intrinsic(prefer_literal=True)
def filled(_: Any, value: Any, width: Any) -> Any:
    """`value` in each of `width` lanes."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return _spread(context, builder, args[0], value, width.literal_value)

    return Vector(width.literal_value)(value, width), emit


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, position: Any, width: Any) -> Any:
    """The `width` numbers from `position` on; a vector as `width` lends its own."""
    lanes = width.width if isinstance(width, Vector) else width.literal_value

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        pointer = point_at(context, builder, sig, args, lanes)
        return builder.load(as_vector(builder, pointer, lanes), align=4)

    return (Vector(lanes)(array, position, width), emit) if is_floats(array) else None


@intrinsic
def store(_: Any, array: Any, position: Any, vector: Any) -> Any:
    """Write `vector` from `position` on."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        pointer = point_at(context, builder, sig, args, vector.width)
        builder.store(args[2], as_vector(builder, pointer, vector.width), align=4)

    return (types.none(array, position, vector), emit) if is_floats(array) else None


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        kind = ir.FunctionType(FLOAT, [FLOAT, args[0].type])
        name = f"llvm.vector.reduce.fadd.v{vector.width}f32"
        reduce = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(reduce, [FLOAT(-0.0), args[0]], fastmath=FAST)

    return types.float32(vector), emit


@intrinsic
def shrink(_: Any, vector: Any, amount: Any) -> Any:
    """Move each lane towards zero by `amount`, stopping there."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        high = _spread(context, builder, args[1], amount, vector.width)
        low = builder.fneg(high)
        clipped = builder.select(builder.fcmp_ordered(">", args[0], high), high, args[0])
        clipped = builder.select(builder.fcmp_ordered("<", clipped, low), low, clipped)
        return builder.fsub(args[0], clipped)

    return vector(vector, amount), emit


@intrinsic
def prefetch(_: Any, array: Any, position: Any) -> Any:
    """Start fetching the cache line of `position`, which may lie outside the array."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        pointer = builder.bitcast(point_at(context, builder, sig, args, 0), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
        fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(fetch, [pointer, INT32(0), INT32(3), INT32(1)])  # read, keep, data

    return types.none(array, position), emit


@intrinsic
def swap_float_mode(_: Any, mode: Any) -> Any:
    """Set this thread's floating-point control word on x86, and return the old one.

    Weight decay ends in subnormal numbers, which slow x86 cores up to a hundredfold unless
    `FLUSH_SUBNORMALS` is set. Other CPUs take them at full speed, and are left alone.
    """

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        if not builder.module.triple.startswith("x86_64"):
            return args[0]
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        old, new = cgutils.alloca_once(builder, INT32), cgutils.alloca_once_value(builder, args[0])
        for name, word in [("stmxcsr", old), ("ldmxcsr", new)]:
            access = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{name}")
            builder.call(access, [builder.bitcast(word, cgutils.voidptr_t)])
        return builder.load(old)

    return types.int32(types.int32), emit


FLUSH_SUBNORMALS = 0x9FC0
