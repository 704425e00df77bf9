"""Explicit SIMD for kernels: float32 vectors, and square tiles of them.

`Vector(n)` is LLVM's generic `<n x float>`, which it splits over the registers of the CPU at
hand: AVX-512, AVX2, SSE or NEON. Widths are compile-time constants. `+`, `-` and `*` work lane by
lane, and broadcast a scalar. Positions count elements of a C-contiguous array, whatever its shape,
and are checked when Numba's bounds checks are on.

A *tile* has `side` rows of `side` vectors of `width` lanes, and is held as one long `Vector`, so
that a matrix of vectors is transposed in registers. Its rows need not lie in one array: they are
found through an int64 array of addresses.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model

from fieldwise.kernels.memory import LINE_FLOATS
from fieldwise.kernels.numba_internals import (
    allocate_variable,
    call_llvm,
    cast,
    point_at,
    register_typing,
)

FLUSH_SUBNORMALS = 0x9FC0
"""x86's default floating-point control word (MXCSR), with flush-to-zero and denormals-are-zero."""

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_BYTE_POINTER = ir.IntType(8).as_pointer()
_FAST_MATH = ("contract", "nsz", "reassoc")


def padded_width(n_floats: int) -> int:
    """The vector width that holds `n_floats` and never straddles a cache line needlessly."""
    if n_floats > 8:
        return -(-n_floats // LINE_FLOATS) * LINE_FLOATS
    return -(-n_floats // 4) * 4


def tile_side(width: int) -> int:
    """How many vectors of `width` fill a cache line."""
    return max(1, LINE_FLOATS // width)


# The vector type and its operators


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector({width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.width))


def _define_operators(instruction: Callable[..., Any], *functions: Callable[..., Any]) -> None:
    def infer(*operand_types: Any) -> Any:
        vectors = {operand for operand in operand_types if isinstance(operand, Vector)}
        return vectors.pop()(*operand_types) if len(vectors) == 1 else None

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        operands = [
            _splat(context, builder, value, value_type, sig.return_type.width)
            for value, value_type in zip(args, sig.args, strict=True)
        ]
        return instruction(builder, *operands, flags=_FAST_MATH)

    for function in functions:
        register_typing(function, infer)
        for operand_types in [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]:
            lower_builtin(function, *operand_types)(emit)


_define_operators(ir.IRBuilder.fadd, operator.add, operator.iadd)
_define_operators(ir.IRBuilder.fsub, operator.sub, operator.isub)
_define_operators(ir.IRBuilder.fmul, operator.mul, operator.imul)


# Vectors


@intrinsic(prefer_literal=True)
def broadcast(_: Any, value: Any, width: Any) -> Any:
    """`value` in each of `width` lanes."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return _splat(context, builder, args[0], value, width.literal_value)

    return Vector(width.literal_value)(value, width), emit


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, position: Any, width: Any) -> Any:
    """The `width` numbers from `position` on. A vector passed as `width` stands for its width."""
    n_lanes = width.width if isinstance(width, Vector) else width.literal_value

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        pointer = point_at(context, builder, sig, args, n_lanes)
        return builder.load(_as_vector_pointer(builder, pointer, n_lanes), align=4)

    return (Vector(n_lanes)(array, position, width), emit) if _is_float_array(array) else None


@intrinsic
def store(_: Any, array: Any, position: Any, vector: Any) -> Any:
    """Write `vector` from `position` on."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        pointer = point_at(context, builder, sig, args, vector.width)
        builder.store(args[2], _as_vector_pointer(builder, pointer, vector.width), align=4)

    return (types.none(array, position, vector), emit) if _is_float_array(array) else None


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """The horizontal sum."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{vector.width}f32"
        return call_llvm(builder, name, _FLOAT, [_FLOAT(-0.0), args[0]], fastmath=_FAST_MATH)

    return types.float32(vector), emit


@intrinsic
def soft_threshold(_: Any, vector: Any, amount: Any) -> Any:
    """Move each lane towards zero by `amount`, stopping there."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        high = _splat(context, builder, args[1], amount, vector.width)
        low = builder.fneg(high)
        clipped = builder.select(builder.fcmp_ordered(">", args[0], high), high, args[0])
        clipped = builder.select(builder.fcmp_ordered("<", clipped, low), low, clipped)
        return builder.fsub(args[0], clipped)

    return vector(vector, amount), emit


@intrinsic
def mask_above(_: Any, vector: Any, threshold: Any) -> Any:
    """An integer whose bit i says whether lane i is above `threshold`; at most 63 lanes."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        thresholds = _splat(context, builder, args[1], types.float32, vector.width)
        is_above = builder.fcmp_ordered(">", args[0], thresholds)
        return builder.zext(builder.bitcast(is_above, ir.IntType(vector.width)), _INT64)

    return types.int64(vector, types.float32), emit


@intrinsic(prefer_literal=True)
def outer(_: Any, array: Any, position: Any, height: Any, vector: Any) -> Any:
    """The outer product of the `height` numbers from `position` on and `vector`, as one vector."""
    n_rows = height.literal_value

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        pointer = point_at(context, builder, sig, args, n_rows)
        scalars = _splat_each(builder, pointer, n_rows, vector.width)
        return builder.fmul(scalars, _concatenate(builder, [args[3]] * n_rows), flags=_FAST_MATH)

    return Vector(n_rows * vector.width)(array, position, height, vector), emit


# Tiles


@intrinsic
def row_address(_: Any, array: Any, position: Any, length: Any) -> Any:
    """The address of the row at `position`, so that one tile can join rows of different arrays.

    Bounds checks cover the row's whole `length` here, since a tile does not know its arrays.
    """

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return builder.ptrtoint(point_at(context, builder, sig, args, args[2]), _INT64)

    return (types.int64(array, position, types.int64), emit) if _is_float_array(array) else None


@intrinsic(prefer_literal=True)
def load_tile(_: Any, addresses: Any, first_row: Any, column: Any, width: Any) -> Any:
    """A square of `tile_side(width)`² vectors of `width`, row after row, as one vector."""
    side = tile_side(width.literal_value)
    n_lanes = side * width.literal_value

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        rows = _point_at_tile_rows(context, builder, sig, args, side, n_lanes)
        return _concatenate(builder, [builder.load(row, align=4) for row in rows])

    return Vector(side * n_lanes)(addresses, first_row, column, width), emit


@intrinsic(prefer_literal=True)
def store_tile(_: Any, addresses: Any, first_row: Any, column: Any, width: Any, tile: Any) -> Any:
    """The inverse of `load_tile`."""
    side = tile_side(width.literal_value)
    n_lanes = side * width.literal_value

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        for i, row in enumerate(_point_at_tile_rows(context, builder, sig, args, side, n_lanes)):
            lanes = range(i * n_lanes, (i + 1) * n_lanes)
            builder.store(_shuffle(builder, args[4], args[4], lanes), row, align=4)

    return types.none(addresses, first_row, column, width, tile), emit


@intrinsic(prefer_literal=True)
def transpose_tile(_: Any, tile: Any, width: Any) -> Any:
    """Swap the rows and columns of a tile, keeping each vector of `width` whole."""
    lanes = _transpose_lanes(width.literal_value).tolist()

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return _shuffle(builder, args[0], args[0], lanes)

    return tile(tile, width), emit


@intrinsic(prefer_literal=True)
def transpose_off_diagonal(_: Any, tile: Any, width: Any) -> Any:
    """Like `transpose_tile`, with zeros for the vectors on the diagonal."""
    lanes = _transpose_lanes(width.literal_value)
    # Lane `tile.width` is the first of the shuffle's second operand, which is all zeros.
    lanes = np.where(lanes == np.arange(tile.width), tile.width, lanes)

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return _shuffle(builder, args[0], args[0].type(None), lanes.tolist())

    return tile(tile, width), emit


@intrinsic(prefer_literal=True)
def broadcast_rows(_: Any, array: Any, position: Any, width: Any) -> Any:
    """A tile whose row r is filled with the number at `position + r`."""
    side = tile_side(width.literal_value)
    n_lanes = side * width.literal_value

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return _splat_each(builder, point_at(context, builder, sig, args, side), side, n_lanes)

    return Vector(side * n_lanes)(array, position, width), emit


# The CPU's cache and floating-point mode


@intrinsic
def prefetch(_: Any, array: Any, position: Any) -> Any:
    """Start fetching the cache line of `position`, which may lie outside the array."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> None:
        pointer = builder.bitcast(point_at(context, builder, sig, args, 0), _BYTE_POINTER)
        hints = _INT32(0), _INT32(3), _INT32(1)  # for reading, into every cache level, as data
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, *hints])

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
        old, new = allocate_variable(builder, _INT32(0)), allocate_variable(builder, args[0])
        for name, word in [("stmxcsr", old), ("ldmxcsr", new)]:
            pointer = builder.bitcast(word, _BYTE_POINTER)
            call_llvm(builder, f"llvm.x86.sse.{name}", ir.VoidType(), [pointer])
        return builder.load(old)

    return types.int32(types.int32), emit


# Building LLVM's instructions


def _is_float_array(array: Any) -> bool:
    return array.dtype == types.float32 and array.layout == "C"


def _as_vector_pointer(builder: Any, pointer: Any, width: int) -> Any:
    return builder.bitcast(pointer, ir.VectorType(_FLOAT, width).as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """Pick `lanes` from the concatenation of two vectors."""
    mask = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(mask))(mask))


