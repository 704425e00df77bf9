"""Find the few lanes of a vector that pass a threshold, without a branch for each."""

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from fieldwise.kernels.vectors import _FLOAT, _INT32, _INT64, _shuffle


@intrinsic
def lanes_above(_: Any, vector: Any, threshold: Any) -> Any:
    """An integer whose bit i says whether lane i is above `threshold`; at most 63 lanes."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        one = builder.insert_element(ir.VectorType(_FLOAT, 1)(None), args[1], _INT32(0))
        above = builder.fcmp_ordered(">", args[0], _shuffle(builder, one, one, [0] * vector.width))
        return builder.zext(builder.bitcast(above, ir.IntType(vector.width)), _INT64)

    return types.int64(vector, types.float32), emit


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The position of the lowest bit that is set."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit
