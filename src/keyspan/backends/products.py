"""Matrix products in plain PyTorch through which nothing hidden passes, not even NaN.

`visible` is a bool tensor that broadcasts to the matrix of scores. `Dots` and `Mix` are each
other's gradients.
"""

import math
from typing import Any

import torch
from torch import Tensor

from keyspan.mask.encoding import is_traced


def matmul(x: Tensor, y: Tensor) -> Tensor:
    """Return `x @ y`. A `y` that all sequences share is not copied for each, as `@` would."""
    if y.shape[0] < x.shape[0]:
        return torch.einsum("bhij,hjk->bhik", x, y[0])
    return x @ y


def mix_visible(weights: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """Return `weights @ values`, for `weights` that are 0 where hidden. It has no gradient."""
    # 0 * NaN is NaN, so what is not finite is added apart, and only where it is seen.
    finite = values.nan_to_num(0, 0, 0)
    result = matmul(weights, finite)
    if values.is_cpu and not is_traced() and torch.equal(finite, values):
        return result
    seen = visible.expand(*visible.shape[:-2], *weights.shape[-2:]).to(values.dtype)
    # NaN counts as both infinities, whose sum is NaN again.
    plus_inf = ~(values < math.inf)
    minus_inf = ~(values > -math.inf)
    sees_plus_inf = seen @ plus_inf.to(values.dtype) > 0
    sees_minus_inf = seen @ minus_inf.to(values.dtype) > 0
    result = torch.where(sees_plus_inf, result + math.inf, result)
    return torch.where(sees_minus_inf, result - math.inf, result)


class _Product(torch.autograd.Function):
    """A function that saves its inputs, in the form that `torch.func` takes."""

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)


class Dots(_Product):
    """`x @ yᵀ` where visible, and 0 elsewhere."""

    @staticmethod
    def forward(x: Tensor, y: Tensor, visible: Tensor) -> Tensor:
        return torch.where(visible, x @ y.mT, 0)

    @staticmethod
    def backward(ctx: Any, d_dots: Tensor) -> tuple[Tensor, Tensor, None]:
        x, y, visible = ctx.saved_tensors
        d_dots = torch.where(visible, d_dots, 0)
        d_x = Mix.apply(d_dots, y, visible)
        d_y = Mix.apply(d_dots.mT, x, visible.mT)
        return d_x, d_y, None


class Mix(_Product):
    """`mix_visible`, with its gradient."""

    @staticmethod
    def forward(weights: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        return mix_visible(weights, values, visible)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        weights, values, visible = ctx.saved_tensors
        d_weights = Dots.apply(d_out, values, visible)
        d_values = Mix.apply(weights.mT, d_out, visible.mT)
        return d_weights, d_values, None
