"""`keyspan::attention`, which returns `(out, peak, total)`, and its gradient."""

import math
from typing import Any

import torch
from torch import Tensor

from keyspan.backends.contract import Gradients, Problem, Result, ResultGradient, sum_dtype, unfused
from keyspan.ops.common import backend_module, read_mask
from keyspan.ops.operator import Operator

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? bias, Tensor? sinks, Tensor? seed, "
    "float scale, float softcap, float dropout, str backend"
)
_TENSORS = 7  # how many of them are tensors


def problem_of(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any) -> Problem:
    batch, heads, q_len, _ = q.shape
    return Problem(q, k, v, read_mask(mask, (batch, heads, q_len, k.shape[2])), *rest)


def _empty_rows(like: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Heads stay inside positions where `like` has them so, which saves its user a copy."""
    batch, heads, length, _ = like.shape
    if length > 1 and heads > 1 and 0 < like.stride(1) < like.stride(2):
        return like.new_empty_strided(
            (batch, heads, length, dim), (length * heads * dim, dim, heads * dim, 1), dtype=dtype
        )
    return like.new_empty(batch, heads, length, dim, dtype=dtype)


def _out_dtype(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, seed: Tensor | None
) -> torch.dtype:
    """Where PyTorch has no fused kernel, its gradients never see a rounded output. Nor may ours."""
    if q.itemsize > 2:
        return q.dtype
    fused = not unfused(q, v, bias, seed) and q.stride(3) == k.stride(3) == v.stride(3) == 1
    return q.dtype if fused else torch.float32


def _empty_result(*arguments: Any) -> Result:
    q, k, v, _, bias, _, seed = arguments[:_TENSORS]
    batch, heads, q_len, _ = q.shape
    peak = q.new_empty(batch, heads, q_len, dtype=sum_dtype(q.dtype))
    out = _empty_rows(q, v.shape[3], _out_dtype(q, k, v, bias, seed))
    return Result(out, peak, torch.empty_like(peak))


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    problem, result = problem_of(*arguments[:-1]), _empty_result(*arguments)
    if problem.q.numel() and problem.k.numel():
        backend_module(arguments[-1]).forward(problem, result)
    else:
        result.out.zero_(), result.row_max.zero_(), result.row_sum.zero_()
    return result.out, result.row_max, result.row_sum


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, _, bias, *_, peak, _, _, _, _, wants_bias = arguments
    rows = [_empty_rows(x, x.shape[3], x.dtype) for x in (q, k, v)]
    return *rows, peak.new_zeros(bias.shape if wants_bias else 0), torch.zeros_like(peak)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, backend, out, peak, total, d_out, d_total, inverse, wants_bias = arguments
    problem, gradients = problem_of(*inputs), _empty_gradients(*arguments)
    if not (problem.q.numel() and problem.k.numel()):
        return tuple(gradient.zero_() for gradient in gradients)
    d_q, d_k, d_v, d_bias, delta = gradients
    backend_module(backend).backward(
        problem,
        Result(out, peak.contiguous(), total.contiguous()),
        ResultGradient(
            d_out, None if d_total is None else d_total.contiguous(), inverse.contiguous()
        ),
        Gradients(d_q, d_k, d_v, d_bias if wants_bias else None, delta),
    )
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.options = inputs[_TENSORS:]
    ctx.save_for_backward(*inputs[:_TENSORS], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_out: Tensor | None, _: None, d_total: Tensor | None
) -> tuple[Tensor | None, ...]:
    *inputs, out, peak, total = ctx.saved_tensors
    bias, sinks = inputs[4:6]
    wants_bias, wants_sinks = ctx.needs_input_grad[4:6]
    per_key = wants_bias and bias.shape[3] != 1
    whole = total if sinks is None else total + (sinks[:, None] - peak).exp()
    inverse = whole.reciprocal().nan_to_num(math.nan, 0)  # a total is 0, or else at least 1
    d_out = (torch.zeros_like(out) if d_out is None else d_out).to(inputs[0].dtype)
    d_q, d_k, d_v, d_bias, delta = attention_backward(
        *inputs, *ctx.options, out, peak, total, d_out, d_total, inverse, per_key
    )
    d_sinks = None
    if wants_sinks or (wants_bias and not per_key):
        empty = total == 0
        # Raising all of a row's scores moves its output as lowering its sink would.
        shift = delta * (0 if sinks is None else (sinks[:, None] - peak - total.log()).sigmoid())
        shift = shift.masked_fill(empty, 0)
        d_sinks = -shift.sum((0, 2)) if wants_sinks else None
        if wants_bias and not per_key:
            shift = shift if d_total is None else shift + (d_total * total).masked_fill(empty, 0)
            d_bias = shift[..., None].sum_to_size(bias.shape)
    d_bias = d_bias.to(bias.dtype) if wants_bias else None
    return d_q, d_k, d_v, None, d_bias, d_sinks, *[None] * 5


attention = Operator(
    f"attention({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _forward,
    lambda *arguments: tuple(_empty_result(*arguments)),
    _differentiate,
    _save,
)
attention_backward = Operator(
    f"attention_backward({_ARGUMENTS}, Tensor out, Tensor peak, Tensor total, Tensor d_out, "
    "Tensor? d_total, Tensor inverse, bool wants_bias) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _empty_gradients,
)
