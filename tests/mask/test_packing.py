"""`ks.pack`: its law, how much it shares, and what it refuses."""

import random

import numpy as np
import pytest
import torch

import keyspan as ks
from keyspan.mask import packing as packing_module
from keyspan.mask.packing import Packing
from tests.masks import assert_is, composed


def model(x, cells, weights):
    """Two layers of dense attention with two heads, between token-wise functions."""
    for weight in weights:
        q, k, v = (x @ weight).unflatten(2, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        probs = (q @ k.mT).exp() * cells
        probs = probs / probs.sum(3, keepdim=True).clamp(min=1e-30)
        x = torch.tanh(x + (probs @ v).transpose(1, 2).flatten(2))
    return x


def random_batch(rng):
    """A mask, and ids that often agree for a while."""
    batch, length = rng.choice([1, 2, 5, 9]), rng.choice([0, 1, 2, 6, 13])
    mask, _ = composed(rng, rng.choice([1, batch]), length, length, rng.randrange(3))
    if rng.random() < 0.8:
        mask = mask & ks.causal(length)
    if rng.random() < 0.6:
        mask = mask & ks.padding(torch.rand(batch, length) < rng.choice([0.5, 0.9]), rows=True)
    return mask, (torch.rand(batch, length, 2) < rng.choice([0, 0.1, 0.3])).long()


def distinct_prefixes(cells, ids, real):
    """How many tokens a batch needs, counted with Python's tuples."""
    if cells.triu(1).any():
        return int(real.sum())
    prefixes = set()
    for own_cells, own_ids, keep in zip(cells, ids, real, strict=True):
        prefix = ()
        for slot in keep.nonzero()[:, 0]:
            visible = own_cells[:, slot, keep].nonzero()
            prefix += (str(own_ids[slot].tolist()), str(visible.tolist()))
            prefixes.add(prefix)
    return len(prefixes)


@pytest.mark.parametrize("seed", range(150))
def test_the_law_holds_for_outputs_and_gradients(seed):
    torch.manual_seed(seed)
    mask, ids = random_batch(random.Random(seed))
    cells = mask.to_dense().expand(len(ids), -1, -1, -1)
    real = cells.any(3).any(1) | cells.any(2).any(1)
    table = torch.randn(2, 2, 4, dtype=torch.float64, requires_grad=True)
    weights = (torch.randn(2, 4, 12, dtype=torch.float64) / 2).requires_grad_()
    x = table[ids[..., 0], ids[..., 1]]
    expected = model(x, cells, weights) * real[..., None]
    d_out = torch.randn_like(expected)
    expected_grads = torch.autograd.grad(expected, (table, weights), d_out, retain_graph=True)

    for given, count in (ids, distinct_prefixes(cells, ids, real)), (None, None):
        packing = ks.pack(mask, given)
        assert_is(packing.mask, packing.mask.to_dense())
        assert count in (None, packing.mask.shape[2])
        got = packing.scatter(model(packing.gather(x), packing.mask.to_dense(), weights))
        torch.testing.assert_close(got, expected)
        grads = torch.autograd.grad(got, (table, weights), d_out, retain_graph=True)
        torch.testing.assert_close(grads, expected_grads)
        assert torch.equal(packing.slot_tokens.expand_as(real) >= 0, real)
        tokens = packing.slot_tokens.flatten()[packing.token_slots]
        assert torch.equal(tokens, torch.arange(len(tokens)))


@pytest.mark.parametrize("seed", range(60))
def test_other_masks_follow_into_the_row(seed):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    mask, ids = random_batch(rng)
    batch, length, _ = ids.shape
    other = composed(rng, batch, length, length, 1)[0]
    other = other & ks.causal(length) if seed % 4 else other
    x = torch.randn(2, 2, 4, dtype=torch.float64)[ids[..., 0], ids[..., 1]]
    weights = torch.randn(2, 4, 12, dtype=torch.float64) / 2

    def check(packing):
        real = packing.slot_tokens >= 0
        expected = model(x, other.to_dense() & real[:, None, None], weights) * real[..., None]
        got = model(packing.gather(x), packing.pack_mask(other).to_dense(), weights)
        torch.testing.assert_close(packing.scatter(got), expected)

    both, alone = Packing([mask, other], ids), ks.pack(mask, ids)
    check(both)
    if len(alone.token_slots) == len(both.token_slots):
        check(alone)
    else:
        with pytest.raises(ValueError, match="share a token"):
            alone.pack_mask(other)


def test_a_prefix_is_shared_whatever_the_padding_before_it():
    ids = torch.tensor([[0, 0, 5, 6, 7], [5, 0, 6, 8, 0]])
    packing = ks.pack(ks.padding(ids != 0, rows=True) & ks.causal(5), ids)
    assert packing.slot_tokens.tolist() == [[-1, -1, 0, 1, 2], [0, -1, 1, 3, -1]]


def test_equal_hashes_merge_nothing_by_themselves(monkeypatch):
    cells = torch.ones(6, 1, 7, 7, dtype=torch.bool).tril()
    for sequence, key in enumerate([1, 2, 1, 3, 2, 3]):
        cells[sequence, 0, 5:, key] = False
    monkeypatch.setattr(packing_module, "_hash", np.zeros_like)
    assert len(ks.pack(ks.Mask.from_dense(cells), np.zeros((6, 7), int)).token_slots) == 5 + 3 * 2


@pytest.mark.parametrize("trunk", [0, 2])
def test_rows_have_few_spans_when_every_slot_forks(trunk):
    ids = torch.where(torch.arange(64) < torch.arange(64)[:, None], trunk, 1)
    starts, _ = ks.pack(ks.causal(64), ids).mask.to_spans()
    assert starts.shape[2:] == (64 * 65 // 2 + 63, 2)


def test_holes_are_closed_without_listing_their_spans():
    keep = torch.arange(2**15) % 5 != 0
    packing = ks.pack(ks.padding(keep, rows=True))
    assert packing.mask.equal(ks.full(int(keep.sum())))


def test_the_gradient_of_a_shared_token_is_summed_in_float32():
    packing = ks.pack(ks.causal(1), [[3]] * 1024)
    y = torch.ones(1, 1, 2, dtype=torch.bfloat16, requires_grad=True)
    packing.scatter(y).sum().backward()
    assert y.grad.tolist() == [[[1024, 1024]]]


def test_a_packing_from_inference_mode_serves_training():
    with torch.inference_mode():
        packing = ks.pack(ks.valid_lengths([2, 1], 2, rows=True))
    x = torch.ones(2, 2, requires_grad=True)
    packing.scatter(packing.gather(x)).sum().backward()
    assert x.grad.tolist() == [[1, 1], [1, 0]]


def test_one_row_of_positions_serves_every_sequence():
    packing = ks.pack(ks.valid_lengths([3, 2], 3, rows=True))
    assert packing.gather(torch.arange(3)[None]).tolist() == [[0, 1, 2, 0, 1]]


def test_a_compiled_function_may_pack():
    @torch.compile(backend="eager")
    def doubled(ids):
        packing = ks.pack(ks.padding(ids != 0, rows=True) & ks.causal(3), ids)
        return packing.scatter(2 * packing.gather(ids))

    for ids in torch.tensor([[[1, 2, 3], [1, 2, 0]], [[1, 0, 0], [4, 5, 6]]]):
        assert torch.equal(doubled(ids), 2 * ids)


PADDED = ks.valid_lengths([3, 2], 3, rows=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ks.pack(torch.ones(2, 3)), TypeError, "ks.padding"),
        (lambda: ks.pack(ks.causal(2, 3)), ValueError, "q_len == kv_len"),
        (lambda: ks.pack(PADDED, [[1, 2, 3]]), ValueError, "every slot"),
        (lambda: ks.pack(PADDED, [[1, 2], [3, 4]]), ValueError, "every slot"),
        (lambda: ks.pack(PADDED, torch.zeros(2, 3, 0)), ValueError, "at least one"),
        (lambda: ks.pack(PADDED, torch.rand(2, 3, 4)), ValueError, "whole numbers"),
        (lambda: ks.pack(PADDED).gather(torch.ones(3, 2)), ValueError, r"\(2, 3, ...\)"),
        (lambda: ks.pack(PADDED).gather([[1] * 3] * 2), TypeError, "Pass a tensor"),
        (lambda: ks.pack(PADDED).scatter(torch.ones(2, 5)), ValueError, r"\(1, 5, ...\)"),
        (lambda: ks.pack(PADDED).pack_mask(ks.causal(4)), ValueError, "2 sequences of 3"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("rows", [False, True])
def test_holes_under_a_causal_mask_stay_linear_in_the_length(rows):
    def holes(length):
        keep = torch.arange(length) % torch.tensor([[5], [3]]) != 1
        return keep, ks.padding(keep, rows=rows) & ks.causal(length)

    keep, mask = holes(100)
    real = keep | (not rows)
    blocks = [cells[0][own][:, own] for cells, own in zip(mask.to_dense(), real, strict=True)]
    assert torch.equal(ks.pack(mask).mask.to_dense()[0, 0], torch.block_diag(*blocks))
    assert ks.pack(holes(2**16)[1]).mask.nbytes < 2**22


class PackedSum(torch.nn.Module):
    def forward(self, x, ids):
        packing = ks.pack(ks.padding(ids != 0, rows=True) & ks.causal(3), ids)
        own_key = packing.pack_mask(ks.window(3, left=0, right=0))
        return (packing.gather(x) * own_key.row_counts()[0]).sum()


def test_packing_works_under_grad_and_jvp():
    x, ids = torch.randn(2, 3), torch.tensor([[7, 8, 0], [7, 9, 1]])
    assert torch.func.grad(PackedSum())(x, ids).sum() == 4
    assert torch.func.jvp(lambda x: PackedSum()(x, ids + 0), (x,), (torch.ones(2, 3),))[1] == 4


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
@pytest.mark.parametrize(
    "tool",
    [
        lambda x, ids: torch.export.export(PackedSum(), (x, ids)),
        lambda x, ids: torch.vmap(PackedSum())(x[None], ids[None]),
        lambda x, ids: torch.jit.trace(lambda ids: ks.pack(ks.causal(3), ids).gather(x), ids),
    ],
)
def test_a_tool_that_would_keep_or_hide_the_ids_is_refused(tool):
    with pytest.raises(ValueError, match="Pack outside"):
        tool(torch.randn(2, 3), torch.tensor([[7, 8, 0], [7, 9, 1]]))
