"""Small models and batches, and a dense definition of the decoder that shares no code with it."""

import torch
from torch import nn

import keyspan as ks
from keyspan.nn import Decoder, DecoderLayer

DIM, HEADS, HIDDEN = 16, 4, 24

# Whole, padded on the right, on the left, with holes, and wholly.
KEEP = torch.tensor(
    [
        [1, 1, 1, 1, 1, 1, 1],
        [1, 1, 1, 0, 0, 0, 0],
        [0, 0, 0, 1, 1, 1, 1],
        [1, 0, 1, 0, 1, 1, 0],
        [0, 0, 0, 0, 0, 0, 0],
    ]
).bool()
MEMORY_KEEP = torch.arange(5) < torch.tensor([5, 2, 0, 4, 3])[:, None]


def close(a, b):
    torch.testing.assert_close(a, b, rtol=2e-5, atol=2e-5)


def stirred(module):
    """With no bias left at 0, no norm at 1, and no two layers alike."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return module


def decoder(depth=2, **options):
    layers = [DecoderLayer(DIM, HEADS, HIDDEN, **options) for _ in range(depth)]
    return stirred(Decoder(layers, nn.LayerNorm(DIM)))


def tokens(keep, fill=None):
    x = torch.randn(*keep.shape, DIM)
    return (x if fill is None else x.masked_fill(~keep[..., None], fill)).requires_grad_()


def masks(keep=KEEP, memory_keep=MEMORY_KEEP):
    return {
        "mask": ks.padding(keep, rows=True),
        "memory_mask": ks.padding(memory_keep, keep.shape[1]),
    }


def gradients(out, *sources):
    """Of a fixed random sum of `out`, for each tensor and each module's parameters by name."""
    leaves = []
    for source in sources:
        named = dict(source.named_parameters()) if isinstance(source, nn.Module) else {"": source}
        leaves += [named[name] for name in sorted(named)]
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
    return torch.autograd.grad(out, leaves, d_out)


def in_steps(model, x, sizes, memory=None, mask=None, memory_mask=None, cache=None, positions=None):
    """Feed `x` through a cache in chunks of `sizes`, with slices of the full pass's masks."""
    cache, outs = cache or ks.nn.KVCache(), []
    for size in sizes:
        rows = slice(cache.length, cache.length + size)
        options = {"mask": None if mask is None else mask[:, :, rows, : rows.stop]}
        if memory_mask is not None:
            options["memory_mask"] = memory_mask[:, :, rows]
        if positions is not None:
            options["positions"] = positions[:, rows]
        outs.append(model(x[:, rows], memory, cache=cache, **options))
    return torch.cat(outs, 1)


def dense_attention(module, x, memory, allowed):
    size, sizes = DIM // HEADS, [DIM, module.kv_dim, module.kv_dim]
    weights, biases = module.in_proj_weight.split(sizes), module.in_proj_bias.split(sizes)
    q, k, v = (
        (y @ w.T + b).unflatten(2, (-1, size)).transpose(1, 2)
        for y, w, b in zip((x, memory, memory), weights, biases, strict=True)
    )
    if module.rotary is not None:
        angles = torch.arange(x.shape[1])[:, None] * 1e4 ** (-torch.arange(0, size, 2) / size)
        turned = (torch.complex(*y.chunk(2, 3)) * (1j * angles).exp() for y in (q, k))
        q, k = (torch.cat([y.real, y.imag], 3) for y in turned)
    k, v = (y.repeat_interleave(HEADS // module.kv_heads, 1) for y in (k, v))
    scores = (q @ k.mT / size**0.5).masked_fill(~allowed, -1e30)
    return module.out_proj(((scores.softmax(3) * allowed) @ v).transpose(1, 2).flatten(2))


def dense_decoder(model, x, memory, mask, memory_mask):
    """A post-norm `decoder()`, computed on every slot."""
    allowed = mask.to_dense().tril()
    for layer in model.layers:
        x = layer.norm1(x + dense_attention(layer.self_attn, x, x, allowed))
        x = layer.norm2(
            x + dense_attention(layer.multihead_attn, x, memory, memory_mask.to_dense())
        )
        x = layer.norm3(x + layer.linear2(layer.linear1(x).relu()))
    return model.norm(x) * (allowed.any(3) | allowed.any(2)).any(1)[..., None]


def random_mask(batch, q_len, kv_len):
    """Of any pattern or of one span a row, with empty rows and unseen keys, perhaps broadcast."""
    shape = (batch if torch.rand(()) < 0.8 else 1, HEADS if torch.rand(()) < 0.3 else 1, q_len)
    if torch.rand(()) < 0.5:
        return ks.Mask.from_dense(torch.rand(*shape, kv_len) < 0.4 * torch.rand(()))
    starts = torch.randint(kv_len + 1, (*shape, 1))
    ends = (starts + torch.randint(-2, 4, starts.shape)).clamp(0, kv_len)
    return ks.Mask.from_spans(starts, ends, kv_len)
