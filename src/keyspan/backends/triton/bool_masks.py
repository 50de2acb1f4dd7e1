"""Planning a bool mask that is on the device, without bringing it to the host.

Three small kernels fill in the same tables that `tables` packs for a `Mask`:

    kernel      a program takes     and writes
    bitmasks    a block of cells    its row bitmasks, and its kind: empty, full or mixed
    runs        a tile              its runs: the adjacent blocks of one kind
    entries     a column            the list of its tiles, in a tree that has only leaves

The host does not learn how long the lists are, so each is sized for all its blocks. Where the mask
is broadcast along the rows or the keys, only the first tile or column is read and stored.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from keyspan.backends.triton.blocks import (
    Strided,
    ceil_div,
    cell_pointers,
    consecutive,
    rows_by_keys,
    strided,
)
from keyspan.backends.triton.tables import (
    ENTRY_SIZE,
    FULL_BITMASK,
    RUN_SIZE,
    TILE,
    PlanTable,
    TreeTable,
    header_of,
    plan_fields,
    read_plan,
    read_tree,
)
from keyspan.backends.upload import upload
from keyspan.mask.spans import Array

_EMPTY, _FULL, _MIXED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_CHUNK = tl.constexpr(256)  # the blocks of a tile or a column that are listed at once
_STORED_SIZES = ["stored_tiles", "stored_columns", "step"]


class StoredBlocks(NamedTuple):
    """The blocks that were read, `(mask heads, tiles, columns)`. A broadcast axis has one."""

    kinds: tl.tensor
    tiles: tl.tensor
    columns: tl.tensor
    step: tl.tensor  # from one key's bitmask to the next: 0 where the keys are broadcast


def plan_on_device(mask: Tensor, with_tree: bool) -> tuple[Tensor, Tensor | None]:
    """Return the table of a 4-D bool mask's plan and, if asked, that of its column tree."""
    batch, heads, q_len, kv_len = mask.shape
    mask_heads = batch * heads
    tiles, columns = math.ceil(q_len / TILE.value), math.ceil(kv_len / TILE.value)
    stored_tiles = tiles if mask.stride(2) else 1
    stored_columns = columns if mask.stride(3) else 1
    blocks = mask_heads * tiles * columns
    stored_blocks = mask_heads * stored_tiles * stored_columns

    fields = plan_fields(
        mask.shape,
        run_ranges=_unfilled(mask_heads * tiles, 2),
        runs=_unfilled(blocks, RUN_SIZE.value),
        bitmasks=_unfilled(1 + stored_blocks * TILE.value),
    )
    plan_table = _empty_table(fields, mask.device)
    arguments = {
        "plan_table": plan_table,
        "kinds": mask.new_empty(stored_blocks, dtype=torch.int8),
        "stored_tiles": stored_tiles,
        "stored_columns": stored_columns,
        "step": 1 if mask.stride(3) else 0,
    }
    cells = strided(mask.view(torch.uint8))
    bitmasks_kernel[(stored_blocks,)](mask=cells, heads=heads, **arguments)
    runs_kernel[(mask_heads * tiles,)](**arguments)
    if not with_tree:
        return plan_table, None

    tree = TreeTable(
        levels=1,
        nodes_per_head=columns,
        entry_ranges=_unfilled(mask_heads * columns, 3),
        entries=_unfilled(blocks, ENTRY_SIZE.value),
    )
    tree_table = _empty_table(tree, mask.device)
    entries_kernel[(mask_heads * columns,)](tree_table=tree_table, **arguments)
    return plan_table, tree_table


def _unfilled(*shape: int) -> Array:
    """Stand in for an array that a kernel will fill in. It takes no memory on the host."""
    return np.broadcast_to(0, shape)


def _empty_table(fields: PlanTable | TreeTable, device: torch.device) -> Tensor:
    header, length = header_of(fields)
    table = torch.empty(length, dtype=torch.int64, device=device)
    table[: len(header)] = upload(header, device)
    return table


