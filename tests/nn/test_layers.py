import copy
import functools
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import keyspan as ks
from keyspan.nn import DecoderLayer, Encoder, EncoderLayer, KVCache, MultiheadAttention, Rotary
from tests.nn.models import (
    DIM,
    HEADS,
    HIDDEN,
    KEEP,
    MEMORY_KEEP,
    close,
    decoder,
    dense_decoder,
    gradients,
    masks,
    random_mask,
    stirred,
    tokens,
)

SEEN_MEMORY = MEMORY_KEEP & KEEP.any(1, keepdim=True)


@pytest.mark.parametrize("seed", range(40))
def test_any_masks_give_the_dense_definition(seed):
    torch.manual_seed(seed)
    model = decoder(kv_heads=(1, 2, 4)[seed % 3], rotary=Rotary() if seed % 2 else None)
    length = 70 if seed < 4 else 7
    x, memory = tokens(torch.ones(3, length)), tokens(torch.ones(3, 5))
    options = {"mask": random_mask(3, length, length), "memory_mask": random_mask(3, length, 5)}
    out, expected = model(x, memory, **options), dense_decoder(model, x, memory, **options)
    close(out, expected)
    close(gradients(out, model, x, memory), gradients(expected, model, x, memory))


@pytest.mark.parametrize("fill", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("sequences", [[0, 1, 2, 4], [0, 1, 2, 3, 4]], ids=["spans", "holes"])
@pytest.mark.parametrize("norm_first", [False, True])
def test_padding_and_unseen_memory_change_no_bit(norm_first, sequences, fill):
    keep, seen = KEEP[sequences].repeat(3, 1), SEEN_MEMORY[sequences].repeat(3, 1)
    options = masks(keep, MEMORY_KEEP[sequences].repeat(3, 1))
    model, results = decoder(norm_first=norm_first), []
    for value in (0.0, fill):
        torch.manual_seed(1)
        x, memory = tokens(keep, value), tokens(seen, value)
        out = model(x, memory, **options)
        results.append((out, *gradients(out, x, memory, model)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    out, d_x, d_memory, *_ = results[1]
    assert not any(y.any() for y in (out[~keep], d_x[~keep], d_memory[~seen]))


def test_a_nan_gradient_at_padding_reaches_nothing():
    model, x = decoder(cross_attention=False), tokens(KEEP)
    out = model(x, mask=ks.padding(KEEP, rows=True))
    out.backward(tokens(KEEP, math.nan).detach())
    assert all(p.grad.isfinite().all() for p in (x, *model.parameters()))


def test_left_padding_needs_no_rows_flag_in_a_decoder():
    model, keep = decoder(), KEEP[2:3]
    x = tokens(keep, math.nan)
    out = model(x, mask=ks.padding(keep))
    close(out[:, 3:], model(x[:, 3:]))
    assert not out[:, :3].any()


def test_a_visible_nan_is_not_covered_up():
    x = tokens(KEEP[:1]).detach()
    x[0, 4, 0] = math.nan
    assert decoder()(x).isnan().all(2).tolist() == [[False] * 4 + [True] * 3]


def test_cross_attention_alone_ignores_queries_and_memory_that_take_no_part():
    module = stirred(MultiheadAttention(DIM, HEADS))
    x, memory = tokens(KEEP, math.nan), tokens(SEEN_MEMORY, math.nan)
    out = module(x, memory, mask=ks.documents(MEMORY_KEEP.int(), query_ids=KEEP.int(), pad=0))
    assert all(g.isfinite().all() for g in gradients(out, module, x, memory))
    close(out[~KEEP], module.out_proj.bias.expand(int((~KEEP).sum()), DIM))


@pytest.mark.parametrize("training", [True, False])
def test_the_future_is_hidden_under_a_padding_mask_alone(training):
    model, x = decoder().train(training), tokens(KEEP)
    (d_x,) = gradients(model(x, mask=ks.padding(KEEP))[:, :4], x)
    assert d_x[0, :4].all()
    assert not d_x[:, 4:].any()


def test_every_mode_gives_the_same_bits():
    model, x, memory = decoder(), tokens(KEEP), tokens(MEMORY_KEEP)
    expected = model(x, memory, **masks())
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            assert torch.equal(model.eval()(x, memory, **masks()), expected)


def test_the_work_is_that_of_the_real_tokens():
    model = decoder(depth=3)
    with FlopCounterMode(display=False) as counter:
        model(tokens(KEEP), tokens(MEMORY_KEEP), **masks())
    per_token, per_memory = 6 * DIM * DIM + 2 * DIM * HIDDEN, 2 * DIM * DIM
    counts = counter.get_flop_counts()["Global"]
    assert counts[torch.ops.aten.addmm] == 3 * 2 * (
        KEEP.sum() * per_token + SEEN_MEMORY.sum() * per_memory
    )


def test_a_stack_gathers_once_and_every_part_gets_real_tokens():
    def gathers(depth):
        model, shapes = Encoder(EncoderLayer(DIM, HEADS, HIDDEN) for _ in range(depth)), []
        for module in model.layers.modules():
            module.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))
        with torch.profiler.profile() as profile:
            model(tokens(KEEP[:3]), mask=ks.padding(KEEP[:3], rows=True))
        assert shapes == [(1, 14)] * 10 * depth
        return sum(event.name.startswith("aten::index") for event in profile.events())

    assert gathers(1) == gathers(3) > 0


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("shape", [(2, 7), (2, 0), (0, 7)])
def test_with_no_real_token_every_parameter_gets_a_zero_gradient(shape, cached):
    model, keep = decoder(rotary=Rotary(), dropout=0.5), torch.zeros(shape, dtype=torch.bool)
    x, memory = tokens(keep, math.nan), tokens(KEEP[: len(keep)] & False, math.nan)
    out = model(x, memory, mask=ks.padding(keep, rows=True), cache=KVCache() if cached else None)
    assert out.shape == x.shape
    assert not any(y.any() for y in (out, *gradients(out, model, x, memory)))


def test_no_memory_skips_cross_attention():
    layer, x = stirred(DecoderLayer(DIM, HEADS, HIDDEN)), tokens(KEEP)
    bare = DecoderLayer(DIM, HEADS, HIDDEN, cross_attention=False)
    weights = {k.replace("norm3", "norm2"): v for k, v in layer.state_dict().items()}
    bare.load_state_dict({k: v for k, v in weights.items() if "multihead_attn" not in k})
    assert torch.equal(layer(x), bare(x))


def test_layers_stacked_by_hand_equal_their_stack():
    model, x, memory = decoder(), tokens(KEEP, math.nan), tokens(MEMORY_KEEP)
    out = x
    for layer in model.layers:
        out = layer(out, memory, **masks())
    close(model.norm(out)[KEEP], model(x, memory, **masks())[KEEP])


def test_strided_inputs_give_the_same_result():
    model, x = decoder(), torch.randn(7, 5, 2 * DIM).transpose(0, 1)[..., ::2]
    for options in ({}, masks(KEEP, KEEP)):
        close(model(x, x, **options), model(x.contiguous(), x.contiguous(), **options))


def test_the_saved_names_and_shapes_stay():
    def shapes(module):
        return {name: tuple(value.shape) for name, value in module.state_dict().items()}

    assert shapes(MultiheadAttention(8, 4, kv_heads=1, rotary=Rotary())) == {
        "in_proj_weight": (12, 8),
        "in_proj_bias": (12,),
        "out_proj.weight": (8, 8),
        "out_proj.bias": (8,),
    }
    assert shapes(MultiheadAttention(8, 4, kv_heads=2, memory_dim=3, bias=False)) == {
        "q_proj_weight": (8, 8),
        "k_proj_weight": (4, 3),
        "v_proj_weight": (4, 3),
        "out_proj.weight": (8, 8),
    }


def test_a_model_survives_pickle_and_deepcopy():
    model, x = decoder(rotary=Rotary(), activation="silu"), tokens(KEEP)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), model(x))


