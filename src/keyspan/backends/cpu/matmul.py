"""The one matrix product behind all of attention's: `C (+)= A @ B`.

`A` is read one number at a time through two strides, so it is never packed or transposed. The rows
of `B` and `C` are vectors. Each cell is summed from zero in order of depth, whatever the shape of
the product, and only then added to `C`.
"""

import itertools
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

OVERWRITE, ADD = 0, 1  # any other `keep` is the address of a factor for each row of the old C

# 0 * NaN is NaN, so a weight of 0 does not hide a value that is not finite. Then the hidden cells
# of A are replaced by this signalling NaN, which no arithmetic yields, and the product skips them.
MARK = 0x7F80_0001


def _at(b: Builder, base: Value, step: Value, count: Value) -> Value:
    return b.add(base, b.mul(step, count))


def _across(b: Builder, base: Value, width: int) -> list[Value]:
    return [b.add(base, I64(v * VECTOR)) for v in range(width)]


def _emit_marked_fma(b: Builder, x: Value, y: Value, total: Value) -> Value:
    hidden = b.icmp_signed("==", b.bitcast(x, INTS), constant(MARK, INTS))
    return b.select(hidden, total, emit_fma(b, x, y, total))


def _emit_step(b: Builder, sums: Cells, xs: list[Value], ys: list[Value], fma: Function) -> None:
    """Add the outer product of the numbers at `xs` and the vectors at `ys`."""
    vectors = [emit_load(b, y) for y in ys]
    for at, row in zip(xs, sums, strict=True):
        x = emit_splat(b, emit_load(b, at, F32))
        for y, total in zip(vectors, row, strict=True):
            b.store(fma(b, x, y, b.load(total)), total)


def _emit_finish(b: Builder, sums: Cells, homes: Cells, places: list[Value], keep: Value) -> None:
    """Store the sums, with what is kept of the old cells. All loads come before the first store."""
    rows = [list(zip(*row, strict=True)) for row in zip(homes, sums, strict=True)]
    with b.if_then(b.icmp_signed("==", keep, I64(ADD))):
        for home, total in itertools.chain(*rows):
            b.store(b.fadd(emit_load(b, home), b.load(total)), total)
    with b.if_then(b.icmp_signed(">", keep, I64(ADD))):
        for place, row in zip(places, rows, strict=True):
            factor = emit_splat(b, emit_load(b, _at(b, keep, I64(4), place), F32))
            for home, total in row:
                b.store(emit_fma(b, emit_load(b, home), factor, b.load(total)), total)
    for home, total in itertools.chain(*rows):
        emit_store(b, home, b.load(total))


def strip(height: int, width: int, fma: Function = emit_fma, pace: int = 1) -> Any:
    """A product for `width` vectors of C, which holds `height` of their rows in registers at once.

    Where the rows run out, the last one is computed and stored more than once. Each step
    prefetches `pace` cache lines: with few rows, that should be as many as it reads.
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
            wanted, wanted_step = emit_grant(b, wishes, b.mul(depth, I64(pace)))
            with rolled_loop(b, depth) as index:
                for line in range(pace):
                    emit_prefetch(
                        b, _at(b, wanted, wanted_step, _at(b, I64(line), I64(pace), index))
                    )
                offset = opaque(b, b.mul(index, x_step))  # one for all rows, not a counter each
                xs = [b.add(row, offset) for row in x_rows]
                _emit_step(b, sums, xs, _across(b, _at(b, y, y_row, index), width), fma)
            _emit_finish(
                b, sums, [_across(b, _at(b, c, c_row, r), width) for r in places], places, keep
            )

    return multiply


_WIDEST = 4 if REGISTERS == 32 else 3
_strip1, _strip2 = strip(8, 1), strip(8 if REGISTERS == 32 else 6, 2)
_strip3, _strip4, _one_row = strip(4, 3), strip(4, 4), strip(1, 4, pace=LANES // 4)
_low4 = strip(4, 4, pace=LANES // 4)
_low2, _marked = strip(4, 2), strip(4, 1, _emit_marked_fma)


@shared(MATRIX, MATRIX, MATRIX, i64, i64, i64, i64, types.boolean, i64)
def matmul(
    c: Matrix,
    a: Matrix,
    b: Matrix,
    rows: int,
    columns: int,
    depth: int,
    keep: int,
    marked: bool,
    wishes: int,
) -> None:
    """`c = keep * c + a @ b`, where `a` is `rows` by `depth`. Columns are rounded up to vectors."""
    vectors = (columns + LANES - 1) // LANES
    while vectors > 0:
        width = 1 if marked else _WIDEST - 1 if vectors == _WIDEST + 1 else min(vectors, _WIDEST)
        if marked:
            _marked(c, a, b, rows, depth, keep, wishes)
        elif rows <= 2 and vectors >= 4:
            width = 4
            _one_row(c, a, b, rows, depth, keep, wishes)
        elif width == 4 and rows <= 4:
            _low4(c, a, b, rows, depth, keep, wishes)
        elif width == 1:
            _strip1(c, a, b, rows, depth, keep, wishes)
        elif width == 2 and rows <= 4:
            _low2(c, a, b, rows, depth, keep, wishes)
        elif width == 2:
            _strip2(c, a, b, rows, depth, keep, wishes)
        elif width == 3:
            _strip3(c, a, b, rows, depth, keep, wishes)
        else:
            _strip4(c, a, b, rows, depth, keep, wishes)
        c, b, vectors = part(c, 0, width * LANES), part(b, 0, width * LANES), vectors - width
