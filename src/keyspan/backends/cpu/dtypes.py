"""Loading and storing float32 vectors from and to memory that holds any of the three dtypes.

Numba has no 16-bit floats, so they are handled as bits. A dtype is one of three small integers.
"""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from keyspan.backends.cpu.codegen import F32, I16, I32, I64, Builder, Value, call, primitive
from keyspan.backends.cpu.host import CONVERTS_FLOAT16, LANES
from keyspan.backends.cpu.simd import (
    FLOAT_BYTES,
    FLOATS,
    INTS,
    LANE_NUMBERS,
    constant,
    emit_load,
    emit_offset,
    emit_splat,
    emit_splat_int32,
    emit_store,
    i64,
    vector,
)
from keyspan.backends.jit import inlined

FLOAT32, BFLOAT16, FLOAT16 = range(3)
DTYPES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}
SHORT_BYTES = 2
SHORT_BITS = 16

_SHORTS = ir.VectorType(I16, LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)

# For converting float16 where the processor cannot.
_SIGN = -(2**31)
_FLOAT32_INFINITY = 0x7F80_0000
_FLOAT16_INFINITY = 0x7C00
_SHORT_NAN = 0x7FFF  # in both 16-bit types
_EXTRA_EXPONENT_BITS = 3  # that float32 has over float16
_EXTRA_MANTISSA_BITS = 13
_BIAS_RATIO = 2.0**112  # between the two types' exponent biases


def _ints(value: int) -> Value:
    return constant(value, INTS)


def emit_widened(builder: Builder, dtype: int, raw: Value) -> Value:
    """A vector of `dtype`, as float32."""
    if dtype == FLOAT32:
        return raw
    if dtype == FLOAT16 and CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(raw, _HALVES), FLOATS)
    high = builder.shl(builder.zext(raw, INTS), _ints(SHORT_BITS))
    if dtype == BFLOAT16:
        return builder.bitcast(high, FLOATS)
    sign = builder.and_(high, _ints(_SIGN))
    unsigned = builder.lshr(builder.and_(high, _ints(~_SIGN)), _ints(_EXTRA_EXPONENT_BITS))
    finite = builder.fmul(builder.bitcast(unsigned, FLOATS), constant(_BIAS_RATIO))
    special = builder.or_(unsigned, _ints(_FLOAT32_INFINITY))
    is_special = builder.icmp_signed(
        ">=", unsigned, _ints(_FLOAT16_INFINITY << _EXTRA_MANTISSA_BITS)
    )
    bits = builder.select(is_special, special, builder.bitcast(finite, INTS))
    return builder.bitcast(builder.or_(bits, sign), FLOATS)


def _emit_rounded(builder: Builder, bits: Value, dropped: int) -> Value:
    """`bits >> dropped`, rounded to the nearest, with ties to even."""
    is_odd = builder.and_(builder.lshr(bits, _ints(dropped)), _ints(1))
    under_half = _ints(2 ** (dropped - 1) - 1)
    return builder.lshr(builder.add(builder.add(bits, is_odd), under_half), _ints(dropped))


def emit_narrowed(builder: Builder, dtype: int, x: Value) -> Value:
    """A vector of float32, rounded to `dtype`."""
    if dtype == FLOAT32:
        return x
    if dtype == FLOAT16 and CONVERTS_FLOAT16:
        return builder.bitcast(builder.fptrunc(x, _HALVES), _SHORTS)
    bits = builder.bitcast(x, INTS)
    if dtype == BFLOAT16:
        short = _emit_rounded(builder, bits, SHORT_BITS)
    else:
        unsigned = builder.bitcast(builder.and_(bits, _ints(~_SIGN)), FLOATS)
        rebiased = builder.fmul(unsigned, constant(1 / _BIAS_RATIO))
        short = _emit_rounded(builder, builder.bitcast(rebiased, INTS), _EXTRA_MANTISSA_BITS)
        overflows = builder.icmp_signed(">", short, _ints(_FLOAT16_INFINITY))
        short = builder.select(overflows, _ints(_FLOAT16_INFINITY), short)
        sign = builder.lshr(builder.and_(bits, _ints(_SIGN)), _ints(SHORT_BITS))
        short = builder.or_(short, sign)
    is_nan = builder.fcmp_unordered("uno", x, x)
    return builder.trunc(builder.select(is_nan, _ints(_SHORT_NAN), short), _SHORTS)


def _emit_switch(builder: Builder, dtype: Value, emit: Callable[[int, Any], Value | None]) -> Value:
    """Branch on `dtype` to `emit(dtype, its LLVM vector type)`, and give the vector it returns."""
    result = cgutils.alloca_once_value(builder, constant(0.0))
    done = builder.append_basic_block()
    switch = builder.switch(dtype, done)
    for case in DTYPES.values():
        block = builder.append_basic_block()
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        value = emit(case, FLOATS if case == FLOAT32 else _SHORTS)
        if value is not None:
            builder.store(value, result)
        builder.branch(done)
    builder.position_at_end(done)
    return builder.load(result)


