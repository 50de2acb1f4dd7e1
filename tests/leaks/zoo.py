"""Small models with the mistakes that people make, and sound models that look as if they leak.

Each is a function from `(BATCH, LENGTH, DIM)` floats, with the mask that it is meant to obey.
"""

import math
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import keyspan as ks

BATCH, LENGTH, DIM = 3, 10, 32
LENGTHS = torch.tensor([10, 4, 7])
KEEP = torch.arange(LENGTH) < LENGTHS[:, None]
IDS = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 2, 2, 2]])

CAUSAL = ks.causal(LENGTH)
PADDED = ks.padding(KEEP)
LEFT_PADDED = ks.padding(KEEP.flip(1), rows=True) & CAUSAL
PACKED = ks.documents(IDS) & CAUSAL
WINDOW = ks.window(LENGTH, left=2, right=0)
FULL = ks.full(LENGTH)
PAST = CAUSAL.to_dense()


class Case(NamedTuple):
    build: object
    mask: ks.Mask
    patterns: list | None = None
    depth: int = 1


class Apply(nn.Module):
    """`function(x, *parts)` as a module that owns the parts."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def block(weigh):
    """Pre-norm residual attention in which `weigh` turns `(batch, 1, q, k)` scores to weights."""

    def forward(x, norm, qkv, out):
        q, k, v = qkv(norm(x))[:, None].chunk(3, -1)
        return x + out((weigh(q @ k.mT / math.sqrt(DIM)) @ v)[:, 0])

    return Apply(forward, nn.LayerNorm(DIM), nn.Linear(DIM, 3 * DIM), nn.Linear(DIM, DIM))


def masked(allowed, fill=-math.inf):
    return block(lambda s: s.masked_fill(~allowed, fill).softmax(-1))


def after(*layers, allowed=PAST):
    return nn.Sequential(masked(allowed), *layers)


def channels_first(layer):
    return Apply(lambda x, layer: x + layer(x.mT)[..., :LENGTH].mT, layer)


def experts(*, capacity=None, by_expert=False, dropout=0.0):
    """Top-2 routing, in which each expert runs on just its own tokens."""

    def forward(x, router, *networks):
        tokens = x.flatten(0, 1)
        shares, out = router(tokens).softmax(-1), torch.zeros_like(tokens)
        for e, network in enumerate(networks):
            chosen = (shares.topk(2).indices == e).any(1).nonzero()[:capacity, 0]
            chosen = shares[:, e].topk(8).indices if by_expert else chosen
            out.index_add_(0, chosen, (shares[chosen, e, None] * network(tokens[chosen])).to(out))
        return x + out.view_as(x)

    def network():
        layers = nn.Linear(DIM, 512), nn.GELU(), nn.Dropout(dropout), nn.Linear(512, DIM)
        return nn.Sequential(*layers)

    return Apply(forward, nn.Linear(DIM, 12), *(network() for _ in range(12)))


def torch_layer(call, **options):
    return Apply(call, nn.TransformerEncoderLayer(DIM, 2, 64, **{"batch_first": True, **options}))


def fft_convolution(size):
    def forward(x, weights):
        kernel = torch.fft.rfft(weights.weight.float(), size, 0)
        return torch.fft.irfft(torch.fft.rfft(x.float(), size, 1) * kernel, size, 1)[:, :LENGTH].to(
            x
        )

    return Apply(forward, nn.Embedding(LENGTH, DIM))


def keyspan_attention(mask, **options):
    def forward(x, qkv):
        return x + ks.attention(*qkv(x)[:, None].chunk(3, -1), mask, **options)[:, 0]

    return Apply(forward, nn.Linear(DIM, 3 * DIM))


def sdpa(**options):
    def forward(x, qkv):
        return x + F.scaled_dot_product_attention(*qkv(x)[:, None].chunk(3, -1), **options)[:, 0]

    return Apply(forward, nn.Linear(DIM, 3 * DIM))


def renormalised(weights):
    return weights / weights.sum(-1, keepdim=True)


def ban_a_token(x):
    return x.index_fill(-1, torch.tensor([0]), -1e9 if x.dtype != torch.float16 else -6e4)


class Cached(nn.Module):
    """Keys go through a preallocated buffer, as in a decoder built for generation."""

    def __init__(self, allowed):
        super().__init__()
        self.attention = masked(allowed)
        self.register_buffer("cache", torch.zeros(BATCH, LENGTH, DIM))

    def forward(self, x):
        self.cache[:, :LENGTH] = x
        return self.attention(self.cache)


FUTURE, STEP, PAD = ["the future"], ["one step ahead"], ["padding"]
DOCUMENT, SEQUENCE = ["another document"], ["another sequence"]
AHEAD = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(1)
KEYS = KEEP[:, None, None]

LEAKY = {
    "no causal mask": Case(lambda: block(lambda s: s.softmax(-1)), CAUSAL, FUTURE),
    "diagonal off by one": Case(lambda: masked(AHEAD), CAUSAL, STEP),
    "transposed mask": Case(lambda: masked(PAST.mT), CAUSAL, FUTURE),
    "inverted polarity": Case(lambda: masked(~PAST, -1e4), CAUSAL, FUTURE),
    "fill of zero": Case(lambda: masked(PAST, 0.0), CAUSAL, FUTURE),
    "fill of -1e-9": Case(lambda: masked(PAST, -1e-9), CAUSAL, FUTURE),
    "fill too mild": Case(lambda: masked(PAST, -4.0), CAUSAL, FUTURE),
    "0/1 mask added": Case(lambda: block(lambda s: (s + PAST).softmax(-1)), CAUSAL, FUTURE),
    "mask after softmax": Case(lambda: block(lambda s: s.softmax(-1) * PAST), CAUSAL, FUTURE),
    "softmax over queries": Case(
        lambda: block(lambda s: s.masked_fill(~PAST, -math.inf).softmax(-2)), CAUSAL, FUTURE
    ),
    "dropout on the masked scores": Case(
        lambda: block(lambda s: F.dropout(s.masked_fill(~PAST, -1e4), 0.2).softmax(-1)),
        CAUSAL,
        FUTURE,
    ),
    "softcap after the mask": Case(
        lambda: block(lambda s: (2 * s.masked_fill(~PAST, -math.inf).tanh()).softmax(-1)),
        CAUSAL,
        FUTURE,
    ),
    "one layer of three unmasked": Case(
        lambda: after(masked(AHEAD | True), masked(PAST)), CAUSAL, FUTURE
    ),
    "through a cache": Case(lambda: after(Cached(AHEAD)), CAUSAL, STEP),
    "behind a banned logit": Case(
        lambda: nn.Sequential(masked(AHEAD), Apply(ban_a_token)), CAUSAL, STEP
    ),
    "behind dropout": Case(lambda: after(masked(AHEAD), nn.Dropout(0.3)), CAUSAL, STEP),
    "padding ignored": Case(lambda: sdpa(), PADDED, PAD),
    "padding on the queries": Case(lambda: masked(KEYS.mT, -1e4), PADDED, PAD),
    "length off by one": Case(lambda: masked(KEYS | KEYS.roll(1, -1)), PADDED, PAD),
    "left padding with is_causal": Case(lambda: sdpa(is_causal=True), LEFT_PADDED, PAD),
    "packing with is_causal": Case(lambda: sdpa(is_causal=True), PACKED, DOCUMENT),
    "window dropped": Case(lambda: sdpa(is_causal=True), WINDOW, ["hidden keys"]),
    "window one too wide": Case(
        lambda: keyspan_attention(ks.window(LENGTH, left=3, right=0)), WINDOW, ["hidden keys"]
    ),
    "batch_first forgotten": Case(
        lambda: torch_layer(lambda x, layer: layer(x), batch_first=False), FULL, SEQUENCE
    ),
    "heads split by a view": Case(
        lambda: Apply(
            lambda x: (
                F.scaled_dot_product_attention(*[x.view(BATCH, 2, LENGTH, -1)] * 3, is_causal=True)
                .transpose(1, 2)
                .flatten(2)
            )
        ),
        CAUSAL,
        FUTURE,
    ),
    "centred convolution": Case(
        lambda: after(channels_first(nn.Conv1d(DIM, DIM, 3, padding=1))), CAUSAL, STEP
    ),
    "convolution over documents": Case(
        lambda: after(channels_first(nn.Conv1d(DIM, DIM, 3, padding=2)), allowed=PACKED.to_dense()),
        PACKED,
        DOCUMENT,
    ),
    "circular FFT": Case(lambda: fft_convolution(LENGTH), CAUSAL, FUTURE),
    "token shift by roll": Case(lambda: Apply(lambda x: x + x.roll(1, 1)), CAUSAL, FUTURE),
    "batch norm": Case(
        lambda: after(channels_first(nn.BatchNorm1d(DIM))), CAUSAL, FUTURE + SEQUENCE
    ),
    "group norm": Case(lambda: after(channels_first(nn.GroupNorm(4, DIM))), CAUSAL, FUTURE),
    "layer norm over the length": Case(lambda: after(nn.LayerNorm([LENGTH, DIM])), CAUSAL, FUTURE),
    "mean over padding": Case(lambda: Apply(lambda x: x + x.mean(1, keepdim=True)), PADDED, PAD),
    "maximum over padding": Case(lambda: Apply(lambda x: x + x.amax(1, keepdim=True)), PADDED, PAD),
    "detached statistic": Case(
        lambda: Apply(lambda x: x / x.detach().abs().amax((1, 2), keepdim=True)), CAUSAL, FUTURE
    ),
    "bidirectional GRU": Case(
        lambda: Apply(
            lambda x, gru: gru(x)[0], nn.GRU(DIM, DIM, batch_first=True, bidirectional=True)
        ),
        CAUSAL,
        FUTURE,
    ),
    "expert capacity": Case(lambda: after(experts(capacity=4)), CAUSAL),
    "expert-choice routing": Case(lambda: after(experts(by_expert=True)), CAUSAL),
}

SOUND = {
    "causal": Case(lambda: after(masked(PAST)), CAUSAL),
    "fill of -1e4": Case(lambda: masked(PAST, -1e4), CAUSAL),
    "maximum taken before the mask": Case(
        lambda: block(
            lambda s: (s - s.amax(-1, keepdim=True)).masked_fill(~PAST, -math.inf).softmax(-1)
        ),
        CAUSAL,
    ),
    "renormalised after the mask": Case(
        lambda: block(lambda s: renormalised(s.softmax(-1) * PAST)), CAUSAL
    ),
    "dropout": Case(lambda: after(nn.Dropout(0.5), sdpa(is_causal=True, dropout_p=0.3)), CAUSAL),
    "noise": Case(lambda: after(Apply(lambda x: x + torch.randn_like(x))), CAUSAL),
    "padding": Case(lambda: sdpa(attn_mask=KEYS), PADDED),
    "left padding, averaged rows": Case(lambda: masked(LEFT_PADDED.to_dense(), -1e4), LEFT_PADDED),
    "packing": Case(lambda: keyspan_attention(PACKED, dropout=0.2), PACKED),
    "three windows": Case(
        lambda: nn.Sequential(*(keyspan_attention(WINDOW) for _ in range(3))), WINDOW, depth=3
    ),
    "torch.nn in training": Case(
        lambda: torch_layer(lambda x, layer: layer(x, ~PAST[0, 0], ~KEEP)), CAUSAL & PADDED
    ),
    "torch.nn in evaluation": Case(
        lambda: torch_layer(lambda x, layer: layer(x, None, ~KEEP)).eval(), PADDED
    ),
    "causal convolution": Case(
        lambda: after(channels_first(nn.Conv1d(DIM, DIM, 3, padding=2))), CAUSAL
    ),
    "padded FFT": Case(lambda: fft_convolution(2 * LENGTH), CAUSAL),
    "suffix sums that cancel": Case(
        lambda: Apply(lambda x: x.sum(1, keepdim=True) - x.flip(1).cumsum(1).flip(1)), CAUSAL
    ),
    "LSTM": Case(
        lambda: Apply(lambda x, lstm: lstm(x)[0], nn.LSTM(DIM, DIM, batch_first=True)), CAUSAL
    ),
    "batch norm in evaluation": Case(
        lambda: after(channels_first(nn.BatchNorm1d(DIM))).eval(), CAUSAL
    ),
    "spectral norm": Case(
        lambda: after(nn.utils.parametrizations.spectral_norm(nn.Linear(DIM, DIM))), CAUSAL
    ),
    "a cache": Case(lambda: after(Cached(PAST), experts()), CAUSAL),
    "experts": Case(lambda: after(experts(), masked(PAST), experts()), CAUSAL),
    "experts with dropout": Case(
        lambda: after(experts(dropout=0.2), keyspan_attention(CAUSAL), nn.Dropout(0.1)), CAUSAL
    ),
    "experts inside torch.nn": Case(
        lambda: nn.Sequential(
            torch_layer(lambda x, layer: layer(x, ~PAST[0, 0])), experts(dropout=0.2)
        ),
        CAUSAL,
    ),
    "experts after keyspan.nn": Case(
        lambda: nn.Sequential(
            ks.nn.DecoderLayer(DIM, 2, 64, cross_attention=False, dropout=0.1), experts(dropout=0.2)
        ),
        CAUSAL,
    ),
    "experts before an LSTM": Case(
        lambda: nn.Sequential(experts(dropout=0.2), SOUND["LSTM"].build()), CAUSAL
    ),
    "a banned logit": Case(
        lambda: after(Apply(lambda x: F.pad(x, (1, 0), value=-math.inf))), CAUSAL
    ),
}
