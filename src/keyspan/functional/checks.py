"""Refusing what could be misread."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keyspan.backends.contract import sum_dtype
from keyspan.mask.arguments import as_tensor
from keyspan.mask.core import Mask, fits
from keyspan.mask.limits import check_shape
from keyspan.mask.spans import Shape
from keyspan.ops.common import autocast

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_floats(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}. Pass a tensor.")
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} is {x.dtype}. Cast it to float32, bfloat16, float16 or float64.")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} is nested or sparse. Pass a padded tensor and a mask.")


def _check_like_q(name: str, x: Tensor, q: Tensor, also: torch.dtype | None = None) -> None:
    if x.dtype != q.dtype and x.dtype != also:
        raise TypeError(f"{name} is {x.dtype} but q is {q.dtype}. Cast them to one dtype.")
    if x.device != q.device:
        raise ValueError(
            f"{name} is on {x.device} but q is on {q.device}. Move them to one device."
        )


def _read_each(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_floats(name, x)
        if x.ndim != 4:
            raise ValueError(
                f"{name} is {tuple(x.shape)}. Pass (batch, heads, length, dim): "
                f"{name}[:, None] adds an axis for one head."
            )
    if torch._C._is_any_autocast_enabled() or not q.is_cpu:
        q, k, v = autocast(q), autocast(k), autocast(v)
    _check_like_q("k", k, q)
    _check_like_q("v", v, q)
    return q, k, v


def read_qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Shape]:
    """The inputs after autocast, and the shape of their scores."""
    q, k, v = _read_each(q, k, v)
    (batch, heads, q_len, dim), (k_batch, kv_heads, kv_len, k_dim) = q.shape, k.shape
    v_batch, v_heads, v_len, v_dim = v.shape
    alike = batch == k_batch == v_batch and kv_heads == v_heads and kv_len == v_len
    if not (alike and dim == k_dim and dim > 0 and v_dim > 0):
        raise ValueError(
            f"q is {tuple(q.shape)}, k is {tuple(k.shape)} and v is {tuple(v.shape)}. Give all one "
            "batch, q and k one dim, and k and v the same heads and length. No dim may be 0."
        )
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(
            f"q has {heads} heads, k and v {kv_heads}. Give k and v a divisor of q's heads, "
            "with every tensor as (batch, heads, length, dim)."
        )
    check_shape((1, 1, q_len, kv_len))
    return q, k, v, (batch, heads, q_len, kv_len)


def four_axes(x: Tensor) -> Tensor:
    """`(rows, keys)`, `(batch, q, keys)` or `(batch, heads, q, keys)`, as the last of these."""
    return x if x.ndim == 4 else x[:, None] if x.ndim == 3 else x[None, None]


def broadcasts(x: Tensor, shape: Sequence[int]) -> bool:
    return all(size == 1 or size == full for size, full in zip(x.shape, shape, strict=True))


def read_mask(
    mask: Any, shape: Sequence[int], ndim: int = 4, like: Tensor | None = None
) -> Tensor | None:
    """`mask` as the operators take it, for scores of `ndim` axes whose 4-D form has `shape`.

    `like` is an input that the mask will be applied to.
    """
    if mask is None:
        return None
    if isinstance(mask, Mask):
        if not fits(mask.shape, shape):
            raise ValueError(
                f"mask is {mask.shape} but the scores are {tuple(shape)}, as (batch, heads, q_len, "
                "kv_len). Build it with their q_len and kv_len; only batch and heads may be 1."
            )
        return mask._packed
    if not isinstance(mask, Tensor | np.ndarray | list | tuple):
        raise TypeError(f"mask is a {type(mask).__name__}. Pass a Mask, a bool tensor or None.")
    cells = as_tensor("mask", mask)
    if cells.dtype != torch.bool:
        raise TypeError(
            f"mask is {cells.dtype}: its numbers could be flags or a bias. Use ks.padding for a "
            "tokenizer's 0/1 mask, Mask.from_dense for a bool matrix, or bias= for numbers to add."
        )
    if cells.is_meta and like is not None and not like.is_meta:
        raise ValueError(
            f"mask is on the meta device, so it has no values. Build it again on {like.device}."
        )
    if cells.ndim != ndim:
        raise ValueError(f"mask is {tuple(cells.shape)}: {_rank_advice(cells.ndim, ndim)}")
    cells = four_axes(cells)
    if not broadcasts(cells, shape):
        raise ValueError(
            f"mask is {tuple(cells.shape)} but the scores are {tuple(shape)}, as (batch, heads, "
            "q_len, kv_len). Make each of its axes equal to theirs, or 1."
        )
    return cells


def dense(mask: Any, like: Tensor) -> Tensor:
    """A mask that `read_mask` accepts for 4-D scores, as a bool tensor on the device of `like`."""
    if mask is None:
        return like.new_ones((1, 1, 1, 1), dtype=torch.bool)
    return (mask.to_dense() if isinstance(mask, Mask) else as_tensor("mask", mask)).to(like.device)


def _rank_advice(ndim: int, wanted: int) -> str:
    if (ndim, wanted) == (3, 4):
        return (
            "its first axis could be the batch or the heads.\n"
            "Pass mask[:, None] for one mask per sequence."
        )
    if ndim == 2:
        return (
            "its first axis could be the batch or the queries.\n"
            "Pass ks.padding(mask, q_len) for (batch, kv_len), or Mask.from_dense(mask) for "
            "(q_len, kv_len)."
        )
    return f"the scores have {wanted} axes.\nGive it as many, any of them 1."


def read_bias(bias: Any, q: Tensor, shape: Shape) -> Tensor | None:
    if bias is None:
        return None
    if isinstance(bias, Mask) or (isinstance(bias, Tensor) and bias.dtype == torch.bool):
        raise TypeError("bias is bool, but a bias is added to the scores. Pass it as mask=.")
    bias = added_to_scores("bias", bias, q)
    if bias.ndim != 4 or not broadcasts(bias, shape):
        raise ValueError(
            f"bias is {tuple(bias.shape)} but the scores are {shape}. "
            "Give it four axes, each equal to theirs or 1."
        )
    return bias


def read_sinks(sinks: Any, q: Tensor) -> Tensor | None:
    if sinks is None:
        return None
    if isinstance(sinks, list | tuple | np.ndarray):
        sinks = as_tensor("sinks", sinks).to(q.device, sum_dtype(q.dtype))
    sinks = added_to_scores("sinks", sinks, q)
    if sinks.shape != (q.shape[1],):
        raise ValueError(
            f"sinks is {tuple(sinks.shape)}. Pass one logit per query head, as ({q.shape[1]},)."
        )
    return sinks.to(sum_dtype(q.dtype)).contiguous()


def added_to_scores(name: str, x: Tensor, q: Tensor) -> Tensor:
    """Scores are summed in float32, so that type may stand beside 16-bit inputs."""
    check_floats(name, x)
    if x.dtype != torch.float32:
        x = autocast(x)
    _check_like_q(name, x, q, also=sum_dtype(q.dtype))
    return x


def _number(name: str, value: Any) -> float:
    if type(value) is float and -math.inf < value < math.inf:
        return value
    if isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, float | int | torch.SymFloat | Real):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass a number: it gets no gradient.")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} is {value}. Pass a finite number.")
    return number


def read_scale(scale: Any, q: Tensor) -> float:
    return 1 / math.sqrt(q.shape[3]) if scale is None else _number("scale", scale)


def read_softcap(softcap: Any) -> float:
    if softcap is None:
        return 0.0
    softcap = _number("softcap", softcap)
    if not 1e-30 < softcap < 1e30:  # positive, with room in float32
        raise ValueError(
            f"softcap is {softcap}. Pass a positive number below 1e30, or None for no cap."
        )
    return softcap


def read_dropout(dropout: Any) -> float:
    dropout = _number("dropout", dropout)
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout is {dropout}. Pass a probability from 0 to 1.")
    return dropout
