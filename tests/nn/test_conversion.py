import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import keyspan as ks
from keyspan.nn import Decoder, DecoderLayer, Encoder, EncoderLayer, MultiheadAttention
from tests.nn.models import (
    DIM,
    HEADS,
    HIDDEN,
    KEEP,
    MEMORY_KEEP,
    close,
    gradients,
    masks,
    stirred,
    tokens,
)

FUTURE = torch.ones(7, 7, dtype=torch.bool).triu(1)
OPTIONS = [
    {},
    {"norm_first": True},
    {"activation": "gelu", "layer_norm_eps": 0.1},
    {"activation": torch.tanh, "bias": False},
    {"activation": nn.PReLU(), "norm_first": True},
]


def torch_layer(kind=nn.TransformerEncoderLayer, **options):
    return stirred(kind(DIM, HEADS, HIDDEN, **{"dropout": 0.0, "batch_first": True} | options))


def torch_encoder(**options):
    return stirred(nn.TransformerEncoder(torch_layer(**options), 2, nn.LayerNorm(DIM), False))


def same(ours, theirs, out, expected, *inputs):
    """The same keys, and the same outputs and gradients on real tokens."""
    assert list(ours.state_dict()) == list(theirs.state_dict())
    close(out[KEEP], expected[KEEP])
    close(gradients(out[KEEP], ours, *inputs), gradients(expected[KEEP], theirs, *inputs))
    assert not out[~KEEP].any()


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("kind", "build"), [(EncoderLayer, torch_layer), (Encoder, torch_encoder)])
def test_encoders(kind, build, options):
    theirs, x = build(**options), tokens(KEEP)
    ours = kind.from_torch(theirs)
    same(ours, theirs, ours(x, mask=ks.padding(KEEP, rows=True)), theirs(x, None, ~KEEP), x)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("kind", "build"), [(DecoderLayer, torch_layer), (Decoder, torch_encoder)])
def test_an_encoder_as_a_gpt(kind, build, options):
    theirs, x = build(**options), tokens(KEEP)
    ours = kind.from_torch(theirs)
    same(ours, theirs, ours(x, mask=ks.padding(KEEP, rows=True)), theirs(x, FUTURE, ~KEEP), x)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("kind", [DecoderLayer, Decoder])
def test_decoders(kind, causal, options):
    theirs = torch_layer(nn.TransformerDecoderLayer, **options)
    if kind is Decoder:
        theirs = nn.TransformerDecoder(theirs, 0, nn.RMSNorm(DIM))
        theirs.layers += [torch_layer(nn.TransformerDecoderLayer, **options) for _ in range(2)]
    ours, x, memory = kind.from_torch(theirs, causal=causal), tokens(KEEP), tokens(MEMORY_KEEP)
    expected = theirs(x, memory, FUTURE if causal else None, None, ~KEEP, ~MEMORY_KEEP)
    same(ours, theirs, ours(x, memory, **masks()), expected, x, memory)


def test_the_activation_is_the_one_that_torch_really_applies():
    # Cloning a decoder layer hides an activation module behind relu.
    theirs = nn.TransformerDecoder(torch_layer(nn.TransformerDecoderLayer, activation=nn.Tanh()), 2)
    x = tokens(KEEP)
    close(Decoder.from_torch(theirs)(x, x), theirs(x, x, FUTURE))


@pytest.mark.parametrize("bias", [True, False])
def test_self_attention(bias):
    theirs = stirred(nn.MultiheadAttention(DIM, HEADS, bias=bias, batch_first=True))
    ours, x = MultiheadAttention.from_torch(theirs), tokens(KEEP)
    expected = theirs(x, x, x, ~KEEP, need_weights=False)[0]
    same(ours, theirs, ours(x, mask=ks.padding(KEEP, rows=True)), expected, x)


@pytest.mark.parametrize("width", [DIM, 6])
def test_cross_attention_from_a_module_that_is_not_batch_first(width):
    theirs = stirred(nn.MultiheadAttention(DIM, HEADS, kdim=width, vdim=width))
    ours = MultiheadAttention.from_torch(theirs, batch_first=True)
    x, memory = tokens(KEEP), torch.randn(5, 5, width)
    inputs = (y.transpose(0, 1) for y in (x, memory, memory))
    expected = theirs(*inputs, ~MEMORY_KEEP, need_weights=False)[0].transpose(0, 1)
    out = ours(x, memory, mask=ks.padding(MEMORY_KEEP, 7))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    close(out, expected)
    close(gradients(out, ours, x), gradients(expected, theirs, x))


