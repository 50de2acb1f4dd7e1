"""The masked softmax of a matrix of scores, and its gradient, a row at a time."""

import math
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from keyspan.backends.cpu import threads
from keyspan.backends.cpu.codegen import kernel
from keyspan.backends.cpu.formats import FLOAT32, read_some
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.job import COUNTERS, TENSOR, Record, describe, fields, packer, rows_of
from keyspan.backends.cpu.matrix import Matrix, clear, floats, part, stage, unstage
from keyspan.backends.cpu.pages import will_be_filled
from keyspan.backends.cpu.prefetch import fetch
from keyspan.backends.cpu.simd import (
    choose,
    read_byte,
    read_int32,
    splat,
    store,
    take_ticket,
    write_int,
)
from keyspan.backends.cpu.softmax_rows import slopes_row, softmax_row
from keyspan.backends.jit import inlined, inner
from keyspan.mask.spans import Spans

_JOB = np.dtype(
    [
        *COUNTERS,
        *fields("scratch room heads q_len kv_len rows share"),  # `share` rows make a task
        *fields("mask_batch mask_head mask_row"),  # steps, in the mask's rows
        *fields("first starts ends bits"),  # the mask: spans, or a bit for each cell
        *fields("source upstream target", TENSOR),
    ]
)
_TYPE, _pack = numba.from_dtype(_JOB), packer(_JOB)
_SHARE_CELLS = 2**16
# Parts of short rows are no stream that a processor fetches ahead by itself.
_SHORT_ROW, _ROWS_AHEAD = 2048, 6


class Row(NamedTuple):
    start: int  # all before it, and from `end` on, is hidden
    end: int
    bits: int  # the address of a bit for each key from `start` on, or 0 if all those are visible


@inner
def _draw_spans(job: Record, first: int, stop: int, origin: int, bits: int) -> None:
    current = word = 0
    for span in range(first, stop):
        start = read_int32(job.starts + 4 * span) - origin
        end = read_int32(job.ends + 4 * span) - origin
        while current < start >> 6:
            write_int(bits + 8 * current, word)
            current, word = current + 1, 0
        open_ended = -1 << (start & 63)
        while current < end >> 6:
            write_int(bits + 8 * current, word | open_ended)
            current, word, open_ended = current + 1, 0, -1
        word |= open_ended & ~(-1 << (end & 63))
    write_int(bits + 8 * current, word)


@inlined
def _visible_in(job: Record, row: int, bits: int) -> Row:
    """Several spans are drawn into `bits`."""
    if job.bits:
        return Row(0, job.kv_len, job.bits + row * ((job.kv_len + 7) >> 3))
    first, stop = read_int32(job.first + 4 * row), read_int32(job.first + 4 * row + 4)
    start, end = read_int32(job.starts + 4 * first), read_int32(job.ends + 4 * stop - 4)
    if stop - first > 1:
        _draw_spans(job, first, stop, start, bits)
    return Row(start, end, bits * (stop - first > 1))


@inlined
def _hide(target: int, source: int, row: Row, value: float) -> None:
    """Copy a row's keys from `start` to `end`, with `value` for those that are hidden."""
    count = row.end - row.start
    for key in range(0, count, LANES):
        seen = read_byte(row.bits + (key >> 3)) >> (key & 7)
        if LANES > 8 and key + 8 < count:
            seen |= read_byte(row.bits + (key >> 3) + 1) << 8
        x = read_some(FLOAT32, source + 4 * key, 4, count - key)
        store(target + 4 * key, choose(seen, x, splat(value)))


@inlined
def _read(source: Matrix, row: Row, hidden: float, own: int) -> int:
    """The address of a row's keys as adjacent float32, with `hidden` in the gaps."""
    at = part(source, 0, row.start).at
    if source.kind != FLOAT32 or source.step != 4:
        stage(floats(own, 0), part(source, 0, row.start), 1, row.end - row.start, 1.0)
        at = own
    if 0 < source.row <= _SHORT_ROW and source.step <= 4:
        ahead = part(source, _ROWS_AHEAD, row.start).at
        fetch(ahead, ahead + (row.end - row.start) * source.step)
    if row.bits:
        _hide(own, at, row, hidden)
    return own if row.bits else at


@inlined
def _compute_row(job: Record, batch: int, head: int, query: int, own: int, size: int) -> None:
    """`own` is scratch for three rows of `size` bytes."""
    mask_row = batch * job.mask_batch + head * job.mask_head + query * job.mask_row
    row, source = (
        _visible_in(job, mask_row, own + 2 * size),
        rows_of(job.source, batch, head, query),
    )
    target, count = rows_of(job.target, batch, head, query), row.end - row.start
    if count < job.kv_len:  # all of it: the same aligned stores in each row cost less than two ends
        clear(target, 1, job.kv_len)
    target, direct = part(target, 0, row.start), target.kind == FLOAT32 and row.bits == 0
    result = target.at if direct else own
    source_at = _read(source, row, 0.0 if job.upstream.at else -math.inf, own)
    if job.upstream.at:
        upstream = _read(rows_of(job.upstream, batch, head, query), row, 0.0, own + size)
        slopes_row(result, source_at, upstream, count)
    else:
        softmax_row(result, source_at, count, own)
    if row.bits:
        _hide(own, own, row, 0.0)
    if not direct:
        unstage(target, floats(own, 0), 1, count, 0)


def softmax_kernel(job: Record) -> None:
    own, size = job.scratch + take_ticket(job.counters + 8) * job.room, job.room // 3
    top = take_ticket(job.counters) * job.share
    while top < job.rows:
        (batch, head), query = divmod(top // job.q_len, job.heads), top % job.q_len
        for _ in range(min(job.share, job.rows - top)):
            _compute_row(job, batch, head, query, own, size)
            query += 1
            if query == job.q_len:
                (batch, head), query = divmod(batch * job.heads + head + 1, job.heads), 0
        top = take_ticket(job.counters) * job.share


def softmax(source: Tensor, mask: Spans | Tensor, upstream: Tensor | None, target: Tensor) -> None:
    """Fill `target` with the weights of scores or, given `upstream`, with their gradient."""
    batch, heads, q_len, kv_len = source.shape
    if isinstance(mask, Spans):
        cells, shape = None, mask.shape
        addresses = [*(array.ctypes.data for array in (mask.first, mask.starts, mask.ends)), 0]
    else:
        distinct = mask[:, :, : None if mask.stride(2) else 1].numpy(force=True)
        cells, shape = np.ascontiguousarray(np.packbits(distinct, 3, "little")), distinct.shape
        addresses = [0, 0, 0, cells.ctypes.data]
    steps = [math.prod(shape[axis + 1 : 3]) * (shape[axis] > 1) for axis in range(3)]
    team, room = threads.team_size(8 * source.numel()), 3 * 64 * (kv_len // 16 + 1)
    scratch = torch.empty(team * room, dtype=torch.uint8, device="cpu")
    sizes = heads, q_len, kv_len, batch * heads * q_len, math.ceil(_SHARE_CELLS / kv_len)
    tensors = *describe(source), *describe(upstream), *describe(target)
    job = _pack((scratch.data_ptr(), room, *sizes, *steps, *addresses, *tensors))
    will_be_filled(target)
    threads.run(
        kernel(softmax_kernel, _TYPE), job, team, (source, mask, upstream, target, cells, scratch)
    )
