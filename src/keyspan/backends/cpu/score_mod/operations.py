"""Emitting the LLVM instructions of steps, each on one vector of cells.

A bool is a vector of flags, and a 16-bit float is its bits. No lane's result depends on another's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from keyspan.backends.cpu.codegen import F32, I1, I32, I64, Builder, Value, call, rolled_loop
from keyspan.backends.cpu.dtypes import DTYPES, emit_narrowed, emit_widened
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.score_mod.functions import expansion
from keyspan.backends.cpu.simd import constant, emit_splat, emit_tanh
from keyspan.score.steps import Step, ordered

F64 = ir.DoubleType()
Known = dict[Step, Value]

_SHORT_FLOATS = (torch.float16, torch.bfloat16)
_SIGNS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_BITWISE = {"and": "and_", "or": "or_", "xor": "xor", "not": "not_", "shl": "shl", "ashr": "ashr"}
_INTRINSICS = {"abs": "fabs", "floor": "floor", "sqrt": "sqrt", "fma": "fmuladd"}


def vector_type(dtype: torch.dtype) -> Any:
    """The LLVM type of a vector of `dtype`."""
    special = {torch.bool: I1, torch.float32: F32, torch.float64: F64}
    return ir.VectorType(special.get(dtype) or ir.IntType(8 * dtype.itemsize), LANES)


def stored_type(dtype: torch.dtype) -> Any:
    """The same in memory, where a bool takes a byte."""
    return vector_type(torch.uint8 if dtype == torch.bool else dtype)


def type_suffix(vector: Any) -> str:
    """How a vector type is written in the names of LLVM's intrinsics."""
    return f"v{LANES}{vector.element.intrinsic_name}"


def zeros(dtype: torch.dtype) -> Value:
    return ir.Constant(vector_type(dtype), None)


def emit_lane_bits(builder: Builder, flags: Value) -> Value:
    """An int64 whose bit `i` is lane `i` of `flags`."""
    return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), I64)


def emit_any(builder: Builder, flags: Value) -> Value:
    return builder.icmp_unsigned("!=", emit_lane_bits(builder, flags), I64(0))


def emit_steps(
    builder: Builder, outputs: Sequence[Step], known: Known, emit_source: Callable[[Step], Value]
) -> list[Value]:
    """Emit all that `outputs` need and `known` lacks, and add it to `known`.

    `emit_source` gives the numbers of the call and what is read from its tensors.
    """
    for step in ordered(outputs, known.__contains__):
        if step not in known:
            is_source = step.op in ("float", "int", "read")
            known[step] = emit_source(step) if is_source else _emit_step(builder, step, known)
    return [known[step] for step in outputs]


def _emit_step(builder: Builder, step: Step, known: Known) -> Value:
    operands = {x: known[x] for x in step.operands}
    expanded = expansion(step)
    if expanded is None:
        return _emit_simple(builder, step, *[known[x] for x in step.operands])

    def emit(part: Step) -> Value:
        return emit_steps(builder, [part], operands, known.__getitem__)[0]

    usual = emit(expanded.usual)
    if expanded.is_rare is None or expanded.rare is None:
        return usual
    is_rare = emit(expanded.is_rare)
    result = cgutils.alloca_once_value(builder, usual)
    with builder.if_then(emit_any(builder, is_rare)):
        builder.store(builder.select(is_rare, emit(expanded.rare), usual), result)
    return builder.load(result)


def _emit_simple(builder: Builder, step: Step, *values: Value) -> Value:
    op, result_type = step.op, vector_type(step.dtype)
    if op == "constant":
        return constant(step.value, result_type)
    if op == "where":
        return builder.select(*values)
    if op == "detach":
        return values[0]
    if op == "bits":
        return builder.bitcast(values[0], result_type)
    if op in _BITWISE:
        return getattr(builder, _BITWISE[op])(*values)
    source = step.operands[0].dtype
    if op == "cast":
        return emit_cast(builder, values[0], source, step.dtype)
    if op in _SIGNS:
        return _emit_comparison(builder, _SIGNS[op], source, *values)
    if op in ("minimum", "maximum"):
        x, y = values
        wins = _emit_comparison(builder, "<" if op == "minimum" else ">", source, x, y)
        return builder.select(
            builder.or_(wins, _emit_comparison(builder, "!=", source, x, x)), x, y
        )
    if source.is_floating_point:
        return _emit_on_floats(builder, op, *values)
    return _emit_on_integers(builder, op, source, *values)