@pytest.mark.parametrize("kind", [MultiheadAttention, EncoderLayer, DecoderLayer, Encoder, Decoder])
def test_a_length_first_module_is_refused_unless_the_caller_says_batch_first(kind):
    stack = torch_encoder(batch_first=False)
    layer, x = stack.layers[0], tokens(KEEP)
    theirs = {MultiheadAttention: layer.self_attn, Encoder: stack, Decoder: stack}.get(kind, layer)
    with pytest.raises(ValueError, match="batch_first=True"):
        kind.from_torch(theirs)
    assert kind.from_torch(theirs, batch_first=True)(x).shape == x.shape


def test_a_torch_state_dict_loads_into_modules_built_with_defaults():
    theirs = stirred(nn.Transformer(DIM, HEADS, 1, 2, HIDDEN, 0.0, batch_first=True))
    ours = nn.Module()
    ours.encoder = Encoder([EncoderLayer(DIM, HEADS, HIDDEN)], nn.LayerNorm(DIM))
    ours.decoder = Decoder([DecoderLayer(DIM, HEADS, HIDDEN) for _ in range(2)], nn.LayerNorm(DIM))
    ours.load_state_dict(theirs.state_dict())
    source, x = tokens(MEMORY_KEEP), tokens(KEEP)
    close(ours.decoder(x, ours.encoder(source)), theirs(source, x, tgt_mask=FUTURE))


def test_a_seed_gives_the_initial_weights_of_torch():
    torch.manual_seed(3)
    theirs = nn.TransformerDecoderLayer(DIM, HEADS, HIDDEN)
    torch.manual_seed(3)
    close(DecoderLayer(DIM, HEADS, HIDDEN).state_dict(), theirs.state_dict())


def test_settings_carry_over_and_nothing_is_shared_or_drawn():
    theirs = torch_encoder(dropout=0.25).double().eval()
    first, second = theirs.layers
    first.dropout2.p, second.linear1.weight = 0.5, first.linear1.weight
    first.self_attn.in_proj_weight.requires_grad_(False)
    state = torch.get_rng_state()
    ours = Encoder.from_torch(theirs)
    first, second = ours.layers
    assert torch.equal(state, torch.get_rng_state())
    assert (first.self_attn.dropout, first.dropout.p, first.dropout2.p) == (0.25, 0.25, 0.5)
    assert second.linear1.weight is first.linear1.weight
    assert not first.self_attn.in_proj_weight.requires_grad
    assert not any(module.training for module in ours.modules())
    assert not {p.data_ptr() for p in ours.parameters()} & {
        p.data_ptr() for p in theirs.parameters()
    }
    x = tokens(KEEP).double()
    torch.testing.assert_close(ours(x), theirs(x), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("option", [{"add_bias_kv": True}, {"add_zero_attn": True}, {"kdim": 4}])
def test_what_cannot_be_matched_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        MultiheadAttention.from_torch(nn.MultiheadAttention(DIM, HEADS, batch_first=True, **option))


def test_modules_that_compute_something_else_are_refused():
    class Gated(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return super()._ff_block(x) * x

    with pytest.raises(TypeError, match="Gated with its own _ff_block"):
        EncoderLayer.from_torch(torch_layer(Gated))
    with pytest.raises(TypeError, match=r"Pass a torch\.nn\.TransformerEncoderLayer"):
        EncoderLayer.from_torch(torch_layer(nn.TransformerDecoderLayer))
    normed = nn.MultiheadAttention(DIM, HEADS, batch_first=True)
    nn.utils.parametrizations.weight_norm(normed, "in_proj_weight")
    with pytest.raises(ValueError, match="in_proj_weight"):
        MultiheadAttention.from_torch(normed)


@pytest.mark.parametrize("name", ["", "layers.0", "layers.1.self_attn"])
def test_hooks_and_patches_that_would_be_lost_are_refused(name):
    theirs = torch_encoder()
    part = theirs.get_submodule(name)
    with part.register_forward_hook(lambda *_: None), pytest.raises(ValueError, match="hooks"):
        Encoder.from_torch(theirs)
    part.forward = lambda x, *_, **__: x
    with pytest.raises(TypeError, match="its own forward"):
        Encoder.from_torch(theirs)


def test_pruned_and_hooked_parts_are_copied():
    theirs, x = torch_layer(), tokens(KEEP)
    prune.l1_unstructured(theirs.linear1, "weight", 0.5)
    theirs.dropout1.register_forward_hook(lambda module, inputs, out: 2 * out)
    ours = EncoderLayer.from_torch(theirs)
    same(ours, theirs, ours(x, mask=ks.padding(KEEP, rows=True)), theirs(x, None, ~KEEP), x)