def test_a_model_built_on_meta_can_be_initialised_later():
    with torch.device("meta"):
        layer = EncoderLayer(DIM, HEADS, HIDDEN)
    for parameter in layer.to_empty(device="cpu").parameters():
        nn.init.constant_(parameter, math.nan)
    for module in layer.modules():
        if list(module.parameters(recurse=False)):
            module.reset_parameters()
    assert layer(tokens(KEEP)).isfinite().all()


def test_padding_with_many_holes_is_never_listed_row_by_row():
    keep = torch.arange(2**12) % 16 == 0
    layer, x = EncoderLayer(4, 1, 4), torch.randn(1, 2**12, 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(ks.Mask, "to_spans")
        out = layer(x, mask=ks.padding(keep, rows=True))
    close(out[:, keep], layer(x[:, keep]))


def test_the_leak_check_passes_a_decoder_and_catches_one_that_is_not_causal():
    x, memory = tokens(KEEP).detach(), tokens(MEMORY_KEEP).detach()
    allowed = ks.padding(KEEP, rows=True) & ks.causal(7)
    for causal in (True, False):
        model = functools.partial(decoder(causal=causal), memory=memory, **masks())
        assert ks.check_leaks(model, x, allowed, depth=2).ok == causal


def test_tokens_on_another_device_than_the_masks():
    model, cache = decoder(rotary=Rotary(), dropout=0.1).to("meta"), KVCache()
    x, memory = tokens(KEEP).to("meta"), tokens(MEMORY_KEEP).to("meta")
    outs = [model(x, memory, positions=KEEP.cumsum(1), cache=c, **masks()) for c in (None, cache)]
    cache.reorder([1, 0])
    outs.append(model(x[:2, :1], memory[:2], cache=cache))
    assert [(out.is_meta, len(out)) for out in outs] == [(True, 5), (True, 5), (True, 2)]
