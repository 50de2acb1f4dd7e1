"""Attention in standard PyTorch operators, for what the kernels cannot do.

The kernels compute an output and its first derivative. Forward mode, second derivatives and ONNX
go through the dense definition in `backends/reference.py` instead, with its dense memory.

Forward mode and ONNX are known when the call is made, so the whole call is dense. Whether a second
derivative will be asked for is not known: `torch.func.grad` always allows for one. So the kernels
compute the gradients, and `_AttachDerivative` gives them the dense definition's derivative, which
costs nothing until it runs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from keyspan import torch_internals
from keyspan.backends import reference, upload
from keyspan.backends.contract import Problem, Result, sum_dtype
from keyspan.backends.devices import without_autocast
from keyspan.functional.operator import needs_dense_definition
from keyspan.functional.signature import Signature
from keyspan.mask.encoding import as_cells, decode_operand, untraced
from keyspan.mask.limits import check_cells

_PROBLEM = Signature({"problem": Problem})


def is_needed(problem: Problem) -> bool:
    """Return whether `problem` carries forward-mode tangents, or is being exported to ONNX."""
    if not (torch_internals.is_forward_ad_active() or torch_internals.is_traced()):
        return False
    return needs_dense_definition(_PROBLEM, problem)


def visible_cells(operand: Any, shape: Sequence[int], device: torch.device) -> Tensor:
    """Return an operator's mask as a bool tensor on `device` that broadcasts to `shape`."""
    check_cells("The dense scores, which forward mode and second derivatives need,", shape)
    if operand is None:
        return torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
    if operand.dtype == torch.bool or torch_internals.is_exporting_onnx():
        return as_cells(operand).to(device)
    return _expanded_cells(operand, shape, device)


