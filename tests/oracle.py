"""Attention as its documentation defines it, in float64. It imports nothing from keyspan.

It is slow and obvious, and is meant for finite inputs: what NaN may reach is tested by its bits.
"""

import math

import numpy as np
import torch


def attention(
    q, k, v, mask=None, *, scale=None, bias=None, softcap=None, sinks=None, dropout=0.0,
    score_mod=None, return_lse=False, seed_device="cpu",
):  # fmt: skip
    """Take the arguments of `ks.attention`, with `mask` as a bool tensor or `None`.

    The tensors are on the CPU. Dropout's seed is drawn on `seed_device`, where the call ran.
    """
    batch, heads, q_len, dim = q.shape
    group = heads // max(k.shape[1], 1)
    q = q.double()
    k = k.double().repeat_interleave(group, 1)
    v = v.double().repeat_interleave(group, 1)

    scores = q @ k.mT * (dim**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    hidden = scores == -math.inf
    if mask is not None:
        hidden = hidden | ~mask
    if score_mod is not None:
        cells = torch.meshgrid(*[torch.arange(size) for size in scores.shape], indexing="ij")
        scores = score_mod(scores.masked_fill(hidden, 0), *cells).double()
        hidden = hidden | (scores == -math.inf)
    scores = scores.masked_fill(hidden, -math.inf)

    # A sink is one more key, whose value is zero.
    sink = torch.full((heads,), -math.inf) if sinks is None else sinks
    scores = torch.cat([scores, sink.double().view(heads, 1, 1).expand(batch, heads, q_len, 1)], 3)
    empty = (scores == -math.inf).all(3, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(3).masked_fill(empty, 0)[..., :-1]
    lse = scores.logsumexp(3).masked_fill(empty[..., 0], -math.inf)

    if dropout:
        weights = weights * dropout_factors(weights.shape, dropout, seed_device)
    return (weights @ v, lse) if return_lse else weights @ v


def dropout_factors(shape, rate, device):
    """Draw a seed as a call does, and return each weight's factor: 0 or `1 / (1 - rate)`."""
    seed = int(torch.randint(2**62, (), device=device))
    batch, head, row, key = np.indices(shape, np.uint32, sparse=True)
    low, high = np.uint32(seed % 2**32), np.uint32(seed >> 32)
    row_hash = _hash(_hash(_hash(low ^ (batch * np.uint32(shape[1]) + head)) ^ high) ^ row)
    draws = _hash(row_hash ^ _hash(key + np.uint32(1))) >> 1
    kept = torch.from_numpy(draws >= min(round(rate * 2**31), 2**31 - 1))
    return kept.double() * (1 / (1 - rate) if rate < 1 else 0)


def _hash(x):
    x = (x ^ (x >> 16)) * np.uint32(0x21F0AAAD)
    x = (x ^ (x >> 15)) * np.uint32(0x735A2D97)
    return x ^ (x >> 15)
