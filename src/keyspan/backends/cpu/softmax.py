"""The masked softmax of a matrix of scores, and its gradient, a row at a time.

    for each row:
        find the range from its first visible key to its last; the result is 0 outside it
        forward:   weights = softmax(scores, with -inf in the gaps of the range)
        backward:  d_scores = weights * (d_weights - sum(weights * d_weights)), with 0 in the gaps

A row of adjacent float32s that has no gaps is read and written in place. Scratch holds three rows:

    source, d_weights    the range of each input, converted and with its gaps filled
    bits                 a bit for each key of the range, for a row that has several spans
"""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from keyspan.backends.cpu import threads
from keyspan.backends.cpu.arguments import Record, rows_of
from keyspan.backends.cpu.codegen import compile_kernel
from keyspan.backends.cpu.dtypes import FLOAT32, load_first, store_first
from keyspan.backends.cpu.host import LANES, request_huge_pages
from keyspan.backends.cpu.matrix import (
    Matrix,
    copy_in,
    copy_out,
    element,
    fill_with_zeros,
    float_matrix,
    submatrix,
)
from keyspan.backends.cpu.prefetch import prefetch_now
from keyspan.backends.cpu.scratch import whole_cache_lines
from keyspan.backends.cpu.simd import (
    EXP_BATCH,
    FLOAT_BYTES,
    LOWEST,
    VECTOR_BYTES,
    choose,
    exp,
    exp_batch,
    float_at,
    fma,
    int_at,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    read_byte,
    read_int32,
    splat,
    store,
    write_int,
)
from keyspan.backends.jit import inlined, inner
from keyspan.mask.spans import Spans

_TASK_CELLS = 2**16
_MULTIPLY_ADDS_PER_CELL = 8  # that would take as long
_SCRATCH_ROWS = 3
# The ranges of short rows are no stream that a processor prefetches by itself.
_SHORT_ROW_BYTES = 2048
_ROWS_AHEAD = 6


class SoftmaxCall(NamedTuple):
    source: Tensor  # the scores, or in the backward pass the weights
    d_weights: Tensor | None
    target: Tensor
    heads: int
    q_len: int
    kv_len: int
    rows: int  # of all sequences and heads
    task_rows: int
    scratch: int
    scratch_row_bytes: int


class MaskRows(NamedTuple):
    """A mask as the addresses of the arrays of `Spans`, or of a bit for each cell."""

    mask_batch_stride: int  # counted in the mask's rows
    mask_head_stride: int
    mask_query_stride: int
    first: int = 0
    starts: int = 0
    ends: int = 0
    bits: int = 0  # each row starts on a byte


_RECORD = Record(SoftmaxCall, MaskRows)
SoftmaxArguments = Annotated[Any, _RECORD.type]
_take_task = _RECORD.counter("tasks_taken")
_take_thread_number = _RECORD.counter("threads_started")


class VisibleKeys(NamedTuple):
    start: int  # all keys before it, and from `end` on, are hidden
    end: int
    bits: int  # the address of a bit for each key from `start` on, or 0 if there are no gaps


@inner
def _draw_spans(args: SoftmaxArguments, span: int, span_end: int, origin: int, bits: int) -> None:
    """Write a bit for each key from `origin` on, which is set if one of these spans holds it."""
    index = 0  # of the int64 that is being filled
    filled = 0
    for drawn in range(span, span_end):
        start_index, start_bit = divmod(read_int32(float_at(args.starts, drawn)) - origin, 64)
        end_index, end_bit = divmod(read_int32(float_at(args.ends, drawn)) - origin, 64)
        while index < start_index:
            write_int(int_at(bits, index), filled)
            index += 1
            filled = 0
        from_start = -1 << start_bit
        while index < end_index:
            write_int(int_at(bits, index), filled | from_start)
            index += 1
            filled = 0
            from_start = -1
        before_end = ~(-1 << end_bit)
        filled |= from_start & before_end
    write_int(int_at(bits, index), filled)


@inlined
def _visible_keys(args: SoftmaxArguments, mask_row: int, scratch_bits: int) -> VisibleKeys:
    if args.bits:
        row_bytes = (args.kv_len + 7) // 8
        return VisibleKeys(0, args.kv_len, args.bits + mask_row * row_bytes)
    span = read_int32(float_at(args.first, mask_row))
    span_end = read_int32(float_at(args.first, mask_row + 1))
    start = read_int32(float_at(args.starts, span))
    end = read_int32(float_at(args.ends, span_end - 1))
    if span_end - span == 1:
        return VisibleKeys(start, end, 0)
    _draw_spans(args, span, span_end, start, scratch_bits)
    return VisibleKeys(start, end, scratch_bits)


