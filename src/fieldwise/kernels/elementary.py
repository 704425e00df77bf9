"""Elementary functions of scalars, for kernels.

In float32, exp and log are inlined polynomials, good to about six digits: a call into the
C library would spill every vector register, and would stop a loop from vectorising.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int32, types
from numba.extending import intrinsic, overload

from fieldwise.kernels.compiling import PIECE_OPTIONS
from fieldwise.kernels.numba_internals import call_llvm

_LOG_2 = math.log(2)
_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))
_EXP2 = tuple(
    np.polynomial.Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5))
    .convert(kind=np.polynomial.Polynomial)
    .coef.astype(np.float32)
)
"""The coefficients of a polynomial that approximates 2 ** x for |x| <= 1/2."""


def exp(x: Any) -> Any:
    """The exponential. In float32, x is clipped to ±87."""
    return math.exp(x)


def log(x: Any) -> Any:
    """The natural logarithm. In float32, x must be finite, positive and normal."""
    return math.log(x)


@overload(exp, jit_options=PIECE_OPTIONS, strict=False)
def _overload_exp(x: Any) -> Any:
    def exp32(x: Any) -> Any:
        x = float32(-87) if x < -87 else float32(87) if x > 87 else x
        log2 = x * float32(1 / _LOG_2)
        exponent = np.rint(log2)
        fraction = log2 - exponent
        square = fraction * fraction
        high = _EXP2[2] + _EXP2[3] * fraction + (_EXP2[4] + _EXP2[5] * fraction) * square
        mantissa = _EXP2[0] + _EXP2[1] * fraction + high * square
        return mantissa * np.int32((int32(exponent) + 127) << 23).view(np.float32)

    return exp32 if x == float32 else lambda x: math.exp(x)


@overload(log, jit_options=PIECE_OPTIONS, strict=False)
def _overload_log(x: Any) -> Any:
    def log32(x: Any) -> Any:
        bits = np.float32(x).view(np.int32)
        exponent = int32((bits - _SQRT_HALF_BITS) >> 23)
        mantissa = np.int32(bits - (exponent << 23)).view(np.float32)
        # log(mantissa) = 2 artanh(ratio), by its Taylor series.
        ratio = (mantissa - float32(1)) / (mantissa + float32(1))
        square = ratio * ratio
        series = float32(2 / 3) + square * (float32(2 / 5) + square * float32(2 / 7))
        return float32(exponent) * float32(_LOG_2) + ratio * (float32(2) + square * series)

    return log32 if x == float32 else lambda x: math.log(x)


@intrinsic
def approx_rsqrt(_: Any, x: Any) -> Any:
    """1 / √x to about four digits, which is ample for a step size: one instruction on x86."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        scalar_type = args[0].type
        if not builder.module.triple.startswith("x86_64"):
            root = builder.module.declare_intrinsic("llvm.sqrt", [scalar_type])
            return builder.fdiv(scalar_type(1), builder.call(root, args))
        vector_type, lane = ir.VectorType(scalar_type, 4), ir.IntType(32)(0)
        vector = builder.insert_element(vector_type(ir.Undefined), args[0], lane)
        estimate = call_llvm(builder, "llvm.x86.sse.rsqrt.ss", vector_type, [vector])
        return builder.extract_element(estimate, lane)

    return types.float32(types.float32), emit


@intrinsic
def trailing_zeros(_: Any, bits: Any) -> Any:
    """The position of the lowest bit that is set in an integer; its width if it is 0."""

    def emit(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return bits(bits), emit
