"""Matrix products in plain PyTorch through which nothing hidden passes, not even NaN.

`visible` is a bool tensor that broadcasts to the matrix of scores. `visible_dots` and
`weighted_sum` are each other's gradients, and each is its own tangent, so derivatives of any order
hide as much as the products do.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from keyspan import torch_internals


def matmul(x: Tensor, y: Tensor) -> Tensor:
    """Return `x @ y`. A `y` that all sequences share is not copied for each, as `@` would."""
    if x.ndim == 4 and y.shape[0] < x.shape[0]:
        # Not `einsum` or `flatten`, for which `is_grads_batched` has no rule.
        batch, heads, rows, inner = x.shape
        product = x.transpose(0, 1).reshape(1, heads, batch * rows, inner) @ y
        return product.view(heads, batch, rows, y.shape[3]).transpose(0, 1)
    return x @ y


def nan_safe_matmul(weights: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """Return `weights @ values`, for `weights` that are 0 where hidden. It has no gradient."""
    # 0 * NaN is NaN, so what is not finite is added apart, and only where it is seen.
    finite = values.nan_to_num(0, 0, 0)
    result = matmul(weights, finite)
    if values.is_cpu and _is_readable(values) and torch.equal(finite, values):
        return result
    seen = visible.expand(*visible.shape[:-2], *weights.shape[-2:]).to(values.dtype)
    # NaN counts as both infinities, whose sum is NaN again.
    plus_inf = ~(values < math.inf)
    minus_inf = ~(values > -math.inf)
    sees_plus_inf = seen @ plus_inf.to(values.dtype) > 0
    sees_minus_inf = seen @ minus_inf.to(values.dtype) > 0
    result = torch.where(sees_plus_inf, result + math.inf, result)
    return torch.where(sees_minus_inf, result - math.inf, result)


def _is_readable(x: Tensor) -> bool:
    return not torch_internals.is_traced() and torch_internals.has_storage(x)


def visible_dots(x: Tensor, y: Tensor, visible: Tensor) -> Tensor:
    """Return `x @ yᵀ` where visible, and 0 elsewhere."""
    return (_DotsWithTangent if _needs_tangent_rule() else _Dots).apply(x, y, visible)


def weighted_sum(weights: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """Return `nan_safe_matmul`, with its derivatives."""
    return (_SumWithTangent if _needs_tangent_rule() else _Sum).apply(weights, values, visible)


def _needs_tangent_rule() -> bool:
    """`torch.compile` refuses a function that has one."""
    return not torch.compiler.is_dynamo_compiling()


class _Product(torch.autograd.Function):
    """A function that saves its inputs, in the form that `torch.func` takes."""

    @classmethod
    def vmap(cls, info: Any, axes: Sequence[int | None], *inputs: Tensor) -> tuple[Tensor, int]:
        """Make the mapped axis one more leading axis of the product."""
        mapped = [
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(inputs, axes, strict=True)
        ]
        return cls.apply(*mapped), 0

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        if _needs_tangent_rule():
            ctx.save_for_forward(*inputs)


class _Dots(_Product):
    @staticmethod
    def forward(x: Tensor, y: Tensor, visible: Tensor) -> Tensor:
        return torch.where(visible, x @ y.transpose(-2, -1), 0)  # ONNX's old exporter lacks `mT`

    @staticmethod
    def backward(ctx: Any, d_dots: Tensor) -> tuple[Tensor, Tensor, None]:
        x, y, visible = ctx.saved_tensors
        d_dots = torch.where(visible, d_dots, 0)
        d_x = weighted_sum(d_dots, y, visible)
        d_y = weighted_sum(d_dots.mT, x, visible.mT)
        return d_x, d_y, None


class _Sum(_Product):
    @staticmethod
    def forward(weights: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        return nan_safe_matmul(weights, values, visible)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        weights, values, visible = ctx.saved_tensors
        d_weights = visible_dots(d_out, values, visible)
        d_values = weighted_sum(weights.mT, d_out, visible.mT)
        return d_weights, d_values, None


def _tangent(
    product: Callable[..., Tensor], ctx: Any, a_tangent: Tensor, b_tangent: Tensor, _: None
) -> Tensor:
    """Apply the product rule to `product(a, b, visible)`."""
    a, b, visible = ctx.saved_tensors
    # PyTorch turns forward mode off here, so an outer `jvp` would silently miss these terms.
    with torch_internals.set_forward_grad_enabled(True):
        a, b = forward_ad.unpack_dual(a).primal, forward_ad.unpack_dual(b).primal
        return product(a_tangent, b, visible) + product(a, b_tangent, visible)


class _DotsWithTangent(_Dots):
    jvp = staticmethod(functools.partial(_tangent, visible_dots))


class _SumWithTangent(_Sum):
    jvp = staticmethod(functools.partial(_tangent, weighted_sum))
