"""A float32 vector type for Numba, as wide as the host's, with its loads, stores, exp and tanh."""

import math
import operator
from collections.abc import Iterator
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from keyspan.backends.cpu.codegen import F32, I1, I8, I32, I64, Builder, Value, call, primitive
from keyspan.backends.cpu.host import LANES, REGISTERS

FLOAT_BYTES = 4
INT_BYTES = 8
VECTOR_BYTES = FLOAT_BYTES * LANES
ALL_LANES = (1 << LANES) - 1  # a bit for each lane
LOWEST = -3.4028234663852886e38  # float32's lowest finite number

# LLVM's types
FLOATS, INTS, FLAGS = (ir.VectorType(element, LANES) for element in (F32, I32, I1))
LANE_NUMBERS = ir.Constant(INTS, list(range(LANES)))


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("keyspan.Vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


# Numba's types
vector, i64, f32 = VectorType(), types.int64, types.float32
Vector = Annotated[Any, vector]


def constant(value: float, vector_type: Any = FLOATS) -> Value:
    return ir.Constant(vector_type, [value] * LANES)


# Memory


def emit_load(builder: Builder, at: Value, value_type: Any = FLOATS) -> Value:
    return builder.load(builder.inttoptr(at, value_type.as_pointer()), align=1)


def emit_store(builder: Builder, at: Value, value: Value) -> None:
    builder.store(value, builder.inttoptr(at, value.type.as_pointer()), align=1)


def emit_offset(builder: Builder, base: Value, stride: Value, index: Value) -> Value:
    """`base + stride * index`."""
    return builder.add(base, builder.mul(stride, index))


load = primitive(vector(i64))(emit_load)
store = primitive(types.void(i64, vector))(emit_store)
read_float = primitive(f32(i64))(lambda builder, at: emit_load(builder, at, F32))
read_int = primitive(i64(i64))(lambda builder, at: emit_load(builder, at, I64))
read_int32 = primitive(i64(i64))(lambda builder, at: builder.sext(emit_load(builder, at, I32), I64))
read_byte = primitive(i64(i64))(lambda builder, at: builder.zext(emit_load(builder, at, I8), I64))
write_float = primitive(types.void(i64, f32))(emit_store)
write_int = primitive(types.void(i64, i64))(emit_store)


@primitive(i64(i64, i64))
def float_at(builder: Builder, array: Value, index: Value) -> Value:
    """The address of an element in an array of 32-bit numbers."""
    return emit_offset(builder, array, I64(FLOAT_BYTES), index)


@primitive(i64(i64, i64))
def int_at(builder: Builder, array: Value, index: Value) -> Value:
    """The address of an element in an array of int64."""
    return emit_offset(builder, array, I64(INT_BYTES), index)


def emit_fetch_and_increment(builder: Builder, counter: Value) -> Value:
    """Atomically add 1 to the int64 at `counter`, and return what it held."""
    return builder.atomic_rmw("add", builder.inttoptr(counter, I64.as_pointer()), I64(1), "acq_rel")


fetch_and_increment = primitive(i64(i64))(emit_fetch_and_increment)


@primitive(i64(i64))
def whole_vectors(builder: Builder, count: Value) -> Value:
    """`count`, rounded up to a multiple of `LANES`."""
    return builder.and_(builder.add(count, I64(LANES - 1)), I64(-LANES))


# Arithmetic


def emit_splat(builder: Builder, x: Value) -> Value:
    """The number `x` in every lane."""
    first = builder.insert_element(ir.Constant(ir.VectorType(x.type, LANES), None), x, I32(0))
    return builder.shuffle_vector(first, first, constant(0, INTS))


def emit_splat_int32(builder: Builder, x: Value) -> Value:
    """The low 32 bits of the integer `x` in every lane."""
    return emit_splat(builder, builder.trunc(x, I32))


def emit_fma(builder: Builder, x: Value, y: Value, z: Value) -> Value:
    """`x * y + z`."""
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, z)


