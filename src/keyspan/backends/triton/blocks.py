"""How a kernel addresses a block of a tensor with any strides.

The start of a block is found in 64 bits. Offsets within it have 32 bits wherever those suffice,
which halves the registers that a loop keeps for them.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_LEAST_DOT_SIZE = 16
_LONGEST_BLOCK_SIDE = 256


class Strided(NamedTuple):
    """A 4-D tensor as a kernel takes it. A stride is 0 where the tensor broadcasts.

    A stride of 1 arrives as a constant, which Triton 3.6 loses from a tuple within a tuple. So a
    kernel first assigns such arguments to themselves, which turns their constants into values.
    """

    pointer: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    position_stride: tl.tensor
    last_stride: tl.tensor
    wide: tl.tensor | None  # `None` unless an offset within a block may need 64 bits


class PositionRange(NamedTuple):
    """Some rows, or some keys, of one sequence: those at `first + offsets`.

    A loop changes only `first`, so the compiler works out the rest of each address once.
    """

    batch: tl.tensor
    head: tl.tensor  # one for all, or in decoding one for each row
    first: tl.tensor
    offsets: tl.tensor
    in_bounds: tl.tensor  # False past the end of the sequence


class BlockPositions(NamedTuple):
    """Where each score of a block is. The fields broadcast to the block's shape."""

    batch: tl.tensor
    head: tl.tensor
    row: tl.tensor
    key: tl.tensor
    row_in_bounds: tl.tensor
    key_in_bounds: tl.tensor
    in_bounds: tl.tensor  # both


def broadcast_strides(x: Tensor) -> list[int]:
    """Return the strides of `x`, with 0 for each axis of size 1."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def strided(x: Tensor) -> Strided:
    """Describe a 4-D tensor for a kernel."""
    batch_stride, head_stride, position_stride, last_stride = broadcast_strides(x)
    block_extent = _LONGEST_BLOCK_SIDE * (position_stride + last_stride)
    return Strided(
        pointer=x,
        batch_stride=batch_stride,
        head_stride=head_stride,
        position_stride=position_stride,
        last_stride=last_stride,
        wide=None if block_extent < 2**31 else 1,
    )


@triton.constexpr_function
def padded(dim: int) -> int:
    """Round a head dim up to a size that `tl.dot` takes."""
    return max(_LEAST_DOT_SIZE, 1 << (dim - 1).bit_length())


@triton.jit
def ceil_div(length: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Divide and round up, as `tl.cdiv` does, but with no overflow near 2**31."""
    return (length - 1) // SIZE + 1


@triton.jit
def consecutive(
    batch: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    length: tl.tensor | None,
    COUNT: tl.constexpr,
) -> PositionRange:
    """Return `COUNT` positions from `first` on. A `length` of `None` says that all exist."""
    offsets = tl.arange(0, COUNT)
    in_bounds = tl.full((COUNT,), 1, tl.int1) if length is None else offsets < length - first
    return PositionRange(batch=batch, head=head, first=first, offsets=offsets, in_bounds=in_bounds)


@triton.jit
def rows_by_keys(rows: PositionRange, keys: PositionRange) -> BlockPositions:
    """Return the positions of a `(rows, keys)` block."""
    return BlockPositions(
        batch=rows.batch,
        head=rows.head[:, None] if len(rows.head.shape) == 1 else rows.head,
        row=(rows.first + rows.offsets)[:, None],
        key=(keys.first + keys.offsets)[None, :],
        row_in_bounds=rows.in_bounds[:, None],
        key_in_bounds=keys.in_bounds[None, :],
        in_bounds=rows.in_bounds[:, None] & keys.in_bounds[None, :],
    )


@triton.jit
def keys_by_rows(rows: PositionRange, keys: PositionRange) -> BlockPositions:
    """Return the positions of a `(keys, rows)` block."""
    return BlockPositions(
        batch=rows.batch,
        head=rows.head,
        row=(rows.first + rows.offsets)[None, :],
        key=(keys.first + keys.offsets)[:, None],
        row_in_bounds=rows.in_bounds[None, :],
        key_in_bounds=keys.in_bounds[:, None],
        in_bounds=rows.in_bounds[None, :] & keys.in_bounds[:, None],
    )


@triton.jit
def _head_start(x: Strided, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x.pointer + batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride


@triton.jit
def _block_offsets(x: Strided, position: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Return the offsets of a block's numbers, given their indices within the block."""
    if x.wide is not None:
        position = position.to(tl.int64)
        last = last.to(tl.int64)
    return position * x.position_stride + last * x.last_stride


@triton.jit
def cell_pointers(x: Strided, block: BlockPositions) -> tl.tensor:
    """Point at a block of a `(batch, heads, q_len, kv_len)` tensor."""
    head_start = _head_start(x, block.batch, block.head)
    row_start = head_start + block.row.to(tl.int64) * x.position_stride
    return row_start + block.key.to(tl.int64) * x.last_stride


@triton.jit
def _vector_pointers(
    x: Strided, positions: PositionRange, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Point at a padded vector for each position, and say which pointers lie within `x`."""
    dims = tl.arange(0, padded(DIM))
    head_start = _head_start(x, positions.batch, positions.head)
    start = head_start + tl.cast(positions.first, tl.int64) * x.position_stride
    pointers = start[:, None] if len(start.shape) == 1 else start
    pointers += _block_offsets(x, positions.offsets[:, None], dims[None, :])
    return pointers, positions.in_bounds[:, None] & (dims < DIM)[None, :]


@triton.jit
def load_vectors(x: Strided, positions: PositionRange, DIM: tl.constexpr) -> tl.tensor:
    """Load a `(positions, padded(DIM))` matrix, with zeros wherever `x` has ended."""
    pointers, in_bounds = _vector_pointers(x, positions, DIM)
    return tl.load(pointers, mask=in_bounds, other=0.0)


@triton.jit
def store_vectors(
    x: Strided, positions: PositionRange, vectors: tl.tensor, DIM: tl.constexpr
) -> None:
    """Store the part of a `(positions, padded(DIM))` matrix that lies within `x`."""
    pointers, in_bounds = _vector_pointers(x, positions, DIM)
    tl.store(pointers, vectors, mask=in_bounds)
