"""Tensors with any strides, inside a kernel. All offsets have 64 bits."""

from typing import NamedTuple

import triton
import triton.language as tl


class View(NamedTuple):
    """A 4-D tensor and its strides, which are 0 where it broadcasts.

    A stride of 1 arrives as a constant, which Triton 3.6 loses from a tuple within a tuple. So a
    kernel first assigns such arguments to themselves: that turns their constants into values.
    """

    base: tl.tensor
    batch: tl.tensor
    head: tl.tensor
    position: tl.tensor
    last: tl.tensor


class Lines(NamedTuple):
    """Some queries, or some keys. `head` is one for all or one for each."""

    batch: tl.tensor  # int64, as `head` is
    head: tl.tensor
    position: tl.tensor
    live: tl.tensor  # False past the tensor's end


@triton.jit
def _addresses(view: View, lines: Lines, WIDTH: tl.constexpr) -> tl.tensor:
    starts = view.base + lines.batch * view.batch + lines.head * view.head
    starts += lines.position.to(tl.int64) * view.position
    return starts[:, None] + tl.arange(0, WIDTH).to(tl.int64)[None, :] * view.last


@triton.jit
def load(view: View, lines: Lines, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """A vector for each line, padded with zeros from `DIM` to `WIDTH`."""
    inside = lines.live[:, None] & (tl.arange(0, WIDTH) < DIM)[None, :]
    return tl.load(_addresses(view, lines, WIDTH), inside, 0.0)


@triton.jit
def store(view: View, lines: Lines, vectors: tl.tensor, DIM: tl.constexpr) -> None:
    inside = lines.live[:, None] & (tl.arange(0, vectors.shape[1]) < DIM)[None, :]
    tl.store(_addresses(view, lines, vectors.shape[1]), vectors, inside)
