"""A mask's plan: for each tile of queries, the ranges of keys that a kernel must visit.

`layout` describes the arrays, and `build` fills them from what `changes` reads of the mask.
"""

import functools

import numpy as np
from torch import Tensor

from keyspan.backends.plan.build import build
from keyspan.backends.plan.changes import BoolCells, SharedRows, SpanArrays
from keyspan.backends.plan.layout import TILE, Plan
from keyspan.mask import spans
from keyspan.mask.arguments import on_host
from keyspan.mask.spans import Spans

_LARGE_HEAD_CELLS = 2**20


def plan_of(mask: Spans | Tensor, grain: int) -> Plan:
    """The plan whose stretches hold whole multiples of `grain` rows, a power of two up to 64.

    Spans keep their plan. A 4-D bool tensor, which may change, is planned on every call.
    """
    if isinstance(mask, Spans):
        return mask.cached(grain, functools.partial(_plan_spans, mask, grain))
    return _plan_cells(on_host(mask), grain)


def _plan_cells(mask: Tensor, grain: int) -> Plan:
    batch, heads, q_len, kv_len = mask.shape
    batch_stride, head_stride, row_stride, key_stride = strides = mask.stride()
    is_large_key_mask = row_stride == 0 and q_len > TILE and q_len * kv_len > _LARGE_HEAD_CELLS
    if key_stride == 0 or is_large_key_mask or not mask.numel():  # as spans, these are small
        return plan_of(spans.from_dense(mask.numpy()), grain)
    shape = batch, heads, q_len, kv_len
    last_cell = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    flat = mask.as_strided((last_cell + 1,), (1,)).numpy().view(np.uint8)
    cells = BoolCells(flat, batch_stride, head_stride, row_stride)
    return build(shape, grain, cells=cells)


def _plan_spans(mask: Spans, grain: int) -> Plan:
    shape, sharing = mask.shape, None
    if isinstance(mask, spans.Clipped):
        sharing = SharedRows(mask.unclipped.index, mask.bounds.starts, mask.bounds.ends)
        mask = mask.unclipped.pool
    elif isinstance(mask, spans.Shared):
        lows, highs = (np.full(mask.rows, key, np.int32) for key in (0, shape[3]))
        sharing = SharedRows(mask.index, lows, highs)
        mask = mask.pool
    arrays = SpanArrays(mask.first, mask.starts, mask.ends)
    return build(shape, grain, spans=arrays, sharing=sharing)
