"""A block plan and its column tree on the device: how each is packed, and how kernels read it.

A *table* is one int64 vector: a header of numbers and offsets, and then arrays. Lengths travel in
the header and not as arguments, on whose values Triton would specialise. So one compiled kernel
serves every mask and every length.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from keyspan.backends.plan import layout
from keyspan.backends.triton.block_plan import ALL_ROWS, RUN_FIELDS, BlockPlan
from keyspan.backends.triton.blocks import BlockPositions, ceil_div
from keyspan.backends.triton.column_tree import ENTRY_FIELDS, FANOUT, column_tree_of
from keyspan.backends.upload import upload
from keyspan.mask.spans import Array

# A kernel can read only those globals that are `constexpr`.
TILE = tl.constexpr(layout.TILE)
TREE_FANOUT = tl.constexpr(FANOUT)
_ALL_ROWS = tl.constexpr(ALL_ROWS)
_RUN_SIZE = tl.constexpr(len(RUN_FIELDS))
_ENTRY_SIZE = tl.constexpr(len(ENTRY_FIELDS))


class PlanTable(NamedTuple):
    """The header of a block plan's table, in this order."""

    q_len: tl.tensor
    kv_len: tl.tensor
    batch_stride: tl.tensor  # these two lead from a sequence and a head to a head of the mask
    head_stride: tl.tensor
    first_runs: tl.tensor  # the number of each tile's first run, and one more to end the last tile
    runs: tl.tensor
    bitmasks: tl.tensor


class TreeTable(NamedTuple):
    """The header of a `ColumnTree`'s table, in this order."""

    levels: tl.tensor
    nodes_per_head: tl.tensor
    starts: tl.tensor
    entries: tl.tensor


class Run(NamedTuple):
    """The keys `start:end`, of which key `j` of the sequence has `bitmasks[bitmask + j * step]`."""

    start: tl.tensor
    end: tl.tensor
    bitmask: tl.tensor
    step: tl.tensor


def plan_table_of(plan: BlockPlan, device: torch.device) -> Tensor:
    """Return the table that `read_plan` reads."""
    return _uploaded(plan, device, _pack_plan)


def tree_table_of(plan: BlockPlan, device: torch.device) -> Tensor:
    """Return the table that `read_tree` reads."""
    return _uploaded(plan, device, _pack_tree)


def _uploaded(plan: BlockPlan, device: torch.device, pack: Callable[[BlockPlan], Array]) -> Tensor:
    # Each stream gets a copy, since another stream would not wait for this one's to arrive.
    stream = torch.get_device_module(device).current_stream(device)
    return plan.cached((pack, device, stream), lambda: upload(pack(plan), device))


def _pack(fields: PlanTable | TreeTable) -> Array:
    """Make a table of `fields`. The header holds each number, and each array's offset."""
    header, arrays, offset = [], [], len(fields)
    for field in fields:
        if isinstance(field, np.ndarray):
            header.append(offset)
            arrays.append(field.view(np.int64))
            offset += arrays[-1].size
        else:
            header.append(field)
    return np.concatenate([header, *arrays], dtype=np.int64)


def _pack_plan(plan: BlockPlan) -> Array:
    batch, heads, q_len, kv_len = plan.shape
    fields = PlanTable(
        q_len=q_len,
        kv_len=kv_len,
        batch_stride=heads if batch > 1 else 0,
        head_stride=1 if heads > 1 else 0,
        first_runs=plan.runs["tile"].searchsorted(np.arange(plan.tiles + 1)),
        runs=plan.runs,
        bitmasks=plan.bitmasks,
    )
    return _pack(fields)


def _pack_tree(plan: BlockPlan) -> Array:
    return _pack(TreeTable(**column_tree_of(plan)._asdict()))


@triton.jit
def read_plan(table: tl.tensor) -> PlanTable:
    """Read the header of a block plan's table, and turn its offsets into pointers."""
    return PlanTable(
        q_len=tl.load(table).to(tl.int32),
        kv_len=tl.load(table + 1).to(tl.int32),
        batch_stride=tl.load(table + 2),
        head_stride=tl.load(table + 3),
        first_runs=table + tl.load(table + 4),
        runs=table + tl.load(table + 5),
        bitmasks=table + tl.load(table + 6),
    )


@triton.jit
def read_tree(table: tl.tensor) -> TreeTable:
    """Read the header of a column tree's table, and turn its offsets into pointers."""
    return TreeTable(
        levels=tl.load(table).to(tl.int32),
        nodes_per_head=tl.load(table + 1),
        starts=table + tl.load(table + 2),
        entries=table + tl.load(table + 3),
    )


@triton.jit
def mask_head_of(plan: PlanTable, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Return the number of the mask's head that serves a query head of a sequence."""
    return batch * plan.batch_stride + head * plan.head_stride


@triton.jit
def runs_of_row(
    plan: PlanTable, batch: tl.tensor, head: tl.tensor, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the half-open range of the runs of the tile that holds `row`."""
    tile = mask_head_of(plan, batch, head) * ceil_div(plan.q_len, TILE) + row // TILE
    return tl.load(plan.first_runs + tile), tl.load(plan.first_runs + tile + 1)


@triton.jit
def read_run(plan: PlanTable, number: tl.tensor) -> Run:
    """Read one record of `RUN_FIELDS`."""
    record = plan.runs + number * _RUN_SIZE
    start = tl.load(record + 1) * TILE
    end = tl.minimum(start + tl.load(record + 2) * TILE, plan.kv_len)
    step = tl.load(record + 4)
    bitmask = tl.load(record + 3) - start * step
    return Run(start=start.to(tl.int32), end=end.to(tl.int32), bitmask=bitmask, step=step)


@triton.jit
def read_entry(tree: TreeTable, number: tl.tensor) -> tuple[tl.tensor, Run]:
    """Read one record of `ENTRY_FIELDS`: a tile's first row, and a run that has its bitmasks."""
    record = tree.entries + number * _ENTRY_SIZE
    run = Run(start=0, end=0, bitmask=tl.load(record + 1), step=tl.load(record + 2))
    return tl.load(record).to(tl.int32), run


@triton.jit
def is_full(run: Run) -> tl.tensor:
    """Return whether the plan hides nothing in a run."""
    return (run.bitmask == _ALL_ROWS) & (run.step == 0)


@triton.jit
def visible_in_plan(plan: PlanTable, run: Run, block: BlockPositions) -> tl.tensor:
    """Return which cells of one of a run's blocks the plan leaves visible."""
    bitmasks = tl.load(plan.bitmasks + run.bitmask + block.key * run.step)
    row_bits = (bitmasks >> (block.row % TILE)) & 1
    return block.in_bounds & (row_bits != 0)
