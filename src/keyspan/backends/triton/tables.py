"""A block plan and its column tree on the device: how each is packed, and how kernels read it.

A *table* is one int64 vector: a header of numbers and offsets, and then arrays. Lengths travel in
the header and not as arguments, on whose values Triton would specialise. So one compiled kernel
serves every mask and every length.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from keyspan.backends.plan import layout
from keyspan.backends.triton.block_plan import ALL_ROWS, BlockPlan, block_plan_of
from keyspan.backends.triton.blocks import BlockPositions, ceil_div
from keyspan.backends.triton.column_tree import FANOUT, column_tree_of
from keyspan.backends.upload import upload_once
from keyspan.mask.spans import Array, Spans

# A kernel can read only those globals that are `constexpr`.
TILE = tl.constexpr(layout.TILE)
TREE_FANOUT = tl.constexpr(FANOUT)
FULL_BITMASK = tl.constexpr(ALL_ROWS)


class PlanTable(NamedTuple):
    """The header of a block plan's table, in this order."""

    q_len: tl.tensor
    kv_len: tl.tensor
    batch_stride: tl.tensor  # these two lead from a sequence and a head to a head of the mask
    head_stride: tl.tensor
    run_ranges: tl.tensor  # for each tile, the number of its first run and of the one past its last
    runs: tl.tensor  # the fields of a `Run` for each
    bitmasks: tl.tensor


class TreeTable(NamedTuple):
    """The header of a column tree's table, in this order."""

    levels: tl.tensor
    nodes_per_head: tl.tensor
    entry_ranges: tl.tensor  # for each node, where its lists start and meet and end
    entries: tl.tensor  # the fields of a `TileEntry` for each


class Run(NamedTuple):
    """The keys `start:end`, of which key `j` of the sequence has `bitmasks[bitmask + j * step]`."""

    start: tl.tensor
    end: tl.tensor
    bitmask: tl.tensor
    step: tl.tensor


class TileEntry(NamedTuple):
    """A tile in a column's list. `bitmask` and `step` are those of its `Run` in that column."""

    first_row: tl.tensor
    bitmask: tl.tensor
    step: tl.tensor


RUN_SIZE = tl.constexpr(len(Run._fields))
ENTRY_SIZE = tl.constexpr(len(TileEntry._fields))


def plan_table_of(mask: Spans, device: torch.device) -> Tensor:
    """Return the table that `read_plan` reads. It is uploaded once, and kept with the mask."""
    return upload_once(mask, PlanTable, device, lambda: _plan_to_table(block_plan_of(mask)))


def tree_table_of(mask: Spans, device: torch.device) -> Tensor:
    """Return the table that `read_tree` reads. It is uploaded once, and kept with the mask."""
    return upload_once(mask, TreeTable, device, lambda: _tree_to_table(block_plan_of(mask)))


def header_of(fields: PlanTable | TreeTable) -> tuple[Array, int]:
    """Return a table's header and its whole length. Of each array, only the size is read."""
    header, length = [], len(fields)
    for field in fields:
        if isinstance(field, np.ndarray):
            header.append(length)
            length += field.size
        else:
            header.append(field)
    return np.array(header, np.int64), length


def plan_fields(shape: Sequence[int], **arrays: Array) -> PlanTable:
    """Return the fields of the table of a mask of `shape`."""
    batch, heads, q_len, kv_len = shape
    return PlanTable(
        q_len=q_len,
        kv_len=kv_len,
        batch_stride=heads if batch > 1 else 0,
        head_stride=1 if heads > 1 else 0,
        **arrays,
    )


def _to_table(fields: PlanTable | TreeTable) -> Array:
    header, _ = header_of(fields)
    arrays = [field.ravel() for field in fields if isinstance(field, np.ndarray)]
    return np.concatenate([header, *arrays], dtype=np.int64)


