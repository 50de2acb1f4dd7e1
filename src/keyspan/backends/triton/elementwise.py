"""Elementwise functions that Triton lacks, or computes differently from PyTorch.

None uses libdevice, which Triton's interpreter cannot run.
"""

import math

import triton
import triton.language as tl

__all__ = [
    "as_bool",
    "divide",
    "exp",
    "fmod",
    "maximum",
    "minimum",
    "negate",
    "power",
    "sqrt",
    "tanh",
]

INF = tl.constexpr(math.inf)
_LOG2_E = tl.constexpr(math.log2(math.e))
_EXPONENT_LIMIT = tl.constexpr(64)  # of an integer power: 2**64 is past every integer type
_EXPONENT_BITS = tl.constexpr(6)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Return e**x by the GPU's base-2 instruction, which flushes subnormal results to 0.

    The softmax subtracts its maximum before this changes the base. The difference is then exactly
    0 at the maximum, however large the scores are.
    """
    return tl.exp2(x * _LOG2_E)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(x) to float32's precision, which the GPU's own instruction does not reach."""
    decay = exp(-2 * tl.abs(x))
    quotient = tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)
    # Near 0, where a cap leaves most scores, the quotient cancels. There Taylor's series is exact.
    square = x * x
    series = 2 / 15 + square * (-17 / 315 + square * (62 / 2835 + square * (-1382 / 155925)))
    series = x + x * square * (-1 / 3 + square * series)
    return tl.where(square < 0.1, series, quotient)


@triton.jit
def as_bool(comparison: tl.tensor) -> tl.tensor:
    """Return `comparison`. The interpreter would broadcast a scalar one in its operands' type."""
    return tl.where(comparison, tl.full((), 1, tl.int1), tl.full((), 0, tl.int1))


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Return the lesser number, or NaN if either is."""
    return tl.where((x < y) | as_bool(x != x), x, y)


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Return the greater number, or NaN if either is."""
    return tl.where((x > y) | as_bool(x != x), x, y)


@triton.jit
def negate(x: tl.tensor) -> tl.tensor:
    """Return -x. Triton computes that as 0 - x, which gives a float's zero the wrong sign."""
    return x * -1 if x.dtype.is_floating() else -x


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Return x / y correctly rounded, so that a whole quotient can be rounded down safely."""
    return tl.div_rn(x, y) if x.dtype.is_fp32() else x / y


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    """Return the correctly rounded square root."""
    return tl.sqrt_rn(x) if x.dtype.is_fp32() else tl.sqrt(x)


@triton.jit
def fmod(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Return C's remainder. A GPU computes it from the quotient, which float32 would round."""
    return (x.to(tl.float64) % y.to(tl.float64)).to(x.dtype) if x.dtype.is_floating() else x % y


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Return x**y, as PyTorch does."""
    x, y = tl.broadcast(x, y)
    return _float_power(x, y) if x.dtype.is_floating() else _integer_power(x, y)


@triton.jit
def _float_power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    # In float32, the logarithm's rounding would make 3**2 differ from 9.
    size = tl.abs(x).to(tl.float64)
    result = tl.exp2(y.to(tl.float64) * tl.log2(size)).to(x.dtype)
    result = tl.where((y == 0) | (size == 1), 1.0, result)
    is_whole = tl.floor(y) == y
    is_odd = is_whole & (tl.floor(y * 0.5) != y * 0.5)
    result = tl.where((x < 0) & is_odd, result * -1, result)
    return tl.where((x < 0) & (x > -INF) & ~is_whole, float("nan"), result)


@triton.jit
def _integer_power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    # A negative or huge exponent matters only by its parity: the base is 0, 1 or -1, or overflows.
    exponent = tl.where((y < 0) | (y >= _EXPONENT_LIMIT), (y & 1) + _EXPONENT_LIMIT - 2, y)
    result = tl.full((), 1, x.dtype)
    square = x
    for bit in tl.static_range(_EXPONENT_BITS):
        result = tl.where((exponent >> bit) & 1 != 0, result * square, result)
        square *= square
    return tl.where((y < 0) & (tl.abs(x) != 1), 0, result)
