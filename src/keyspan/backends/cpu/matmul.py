"""The one matrix product behind all of attention's: `C = beta * C + A @ B`.

    for each strip of a few vectors of C's columns:
        for each few rows:                      # their sums fill the vector registers
            sums = 0
            for i in range(depth):
                sums += A[rows, i] ⊗ B[i, strip]
            C[rows, strip] = beta * C[rows, strip] + sums

`A` is read one number at a time through two strides, so it is never packed or transposed. The rows
of `B` and `C` are float32 vectors. Each cell is summed from zero in order of depth, whatever the
shape of the product, and only then added to `C`.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from keyspan.backends.cpu.codegen import (
    F32,
    I64,
    Builder,
    Function,
    Value,
    call,
    opaque,
    primitive,
    rolled_loop,
    shared,
)
from keyspan.backends.cpu.dtypes import BFLOAT16, SHORT_BITS, SHORT_BYTES
from keyspan.backends.cpu.host import HAS_BFLOAT16_DOTS, LANES, REGISTERS
from keyspan.backends.cpu.matrix import (
    MATRIX,
    Matrix,
    cell,
    copy_in,
    copy_out,
    float_matrix,
    submatrix,
)
from keyspan.backends.cpu.prefetch import CACHE_LINE, emit_pop_prefetches, emit_prefetch
from keyspan.backends.cpu.simd import (
    FLOAT_BYTES,
    FLOATS,
    INTS,
    VECTOR_BYTES,
    constant,
    emit_fma,
    emit_load,
    emit_offset,
    emit_splat,
    emit_store,
    i64,
    load,
    store,
    vector,
    whole_vectors,
)

Grid = list[list[Value]]  # a value for each row, and for each vector in it

OVERWRITE, ADD = 0, 1  # as `beta`. Any other `beta` is the address of a factor for each row of C

# 0 * NaN is NaN, so a weight of 0 does not hide a value that is not finite. A NaN-safe product
# skips the cells of A that hold these bits: a signalling NaN, which no arithmetic yields.
SKIP = 0x7F80_0001


def _emit_vectors(builder: Builder, row: Value, width: int) -> list[Value]:
    """The addresses of a row's first `width` vectors."""
    return [builder.add(row, I64(index * VECTOR_BYTES)) for index in range(width)]


def _emit_nan_safe_fma(builder: Builder, a: Value, b: Value, total: Value) -> Value:
    skipped = builder.icmp_signed("==", builder.bitcast(a, INTS), constant(SKIP, INTS))
    return builder.select(skipped, total, emit_fma(builder, a, b, total))


def _emit_outer_product(
    builder: Builder, sums: Grid, a_column: list[Value], b_row: list[Value], fma: Function
) -> None:
    """Add the products of the numbers at `a_column` and the vectors at `b_row` to `sums`."""
    b_vectors = [emit_load(builder, at) for at in b_row]
    for a_at, row_sums in zip(a_column, sums, strict=True):
        a = emit_splat(builder, emit_load(builder, a_at, F32))
        for b, total in zip(b_vectors, row_sums, strict=True):
            builder.store(fma(builder, a, b, builder.load(total)), total)


def _emit_update(builder: Builder, sums: Grid, c: Grid, rows: list[Value], beta: Value) -> None:
    """`c = beta * c + sums`. A row may be there twice, so all loads come before the first store."""
    by_row = [list(zip(*row, strict=True)) for row in zip(c, sums, strict=True)]
    cells = [pair for row in by_row for pair in row]
    with builder.if_then(builder.icmp_signed("==", beta, I64(ADD))):
        for at, total in cells:
            builder.store(builder.fadd(emit_load(builder, at), builder.load(total)), total)
    with builder.if_then(builder.icmp_signed(">", beta, I64(ADD))):
        for row, row_cells in zip(rows, by_row, strict=True):
            factor_at = emit_offset(builder, beta, I64(FLOAT_BYTES), row)
            factor = emit_splat(builder, emit_load(builder, factor_at, F32))
            for at, total in row_cells:
                old = emit_load(builder, at)
                builder.store(emit_fma(builder, old, factor, builder.load(total)), total)
    for at, total in cells:
        emit_store(builder, at, builder.load(total))