def emit_maximum(builder: Builder, x: Value, y: Value) -> Value:
    """The greater, and `y` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


splat = primitive(vector(f32))(emit_splat)
fma = primitive(vector(vector, vector, vector))(emit_fma)
maximum = primitive(vector(vector, vector))(emit_maximum)
first_lane = primitive(f32(vector))(lambda builder, x: builder.extract_element(x, I32(0)))


def _define_operator(python_operator: Any, instruction: str) -> None:
    @primitive(vector(vector, vector))
    def apply(builder: Builder, x: Value, y: Value) -> Value:
        return getattr(builder, instruction)(x, y)

    @overload(python_operator)
    def _(x, y):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda's signature
        return (lambda x, y: apply(x, y)) if x == y == vector else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@primitive(vector(i64))
def splat_bits(builder: Builder, bits: Value) -> Value:
    """The float with these 32 bits, in every lane."""
    return builder.bitcast(emit_splat_int32(builder, bits), FLOATS)


def emit_flags(builder: Builder, bits: Value) -> Value:
    """A vector of booleans, whose lane `i` is true where bit `i` is set."""
    if LANES == 16:  # AVX-512 has registers for this
        return builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), FLAGS)
    own_bit = ir.Constant(INTS, [1 << lane for lane in range(LANES)])
    found = builder.and_(emit_splat_int32(builder, bits), own_bit)
    return builder.icmp_unsigned("==", found, own_bit)


@primitive(vector(i64, vector, vector))
def choose(builder: Builder, bits: Value, x: Value, y: Value) -> Value:
    """Lane `i` from `x` where bit `i` is set, else from `y`."""
    return builder.select(emit_flags(builder, bits), x, y)


@primitive(i64(vector, vector))
def differs(builder: Builder, x: Value, y: Value) -> Value:
    """An integer whose bit `i` is set where lane `i` differs, as NaN does from everything."""
    flags = builder.fcmp_unordered("!=", x, y)
    return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), I64)


@primitive(vector(vector, vector))
def note_non_finite(builder: Builder, noted: Value, x: Value) -> Value:
    """`noted`, with NaN in the lanes where `x` is not finite. Start it at 0."""
    zero_or_nan = builder.bitcast(builder.fsub(x, x), INTS)
    return builder.bitcast(builder.or_(builder.bitcast(noted, INTS), zero_or_nan), FLOATS)


def _emit_reduction(builder: Builder, x: Value, combine: Any) -> Value:
    for distance in (1 << step for step in range(LANES.bit_length() - 1)):
        partners = ir.Constant(INTS, [lane ^ distance for lane in range(LANES)])
        x = combine(x, builder.shuffle_vector(x, x, partners))
    return x


@primitive(vector(vector))
def lane_sum(builder: Builder, x: Value) -> Value:
    """The sum of the lanes, in every lane."""
    return _emit_reduction(builder, x, builder.fadd)


@primitive(vector(vector))
def lane_maximum(builder: Builder, x: Value) -> Value:
    """The greatest lane, in every lane. None may be NaN."""
    return _emit_reduction(builder, x, lambda y, z: emit_maximum(builder, y, z))


# exp and tanh

EXP_BATCH = REGISTERS // 4  # vectors whose exponentials are computed side by side
EXP_LIMIT = 88.0  # the greatest argument of `exp`

# Minimax fits of (2**f - 1) / f on [-0.5, 0.5], highest power first.
_EXP_FIT = (1.32647273e-3, 9.67151299e-3, 5.55073358e-2, 0.240222424, 0.693147004)
_EXPM1_FIT = (1.54035122e-4, 1.33907353e-3, 9.6182376e-3, 5.5503573e-2, 0.24022649, 0.69314718)
MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
# Adding this rounds a number to an integer, and leaves that as a biased exponent in the low bits.
_ROUNDER = 1.5 * 2**MANTISSA_BITS + _EXPONENT_BIAS
_UNDERFLOW = -_EXPONENT_BIAS * math.log(2)


def _emit_exp_terms(
    builder: Builder, xs: list[Value], fit: tuple[float, ...]
) -> Iterator[tuple[Value, Value, Value]]:
    """For each `x`: `power`, `f` and `ratio` such that `exp(x) = power * (1 + f * ratio)`.

    `power` is the power of two nearest to `exp(x)`. Each step is taken for all `xs` before the
    next, since the steps for one `x` each wait for the last.
    """
    log2_e = constant(1 / math.log(2))
    xs = [emit_maximum(builder, constant(_UNDERFLOW), x) for x in xs]
    rounded = [emit_fma(builder, x, log2_e, constant(_ROUNDER)) for x in xs]
    negated = [builder.fsub(constant(_ROUNDER), x) for x in rounded]
    fs = [emit_fma(builder, x, log2_e, n) for x, n in zip(xs, negated, strict=True)]
    ratios = [constant(fit[0])] * len(xs)
    for term in map(constant, fit[1:]):
        ratios = [emit_fma(builder, ratio, f, term) for ratio, f in zip(ratios, fs, strict=True)]
    shift = constant(MANTISSA_BITS, INTS)
    exponents = [builder.shl(builder.bitcast(x, INTS), shift) for x in rounded]
    powers = [builder.bitcast(exponent, FLOATS) for exponent in exponents]
    return zip(powers, fs, ratios, strict=True)


def _emit_exps(builder: Builder, xs: list[Value]) -> list[Value]:
    return [
        builder.fmul(power, emit_fma(builder, f, ratio, constant(1.0)))
        for power, f, ratio in _emit_exp_terms(builder, xs, _EXP_FIT)
    ]


def emit_exp(builder: Builder, x: Value) -> Value:
    """`exp(x)` for `x <= EXP_LIMIT`. It is exactly 1 at 0, 0 from -88 down, and NaN for NaN."""
    return _emit_exps(builder, [x])[0]


def emit_tanh(builder: Builder, x: Value) -> Value:
    """`tanh(x)`, by way of `exp(-2|x|) - 1`, which keeps its digits near 0."""
    size = call(builder, f"llvm.fabs.v{LANES}f32", FLOATS, x)
    exponent = builder.fmul(size, constant(-2.0))
    ((power, f, ratio),) = _emit_exp_terms(builder, [exponent], _EXPM1_FIT)
    expm1 = emit_fma(builder, power, builder.fmul(f, ratio), builder.fsub(power, constant(1.0)))
    result = builder.fdiv(expm1, builder.fadd(expm1, constant(2.0)))
    return call(builder, f"llvm.copysign.v{LANES}f32", FLOATS, result, x)


exp = primitive(vector(vector))(emit_exp)
tanh = primitive(vector(vector))(emit_tanh)


@primitive(types.UniTuple(vector, EXP_BATCH)(i64, i64, vector))
def exp_batch(builder: Builder, at: Value, stride: Value, row_max: Value) -> Value:
    """`exp(x - row_max)` for `EXP_BATCH` vectors `x`, which lie `stride` bytes apart from `at`."""
    xs = [emit_load(builder, emit_offset(builder, at, stride, I64(i))) for i in range(EXP_BATCH)]
    shifted = [builder.fsub(x, row_max) for x in xs]
    return cgutils.pack_array(builder, _emit_exps(builder, shifted))
