"""`record_weights`."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import keyspan as ks
from keyspan.nn import KVCache, MultiheadAttention, Rotary, record_weights
from tests.nn.models import (
    DIM,
    HEADS,
    KEEP,
    MEMORY_KEEP,
    close,
    decoder,
    gradients,
    masks,
    stirred,
    tokens,
)


@pytest.mark.parametrize("sequences", [[0], [0, 1, 2], [0, 3]], ids=["whole", "spans", "holes"])
def test_the_weights_are_those_of_torch(sequences):
    theirs = stirred(nn.MultiheadAttention(DIM, HEADS, batch_first=True))
    ours, keep = MultiheadAttention.from_torch(theirs), KEEP[sequences]
    x = tokens(keep)
    with record_weights(ours) as weights:
        ours(x.masked_fill(~keep[..., None], math.nan), mask=ks.padding(keep, rows=True))
    _, expected = theirs(x, x, x, ~keep, average_attn_weights=False)
    close(weights[""], expected * keep[:, None, :, None])
    assert not weights[""].requires_grad


def test_a_cached_step_records_its_rows_of_the_full_pass():
    model, cache = decoder(kv_heads=2, rotary=Rotary()), KVCache()
    x, memory = tokens(KEEP), tokens(MEMORY_KEEP)
    with record_weights(model) as whole:
        model(x, memory, **masks())
    model(x[:, :5], memory, cache=cache, **masks(KEEP[:, :5]))
    with record_weights(model) as step:
        rows = {name: mask[:, :, 5:] for name, mask in masks().items()}
        model(x[:, 5:], memory, cache=cache, **rows)
    assert list(whole) == [
        f"layers.{n}.{kind}_attn" for n in "01" for kind in ("self", "multihead")
    ]
    close(step, {name: weights[:, :, 5:] for name, weights in whole.items()})


def test_recording_changes_no_result_and_ends_with_its_block():
    model, x = decoder(dropout=0.3), tokens(KEEP)

    def run():
        torch.manual_seed(1)
        return checkpoint(model, x, mask=ks.padding(KEEP, rows=True), use_reentrant=False)

    with record_weights(model) as outer:
        with record_weights(model.layers[0]) as inner:
            out = run()
        assert inner["self_attn"] is outer["layers.0.self_attn"]
        inner.clear()
        run()
    close(outer["layers.0.self_attn"].sum(3), KEEP[:, None].expand(-1, HEADS, -1).float())
    outer.clear()
    expected = run()
    assert torch.equal(out, expected)
    close(gradients(out, x), gradients(expected, x))
    assert not outer
    assert not inner


def test_neither_a_recomputation_nor_a_copy_records():
    module, x = MultiheadAttention(DIM, HEADS), tokens(KEEP)
    with record_weights(module) as weights:
        outs = [checkpoint(module, y, use_reentrant=False) for y in (x, x[:, :3])]
        sum(out.sum() for out in outs).backward()
        twin = copy.deepcopy(module)
    assert weights[""].shape == (5, HEADS, 3, 3)
    assert not twin._recordings


def test_a_compiled_model_records():
    module, x = MultiheadAttention(DIM, HEADS), tokens(KEEP)
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    compiled(x)
    with record_weights(module) as weights:
        compiled(x)
    with record_weights(module) as expected:
        module(x)
    close(weights, expected)


def test_a_model_with_nothing_to_record_is_refused():
    with pytest.raises(ValueError, match="from_torch"), record_weights(nn.MultiheadAttention(4, 2)):
        pass


@pytest.mark.parametrize("scored", [False, True])
def test_a_checkpoint_that_was_recorded_has_the_same_gradients(scored):
    layer, x = ks.nn.DecoderLayer(8, 2, 16), torch.randn(2, 5, 8)
    slopes = torch.rand(2, requires_grad=True)
    options = {"mask": ks.valid_lengths([5, 3], 5, rows=True)}
    options["score_mod"] = ks.alibi(slopes, 5) if scored else None
    with record_weights(layer):
        out = checkpoint(layer, x, use_reentrant=False, **options)
    trained = [layer.self_attn.in_proj_weight, slopes][: 1 + scored]
    expected = torch.autograd.grad(layer(x, **options).sin().sum(), trained)
    torch.testing.assert_close(torch.autograd.grad(out.sin().sum(), trained), expected)


def test_recording_under_vmap_is_refused():
    module = MultiheadAttention(8, 2)
    with record_weights(module), pytest.raises(ValueError, match="out of vmap"):
        torch.vmap(module)(torch.randn(3, 1, 5, 8))
