import copy
import functools
import math
import pickle
import random

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import keyspan as ks
from keyspan.nn import DecoderLayer, Encoder, EncoderLayer, KVCache, MultiheadAttention, Rotary
from tests.masks import composed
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
    in_steps,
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
    mask = random_mask(3, length, length) & ks.causal(length)
    options = {"mask": mask, "memory_mask": random_mask(3, length, 5)}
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


@pytest.mark.parametrize("seed", range(60))
def test_a_causal_layer_refuses_a_mask_that_shows_the_future_on_purpose(seed):
    torch.manual_seed(seed)
    _, cells = composed(random.Random(seed), 2, 7, 7, seed % 2)
    if seed % 3 == 0:
        cells = (cells | cells.mT) & (torch.rand(7) < 0.7)
    seen = cells.any(2)
    among_seen = cells & seen[..., None]
    on_purpose = cells.triu(1).any() and not torch.equal(among_seen, among_seen.mT)
    layer, x = DecoderLayer(4, 2, 4), torch.randn(2, 7, 4)
    if on_purpose:
        with pytest.raises(ValueError, match="causal=False"):
            layer(x, mask=cells)
    else:
        assert torch.equal(layer(x, mask=cells), layer(x, mask=cells.tril()))


def test_a_prefix_is_refused_in_a_cached_chunk_too():
    model, x, cache = decoder(), tokens(KEEP), KVCache()
    model(x[:, :2], cache=cache)
    with pytest.raises(ValueError, match="causal=False"):
        model(x[:, 2:], mask=ks.prefix_lm(4, 5, 7), cache=cache)


class Wrapper(nn.Module):
    def __init__(self, layer, change):
        super().__init__()
        self.layer, self.change = layer, change

    def forward(self, x, memory=None, *, mask, memory_mask=None):
        assert isinstance(mask, ks.Mask)
        return self.layer(x, memory, mask=self.change(mask), memory_mask=memory_mask)


def window_like(mask):
    return ks.window(*mask.shape[2:], left=1, right=0)


@pytest.mark.parametrize("change", [lambda m: m & window_like(m), lambda m: window_like(m) & m])
@pytest.mark.parametrize("sequences", [[0], [0, 1, 2], [0, 3]], ids=["whole", "spans", "holes"])
def test_a_wrapper_narrows_the_mask_of_one_layer(sequences, change):
    model, keep = decoder(), KEEP[sequences]
    (first, second), x, memory = model.layers, tokens(keep), tokens(keep)
    padding = ks.padding(keep, rows=True)
    hidden = first(x, memory, mask=padding & window_like(padding))
    expected = model.norm(second(hidden, memory, mask=padding)) * keep[..., None]
    model.layers[0] = Wrapper(first, change)
    mask = None if keep.all() else padding
    close(model(x, memory, mask=mask), expected)
    close(in_steps(model, x, [3, 1, 3], memory, mask), expected)


@pytest.mark.parametrize("options", [{"mask": ks.padding(KEEP, rows=True)}, {"cache": KVCache()}])
def test_a_wrapper_cannot_drop_the_mask_of_gathered_or_cached_tokens(options):
    model = decoder()
    model.layers[1] = Wrapper(model.layers[1], lambda _: None)
    with pytest.raises(ValueError, match="mask & other"):
        model(tokens(KEEP), **options)


def test_a_wrapper_can_keep_its_mask_but_not_widen_the_batch():
    model, kept = decoder(depth=1), []
    model.layers[0] = Wrapper(model.layers[0], lambda mask: kept.append(mask) or mask)
    model(tokens(KEEP), mask=ks.valid_lengths(4, 7, rows=True))
    saved = pickle.loads(pickle.dumps(kept[0]))
    assert type(saved) is ks.Mask
    assert saved.equal(ks.valid_lengths(4, 7, rows=True) & ks.causal(7))
    with pytest.raises(ValueError, match="5 sequences"):
        kept[0] & ks.padding(KEEP[:3])


def test_a_causal_layer_cannot_hide_in_an_encoder():
    mixed = nn.Sequential(EncoderLayer(4, 1, 4), DecoderLayer(4, 1, 4))
    with pytest.raises(ValueError, match="both causal and other"):
        Encoder([mixed])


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


def test_padding_with_many_holes():
    keep = torch.arange(2**12) % 16 == 0
    layer, x = EncoderLayer(4, 1, 4), torch.randn(1, 2**12, 4)
    close(layer(x, mask=ks.padding(keep, rows=True))[:, keep], layer(x[:, keep]))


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
    cache.reorder([0, 0])
    outs.append(model(x[:2, :1], memory[:2], cache=cache))
    assert [(out.is_meta, len(out)) for out in outs] == [(True, 5), (True, 5), (True, 2)]
