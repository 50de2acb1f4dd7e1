"""A stack of memory that will be needed soon, which the matrix products prefetch as they multiply.

Short sequences would otherwise take turns at waiting for memory and at computing.

The stack lies in scratch: an int64 for the index of the top entry, and then the entries. An entry
asks for `count` cache lines, `stride` bytes apart from `address`. Entry 0 asks for the stack's own
address without end, so that a product always has something to prefetch, and needs no branch.
"""

from llvmlite import ir
from numba import types

from keyspan.backends.cpu.codegen import I8, I32, I64, Builder, Value, call, primitive, shared
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.simd import (
    FLOAT_BYTES,
    INT_BYTES,
    emit_load,
    emit_offset,
    emit_store,
    i64,
    read_int,
    write_int,
)
from keyspan.backends.jit import inner

CACHE_LINE = 64  # bytes
PREFETCH_STACK_BYTES = 4096

_ENTRY_BYTES = 3 * INT_BYTES
_ADDRESS, _STRIDE, _COUNT = INT_BYTES, 2 * INT_BYTES, 3 * INT_BYTES  # where entry 0 has its fields
_MOST_ENTRIES = 160
_ENDLESS = 2**62
_BURST = LANES * LANES * FLOAT_BYTES // CACHE_LINE  # the cache lines in a square of vectors


def emit_prefetch(builder: Builder, at: Value) -> None:
    pointer = builder.inttoptr(at, I8.as_pointer())
    for_reading, into_level_2, as_data = I32(0), I32(2), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_level_2, as_data)


_prefetch = primitive(types.void(i64))(emit_prefetch)


@inner
def prefetch_now(start: int, end: int) -> None:
    """Prefetch a few cache lines at once, without the stack."""
    for at in range(start & -CACHE_LINE, end, CACHE_LINE):
        _prefetch(at)


@inner
def clear_prefetches(stack: int) -> None:
    """Leave only entry 0."""
    write_int(stack, 0)
    write_int(stack + _ADDRESS, stack)
    write_int(stack + _STRIDE, 0)
    write_int(stack + _COUNT, _ENDLESS)


@shared
def _push(
    stack: int, address: int, row_stride: int, column_stride: int, rows: int, columns: int
) -> None:
    if rows <= 0 or column_stride > FLOAT_BYTES:
        return
    width = columns * column_stride
    if row_stride <= width:  # the rows leave no gaps, so one entry covers them
        entries = 1
        stride = CACHE_LINE
        count = ((rows - 1) * row_stride + width) // CACHE_LINE
    else:  # an entry covers the same cache line of every row
        entries = (width + CACHE_LINE - 1) // CACHE_LINE
        stride = row_stride
        count = rows
    top = read_int(stack)
    for index in range(min(entries, _MOST_ENTRIES - top)):
        top += 1
        entry = stack + top * _ENTRY_BYTES
        write_int(entry + _ADDRESS, address + (entries - 1 - index) * CACHE_LINE)
        write_int(entry + _STRIDE, stride)
        write_int(entry + _COUNT, count)
    write_int(stack, top)


@inner
def push_prefetch(stack: int, matrix: tuple[int, int, int, int], rows: int, columns: int) -> None:
    """Ask for a `Matrix`, ahead of all that was asked for before."""
    address, row_stride, column_stride, _ = matrix
    _push(stack, address, row_stride, column_stride, rows, columns)


def emit_pop_prefetches(builder: Builder, stack: Value, count: Value) -> tuple[Value, Value]:
    """Take `count` cache lines off the top entry. Return their address and their stride."""
    top = emit_load(builder, stack, I64)
    entry = emit_offset(builder, stack, I64(_ENTRY_BYTES), top)
    address_at, stride_at, count_at = (
        builder.add(entry, I64(field)) for field in (_ADDRESS, _STRIDE, _COUNT)
    )
    address, stride, left = (
        emit_load(builder, at, I64) for at in (address_at, stride_at, count_at)
    )
    emit_store(builder, address_at, emit_offset(builder, address, stride, count))
    emit_store(builder, count_at, builder.sub(left, count))
    used_up = builder.zext(builder.icmp_signed("<=", left, count), I64)
    emit_store(builder, stack, builder.sub(top, used_up))
    return address, stride


@primitive(types.void(i64))
def prefetch_some(builder: Builder, stack: Value) -> None:
    """Prefetch a few cache lines from the stack. A processor would drop those of a long burst."""
    address, stride = emit_pop_prefetches(builder, stack, I64(_BURST))
    for line in range(_BURST):
        emit_prefetch(builder, emit_offset(builder, address, stride, I64(line)))
