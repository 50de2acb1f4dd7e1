import itertools

import pytest
import torch
from transformers import masking_utils as library

import keyspan.hf
from keyspan import Mask
from keyspan.hf import predicates
from keyspan.hf.masks import mask_function
from tests.hf.models import POSITIONS, TOKENS, switched

IDS = torch.tensor([[0] * 6 + [-1] * 5 + [1] * 9, [-1] * 3 + [2] * 17])
STANDARD = {
    "causal": library.causal_mask_function,
    "bidirectional": library.bidirectional_mask_function,
    "sliding": library.sliding_window_causal_mask_function(4),
    "two-sided": library.sliding_window_bidirectional_mask_function(3),
    "chunked": library.chunked_causal_mask_function(4, torch.tensor([0, 3])),
    "blocks": library.or_masks(library.causal_mask_function, library.blockwise_overlay(IDS)),
    "packed": library.packed_sequence_mask_function(IDS),
}
OVERLAY = library.and_masks(library.causal_mask_function, lambda b, h, q, k: (q + k + b) % 3 > 0)
SIZES = [(9, 9, 0, 0), (1, 9, 8, 0), (1, 16, 8, 0), (3, 6, 12, 9), (1, 4, 15, 12)]


@pytest.fixture(autouse=True)
def _registered():
    keyspan.hf.register()


def assert_like_eager(predicate):
    for (q, kv, q_offset, kv_offset), padded in itertools.product(SIZES, (False, True)):
        keep = torch.rand(2, q_offset + q) < 0.7 if padded else None
        arguments = (2, q, kv, torch.tensor(q_offset), kv_offset, predicate, keep)
        assert torch.equal(mask_function(*arguments).additive(), library.eager_mask(*arguments))


@pytest.mark.parametrize("name", STANDARD)
def test_standard_masks_are_never_evaluated(name, monkeypatch):
    monkeypatch.delattr(Mask, "from_mask_mod")
    assert_like_eager(STANDARD[name])


def test_other_masks_are_evaluated():
    assert_like_eager(OVERLAY)


@pytest.mark.parametrize(
    "changed",
    [
        lambda sliding_window: lambda b, h, q, k: k >= q - sliding_window,
        lambda size: lambda b, h, q, k: k > q - size,
    ],
)
def test_a_closure_that_has_changed_is_evaluated(changed, monkeypatch):
    monkeypatch.setattr(library, "sliding_window_overlay", changed)
    monkeypatch.setattr(predicates, "_readers", {})
    predicates.learn()
    assert changed(3).__code__ not in predicates._readers
    assert_like_eager(library.sliding_window_causal_mask_function(4))


@pytest.mark.parametrize("name", ["llama", "gemma2", "llama4_text", "modernbert"])
def test_a_pass_makes_no_dense_mask(name, monkeypatch):
    model = switched(name)
    for method in ("from_mask_mod", "to_dense"):
        monkeypatch.delattr(Mask, method)
    assert model(TOKENS, position_ids=POSITIONS, use_cache=False).logits.isfinite().all()


def test_a_model_that_computes_with_its_mask_sees_eagers():
    ours, theirs = mask_function(2, 3, 5, 2), library.eager_mask(2, 3, 5, 2)
    uses = [
        lambda mask: torch.ones(5) + mask,
        lambda mask: 1 - mask,
        lambda mask: mask != 0,
        lambda mask: mask[1, 0],
        lambda mask: mask[:, :, -2:, 1:] * 1,
        lambda mask: mask.to(torch.float64).lt(0),
        lambda mask: torch.cat([mask, mask], dim=-1),
    ]
    for use in uses:
        assert torch.equal(use(ours), use(theirs))
    with pytest.raises(AttributeError, match="read-only"):
        ours.fill_(0)
