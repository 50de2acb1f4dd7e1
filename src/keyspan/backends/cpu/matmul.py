"""The one matrix product behind all of attention's: `C (+)= A @ B`.

`A` is read one number at a time through two strides, so it is never packed or transposed. The rows
of `B` and `C` are vectors. Each cell is summed from zero in order of depth, whatever the shape of
the product, and only then added to `C`.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from keyspan.backends.cpu.codegen import F32, I64, Builder, Value, call, primitive, shared
from keyspan.backends.cpu.host import REGISTERS
from keyspan.backends.cpu.matrix import MATRIX, Matrix, part
from keyspan.backends.cpu.prefetch import emit_grant, emit_prefetch
from keyspan.backends.cpu.simd import (
    INTS,
    LANES,
    VECTOR,
    constant,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    i64,
)

Cells = list[list[Value]]

OVERWRITE, ADD = 0, 1  # any other `keep` is the address of a factor for each column of the old C

# 0 * NaN is NaN, so a weight of 0 does not hide a value that is not finite. Then hidden weights are
# replaced by this signalling NaN, which no arithmetic yields, and the product skips them.
MARK = 0x7F80_0001
UNMARKED, MARKS_IN_A, MARKS_IN_B = range(3)


def _at(b: Builder, base: Value, step: Value, count: Value) -> Value:
    return b.add(base, b.mul(step, count))


def _across(b: Builder, base: Value, width: int) -> list[Value]:
    return [b.add(base, I64(v * VECTOR)) for v in range(width)]


def _emit_step(b: Builder, sums: Cells, xs: list[Value], ys: list[Value], marks: int) -> None:
    """Add the outer product of the numbers at `xs` and the vectors at `ys`."""
    vectors = [emit_load(b, y) for y in ys]
    for at, row in zip(xs, sums, strict=True):
        x = emit_splat(b, emit_load(b, at, F32))
        for y, total in zip(vectors, row, strict=True):
            new = emit_fma(b, x, y, b.load(total))
            if marks:
                weight = b.bitcast(x if marks == MARKS_IN_A else y, INTS)
                new = b.select(
                    b.icmp_signed("==", weight, constant(MARK, INTS)), b.load(total), new
                )
            b.store(new, total)


def _emit_finish(b: Builder, sums: Cells, homes: Cells, keep: Value) -> None:
    """Store the sums, with what is kept of the old cells. All loads come before the first store."""
    cells = [
        (v, home, total)
        for row in zip(homes, sums, strict=True)
        for v, (home, total) in enumerate(zip(*row, strict=True))
    ]
    with b.if_then(b.icmp_signed("==", keep, I64(ADD))):
        for _, home, total in cells:
            b.store(b.fadd(emit_load(b, home), b.load(total)), total)
    with b.if_then(b.icmp_signed(">", keep, I64(ADD))):
        factors = [emit_load(b, at) for at in _across(b, keep, len(sums[0]))]
        for v, home, total in cells:
            b.store(emit_fma(b, emit_load(b, home), factors[v], b.load(total)), total)
    for _, home, total in cells:
        emit_store(b, home, b.load(total))


def _strip(height: int, width: int, marks: int = UNMARKED) -> Any:
    """A product for `width` vectors of C, which holds `height` of their rows in registers at once.

    Where the rows run out, the last one is computed and stored more than once.
    """

    @primitive(types.void(MATRIX, MATRIX, MATRIX, i64, i64, i64, i64))
    def multiply(b: Builder, *arguments: Value) -> None:
        (c, c_row, _, _), (x, x_row, x_step, _), (y, y_row, _, _) = (
            cgutils.unpack_tuple(b, m) for m in arguments[:3]
        )
        rows, depth, keep, wishes = arguments[3:]
        with cgutils.for_range_slice(b, I64(0), rows, I64(height)) as (top, _):
            places = [b.add(top, I64(r)) for r in range(height)]
            places = [call(b, "llvm.smin.i64", I64, r, b.sub(rows, I64(1))) for r in places]
            x_rows = [_at(b, x, x_row, r) for r in places]
            zero = constant(0.0)
            sums = [[cgutils.alloca_once_value(b, zero) for _ in range(width)] for _ in places]
            wanted, wanted_step = emit_grant(b, wishes, depth)
            with cgutils.for_range(b, depth) as loop:
                emit_prefetch(b, _at(b, wanted, wanted_step, loop.index))
                xs = [_at(b, row, x_step, loop.index) for row in x_rows]
                _emit_step(b, sums, xs, _across(b, _at(b, y, y_row, loop.index), width), marks)
            _emit_finish(b, sums, [_across(b, _at(b, c, c_row, r), width) for r in places], keep)

    return multiply


_WIDEST = 4 if REGISTERS == 32 else 2
_strip1, _strip2 = _strip(8, 1), _strip(8 if REGISTERS == 32 else 6, 2)
_strip3, _strip4, _one_row = _strip(4, 3), _strip(4, 4), _strip(1, 4)
_marked_a, _marked_b = _strip(4, 1, MARKS_IN_A), _strip(4, 1, MARKS_IN_B)


@shared(MATRIX, MATRIX, MATRIX, i64, i64, i64, i64, i64, i64)
def matmul(
    c: Matrix,
    a: Matrix,
    b: Matrix,
    rows: int,
    vectors: int,
    depth: int,
    keep: int,
    marks: int,
    wishes: int,
) -> None:
    """`c = keep * c + a @ b`, where `c` is `rows` by `vectors` and `a` is `rows` by `depth`."""
    while vectors > 0:
        width = 1 if marks else min(3 if vectors in (5, 6) else vectors, _WIDEST)
        if marks == MARKS_IN_A:
            _marked_a(c, a, b, rows, depth, keep, wishes)
        elif marks == MARKS_IN_B:
            _marked_b(c, a, b, rows, depth, keep, wishes)
        elif rows <= 2 and vectors >= 4:
            width = 4
            _one_row(c, a, b, rows, depth, keep, wishes)
        elif width == 1:
            _strip1(c, a, b, rows, depth, keep, wishes)
        elif width == 2:
            _strip2(c, a, b, rows, depth, keep, wishes)
        elif width == 3:
            _strip3(c, a, b, rows, depth, keep, wishes)
        else:
            _strip4(c, a, b, rows, depth, keep, wishes)
        c, b, vectors = part(c, 0, width * LANES), part(b, 0, width * LANES), vectors - width
        keep += width * VECTOR if keep > ADD else 0
