"""Square tiles of short vectors, for transposing a matrix of vectors in registers.

A tile has `side` rows of `side` vectors of `width` numbers, and is held as one long `Vector`. Its
rows need not lie in one array: they are found through an int64 array of addresses.
"""

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic

from fieldwise.kernels.vectors import (
    FAST,
    FLOAT,
    INT64,
    LINE,
    Vector,
    as_vector,
    is_floats,
    point_at,
    shuffle,
)


@intrinsic
def address(_: Any, array: Any, position: Any, length: Any) -> Any:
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
    return max(1, LINE // width)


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
def transposed(_: Any, tile: Any, width: Any) -> Any:
    """Swap the rows and columns of a tile, keeping each vector of `width` whole."""
    lanes = _transposed_lanes(width.literal_value).tolist()

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return shuffle(builder, args[0], args[0], lanes)

    return tile(tile, width), emit


@intrinsic(prefer_literal=True)
def transposed_without_diagonal(_: Any, tile: Any, width: Any) -> Any:
    """Like `transposed`, with zeros for the vectors on the diagonal."""
    lanes = _transposed_lanes(width.literal_value)
    zeroed = np.where(lanes == np.arange(tile.width), tile.width, lanes).tolist()

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return shuffle(builder, args[0], args[0].type(None), zeroed)

    return tile(tile, width), emit


@intrinsic(prefer_literal=True)
def spread_rows(_: Any, array: Any, position: Any, width: Any) -> Any:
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
