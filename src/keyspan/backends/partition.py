"""Cutting a mask into a few large blocks, for back ends that pay for each PyTorch call.

A block is adjacent rows of adjacent sequences, in all heads, with the keys that any of them sees.
Each row that sees a key lies in exactly one block, so a block's softmax is complete.

The whole mask is halved again and again, by sequences or by rows. A cut is kept where the cells
that it saves are worth more than the call that it adds.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from keyspan.backends.upload import upload_once
from keyspan.mask import spans
from keyspan.mask.spans import Array, Spans
from keyspan.mask.spans.line import concatenated_ranges, merged
from keyspan.mask.spans.store import cut_out, from_rows

_TILE = 64  # rows are cut at multiples of this
_GATHER_BELOW = 0.8  # keys are gathered if they fill less than this share of their range


class BlockCosts(NamedTuple):
    """What a block costs, in scores of one head."""

    call: int  # the scores that could be computed in the time that starting a block takes
    key: int  # the rows that could be computed in the time that reading their keys takes
    most: float  # a larger block is always cut, if it has more than one tile of rows
    by_sequence: bool  # whether the batch may be cut


class MaskBlock(NamedTuple):
    """A part of the scores that is computed at once."""

    sequences: slice
    rows: slice
    keys: slice | Array  # a range is read in place, and rising indices are gathered
    mask: Spans  # of these rows and keys alone. Its batch and heads may be 1
    full: bool  # whether `mask` hides nothing

    def key_index(self, device: torch.device) -> slice | Tensor:
        """Return `keys` as an index for tensors on `device`."""
        keys = self.keys
        if isinstance(keys, slice):
            return keys
        return upload_once(self.mask, "keys", device, lambda: keys)

    def of_rows(self, x: Tensor) -> Tensor:
        """Return a view of this block's part of a `(batch, heads, q_len, ...)` tensor."""
        return x[_unless_broadcast(self.sequences, x, 0), :, _unless_broadcast(self.rows, x, 2)]

    def of_keys(self, x: Tensor) -> Tensor:
        """Return this block's part of a `(batch, kv_heads, kv_len, dim)` tensor."""
        return x[_unless_broadcast(self.sequences, x, 0), :, self.key_index(x.device)]

    def of_cells(self, x: Tensor) -> Tensor:
        """Return this block's part of a tensor that broadcasts to the scores."""
        rows = self.of_rows(x)
        return rows if x.shape[3] == 1 else rows[..., self.key_index(x.device)]

    def add_to_keys(self, x: Tensor, part: Tensor) -> None:
        """Do `of_keys(x) += part`, summed over the axes that `x` broadcasts."""
        self._add(x[_unless_broadcast(self.sequences, x, 0)], 2, part)

    def add_to_cells(self, x: Tensor, part: Tensor) -> None:
        """Do `of_cells(x) += part`, summed over the axes that `x` broadcasts, but for the keys."""
        self._add(self.of_rows(x), 3, part)

    def _add(self, target: Tensor, key_axis: int, part: Tensor) -> None:
        shape = list(target.shape)
        shape[key_axis] = part.shape[key_axis]
        part = part.sum_to_size(shape)
        keys = self.key_index(target.device)
        if isinstance(keys, slice):
            target.narrow(key_axis, keys.start, shape[key_axis]).add_(part)
        else:  # no key comes twice, so the order of atomic adds changes nothing
            target.index_add_(key_axis, keys, part)


def _unless_broadcast(part: slice, x: Tensor, axis: int) -> slice:
    return slice(None) if x.shape[axis] == 1 else part


def blocks_of(mask: Spans, batch: int, costs: BlockCosts) -> list[MaskBlock]:
    """Return the blocks of `mask` for a batch of `batch`. They are kept with the mask."""
    return mask.cached((MaskBlock, batch, costs), lambda: _partition(mask, batch, costs))


class _Candidate(NamedTuple):
    """Sequences and tiles of rows that may become one block."""

    sequences: range
    tiles: range


def _partition(mask: Spans, batch: int, costs: BlockCosts) -> list[MaskBlock]:
    by_tile = _keys_by_tile(mask)
    q_len = mask.shape[2]
    tile_rows = np.minimum(_TILE, q_len - _TILE * np.arange(by_tile.shape[2]))
    # With one tile no cut can save a read of the keys, so that is part of its least cost.
    cost_per_key = tile_rows + costs.key if q_len <= _TILE else tile_rows
    tile_cells = spans.row_counts(by_tile)[:, 0] * cost_per_key
    tile_cells = np.broadcast_to(tile_cells, (batch, len(tile_rows)))

    def cheapest(candidate: _Candidate) -> tuple[int, list[tuple[_Candidate, Spans]]]:
        """The least cost of `candidate`, and the candidates and keys of the blocks that have it."""
        sequences, tiles = _as_slice(candidate.sequences), _as_slice(candidate.tiles)
        least = int(tile_cells[sequences, tiles].sum())
        if not least:
            return 0, []
        seen = _union(_select(by_tile, sequences, tiles))
        keys = len(candidate.sequences) * _width(seen)
        cells = keys * int(tile_rows[tiles].sum())
        cost = costs.call + keys * costs.key + cells
        fits = cells <= costs.most
        halves = _halves(candidate, costs, sequences_differ=mask.shape[0] > 1)
        if not halves or (fits and cost <= 2 * costs.call + least):
            return cost, [(candidate, seen)]
        first_cost, first = cheapest(halves[0])
        second_cost, second = cheapest(halves[1])
        if fits and cost <= first_cost + second_cost:
            return cost, [(candidate, seen)]
        return first_cost + second_cost, first + second

    _, candidates = cheapest(_Candidate(range(batch), range(len(tile_rows))))
    return [_block(mask, candidate, seen) for candidate, seen in candidates]