def _concatenate(builder: Any, vectors: list[Any]) -> Any:
    """Join vectors of one width, whose number is a power of two."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [_shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return vectors[0]


def _splat(context: Any, builder: Any, value: Any, value_type: Any, width: int) -> Any:
    """A scalar in each of `width` lanes; a vector stays as it is."""
    if isinstance(value_type, Vector):
        return value
    scalar = cast(context, builder, value, value_type, types.float32)
    lane = builder.insert_element(ir.VectorType(_FLOAT, 1)(None), scalar, _INT32(0))
    return _shuffle(builder, lane, lane, [0] * width)


def _splat_each(builder: Any, pointer: Any, n_scalars: int, width: int) -> Any:
    """Each of the `n_scalars` from `pointer` on in `width` lanes, as one vector."""
    pointers = [
        _as_vector_pointer(builder, builder.gep(pointer, [_INT64(i)]), 1) for i in range(n_scalars)
    ]
    lanes = [builder.load(scalar, align=4) for scalar in pointers]
    return _concatenate(builder, [_shuffle(builder, lane, lane, [0] * width) for lane in lanes])


def _point_at_tile_rows(
    context: Any, builder: Any, sig: Any, args: Any, side: int, n_lanes: int
) -> list[Any]:
    """Point at column `args[2]` of the `side` rows whose addresses start at `args[0][args[1]]`."""
    addresses = point_at(context, builder, sig, args, side)
    column = cast(context, builder, args[2], sig.args[2], types.intp)
    rows = [builder.load(builder.gep(addresses, [_INT64(row)])) for row in range(side)]
    starts = [builder.gep(builder.inttoptr(row, _FLOAT.as_pointer()), [column]) for row in rows]
    return [_as_vector_pointer(builder, start, n_lanes) for start in starts]


def _transpose_lanes(width: int) -> np.ndarray:
    """For each lane of a transposed tile, the lane that it comes from."""
    side = tile_side(width)
    return np.arange(side * side * width).reshape(side, side, width).swapaxes(0, 1).ravel()