def _emit_comparison(builder: Builder, sign: str, dtype: torch.dtype, x: Value, y: Value) -> Value:
    if dtype.is_floating_point:  # NaN differs from everything, and is neither less nor equal
        return (builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered)(sign, x, y)
    return (builder.icmp_signed if dtype.is_signed else builder.icmp_unsigned)(sign, x, y)


def _emit_on_floats(builder: Builder, op: str, *values: Value) -> Value:
    kind = values[0].type
    if op == "tanh":
        return emit_tanh(builder, *values)
    if op in _INTRINSICS:
        return call(builder, f"llvm.{_INTRINSICS[op]}.{type_suffix(kind)}", kind, *values)
    if op.startswith("exactly_"):
        name = op.removeprefix("exactly_") + ("f" if kind.element == F32 else "")
        return _emit_by_lane(builder, functools.partial(call, builder, name, kind.element), values)
    return getattr(builder, f"f{op}")(*values)


def _emit_on_integers(builder: Builder, op: str, dtype: torch.dtype, *values: Value) -> Value:
    x = values[0]
    if op == "exactly_quotient":
        return _emit_by_lane(builder, builder.sdiv if dtype.is_signed else builder.udiv, values)
    if op == "pow":
        return _emit_integer_power(builder, dtype, *values)
    if op == "neg":
        return builder.sub(zeros(dtype), x)
    if op == "abs":
        is_negative = _emit_comparison(builder, "<", dtype, x, zeros(dtype))
        return builder.select(is_negative, builder.sub(zeros(dtype), x), x)
    return getattr(builder, op)(*values)


def _emit_by_lane(builder: Builder, emit: Callable[..., Value], values: Sequence[Value]) -> Value:
    """The vector of `emit(*scalars)`."""
    result = cgutils.alloca_once_value(builder, values[0])
    with rolled_loop(builder, I64(LANES)) as lane:
        scalar = emit(*[builder.extract_element(x, lane) for x in values])
        builder.store(builder.insert_element(builder.load(result), scalar, lane), result)
    return builder.load(result)


def _emit_integer_power(builder: Builder, dtype: torch.dtype, base: Value, power: Value) -> Value:
    """By repeated squaring. A negative power of anything but 1 or -1 is 0, as in PyTorch."""
    one = constant(1, base.type)
    is_unit = builder.icmp_unsigned("==", _emit_on_integers(builder, "abs", dtype, base), one)
    is_negative = _emit_comparison(builder, "<", dtype, power, zeros(dtype))
    vanishes = builder.and_(is_negative, builder.not_(is_unit))
    product = cgutils.alloca_once_value(builder, builder.select(vanishes, zeros(dtype), one))
    square = cgutils.alloca_once_value(builder, base)
    bits = cgutils.alloca_once_value(builder, _emit_on_integers(builder, "abs", dtype, power))
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    is_set = builder.trunc(builder.load(bits), vector_type(torch.bool))
    factor = builder.select(is_set, builder.load(square), one)
    builder.store(builder.mul(builder.load(product), factor), product)
    builder.store(builder.mul(builder.load(square), builder.load(square)), square)
    builder.store(builder.lshr(builder.load(bits), one), bits)
    goes_on = emit_any(builder, builder.icmp_unsigned("!=", builder.load(bits), zeros(dtype)))
    builder.cbranch(goes_on, body, after)
    builder.position_at_end(after)
    return builder.load(product)


