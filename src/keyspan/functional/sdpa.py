"""PyTorch's `scaled_dot_product_attention`, with its conventions, on keyspan's kernels."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from keyspan.functional import checks
from keyspan.functional.attention import attention
from keyspan.mask.arguments import distinct
from keyspan.mask.builders import causal
from keyspan.mask.core import Mask
from keyspan.mask.encoding import is_traced
from keyspan.ops.common import autocast

_recent_causal = functools.lru_cache(maxsize=8)(causal)  # every layer asks for the same plan


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | Mask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A replacement for `torch.nn.functional.scaled_dot_product_attention`.

    As there, `is_causal` aligns the first query with the first key, `attn_mask` is bool or is added
    to the scores, and leading axes broadcast. Only `False` and `-inf` hide a key. `attn_mask` may
    also be a `Mask`.

    >>> q, k, v = torch.randn(3, 2, 5, 8)
    >>> theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    >>> torch.allclose(scaled_dot_product_attention(q, k, v, is_causal=True), theirs, atol=1e-6)
    True
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor) or x.ndim < 2:
            raise TypeError(f"{name} must be a tensor of shape (..., length, dim).")
    rest = attn_mask, dropout_p, is_causal, scale, enable_gqa
    if query.is_nested:
        if attn_mask is not None:
            raise ValueError("attn_mask cannot go with nested tensors. Pass padded ones.")
        return _each_sequence(query, key, value, rest)
    v_dim = value.shape[-1]
    if query.shape[-1] == 0 or v_dim == 0:
        q, k, v = (pad(x, (0, 1)) for x in (query, key, value))
        return scaled_dot_product_attention(q, k, v, *rest)[..., :v_dim]
    mask, dense = _read_masks(attn_mask, is_causal, query.shape[-2], key.shape[-2])
    q, k, v = _aligned(query, key, value, enable_gqa)
    if dense is not None:
        dense = _typed(_fitted(dense, (*q.shape[:-1], k.shape[-2])), q)
    out = _attend(q, k, v, dense, functools.partial(_call, mask, scale, dropout_p))
    ndim = max(query.ndim, key.ndim, value.ndim)
    return out if ndim >= 4 else out[(0,) * (4 - ndim)]


def _read_masks(
    attn_mask: Any, is_causal: bool, q_len: int, kv_len: int
) -> tuple[Mask | None, Tensor | None]:
    """What is known as spans, and what only as a tensor."""
    build = causal if is_traced() else _recent_causal  # a stand-in must not outlive its trace
    mask = build(q_len, kv_len, offset=0) if is_causal else None
    if type(attn_mask).__name__ == "CausalBias":  # importing its module takes a second
        offset = None if attn_mask.variant.name == "LOWER_RIGHT" else 0
        attn_mask = build(attn_mask.seq_len_q, attn_mask.seq_len_kv, offset=offset)
    if isinstance(attn_mask, Mask):
        return attn_mask if mask is None else mask & attn_mask, None
    if attn_mask is not None and not (
        isinstance(attn_mask, Tensor) and attn_mask.dtype == torch.bool
    ):
        checks.check_floats("attn_mask", attn_mask)
    return mask, attn_mask


def _aligned(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Four axes or more, equal before the heads, and heads as `attention` takes them."""
    if q.ndim >= 4 and q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return q, k, v
    shapes = f"query is {tuple(q.shape)}, key is {tuple(k.shape)} and value is {tuple(v.shape)}"
    ndim = max(4, q.ndim, k.ndim, v.ndim)
    q, k, v = (x[(None,) * (ndim - x.ndim)] for x in (q, k, v))
    if grouped and k.shape[-3] != v.shape[-3]:
        common = math.lcm(k.shape[-3], v.shape[-3])
        k, v = (x.repeat_interleave(common // x.shape[-3], -3) for x in (k, v))
    end = -3 if grouped else -2
    try:
        empties = (x.new_empty(*x.shape[:end], 0) for x in (q, k, v))
        leading = torch.broadcast_tensors(*empties)[0].shape[:-1]
    except RuntimeError as error:
        raise ValueError(
            f"{shapes}: their leading axes do not broadcast. "
            "For fewer heads in key and value, pass enable_gqa=True."
        ) from error
    if not grouped and k.shape[-3] == v.shape[-3] == 1:  # one group: nothing need be repeated
        return (
            q.expand(*leading, -1, -1),
            k.expand(*leading[:-1], 1, -1, -1),
            v.expand(*leading[:-1], 1, -1, -1),
        )
    q, k, v = (x.expand(*leading, *x.shape[end:]) for x in (q, k, v))
    return q, k, v


def _fitted(dense: Tensor, shape: tuple[int, ...]) -> Tensor:
    fitted = dense[(None,) * (len(shape) - dense.ndim)]
    if fitted.ndim > len(shape) or not checks.broadcasts(fitted, shape):
        raise ValueError(
            f"attn_mask is {tuple(dense.shape)} but the scores are {shape}. "
            "Make each of its axes, counted from the last, equal to theirs or 1."
        )
    return fitted


def _typed(dense: Tensor, q: Tensor) -> Tensor:
    """`dense` in a type that `attention` takes. PyTorch takes float32 beside any inputs."""
    if dense.dtype in (torch.bool, q.dtype):
        return dense
    if (dense.dtype, q.dtype) == (torch.float32, torch.float64):
        return (dense if dense.requires_grad else distinct(dense)).double()
    return checks.added_to_scores("attn_mask", dense, autocast(q))


def _attend(
    q: Tensor, k: Tensor, v: Tensor, dense: Tensor | None, call: Callable[..., Tensor]
) -> Tensor:
    """Fold the axes before the heads into one, without expanding `dense` along any."""
    if q.ndim == 4:
        return call(q, k, v, dense)
    if dense is None or dense.shape[:2] in ((1, 1), q.shape[:2]) or q.numel() == 0:
        dense = None if dense is None or q.numel() == 0 else dense.flatten(0, 1)
        out = _attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), dense, call)
        return out.unflatten(0, q.shape[:2])
    parts = dense.unbind() if len(dense) > 1 else [dense[0]] * len(q)
    return torch.stack(
        [
            _attend(*part, call)
            for part in zip(q.unbind(), k.unbind(), v.unbind(), parts, strict=True)
        ]
    )


def _call(
    mask: Mask | None,
    scale: float | None,
    dropout: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dense: Tensor | None,
) -> Tensor:
    if dense is None or dense.dtype != torch.bool:
        return attention(q, k, v, mask, bias=dense, scale=scale, dropout=dropout)
    allowed = dense if mask is None else dense & mask.to(dense.device).to_dense()
    return attention(q, k, v, allowed, scale=scale, dropout=dropout)


def _each_sequence(q: Any, k: Tensor, v: Tensor, rest: Any) -> Tensor:
    """For nested `(batch, heads, ragged, dim)` tensors."""
    parts = zip(q.unbind(), k.unbind(), v.unbind(), strict=True)
    outs = [scaled_dot_product_attention(*part, *rest) for part in parts]
    if q.layout != torch.jagged:
        return torch.nested.as_nested_tensor(outs)
    # The same offsets tell PyTorch that the result is ragged as the queries are.
    values = torch.cat([out.transpose(0, -2) for out in outs])
    return torch.nested.nested_tensor_from_jagged(values, q.offsets()).transpose(1, -2)
