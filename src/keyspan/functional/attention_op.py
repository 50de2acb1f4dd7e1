"""The operator `keyspan::attention` and its gradient, which hand a `Problem` to a back end.

The formulas are in `backends/contract.py`. The operators allocate the results, and derive the
gradients that need no kernel: those of the sinks, and of a bias that is equal for all keys.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from keyspan import torch_internals
from keyspan.backends import devices
from keyspan.backends.contract import Gradients, Problem, Result, ResultGradient, sum_dtype, unfused
from keyspan.functional import dense
from keyspan.functional.choice import backend_module
from keyspan.functional.operator import Operator
from keyspan.mask import spans
from keyspan.mask.encoding import decode_operand

_MASK = Problem._fields.index("mask")


def _decoded(problem: Problem) -> Problem:
    """Return `problem` with its mask in the form that back ends take."""
    if not problem.q.is_cpu:
        devices.refuse_capture(problem.q.device)
    batch, heads, q_len, _ = problem.q.shape
    shape = batch, heads, q_len, problem.k.shape[2]
    fields = list(problem)  # `_replace` takes a microsecond longer
    fields[_MASK] = decode_operand(problem.mask, shape)
    return Problem._make(fields)


def _is_empty(problem: Problem) -> bool:
    return not (problem.q.numel() and problem.k.numel())


def _empty_like(like: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """Allocate a tensor like `like` with another last axis.

    If `like` is a transposed `(batch, length, heads, dim)`, so is the result, which saves the copy
    that merging its heads would take.
    """
    batch, heads, length, _ = like.shape
    if length > 1 and heads > 1 and 0 < like.stride(1) < like.stride(2):
        strides = length * heads * dim, dim, heads * dim, 1
        return like.new_empty_strided((batch, heads, length, dim), strides, dtype=dtype)
    return like.new_empty(batch, heads, length, dim, dtype=dtype)


def _out_dtype(problem: Problem) -> torch.dtype:
    """Return the type in which the output is saved for the backward pass.

    Where PyTorch has no fused kernel, it computes 16-bit gradients from a float32 output. To stay
    within twice its error, keyspan does too.
    """
    q, k, v = problem.q, problem.k, problem.v
    if q.itemsize > 2:
        return q.dtype
    strided = not (q.stride(3) == k.stride(3) == v.stride(3) == 1)
    return torch.float32 if strided or unfused(problem) else q.dtype


def empty_result(problem: Problem, backend: str) -> Result:
    q = problem.q
    batch, heads, q_len, _ = q.shape
    row_max = q.new_empty(batch, heads, q_len, dtype=sum_dtype(q.dtype))
    out = _empty_like(q, problem.v.shape[3], _out_dtype(problem))
    return Result(out, row_max, torch.empty_like(row_max))


def _forward(problem: Problem, backend: str) -> Result:
    problem = _decoded(problem)
    result = empty_result(problem, backend)
    if _is_empty(problem):
        for x in result:
            x.zero_()
    else:
        backend_module(backend).forward(problem, result)
    return result


def empty_gradients(
    problem: Problem, backend: str, result: Result, d_result: ResultGradient, wants_bias: bool
) -> Gradients:
    q, k, v, bias = problem.q, problem.k, problem.v, problem.bias
    return Gradients(
        q=_empty_like(q, q.shape[3], q.dtype),
        k=_empty_like(k, k.shape[3], k.dtype),
        v=_empty_like(v, v.shape[3], v.dtype),
        bias=result.row_max.new_zeros(bias.shape) if wants_bias and bias is not None else None,
        delta=torch.zeros_like(result.row_max, memory_format=torch.contiguous_format),
        score_tensors=[
            torch.zeros_like(problem.score_tensors[number], memory_format=torch.contiguous_format)
            for number in d_result.trained
        ],
    )


def _backward(
    problem: Problem, backend: str, result: Result, d_result: ResultGradient, wants_bias: bool
) -> Gradients:
    problem = _decoded(problem)
    gradients = empty_gradients(problem, backend, result, d_result, wants_bias)
    if _is_empty(problem):
        for x in gradients.q, gradients.k, gradients.v:
            x.zero_()
        return gradients
    result = Result(result.out, result.row_max.contiguous(), result.row_sum.contiguous())
    d_row_sum = None if d_result.row_sum is None else d_result.row_sum.contiguous()
    d_result = ResultGradient(
        d_result.out, d_row_sum, d_result.inv_sum.contiguous(), d_result.trained
    )
    backend_module(backend).backward(problem, result, d_result, gradients)
    return gradients


def gradient(
    problem: Problem, backend: str, result: Result, d_result: Result, wanted: Collection[str]
) -> dict[str, Any]:
    """Return the kernels' gradients. Where autograd asks for it, they can be differentiated."""
    if not dense.is_differentiated(d_result.out, d_result.row_sum):
        return _kernel_gradient(problem, backend, result, d_result, wanted)
    gradients = _kernel_gradient(
        dense.detached(problem), backend, _detached(result), _detached(d_result), wanted
    )
    d_out = torch.zeros_like(result.out) if d_result.out is None else d_result.out
    d_lse = None if d_result.row_sum is None else d_result.row_sum * result.row_sum
    return dense.differentiable(gradients, problem, d_out, d_lse)


