"""Moving matrices between tensors, of any type and strides, and float32 scratch."""

from typing import NamedTuple

from llvmlite import ir
from numba import types

from keyspan.backends.cpu.codegen import I64, Builder, Value, opaque, primitive, shared
from keyspan.backends.cpu.formats import (
    BFLOAT16,
    FLOAT32,
    for_each_kind,
    read,
    read_some,
    write,
    write_some,
)
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.prefetch import grant_some
from keyspan.backends.cpu.simd import (
    INTS,
    VECTOR,
    Vector,
    differs,
    emit_load,
    emit_splat,
    emit_store,
    f32,
    fma,
    i64,
    load,
    probe,
    read_float,
    splat,
    store,
)
from keyspan.backends.jit import inner
from keyspan.backends.plan.layout import TILE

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
def holds_vectors(m: Matrix, columns: int) -> bool:
    """Whether the rows can be loaded as they are."""
    return m.kind == FLOAT32 and m.step == 4 and columns % LANES == 0


@for_each_kind
def _read_vectors(
    kind: int, target: Matrix, source: Matrix, rows: int, end: int, scale: Vector
) -> Vector:
    found, size = splat(0.0), 4 if kind == FLOAT32 else 2
    for r in range(rows):
        to, at = target.at + r * target.row, source.at + r * source.row
        for c in range(0, end, LANES):
            x = read(kind, at + size * c) * scale
            store(to + 4 * c, x)
            found = probe(found, x)
    return found


@shared(MATRIX, MATRIX, i64, i64, f32, returns=types.boolean)
def stage(target: Matrix, source: Matrix, rows: int, columns: int, factor: float) -> bool:
    """Copy into scratch, times `factor`, filling each row's last vector with zeros. All finite?"""
    whole = columns & -LANES if source.step == (4 if source.kind == FLOAT32 else 2) else 0
    found = _read_vectors(source.kind, target, source, rows, whole, splat(factor))
    for c in range(whole, columns, LANES):
        for r in range(rows):
            x = read_some(source.kind, part(source, r, c).at, source.step, columns - c) * splat(
                factor
            )
            store(part(target, r, c).at, x)
            found = probe(found, x)
    return differs(found, splat(0.0)) == 0


@for_each_kind
def _write_rows(
    kind: int, target: Matrix, source: Matrix, rows: int, columns: int, factors: int
) -> Vector:
    """Adding 0 removes the sign of a zero, which a hidden value could have set."""
    zero = found = splat(0.0)
    whole, size = columns & -LANES, 4 if kind == FLOAT32 else 2
    for r in range(rows):
        to, at = target.at + r * target.row, source.at + r * source.row
        factor = splat(read_float(factors + 4 * r)) if factors else splat(1.0)
        for c in range(0, whole, LANES):
            x = fma(load(at + 4 * c), factor, zero)
            write(kind, to + size * c, x)
            found = probe(found, x)
        if whole < columns:
            x = fma(load(at + 4 * whole), factor, zero)
            write_some(kind, to + size * whole, x, columns - whole)
            found = probe(found, x)
    return found


@shared(MATRIX, MATRIX, i64, i64, i64, returns=types.boolean)
def unstage(target: Matrix, source: Matrix, rows: int, columns: int, factors: int) -> bool:
    """Copy from scratch into a tensor, times a factor for each row if there are any. All finite?"""
    return (
        differs(_write_rows(target.kind, target, source, rows, columns, factors), splat(0.0)) == 0
    )


