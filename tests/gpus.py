"""Stand-ins that let CPU tensors take the paths of a GPU."""

import contextlib
import itertools
import math
from unittest import mock

import torch

from keyspan.backends import devices

HALVES = (torch.float16, torch.bfloat16)


@contextlib.contextmanager
def pretend(platform, flash=True):
    """Have keyspan take the CPU for a `"cuda"`, `"rocm"` or `"mps"` device.

    `flash=False` is an NVIDIA GPU without FlashAttention: one before Ampere, or under Windows.
    """

    def this_platform(device):  # not a Mock, which torch.compile could not follow
        return platform

    def can_use_flash(call):
        q, v = call.query, call.value
        return flash and q.dtype in HALVES and q.shape[3] == v.shape[3] <= 256

    with (
        mock.patch.object(devices, "platform", this_platform),
        mock.patch.object(torch.backends.cuda, "can_use_flash_attention", can_use_flash),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=False),
    ):
        yield


def assert_aligned(*tensors):
    """CUDA's fused kernels load 16 bytes at a time."""
    for x in tensors:
        assert x.stride(-1) == 1
        for step in (x.storage_offset(), x.shape[-1], *x.stride()[:-1]):
            assert step * x.itemsize % 16 == 0, (x.shape, x.stride(), x.storage_offset())


def _pieces(q, k, v, cu_q, cu_k, max_q, max_k, is_causal, left, right, scale):
    """Reject what the CUDA kernel rejects or gets wrong. Yield each piece's slices and weights."""
    assert q.dtype in HALVES
    assert q.dtype == k.dtype == v.dtype
    assert k.shape == v.shape
    assert q.shape[2] == k.shape[2] <= 256
    assert q.shape[1] % k.shape[1] == 0
    assert_aligned(q, k, v)
    assert scale > 0
    assert 2 <= len(cu_q) == len(cu_k) <= 2**16
    for cu, most, tokens in ((cu_q, max_q, len(q)), (cu_k, max_k, len(k))):
        assert cu.dtype == torch.int32
        assert cu.is_contiguous()
        assert (cu[0], cu[-1]) == (0, tokens), "tokens outside all pieces are left unwritten"
        assert 0 < cu.diff().min() <= cu.diff().max() <= most

    right = 0 if is_causal else right
    left, right = [-1 if limit >= max_k else limit for limit in (left, right)]
    if max(left, right) >= 0:
        left, right = [max_k if limit < 0 else limit for limit in (left, right)]
    for rows, keys in zip(*(itertools.pairwise(cu.tolist()) for cu in (cu_q, cu_k)), strict=True):
        rows, keys = slice(*rows), slice(*keys)
        scores = _heads_first(q[rows], q) @ _heads_first(k[keys], q).mT * scale
        m, n = scores.shape[1:]
        ahead = torch.arange(n) - (torch.arange(m)[:, None] + n - m)
        if left >= 0:
            scores = scores.masked_fill((ahead < -left) | (ahead > right), -math.inf)
        yield rows, keys, scores


def _heads_first(x, q):
    return x.float().transpose(0, 1).repeat_interleave(q.shape[1] // x.shape[1], 0)


def _flash_forward(
    q, k, v, cu_q, cu_k, max_q, max_k, dropout, is_causal, debug, *, scale=None,
    window_size_left=-1, window_size_right=-1, **unused,
):  # fmt: skip
    assert not dropout
    assert all(value is None for value in unused.values())
    out, lse = torch.empty_like(q), torch.empty(q.shape[1], len(q))
    options = cu_q, cu_k, max_q, max_k, is_causal, window_size_left, window_size_right, scale
    for rows, keys, scores in _pieces(q, k, v, *options):
        weights = scores.softmax(-1).to(q.dtype).float()
        out[rows] = (weights @ _heads_first(v[keys], q)).transpose(0, 1)
        lse[:, rows] = scores.logsumexp(-1)
    return out, lse, torch.zeros(2, dtype=torch.uint64), torch.empty(()), torch.empty(0)


def _flash_backward(
    d_out, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, is_causal, rng, unused, *,
    scale=None, window_size_left=-1, window_size_right=-1,
):  # fmt: skip
    d_q, d_k, d_v = map(torch.empty_like, (q, k, v))
    options = cu_q, cu_k, max_q, max_k, is_causal, window_size_left, window_size_right, scale

    def per_key_head(x):
        return x.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)

    for rows, keys, scores in _pieces(q, k, v, *options):
        p = torch.exp(scores - lse[:, rows, None])
        flowing = _heads_first(d_out[rows], q)
        delta = (flowing * _heads_first(out[rows], q)).sum(-1, keepdim=True)
        d_scores = p * (flowing @ _heads_first(v[keys], q).mT - delta) * scale
        d_q[rows] = (d_scores @ _heads_first(k[keys], q)).transpose(0, 1)
        d_k[keys] = per_key_head(d_scores.mT @ _heads_first(q[rows], q))
        d_v[keys] = per_key_head(p.mT @ flowing)
    return d_q, d_k, d_v


# PyTorch has no CPU kernels for these two, so its own `varlen_attn` and its autograd run on ours.
# Their dense products spread NaN through a whole piece, which is the worst that a tile can do.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_flash_attention_forward", _flash_forward, "CPU")
_library.impl("_flash_attention_backward", _flash_backward, "CPU")
