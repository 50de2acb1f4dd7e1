"""The checks of sizes that come before memory is allocated or read."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from keyspan import torch_internals

MAX_LENGTH = 2**31 - 1
MAX_ROWS = MAX_SPANS = 2**28
MAX_CELLS = 2**33


def _exceeds(size: int, limit: int) -> bool:
    """Compare without narrowing a dynamic size. The operators check theirs again when they run."""
    if type(size) is torch.SymInt or is_dynamo_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(size > limit)
    return size > limit


def check_shape(shape: Sequence[int]) -> None:
    """Refuse a `(batch, heads, q_len, kv_len)` that no mask may have."""
    batch, heads, q_len, kv_len = shape
    if _exceeds(q_len, MAX_LENGTH) or _exceeds(kv_len, MAX_LENGTH):
        raise ValueError(
            f"q_len is {q_len} and kv_len is {kv_len}: the limit is 2**31 - 1. Split the sequence."
        )
    if _exceeds(batch * heads * q_len, MAX_ROWS):
        raise ValueError(
            f"A mask of shape {tuple(shape)} has {batch * heads * q_len} rows: the limit is 2**28. "
            "Split the batch, or share one mask among the heads."
        )


def check_spans(count: int) -> None:
    """Refuse a mask that would store too many spans."""
    if _exceeds(count, MAX_SPANS):
        raise ValueError(
            f"This mask needs {count} spans: the limit is 2**28. "
            "Split the batch, or use a pattern with fewer gaps in each row."
        )


def check_cells(what: str, shape: Sequence[int]) -> None:
    """Refuse a dense tensor of `shape` that would be too large. `what` names it."""
    batch, heads, q_len, kv_len = shape
    if _exceeds(batch * heads * q_len * kv_len, MAX_CELLS):
        raise ValueError(
            f"{what} would have shape {tuple(shape)}: the limit is 2**33 cells. "
            "Ask for a slice of the rows."
        )


def check_storage(name: str, x: Tensor) -> None:
    """Refuse a tensor whose storage is smaller than its shape says, as offloading leaves it."""
    if not torch_internals.has_storage(x):
        return
    extent = x.numel() if x.is_contiguous() else _extent(x.shape, x.stride())
    needed = (x.storage_offset() + extent) * x.itemsize
    held = x.untyped_storage().nbytes()
    if held < needed and extent and not torch_internals.is_zero_tensor(x):
        raise ValueError(
            f"{name} needs {needed} bytes, but its storage was freed or shrunk to {held}. "
            "If it was offloaded, bring it back before the forward and the backward pass."
        )


@functools.lru_cache(maxsize=256)
def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many items lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
