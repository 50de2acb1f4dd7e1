"""The runs and their column tree each hold just the mask's cells, in linear memory."""

import random

import numpy as np
import pytest
import torch

import keyspan as ks
from keyspan.backends.plan.layout import TILE
from keyspan.mask.core import spans_of
from tests.support import random_mask, run_python

pytest.importorskip("triton")

from keyspan.backends.triton.block_plan import ALL_ROWS, block_plan_of
from keyspan.backends.triton.column_tree import FANOUT, column_tree_of


def drawn(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = (
        2,
        2,
        rng.choice([1, 64, 150]),
        rng.choice([1, 64, 200, 1100, 17000 if seed < 20 else 9]),
    )
    while not isinstance(mask := random_mask(rng, *shape), ks.Mask):
        pass
    return block_plan_of(spans_of(mask)), mask.to_dense().flatten(0, 1).numpy()


def padded(dense):
    """To whole blocks."""
    return np.pad(dense, [(0, 0), *((0, -size % TILE) for size in dense.shape[1:])])


def cells(bitmasks):
    return bitmasks >> np.arange(TILE)[:, None] & 1


@pytest.mark.parametrize("seed", range(40))
def test_runs_hold_the_visible_cells(seed):
    plan, dense = drawn(seed)
    found = np.zeros_like(padded(dense), int).reshape(plan.tiles, TILE, -1)
    for tile, column, count, bitmask, step in plan.runs.tolist():
        bitmasks = plan.bitmasks[bitmask + step * np.arange(count * TILE)]
        assert bitmasks.reshape(count, TILE).any(1).all()
        assert bitmask != ALL_ROWS or (column + count) * TILE <= dense.shape[2]
        found[tile, :, column * TILE : (column + count) * TILE] += cells(bitmasks)
    assert (found.reshape(padded(dense).shape) == padded(dense))[:, : dense.shape[1]].all()
    assert (np.diff(plan.runs["tile"] * plan.columns + plan.runs["column"]) > 0).all()


@pytest.mark.parametrize("seed", range(40))
def test_the_way_to_the_root_lists_a_columns_tiles_once(seed):
    plan, dense = drawn(seed)
    tree, found = column_tree_of(plan), np.zeros_like(padded(dense), int)
    for head, column in np.ndindex(len(dense), plan.columns):
        level, width, node = head * tree.nodes_per_head, plan.columns, column
        keys = column * TILE + np.arange(TILE)
        for _ in range(tree.levels):
            first, middle, last = tree.starts[2 * (level + node) :][:3]
            for number, (row, bitmask, step) in enumerate(tree.entries[first:last].tolist(), first):
                found[head, row : row + TILE][:, keys] += cells(
                    plan.bitmasks[bitmask + step * keys]
                )
                whole = dense[head, row : row + TILE][:, keys[0] : keys[-1] + 1].sum() == TILE**2
                assert whole or number >= middle
            level, width, node = level + width, -(-width // FANOUT), node // FANOUT
    assert (found == padded(dense))[:, : dense.shape[1]].all()


@pytest.mark.parametrize("kind", ["causal", "some rows", "some tiles"])
def test_memory_is_linear(kind):
    """With 2**28 blocks, of which half are visible."""
    n = 2**20
    rows = torch.arange(n)
    lengths = {
        "causal": rows + 1,
        "some rows": n * (rows % 2),
        "some tiles": n * (rows // TILE % 2),
    }
    plan = block_plan_of(spans_of(ks.valid_lengths(lengths[kind][None], n)))
    tree = column_tree_of(plan)
    assert sum(x.nbytes for x in (plan.runs, plan.bitmasks, tree.starts, tree.entries)) < 24 * n


def test_ctrl_c_while_planning_is_a_keyboard_interrupt():
    code = """
    import signal, torch
    from keyspan.backends.plan import plan_of
    from keyspan.backends.triton.block_plan import BlockPlan
    from keyspan.backends.triton.column_tree import column_tree_of

    plan = plan_of((torch.rand(1, 1, 2048, 2048) < 0.5).expand(16, 1, -1, -1), 64)
    block_plan = BlockPlan(plan)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for step in (lambda: BlockPlan(plan), lambda: column_tree_of(block_plan)):
        step()
        for tries in range(1, 21):
            try:
                signal.setitimer(signal.ITIMER_REAL, tries * 1e-4)
                while True:
                    step()
            except KeyboardInterrupt:
                print(end=".")
    """
    assert run_python(code) == "." * 40
