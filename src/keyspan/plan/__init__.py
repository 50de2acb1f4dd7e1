"""For each tile of queries, a list of what it sees. `layout` describes the arrays."""

import functools

import torch
from torch import Tensor

from keyspan import spans
from keyspan.plan.build import build
from keyspan.plan.layout import TILE
from keyspan.spans import Array, Shape, Spans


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
        arrays = mask.first, mask.starts, mask.ends
        return mask.cached(grain, lambda: Plan(mask.shape, *build(mask.shape, grain, arrays, None)))
    batch, heads, q_len, kv_len = mask.shape
    if mask.stride(3) == 0:
        ends = mask[..., :1].long().numpy(force=True) * kv_len
        return plan_of(spans.between(0 * ends, ends, kv_len), grain)
    if mask.stride(3) != 1 or not mask.is_cpu:
        distinct = mask[tuple(slice(None if step else 1) for step in mask.stride())]
        mask = distinct.contiguous().cpu().expand(mask.shape)
    extent = 1 + sum(
        (size - 1) * step for size, step in zip(mask.shape, mask.stride(), strict=True)
    )
    flat = mask.as_strided((extent,), (1,)).view(torch.uint8).numpy()
    shape = batch, heads, q_len, kv_len
    return Plan(shape, *build(shape, grain, None, (flat, *mask.stride()[:3])))
