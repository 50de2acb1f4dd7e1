"""A plan as the kernels read it: one int64 vector that starts with a header.

Lengths travel in the header and not as arguments, on whose values Triton would specialise. So one
compiled kernel serves every mask and every length.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from keyspan.backends.plan import blocks, layout
from keyspan.backends.plan.blocks import Blocks
from keyspan.backends.triton import columns
from keyspan.backends.upload import upload
from keyspan.mask.spans import Array

TILE, FANOUT = tl.constexpr(layout.TILE), tl.constexpr(columns.FANOUT)
ALL, NONE = tl.constexpr(blocks.ALL), tl.constexpr(blocks.NONE)
_RUN_SIZE = tl.constexpr(blocks.RUN_FIELDS.itemsize // 8)


class Plan(NamedTuple):
    q_len: tl.tensor
    kv_len: tl.tensor
    batch_step: tl.tensor  # from a sequence and a head to a head of the mask
    head_step: tl.tensor
    first: tl.tensor  # each tile's first run
    runs: tl.tensor
    words: tl.tensor


class Run(NamedTuple):
    start: tl.tensor
    end: tl.tensor
    word: tl.tensor  # key `j` has `words[word + j * step]`
    step: tl.tensor


class Tree(NamedTuple):
    """As in `plan.columns`."""

    levels: tl.tensor
    nodes: tl.tensor
    first: tl.tensor
    entries: tl.tensor


def plan_table(blocks: Blocks, device: torch.device) -> Tensor:
    """What `read_plan` reads."""
    return _resident(blocks, device, _pack_plan)


def tree_table(blocks: Blocks, device: torch.device) -> Tensor:
    """What `read_tree` reads."""
    return _resident(blocks, device, _pack_tree)


def _resident(blocks: Blocks, device: torch.device, pack: Callable[[Blocks], Array]) -> Tensor:
    # A copy for each stream, since another stream would not wait for this one's to arrive.
    stream = torch.get_device_module(device).current_stream(device)
    return blocks.cached((pack, device, stream), lambda: upload(pack(blocks), device))


def _pack(numbers: Sequence[int], *arrays: Array) -> Array:
    """The numbers, where each array starts, and the arrays."""
    starts = np.cumsum([len(numbers) + len(arrays), *(array.size for array in arrays[:-1])])
    return np.concatenate([numbers, starts, *(array.ravel() for array in arrays)], dtype=np.int64)


def _pack_plan(blocks: Blocks) -> Array:
    batch, heads, q_len, kv_len = blocks.shape
    first = blocks.runs["tile"].searchsorted(np.arange(blocks.tiles + 1))
    numbers = q_len, kv_len, heads * (batch > 1), int(heads > 1)
    return _pack(numbers, first, blocks.runs.view(np.int64), blocks.words)


def _pack_tree(blocks: Blocks) -> Array:
    tree = columns.tree_of(blocks)
    return _pack(tree[:2], tree.first, tree.entries)


@triton.jit
def read_plan(table: tl.tensor) -> Plan:
    q_len, kv_len = tl.load(table).to(tl.int32), tl.load(table + 1).to(tl.int32)
    first, runs, words = tl.load(table + 4), tl.load(table + 5), tl.load(table + 6)
    batch_step, head_step = tl.load(table + 2), tl.load(table + 3)
    return Plan(q_len, kv_len, batch_step, head_step, table + first, table + runs, table + words)


@triton.jit
def read_tree(table: tl.tensor) -> Tree:
    first, entries = table + tl.load(table + 2), table + tl.load(table + 3)
    return Tree(tl.load(table).to(tl.int32), tl.load(table + 1), first, entries)


@triton.jit
def parts(length: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`tl.cdiv`, which would overflow near 2**31."""
    return (length - 1) // SIZE + 1


@triton.jit
def runs_of(plan: Plan, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, ...]:
    """The range of the runs of a row's tile."""
    mask_head = batch * plan.batch_step + head * plan.head_step
    first = plan.first + mask_head * parts(plan.q_len, TILE) + row // TILE
    return tl.load(first), tl.load(first + 1)


@triton.jit
def read_run(plan: Plan, number: tl.tensor) -> Run:
    fields = plan.runs + number * _RUN_SIZE
    start, step = tl.load(fields + 1) * TILE, tl.load(fields + 4)
    end = tl.minimum(start + tl.load(fields + 2) * TILE, plan.kv_len)
    return Run(start.to(tl.int32), end.to(tl.int32), tl.load(fields + 3) - start * step, step)
