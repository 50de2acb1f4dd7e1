"""The parts of a call that are computed at once, and how each reads and writes tensors.

Here every tensor starts with five axes, any of them 1: batch, key head, query head within its
group, row and key. A step's part of it has five too, of which the first two only count.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from keyspan.backends.contract import Problem
from keyspan.backends.plan.blocks import Blocks, blocks_of
from keyspan.backends.plan.layout import TILE
from keyspan.backends.portable.outline import outline
from keyspan.backends.portable.panels import Budget, Panel, Zone, columns_of, panels_of, zones_of
from keyspan.backends.upload import upload
from keyspan.mask.arguments import distinct
from keyspan.mask.spans import Array, Shape

# A CPU wants a step's scores in its cache. Other devices want few launches.
CPU_BUDGET, DEVICE_BUDGET = Budget(2**17, 2**21), Budget(2**22, 2**25)


class Slab:
    """A step whose part of each tensor is a view."""

    def __init__(self, origins: Sequence[Array], extents: Sequence[range], keys: range) -> None:
        pairs = zip(origins, extents, strict=True)
        self.slices = [slice(at[0] + part.start, at[-1] + part.stop) for at, part in pairs]
        self.slices.append(slice(keys.start, keys.stop))

    def take(self, x: Tensor) -> Tensor:
        return x[_along(x, self.slices, slice(None))]

    def put(self, x: Tensor, part: Tensor) -> None:
        self.take(x).copy_(part)

    def add(self, x: Tensor, part: Tensor) -> None:
        target = self.take(x)
        target += part.sum_to_size(target.shape)


class Stack:
    """A step that gathers. It has host indices for four axes, and `(stacked, width)` columns."""

    def __init__(
        self, origins: Sequence[Array], extents: Sequence[range], columns: Array, k: Tensor
    ) -> None:
        self.places, self.columns = _places(origins, extents), columns
        self.kv_len, self.device = k.shape[2], k.device
        padded = np.where(columns < 0, columns[:, :1], columns)
        keys = self._keys(upload(padded, self.device), min(TILE, self.kv_len))
        keys = keys.flatten(1).clamp_(max=self.kv_len - 1)[:, None, None, None]
        self.indices = [*(upload(place, self.device) for place in self.places), keys]
        self.zero = keys.new_zeros((1,) * 5)

    def _keys(self, columns: Tensor, count: int) -> Tensor:
        return columns[..., None] * TILE + torch.arange(count, device=self.device)

    def take(self, x: Tensor) -> Tensor:
        return x[_along(x, self.indices, self.zero)]

    def put(self, x: Tensor, part: Tensor) -> None:
        x[_along(x, self.indices, self.zero)] = part.to(x.dtype)

    def add(self, x: Tensor, part: Tensor) -> None:
        """Blocks with one target are summed first: atomic adds would come in any order."""
        rest = [size if own > 1 else 1 for size, own in zip(part.shape, x.shape, strict=True)][2:]
        part = part.sum_to_size(*part.shape[:2], *rest).unflatten(4, (self.columns.shape[1], -1))
        for sources, keys in self._by_target(x.shape):
            tile, lane, slot, column = upload(sources, self.device)
            sums = part[tile, lane, :, :, slot, :keys].sum(1, keepdim=True)
            places = [i.expand(*part.shape[:2], -1, -1, -1) for i in self.indices[:4]]
            index = [place[tile[:, :1], lane[:, :1]] for place in places]
            index.append(self._keys(column[:, :1, None, None], keys))
            x[_along(x, index, self.zero)] += sums

    def _by_target(self, shape: Sequence[int]) -> Iterator[tuple[Array, int]]:
        """Tables of the blocks that share a target, one a row, and how many keys these hold."""
        firsts = [place[:, :, 0, 0] for place in self.places]
        *firsts, columns = np.broadcast_arrays(*firsts, self.columns[:, None])
        sources = np.nonzero(columns >= 0)
        table = np.stack([*sources, columns[sources]])
        targets = np.ravel_multi_index([i[sources] for i in (*firsts, columns)], shape[:5], "clip")
        order = targets.argsort(kind="stable")
        _, starts, counts = np.unique(targets[order], return_index=True, return_counts=True)
        kinds = counts * (TILE + 1) + np.minimum(TILE, self.kv_len - table[3, order[starts]] * TILE)
        for kind in np.unique(kinds):
            count, keys = divmod(int(kind), TILE + 1)
            yield table[:, order[starts[kinds == kind, None] + np.arange(count)]], keys


def _along(x: Tensor, indices: Sequence[Any], broadcast: Any) -> tuple[Any, ...]:
    """`indices` for `x`, with `broadcast` on its axes of size 1."""
    return tuple(i if size > 1 else broadcast for i, size in zip(indices, x.shape, strict=False))


class Step(NamedTuple):
    place: Slab | Stack
    hidden: list[tuple[slice, Tensor]]  # ranges of keys, and which cells the mask hides in each


def steps_of(problem: Problem) -> Iterator[Step]:
    """Steps that hold each row at most once, with all the keys that it sees."""
    mask, q = problem.mask, problem.q
    if not isinstance(mask, Tensor) or mask.device != q.device:
        yield from _steps(blocks_of(mask), problem)
        return
    # A bool mask stays on the device, where each step reads its own part.
    cells = by_cell(distinct(mask), problem)
    for place, hidden in _steps(blocks_of(outline(mask)), problem):
        yield Step(place, [*hidden, (slice(None), ~place.take(cells))])


def by_cell(x: Tensor, problem: Problem) -> Tensor:
    """From `(batch, heads, ...)`, where `heads` may be 1."""
    return x.unflatten(1, (min(x.shape[1], problem.k.shape[1]), -1))


def _steps(blocks: Blocks, problem: Problem) -> Iterator[Step]:
    q, (batch, kv_heads, kv_len, _) = problem.q, problem.k.shape
    group, budget = q.shape[1] // kv_heads, CPU_BUDGET if q.is_cpu else DEVICE_BUDGET
    # How many sequences, key heads and query heads of a group share each head of the mask.
    shared = batch // blocks.shape[0], *((kv_heads, group) if blocks.shape[1] == 1 else (1, 1))
    for panel in panels_of(blocks, shared[0] * shared[1], shared[2], budget):
        columns, keys = columns_of(blocks, panel), _keys_along(panel, kv_len)
        zones = zones_of(blocks, panel, columns, keys)
        hidden = [(zone.keys, _hidden(zone, panel.rows, q.device)) for zone in zones]
        origins = _origins(panel, blocks.shape, group)
        # Keys and values cost as a tile of scores does, where they are copied or converted.
        cells = len(panel.tiles) * max(panel.rows * shared[2], TILE) * len(keys)
        for lanes in _lanes(shared, budget.most // cells):
            extents = *lanes, range(shared[2]), range(panel.rows)
            if isinstance(panel.keys, range):
                yield Step(Slab(origins, extents, panel.keys), hidden)
            else:
                yield Step(Stack(origins, extents, columns, problem.k), hidden)


def _keys_along(panel: Panel, kv_len: int) -> range:
    """A panel's keys, counted from the start of its first column."""
    if isinstance(panel.keys, range):
        return range(panel.keys.start % TILE, panel.keys.start % TILE + len(panel.keys))
    return range(panel.keys * min(TILE, kv_len))


