"""Reading and writing vectors in a tensor's own type. Numba has no 16-bit floats: they are bits."""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from keyspan.backends.cpu.codegen import F32, I16, I32, I64, Builder, Value, call, primitive
from keyspan.backends.cpu.host import CONVERTS_FLOAT16, LANES
from keyspan.backends.cpu.simd import (
    FLOATS,
    INTS,
    constant,
    emit_load,
    emit_splat,
    emit_store,
    i64,
    vector,
)
from keyspan.backends.jit import inlined

FLOAT32, BFLOAT16, FLOAT16 = range(3)
KINDS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}

_SHORTS, _HALVES = ir.VectorType(I16, LANES), ir.VectorType(ir.HalfType(), LANES)
_HALF_TO_FLOAT = 2.0**112  # between the two exponent biases


def _ints(value: int) -> Value:
    return constant(value, INTS)


def _widen(b: Builder, kind: int, raw: Value) -> Value:
    if kind == FLOAT32:
        return raw
    if kind == FLOAT16 and CONVERTS_FLOAT16:
        return b.fpext(b.bitcast(raw, _HALVES), FLOATS)
    high = b.shl(b.zext(raw, INTS), _ints(16))
    if kind == BFLOAT16:
        return b.bitcast(high, FLOATS)
    size = b.lshr(b.and_(high, _ints(0x7FFF0000)), _ints(3))
    bits = b.bitcast(b.fmul(b.bitcast(size, FLOATS), constant(_HALF_TO_FLOAT)), INTS)
    special = b.icmp_signed(">=", size, _ints(0x7C00 << 13))
    bits = b.select(special, b.or_(size, _ints(0x7F800000)), bits)
    return b.bitcast(b.or_(bits, b.and_(high, _ints(-(2**31)))), FLOATS)


def _round_off(b: Builder, bits: Value, dropped: int) -> Value:
    """Drop low bits, to the nearest and ties to even."""
    odd = b.and_(b.lshr(bits, _ints(dropped)), _ints(1))
    return b.lshr(b.add(b.add(bits, odd), _ints(2 ** (dropped - 1) - 1)), _ints(dropped))


def _narrow(b: Builder, kind: int, x: Value) -> Value:
    if kind == FLOAT32:
        return x
    if kind == FLOAT16 and CONVERTS_FLOAT16:
        return b.bitcast(b.fptrunc(x, _HALVES), _SHORTS)
    bits = b.bitcast(x, INTS)
    if kind == BFLOAT16:
        short = _round_off(b, bits, 16)
    else:
        size = b.bitcast(b.and_(bits, _ints(0x7FFFFFFF)), FLOATS)
        short = _round_off(b, b.bitcast(b.fmul(size, constant(1 / _HALF_TO_FLOAT)), INTS), 13)
        short = b.select(b.icmp_signed(">", short, _ints(0x7C00)), _ints(0x7C00), short)
        short = b.or_(short, b.and_(b.lshr(bits, _ints(16)), _ints(0x8000)))
    return b.trunc(b.select(b.fcmp_unordered("uno", x, x), _ints(0x7FFF), short), _SHORTS)


def _for_kind(b: Builder, kind: Value, emit: Callable[[int, Any], Value | None]) -> Value:
    """Branch on `kind` to `emit(kind, its vector type)`."""
    result = cgutils.alloca_once_value(b, constant(0.0))
    done = b.append_basic_block()
    switch = b.switch(kind, done)
    for case in KINDS.values():
        block = b.append_basic_block()
        switch.add_case(I64(case), block)
        b.position_at_end(block)
        value = emit(case, FLOATS if case == FLOAT32 else _SHORTS)
        if value is not None:
            b.store(value, result)
        b.branch(done)
    b.position_at_end(done)
    return b.load(result)


def _first(b: Builder, count: Value) -> Value:
    lanes = ir.Constant(INTS, list(range(LANES)))
    return b.icmp_signed("<", lanes, emit_splat(b, b.trunc(count, I32)))


def _suffix(raw: Any) -> str:
    return f"v{LANES}{'f32' if raw.element == F32 else 'i16'}"


@primitive(vector(i64, i64))
def read(b: Builder, kind: Value, at: Value) -> Value:
    return _for_kind(b, kind, lambda case, raw: _widen(b, case, emit_load(b, at, raw)))


@primitive(vector(i64, i64, i64, i64))
def read_some(b: Builder, kind: Value, at: Value, step: Value, count: Value) -> Value:
    """Up to `count` numbers, `step` bytes apart, and zeros after them. No others are touched."""

    def emit(case: int, raw: Any) -> Value:
        wanted, zeros = _first(b, count), ir.Constant(raw, None)
        result = cgutils.alloca_once(b, raw)
        adjacent = b.icmp_signed("==", step, I64(4 if case == FLOAT32 else 2))
        with b.if_else(adjacent) as (together, otherwise):
            with together:
                name, pointer = (
                    f"llvm.masked.load.{_suffix(raw)}.p0",
                    b.inttoptr(at, raw.as_pointer()),
                )
                b.store(call(b, name, raw, pointer, I32(1), wanted, zeros), result)
            with otherwise, b.if_else(b.icmp_signed("==", step, I64(0))) as (repeated, apart):
                with repeated:
                    b.store(
                        b.select(wanted, emit_splat(b, emit_load(b, at, raw.element)), zeros),
                        result,
                    )
                with apart:
                    lanes = ir.Constant(ir.VectorType(I64, LANES), list(range(LANES)))
                    places = b.add(emit_splat(b, at), b.mul(emit_splat(b, step), lanes))
                    pointers = b.inttoptr(places, ir.VectorType(raw.element.as_pointer(), LANES))
                    name = f"llvm.masked.gather.{_suffix(raw)}.v{LANES}p0"
                    b.store(call(b, name, raw, pointers, I32(1), wanted, zeros), result)
        return _widen(b, case, b.load(result))

    return _for_kind(b, kind, emit)


@primitive(types.void(i64, i64, vector))
def write(b: Builder, kind: Value, at: Value, x: Value) -> None:
    _for_kind(b, kind, lambda case, _: emit_store(b, at, _narrow(b, case, x)))


@primitive(types.void(i64, i64, vector, i64))
def write_some(b: Builder, kind: Value, at: Value, x: Value, count: Value) -> None:
    """Write the first `count` lanes only."""

    def emit(case: int, raw: Any) -> None:
        name, pointer = f"llvm.masked.store.{_suffix(raw)}.p0", b.inttoptr(at, raw.as_pointer())
        call(b, name, ir.VoidType(), _narrow(b, case, x), pointer, I32(1), _first(b, count))

    _for_kind(b, kind, emit)


def for_each_kind(function: Callable[..., Any]) -> Any:
    """Give `function(kind, ...)` a copy for each kind, so that its loops hold no branch on it."""
    body = inlined(function)

    def dispatch(kind: int, *arguments: Any) -> Any:
        if kind == FLOAT32:
            return body(FLOAT32, *arguments)
        return body(BFLOAT16, *arguments) if kind == BFLOAT16 else body(FLOAT16, *arguments)

    return inlined(dispatch)
