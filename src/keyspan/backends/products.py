"""Matrix products in plain PyTorch through which nothing hidden passes, not even NaN.

`visible` is a bool tensor that broadcasts to the matrix of scores. The two products are each
other's gradients.
"""

import math
from typing import Any

import torch
from torch import Tensor


def mix_visible(weights: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """`weights @ values`, for `weights` that are 0 where hidden. It has no gradient of its own."""
    finite = values.nan_to_num(0, 0, 0)
    if not torch.compiler.is_compiling() and torch.equal(finite, values):
        return weights @ values
    # 0 * NaN is NaN, so what is not finite is added apart, and only where it is seen.
    seen = visible.expand(*visible.shape[:-2], *weights.shape[-2:]).to(values.dtype)
    up, down = [
        seen @ (~side).to(values.dtype) > 0 for side in (values < math.inf, values > -math.inf)
    ]
    result = weights @ finite
    result = torch.where(up, result + math.inf, result)
    return torch.where(down, result - math.inf, result)


class Dots(torch.autograd.Function):
    """`x @ yᵀ` where visible, and 0 elsewhere."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, visible: Tensor) -> Tensor:
        ctx.save_for_backward(x, y, visible)
        return torch.where(visible, x @ y.mT, 0)

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, Tensor, None]:
        x, y, visible = ctx.saved_tensors
        slopes = torch.where(visible, slopes, 0)
        return Mix.apply(slopes, y, visible), Mix.apply(slopes.mT, x, visible.mT), None


class Mix(torch.autograd.Function):
    """`mix_visible`, with its gradient."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        ctx.save_for_backward(weights, values, visible)
        return mix_visible(weights, values, visible)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        weights, values, visible = ctx.saved_tensors
        return (
            Dots.apply(upstream, values, visible),
            Mix.apply(weights.mT, upstream, visible.mT),
            None,
        )
