"""The tables that are made on the device hold just the mask's cells, and no empty block."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from keyspan.backends.triton.bool_masks import plan_on_device
from keyspan.backends.triton.tables import PlanTable, TreeTable


def read(kind, table):
    """A table's header by name. Each offset becomes the rest of the table from there."""
    table = table.cpu().numpy()
    numbers = {"q_len", "kv_len", "batch_stride", "head_stride", "levels", "nodes_per_head"}
    fields = zip(kind._fields, table, strict=False)
    return kind(*(value if name in numbers else table[value:] for name, value in fields))


def records(array, size, first, end):
    return array[size * first : size * end].reshape(-1, size)


def add_block(found, plan, first_row, first_key, bitmask, step):
    """Add the cells of one block to `found`, and return how many they are."""
    block = found[first_row : first_row + 64, first_key : first_key + 64]
    keys = first_key + np.arange(block.shape[1])
    cells = plan.bitmasks[bitmask + step * keys] >> np.arange(len(block))[:, None] & 1
    assert cells.any()
    block += cells
    return cells.sum()


def blocky(shape):
    """A random mask with empty, full and mixed blocks."""
    density = torch.tensor([0, 1, 1, 0.5])[torch.randint(4, (*shape[:2], 5, 5))]
    density = density.repeat_interleave(64, 2).repeat_interleave(64, 3)
    return torch.rand(shape) < density[..., : shape[2], : shape[3]]


@pytest.mark.parametrize(
    ("stored", "lengths"),
    [
        ((2, 2, 130, 200), (130, 200)),
        ((1, 2, 128, 256), (128, 256)),
        ((2, 1, 1, 300), (130, 300)),
        ((2, 1, 300, 1), (300, 130)),
        ((1, 3, 1, 1), (1, 1)),
    ],
    ids=str,
)
def test_runs_and_entries_hold_the_visible_cells(device, stored, lengths):
    mask = blocky(stored).to(device).expand(*stored[:2], *lengths)
    plan_table, tree_table = plan_on_device(mask, with_tree=True)
    plan, tree = read(PlanTable, plan_table), read(TreeTable, tree_table)
    tiles, columns = (-(-length // 64) for length in lengths)
    for head, visible in enumerate(mask.flatten(0, 1).cpu().numpy()):
        by_tile, by_column = np.zeros((2, *lengths), int)
        for tile in range(tiles):
            first, end = plan.run_ranges[2 * (head * tiles + tile) :][:2]
            for start, stop, bitmask, step in records(plan.runs, 4, first, end):
                for key in range(start, stop, 64):
                    add_block(by_tile, plan, 64 * tile, key, bitmask, step)
                    whole = visible[64 * tile :][:64, key : key + 64].all(0).sum() == 64
                    assert whole == (bitmask == 0)
        for column in range(columns):
            first, full_end, end = tree.entry_ranges[3 * (head * columns + column) :][:3]
            for number, entry in enumerate(records(tree.entries, 3, first, end), first):
                cells = add_block(by_column, plan, entry[0], 64 * column, *entry[1:])
                assert (cells == 64 * 64) == (number < full_end)
        assert (by_tile == visible).all()
        assert (by_column == visible).all()


def test_a_run_goes_on_from_one_chunk_of_columns_to_the_next(device):
    mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device).expand(1, 1, 1, 40_001)
    plan = read(PlanTable, plan_on_device(mask, with_tree=False)[0])
    runs = records(plan.runs, 4, *plan.run_ranges[:2])
    assert runs[:, :2].tolist() == [[0, 40_000], [40_000, 40_001]]
