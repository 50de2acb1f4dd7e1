"""A float32 vector type for Numba, as wide as the host's. An address is an integer, in bytes."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from keyspan.backends.cpu.codegen import F32, I1, I8, I32, I64, Builder, Value, call, primitive
from keyspan.backends.cpu.host import LANES

VECTOR = 4 * LANES  # bytes
FLOATS, INTS, FLAGS = (ir.VectorType(kind, LANES) for kind in (F32, I32, I1))
Vector = Any


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("keyspan.Vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


vector, i64, f32 = VectorType(), types.int64, types.float32


def constant(value: float, kind: Any = FLOATS) -> Value:
    return ir.Constant(kind, [value] * LANES)


def emit_load(b: Builder, at: Value, kind: Any = FLOATS) -> Value:
    return b.load(b.inttoptr(at, kind.as_pointer()), align=1)


def emit_store(b: Builder, at: Value, value: Value) -> None:
    b.store(value, b.inttoptr(at, value.type.as_pointer()), align=1)


def emit_splat(b: Builder, x: Value) -> Value:
    first = b.insert_element(ir.Constant(ir.VectorType(x.type, LANES), None), x, I32(0))
    return b.shuffle_vector(first, first, constant(0, INTS))


def emit_fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    return call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, z)


def emit_maximum(b: Builder, x: Value, y: Value) -> Value:
    """The greater, and `y` if either is NaN."""
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def emit_flags(b: Builder, bits: Value) -> Value:
    """Lane `i` is true where bit `i` is set."""
    lanes = ir.Constant(INTS, [1 << lane for lane in range(LANES)])
    if LANES == 16:  # AVX-512 has registers for this
        return b.bitcast(b.trunc(bits, ir.IntType(LANES)), FLAGS)
    return b.icmp_unsigned("==", b.and_(emit_splat(b, b.trunc(bits, I32)), lanes), lanes)


def _emit_bits(b: Builder, flags: Value) -> Value:
    return b.zext(b.bitcast(flags, ir.IntType(LANES)), I64)


def _emit_fold(b: Builder, x: Value, combine: Any) -> Value:
    for distance in (1 << step for step in range(LANES.bit_length() - 1)):
        swapped = ir.Constant(INTS, [lane ^ distance for lane in range(LANES)])
        x = combine(x, b.shuffle_vector(x, x, swapped))
    return x


load = primitive(vector(i64))(emit_load)
store = primitive(types.void(i64, vector))(emit_store)
splat = primitive(vector(f32))(emit_splat)
fma = primitive(vector(vector, vector, vector))(emit_fma)
maximum = primitive(vector(vector, vector))(emit_maximum)
first_lane = primitive(f32(vector))(lambda b, x: b.extract_element(x, I32(0)))
read_float = primitive(f32(i64))(lambda b, at: emit_load(b, at, F32))
read_int = primitive(i64(i64))(lambda b, at: emit_load(b, at, I64))
read_int32 = primitive(i64(i64))(lambda b, at: b.sext(emit_load(b, at, I32), I64))
read_byte = primitive(i64(i64))(lambda b, at: b.zext(emit_load(b, at, I8), I64))
write_float = primitive(types.void(i64, f32))(emit_store)
write_int = primitive(types.void(i64, i64))(emit_store)


@primitive(vector(i64))
def splat_bits(b: Builder, bits: Value) -> Value:
    """The float with these 32 bits, in every lane."""
    return b.bitcast(emit_splat(b, b.trunc(bits, I32)), FLOATS)


@primitive(vector(i64, vector, vector))
def choose(b: Builder, bits: Value, x: Value, y: Value) -> Value:
    """Lane `i` from `x` where bit `i` is set, else from `y`."""
    return b.select(emit_flags(b, bits), x, y)


@primitive(i64(vector, vector))
def differs(b: Builder, x: Value, y: Value) -> Value:
    """Bit `i` is set where lane `i` differs, as NaN does from everything."""
    return _emit_bits(b, b.fcmp_unordered("!=", x, y))


@primitive(vector(vector, vector))
def probe(b: Builder, so_far: Value, x: Value) -> Value:
    """`so_far`, which stays 0 for as long as every `x` is finite."""
    return b.bitcast(b.or_(b.bitcast(so_far, INTS), b.bitcast(b.fsub(x, x), INTS)), FLOATS)


@primitive(vector(vector))
def lane_sum(b: Builder, x: Value) -> Value:
    """The sum of the lanes, in every lane."""
    return _emit_fold(b, x, b.fadd)


@primitive(vector(vector))
def lane_maximum(b: Builder, x: Value) -> Value:
    """The greatest lane, in every lane. None may be NaN."""
    return _emit_fold(b, x, lambda y, z: emit_maximum(b, y, z))


@primitive(i64(i64))
def take_ticket(b: Builder, counter: Value) -> Value:
    """Add 1 to a counter that threads share, and return what it held."""
    return b.atomic_rmw("add", b.inttoptr(counter, I64.as_pointer()), I64(1), "acq_rel")


def _arithmetic(python_operator: Any, instruction: str) -> None:
    apply = primitive(vector(vector, vector))(lambda b, x, y: getattr(b, instruction)(x, y))

    @overload(python_operator)
    def _(x, y):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda's signature
        return (lambda x, y: apply(x, y)) if x == y == vector else None


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")
_arithmetic(operator.truediv, "fdiv")
