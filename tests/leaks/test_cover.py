import math

import numpy as np
import pytest
import torch

import keyspan as ks
from keyspan.leaks.allowed import allowed_by
from keyspan.leaks.cover import Cover


def random_cells(seed):
    random = np.random.default_rng(seed)
    batch, heads, length = random.integers(1, 4), random.integers(1, 3), random.integers(1, 40)
    cells = random.random((batch, heads, length, length)) < random.choice([0.02, 0.1, 0.6])
    return cells & (random.random((batch, 1, length, 1)) < 0.8)


def reach(cells, depth):
    step = cells.any(1).astype(float)
    paths = sum(np.linalg.matrix_power(step, n + 1) for n in range(depth)) > 0
    return paths | (np.eye(cells.shape[-1], dtype=bool) & ~cells.any((1, 2))[:, None])


@pytest.mark.parametrize("seed", range(40))
def test_passes_meet_every_hidden_cell_and_no_allowed_one(seed):
    cells, depth = random_cells(seed), seed % 4 + 1
    found, allowed = allowed_by(ks.Mask.from_dense(cells), depth), reach(cells, depth)
    assert np.array_equal(found.mask.to_dense()[:, 0], allowed)
    met = np.zeros_like(allowed)
    cover = Cover(found, len(cells))
    for keys, rows in map(cover.within, range(cover.within_count)):
        met |= rows[:, :, None] & keys[:, None, :]
    assert np.array_equal(met, ~allowed & cells.any((1, 3))[..., None])


@pytest.mark.parametrize("batch", [1, 2, 3, 8, 37])
def test_each_sequence_meets_each_other_one(batch):
    cover = Cover(allowed_by(ks.full(2), 1), batch)
    steps = list(map(cover.across, range(cover.across_count)))
    met = np.zeros((batch, batch), bool)
    for keys, rows in steps:
        met |= rows[:, :1] & keys.T
    assert np.array_equal(met, ~np.eye(batch, dtype=bool))
    assert len(steps) <= 2 * math.ceil(math.log2(batch))


DOCUMENTS = ks.documents(torch.arange(512) // 16)


@pytest.mark.parametrize(
    ("mask", "most"),
    [
        (ks.full(512), 0),
        (ks.valid_lengths([5, 300, 512], 512, rows=True), 1),
        (DOCUMENTS, 2 * 5),
        (DOCUMENTS & ks.causal(512), 15 + 2 * 5),
        (ks.window(512, left=7, right=0), 32),
        (ks.causal(512), 511),
    ],
)
def test_passes_are_few(mask, most):
    assert Cover(allowed_by(mask, 1), mask.shape[0]).within_count <= most


def test_a_depth_past_the_fixed_point_ends():
    assert allowed_by(ks.window(50, left=1, right=0), 10**12).mask.equal(ks.causal(50))
