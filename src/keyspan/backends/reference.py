"""The dense definition of attention, in float64, differentiated by autograd."""

import math

import torch
from torch import Tensor

from keyspan.backends import devices, dropout
from keyspan.backends.contract import Problem, score_mod_of
from keyspan.backends.products import visible_dots, weighted_sum
from keyspan.backends.upload import dense
from keyspan.score import evaluation


def attention(problem: Problem, dtype: torch.dtype = torch.float64) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp, in `dtype`. MPS has no float64, and gets float32."""
    dtype = torch.float32 if devices.platform(problem.q.device) == "mps" else dtype
    logits, visible = scores(problem, dtype)
    weights, lse = softmax(logits, visible, problem.sinks)
    if problem.seed is not None:
        sequence, head, row, key = evaluation.all_positions(logits)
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
    if (score_mod := score_mod_of(problem)) is None:
        return _cap_and_bias(problem, visible_dots(q, k, visible)), visible
    # The function's -inf hides cells from the product too, so a first pass finds those.
    given = _cap_and_bias(problem, q.detach() @ k.detach().mT).detach()
    visible = evaluation.visible_after(score_mod, given, visible)
    given = _cap_and_bias(problem, visible_dots(q, k, visible))
    return evaluation.modify_for_autograd(score_mod, given, visible), visible


def _cap_and_bias(problem: Problem, scores: Tensor) -> Tensor:
    """Apply what comes before the score function. Autograd supplies the derivative."""
    if problem.softcap:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    if problem.bias is not None:
        scores = scores + problem.bias
    return scores


def softmax(scores: Tensor, visible: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the weights, and the log of their denominator."""
    # The sink is one more column. Without sinks it is -inf, which also serves rows of no keys.
    if sinks is None:
        sink = scores.new_full((1,), -math.inf)
    else:
        sink = sinks.to(scores.dtype)[:, None, None]
    masked = torch.where(visible, scores, -math.inf)
    finite_sink = sink.clamp(max=torch.finfo(scores.dtype).max)  # +inf takes all of the weight
    logits = torch.cat([masked, finite_sink.expand(*scores.shape[:-1], 1)], -1)

    row_max = logits.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    p = torch.exp(logits - row_max)
    row_sum = p.sum(-1, keepdim=True)
    empty = row_sum == 0
    row_sum = torch.where(empty, 1, row_sum)
    lse = torch.where(empty, -math.inf, row_max + row_sum.log())
    lse = torch.where((sink == math.inf) & ~lse.isnan(), sink, lse)
    weights = torch.where(visible, p[..., :-1] / row_sum, 0)
    return weights, lse[..., 0]


def _per_query_head(x: Tensor, q: Tensor) -> Tensor:
    """Repeat each head of keys or values for the query heads that share it."""
    group = q.shape[1] // max(x.shape[1], 1)
    return x.repeat_interleave(group, 1)