@shared(MATRIX, i64, i64)
def clear(target: Matrix, rows: int, columns: int) -> None:
    """Write zeros over rows of adjacent numbers."""
    width = columns * (4 if target.kind == FLOAT32 else 2)
    if width == target.row and rows > 0:
        rows, width = 1, rows * width
    for r in range(rows):
        at = target.at + r * target.row
        if width < VECTOR:
            for offset in range(0, width, VECTOR // 2):
                write_some(BFLOAT16, at + offset, splat(0.0), (width - offset) // 2)
            continue
        store(at, splat(0.0))  # the ends overlap the aligned vectors between them
        for aligned in range((at + VECTOR) & -VECTOR, at + width - VECTOR, VECTOR):
            store(aligned, splat(0.0))
        store(at + width - VECTOR, splat(0.0))


def _emit_transposed_square(b: Builder, rows: list[Value]) -> list[Value]:
    """First within groups of four lanes, where shuffles are cheap, and then the groups."""

    def shuffled(pairs: list[tuple[Value, Value]], picks: list[int]) -> list[Value]:
        return [b.shuffle_vector(x, y, ir.Constant(INTS, picks)) for x, y in pairs]

    lanes, groups = range(LANES), LANES // 4
    fours = [rows[place::4] for place in range(4)]
    for _ in range(2):
        zips = [[i // 4 * 4 + half + i % 4 // 2 + i % 2 * LANES for i in lanes] for half in (0, 2)]
        pairs = [list(zip(fours[i], fours[i + 2], strict=True)) for i in range(2)]
        fours = [shuffled(some, picks) for some in pairs for picks in zips]
    for _ in range(groups.bit_length() - 1):
        even, odd = ([i // 4 * 8 + i % 4 + side for i in lanes] for side in (0, 4))
        pairs = [list(zip(four[::2], four[1::2], strict=True)) for four in fours]
        fours = [shuffled(some, even) + shuffled(some, odd) for some in pairs]
    return [fours[place][group] for group in range(groups) for place in range(4)]


def emit_columns(b: Builder, source: Value, count: Value) -> list[Value]:
    """The columns of a square. Rows past `count` repeat the last, so none is read out of bounds."""
    at, step, rows = b.extract_value(source, 0), b.extract_value(source, 1), []
    for i in range(1, LANES + 1):
        at = opaque(b, at)  # or LLVM keeps every row's address, on the stack
        rows.append(emit_load(b, at))
        at = b.add(at, b.select(b.icmp_signed("<", I64(i), count), step, I64(0)))
    return _emit_transposed_square(b, rows)


@primitive(types.void(i64, MATRIX, i64, f32))
def _transpose_square(b: Builder, lanes: Value, source: Value, count: Value, factor: Value) -> None:
    for i, line in enumerate(emit_columns(b, source, count)):
        emit_store(b, b.add(lanes, I64(i * LINE)), b.fmul(line, emit_splat(b, factor)))


@shared(i64, MATRIX, i64, i64, f32, MATRIX, i64)
def pack(
    lanes: int, source: Matrix, rows: int, columns: int, factor: float, via: Matrix, wishes: int
) -> None:
    """Lay rows along the lanes, a line for each column. `via` is room for them as float32.

    Meanwhile it grants `wishes`, unless that is 0.
    """
    for r in range(0, rows, LANES):
        some, count = part(source, r, 0), min(rows - r, LANES)
        if not holds_vectors(source, columns):
            stage(via, some, count, columns, 1.0)
            some = via
        for c in range(0, columns, LANES):
            if wishes:
                grant_some(wishes)
            if count == LANES:
                _transpose_square(lanes + c * LINE + 4 * r, part(some, 0, c), LANES, factor)
            else:
                _transpose_square(lanes + c * LINE + 4 * r, part(some, 0, c), count, factor)


@inner
def all_finite(m: Matrix, rows: int, columns: int) -> bool:
    """For a float32 matrix whose rows hold whole vectors."""
    found = splat(0.0)
    for r in range(rows):
        for c in range(0, columns, LANES):
            found = probe(found, load(part(m, r, c).at))
    return differs(found, splat(0.0)) == 0


@inner
def padded(columns: int) -> int:
    return (columns + LANES - 1) & -LANES


@inner
def readable(source: Matrix, rows: int, columns: int, via: Matrix) -> Matrix:
    """`source` itself if products read it well as it is, else a copy in `via`.

    Rows that are far apart share a few sets of the cache, and push each other out.
    """
    if holds_vectors(source, columns) and source.row <= 2 * LINE:
        return source
    stage(via, source, rows, columns, 1.0)
    return via
