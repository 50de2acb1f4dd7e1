"""Converts spans from and to FlexAttention. It imports PyTorch's compiler, so it loads late."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from keyspan.mask import spans
from keyspan.mask.limits import check_cells, check_shape
from keyspan.mask.spans import Array, Shape, Spans

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_CELLS_AT_ONCE = 2**20  # a predicate's intermediate results take 8 bytes a cell


def from_mask_mod(fn: MaskMod, shape: Shape, device: torch.device) -> Spans:
    """Evaluate the predicate on every cell, a chunk of the rows at a time."""
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}. Pass a function of (b, h, q_idx, kv_idx).")
    check_shape(shape)

    def evaluate(chunk: tuple[slice, ...]) -> Spans:
        def shifted(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return _check_predicate(
                fn(b + chunk[0].start, h + chunk[1].start, i + chunk[2].start, j)
            )

        batch, heads, q_len = (part.stop - part.start for part in chunk)
        cells = create_mask(shifted, batch, heads, q_len, shape[3], device)
        return spans.from_dense(cells.numpy(force=True))

    if not math.prod(shape):
        return spans.from_dense(np.empty(shape, bool))
    return spans.concatenate(
        shape, map(evaluate, spans.row_chunks(shape, _CELLS_AT_ONCE // shape[3]))
    )


def _check_predicate(result: object) -> Tensor:
    if isinstance(result, bool):
        return torch.tensor(result, device="cpu")
    if not isinstance(result, Tensor) or result.dtype != torch.bool or result.ndim:
        seen = f"{result.dtype} {tuple(result.shape)}" if isinstance(result, Tensor) else result
        raise TypeError(f"fn returned {seen}. Return one bool, True where the query may attend.")
    return result


def block_mask(source: Spans, size: int, device: torch.device) -> BlockMask:
    """Return the `BlockMask` with blocks of `size` queries and `size` keys."""
    batch, heads, q_len, kv_len = source.shape
    if not math.prod(source.shape):
        raise ValueError(f"The mask is {source.shape}: FlexAttention needs at least one cell.")
    grid = batch, heads, -(-q_len // size), -(-kv_len // size)
    check_cells("The table of blocks", grid)
    starts, ends = source.starts.astype(np.int64), source.ends.astype(np.int64)
    head, row = np.divmod(source.owners(), q_len)
    tiles = head * grid[2] + row // size
    touched = _count_ranges(grid, tiles, starts // size, -(-ends // size)) > 0
    # A block that passes the mask's edge is never full, as in `create_block_mask`.
    full = _count_ranges(grid, tiles, -(-starts // size), ends // size) == size
    return BlockMask.from_kv_blocks(
        *_block_table(touched & ~full, device),
        *_block_table(full, device),
        BLOCK_SIZE=size,
        mask_mod=_mask_mod(source, device),
        seq_lengths=(q_len, kv_len),
    )


def _count_ranges(grid: Shape, tiles: Array, starts: Array, ends: Array) -> Array:
    """Return how many of each tile's ranges of blocks, `starts:ends`, hold each block."""
    live, width = starts < ends, grid[3] + 1
    origins, size = tiles[live] * width, math.prod(grid[:3]) * width
    steps = np.bincount(origins + starts[live], minlength=size)
    steps -= np.bincount(origins + ends[live], minlength=size)
    return steps.reshape(*grid[:3], width)[..., :-1].cumsum(3, np.int32)


def _block_table(blocks: Array, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return `BlockMask`'s table: each tile's count of blocks, and their indices listed first."""
    counts = blocks.sum(3, np.int32)
    order = (~blocks).argsort(3, kind="stable").astype(np.int32)
    return torch.from_numpy(counts).to(device), torch.from_numpy(order).to(device)


def _mask_mod(source: Spans, device: torch.device) -> MaskMod:
    """Return a binary search of the row's spans, unrolled, since a `mask_mod` may not loop."""
    batch, heads, q_len, _ = source.shape
    first, starts, ends = (
        torch.tensor(array, device=device) for array in (source.first, source.starts, source.ends)
    )
    rounds = (int(np.diff(source.first).max()) - 1).bit_length()

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        row = (b % batch * heads + h % heads) * q_len + i % q_len
        at, last = first[row], first[row + 1] - 1
        for power in reversed(range(rounds)):
            further = torch.minimum(at + 2**power, last)
            at = torch.where(starts[further] <= j, further, at)
        return (starts[at] <= j) & (j < ends[at])

    return mask_mod