def emit_cast(builder: Builder, x: Value, source: torch.dtype, target: torch.dtype) -> Value:
    """A vector of `source` as one of `target`."""
    kind = vector_type(target)
    if source == target:
        return x
    if source in _SHORT_FLOATS:
        return emit_cast(builder, emit_widened(builder, DTYPES[source], x), torch.float32, target)
    if target in _SHORT_FLOATS:
        return emit_narrowed(builder, DTYPES[target], emit_cast(builder, x, source, torch.float32))
    if target == torch.bool:
        return _emit_comparison(builder, "!=", source, x, zeros(source))
    if source.is_floating_point and target.is_floating_point:
        return (builder.fpext if target == torch.float64 else builder.fptrunc)(x, kind)
    if source.is_floating_point:
        # Out of range, LLVM's result is undefined. PyTorch's on x86 is the lowest integer.
        fits = builder.fcmp_ordered(
            "<", _emit_on_floats(builder, "abs", x), constant(2.0**63, x.type)
        )
        safe = builder.select(fits, x, constant(-(2.0**63), x.type))
        return emit_cast(
            builder, builder.fptosi(safe, vector_type(torch.int64)), torch.int64, target
        )
    if target.is_floating_point:
        return (builder.sitofp if source.is_signed else builder.uitofp)(x, kind)
    if x.type.element.width > kind.element.width:
        return builder.trunc(x, kind)
    return x if x.type == kind else (builder.sext if source.is_signed else builder.zext)(x, kind)


def emit_read(builder: Builder, addresses: Value, dtype: torch.dtype, same: bool) -> Value:
    """The numbers at a vector of addresses, which may be known to be all the `same`."""
    kind = stored_type(dtype)
    if same:
        first = builder.inttoptr(
            builder.extract_element(addresses, I32(0)), kind.element.as_pointer()
        )
        return emit_from_stored(builder, emit_splat(builder, builder.load(first, align=1)), dtype)
    pointers = builder.inttoptr(addresses, ir.VectorType(kind.element.as_pointer(), LANES))
    name = f"llvm.masked.gather.{type_suffix(kind)}.v{LANES}p0"
    every = constant(1, vector_type(torch.bool))
    found = call(builder, name, kind, pointers, I32(dtype.itemsize), every, ir.Constant(kind, None))
    return emit_from_stored(builder, found, dtype)


def emit_to_stored(builder: Builder, x: Value, dtype: torch.dtype) -> Value:
    return emit_cast(builder, x, dtype, torch.uint8) if dtype == torch.bool else x


def emit_from_stored(builder: Builder, x: Value, dtype: torch.dtype) -> Value:
    return emit_cast(builder, x, torch.uint8, dtype) if dtype == torch.bool else x


def emit_scatter_add(builder: Builder, addresses: Value, terms: Value) -> None:
    """Add each term that is not 0 to the float64 at its address, in the order of the lanes.

    A term of 0 may come from a hidden cell, whose address another thread may own.
    """
    is_nonzero = builder.fcmp_unordered("!=", terms, ir.Constant(terms.type, None))
    wide = terms if terms.type.element == F64 else builder.fpext(terms, vector_type(torch.float64))
    # From memory, a lane is one load.
    lanes = [cgutils.alloca_once_value(builder, x) for x in (addresses, wide)]
    pending = cgutils.alloca_once_value(builder, emit_lane_bits(builder, is_nonzero))
    check, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(check)
    builder.position_at_end(check)
    bits = builder.load(pending)
    builder.cbranch(builder.icmp_unsigned("!=", bits, I64(0)), body, after)
    builder.position_at_end(body)
    lane = builder.cttz(bits, I1(1))
    address, term = (
        builder.load(builder.gep(builder.bitcast(x, kind.as_pointer()), [lane]))
        for x, kind in zip(lanes, (I64, F64), strict=True)
    )
    total = builder.inttoptr(address, F64.as_pointer())
    builder.store(builder.fadd(builder.load(total), term), total)
    builder.store(builder.and_(bits, builder.sub(bits, I64(1))), pending)
    builder.branch(check)
    builder.position_at_end(after)
