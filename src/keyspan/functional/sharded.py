"""Attention on a `DTensor` that is sharded by batch or by head: each rank attends to its own part.

The queries' placements decide. Every other input is brought to match them. A plain tensor or a
`Mask` stands for the whole batch and all heads, and must be equal on all ranks.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keyspan.backends.contract import Problem
from keyspan.mask.core import Mask, operand_of
from keyspan.score.tracing import ScoreFunction

BATCH, HEADS = 0, 1


def is_sharded(x: Tensor) -> bool:
    """Return whether `x` is a `DTensor`, without the slow import of that class's module."""
    module = type(x) is not Tensor and sys.modules.get("torch.distributed.tensor")
    return bool(module) and isinstance(x, module.DTensor)  # type: ignore[union-attr]


class Sharding:
    """How the queries of a call lie on their mesh.

    Attributes:
        axes: For each dimension of the mesh, the axis that it splits: `BATCH`, `HEADS` or `None`.
        ranges: This rank's range of the batch, and of the heads.
    """

    def __init__(self, q: Any, kv_heads: int) -> None:
        from torch.distributed import tensor

        self._library, self._mesh, self._shape = tensor, q.device_mesh, q.shape
        self.axes: list[int | None] = []
        self.ranges = [range(q.shape[BATCH]), range(q.shape[HEADS])]
        head_shards = 1
        for dimension, placement in enumerate(q.placements):
            if placement.is_replicate() or placement.is_partial():
                self.axes.append(None)
                continue
            if type(placement) is not tensor.Shard or placement.dim not in (BATCH, HEADS):
                raise ValueError(
                    f"q is a DTensor placed as {q.placements}. Shard it by batch or by head, with "
                    "Shard(0) or Shard(1). To shard the length, use keyspan.distributed.attention."
                )
            axis, shards = placement.dim, self._mesh.size(dimension)
            size = -(-len(self.ranges[axis]) // shards)  # as `torch.chunk` cuts
            start = size * self._mesh.get_local_rank(dimension)
            self.ranges[axis] = self.ranges[axis][start : start + size]
            self.axes.append(axis)
            head_shards *= shards if axis == HEADS else 1
        if kv_heads not in (1, q.shape[HEADS]) and kv_heads % head_shards:
            raise ValueError(
                f"k and v have {kv_heads} heads, which do not divide among {head_shards} shards of "
                "q's heads. Repeat them with repeat_interleave until they do."
            )

    def local_problem(self, problem: Problem, mask: Mask | Tensor | None) -> tuple[Problem, Any]:
        """Return this rank's part of `problem`, and of its `mask`."""
        if isinstance(mask, Mask):
            sequences, heads = (slice(part.start, part.stop) for part in self.ranges)
            mask = mask[sequences, heads]
        elif mask is not None:
            mask = self._local(mask)
        local = problem._replace(
            q=self._local(problem.q),
            k=self._local(problem.k),
            v=self._local(problem.v),
            mask=operand_of(mask),
            bias=None if problem.bias is None else self._local(problem.bias),
            sinks=None if problem.sinks is None else self._local(problem.sinks[None]).sum(0),
            score_tensors=[self._replicated(x) for x in problem.score_tensors],
        )
        return local, mask

    def local_function(self, score_mod: ScoreFunction) -> ScoreFunction:
        """Return `score_mod` for a part whose sequences and heads are counted from 0."""
        first_sequence, first_head = (part.start for part in self.ranges)
        return lambda score, batch, head, q_idx, kv_idx: score_mod(
            score, batch + first_sequence, head + first_head, q_idx, kv_idx
        )

    def seed_offset(self) -> int:
        """Return a number that differs among shards, so that they drop different weights."""
        first_head = self.ranges[BATCH].start * self._shape[HEADS] + self.ranges[HEADS].start
        return first_head << 32  # the low half of a seed is mixed with the number of a local head

    def _local(self, x: Any) -> Tensor:
        """Return this rank's part of `x`, whose first axes are the batch and the heads.

        An axis of size 1 broadcasts. All ranks then hold it, and its gradient is their sum.
        """
        library = self._library
        if not is_sharded(x):
            x = library.DTensor.from_local(x, self._mesh, self._placements([None] * len(self.axes)))
        placements, summed = self._placements(self.axes), self._placements(self.axes)
        for dimension, axis in enumerate(self.axes):
            if axis is not None and x.shape[axis] == 1 and self._shape[axis] != 1:
                placements[dimension] = library.Replicate()
                summed[dimension] = library.Partial()
        return x.redistribute(self._mesh, placements).to_local(grad_placements=summed)

    def _replicated(self, x: Any) -> Tensor:
        """Return all of `x`, whose gradient is the sum over the ranks that have different parts."""
        library, everywhere = self._library, self._placements([None] * len(self.axes))
        if not is_sharded(x):
            x = library.DTensor.from_local(x, self._mesh, everywhere)
        summed = [library.Replicate() if axis is None else library.Partial() for axis in self.axes]
        return x.redistribute(self._mesh, everywhere).to_local(grad_placements=summed)

    def _placements(self, axes: Sequence[int | None]) -> list[Any]:
        library = self._library
        return [library.Replicate() if axis is None else library.Shard(axis) for axis in axes]

    def whole(self, x: Tensor) -> Tensor:
        """Return the `DTensor` of which `x`, a result for this rank's queries, is a part."""
        shape = torch.Size([*self._shape[:2], *x.shape[2:]])
        strides = torch.empty(shape, device="meta").stride()
        return self._library.DTensor.from_local(
            x.contiguous(), self._mesh, self._placements(self.axes), shape=shape, stride=strides
        )