def _emit_first_lanes(builder: Builder, count: Value) -> Value:
    return builder.icmp_signed("<", LANE_NUMBERS, emit_splat_int32(builder, count))


def _llvm_name(raw_type: Any) -> str:
    return f"v{LANES}{'f32' if raw_type.element == F32 else 'i16'}"


@primitive(i64(i64))
def itemsize(builder: Builder, dtype: Value) -> Value:
    is_float32 = builder.icmp_signed("==", dtype, I64(FLOAT32))
    return builder.select(is_float32, I64(FLOAT_BYTES), I64(SHORT_BYTES))


@primitive(vector(i64, i64))
def load_as(builder: Builder, dtype: Value, at: Value) -> Value:
    """Load a whole vector of adjacent numbers."""

    def emit(case: int, raw_type: Any) -> Value:
        return emit_widened(builder, case, emit_load(builder, at, raw_type))

    return _emit_switch(builder, dtype, emit)


@primitive(vector(i64, i64, i64, i64))
def load_first(builder: Builder, dtype: Value, at: Value, stride: Value, count: Value) -> Value:
    """Load up to `count` numbers, `stride` bytes apart, and then zeros. No others are touched."""

    def emit(case: int, raw_type: Any) -> Value:
        wanted = _emit_first_lanes(builder, count)
        zeros = ir.Constant(raw_type, None)

        def adjacent() -> Value:
            name = f"llvm.masked.load.{_llvm_name(raw_type)}.p0"
            pointer = builder.inttoptr(at, raw_type.as_pointer())
            return call(builder, name, raw_type, pointer, I32(1), wanted, zeros)

        def repeated() -> Value:
            number = emit_load(builder, at, raw_type.element)
            return builder.select(wanted, emit_splat(builder, number), zeros)

        def gathered() -> Value:
            name = f"llvm.masked.gather.{_llvm_name(raw_type)}.v{LANES}p0"
            lanes = ir.Constant(ir.VectorType(I64, LANES), list(range(LANES)))
            ats = emit_offset(builder, emit_splat(builder, at), emit_splat(builder, stride), lanes)
            pointers = builder.inttoptr(ats, ir.VectorType(raw_type.element.as_pointer(), LANES))
            return call(builder, name, raw_type, pointers, I32(1), wanted, zeros)

        raw = cgutils.alloca_once(builder, raw_type)
        size = I64(FLOAT_BYTES if case == FLOAT32 else SHORT_BYTES)
        with builder.if_else(builder.icmp_signed("==", stride, size)) as (if_adjacent, if_not):
            with if_adjacent:
                builder.store(adjacent(), raw)
            with if_not, builder.if_else(cgutils.is_null(builder, stride)) as (if_zero, if_apart):
                with if_zero:
                    builder.store(repeated(), raw)
                with if_apart:
                    builder.store(gathered(), raw)
        return emit_widened(builder, case, builder.load(raw))

    return _emit_switch(builder, dtype, emit)


@primitive(types.void(i64, i64, vector))
def store_as(builder: Builder, dtype: Value, at: Value, x: Value) -> None:
    """Store a whole vector as adjacent numbers."""

    def emit(case: int, _: Any) -> None:
        emit_store(builder, at, emit_narrowed(builder, case, x))

    _emit_switch(builder, dtype, emit)


@primitive(types.void(i64, i64, vector, i64))
def store_first(builder: Builder, dtype: Value, at: Value, x: Value, count: Value) -> None:
    """Store only the first `count` lanes, as adjacent numbers."""

    def emit(case: int, raw_type: Any) -> None:
        name = f"llvm.masked.store.{_llvm_name(raw_type)}.p0"
        raw = emit_narrowed(builder, case, x)
        pointer = builder.inttoptr(at, raw_type.as_pointer())
        call(builder, name, ir.VoidType(), raw, pointer, I32(1), _emit_first_lanes(builder, count))

    _emit_switch(builder, dtype, emit)


def for_each_dtype(copy: Callable[..., Any]) -> Any:
    """Compile a function that copies once for each dtype, so that its loops do not branch on it."""
    body = inlined(copy)

    def dispatch(dtype: int, target: Any, source: Any, rows: int, columns: int, factor: Any) -> Any:
        if dtype == FLOAT32:
            return body(FLOAT32, target, source, rows, columns, factor)
        if dtype == BFLOAT16:
            return body(BFLOAT16, target, source, rows, columns, factor)
        return body(FLOAT16, target, source, rows, columns, factor)

    return inlined(dispatch)
