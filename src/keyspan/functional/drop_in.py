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
from keyspan.mask.arguments import as_tensor, distinct
from keyspan.mask.builders import causal
from keyspan.mask.core import Mask
from keyspan.torch_internals import is_jit_tracing, is_traced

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
    options = attn_mask, dropout_p, is_causal, scale, enable_gqa
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None:
            raise ValueError("attn_mask cannot go with nested tensors. Pass padded ones.")
        return _attend_nested(query, key, value, options)
    v_dim = value.shape[-1]
    if query.shape[-1] == 0 or v_dim == 0:
        _check_each(query, key, value)
        q, k, v = (pad(x, (0, 1)) for x in (query, key, value))
        return scaled_dot_product_attention(q, k, v, *options)[..., :v_dim]
    if is_causal and attn_mask is None and is_jit_tracing():  # a Mask would fix the lengths
        cells = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool)
        attn_mask, is_causal = cells.tril(), False
    mask, dense = _split_masks(attn_mask, is_causal, query.shape[-2], key.shape[-2])
    q, k, v = _broadcast(query, key, value, enable_gqa)
    if dense is not None:
        dense = _cast_mask(_align_mask(dense, (*q.shape[:-1], k.shape[-2])), q)
    out = _fold_batch(q, k, v, dense, functools.partial(_attend, mask, scale, dropout_p))
    ndim = max(query.ndim, key.ndim, value.ndim)
    return out if ndim >= 4 else out[(0,) * (4 - ndim)]


def _check_each(q: Tensor, k: Tensor, v: Tensor) -> None:
    """Check the inputs where PyTorch may copy them before `attention` has checked them."""
    for name, x in (("query", q), ("key", k), ("value", v)):
        checks.check_floats(name, x)


def _split_masks(
    attn_mask: Any, is_causal: bool, q_len: int, kv_len: int
) -> tuple[Mask | None, Tensor | None]:
    """Return the part of the masking that is known as spans, and the part that is a tensor."""
    build = causal if is_traced() else _recent_causal  # a traced mask must not outlive its trace
    mask = build(q_len, kv_len, offset=0) if is_causal else None
    if type(attn_mask).__name__ == "CausalBias":  # importing its module takes a second
        offset = None if attn_mask.variant.name == "LOWER_RIGHT" else 0
        attn_mask = build(attn_mask.seq_len_q, attn_mask.seq_len_kv, offset=offset)
    if attn_mask is None:
        return mask, None
    if isinstance(attn_mask, Mask):
        return attn_mask if mask is None else mask & attn_mask, None
    if isinstance(attn_mask, Tensor) and attn_mask.dtype == torch.bool:
        return mask, as_tensor("attn_mask", attn_mask)
    checks.check_floats("attn_mask", attn_mask)
    return mask, attn_mask


def _broadcast(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Give the inputs four axes or more, and batch axes and heads as `attention` takes them."""
    if q.ndim == 4 and q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        return q, k, v
    if q.ndim == 4 and k.shape[:-2] == v.shape[:-2] == (1, q.shape[1]):
        return q, k, v  # expanded, they would get a gradient for each sequence
    _check_each(q, k, v)
    given = q.shape, k.shape, v.shape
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
            f"query is {tuple(given[0])}, key is {tuple(given[1])} and value is {tuple(given[2])}: "
            "their leading axes do not broadcast. "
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


def _align_mask(dense: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Give `dense` as many axes as the scores, whose `shape` it must broadcast to."""
    aligned = dense[(None,) * (len(shape) - dense.ndim)]
    if aligned.ndim > len(shape) or not checks.broadcasts(aligned, shape):
        raise ValueError(
            f"attn_mask is {tuple(dense.shape)} but the scores are {shape}. "
            "Make each of its axes, counted from the last, equal to theirs or 1."
        )
    return aligned


def _cast_mask(dense: Tensor, q: Tensor) -> Tensor:
    """Return `dense` in a type that `attention` takes. PyTorch takes float32 beside any inputs."""
    if dense.dtype in (torch.bool, q.dtype):
        return dense
    if (dense.dtype, q.dtype) == (torch.float32, torch.float64):
        return (dense if dense.requires_grad else distinct(dense)).double()
    return checks.read_addend("attn_mask", dense, checks.autocast(q))


def _fold_batch(
    q: Tensor, k: Tensor, v: Tensor, dense: Tensor | None, attend: Callable[..., Tensor]
) -> Tensor:
    """Call `attend` with the batch axes folded into one, without expanding `dense` along any."""
    if q.ndim == 4:
        return attend(q, k, v, dense)
    if q.numel() == 0:
        dense = None
    if dense is None or dense.shape[:2] in ((1, 1), q.shape[:2]):
        dense = None if dense is None else dense.flatten(0, 1)
        out = _fold_batch(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), dense, attend)
        return out.unflatten(0, q.shape[:2])
    masks = dense.unbind() if len(dense) > 1 else [dense[0]] * len(q)
    parts = zip(q.unbind(), k.unbind(), v.unbind(), masks, strict=True)
    return torch.stack([_fold_batch(*part, attend) for part in parts])


def _attend(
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
    if mask is not None:  # beside a tensor, it can only come from `is_causal`
        dense = dense.expand(-1, -1, q.shape[2], k.shape[2]).tril()
    return attention(q, k, v, dense, scale=scale, dropout=dropout)


def _attend_nested(q: Any, k: Tensor, v: Tensor, options: Any) -> Tensor:
    """Attend within each sequence of nested `(batch, heads, ragged, dim)` tensors."""
    for name, x in (("query", q), ("key", k), ("value", v)):
        if not x.is_nested or x.size(0) != q.size(0):
            raise ValueError(
                f"{name} does not match the other inputs. Pass query, key and value all nested, "
                "with equally many sequences, or all padded."
            )
        if x.layout == torch.jagged and isinstance(x.shape[-2], int):
            raise ValueError(
                f"{name} is {tuple(x.shape)}. Pass it as (batch, heads, ragged, dim): "
                f"{name}.transpose(1, 2) moves the heads."
            )
    parts = zip(q.unbind(), k.unbind(), v.unbind(), strict=True)
    outs = [scaled_dot_product_attention(*part, *options) for part in parts]
    if q.layout != torch.jagged:
        return torch.nested.as_nested_tensor(outs)
    return _jagged_like(q, outs)


def _jagged_like(q: Any, outs: list[Tensor]) -> Tensor:
    """Put each sequence's result where its queries lie in their buffer, which may have gaps.

    The result then shares the queries' offsets and lengths, so PyTorch can add it to them.
    """
    rows = torch.cat([out.transpose(0, -2) for out in outs])
    if q.lengths() is not None:
        starts = q.offsets().tolist()
        places = torch.cat(
            [torch.arange(out.shape[-2], device=q.device) + starts[i] for i, out in enumerate(outs)]
        )
        if len(places.unique()) < len(places):
            raise ValueError("query's sequences overlap in its buffer. Pass query.contiguous().")
        buffer = rows.new_zeros(q.values().shape[-2], *rows.shape[1:])
        rows = buffer.index_copy(0, places, rows)
    return torch.nested.nested_tensor_from_jagged(rows, q.offsets(), q.lengths()).transpose(1, -2)
