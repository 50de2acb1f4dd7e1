"""What a cache holds for one stack, layer or attention module."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from keyspan.mask.core import Mask
from keyspan.nn.tokens import Tokens

Place = tuple[int, int]  # a depth in the stack, and the id of the attention module there


class Buffer(NamedTuple):
    """Keys and values as `(batch, heads, capacity, dim)`."""

    keys: Tensor
    values: Tensor
    tracked: bool  # a backward pass may need them as they are

    def reorder(self, indices: Tensor) -> "Buffer":
        keys, values = (x.index_select(0, indices.to(x.device)) for x in (self.keys, self.values))
        return Buffer(keys, values, keys.requires_grad or values.requires_grad)


class Window:
    """Where a call's keys go in a set of buffers: from slot `start` on, of `size` in use."""

    def __init__(self, buffers: dict[Place, Buffer], start: int, size: int, grows: bool) -> None:
        # Activation checkpointing runs a layer again, which must find what it found at first.
        self.before, self.after = dict(buffers), buffers
        self.start, self.size, self.grows = start, size, grows

    def write(
        self, place: Place, tokens: Tokens, q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Store gathered `k` and `v`. Return all in use, as `(batch, size, heads, dim)`."""
        old = self.before.get(place)
        writes = old is None or k.numel() > 0  # even no keys give their weights a zero gradient
        tracked = torch.is_grad_enabled() and any(
            x.requires_grad for x in (q, k, v, *(old[:2] if old else ()))
        )
        if tracked and old and (first := self.after[place]) is not old and not first.tracked:
            raise ValueError(
                "cache was filled under a reentrant checkpoint, so no gradient would reach its "
                "earlier tokens. Checkpoint with use_reentrant=False."
            )
        if old and self._holds(old.keys, k) and not (writes and (tracked or old.tracked)):
            new = Buffer(old.keys, old.values, tracked or old.tracked)
        else:
            capacity = self.size + (self.size // 2 + 16 if self.grows and not tracked else 0)
            new = self._copy(old, k, tokens.batch, capacity, tracked)
        self.after[place] = new
        keys, values = (x[:, :, : self.size].transpose(1, 2) for x in new[:2])
        if writes:
            tokens.put(keys.narrow(1, self.start, tokens.length), k)
            tokens.put(values.narrow(1, self.start, tokens.length), v)
        return keys, values

    def _holds(self, keys: Tensor, k: Tensor) -> bool:
        usable = k.is_inference() or not keys.is_inference()
        return usable and keys.shape[2] >= self.size and (keys.dtype, keys.device) == _kind(k)

    def _copy(
        self, old: Buffer | None, k: Tensor, batch: int, capacity: int, tracked: bool
    ) -> Buffer:
        keys, values = (k.new_zeros(batch, k.shape[2], capacity, k.shape[3]) for _ in range(2))
        if old:
            kept = min(self.size, old.keys.shape[2])
            keys[:, :, :kept], values[:, :, :kept] = old.keys[:, :, :kept], old.values[:, :, :kept]
        return Buffer(keys, values, tracked)


def _kind(x: Tensor) -> tuple[torch.dtype, torch.device]:
    return x.dtype, x.device


class Call(NamedTuple):
    """The inputs of the tokens from slot `start` on."""

    start: int
    x: Tensor
    positions: Tensor | None
    memory_mask: Mask | None
    reads_memory: bool

    def select(self, sequences: Tensor | slice, stop: int) -> "Call":
        """The part in `sequences` and before slot `stop`."""
        rows, positions, mask = slice(stop - self.start), self.positions, self.memory_mask
        return Call(
            self.start,
            self.x[sequences, rows],
            None if positions is None else positions[sequences, rows],
            None if mask is None else mask[sequences, :, rows],
            self.reads_memory,
        )


@dataclass
class History:
    """A call works on a `copy`, which replaces the original only if the call succeeds."""

    batch: int
    length: int | None = None  # None until it has attended to its own tokens
    own: dict[Place, Buffer] = field(default_factory=dict)
    memory: dict[Place, Buffer] = field(default_factory=dict)
    projected: Tensor | None = None  # flags on the memory that is in the buffers
    waiting: Tensor | None = None  # flags on the first slots: padding that is not in the buffers
    skipped: tuple[Call, ...] = ()  # the calls that brought that padding

    def copy(self) -> "History":
        return replace(self, own=dict(self.own), memory=dict(self.memory))

    def skip(self, call: Call, padding: Tensor) -> None:
        """Keep what it takes to compute `padding` after all, should a later call see it."""
        waiting = padding.new_zeros(self.batch, call.start + padding.shape[1])
        if self.waiting is not None:
            waiting[:, : self.waiting.shape[1]] = self.waiting
        waiting[:, call.start :] = padding
        self.waiting, self.skipped = waiting, (*self.skipped, call._replace(x=call.x.clone()))

    def reorder(self, indices: Tensor) -> "History":
        return History(
            len(indices),
            self.length,
            {place: buffer.reorder(indices) for place, buffer in self.own.items()},
            {place: buffer.reorder(indices) for place, buffer in self.memory.items()},
            None if self.projected is None else self.projected[indices],
            None if self.waiting is None else self.waiting[indices],
            tuple(call.select(indices, self.length or 0) for call in self.skipped),
        )

    def crop(self, length: int) -> "History":
        return replace(
            self,
            length=None if self.length is None else length,
            waiting=None if self.waiting is None else self.waiting[:, :length],
            skipped=tuple(c.select(slice(None), length) for c in self.skipped if c.start < length),
        )
