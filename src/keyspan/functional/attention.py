"""Attention, its weights, and the merging of its results."""

import math
from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor

from keyspan.backends import reference
from keyspan.backends.contract import Problem, sum_dtype
from keyspan.functional import checks
from keyspan.functional.choice import choose_backend
from keyspan.functional.softmax import masked_softmax
from keyspan.mask.core import Mask
from keyspan.mask.limits import check_cells
from keyspan.ops import attention as operator
from keyspan.ops.common import without_autocast


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | Tensor | None = ..., *,
    scale: float | None = ..., bias: Tensor | None = ..., softcap: float | None = ...,
    sinks: Tensor | None = ..., dropout: float = ..., return_lse: Literal[False] = ...,
    backend: str | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | Tensor | None = ..., *,
    scale: float | None = ..., bias: Tensor | None = ..., softcap: float | None = ...,
    sinks: Tensor | None = ..., dropout: float = ..., return_lse: Literal[True],
    backend: str | None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask | Tensor | None = None,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over the visible keys. A row that sees nothing gives zeros.

    Args:
        q: `(batch, heads, q_len, dim)`, with any strides.
        k: `(batch, kv_heads, kv_len, dim)`, where `kv_heads` divides `heads`.
        v: `(batch, kv_heads, kv_len, v_dim)`.
        mask: A `Mask`, or a 4-D bool tensor in which `True` means *may attend*.
        scale: The factor on `q·k`, by default `dim ** -0.5`.
        bias: 4-D, broadcast and added to the scores after `softcap`. `-inf` hides a key.
        softcap: Turns a score `s` into `softcap * tanh(s / softcap)`.
        sinks: `(heads,)` logits that join the softmax and carry no value.
        dropout: The share of weights to drop. It applies whenever it is above 0.
        return_lse: Also return the log of the softmax's denominator, `(batch, heads, q_len)`.
        backend: `"cpu"`, `"triton"`, `"portable"` or `"reference"`; by default the fastest.

    >>> import keyspan as ks
    >>> q = k = torch.zeros(1, 1, 3, 1)
    >>> v = torch.tensor([1.0, 2.0, 6.0]).view(1, 1, 3, 1)
    >>> attention(q, k, v, ks.causal(3)).flatten()
    tensor([1.0000, 1.5000, 3.0000])
    """
    q, k, v, shape = checks.read_qkv(q, k, v)
    tensors = q, k, v, checks.read_mask(mask, shape, 4, q), checks.read_bias(bias, q, shape)
    sinks, dropout = checks.read_sinks(sinks, q), checks.read_dropout(dropout)
    numbers = checks.read_scale(scale, q), checks.read_softcap(softcap), dropout
    backend = choose_backend(backend, q, v)
    if backend == "reference":
        check_cells("The reference back end's scores", shape)
    seed = torch.randint(2**62, (), device=q.device) if dropout else None
    if backend == "reference":
        visible = checks.dense(mask, q)
        out, lse = reference.attention(Problem(q, k, v, visible, tensors[4], sinks, seed, *numbers))
        return (out.to(q.dtype), lse.to(sum_dtype(q.dtype))) if return_lse else out.to(q.dtype)
    out, peak, total = operator.attention(*tensors, sinks, seed, *numbers, backend)
    if out.dtype != q.dtype:
        out = out.to(q.dtype)
    if not return_lse:
        return out
    lse = _log(total) + peak
    if sinks is not None:
        lse = _shares(torch.stack([lse, sinks[:, None].expand_as(lse)], -1))[1]
    return out, lse


def attention_weights(
    q: Tensor,
    k: Tensor,
    mask: Mask | Tensor | None = None,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The `(batch, heads, q_len, kv_len)` weights that `attention` gives the values.

    >>> import keyspan as ks
    >>> attention_weights(torch.zeros(1, 1, 2, 4), torch.zeros(1, 1, 2, 4), ks.causal(2))[0, 0]
    tensor([[1.0000, 0.0000],
            [0.5000, 0.5000]])
    """
    q, k, _, shape = checks.read_qkv(q, k, k)
    check_cells("attention_weights", shape)
    checks.read_mask(mask, shape, like=q)
    bias = checks.read_bias(bias, q, shape)
    numbers = checks.read_scale(scale, q), checks.read_softcap(softcap), 0.0
    sinks = checks.read_sinks(sinks, q)
    problem = Problem(q, k, k, checks.dense(mask, q), bias, sinks, None, *numbers)
    with without_autocast(q):
        scores, visible = reference.scores(problem, sum_dtype(q.dtype))
        if sinks is None:
            return masked_softmax(scores, visible).to(q.dtype)
        return reference.softmax(scores, visible, sinks)[0].to(q.dtype)


def merge_attention(
    outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """The `(output, lse)` over all keys, from the results of `attention` over disjoint parts.

    Give `sinks` to one of the parts only.

    >>> one = torch.ones(1, 1, 1)
    >>> merge_attention([one[..., None], 4 * one[..., None]], [one.log(), (2 * one).log()])[0]
    tensor([[[[3.]]]])
    """
    for name, parts in (("outputs", outputs), ("lses", lses)):
        if not isinstance(parts, Sequence | Tensor):
            raise TypeError(f"{name} is a {type(parts).__name__}. Pass a list of tensors.")
    if len(outputs) != len(lses) or not len(outputs):
        raise ValueError(
            f"There are {len(outputs)} outputs and {len(lses)} lses. Pass one of each per part."
        )
    for out, lse in zip(outputs, lses, strict=True):
        checks.check_floats("Each of outputs", out)
        checks.check_floats("Each of lses", lse)
        if out.dtype != outputs[0].dtype:
            raise TypeError(f"outputs mix {outputs[0].dtype} and {out.dtype}. Cast them to one.")
        if out.ndim != 4 or out.shape != outputs[0].shape or lse.shape != out.shape[:-1]:
            raise ValueError(
                f"outputs holds {tuple(out.shape)} beside {tuple(lse.shape)} in lses. Pass a list "
                "of equal (batch, heads, q_len, dim) outputs, and one of (batch, heads, q_len)."
            )
    logs = torch.stack(list(lses), -1).to(sum_dtype(outputs[0].dtype))
    shares, lse = _shares(logs)
    merged = logs.new_zeros(())
    for part, out in enumerate(outputs):
        share, seen = shares[..., part, None], logs[..., part, None] != -math.inf
        # A row that has only a sink is zeros, and takes nothing from a gradient that is NaN.
        share = torch.where(out.any(-1, keepdim=True), share, share.detach())
        merged = merged + torch.where(seen, share * torch.where(seen, out, 0), 0)
    return merged.to(outputs[0].dtype), lse


def _log(total: Tensor) -> Tensor:
    """The logarithm, with a gradient of 0 at 0."""
    return torch.where(total == 0, -math.inf, torch.where(total == 0, 1, total).log())


def _shares(logs: Tensor) -> tuple[Tensor, Tensor]:
    """The softmax and log-sum-exp of the last axis, in which `-inf` takes no part."""
    return reference.softmax(logs, logs != -math.inf)
