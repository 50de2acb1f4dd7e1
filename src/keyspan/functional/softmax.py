"""`masked_softmax` and `masked_fill`, on a matrix of scores that the caller has computed."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from keyspan.backends import reference
from keyspan.backends.contract import sum_dtype
from keyspan.functional import checks, dense
from keyspan.functional.choice import backend_module, runs_on_cpu_kernels
from keyspan.functional.operator import Operator
from keyspan.mask.arguments import Ints, as_tensor, integer
from keyspan.mask.builders import valid_lengths
from keyspan.mask.core import Mask, operand_of
from keyspan.mask.encoding import decode_operand

_USE_LENGTHS = "For valid lengths, use lengths=."


def masked_softmax(
    scores: Tensor, mask: Mask | Tensor | None = None, *, lengths: Ints | None = None
) -> Tensor:
    """The softmax of each row over its visible keys. A row that sees nothing gives zeros.

    Args:
        scores: `(rows, keys)`, `(batch, q, keys)` or `(batch, heads, q, keys)`.
        mask: A `Mask`, or a bool tensor with as many axes as `scores`.
        lengths: Valid lengths: `(rows,)` for 2-D scores, else `(batch,)` or `(batch, q)`.

    >>> masked_softmax(torch.zeros(3, 4), lengths=[2, 4, 0])
    tensor([[0.5000, 0.5000, 0.0000, 0.0000],
            [0.2500, 0.2500, 0.2500, 0.2500],
            [0.0000, 0.0000, 0.0000, 0.0000]])
    """
    checks.check_floats("scores", scores)
    rows, visible = _read_scores(scores, mask, lengths)
    if runs_on_cpu_kernels(scores):
        weights = _softmax(rows, operand_of(visible))
    else:
        weights, _ = reference.softmax(
            rows.to(sum_dtype(rows.dtype)), checks.dense_mask(visible, rows)
        )
    return weights.to(scores.dtype).view(scores.shape)


def masked_fill(
    scores: Tensor,
    mask: Mask | Tensor | None = None,
    *,
    value: float,
    lengths: Ints | None = None,
) -> Tensor:
    """A copy of `scores` with `value`, rounded to their dtype, in the hidden cells.

    The other arguments are those of `masked_softmax`.

    >>> masked_fill(torch.ones(2, 3), value=-9, lengths=[1, 2])
    tensor([[ 1., -9., -9.],
            [ 1.,  1., -9.]])
    """
    if not isinstance(scores, Tensor):
        raise TypeError(f"scores is a {type(scores).__name__}. Pass a tensor.")
    rows, visible = _read_scores(as_tensor("scores", scores), mask, lengths)
    fill = _read_value(value, scores.dtype)
    return torch.where(checks.dense_mask(visible, rows), rows, fill).reshape(scores.shape)


def _read_value(value: Any, dtype: torch.dtype) -> Tensor:
    """Return `value` as one number of `dtype`. Floats are rounded, but integers must fit."""
    if not isinstance(value, float | int):
        value = as_tensor("value", value).cpu()
        if value.ndim:
            raise ValueError(f"value has shape {tuple(value.shape)}. Pass one number.")
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        return torch.as_tensor(value, dtype=torch.float64, device="cpu").to(dtype)
    value = integer("value", value, -math.inf)
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    if not low <= value <= high:
        raise ValueError(f"value is {value} but scores is {dtype}. Pass {low}..{high}.")
    return torch.tensor(value, dtype=dtype, device="cpu")


def _read_scores(
    scores: Tensor, mask: Mask | Tensor | None, lengths: Ints | None
) -> tuple[Tensor, Mask | Tensor | None]:
    """Return the scores with four axes, and `mask` and `lengths` as one mask for them."""
    if scores.ndim not in (2, 3, 4):
        raise ValueError(
            f"scores is {tuple(scores.shape)}. "
            "Pass (rows, keys), (batch, q, keys) or (batch, heads, q, keys)."
        )
    rows = checks.four_axes(scores)
    visible = checks.read_mask(mask, rows.shape, scores.ndim, scores, advice=_USE_LENGTHS)
    if lengths is None:
        return rows, visible
    batch, _, q_len, kv_len = rows.shape
    lengths = as_tensor("lengths", lengths)
    forms = [(q_len,)] if scores.ndim == 2 else [(batch,), (batch, q_len)]
    if lengths.ndim and not any(lengths.shape == form for form in forms):
        raise ValueError(
            f"lengths is {tuple(lengths.shape)} but scores is {tuple(scores.shape)}. "
            f"Pass lengths of shape {' or '.join(map(str, forms))}."
        )
    valid = valid_lengths(lengths[None] if scores.ndim == 2 else lengths, q_len, kv_len)
    if isinstance(visible, Tensor):
        return rows, visible & checks.dense_mask(valid, visible)
    return rows, valid if visible is None else valid & visible


# The operator `keyspan::masked_softmax`, a fused kernel for 4-D CPU scores, and its gradient.


def _empty_like(scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape)


def _run_kernel(rows: Tensor, mask: Tensor | None, d_weights: Tensor | None) -> Tensor:
    """Turn scores into weights or, given `d_weights`, weights into the gradient of the scores."""
    result = _empty_like(rows)
    visible = decode_operand(mask, rows.shape)
    if rows.numel():
        backend_module("cpu.softmax").softmax(rows, visible, d_weights, result)
    return result


def _forward(scores: Tensor, mask: Tensor | None) -> Tensor:
    return _run_kernel(scores, mask, None)


def _backward(weights: Tensor, mask: Tensor | None, d_weights: Tensor) -> Tensor:
    return _run_kernel(weights, mask, d_weights)


def _gradient(
    _: None, mask: Tensor | None, weights: Tensor, d_weights: Tensor | None, wanted: Collection[str]
) -> dict[str, Tensor]:
    return {} if d_weights is None else {"scores": _softmax_backward(weights, mask, d_weights)}


def _dense_forward(scores: Tensor, mask: Tensor | None) -> Tensor:
    visible = dense.visible_cells(mask, scores.shape, scores.device)
    weights, _ = reference.softmax(scores.to(sum_dtype(scores.dtype)), visible)
    return weights.to(scores.dtype)


def _dense_backward(weights: Tensor, mask: Tensor | None, d_weights: Tensor) -> Tensor:
    visible = dense.visible_cells(mask, weights.shape, weights.device)
    terms = weights * torch.where(visible, d_weights, 0).to(sum_dtype(weights.dtype))
    d_scores = terms - weights * terms.sum(3, keepdim=True)
    return torch.where(visible, d_scores, 0).to(weights.dtype)


def _second_gradient(
    weights: Tensor, mask: Tensor | None, d_weights: Tensor, _: Tensor, d_result: Any, wanted: Any
) -> dict[str, Tensor]:
    if d_result is None:
        return {}
    pull_back = torch.func.vjp(lambda w, d: _dense_backward(w, mask, d), weights, d_weights)[1]
    return dict(zip(("weights", "d_weights"), pull_back(d_result), strict=True))


_softmax = Operator(
    "masked_softmax",
    _forward,
    _empty_like,
    dense=_dense_forward,
    gradient=_gradient,
    unsaved=["scores"],
)
_softmax_backward = Operator(
    "masked_softmax_backward",
    _backward,
    _empty_like,
    dense=_dense_backward,
    gradient=_second_gradient,
)
