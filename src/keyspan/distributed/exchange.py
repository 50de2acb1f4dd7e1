"""Bringing each rank the keys that its rows see, and sending their gradients home."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from keyspan.distributed.agreement import Group, control_device
from keyspan.mask.spans import Array


class Route(NamedTuple):
    """How one rank's shard becomes the keys that it *holds*: its own and those it sees, in order.

    An address is a row of `(place, sequence)`, or of `(place,)` where one mask serves the batch.
    Addresses are sorted by the other rank.
    """

    group: Group
    held: Tensor  # the position of each held key
    own: Tensor  # the places of the shard among them
    incoming: Tensor  # addresses among the held keys
    incoming_counts: list[int]
    outgoing: Tensor  # addresses in the shard
    outgoing_counts: list[int]


def find_route(group: Group, shards: list[Tensor], wanted: Array) -> Route:
    """Ask the owners for the `(batch, length)` keys `wanted`, and learn what the others ask for."""
    rows, ones = shards[dist.get_rank(group)].numpy(), [1] * len(shards)
    kept = np.logical_or.reduce(wanted)
    kept[rows] = True
    places, by_position = kept.cumsum() - 1, wanted[0] if len(wanted) == 1 else wanted.T
    requests = [np.argwhere(by_position[shard.numpy()]) for shard in shards]
    incoming = np.concatenate(
        [
            np.column_stack([places[shard.numpy()[request[:, 0]]], request[:, 1:]])
            for shard, request in zip(shards, requests, strict=True)
        ]
    )
    counts, device = [len(request) for request in requests], control_device(group)
    asked = _swap(torch.tensor(counts, device=device), ones, ones, group).tolist()
    outgoing = _swap(torch.from_numpy(np.concatenate(requests)).to(device), counts, asked, group)
    held, own, addresses = map(torch.from_numpy, (np.flatnonzero(kept), places[rows], incoming))
    return Route(group, held, own, addresses, counts, outgoing, asked)


class Fetch(torch.autograd.Function):
    """From a `(batch, heads, shard, dim)` tensor to `(batch, heads, held, dim)`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, route: Route) -> Tensor:
        ctx.route = route
        sent = _by_address(x)[_index(route.outgoing, x)]
        arrived = _swap(sent, route.outgoing_counts, route.incoming_counts, route.group)
        held = x.new_zeros(*x.shape[:2], len(route.held), x.shape[3])
        held.index_copy_(2, route.own.to(x.device), x)
        _by_address(held)[_index(route.incoming, x)] = arrived
        return held

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_held: Tensor) -> tuple[Tensor, None]:
        route = ctx.route
        sent = _by_address(d_held)[_index(route.incoming, d_held)]
        arrived = _swap(sent, route.incoming_counts, route.outgoing_counts, route.group)
        total = widened(d_held.index_select(2, route.own.to(d_held.device)))
        # Rank by rank, no address repeats. So the sum has one order, also on an accelerator.
        addresses = route.outgoing.to(total.device).split(route.outgoing_counts)
        for address, part in zip(addresses, arrived.split(route.outgoing_counts), strict=True):
            if len(part):
                _by_address(total)[_index(address, total)] += part
        return total.to(d_held.dtype), None


class Share(torch.autograd.Function):
    """A tensor that every rank holds and uses, so that its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, part: Tensor) -> tuple[Tensor, None]:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total, None


def widened(x: Tensor) -> Tensor:
    """`x` in at least float32, so that a sum over many ranks is rounded to 16 bits only once."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _by_address(x: Tensor) -> Tensor:
    return x.permute(2, 0, 1, 3)


def _index(addresses: Tensor, like: Tensor) -> tuple[Tensor, ...]:
    return addresses.to(like.device).unbind(1)


def _swap(sent: Tensor, counts: list[int], arriving: list[int], group: Group) -> Tensor:
    """Send each rank its run of `counts` rows, and return the rows that they send."""
    arrived = sent.new_empty(sum(arriving), *sent.shape[1:])
    dist.all_to_all_single(arrived, sent.contiguous(), arriving, counts, group)
    return arrived
