"""The `Layout` type."""

import hashlib
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from keyspan.distributed.agreement import Group, agreement
from keyspan.distributed.dealing import deal, wanted_keys
from keyspan.distributed.eager import eager
from keyspan.distributed.exchange import find_route
from keyspan.mask.arguments import integer
from keyspan.mask.core import Mask, spans_of
from keyspan.mask.spans import Array, Shared, Spans


class Layout:
    """The positions of a self-attention `mask`, dealt out to the ranks of `group` by `deal`.

    Every rank of the group builds it at the same point, from an equal mask. It then serves any
    number of layers and steps.
    """

    @eager
    def __init__(self, mask: Mask, group: Group = None) -> None:
        self.mask, self.group, rank = mask, group, _rank_in(group)
        with agreement(group, "Layout") as facts:
            self._shards = deal(mask, dist.get_world_size(group))
            self._name = facts["the mask"] = f"{mask!r} with checksum {_checksum(mask)}"
            self._rows = self._shards[rank]
            own_rows = mask[:, :, self._rows]
            wanted = wanted_keys(own_rows, self._rows)
        self._route = find_route(group, self._shards, wanted)
        self._local_mask = own_rows[..., self._route.held]

    @property
    def positions(self) -> Tensor:
        """Where this rank's tokens sit in the whole sequence, for position embeddings."""
        return self._rows.to(self.mask.device, copy=True)

    @eager
    def shard(self, x: Tensor, dim: int = 2) -> Tensor:
        """This rank's part of `x`, which every rank holds whole.

        The call sends nothing. Its backward pass gathers, so each rank gets the whole gradient.
        """
        dim = check_length("x", x, dim, self.mask.shape[2], "the whole tensor")
        return _Shard.apply(x, self, dim)

    @eager
    def gather(self, x: Tensor, dim: int = 2) -> Tensor:
        """The whole tensor on every rank, from each rank's shard `x`.

        What the ranks then compute from it counts once: the backward pass takes this rank's part.
        """
        with agreement(self.group, "gather") as facts:
            dim = self._check_shard("x", x, dim)
            facts.update({"the mask": self._name, "x": describe(x, dim)})
        return _Gather.apply(x, self, dim)

    def __repr__(self) -> str:
        rank = f"rank {dist.get_rank(self.group)} of {len(self._shards)}"
        received = len(self._route.incoming)
        return f"Layout({self.mask!r}, {rank}: {len(self._rows)} rows, {received} keys received)"

    def _check_shard(self, name: str, x: Tensor, dim: int) -> int:
        return check_length(name, x, dim, len(self._rows), "this rank's shard, from layout.shard")


class _Shard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: Layout, dim: int) -> Tensor:
        ctx.layout, ctx.dim = layout, dim
        return x.index_select(dim, layout._rows.to(x.device))

    @staticmethod
    def backward(ctx: Any, d_shard: Tensor) -> tuple[Tensor, None, None]:
        return ctx.layout.gather(d_shard, ctx.dim), None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: Layout, dim: int) -> Tensor:
        ctx.layout, ctx.dim = layout, dim
        shards, x = layout._shards, x.movedim(dim, 0)
        # An all-gather takes parts of one size, and only as bytes does it take every dtype.
        parts = x.new_zeros(len(shards), max(map(len, shards)), *x.shape[1:])
        parts[dist.get_rank(layout.group), : len(x)] = x
        raw = list(parts.flatten(1).view(torch.uint8))
        dist.all_gather(raw, raw[dist.get_rank(layout.group)].clone(), layout.group)
        places = torch.empty(layout.mask.shape[2], dtype=torch.int64, device="cpu")
        for rank, rows in enumerate(shards):
            places[rows] = torch.arange(len(rows), device="cpu") + rank * parts.shape[1]
        return parts.flatten(0, 1).movedim(0, dim).index_select(dim, places.to(x.device))

    @staticmethod
    def backward(ctx: Any, d_whole: Tensor) -> tuple[Tensor, None, None]:
        return ctx.layout.shard(d_whole, ctx.dim), None, None


def check_length(name: str, x: object, dim: int, length: int, mend: str) -> int:
    """Check that `x` has `length` positions on `dim`, and return `dim` counted from the front."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}. Pass a tensor.")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} is nested or sparse. Pass a dense tensor.")
    dim = integer("dim", dim, -(2**63))
    if not -x.ndim <= dim < x.ndim or x.shape[dim] != length:
        raise ValueError(
            f"{name} is {tuple(x.shape)}, but dim {dim} must hold {length} positions. Pass {mend}."
        )
    return dim % x.ndim


def describe(x: Tensor, dim: int | None = None) -> str:
    """All that ranks must have in common for their collectives on `x` to match, there and back."""
    shape = ", ".join("shard" if axis == dim else str(size) for axis, size in enumerate(x.shape))
    gradient = "a" if x.requires_grad and torch.is_grad_enabled() else "no"
    return f"({shape}) of {x.dtype} on {x.device.type} with {gradient} gradient"


def _rank_in(group: Group) -> int:
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("group leaves this process out. Build a Layout on its members only.")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group is a {type(group).__name__}. Pass None, or a process group such as "
            "dist.new_group(ranks) or mesh.get_group(name)."
        )
    return dist.get_rank(group)


def _checksum(mask: Mask) -> str:
    """The same for equal masks, whether or not they store their rows shared."""
    return hashlib.sha256(_row_hashes(spans_of(mask)).tobytes()).hexdigest()[:16]


def _row_hashes(spans: Spans) -> Array:
    if isinstance(spans, Shared):  # listing its rows could take gigabytes
        return _row_hashes(spans.pool)[spans.index]
    mixed = spans.starts.astype(np.uint64) << 32 | spans.ends.astype(np.uint64)
    # SplitMix64's finaliser, so that other spans do not add up to the same sum.
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB
    return np.add.reduceat(mixed ^ mixed >> 31, spans.first[:-1])