@inlined
def _fill_gaps(target: int, source: int, visible: VisibleKeys, value: float) -> None:
    """Copy a row's range of keys, with `value` for those that are hidden."""
    count = visible.end - visible.start
    for key in range(0, count, LANES):
        byte, bit = divmod(key, 8)
        seen = read_byte(visible.bits + byte) >> bit
        if LANES > 8 and key + 8 < count:
            seen |= read_byte(visible.bits + byte + 1) << 8
        x = load_first(FLOAT32, float_at(source, key), FLOAT_BYTES, count - key)
        store(float_at(target, key), choose(seen, x, splat(value)))


@inlined
def _read_range(rows: Matrix, visible: VisibleKeys, gap_value: float, staging: int) -> int:
    """The address of the first row's range of keys, as adjacent float32s with the gaps filled."""
    count = visible.end - visible.start
    source = submatrix(rows, 0, visible.start)
    at = source.address
    if source.dtype != FLOAT32 or source.column_stride != FLOAT_BYTES:
        copy_in(float_matrix(staging, 0), source, rows=1, columns=count, factor=1.0)
        at = staging
    if 0 < source.row_stride <= _SHORT_ROW_BYTES and source.column_stride <= FLOAT_BYTES:
        prefetch_now(element(source, _ROWS_AHEAD, 0), element(source, _ROWS_AHEAD, count))
    if visible.bits:
        _fill_gaps(staging, at, visible, gap_value)
        at = staging
    return at


@inlined
def _softmax_row(weights: int, scores: int, count: int, staging: int) -> None:
    """`p` goes through aligned `staging`, since a store across cache lines is slow to read back."""
    whole = count & -LANES
    rest = count - whole
    tail = load_first(FLOAT32, float_at(scores, whole), FLOAT_BYTES, rest)
    tail = choose((1 << rest) - 1, tail, splat(-math.inf))
    row_max = maximum(tail, splat(LOWEST))
    for key in range(0, whole, LANES):
        row_max = maximum(load(float_at(scores, key)), row_max)
    row_max = lane_maximum(row_max)

    tail_p = exp(tail - row_max) if rest else splat(0.0)
    row_sum = tail_p
    batched = whole & -(EXP_BATCH * LANES)
    for key in range(0, batched, EXP_BATCH * LANES):
        ps = exp_batch(float_at(scores, key), VECTOR_BYTES, row_max)
        for i in range(EXP_BATCH):
            store(float_at(staging, key + i * LANES), ps[i])
        for i in range(0, EXP_BATCH, 2):
            row_sum = row_sum + (ps[i] + ps[i + 1])
    for key in range(batched, whole, LANES):
        p = exp(load(float_at(scores, key)) - row_max)
        store(float_at(staging, key), p)
        row_sum = row_sum + p

    # The sum is at least 1, from the greatest score, unless the row sees nothing.
    inv_sum = splat(1.0) / maximum(splat(1.0), lane_sum(row_sum))
    for key in range(0, whole, LANES):
        store(float_at(weights, key), load(float_at(staging, key)) * inv_sum)
    store_first(FLOAT32, float_at(weights, whole), tail_p * inv_sum, rest)


@inlined
def _backpropagate_row(d_scores: int, weights: int, d_weights: int, count: int) -> None:
    whole = count & -LANES
    rest = count - whole
    tail = load_first(FLOAT32, float_at(weights, whole), FLOAT_BYTES, rest)
    d_tail = load_first(FLOAT32, float_at(d_weights, whole), FLOAT_BYTES, rest)
    delta = tail * d_tail
    for key in range(0, whole, LANES):
        delta = fma(load(float_at(weights, key)), load(float_at(d_weights, key)), delta)
    delta = lane_sum(delta)
    for key in range(0, whole, LANES):
        centred = load(float_at(d_weights, key)) - delta
        store(float_at(d_scores, key), load(float_at(weights, key)) * centred)
    store_first(FLOAT32, float_at(d_scores, whole), tail * (d_tail - delta), rest)


