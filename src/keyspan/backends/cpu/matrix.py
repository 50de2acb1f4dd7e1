"""Moving matrices between tensors, of any type and strides, and float32 scratch."""

from typing import NamedTuple

from llvmlite import ir
from numba import types

from keyspan.backends.cpu.codegen import I64, Builder, Value, primitive, shared
from keyspan.backends.cpu.formats import FLOAT32, read, read_some, write, write_some
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.simd import (
    INTS,
    VECTOR,
    constant,
    differs,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    f32,
    fma,
    i64,
    load,
    splat,
    store,
)
from keyspan.jit import inner
from keyspan.plan.layout import TILE

LINE = 4 * TILE  # bytes in a line of lanes: one number for each query of a tile


class Matrix(NamedTuple):
    at: int
    row: int  # bytes from one row to the next
    step: int  # bytes from one column to the next
    kind: int


MATRIX = types.NamedUniTuple(i64, 4, Matrix)


def _emit_matrix(b: Builder, *fields: Value) -> Value:
    result = ir.Constant(ir.ArrayType(I64, 4), None)
    for place, field in enumerate(fields):
        result = b.insert_value(result, field, place)
    return result


def _emit_part(b: Builder, whole: Value, row: Value, column: Value) -> Value:
    at, row_step, step = (b.extract_value(whole, place) for place in range(3))
    return b.insert_value(whole, b.add(at, b.add(b.mul(row, row_step), b.mul(column, step))), 0)


def _emit_transposed(b: Builder, m: Value) -> Value:
    return _emit_matrix(b, *(b.extract_value(m, place) for place in (0, 2, 1, 3)))


# As primitives these have one type each, where `Matrix(at, 4, ...)` has one for every constant.
matrix = primitive(MATRIX(i64, i64, i64, i64))(_emit_matrix)
floats = primitive(MATRIX(i64, i64))(lambda b, *m: _emit_matrix(b, *m, I64(4), I64(FLOAT32)))
part = primitive(MATRIX(MATRIX, i64, i64))(_emit_part)  # from this row and column on
transposed = primitive(MATRIX(MATRIX))(_emit_transposed)


@inner
def vectors_in(count: int) -> int:
    return (count + LANES - 1) // LANES


@inner
def holds_vectors(m: Matrix, columns: int) -> bool:
    """Whether the rows can be loaded as they are."""
    return m.kind == FLOAT32 and m.step == 4 and columns % LANES == 0


@shared(MATRIX, MATRIX, i64, i64, f32)
def stage(target: Matrix, source: Matrix, rows: int, columns: int, factor: float) -> None:
    """Copy into scratch, times `factor`, and fill each row's last vector with zeros."""
    kind, step, scale = source.kind, source.step, splat(factor)
    whole = columns // LANES if step == (4 if kind == FLOAT32 else 2) else 0
    for r in range(rows):
        to, at = target.at + r * target.row, source.at + r * source.row
        for v in range(whole):
            store(to + v * VECTOR, read(kind, at + v * LANES * step) * scale)
        for c in range(whole * LANES, columns, LANES):
            store(to + 4 * c, read_some(kind, at + c * step, step, columns - c) * scale)


@shared(MATRIX, MATRIX, i64, i64)
def unstage(target: Matrix, source: Matrix, rows: int, columns: int) -> None:
    """Copy from scratch into rows of adjacent numbers."""
    kind, whole = target.kind, columns // LANES
    for r in range(rows):
        to, at = target.at + r * target.row, source.at + r * source.row
        for v in range(whole):
            write(kind, to + v * LANES * target.step, load(at + v * VECTOR))
        if columns % LANES:
            last = load(at + whole * VECTOR)
            write_some(kind, to + whole * LANES * target.step, last, columns % LANES)


@shared(MATRIX, i64, i64, f32)
def fill(target: Matrix, rows: int, columns: int, value: float) -> None:
    kind, whole, x = target.kind, columns // LANES, splat(value)
    for r in range(rows):
        to = target.at + r * target.row
        for v in range(whole):
            write(kind, to + v * LANES * target.step, x)
        if columns % LANES:
            write_some(kind, to + whole * LANES * target.step, x, columns % LANES)


