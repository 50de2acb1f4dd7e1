"""Masks from FlexAttention's predicates, and as its block masks."""

import random

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

import keyspan as ks
from keyspan import Mask
from keyspan.mask import builders, flex
from tests.masks import assert_is, composed


@pytest.mark.parametrize("cells_at_once", [1, 30, 150, 400, 2**20])
def test_from_mask_mod(cells_at_once, monkeypatch):
    monkeypatch.setattr(flex, "_CELLS_AT_ONCE", cells_at_once)
    cells = torch.rand(3, 3, 5, 12, generator=torch.Generator().manual_seed(0)) < 0.5
    assert_is(Mask.from_mask_mod(lambda b, h, i, j: cells[b, h, i, j], 3, 3, 5, 12), cells)


def test_predicates_that_ignore_arguments():
    assert Mask.from_mask_mod(lambda b, h, i, j: j <= i, None, None, 4).equal(ks.causal(4))
    assert Mask.from_mask_mod(lambda b, h, i, j: b < 1, 2, 1, 3).equal(ks.valid_lengths([3, 0], 3))
    assert Mask.from_mask_mod(lambda b, h, i, j: True, 1, 1, 2, 3).equal(ks.full(2, 3))
    assert Mask.from_mask_mod(lambda b, h, i, j: j <= i, 1, 1, 2, 0).equal(ks.full(2, 0))


@pytest.mark.parametrize("fn", [None, lambda b, h, i, j: i - j, lambda b, h, i, j: None])
def test_what_is_no_predicate_is_refused(fn):
    with pytest.raises(TypeError, match=r"^fn "):
        Mask.from_mask_mod(fn, 1, 1, 2)


def test_blocks_are_those_that_pytorch_finds():
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(60):
        mask, cells = composed(rng, 2, *rng.choices([1, 8, 21, 40], k=2), rng.randrange(3))
        ours = mask.to_block_mask(size := rng.choice([1, 4, 128]))
        assert torch.equal(create_mask(ours.mask_mod, *mask.shape, "cpu"), cells)
        theirs = create_block_mask(ours.mask_mod, *mask.shape, "cpu", size)
        assert ours.shape == theirs.shape
        torch.testing.assert_close(ours.as_tuple()[:-1], theirs.as_tuple()[:-1], rtol=0, atol=0)


def test_an_empty_mask_is_refused():
    with pytest.raises(ValueError, match="at least one cell"):
        ks.causal(0).to_block_mask()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("compiled", [False, True])
def test_flex_attention_agrees(compiled):
    torch.compiler.reset()
    torch.manual_seed(0)
    attend = torch.compile(flex_attention, dynamic=False) if compiled else flex_attention
    q, k, v = torch.randn(3, 2, 2, 300, 16)
    sparse = ks.window(300, left=270, right=0) | builders.dilated(9, 300, left=0, right=4)
    mask = sparse & ks.valid_lengths([300, 140], 300, rows=True)
    want = ks.attention(q, k, v, mask, backend="reference")
    torch.testing.assert_close(attend(q, k, v, block_mask=mask.to_block_mask()), want)
