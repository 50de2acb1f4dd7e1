"""Runs, their tree and their panels each hold just the mask's cells, in linear memory."""

import random

import numpy as np
import pytest
import torch

import keyspan as ks
from keyspan.backends.plan.blocks import ALL, blocks_of
from keyspan.backends.plan.layout import TILE
from keyspan.backends.portable.outline import outline
from keyspan.backends.portable.panels import Budget, columns_of, panels_of
from keyspan.backends.triton.columns import FANOUT, tree_of
from keyspan.mask import spans
from keyspan.mask.core import spans_of
from tests.support import random_mask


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
    return blocks_of(spans_of(mask)), mask.to_dense().flatten(0, 1).numpy()


def padded(dense):
    """To whole blocks."""
    return np.pad(dense, [(0, 0), *((0, -size % TILE) for size in dense.shape[1:])])


def cells(words):
    return words >> np.arange(TILE)[:, None] & 1


@pytest.mark.parametrize("seed", range(40))
def test_runs_hold_the_visible_cells(seed):
    blocks, dense = drawn(seed)
    found = np.zeros_like(padded(dense), int).reshape(blocks.tiles, TILE, -1)
    for tile, column, count, word, step in blocks.runs.tolist():
        words = blocks.words[word + step * np.arange(count * TILE)]
        assert words.reshape(count, TILE).any(1).all()
        assert word != ALL or (column + count) * TILE <= dense.shape[2]
        found[tile, :, column * TILE : (column + count) * TILE] += cells(words)
    assert (found.reshape(padded(dense).shape) == padded(dense))[:, : dense.shape[1]].all()
    assert (np.diff(blocks.runs["tile"] * blocks.columns + blocks.runs["column"]) > 0).all()


@pytest.mark.parametrize("seed", range(40))
def test_the_way_to_the_root_lists_a_columns_tiles_once(seed):
    blocks, dense = drawn(seed)
    tree, found = tree_of(blocks), np.zeros_like(padded(dense), int)
    for head, column in np.ndindex(len(dense), blocks.columns):
        level, width, node = head * tree.nodes, blocks.columns, column
        keys = column * TILE + np.arange(TILE)
        for _ in range(tree.levels):
            first, middle, last = tree.first[2 * (level + node) :][:3]
            for number, (row, word, step) in enumerate(tree.entries[first:last], first):
                found[head, row : row + TILE][:, keys] += cells(blocks.words[word + step * keys])
                whole = dense[head, row : row + TILE][:, keys[0] : keys[-1] + 1].sum() == TILE**2
                assert whole or number >= middle
            level, width, node = level + width, -(-width // FANOUT), node // FANOUT
    assert (found == padded(dense))[:, : dense.shape[1]].all()


@pytest.mark.parametrize("seed", range(20, 40))
@pytest.mark.parametrize("budget", [Budget(1, 2**20), Budget(2**14, 2**16), Budget(2**30, 2**30)])
def test_panels_cover_each_tile_once(seed, budget):
    blocks, dense = drawn(seed)
    live = padded(dense).reshape(blocks.tiles, TILE, -1, TILE).any((1, 3))
    covered, visits = np.zeros_like(live), np.zeros(blocks.tiles, int)
    for panel in panels_of(blocks, 2, 1, budget):
        columns = columns_of(blocks, panel)
        columns = np.broadcast_to(columns, (len(panel.tiles), columns.shape[1]))
        for tiles, own in zip(panel.tiles, columns, strict=True):
            covered[np.ix_(tiles, own[own >= 0])] = True
            visits[tiles] += 1
    assert visits.max() <= 1
    assert (covered >= live).all()


@pytest.mark.parametrize("shape", [(2, 1, 130, 200), (1, 2, 1, 200), (2, 2, 130, 1), (1, 1, 1, 1)])
def test_an_outline_is_the_blocks_with_anything_visible(shape):
    mask = (torch.rand(shape) < 1 / (1 + shape[2] * shape[3] // 8)).expand(-1, -1, 130, 200)
    live = torch.nn.functional.max_pool2d(mask.float(), TILE, ceil_mode=True).bool()
    whole = live.repeat_interleave(TILE, 2).repeat_interleave(TILE, 3)[..., :130, :200]
    assert (spans.to_dense(outline(mask)) == whole.numpy()).all()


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
    blocks = blocks_of(spans_of(ks.valid_lengths(lengths[kind][None], n)))
    tree = tree_of(blocks)
    assert sum(x.nbytes for x in (blocks.runs, blocks.words, tree.first, tree.entries)) < 24 * n
