"""Every builder gives the cells of its rule."""

import itertools
import random

import pytest
import torch

from keyspan.mask import builders
from tests import masks
from tests.masks import SIZES, assert_is, by_rule


@pytest.mark.parametrize("maker", masks.ANY_SIZES + masks.OWN_POSITIONS, ids=lambda f: f.__name__)
def test_random_arguments(maker):
    rng = random.Random(0)
    torch.manual_seed(0)
    for batch, q_len, kv_len in itertools.product([0, 1, 2, 3], SIZES, SIZES):
        if q_len <= kv_len or maker in masks.ANY_SIZES:
            assert_is(*maker(rng, batch, q_len, kv_len))


def _nearest(centre, side, length):
    return sorted(range(length), key=lambda place: abs(place - centre))[:side]


@pytest.mark.parametrize("size", [1, 3, 5, 10**30 + 1, (1, 3), [5, 3]])
def test_neighborhood_is_the_nearest_lines_and_columns(size):
    tall, wide = (size, size) if isinstance(size, int) else size
    for height, width in itertools.product([0, 1, 2, 6], [0, 1, 3, 7]):

        def rule(b, p, j, height=height, width=width):
            lines, columns = _nearest(p // width, tall, height), _nearest(p % width, wide, width)
            return j // width in lines and j % width in columns

        pixels = height * width
        assert_is(builders.neighborhood(height, width, size=size), by_rule(rule, 1, pixels, pixels))


@pytest.mark.parametrize(("size", "n"), list(itertools.product([1, 3, 4, 10**30], [0, 1, 8])))
def test_block_diffusion(size, n):
    def rule(b, p, j):
        own, other = p % n // size, j % n // size
        if p < n:
            return own == other if j < n else other < own
        return j >= n and other <= own

    assert_is(builders.block_diffusion(size, n), by_rule(rule, 1, 2 * n, 2 * n))


def test_the_three_sentences():
    padded, decoder = builders.valid_lengths([4, 2, 3], 5), builders.causal(5)
    assert padded.row_counts()[:, 0].tolist() == [[4] * 5, [2] * 5, [3] * 5]
    both = (padded & decoder).row_counts()[:, 0].tolist()
    assert both == [[1, 2, 3, 4, 4], [1, 2, 2, 2, 2], [1, 2, 3, 3, 3]]


def test_a_length_of_none_equals_the_other():
    assert builders.causal(None, 4).equal(builders.causal(4, 4))
    assert builders.padding([1, 0, 1]).shape == builders.documents([1, 0, 1]).shape == (1, 1, 3, 3)


def test_bounds_near_the_longest_length_do_not_wrap():
    n = 2**31 - 1
    band = builders.window(2, n, left=3, right=None)
    assert [x.flatten().tolist() for x in band.to_spans()] == [[n - 5, n - 4], [n, n]]
    gaps = ~builders.dilated(2**30, 2, n, left=None, right=None)
    assert (gaps & builders.causal(2, n)).row_counts().flatten().tolist() == [n - 3, n - 2]
    assert (gaps | band)[..., n - 3 :].density == 1
    assert gaps[..., 5 :: 2**30].shape == (1, 1, 2, 2)
    assert builders.causal(1, n, offset=[-(2**60), 2**60]).row_counts().flatten().tolist() == [0, n]