def _microkernel(height: int, width: int, fma: Function = emit_fma, prefetch_rate: int = 1) -> Any:
    """The product for a strip of `width` vectors, which takes `height` rows at a time.

    Where the rows run out, the last one is computed and stored more than once. Each step in depth
    prefetches `prefetch_rate` cache lines.
    """

    @primitive(types.void(MATRIX, MATRIX, MATRIX, i64, i64, i64, i64))
    def multiply(
        builder: Builder,
        c: Value,
        a: Value,
        b: Value,
        rows: Value,
        depth: Value,
        beta: Value,
        prefetches: Value,
    ) -> None:
        c_address, c_row_stride, _, _ = cgutils.unpack_tuple(builder, c)
        a_address, a_row_stride, a_column_stride, _ = cgutils.unpack_tuple(builder, a)
        b_address, b_row_stride, _, _ = cgutils.unpack_tuple(builder, b)
        last_row = builder.sub(rows, I64(1))
        rate = I64(prefetch_rate)
        with cgutils.for_range_slice(builder, I64(0), rows, I64(height)) as (first_row, _):
            wanted = [builder.add(first_row, I64(row)) for row in range(height)]
            taken = [call(builder, "llvm.smin.i64", I64, row, last_row) for row in wanted]
            a_rows = [emit_offset(builder, a_address, a_row_stride, row) for row in taken]
            zero = constant(0.0)
            sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(width)] for _ in taken]
            ahead, ahead_stride = emit_pop_prefetches(builder, prefetches, builder.mul(depth, rate))
            with rolled_loop(builder, depth) as step:
                for line in range(prefetch_rate):
                    index = emit_offset(builder, I64(line), rate, step)
                    emit_prefetch(builder, emit_offset(builder, ahead, ahead_stride, index))
                # One offset serves all rows. LLVM would keep a counter for each.
                offset = opaque(builder, builder.mul(step, a_column_stride))
                a_column = [builder.add(row, offset) for row in a_rows]
                b_row = emit_offset(builder, b_address, b_row_stride, step)
                b_vectors = _emit_vectors(builder, b_row, width)
                _emit_outer_product(builder, sums, a_column, b_vectors, fma)
            c_rows = [emit_offset(builder, c_address, c_row_stride, row) for row in taken]
            c_vectors = [_emit_vectors(builder, row, width) for row in c_rows]
            _emit_update(builder, sums, c_vectors, taken, beta)

    return multiply


_WIDEST = 4 if REGISTERS == 32 else 3  # vectors in a strip
_one_wide = _microkernel(8, 1)
_two_wide = _microkernel(8 if REGISTERS == 32 else 6, 2)
_three_wide = _microkernel(4, 3)
_four_wide = _microkernel(4, 4)
_nan_safe = _microkernel(4, 1, _emit_nan_safe_fma)
# Products of few rows wait for memory, so they prefetch as much as they read of B.
_AS_MUCH_AS_READ = 4 * VECTOR_BYTES // CACHE_LINE
_four_wide_one_row = _microkernel(1, 4, prefetch_rate=_AS_MUCH_AS_READ)
_four_wide_few_rows = _microkernel(4, 4, prefetch_rate=_AS_MUCH_AS_READ)
_two_wide_few_rows = _microkernel(4, 2)


