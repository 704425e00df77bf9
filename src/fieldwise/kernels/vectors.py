"""Explicit float32 vectors for kernels.

`Vector(n)` is LLVM's generic `<n x float>`, which it splits over the registers of the CPU at
hand: AVX-512, AVX2, SSE or NEON. Widths are compile-time constants. `+`, `-` and `*` work lane by
lane, and spread a scalar over the lanes. Positions count elements of a C-contiguous array,
whatever its shape, and are checked when Numba's bounds checks are on.


Square tiles of short vectors, for transposing a matrix of vectors in registers.

A tile has `side` rows of `side` vectors of `width` numbers, and is held as one long `Vector`. Its
rows need not lie in one array: they are found through an int64 array of addresses.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, models, register_model

from fieldwise.kernels.memory import LINE_FLOATS

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FAST = ("contract", "nsz", "reassoc")


def padded_width(n_numbers: int) -> int:
    """The vector width that holds `n_numbers` and never straddles a cache line needlessly."""
    if n_numbers > 8:
        return -(-n_numbers // LINE_FLOATS) * LINE_FLOATS
    return -(-n_numbers // 4) * 4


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
def broadcast(_: Any, value: Any, width: Any) -> Any:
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
def sum_lanes(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        kind = ir.FunctionType(FLOAT, [FLOAT, args[0].type])
        name = f"llvm.vector.reduce.fadd.v{vector.width}f32"
        reduce = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(reduce, [FLOAT(-0.0), args[0]], fastmath=FAST)

    return types.float32(vector), emit


@intrinsic
def soft_threshold(_: Any, vector: Any, amount: Any) -> Any:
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


@intrinsic
def row_address(_: Any, array: Any, position: Any, length: Any) -> Any:
    """The address of the row at `position`, so that one tile can join rows of different arrays.

    Bounds checks cover the row's whole `length` here, since tiles cannot tell its array.
    """

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return builder.ptrtoint(point_at(context, builder, sig, args, args[2]), INT64)

    return (types.int64(array, position, types.int64), emit) if is_floats(array) else None


def _tile_rows(context: Any, builder: Any, sig: Any, args: Any, side: int, lanes: int) -> list[Any]:
    """Point at column `args[2]` of the `side` rows whose addresses start at `args[0][args[1]]`."""
    addresses = point_at(context, builder, sig, args, side)
    column = context.cast(builder, args[2], sig.args[2], types.intp)
    rows = [builder.load(builder.gep(addresses, [INT64(row)])) for row in range(side)]
    starts = [builder.gep(builder.inttoptr(row, FLOAT.as_pointer()), [column]) for row in rows]
    return [as_vector(builder, start, lanes) for start in starts]


def tile_side(width: int) -> int:
    """How many vectors of `width` fill a cache line."""
    return max(1, LINE_FLOATS // width)


@intrinsic(prefer_literal=True)
def load_tile(_: Any, addresses: Any, first_row: Any, column: Any, width: Any) -> Any:
    """A square of `tile_side(width)`² vectors of `width`, row after row, as one vector."""
    side = tile_side(width.literal_value)
    lanes = side * width.literal_value

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        rows = _tile_rows(context, builder, sig, args, side, lanes)
        return _joined(builder, [builder.load(row, align=4) for row in rows])

    return Vector(side * lanes)(addresses, first_row, column, width), emit


@intrinsic(prefer_literal=True)
def store_tile(_: Any, addresses: Any, first_row: Any, column: Any, width: Any, tile: Any) -> Any:
    """The reverse of `load_tile`."""
    side = tile_side(width.literal_value)
    lanes = side * width.literal_value

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        for index, row in enumerate(_tile_rows(context, builder, sig, args, side, lanes)):
            part = shuffle(builder, args[4], args[4], range(index * lanes, (index + 1) * lanes))
            builder.store(part, row, align=4)

    return types.none(addresses, first_row, column, width, tile), emit


@intrinsic(prefer_literal=True)
def transpose_tile(_: Any, tile: Any, width: Any) -> Any:
    """Swap the rows and columns of a tile, keeping each vector of `width` whole."""
    lanes = _transposed_lanes(width.literal_value).tolist()

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return shuffle(builder, args[0], args[0], lanes)

    return tile(tile, width), emit


@intrinsic(prefer_literal=True)
def transpose_off_diagonal(_: Any, tile: Any, width: Any) -> Any:
    """Like `transpose_tile`, with zeros for the vectors on the diagonal."""
    lanes = _transposed_lanes(width.literal_value)
    zeroed = np.where(lanes == np.arange(tile.width), tile.width, lanes).tolist()

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return shuffle(builder, args[0], args[0].type(None), zeroed)

    return tile(tile, width), emit


@intrinsic(prefer_literal=True)
def broadcast_rows(_: Any, array: Any, position: Any, width: Any) -> Any:
    """A tile whose row r is filled with the number at `position + r`."""
    side = tile_side(width.literal_value)
    lanes = side * width.literal_value

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        first = point_at(context, builder, sig, args, side)
        return _spread_numbers(builder, first, side, lanes)

    return Vector(side * lanes)(array, position, width), emit


def _joined(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return parts[0]


def _transposed_lanes(width: int) -> np.ndarray:
    side = tile_side(width)
    return np.arange(side * side * width).reshape(side, side, width).swapaxes(0, 1).ravel()


@intrinsic(prefer_literal=True)
def outer(_: Any, array: Any, position: Any, height: Any, vector: Any) -> Any:
    """`vector` times each of the `height` numbers from `position` on, as one long vector."""
    n_rows = height.literal_value

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        spread = _spread_numbers(
            builder, point_at(context, builder, sig, args, n_rows), n_rows, vector.width
        )
        return builder.fmul(spread, _joined(builder, [args[3]] * n_rows), flags=FAST)

    return Vector(n_rows * vector.width)(array, position, height, vector), emit


def _spread_numbers(builder: Any, first: Any, n_numbers: int, lanes: int) -> Any:
    rows = [as_vector(builder, builder.gep(first, [INT64(row)]), 1) for row in range(n_numbers)]
    numbers = [builder.load(row, align=4) for row in rows]
    return _joined(builder, [shuffle(builder, one, one, [0] * lanes) for one in numbers])


@intrinsic
def mask_above(_: Any, vector: Any, threshold: Any) -> Any:
    """An integer whose bit i says whether lane i is above `threshold`; at most 63 lanes."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        above = builder.fcmp_ordered(
            ">", args[0], _spread(context, builder, args[1], types.float32, vector.width)
        )
        return builder.zext(builder.bitcast(above, ir.IntType(vector.width)), INT64)

    return types.int64(vector, types.float32), emit
