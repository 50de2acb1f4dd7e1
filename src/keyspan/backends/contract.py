"""What `ops` hands to a back end.

The `cpu`, `triton` and `portable` modules each define

    forward(problem: Problem, result: Result) -> None
    backward(problem, result, d_result: ResultGradient, gradients: Gradients) -> None

and fill in tensors that `ops` has allocated. No axis is empty, any tensor of `q`'s rank may have
any strides, and per-row tensors are contiguous `(batch, heads, q_len)` in `sum_dtype`.

With `s` a row's visible scores, `e = exp(s - peak)` and `keep` dropout's factors (0 or rescaled):

    total = sum(e)                        inverse = 1 / (total + exp(sink - peak))
    out = inverse * (e * keep) @ v        delta = d_result.out · out
    slope = e * (inverse * (keep * d_result.out @ vᵀ - delta) + d_result.row_sum)

`slope` is the gradient of the scores, and so of the bias. A row's softmax is saved as `peak` and
`total`, not as their log-sum-exp, in which a large peak would swallow the total.

`delta` is also `inverse * sum(e * keep * d_result.out @ vᵀ)`. In that form the rounding of those
products cancels in `slope`, which matters where a row has few keys. PyTorch uses it where it has no
fused kernel, so to stay within twice its error a back end does too, for tiles with few keys.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from keyspan.mask import spans
from keyspan.mask.spans import Spans


class Problem(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Spans | Tensor  # or 4-D bool. Only batch and heads may be 1; other strides may be 0
    bias: Tensor | None  # 4-D, any axis 1; in q's dtype or float32. -inf hides
    sinks: Tensor | None  # (heads,), contiguous, in sum_dtype
    seed: Tensor | None  # dropout's, an int64 scalar on q's device
    scale: float
    softcap: float  # 0 is none
    dropout: float


class Result(NamedTuple):
    out: Tensor  # in q's dtype, or in sum_dtype
    row_max: Tensor  # the greatest visible score, and the lowest finite number if there is none
    row_sum: Tensor  # without the sink, so 0 where the row sees nothing


class ResultGradient(NamedTuple):
    out: Tensor  # the gradient of `out`
    row_sum: Tensor | None  # the gradient of `row_sum`
    inv_sum: Tensor  # 0 where the row sees nothing


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None  # zeros to add to: contiguous, in sum_dtype, of bias's shape, with all keys
    delta: Tensor  # may be left unset where the row sees nothing


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which products of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def unfused(q: Tensor, v: Tensor, bias: Tensor | None, seed: Tensor | None) -> bool:
    """Whether PyTorch may have no fused kernel for these features, whatever the strides."""
    return bias is not None or seed is not None or q.shape[3] != v.shape[3]


def dense(mask: Spans | Tensor, device: torch.device) -> Tensor:
    """A mask as a bool tensor."""
    return (torch.from_numpy(spans.to_dense(mask)) if isinstance(mask, Spans) else mask).to(device)
