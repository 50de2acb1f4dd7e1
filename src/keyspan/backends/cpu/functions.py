"""The functions of vectors that attention needs: exp, tanh, and dropout's hash."""

import math
from collections.abc import Iterator

from llvmlite import ir
from numba import types
from numba.core import cgutils

from keyspan.backends.cpu.codegen import I32, I64, Builder, Value, call, primitive
from keyspan.backends.cpu.host import LANES, REGISTERS
from keyspan.backends.cpu.simd import (
    FLOATS,
    INTS,
    constant,
    emit_fma,
    emit_load,
    emit_maximum,
    emit_splat,
    i64,
    vector,
)
from keyspan.backends.dropout import LAST_SHIFT, ROUNDS

Values = list[Value]

TOGETHER = REGISTERS // 4  # exponentials that are computed side by side

# Minimax fits of (2**f - 1) / f on [-0.5, 0.5], highest power first.
_FOR_EXP = (1.32647273e-3, 9.67151299e-3, 5.55073358e-2, 0.240222424, 0.693147004)
_FOR_EXPM1 = (1.54035122e-4, 1.33907353e-3, 9.6182376e-3, 5.5503573e-2, 0.24022649, 0.69314718)
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a biased exponent in the low bits
_UNDERFLOW = -127 * math.log(2)


def _split(b: Builder, xs: Values, coefficients: tuple[float, ...]) -> Iterator[tuple[Value, ...]]:
    """For each `x`: `power`, `f` and `ratio` such that `exp(x) = power * (1 + f * ratio)`.

    Each step is taken for all before the next, since one alone is a chain of waits.
    """
    xs, log2_e = [emit_maximum(b, constant(_UNDERFLOW), x) for x in xs], constant(1 / math.log(2))
    shifted = [emit_fma(b, x, log2_e, constant(_ROUNDER)) for x in xs]
    wholes = [b.fsub(constant(_ROUNDER), x) for x in shifted]
    fs = [emit_fma(b, x, log2_e, whole) for x, whole in zip(xs, wholes, strict=True)]
    ratios = [constant(coefficients[0])] * len(xs)
    for coefficient in coefficients[1:]:
        ratios = [emit_fma(b, r, f, constant(coefficient)) for r, f in zip(ratios, fs, strict=True)]
    powers = [b.bitcast(b.shl(b.bitcast(x, INTS), constant(23, INTS)), FLOATS) for x in shifted]
    return zip(powers, fs, ratios, strict=True)


def _exp(b: Builder, xs: Values) -> Values:
    parts = _split(b, xs, _FOR_EXP)
    return [b.fmul(power, emit_fma(b, f, ratio, constant(1.0))) for power, f, ratio in parts]


@primitive(vector(vector))
def exp(b: Builder, x: Value) -> Value:
    """For `x <= 88`. It is exactly 1 at 0, exactly 0 from -88 down, and NaN for NaN."""
    return _exp(b, [x])[0]


@primitive(types.UniTuple(vector, TOGETHER)(i64, i64, vector))
def exp_together(b: Builder, at: Value, step: Value, peak: Value) -> Value:
    """`exp(x - peak)` of several vectors, `step` bytes apart."""
    xs = [emit_load(b, b.add(at, b.mul(step, I64(i)))) for i in range(TOGETHER)]
    return cgutils.pack_array(b, _exp(b, [b.fsub(x, peak) for x in xs]))


@primitive(vector(vector))
def tanh(b: Builder, x: Value) -> Value:
    """Through `exp(-2|x|) - 1`, which keeps its digits near 0."""
    size = call(b, f"llvm.fabs.v{LANES}f32", FLOATS, x)
    ((power, f, ratio),) = _split(b, [b.fmul(size, constant(-2.0))], _FOR_EXPM1)
    less_one = emit_fma(b, power, b.fmul(f, ratio), b.fsub(power, constant(1.0)))
    result = b.fdiv(less_one, b.fadd(less_one, constant(2.0)))
    return call(b, f"llvm.copysign.v{LANES}f32", FLOATS, result, x)


def _mix(b: Builder, x: Value) -> Value:
    for shift, multiplier in ROUNDS:
        x = b.mul(b.xor(x, b.lshr(x, constant(shift, INTS))), constant(multiplier, INTS))
    return b.xor(x, b.lshr(x, constant(LAST_SHIFT, INTS)))


def _spread(b: Builder, number: Value) -> Value:
    return emit_splat(b, b.trunc(number, I32))


@primitive(vector(i64, i64))
def row_hashes(b: Builder, head_hash: Value, row: Value) -> Value:
    """The hashes of consecutive rows, as the bits of a vector."""
    rows = b.add(_spread(b, row), ir.Constant(INTS, list(range(LANES))))
    return b.bitcast(_mix(b, b.xor(rows, _spread(b, head_hash))), FLOATS)


@primitive(vector(vector, i64, i64, vector))
def keep_factors(b: Builder, rows: Value, key_hash: Value, threshold: Value, kept: Value) -> Value:
    """`kept` in the lanes whose weight is kept, and 0 in the others."""
    draws = b.lshr(_mix(b, b.xor(b.bitcast(rows, INTS), _spread(b, key_hash))), constant(1, INTS))
    return b.select(b.icmp_signed(">=", draws, _spread(b, threshold)), kept, constant(0.0))
