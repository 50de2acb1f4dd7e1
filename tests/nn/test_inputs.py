import numpy as np
import pytest
import torch
from torch import nn

import keyspan as ks
from keyspan.nn import Decoder, DecoderLayer, Encoder, EncoderLayer, MultiheadAttention, Rotary
from tests.nn.models import KEEP, MEMORY_KEEP, decoder, tokens

X, MEMORY = torch.ones(5, 7, 16), torch.ones(5, 5, 16)


@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.numpy, torch.Tensor.tolist])
def test_bool_masks_and_positions_in_any_form(form):
    model, x, memory = decoder(rotary=Rotary()), tokens(KEEP), tokens(MEMORY_KEEP)
    cells = {"mask": form(KEEP[:, None, None]), "memory_mask": form(MEMORY_KEEP[:, None, None])}
    expected = model(x, memory, mask=ks.padding(KEEP), memory_mask=ks.padding(MEMORY_KEEP, 7))
    positions = form(torch.arange(7, dtype=torch.uint8))
    assert torch.equal(model(x, memory, positions=positions, **cells), expected)


def test_sizes_of_any_integer_type():
    layer = DecoderLayer(np.int8(16), np.uint8(4), torch.tensor(24), kv_heads=np.int64(2))
    assert layer(X, MEMORY).shape == X.shape


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": X[0]}, ValueError, r"x is \(7, 16\)\. Pass \(batch, length, 16\)"),
        ({"x": X[..., :8]}, ValueError, r"x is \(5, 7, 8\)"),
        ({"x": X.long()}, TypeError, "x is a tensor of torch.int64"),
        ({"x": X.numpy()}, TypeError, "x is a ndarray"),
        ({"x": X.double()}, TypeError, "x is torch.float64"),
        ({"memory": MEMORY[:1]}, ValueError, "memory has 1 sequences but x has 5"),
        ({"memory": ks.causal(7)}, TypeError, "memory is a Mask"),
        ({"mask": KEEP}, ValueError, r"(?s)mask is \(5, 7\).*ks\.padding\(~mask\)"),
        ({"mask": KEEP[:, None, None].float()}, TypeError, "mask is torch.float32"),
        ({"mask": "causal"}, TypeError, "mask is a str"),
        ({"mask": ks.causal(6)}, ValueError, r"mask is \(1, 1, 6, 6\) but .* \(5, 4, 7, 7\)"),
        ({"mask": ks.padding(KEEP[:2])}, ValueError, "but the scores are"),
        ({"memory_mask": ks.full(7, 5)}, ValueError, "memory_mask is given but memory is None"),
        ({"memory": MEMORY, "memory_mask": ks.full(5)}, ValueError, "memory_mask is .* the scores"),
        ({"positions": [0, 1]}, ValueError, r"positions has shape \(1, 2\)"),
        ({"positions": [0.5] * 7}, ValueError, "positions holds 0.5"),
    ],
)
def test_a_call_that_could_be_misread_is_refused(options, error, message):
    model = decoder(rotary=Rotary())
    for module in (model, model.layers[0]):
        with pytest.raises(error, match=message):
            module(**{"x": X} | options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: decoder(cross_attention=False)(X, MEMORY), ValueError, "no cross-attention"),
        (lambda: decoder()(X, positions=range(7)), ValueError, "positions is given"),
        (lambda: MultiheadAttention(16, 4, rotary=Rotary())(X, X), ValueError, "self-attention"),
        (lambda: MultiheadAttention(16, 4, memory_dim=3)(X), ValueError, "memory is None"),
        (lambda: MultiheadAttention(16, 3), ValueError, "dim is 16 and heads is 3"),
        (lambda: MultiheadAttention(16, 0), ValueError, "heads is 0"),
        (lambda: decoder(kv_heads=3), ValueError, "kv_heads is 3"),
        (lambda: decoder(dropout=1.5), ValueError, "dropout is 1.5"),
        (lambda: decoder(dropout=True), TypeError, "dropout is True"),
        (lambda: decoder(eps=-1.0), ValueError, "eps is -1.0"),
        (lambda: decoder(rotary=True), TypeError, "rotary is True"),
        (lambda: decoder(rotary=Rotary), TypeError, "rotary is <class"),
        (lambda: decoder(activation="swish"), ValueError, "activation is 'swish'"),
        (lambda: decoder(activation=nn.GELU), TypeError, "activation is <class"),
        (lambda: Rotary(0), ValueError, "base is 0"),
        (lambda: Encoder([]), ValueError, "layers is empty"),
        (lambda: Encoder(EncoderLayer(4, 1, 4), 6), TypeError, "layers is a EncoderLayer"),
        (lambda: Encoder([EncoderLayer(4, 1, 4)], 6), TypeError, "norm is 6"),
        (lambda: Encoder(decoder().layers), TypeError, "layers holds a DecoderLayer"),
        (lambda: Decoder([nn.TransformerDecoderLayer(4, 1)]), TypeError, "from_torch"),
        (lambda: Decoder(decoder().layers + decoder(causal=False).layers), ValueError, "causal"),
    ],
)
def test_a_module_that_could_not_work_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