@shared
def matmul(
    c: Matrix,
    a: Matrix,
    b: Matrix,
    rows: int,
    columns: int,
    depth: int,
    beta: int,
    nan_safe: bool,
    prefetches: int,
) -> None:
    """`c = beta * c + a @ b`, where `a` is `rows` by `depth`. Columns are rounded up to vectors."""
    vectors = whole_vectors(columns) // LANES
    while vectors > 0:
        width = min(vectors, _WIDEST)
        if vectors == _WIDEST + 1:  # a last strip of one vector would be slow
            width = _WIDEST - 1
        if nan_safe:
            width = 1
            _nan_safe(c, a, b, rows, depth, beta, prefetches)
        elif rows <= 2 and vectors >= 4:
            width = 4
            _four_wide_one_row(c, a, b, rows, depth, beta, prefetches)
        elif width == 4 and rows <= 4:
            _four_wide_few_rows(c, a, b, rows, depth, beta, prefetches)
        elif width == 1:
            _one_wide(c, a, b, rows, depth, beta, prefetches)
        elif width == 2 and rows <= 4:
            _two_wide_few_rows(c, a, b, rows, depth, beta, prefetches)
        elif width == 2:
            _two_wide(c, a, b, rows, depth, beta, prefetches)
        elif width == 3:
            _three_wide(c, a, b, rows, depth, beta, prefetches)
        else:
            _four_wide(c, a, b, rows, depth, beta, prefetches)
        c = submatrix(c, 0, width * LANES)
        b = submatrix(b, 0, width * LANES)
        vectors -= width


# Some processors multiply two adjacent bfloat16s by two others, and add both products to a
# float32, in one instruction. The products are exact, but subnormals count as zero.


def _emit_bfloat16_fma(builder: Builder, a: Value, b: Value, total: Value) -> Value:
    pairs = builder.bitcast(a, INTS), builder.bitcast(b, INTS)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)


_bfloat16_one_wide = _microkernel(8, 1, _emit_bfloat16_fma)
_bfloat16_two_wide = _microkernel(8, 2, _emit_bfloat16_fma)
_bfloat16_three_wide = _microkernel(4, 3, _emit_bfloat16_fma)
_bfloat16_four_wide = _microkernel(4, 4, _emit_bfloat16_fma)


@primitive(vector(vector, vector))
def _bfloat16_pair(builder: Builder, first: Value, second: Value) -> Value:
    """Two bfloat16s in each lane, from two float32s whose low halves are zero."""
    low = builder.lshr(builder.bitcast(first, INTS), constant(SHORT_BITS, INTS))
    return builder.bitcast(builder.or_(low, builder.bitcast(second, INTS)), FLOATS)


@shared
def pair_lines(lines: int, count: int, lanes: int) -> None:
    """Turn `count` lines of float32s that were bfloat16s into half as many lines of pairs."""
    for line in range((count + 1) // 2):
        for lane in range(0, lanes, LANES):
            first = load(cell(lines, 2 * line, lane))
            second = load(cell(lines, 2 * line + 1, lane))
            store(cell(lines, line, lane), _bfloat16_pair(first, second))


@shared
def bfloat16_matmul(
    c: Matrix,
    a: Matrix,
    b: Matrix,
    rows: int,
    columns: int,
    depth: int,
    staging: Matrix,
    prefetches: int,
) -> None:
    """`c = a @ b`, for a bfloat16 `a`, and a `b` from `pair_lines`."""
    if HAS_BFLOAT16_DOTS:
        if a.column_stride != SHORT_BYTES or depth % 2:  # then copy it as whole, adjacent pairs
            copy_in(staging, a, rows, depth, factor=1.0)
            a = Matrix(staging.address, staging.row_stride, SHORT_BYTES, BFLOAT16)
            copy_out(a, staging, rows, whole_vectors(depth), row_factors=0)
        a_pairs = float_matrix(a.address, a.row_stride)
        pairs = (depth + 1) // 2
        if columns > 3 * LANES:
            _bfloat16_four_wide(c, a_pairs, b, rows, pairs, OVERWRITE, prefetches)
        elif columns > 2 * LANES:
            _bfloat16_three_wide(c, a_pairs, b, rows, pairs, OVERWRITE, prefetches)
        elif columns > LANES:
            _bfloat16_two_wide(c, a_pairs, b, rows, pairs, OVERWRITE, prefetches)
        else:
            _bfloat16_one_wide(c, a_pairs, b, rows, pairs, OVERWRITE, prefetches)