@primitive(types.void(i64, i64, i64, i64, i64, i64, f32))
def _transpose_square(b: Builder, *arguments: Value) -> None:
    """Rows past a count repeat the last row, so that nothing out of bounds is touched."""
    target, target_step, target_rows, source, source_step, source_rows, factor = arguments

    def row(base: Value, step: Value, i: int, count: Value) -> Value:
        last = b.sub(count, I64(1))
        return b.add(base, b.mul(step, b.select(b.icmp_signed("<", I64(i), last), I64(i), last)))

    # Adding 0 removes the sign of a zero, which a hidden value could have set.
    scale, half = emit_splat(b, factor), LANES // 2
    rows = [emit_load(b, row(source, source_step, i, source_rows)) for i in range(LANES)]
    rows = [emit_fma(b, x, scale, constant(0.0)) for x in rows]
    zips = [
        ir.Constant(INTS, [h + i // 2 + LANES * (i % 2) for i in range(LANES)]) for h in (0, half)
    ]
    for _ in range(LANES.bit_length() - 1):
        rows = [b.shuffle_vector(rows[i], rows[i + half], z) for i in range(half) for z in zips]
    for i in reversed(range(LANES)):
        emit_store(b, row(target, target_step, i, target_rows), rows[i])


@shared(MATRIX, MATRIX, i64, i64, f32)
def transpose(target: Matrix, source: Matrix, rows: int, columns: int, factor: float) -> None:
    """`target = factor * sourceᵀ`, for float32 matrices whose rows hold whole vectors."""
    for r in range(0, rows, LANES):
        for c in range(0, columns, LANES):
            to, at = part(target, c, r).at, part(source, r, c).at
            if rows - r >= LANES and columns - c >= LANES:
                _transpose_square(to, target.row, LANES, at, source.row, LANES, factor)
            else:
                _transpose_square(to, target.row, columns - c, at, source.row, rows - r, factor)


@shared(MATRIX, MATRIX, i64, i64, f32, MATRIX)
def pack(
    lanes: Matrix, source: Matrix, rows: int, columns: int, factor: float, via: Matrix
) -> None:
    """Lay a tensor's rows along the lanes of scratch. `via` is room for them as float32."""
    if not holds_vectors(source, columns):
        stage(via, source, rows, columns, 1.0)
        source = via
    transpose(lanes, source, rows, columns, factor)


@shared(MATRIX, MATRIX, i64, i64, f32, MATRIX)
def unpack(
    target: Matrix, lanes: Matrix, rows: int, columns: int, factor: float, via: Matrix
) -> None:
    """Undo `pack`."""
    direct = holds_vectors(target, columns)
    transpose(target if direct else via, lanes, columns, rows, factor)
    if not direct:
        unstage(target, via, rows, columns)


@inner
def all_finite(m: Matrix, rows: int, columns: int) -> bool:
    """For a float32 matrix whose rows hold whole vectors."""
    zero = even = odd = splat(0.0)
    for r in range(0, rows, 2):
        one, other, first, second = (
            part(m, r, 0).at,
            part(m, min(r + 1, rows - 1), 0).at,
            zero,
            zero,
        )
        for v in range(vectors_in(columns)):
            first = fma(load(one + v * VECTOR), zero, first)
            second = fma(load(other + v * VECTOR), zero, second)
        even, odd = even + first, odd + second
    return differs(even + odd, zero) == 0


@inner
def readable(source: Matrix, rows: int, columns: int, via: Matrix) -> Matrix:
    """`source` itself if products read it well as it is, else a copy in `via`.

    Rows that are far apart share a few sets of the cache, and push each other out.
    """
    if holds_vectors(source, columns) and source.row <= 2 * LINE:
        return source
    stage(via, source, rows, columns, 1.0)
    return via
