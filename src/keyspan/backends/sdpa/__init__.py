"""Attention on PyTorch's own fused kernels, for any device.

    routes      picks the kernel calls for a mask, and cuts the tensors up for them
    pieces      finds the independent pieces of a mask that `varlen_attn` can run
    kernels     makes one call, in the form that PyTorch's fastest kernel takes
    nan_safe    keeps hidden NaN from crossing that call

Eager calls use `attention`, which autograd follows. `forward` and `backward` serve keyspan's
operator, through which `torch.compile` and other tracers reach a `Mask` without reading it.
"""

import torch

from keyspan import torch_internals
from keyspan.backends.contract import Gradients, Problem, Result, ResultGradient
from keyspan.backends.sdpa.routes import attention

__all__ = ["attention", "backward", "forward"]


def forward(problem: Problem, result: Result) -> None:
    """Fill in `result.out`. PyTorch does not return its softmax, so the rest is zeros."""
    result.out.copy_(attention(problem))
    result.row_max.zero_()
    result.row_sum.zero_()


def backward(
    problem: Problem, result: Result, d_result: ResultGradient, gradients: Gradients
) -> None:
    """Run the forward pass again under autograd, and fill in `gradients`. There is no dropout."""
    names = ["q", "k", "v"] if gradients.bias is None else ["q", "k", "v", "bias"]
    with torch_internals.autograd_inside_operator():
        leaves = {name: getattr(problem, name).detach().requires_grad_() for name in names}
        out = attention(problem._replace(**leaves))
        found = torch.autograd.grad(out, list(leaves.values()), d_result.out.detach())
    for name, gradient in zip(names, found, strict=True):
        getattr(gradients, name).copy_(gradient)
