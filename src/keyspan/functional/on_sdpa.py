"""How a call reaches the `sdpa` back end, which runs outside keyspan's operator where it can.

There PyTorch's own autograd follows it, so the backward pass does not repeat the forward one.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from keyspan import torch_internals
from keyspan.backends import devices, sdpa
from keyspan.backends.contract import Problem
from keyspan.functional import checks, dense
from keyspan.functional.attention_op import attention_forward
from keyspan.mask.core import Mask, spans_of
from keyspan.mask.spans import Spans


def attention_on_sdpa(problem: Problem, mask: Mask | Tensor | None) -> Tensor:
    """Return the output of `problem`, whose mask the caller gave as `mask`."""
    q, bias = problem.q, problem.bias
    if bias is not None:
        # Under autocast PyTorch rounds a float32 bias too. Otherwise the call runs in float32.
        problem = problem._replace(bias=checks.autocast(bias))
    is_empty = q.numel() == 0 or problem.k.numel() == 0
    # A tracer must not read the spans, so it gets the operator. Its backward pass runs the kernels
    # again, and could not repeat PyTorch's dropout: that needs the mask as a tensor.
    hides_spans = isinstance(mask, Mask) and torch_internals.is_recorded()
    if is_empty or (hides_spans and not problem.dropout):
        return attention_forward(problem, "sdpa").out.to(q.dtype)
    if hides_spans:
        return sdpa.attention(problem._replace(mask=checks.dense_mask(mask, q)))
    attend: Any = sdpa.attention
    if isinstance(mask, Mask):
        devices.refuse_capture(q.device)
        attend = functools.partial(_attend_with_spans, spans_of(mask))
    elif mask is not None and mask.device != q.device and not torch.compiler.is_dynamo_compiling():
        devices.refuse_capture(q.device)
    # The dense definition could not repeat PyTorch's dropout either.
    return attend(problem) if problem.dropout else dense.with_second_derivatives(attend, problem)


def _attend_with_spans(mask: Spans, problem: Problem) -> Tensor:
    return sdpa.attention(problem._replace(mask=mask))
