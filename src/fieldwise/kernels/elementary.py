"""Elementary functions for kernels.

In float32, exp and log are inlined polynomials, good to about six digits: a call into the
C library would spill every vector register, and would stop a loop from vectorising.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int32
from numba.core import cgutils, types
from numba.extending import intrinsic, overload

from fieldwise.kernels.compiling import PIECE_OPTIONS

_LOG_2 = math.log(2)
_HALF_ROOT_2_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
# Of 2 ** x for |x| <= 1/2.
_POWER = tuple(
    np.polynomial.Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5))
    .convert(kind=np.polynomial.Polynomial)
    .coef.astype(np.float32)
)


def exp(x: Any) -> Any:
    """In float32, x is held within ±87."""
    return math.exp(x)


def log(x: Any) -> Any:
    """In float32, x must be finite, positive and normal."""
    return math.log(x)


@overload(exp, jit_options=PIECE_OPTIONS, strict=False)
def _exp(x: Any) -> Any:
    def single(x: Any) -> Any:
        x = float32(-87) if x < -87 else float32(87) if x > 87 else x
        twos = x * float32(1 / _LOG_2)
        whole = np.rint(twos)
        part = twos - whole
        square = part * part
        high = _POWER[2] + _POWER[3] * part + (_POWER[4] + _POWER[5] * part) * square
        power = _POWER[0] + _POWER[1] * part + high * square
        return power * np.int32((int32(whole) + 127) << 23).view(np.float32)

    return single if x == types.float32 else lambda x: math.exp(x)


@overload(log, jit_options=PIECE_OPTIONS, strict=False)
def _log(x: Any) -> Any:
    def single(x: Any) -> Any:
        bits = np.float32(x).view(np.int32)
        twos = int32((bits - _HALF_ROOT_2_BITS) >> 23)
        mantissa = np.int32(bits - (twos << 23)).view(np.float32)
        ratio = (mantissa - float32(1)) / (mantissa + float32(1))
        square = ratio * ratio
        series = float32(2 / 3) + square * (float32(2 / 5) + square * float32(2 / 7))
        return float32(twos) * float32(_LOG_2) + ratio * (float32(2) + square * series)

    return single if x == types.float32 else lambda x: math.log(x)


@intrinsic
def approx_rsqrt(_: Any, x: Any) -> Any:
    """1 / √x to about four digits, which is ample for a step size: one instruction on x86."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        single = args[0].type
        if not builder.module.triple.startswith("x86_64"):
            root = builder.module.declare_intrinsic("llvm.sqrt", [single])
            return builder.fdiv(single(1), builder.call(root, args))
        lanes, first = ir.VectorType(single, 4), ir.IntType(32)(0)
        kind = ir.FunctionType(lanes, [lanes])
        estimate = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.rsqrt.ss")
        vector = builder.insert_element(lanes(ir.Undefined), args[0], first)
        return builder.extract_element(builder.call(estimate, [vector]), first)

    return types.float32(types.float32), emit


@intrinsic
def trailing_zeros(_: Any, bits: Any) -> Any:
    """The position of the lowest bit that is set in an integer; its width if it is 0."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return bits(bits), emit