def _origins(panel: Panel, shape: Shape, group: int) -> tuple[Array, ...]:
    """For each line of a panel's tiles, where it starts on the first four axes."""
    sequence, head, tile = np.unravel_index(
        panel.tiles[:, 0], (*shape[:2], math.ceil(shape[2] / TILE))
    )
    return sequence, *np.divmod(head, group), tile * TILE


def _lanes(shared: Sequence[int], most: int) -> Iterator[tuple[range, ...]]:
    """The sequences and key heads that share a mask, in even parts of at most `most` heads."""
    parts = []
    for size, room in ((shared[0], most // shared[1]), (shared[1], most)):
        step = math.ceil(size / math.ceil(size / max(room, 1)))
        parts.append([range(at, min(at + step, size)) for at in range(0, size, step)])
    return itertools.product(*parts)


def _places(origins: Sequence[Array], extents: Sequence[range]) -> list[Array]:
    """Indices for the first four axes, with sequences and key heads both along the second."""
    sequences, heads, members, rows = map(np.array, extents)
    lanes = sequences.repeat(len(heads)), np.tile(heads, len(sequences))
    offsets = *(lane[:, None, None, None] for lane in lanes), members[:, None, None], rows[:, None]
    return [o.reshape(-1, 1, 1, 1, 1) + offset for o, offset in zip(origins, offsets, strict=True)]


def _hidden(zone: Zone, rows: int, device: torch.device) -> Tensor:
    """A zone's words as bools. They are taken apart as bytes, which is an eighth of the work."""
    stacked, _, keys = zone.words.shape
    octets = np.ascontiguousarray(zone.words, "<i8")[..., None].view(np.uint8).swapaxes(2, 3)
    octets = octets.reshape(stacked, -1, 1, keys)[:, : math.ceil(rows / 8)]
    bits = upload(1 << np.arange(8, dtype=np.uint8)[:, None], device)
    cells = upload(np.ascontiguousarray(octets), device) & bits == 0
    return cells.view(stacked, 1, 1, -1, keys)[..., :rows, :]