@untraced(lambda encoded, shape, device: torch.empty(shape, dtype=torch.bool, device=device))
def _expanded_cells(encoded: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
    return upload.dense(decode_operand(encoded, shape), device).expand(shape).contiguous()


def _out_and_lse(problem: Problem) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp without the sinks, in the type of the sums."""
    q = problem.q
    shape = *q.shape[:3], problem.k.shape[2]
    problem = problem._replace(mask=visible_cells(problem.mask, shape, q.device))
    with without_autocast(q.device):
        out, lse = reference.attention(problem, sum_dtype(q.dtype))
        if problem.sinks is not None:
            _, lse = reference.softmax(*reference.scores(problem, sum_dtype(q.dtype)))
    return out, lse


def forward(problem: Problem, backend: str) -> Result:
    """Return what the operator would. `row_max` is only a shift, so the log-sum-exp serves."""
    if problem.dropout and torch_internals.is_exporting_onnx():
        raise ValueError("Attention's dropout cannot be exported to ONNX. Call model.eval() first.")
    out, lse = _out_and_lse(problem)
    row_max = lse.detach().clamp(min=torch.finfo(lse.dtype).min)
    return Result(out, row_max, torch.exp(lse - row_max))


# Second derivatives


def is_differentiated(*d_outputs: Tensor | None) -> bool:
    """Return whether the running backward pass may itself be differentiated."""
    return torch.is_grad_enabled() or torch_internals.has_tangent(d_outputs)


def detached(problem: Problem) -> Problem:
    """Return `problem` with tensors that autograd does not follow."""
    return _with_tensors(
        problem, [x if x is None else x.detach() for x in _PROBLEM.tensors(problem)]
    )


def _with_tensors(problem: Problem, tensors: Sequence[Tensor | None]) -> Problem:
    return Problem._make(_PROBLEM.join(_PROBLEM.constants(problem), tensors))


def differentiable(
    gradients: dict[str, Any], problem: Problem, d_out: Tensor, d_lse: Tensor | None
) -> dict[str, Any]:
    """Return the kernels' `gradients` of `problem`'s fields, with derivatives of their own."""
    return _PROBLEM.by_name(_attach(_PROBLEM.from_names(gradients, problem), problem, d_out, d_lse))


def _attach(
    gradients: Sequence[Tensor | None], problem: Problem, d_out: Tensor, d_lse: Tensor | None
) -> list[Tensor | None]:
    """Do what `differentiable` does, for a gradient or `None` for each tensor of `problem`."""
    places = [place for place, gradient in enumerate(gradients) if gradient is not None]
    definition = functools.partial(_first_derivative, _PROBLEM.constants(problem), places)
    inputs: tuple[Any, ...] = d_out, d_lse, *_PROBLEM.tensors(problem)
    if torch_internals.has_tangent([d_out, d_lse]):
        values = definition(*inputs)
    else:
        values = _AttachDerivative.apply(
            definition, len(places), *[gradients[i] for i in places], *inputs
        )
    return _placed([None] * len(gradients), places, values)


def _first_derivative(
    constants: Sequence[Any], places: Sequence[int], d_out: Tensor, d_lse: Any, *tensors: Any
) -> Sequence[Tensor]:
    """Return the gradients of a problem's `tensors` at `places`, by the dense definition."""

    def attend(*tensors: Any) -> tuple[Tensor, ...]:
        out, lse = _out_and_lse(Problem._make(_PROBLEM.join(constants, tensors)))
        return (out.to(d_out.dtype),) if d_lse is None else (out.to(d_out.dtype), lse)

    with without_autocast(d_out.device):
        return _vjp(attend, tensors, places, [d_out] if d_lse is None else [d_out, d_lse])


def _vjp(
    function: Callable[..., Sequence[Tensor]],
    arguments: Sequence[Any],
    places: Sequence[int],
    d_outputs: Sequence[Tensor],
) -> Sequence[Tensor]:
    """Return the gradients of `function(*arguments)` for the arguments at `places`."""
    pull_back = torch.func.vjp(
        lambda *chosen: tuple(function(*_placed(arguments, places, chosen))),
        *[arguments[place] for place in places],
    )[1]
    return pull_back(tuple(d_outputs))


def _placed(items: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    """Return a copy of `items` with `values` at `places`."""
    copy = list(items)
    for place, value in zip(places, values, strict=True):
        copy[place] = value
    return copy


class _AttachDerivative(torch.autograd.Function):
    """Returns its first `count` tensors, as if `definition` had computed them from the others."""

    generate_vmap_rule = True

    @staticmethod
    def forward(definition: Any, count: int, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.definition, ctx.count, *tensors = inputs
        ctx.save_for_backward(*tensors[ctx.count :])

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        skipped = 2 + ctx.count
        needed = ctx.needs_input_grad[skipped:]
        places = [place for place, need in enumerate(needed) if need]
        with without_autocast(d_outputs[0].device):
            gradients = _vjp(ctx.definition, ctx.saved_tensors, places, d_outputs)
        return *[None] * skipped, *_placed([None] * len(needed), places, gradients)


def with_second_derivatives(attend: Callable[[Problem], Tensor], problem: Problem) -> Tensor:
    """Return `attend(problem)`, whose backward pass is PyTorch's own and has no derivative.

    `_DetachGradient` detaches the gradients that come out of that pass. `_AddDerivative` adds zeros
    to them that have the dense definition's derivative.
    """
    if torch_internals.is_compiling():
        return attend(problem)
    tensors = _PROBLEM.tensors(problem)
    trained = [x is not None and x.requires_grad for x in tensors]
    if not (torch.is_grad_enabled() and any(trained)):
        return attend(problem)
    cut = [
        _DetachGradient.apply(x) if needs else x for x, needs in zip(tensors, trained, strict=True)
    ]
    out = attend(_with_tensors(problem, cut))
    return _AddDerivative.apply(_PROBLEM.constants(problem), out, *tensors)


class _DetachGradient(torch.autograd.Function):
    """The identity, whose gradient autograd does not follow any further."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, d_x: Tensor) -> Tensor:
        return d_x.detach() if torch.is_grad_enabled() else d_x


class _AddDerivative(torch.autograd.Function):
    """Returns a problem's output. See `with_second_derivatives`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(constants: Any, out: Tensor, *tensors: Any) -> Tensor:
        return out.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.constants, _, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        if torch_internals.is_batch_of_gradients(d_out):
            # `is_grads_batched` lacks rules for operators that the kernel's backward pass uses.
            places = [place for place, need in enumerate(needed) if need]
            gradients = _first_derivative(ctx.constants, places, d_out, None, *ctx.saved_tensors)
            return None, None, *_placed([None] * len(needed), places, gradients)
        if not torch.is_grad_enabled():
            return None, d_out, *[None] * len(needed)
        tensors = ctx.saved_tensors
        zeros = [
            x.new_zeros(()).expand(x.shape) if need else None
            for x, need in zip(tensors, needed, strict=True)
        ]
        problem = Problem._make(_PROBLEM.join(ctx.constants, tensors))
        return None, d_out, *_attach(zeros, problem, d_out, None)
