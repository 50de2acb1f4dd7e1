"""The masked softmax of a matrix of scores, and its gradient, a row at a time."""

import math
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from keyspan.backends.cpu import threads
from keyspan.backends.cpu.codegen import kernel
from keyspan.backends.cpu.formats import FLOAT32, read, read_some, write, write_some
from keyspan.backends.cpu.functions import exp
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.job import COUNTERS, TENSOR, Record, describe, fields, packer, rows_of
from keyspan.backends.cpu.matrix import Matrix
from keyspan.backends.cpu.pages import will_be_filled
from keyspan.backends.cpu.scores import LOWEST
from keyspan.backends.cpu.simd import (
    Vector,
    choose,
    fma,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    read_byte,
    read_int32,
    splat,
    store,
    take_ticket,
    write_int,
)
from keyspan.jit import inner
from keyspan.spans import Spans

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
_SHARE_CELLS = 2**15


class Row(NamedTuple):
    start: int  # a multiple of the lanes. All before it, and from `end` on, is hidden
    end: int
    bits: int  # the address of a bit for each key


@inner
def _visible_in(job: Record, row: int, bits: int) -> Row:
    """Spans are drawn into `bits`."""
    if job.bits:
        return Row(0, job.kv_len, job.bits + row * ((job.kv_len + 7) >> 3))
    first, stop = read_int32(job.first + 4 * row), read_int32(job.first + 4 * row + 4)
    current, word = read_int32(job.starts + 4 * first) >> 6, 0
    for span in range(first, stop):
        start, end = read_int32(job.starts + 4 * span), read_int32(job.ends + 4 * span)
        while current < start >> 6:
            write_int(bits + 8 * current, word)
            current, word = current + 1, 0
        open_ended = -1 << (start & 63)
        while current < end >> 6:
            write_int(bits + 8 * current, word | open_ended)
            current, word, open_ended = current + 1, 0, -1
        word |= open_ended & ~(-1 << (end & 63))
    write_int(bits + 8 * current, word)
    return Row(
        read_int32(job.starts + 4 * first) & -LANES, read_int32(job.ends + 4 * stop - 4), bits
    )


@inner
def _seen(row: Row, key: int) -> int:
    """The bits of a vector of keys. No byte after the row's last is read."""
    low = read_byte(row.bits + (key >> 3)) >> (key & 7)
    return (
        low | read_byte(row.bits + (key >> 3) + 1) << 8 if LANES > 8 and key + 8 < row.end else low
    )


@inner
def _read(m: Matrix, key: int, kv_len: int) -> Vector:
    if key + LANES <= kv_len and m.step == (4 if m.kind == FLOAT32 else 2):
        return read(m.kind, m.at + key * m.step)
    return read_some(m.kind, m.at + key * m.step, m.step, kv_len - key)


@inner
def _write_row(target: Matrix, row: Row, kv_len: int, own: int, factor: Vector) -> None:
    """Write `own * factor` where the row sees, and zeros elsewhere."""
    for key in range(0, kv_len, LANES):
        x = splat(0.0)
        if row.start <= key < row.end:
            x = choose(_seen(row, key), load(own + 4 * key) * factor, x)
        if key + LANES <= kv_len:
            write(target.kind, target.at + key * target.step, x)
        else:
            write_some(target.kind, target.at + key * target.step, x, kv_len - key)


@inner
def _weights(scores: Matrix, row: Row, kv_len: int, own: int) -> Vector:
    """Leave the exponentials in `own`, and return their factor."""
    peak, hidden, total = splat(LOWEST), splat(-math.inf), splat(0.0)
    for key in range(row.start, row.end, LANES):
        score = choose(_seen(row, key), _read(scores, key, kv_len), hidden)
        store(own + 4 * key, score)
        peak = maximum(score, peak)
    peak = lane_maximum(peak)
    for key in range(row.start, row.end, LANES):
        e = exp(load(own + 4 * key) - peak)
        store(own + 4 * key, e)
        total = total + e
    return splat(1.0) / maximum(splat(1.0), lane_sum(total))  # the peak alone gives 1


@inner
def _slopes(weights: Matrix, upstream: Matrix, row: Row, kv_len: int, own: int) -> Vector:
    """Leave the scores' gradients in `own`, and return their factor."""
    delta = splat(0.0)
    for key in range(row.start, row.end, LANES):
        term = fma(_read(weights, key, kv_len), _read(upstream, key, kv_len), delta)
        delta = choose(_seen(row, key), term, delta)
    delta = lane_sum(delta)
    for key in range(row.start, row.end, LANES):
        store(own + 4 * key, _read(weights, key, kv_len) * (_read(upstream, key, kv_len) - delta))
    return splat(1.0)


def softmax_kernel(job: Record) -> None:
    own, kv_len = job.scratch + take_ticket(job.counters + 8) * job.room, job.kv_len
    bits, top = own + 4 * (kv_len + LANES), take_ticket(job.counters) * job.share
    while top < job.rows:
        (batch, head), query = divmod(top // job.q_len, job.heads), top % job.q_len
        for _ in range(min(job.share, job.rows - top)):
            row = _visible_in(
                job, batch * job.mask_batch + head * job.mask_head + query * job.mask_row, bits
            )
            source = rows_of(job.source, batch, head, query)
            if job.upstream.at:
                factor = _slopes(
                    source, rows_of(job.upstream, batch, head, query), row, kv_len, own
                )
            else:
                factor = _weights(source, row, kv_len, own)
            _write_row(rows_of(job.target, batch, head, query), row, kv_len, own, factor)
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
    team, room = threads.team_size(8 * source.numel()), 64 * (kv_len // 15 + 4)
    scratch = torch.empty(team * room, dtype=torch.uint8, device="cpu")
    sizes = heads, q_len, kv_len, batch * heads * q_len, math.ceil(_SHARE_CELLS / kv_len)
    tensors = *describe(source), *describe(upstream), *describe(target)
    job = _pack((scratch.data_ptr(), room, *sizes, *steps, *addresses, *tensors))
    will_be_filled(target)
    threads.run(
        kernel(softmax_kernel, _TYPE), job, team, (source, mask, upstream, target, cells, scratch)
    )
