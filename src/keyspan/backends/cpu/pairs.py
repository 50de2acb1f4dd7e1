"""Dot products straight from bfloat16, on processors that do two terms for the price of one.

A *pair* is two adjacent bfloat16s in the place of one float32. Their products are exact and are
summed in float32, but subnormals count as zero. Weights stay float32, and are not multiplied here.
"""

from keyspan.backends.cpu.codegen import Builder, Value, call, primitive, shared
from keyspan.backends.cpu.formats import BFLOAT16
from keyspan.backends.cpu.host import MULTIPLIES_PAIRS
from keyspan.backends.cpu.matmul import OVERWRITE, strip
from keyspan.backends.cpu.matrix import LINE, MATRIX, Matrix, floats, matrix, padded, stage, unstage
from keyspan.backends.cpu.simd import (
    FLOATS,
    INTS,
    LANES,
    VECTOR,
    constant,
    i64,
    load,
    store,
    vector,
)


@primitive(vector(vector, vector))
def _pair(b: Builder, first: Value, second: Value) -> Value:
    """For float32s that were bfloat16s, whose low halves are zero."""
    low = b.lshr(b.bitcast(first, INTS), constant(16, INTS))
    return b.bitcast(b.or_(low, b.bitcast(second, INTS)), FLOATS)


@shared(i64, i64, i64)
def pair_lines(lanes: int, rows: int, columns: int) -> None:
    """Turn what `pack` laid out into half as many lines of pairs."""
    for line in range((columns + 1) // 2):
        for lane in range(lanes, lanes + 4 * rows, VECTOR):
            at = lane + 2 * line * LINE
            store(lane + line * LINE, _pair(load(at), load(at + LINE)))


def _emit_pair_fma(b: Builder, x: Value, y: Value, total: Value) -> Value:
    pairs = b.bitcast(x, INTS), b.bitcast(y, INTS)
    return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)


_strip1, _strip2, _strip3, _strip4 = (
    strip(8 if width < 3 else 4, width, _emit_pair_fma) for width in range(1, 5)
)


@shared(MATRIX, MATRIX, MATRIX, i64, i64, i64, MATRIX, i64)
def pair_dots(
    c: Matrix, a: Matrix, b: Matrix, rows: int, columns: int, dim: int, via: Matrix, wishes: int
) -> None:
    """`c = a @ b`, for a bfloat16 `a` and paired lines `b`. `via` is room for `a` as float32."""
    if MULTIPLIES_PAIRS:
        if a.step != 2 or dim % 2:
            stage(via, a, rows, dim, 1.0)
            a = matrix(via.at, via.row, 2, BFLOAT16)
            unstage(a, via, rows, padded(dim), 0)
        a, depth = floats(a.at, a.row), (dim + 1) // 2
        if columns > 3 * LANES:
            _strip4(c, a, b, rows, depth, OVERWRITE, wishes)
        elif columns > 2 * LANES:
            _strip3(c, a, b, rows, depth, OVERWRITE, wishes)
        elif columns > LANES:
            _strip2(c, a, b, rows, depth, OVERWRITE, wishes)
        else:
            _strip1(c, a, b, rows, depth, OVERWRITE, wishes)