def _plan_to_table(plan: BlockPlan) -> Array:
    start = plan.runs["column"] * layout.TILE
    runs = Run(
        start=start,
        end=np.minimum(start + plan.runs["columns"] * layout.TILE, plan.shape[3]),
        bitmask=plan.runs["bitmask"] - start * plan.runs["step"],
        step=plan.runs["step"],
    )
    first_runs = plan.runs["tile"].searchsorted(np.arange(plan.tiles + 1))
    run_ranges = np.column_stack([first_runs[:-1], first_runs[1:]])
    arrays = {"run_ranges": run_ranges, "runs": np.column_stack(runs), "bitmasks": plan.bitmasks}
    return _to_table(plan_fields(plan.shape, **arrays))


def _tree_to_table(plan: BlockPlan) -> Array:
    tree = column_tree_of(plan)
    fields = TreeTable(
        levels=tree.levels,
        nodes_per_head=tree.nodes_per_head,
        entry_ranges=np.column_stack([tree.starts[:-1:2], tree.starts[1::2], tree.starts[2::2]]),
        entries=np.column_stack([tree.entries[name] for name in TileEntry._fields]),
    )
    return _to_table(fields)


@triton.jit
def read_plan(table: tl.tensor) -> PlanTable:
    """Read the header of a block plan's table, and turn its offsets into pointers."""
    return PlanTable(
        q_len=tl.load(table).to(tl.int32),
        kv_len=tl.load(table + 1).to(tl.int32),
        batch_stride=tl.load(table + 2).to(tl.int32),
        head_stride=tl.load(table + 3).to(tl.int32),
        run_ranges=table + tl.load(table + 4),
        runs=table + tl.load(table + 5),
        bitmasks=table + tl.load(table + 6),
    )


@triton.jit
def read_tree(table: tl.tensor) -> TreeTable:
    """Read the header of a column tree's table, and turn its offsets into pointers."""
    return TreeTable(
        levels=tl.load(table).to(tl.int32),
        nodes_per_head=tl.load(table + 1).to(tl.int32),
        entry_ranges=table + tl.load(table + 2),
        entries=table + tl.load(table + 3),
    )


@triton.jit
def mask_head_of(plan: PlanTable, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Return the number of the mask's head that serves a query head of a sequence."""
    return batch.to(tl.int64) * plan.batch_stride + head * plan.head_stride


@triton.jit
def runs_of_row(
    plan: PlanTable, batch: tl.tensor, head: tl.tensor, row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the half-open range of the runs of the tile that holds `row`."""
    tile = mask_head_of(plan, batch, head) * ceil_div(plan.q_len, TILE) + row // TILE
    return tl.load(plan.run_ranges + 2 * tile), tl.load(plan.run_ranges + 2 * tile + 1)


@triton.jit
def read_run(plan: PlanTable, number: tl.tensor) -> Run:
    """Read the run that has `number`."""
    record = plan.runs + number * RUN_SIZE
    return Run(
        start=tl.load(record).to(tl.int32),
        end=tl.load(record + 1).to(tl.int32),
        bitmask=tl.load(record + 2),
        step=tl.load(record + 3).to(tl.int32),
    )


@triton.jit
def read_entry(tree: TreeTable, number: tl.tensor) -> TileEntry:
    """Read the entry that has `number`."""
    record = tree.entries + number * ENTRY_SIZE
    return TileEntry(
        first_row=tl.load(record).to(tl.int32),
        bitmask=tl.load(record + 1),
        step=tl.load(record + 2).to(tl.int32),
    )


@triton.jit
def is_full(run: Run) -> tl.tensor:
    """Return whether the plan hides nothing in a run."""
    return (run.bitmask == FULL_BITMASK) & (run.step == 0)


@triton.jit
def visible_cells(
    plan: PlanTable, run: Run | TileEntry, block: BlockPositions, MASKED: tl.constexpr
) -> tl.tensor:
    """Return which cells of one of a run's blocks are visible."""
    visible = block.in_bounds
    if MASKED:
        pointers = plan.bitmasks + run.bitmask + block.key * run.step
        bitmasks = tl.load(pointers, mask=block.key_in_bounds, other=0)
        row_bits = block.row_in_bounds.to(tl.int64) << (block.row & (TILE - 1))
        visible = bitmasks & row_bits != 0
    return visible
