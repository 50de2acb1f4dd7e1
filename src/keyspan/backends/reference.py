"""The dense definition of attention, in float64, differentiated by autograd."""

import math

import torch
from torch import Tensor

from keyspan.backends import devices, dropout
from keyspan.backends.contract import Problem
from keyspan.backends.products import visible_dots, weighted_sum
from keyspan.backends.upload import dense


def attention(problem: Problem, dtype: torch.dtype = torch.float64) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp, in `dtype`. MPS has no float64, and gets float32."""
    dtype = torch.float32 if devices.platform(problem.q.device) == "mps" else dtype
    logits, visible = scores(problem, dtype)
    weights, lse = softmax(logits, visible, problem.sinks)
    if problem.seed is not None:
        sequence, head, row, key = _positions(logits)
        heads = logits.shape[1]
        kept = dropout.kept(problem.seed, sequence * heads + head, row, key, problem.dropout)
        weights = weights * kept * dropout.rescale(problem.dropout)
    v = _per_query_head(problem.v.to(dtype), problem.q)
    return weighted_sum(weights, v, visible), lse


def scores(problem: Problem, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the scores in `dtype`, and which of them are visible."""
    q = problem.q.to(dtype) * problem.scale
    k = _per_query_head(problem.k.to(dtype), q)
    visible = dense(problem.mask, q.device)
    if problem.bias is not None:
        visible = visible & (problem.bias != -math.inf)
    return _modify_scores(problem, visible_dots(q, k, visible)), visible


def _modify_scores(problem: Problem, scores: Tensor) -> Tensor:
    """Apply every feature that changes the scaled `q @ kᵀ`. Autograd supplies the derivative.

    A feature that depends on where a score lies gets that from `_positions`.
    """
    if problem.softcap:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    if problem.bias is not None:
        scores = scores + problem.bias
    return scores


def _positions(scores: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The sequence, head, row and key of each score, as int64 tensors that broadcast."""
    sequence, head, row, key = [torch.arange(size, device=scores.device) for size in scores.shape]
    return sequence[:, None, None, None], head[:, None, None], row[:, None], key


def softmax(scores: Tensor, visible: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the weights, and the log of their denominator."""
    # The sink is one more column. Without sinks it is -inf, which also serves rows of no keys.
    if sinks is None:
        sink = scores.new_full((1,), -math.inf)
    else:
        sink = sinks.to(scores.dtype)[:, None, None]
    masked = torch.where(visible, scores, -math.inf)
    logits = torch.cat([masked, sink.expand(*scores.shape[:-1], 1)], -1)

    row_max = logits.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    p = torch.exp(logits - row_max)
    row_sum = p.sum(-1, keepdim=True)
    empty = row_sum == 0
    row_sum = torch.where(empty, 1, row_sum)
    lse = torch.where(empty, -math.inf, row_max + row_sum.log())
    weights = torch.where(visible, p[..., :-1] / row_sum, 0)
    return weights, lse[..., 0]


def _per_query_head(x: Tensor, q: Tensor) -> Tensor:
    """Repeat each head of keys or values for the query heads that share it."""
    group = q.shape[1] // max(x.shape[1], 1)
    return x.repeat_interleave(group, 1)
