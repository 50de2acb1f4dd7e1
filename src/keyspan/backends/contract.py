"""What a back end is given, and what it must compute.

Each back end that has kernels of its own defines

    forward(problem: Problem, result: Result) -> None
    backward(problem, result, d_result: ResultGradient, gradients: Gradients) -> None

and fills in tensors that its caller has allocated. No axis is empty. A 4-D tensor may have any
strides. A per-row tensor is a contiguous `(batch, heads, q_len)` in `sum_dtype`.

For one row, with `scores` over its visible keys and `keep` dropout's factors (0 or rescaled):

    forward     row_max = max(scores)
                p = exp(scores - row_max)
                row_sum = sum(p)
                inv_sum = 1 / (row_sum + exp(sink - row_max))
                out = inv_sum * (p * keep) @ v

    backward    d_probs = keep * (d_out @ vᵀ)
                delta = d_out · out
                d_scores = p * (inv_sum * (d_probs - delta) + d_row_sum)

A score is `score_mod(softcap(scale * q·k) + bias)`. A row's softmax is saved as `row_max` and
`row_sum`, not as their log-sum-exp, in which a large `row_max` would round `row_sum` away.

The rule for rows with few keys
-------------------------------
`delta` also equals `inv_sum * sum(p * d_probs)`. In that form the rounding errors of `d_probs`
cancel in `d_probs - delta`, which matters where a row has few keys. PyTorch uses that form where it
has no fused kernel. To stay within twice PyTorch's error, a back end therefore sums `delta` over
the keys if the call is `unfused` and a tile's rows have at most `FEW_KEYS` keys. It may do so more
often, at the cost of two more matrix products.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from keyspan.mask.spans import Spans
from keyspan.score.form import ScoreMod

FEW_KEYS = 32


class Problem(NamedTuple):
    """The inputs of one call."""

    q: Tensor  # (batch, heads, q_len, dim)
    k: Tensor  # (batch, kv_heads, kv_len, dim)
    v: Tensor  # (batch, kv_heads, kv_len, v_dim)
    mask: Spans | Tensor  # or 4-D bool. Only batch and heads may be 1; other strides may be 0
    bias: Tensor | None  # 4-D, any axis 1; in q's dtype or float32. -inf hides
    sinks: Tensor | None  # (heads,), contiguous, in sum_dtype
    seed: Tensor | None  # dropout's, an int64 scalar on q's device
    scale: float
    softcap: float  # 0 is none
    dropout: float  # the share of weights to drop
    # The fields of a `ScoreMod`, one by one, since an operator takes no nested record.
    score_record: str = ""
    score_tensors: Sequence[Tensor] = ()
    score_floats: Sequence[float] = ()
    score_ints: Sequence[int] = ()


def score_mod_of(problem: Problem) -> ScoreMod | None:
    """The call's score function, if it has one. Where that gives `-inf`, it hides the key."""
    if not problem.score_record:
        return None
    return ScoreMod(
        problem.score_record, problem.score_tensors, problem.score_floats, problem.score_ints
    )


class Result(NamedTuple):
    """What the forward pass writes, and the backward pass reads."""

    out: Tensor  # in q's dtype, or in sum_dtype
    row_max: Tensor  # the greatest visible score, and the lowest finite number if there is none
    row_sum: Tensor  # without the sink, so 0 where the row sees nothing


class ResultGradient(NamedTuple):
    """What the backward pass is given beside the problem and its result."""

    out: Tensor  # the gradient of `out`
    row_sum: Tensor | None  # the gradient of `row_sum`
    inv_sum: Tensor  # per row, as above; 0 where the row sees nothing
    trained: Sequence[int] = ()  # the numbers of the `score_tensors` that need a gradient


class Gradients(NamedTuple):
    """What the backward pass writes."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None  # zeros to add to: contiguous, in sum_dtype, of bias's shape, with all keys
    delta: Tensor  # per row, as above; may be left unset where the row sees nothing
    score_tensors: Sequence[Tensor] = ()  # contiguous, one like each tensor that is `trained`


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which products of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def unfused(problem: Problem) -> bool:
    """Whether PyTorch may have no fused kernel for these features, whatever the strides."""
    if problem.bias is not None or problem.score_record or problem.seed is not None:
        return True
    return problem.q.shape[3] != problem.v.shape[3]


def few_keys(block: int) -> int:
    """The most keys computed for a row of `FEW_KEYS` adjacent ones, in aligned blocks of keys.

    >>> few_keys(1), few_keys(64)
    (32, 128)
    """
    blocks = 1 + math.ceil((FEW_KEYS - 1) / block)
    return blocks * block