def _halves(candidate: _Candidate, costs: BlockCosts, sequences_differ: bool) -> list[_Candidate]:
    """Cut `candidate` in two, or return nothing if it cannot be cut."""
    sequences, tiles = candidate
    if costs.by_sequence and len(sequences) > 1 and (sequences_differ or len(tiles) == 1):
        middle = len(sequences) // 2
        return [_Candidate(sequences[:middle], tiles), _Candidate(sequences[middle:], tiles)]
    if len(tiles) > 1:
        middle = len(tiles) // 2
        return [_Candidate(sequences, tiles[:middle]), _Candidate(sequences, tiles[middle:])]
    return []


def _keys_by_tile(mask: Spans) -> Spans:
    """The keys that any head sees from each tile of rows, as `(batch, 1, tiles, kv_len)`."""
    batch, heads, q_len, kv_len = mask.shape
    tiles = math.ceil(q_len / _TILE)
    rows = np.arange(mask.rows)
    tile_of_row = rows // (heads * q_len) * tiles + rows % q_len // _TILE
    if isinstance(mask, spans.Shared):  # list each pooled row once for a tile
        pairs = np.unique(tile_of_row * mask.pool.rows + mask.index)
        tile_of_row, index = np.divmod(pairs, mask.pool.rows)
        mask = spans.listed(from_rows((1, 1, len(index), kv_len), mask.pool, index))
    elif isinstance(mask, spans.Clipped):  # the same, cut to all that the tile's rows reach of it
        pool, bounds = mask.unclipped.pool, mask.bounds
        names = tile_of_row * pool.rows + mask.unclipped.index
        pairs, pair_of_row = np.unique(names, return_inverse=True)
        origins = pair_of_row * (kv_len + 1)
        reach = merged((1, 1, len(pairs), kv_len), origins + bounds.starts, origins + bounds.ends)
        tile_of_row, index = np.divmod(pairs, pool.rows)
        mask = cut_out(reach, pool, index)
    origins = tile_of_row[mask.owners()] * (kv_len + 1)
    return merged((batch, 1, tiles, kv_len), origins + mask.starts, origins + mask.ends)


def _select(mask: Spans, sequences: slice, rows: slice) -> Spans:
    """The mask of some rows of some sequences."""
    batch, heads, q_len, kv_len = mask.shape
    kept_sequences = np.arange(sequences.start, sequences.stop) if batch > 1 else np.arange(1)
    kept_heads = kept_sequences[:, None] * heads + np.arange(heads)
    index = kept_heads[..., None] * q_len + np.arange(rows.start, min(rows.stop, q_len))
    return from_rows((*index.shape, kv_len), mask, index.ravel())


def _union(mask: Spans) -> Spans:
    """The keys that any row sees, as a mask of one row."""
    return merged((1, 1, 1, mask.shape[3]), mask.starts, mask.ends)


def _width(seen: Spans) -> int:
    """How many keys a block computes if its rows see those of `seen`."""
    count = int((seen.ends - seen.starts).sum())
    extent = int(seen.ends[-1] - seen.starts[0])
    return count if count < _GATHER_BELOW * extent else extent


def _block(mask: Spans, candidate: _Candidate, seen: Spans) -> MaskBlock:
    """The block of a candidate, less the rows at either end that see nothing."""
    sequences = _as_slice(candidate.sequences)
    first_row = candidate.tiles.start * _TILE
    part = _select(mask, sequences, slice(first_row, candidate.tiles.stop * _TILE))
    live = np.flatnonzero(spans.row_counts(part).any((0, 1)))
    part = spans.take(part, 2, np.arange(live[0], live[-1] + 1))
    rows = slice(first_row + int(live[0]), first_row + int(live[-1]) + 1)

    extent = range(int(seen.starts[0]), int(seen.ends[-1]))
    keys: slice | Array
    if _width(seen) == len(extent):
        keys = _as_slice(extent)
        part = spans.take_keys(part, extent)
    else:
        keys = concatenated_ranges(seen.starts, seen.ends - seen.starts)
        part = spans.take_keys(part, keys)
    full = bool((spans.row_counts(part) == part.shape[3]).all())
    return MaskBlock(sequences, rows, keys, part, full)


def _as_slice(numbers: range) -> slice:
    return slice(numbers.start, numbers.stop)