def _detached(result: Result) -> Result:
    return Result._make(x if x is None else x.detach() for x in result)


def _kernel_gradient(
    problem: Problem, backend: str, result: Result, d_result: Result, wanted: Collection[str]
) -> dict[str, Any]:
    bias = problem.bias if "bias" in wanted else None
    bias_per_key = bias is not None and bias.shape[3] != 1
    d_out = torch.zeros_like(result.out) if d_result.out is None else d_result.out
    if d_out.dtype != problem.q.dtype:
        d_out = d_out.to(problem.q.dtype)
    trained = [n for n in range(len(problem.score_tensors)) if f"score_tensors[{n}]" in wanted]
    given = ResultGradient(d_out, d_result.row_sum, _inv_sum(problem, result), trained)
    gradients = attention_backward(problem, backend, result, given, bias_per_key)
    by_name: dict[str, Any] = {"q": gradients.q, "k": gradients.k, "v": gradients.v}
    if trained:
        by_number = dict(zip(trained, gradients.score_tensors, strict=True))
        by_name["score_tensors"] = [by_number.get(n) for n in range(len(problem.score_tensors))]
    if "sinks" in wanted:
        by_name["sinks"] = -_d_shift(problem, result, gradients.delta).sum((0, 2))
    if bias is None:
        return by_name
    d_bias = gradients.bias
    if d_bias is None:  # one number shifts all of a row's scores
        d_shift = _d_shift(problem, result, gradients.delta)
        if d_result.row_sum is not None:
            empty = result.row_sum == 0
            d_shift = d_shift + (d_result.row_sum * result.row_sum).masked_fill(empty, 0)
        d_bias = d_shift[..., None].sum_to_size(bias.shape)
    return by_name | {"bias": d_bias.to(bias.dtype)}


def _inv_sum(problem: Problem, result: Result) -> Tensor:
    """Return the reciprocal of each row's denominator, and 0 where the row sees nothing."""
    denominator = result.row_sum
    if problem.sinks is not None:
        denominator = denominator + (problem.sinks[:, None] - result.row_max).exp()
    return reciprocal_or_zero(denominator)


def reciprocal_or_zero(denominator: Tensor) -> Tensor:
    """Return `1 / denominator`, and 0 for an empty row. Any other row's is at least 1."""
    return denominator.reciprocal().nan_to_num_(nan=math.nan, posinf=0)


def _d_shift(problem: Problem, result: Result, delta: Tensor) -> Tensor:
    """Return the gradient, through the output, of a number added to all of a row's scores.

    Raising them all moves the output as lowering the row's sink would. So this is `delta` times the
    sink's share of the softmax, and its negative is the gradient of the sink.
    """
    sink_share: Tensor | int = 0
    if problem.sinks is not None:
        sink_share = (problem.sinks[:, None] - result.row_max - result.row_sum.log()).sigmoid()
    return (delta * sink_share).masked_fill(result.row_sum == 0, 0)


def _visible_count(problem: Problem) -> int:
    """Count the visible cells of all heads. A mask without values counts as showing all."""
    shape = *problem.q.shape[:3], problem.k.shape[2]
    if _is_empty(problem) or not torch_internals.has_values(problem.mask):
        return math.prod(shape)
    mask = decode_operand(problem.mask, shape)
    count = mask.count_nonzero() if isinstance(mask, Tensor) else spans.row_counts(mask).sum()
    return int(count) * (math.prod(shape) // math.prod(mask.shape))


def _forward_flops(problem: Problem, backend: str) -> int:
    """Count `q @ kᵀ` and `p @ v`."""
    return 2 * _visible_count(problem) * (problem.q.shape[3] + problem.v.shape[3])


def _backward_flops(problem: Problem, *args: Any, **kwargs: Any) -> int:
    """Count the scores again, `d_probs` and the three gradients, as PyTorch does for its own."""
    return 2 * _visible_count(problem) * (3 * problem.q.shape[3] + 2 * problem.v.shape[3])


attention_forward = Operator(
    "attention",
    _forward,
    empty_result,
    dense=dense.forward,
    flops=_forward_flops,
    gradient=gradient,
    constant_results=["row_max"],
)
attention_backward = Operator(
    "attention_backward", _backward, empty_gradients, flops=_backward_flops
)
