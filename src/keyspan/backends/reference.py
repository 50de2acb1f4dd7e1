"""The dense definition of attention, in float64, differentiated by autograd."""

import math

import torch
from torch import Tensor

from keyspan.backends import dropout
from keyspan.backends.contract import Problem, dense
from keyspan.backends.products import Dots, Mix


def _per_query_head(x: Tensor, q: Tensor) -> Tensor:
    return x.to(q.dtype).repeat_interleave(q.shape[1] // max(x.shape[1], 1), 1)


def scores(problem: Problem, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The scores in `dtype`, and which of them are visible."""
    q, bias, softcap = problem.q.to(dtype), problem.bias, problem.softcap
    visible = dense(problem.mask, q.device)
    if bias is not None:
        visible = visible & (bias != -math.inf)
    s = Dots.apply(q * problem.scale, _per_query_head(problem.k, q), visible)
    if softcap:
        s = softcap * torch.tanh(s / softcap)
    return (s if bias is None else s + bias), visible


def softmax(s: Tensor, visible: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The weights, and the log of their denominator."""
    sink = s.new_full((1,), -math.inf) if sinks is None else sinks.to(s.dtype)[:, None, None]
    logits = torch.cat([torch.where(visible, s, -math.inf), sink.expand(*s.shape[:-1], 1)], -1)
    peak = logits.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(s.dtype).min)
    e = (logits - peak).exp()
    empty = e.sum(-1, keepdim=True) == 0
    total = torch.where(empty, 1, e.sum(-1, keepdim=True))
    lse = torch.where(empty, -math.inf, peak + total.log())
    return torch.where(visible, e[..., :-1] / total, 0), lse[..., 0]


def attention(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, in float64."""
    s, visible = scores(problem, torch.float64)
    weights, lse = softmax(s, visible, problem.sinks)
    if problem.seed is not None:
        b, h, i, j = [torch.arange(size, device=s.device) for size in s.shape]
        heads = (b[:, None] * len(h) + h)[..., None, None]
        keep = dropout.kept(problem.seed, heads, i[:, None], j, problem.dropout)
        weights = weights * keep * dropout.rescale(problem.dropout)
    return Mix.apply(weights, _per_query_head(problem.v, s), visible), lse
