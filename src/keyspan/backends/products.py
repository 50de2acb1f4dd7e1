"""Matrix products in plain PyTorch through which nothing hidden passes, not even NaN.

`visible` is a bool tensor that broadcasts to the matrix of scores. The two products are each
other's gradients.
"""

import math
from typing import Any

import torch
from torch import Tensor

from keyspan.mask.encoding import is_traced


def mix_visible(weights: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """`weights @ values`, for `weights` that are 0 where hidden. It has no gradient of its own."""
    finite = values.nan_to_num(0, 0, 0)
    if not (is_traced() or values.is_meta) and torch.equal(finite, values):
        return weights @ values
    # 0 * NaN is NaN, so what is not finite is added apart, and only where it is seen.
    seen = visible.expand(*visible.shape[:-2], *weights.shape[-2:]).to(values.dtype)
    up, down = [
        seen @ (~side).to(values.dtype) > 0 for side in (values < math.inf, values > -math.inf)
    ]
    result = weights @ finite
    result = torch.where(up, result + math.inf, result)
    return torch.where(down, result - math.inf, result)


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
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, Tensor, None]:
        x, y, visible = ctx.saved_tensors
        slopes = torch.where(visible, slopes, 0)
        return Mix.apply(slopes, y, visible), Mix.apply(slopes.mT, x, visible.mT), None


class Mix(_Product):
    """`mix_visible`, with its gradient."""

    @staticmethod
    def forward(weights: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        return mix_visible(weights, values, visible)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        weights, values, visible = ctx.saved_tensors
        return (
            Dots.apply(upstream, values, visible),
            Mix.apply(weights.mT, upstream, visible.mT),
            None,
        )
