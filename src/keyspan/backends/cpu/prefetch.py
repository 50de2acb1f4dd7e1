"""A list of memory that will be needed soon, which products fetch while they multiply.

Short sequences would otherwise take turns at waiting for memory and at computing. The list is a
stack in scratch: its height, then (address, step, cache lines) for each wish.
"""

from llvmlite import ir
from numba import types

from keyspan.backends.cpu.codegen import I8, I32, I64, Builder, Value, call, primitive, shared
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.simd import emit_load, emit_store, i64, read_int, write_int
from keyspan.backends.jit import inner

_CACHE_LINE, _WISH, _MOST = 64, 24, 160
_BURST = LANES**2 // 16  # the cache lines in a square of vectors
WISHES_BYTES = 4096


def emit_prefetch(b: Builder, at: Value) -> None:
    pointer = b.inttoptr(at, I8.as_pointer())
    call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


_prefetch = primitive(types.void(i64))(emit_prefetch)


@inner
def fetch(start: int, end: int) -> None:
    """Start to fetch a few cache lines now."""
    for at in range(start & -_CACHE_LINE, end, _CACHE_LINE):
        _prefetch(at)


@inner
def forget(wishes: int) -> None:
    """Leave only the bottom wish: for the list itself, for ever."""
    write_int(wishes, 0)
    write_int(wishes + 8, wishes)
    write_int(wishes + 16, 0)
    write_int(wishes + 24, 2**62)


@shared(i64, types.UniTuple(i64, 3), i64, i64)
def _wish(wishes: int, m: tuple[int, int, int], rows: int, columns: int) -> None:
    at, row, size = m
    width, height = columns * size, read_int(wishes)
    if rows <= 0 or size > 4:
        return
    runs, step, lines = (width + _CACHE_LINE - 1) // _CACHE_LINE, row, rows
    if row <= width:
        runs, step, lines = 1, _CACHE_LINE, ((rows - 1) * row + width) // _CACHE_LINE
    for run in range(min(runs, _MOST - height)):
        height += 1
        top = wishes + height * _WISH
        write_int(top + 8, at + (runs - 1 - run) * _CACHE_LINE)
        write_int(top + 16, step)
        write_int(top + 24, lines)
    write_int(wishes, height)


@inner
def wish(wishes: int, matrix: tuple[int, ...], rows: int, columns: int) -> None:
    """Ask for a matrix, ahead of all earlier wishes."""
    _wish(wishes, (matrix[0], matrix[1], matrix[2]), rows, columns)


def emit_grant(b: Builder, wishes: Value, lines: Value) -> tuple[Value, Value]:
    """The address and step of the next `lines` cache lines to fetch."""
    height = emit_load(b, wishes, I64)
    top = b.add(wishes, b.mul(height, I64(_WISH)))
    fields = [b.add(top, I64(offset)) for offset in (8, 16, 24)]
    address, step, left = (emit_load(b, field, I64) for field in fields)
    emit_store(b, fields[0], b.add(address, b.mul(lines, step)))
    emit_store(b, fields[2], b.sub(left, lines))
    emit_store(b, wishes, b.sub(height, b.zext(b.icmp_signed("<=", left, lines), I64)))
    return address, step


@primitive(types.void(i64))
def grant_some(b: Builder, wishes: Value) -> None:
    """Fetch a few lines. A processor drops those of a long burst."""
    address, step = emit_grant(b, wishes, I64(_BURST))
    for line in range(_BURST):
        emit_prefetch(b, b.add(address, b.mul(step, I64(line))))