@inlined
def _compute_row(args: SoftmaxArguments, scratch: int, batch: int, head: int, query: int) -> None:
    source_staging = scratch
    d_weights_staging = scratch + args.scratch_row_bytes
    scratch_bits = scratch + 2 * args.scratch_row_bytes
    mask_row = batch * args.mask_batch_stride + head * args.mask_head_stride
    visible = _visible_keys(args, mask_row + query * args.mask_query_stride, scratch_bits)
    count = visible.end - visible.start
    target = rows_of(args.target, batch, head, query)
    if count < args.kv_len:  # the same aligned stores over each whole row cost less than two ends
        fill_with_zeros(target, rows=1, columns=args.kv_len)
    target = submatrix(target, 0, visible.start)
    in_place = target.dtype == FLOAT32 and visible.bits == 0
    result = target.address if in_place else source_staging
    gap_value = 0.0 if args.d_weights.address else -math.inf
    source_rows = rows_of(args.source, batch, head, query)
    source = _read_range(source_rows, visible, gap_value, source_staging)
    if args.d_weights.address:
        d_weights_rows = rows_of(args.d_weights, batch, head, query)
        d_weights = _read_range(d_weights_rows, visible, 0.0, d_weights_staging)
        _backpropagate_row(result, source, d_weights, count)
    else:
        _softmax_row(result, source, count, source_staging)
    if visible.bits:  # a visible NaN has spread to the gaps
        _fill_gaps(result, result, visible, 0.0)
    if not in_place:
        copy_out(target, float_matrix(result, 0), rows=1, columns=count, row_factors=0)


def softmax_kernel(args: SoftmaxArguments) -> None:
    """Take tasks of consecutive rows until none is left."""
    scratch = args.scratch + _take_thread_number(args) * _SCRATCH_ROWS * args.scratch_row_bytes
    first_row = _take_task(args) * args.task_rows
    while first_row < args.rows:
        head_number, query = divmod(first_row, args.q_len)
        batch, head = divmod(head_number, args.heads)
        for _ in range(min(args.task_rows, args.rows - first_row)):
            _compute_row(args, scratch, batch, head, query)
            query += 1
            if query == args.q_len:
                query = 0
                head_number += 1
                batch, head = divmod(head_number, args.heads)
        first_row = _take_task(args) * args.task_rows


def _mask_rows(mask: Spans | Tensor) -> tuple[MaskRows, object]:
    """A mask as the kernel reads it, and what owns that memory."""
    if isinstance(mask, Spans):
        batch, heads, q_len, _ = mask.shape
        arrays = {"first": mask.first, "starts": mask.starts, "ends": mask.ends}
    else:
        distinct = mask if mask.stride(2) else mask[:, :, :1]
        batch, heads, q_len, _ = distinct.shape
        bits = np.packbits(distinct.numpy(force=True), axis=3, bitorder="little")
        arrays = {"bits": np.ascontiguousarray(bits)}
    rows = MaskRows(
        mask_batch_stride=heads * q_len if batch > 1 else 0,
        mask_head_stride=q_len if heads > 1 else 0,
        mask_query_stride=1 if q_len > 1 else 0,
        **{name: array.ctypes.data for name, array in arrays.items()},
    )
    return rows, arrays


def softmax(source: Tensor, mask: Spans | Tensor, d_weights: Tensor | None, target: Tensor) -> None:
    """Fill `target` with the weights of the scores in `source`.

    Given `d_weights`, `source` holds the weights, and `target` gets the gradient of the scores.
    """
    batch, heads, q_len, kv_len = source.shape
    mask_rows, mask_memory = _mask_rows(mask)
    team_size = threads.team_size(_MULTIPLY_ADDS_PER_CELL * source.numel(), torch.get_num_threads())
    row_bytes = whole_cache_lines(FLOAT_BYTES * (kv_len + 1))
    scratch = torch.empty(team_size * _SCRATCH_ROWS * row_bytes, dtype=torch.uint8, device="cpu")
    call = SoftmaxCall(
        source=source,
        d_weights=d_weights,
        target=target,
        heads=heads,
        q_len=q_len,
        kv_len=kv_len,
        rows=batch * heads * q_len,
        task_rows=math.ceil(_TASK_CELLS / kv_len),
        scratch=scratch.data_ptr(),
        scratch_row_bytes=row_bytes,
    )
    request_huge_pages(target)
    arguments = _RECORD.pack((call, mask_rows))
    threads.run(compile_kernel(softmax_kernel), arguments, team_size, (call, mask_memory, scratch))