@triton.jit
def _first_stored_block(stored: StoredBlocks, mask_head: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Return the number of the stored block that stands for a tile's first."""
    return (mask_head.to(tl.int64) * stored.tiles + tile % stored.tiles) * stored.columns


@triton.jit
def _first_bitmask(stored_block: tl.tensor) -> tl.tensor:
    """Return where a stored block's bitmasks are. They follow the one with every bit set."""
    return stored_block * TILE + FULL_BITMASK + 1


@triton.jit
def _kind(
    plan: PlanTable, stored: StoredBlocks, first_block: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Return the kind of a tile's block. Past the last key it is empty, or at best mixed."""
    exists = (column >= 0) & (column < ceil_div(plan.kv_len, TILE))
    kind = tl.load(stored.kinds + first_block + column % stored.columns, mask=exists, other=_EMPTY)
    ragged = column == plan.kv_len // TILE
    return tl.where(ragged & (kind == _FULL), _MIXED, kind)


@triton.jit(do_not_specialize=["heads", *_STORED_SIZES])
def bitmasks_kernel(
    mask: Strided,
    heads: tl.tensor,
    plan_table: tl.tensor,
    kinds: tl.tensor,
    stored_tiles: tl.tensor,
    stored_columns: tl.tensor,
    step: tl.tensor,
) -> None:
    """Write the row bitmasks and the kind of one block."""
    plan = read_plan(plan_table)
    number = tl.program_id(0)
    column = number % stored_columns
    tile = number // stored_columns % stored_tiles
    mask_head = number // stored_columns // stored_tiles
    batch = mask_head // heads
    head = mask_head % heads
    rows = consecutive(batch, head, tile * TILE, plan.q_len, TILE)
    keys = consecutive(batch, head, column * TILE, plan.kv_len, TILE)
    block = rows_by_keys(rows, keys)
    visible = tl.load(cell_pointers(mask, block), mask=block.in_bounds, other=0) != 0

    bitmasks = tl.sum(visible.to(tl.int64) << rows.offsets[:, None], 0)
    tl.store(plan.bitmasks + _first_bitmask(number.to(tl.int64)) + keys.offsets, bitmasks)
    tl.store(plan.bitmasks + FULL_BITMASK, -1, mask=number == 0)

    seen = tl.sum(visible.to(tl.int32))
    cells = tl.sum(block.in_bounds.to(tl.int32))
    tl.store(kinds + number, tl.where(seen == 0, _EMPTY, tl.where(seen == cells, _FULL, _MIXED)))


@triton.jit(do_not_specialize=_STORED_SIZES)
def runs_kernel(
    plan_table: tl.tensor,
    kinds: tl.tensor,
    stored_tiles: tl.tensor,
    stored_columns: tl.tensor,
    step: tl.tensor,
) -> None:
    """Write the runs of one tile."""
    plan = read_plan(plan_table)
    stored = StoredBlocks(kinds=kinds, tiles=stored_tiles, columns=stored_columns, step=step)
    tiles = ceil_div(plan.q_len, TILE)
    columns = ceil_div(plan.kv_len, TILE)
    number = tl.program_id(0).to(tl.int64)
    first_block = _first_stored_block(stored, number // tiles, number % tiles)
    first_run = number * columns
    end_run = first_run
    for chunk in range(0, columns, _CHUNK):
        column = chunk + tl.arange(0, _CHUNK)
        kind = _kind(plan, stored, first_block, column)
        opens = (kind != _EMPTY) & (kind != _kind(plan, stored, first_block, column - 1))
        closes = (kind != _EMPTY) & (kind != _kind(plan, stored, first_block, column + 1))
        record = plan.runs + (end_run + tl.cumsum(opens.to(tl.int32), 0) - 1) * RUN_SIZE
        start = column.to(tl.int64) * TILE
        full = kind == _FULL
        tl.store(record, start, mask=opens)
        tl.store(record + 1, tl.minimum(start + TILE, plan.kv_len), mask=closes)
        tl.store(record + 2, tl.where(full, FULL_BITMASK, _first_bitmask(first_block)), mask=opens)
        tl.store(record + 3, tl.where(full, 0, step), mask=opens)
        end_run += tl.sum(opens.to(tl.int32))
    tl.store(plan.run_ranges + 2 * number, first_run)
    tl.store(plan.run_ranges + 2 * number + 1, end_run)


@triton.jit
def _list_tiles(
    plan: PlanTable,
    tree: TreeTable,
    stored: StoredBlocks,
    first_entry: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """List the tiles that have a block of `KIND` in this program's column, and return the end."""
    tiles = ceil_div(plan.q_len, TILE)
    mask_head = tl.program_id(0) // tree.nodes_per_head
    column = tl.full((_CHUNK,), 0, tl.int64) + tl.program_id(0) % tree.nodes_per_head
    end_entry = first_entry
    for chunk in range(0, tiles, _CHUNK):
        tile = chunk + tl.arange(0, _CHUNK)
        first_block = _first_stored_block(stored, mask_head, tile)
        kind = _kind(plan, stored, first_block, column)
        ragged = tile == plan.q_len // TILE
        listed = (tile < tiles) & (tl.where(ragged & (kind == _FULL), _MIXED, kind) == KIND)
        record = tree.entries + (end_entry + tl.cumsum(listed.to(tl.int32), 0) - 1) * ENTRY_SIZE
        tl.store(record, tile * TILE, mask=listed)
        tl.store(record + 1, _first_bitmask(first_block), mask=listed)
        tl.store(record + 2, stored.step, mask=listed)
        end_entry += tl.sum(listed.to(tl.int32))
    return end_entry


@triton.jit(do_not_specialize=_STORED_SIZES)
def entries_kernel(
    plan_table: tl.tensor,
    tree_table: tl.tensor,
    kinds: tl.tensor,
    stored_tiles: tl.tensor,
    stored_columns: tl.tensor,
    step: tl.tensor,
) -> None:
    """Write the two lists of one column: its full tiles, and then its mixed ones."""
    plan = read_plan(plan_table)
    tree = read_tree(tree_table)
    stored = StoredBlocks(kinds=kinds, tiles=stored_tiles, columns=stored_columns, step=step)
    node = tl.program_id(0).to(tl.int64)
    start = node * ceil_div(plan.q_len, TILE)
    full_end = _list_tiles(plan, tree, stored, start, _FULL)
    end = _list_tiles(plan, tree, stored, full_end, _MIXED)
    tl.store(tree.entry_ranges + 3 * node, start)
    tl.store(tree.entry_ranges + 3 * node + 1, full_end)
    tl.store(tree.entry_ranges + 3 * node + 2, end)
