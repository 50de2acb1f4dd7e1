"""Bringing each rank the keys that its rows see, and returning their gradients to the owners."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from keyspan.distributed.agreement import Group, control_device
from keyspan.mask.spans import Array


class Transfers(NamedTuple):
    """Which keys one rank sends and receives.

    The rank's *local keys* are its own shard and the keys that it receives, in order of position.
    An *address* names one key as `(index, sequence)`, or as `(index,)` where one mask serves the
    whole batch. Addresses are sorted by the other rank, and the counts say how many each rank has.
    """

    group: Group
    local_positions: Tensor  # the position of each local key in the whole sequence
    own_indices: Tensor  # where the shard lies among the local keys
    incoming: Tensor  # addresses among the local keys
    incoming_counts: list[int]
    outgoing: Tensor  # addresses in the shard
    outgoing_counts: list[int]


def arrange_transfers(group: Group, shards: list[Tensor], remote: Array) -> Transfers:
    """Request the keys marked in `(batch, length)` `remote`, and receive the others' requests."""
    own_positions = shards[dist.get_rank(group)].numpy()
    is_local = np.logical_or.reduce(remote)
    is_local[own_positions] = True
    local_index = is_local.cumsum() - 1  # by position
    by_position = remote[0] if len(remote) == 1 else remote.T

    requests, incoming = [], []
    for shard in shards:
        positions = shard.numpy()
        request = np.argwhere(by_position[positions])  # addresses in that rank's shard
        destination = request.copy()
        destination[:, 0] = local_index[positions[request[:, 0]]]
        requests.append(request)
        incoming.append(destination)
    incoming_counts = [len(request) for request in requests]

    device = control_device(group)
    one_each = [1] * len(shards)
    counts = torch.tensor(incoming_counts, device=device)
    outgoing_counts = _all_to_all(counts, one_each, one_each, group).tolist()
    addresses = torch.from_numpy(np.concatenate(requests)).to(device)
    return Transfers(
        group=group,
        local_positions=torch.from_numpy(np.flatnonzero(is_local)),
        own_indices=torch.from_numpy(local_index[own_positions]),
        incoming=torch.from_numpy(np.concatenate(incoming)),
        incoming_counts=incoming_counts,
        outgoing=_all_to_all(addresses, incoming_counts, outgoing_counts, group),
        outgoing_counts=outgoing_counts,
    )


class FetchKeys(torch.autograd.Function):
    """Turns a `(batch, heads, shard, dim)` shard of keys or values into all the local ones."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, transfers: Transfers) -> Tensor:
        ctx.transfers = transfers
        sent = _by_address(shard)[_as_index(transfers.outgoing, shard.device)]
        received = _all_to_all(
            sent, transfers.outgoing_counts, transfers.incoming_counts, transfers.group
        )
        batch, heads, _, dim = shard.shape
        local = shard.new_zeros(batch, heads, len(transfers.local_positions), dim)
        local.index_copy_(2, transfers.own_indices.to(shard.device), shard)
        _by_address(local)[_as_index(transfers.incoming, shard.device)] = received
        return local

    @staticmethod
    def backward(ctx: Any, d_local: Tensor) -> tuple[Tensor, None]:
        return _ReturnGradients.apply(d_local, ctx.transfers), None


class _ReturnGradients(torch.autograd.Function):
    """Adds the gradients of the local keys to their owners' shards: `FetchKeys`, transposed."""

    @staticmethod
    def forward(ctx: Any, d_local: Tensor, transfers: Transfers) -> Tensor:
        ctx.transfers = transfers
        device = d_local.device
        sent = _by_address(d_local)[_as_index(transfers.incoming, device)]
        received = _all_to_all(
            sent, transfers.incoming_counts, transfers.outgoing_counts, transfers.group
        )
        d_shard = at_least_float32(d_local.index_select(2, transfers.own_indices.to(device)))
        # No address repeats within one rank's part, so adding rank by rank has one order on a GPU.
        addresses_by_rank = transfers.outgoing.to(device).split(transfers.outgoing_counts)
        received_by_rank = received.split(transfers.outgoing_counts)
        for addresses, part in zip(addresses_by_rank, received_by_rank, strict=True):
            if len(part):
                _by_address(d_shard)[_as_index(addresses, device)] += part
        return d_shard.to(d_local.dtype)

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor, None]:
        return FetchKeys.apply(d_result, ctx.transfers), None


class Replicated(torch.autograd.Function):
    """Marks a tensor that every rank holds and uses, so that its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, d_own: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(d_own, ctx.group), None


class _SumOverRanks(torch.autograd.Function):
    """Gives every rank the sum of all ranks' tensors: `Replicated`, transposed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor, None]:
        return Replicated.apply(d_total, ctx.group), None


def at_least_float32(x: Tensor) -> Tensor:
    """Widen 16-bit `x`, so that a sum over many ranks is rounded to 16 bits only once."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _by_address(x: Tensor) -> Tensor:
    """View `x` as `(length, batch, heads, dim)`, whose leading axes an address indexes."""
    return x.permute(2, 0, 1, 3)


def _as_index(addresses: Tensor, device: torch.device) -> tuple[Tensor, ...]:
    return addresses.to(device).unbind(1)


def _all_to_all(
    sent: Tensor, sent_counts: list[int], received_counts: list[int], group: Group
) -> Tensor:
    """Send each rank its run of the rows of `sent`, and return the rows that the ranks send."""
    received = sent.new_empty(sum(received_counts), *sent.shape[1:])
    dist.all_to_all_single(received, sent.contiguous(), received_counts, sent_counts, group)
    return received
