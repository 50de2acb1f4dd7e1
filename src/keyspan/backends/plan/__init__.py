"""For each tile of queries, a list of what it sees. `layout` describes the arrays."""

import functools

import numpy as np
import torch
from torch import Tensor

from keyspan.backends.plan.build import build
from keyspan.backends.plan.layout import TILE
from keyspan.mask import spans
from keyspan.mask.arguments import on_host
from keyspan.mask.spans import Array, Shape, Spans


class Plan:
    """The tiles, stretches and words of a mask of `shape`, on the host."""

    def __init__(self, shape: Shape, tiles: Array, stretches: Array, words: Array) -> None:
        self.shape, self.tiles, self.stretches, self.words = shape, tiles, stretches, words
        self.tiles_per_head = (shape[2] + TILE - 1) // TILE

    @functools.cached_property
    def addresses(self) -> list[int]:
        return [array.ctypes.data for array in (self.tiles, self.stretches, self.words)]

    @functools.cached_property
    def heaviest_first(self) -> Array:
        """The mask's sequences, in falling order of work."""
        totals = self.tiles["work"][:: self.shape[1] * self.tiles_per_head]
        return (totals[:-1] - totals[1:]).argsort()


def plan_of(mask: Spans | Tensor, grain: int) -> Plan:
    """The plan whose stretches hold whole multiples of `grain` rows, a power of two up to 64.

    Spans keep their plan. A 4-D bool tensor, which may change, is planned on every call.
    """
    if isinstance(mask, Spans):
        return mask.cached(grain, functools.partial(_from_spans, mask, grain))
    mask = on_host(mask)
    batch, heads, q_len, kv_len = mask.shape
    shape = batch, heads, q_len, kv_len
    if mask.stride(3) == 0 or not mask.numel():
        return plan_of(spans.from_dense(mask.numpy()), grain)
    extent = 1 + sum((size - 1) * step for size, step in zip(shape, mask.stride(), strict=True))
    flat = mask.as_strided((extent,), (1,)).numpy().view(np.uint8)
    return Plan(shape, *build(shape, grain, None, (flat, *mask.stride()[:3])))


def _from_spans(mask: Spans, grain: int) -> Plan:
    if isinstance(mask, spans.Shared) and TILE * mask.count > mask.rows * mask.shape[3]:
        rows = mask.index.reshape(-1, mask.shape[2])
        if (rows == rows[:, :1]).all():  # then one row of cells is less than a tile's spans
            cells = spans.to_dense(spans.take(mask, 2, np.arange(1)))
            return plan_of(torch.from_numpy(cells).expand(mask.shape), grain)
    mask = spans.listed(mask)
    return Plan(mask.shape, *build(mask.shape, grain, (mask.first, mask.starts, mask.ends), None))
