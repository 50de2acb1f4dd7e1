"""The forward and the backward pass, one step at a time.

A pass first runs as if every number were finite, when a weight of 0 is enough to hide a key. If
the result says otherwise it runs again with *care*, which changes no bit of what was right.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from keyspan.backends import dropout
from keyspan.backends.contract import Gradients, Problem, Result, ResultGradient, sum_dtype, unfused
from keyspan.backends.portable.steps import Step, by_cell, steps_of
from keyspan.backends.products import mix_visible


class _Scores(NamedTuple):
    q: Tensor  # scaled
    k: Tensor
    s: Tensor  # -inf where hidden
    tanh: Tensor | None
    hidden: Tensor | None  # only with care, and where anything is


class _Pass:
    """A problem with its tensors on the five axes of `steps`, and what both passes do with it."""

    def __init__(self, problem: Problem, care: bool) -> None:
        self.problem, self.care, self.dtype = problem, care, sum_dtype(problem.q.dtype)
        self.q, self.k, self.v = self.by_row(problem.q), by_key(problem.k), by_key(problem.v)
        self.bias = None if problem.bias is None else by_cell(problem.bias, problem)

    def by_row(self, x: Tensor) -> Tensor:
        """From `(batch, heads, q_len, dim)`, or from one number a row."""
        return by_cell(x if x.ndim == 4 else x[..., None], self.problem)[:, :, :, :, None]

    def rows(self, step: Step, x: Tensor) -> Tensor:
        return step.place.take(x)[:, :, :, :, 0].to(self.dtype)

    def keys(self, step: Step, x: Tensor, mixed: bool) -> Tensor:
        # Care multiplies by a copy, and a product's last bits may depend on where its factor lies.
        copy = mixed and (bool(step.hidden) or self.bias is not None)
        return step.place.take(x)[:, :, 0, 0].to(self.dtype, copy=copy)

    def scores(self, step: Step, k: Tensor) -> _Scores:
        softcap, tanh = self.problem.softcap, None
        q = self.rows(step, self.q) * self.problem.scale
        s = _times(q, k.mT)
        if softcap:
            tanh = s.div_(softcap).tanh_()
            s = tanh * softcap
        bias = None if self.bias is None else step.place.take(self.bias)
        if bias is not None:
            s += bias
        if not self.care or not (step.hidden or bias is not None):
            for keys, cells in step.hidden:
                s[..., keys].add_(s.new_zeros(cells.shape).masked_fill_(cells, -math.inf))
            return _Scores(q, k, s, tanh, None)
        hidden = torch.zeros_like(s, dtype=torch.bool)
        for keys, cells in step.hidden:
            hidden[..., keys] |= cells
        if bias is not None:
            hidden |= bias == -math.inf
        return _Scores(q, k, s.masked_fill_(hidden, -math.inf), tanh, hidden)

    def kept(self, step: Step) -> Tensor | None:
        """Which weights dropout keeps."""
        seed, (batch, heads, q_len, _) = self.problem.seed, self.problem.q.shape
        if seed is None:
            return None
        shapes = (batch, heads, 1, 1), (1, 1, q_len, 1), (1, 1, 1, self.problem.k.shape[2])
        counts = [
            torch.arange(math.prod(shape), device=seed.device).view(shape) for shape in shapes
        ]
        head, row, key = [step.place.take(by_cell(count, self.problem)) for count in counts]
        return dropout.kept(seed, head, row, key, self.problem.dropout)


def by_key(x: Tensor) -> Tensor:
    return x[:, :, None, None]


def _times(rows: Tensor, matrix: Tensor, hidden: Tensor | None = None) -> Tensor:
    """`rows @ matrix`, with a group's query heads as one run of rows."""
    folded = rows.flatten(2, 3)
    product = (
        folded @ matrix if hidden is None else mix_visible(folded, matrix, ~hidden.flatten(2, 3))
    )
    return product.unflatten(2, rows.shape[2:4])


def _per_key(cells: Tensor, rows: Tensor, hidden: Tensor | None) -> Tensor:
    """`cellsᵀ @ rows`, summed over a group's query heads."""
    cells, rows = cells.flatten(2, 3).mT, rows.flatten(2, 3)
    return by_key(
        cells @ rows if hidden is None else mix_visible(cells, rows, ~hidden.flatten(2, 3).mT)
    )


def _exp_(x: Tensor) -> Tensor:
    """On a CPU, `exp_` takes three times as long as this, and more on -inf."""
    return x.mul_(math.log2(math.e)).exp2_()


def _clear(cells: Tensor, hidden: Tensor | None) -> Tensor:
    return cells if hidden is None else cells.masked_fill_(hidden, 0)


def _with_care_if_needed(problem: Problem, run: Callable[[_Pass], list[Tensor]]) -> None:
    with torch.autocast(problem.q.device.type, enabled=False):
        results = run(_Pass(problem, care=False))
        if not math.isfinite(sum(x.sum(dtype=sum_dtype(x.dtype)) for x in results)):
            run(_Pass(problem, care=True))


def forward(problem: Problem, result: Result) -> None:
    _with_care_if_needed(problem, lambda call: _forward(call, result))


def _forward(call: _Pass, result: Result) -> list[Tensor]:
    problem, lowest = call.problem, torch.finfo(call.dtype).min
    result.out.zero_(), result.row_max.fill_(lowest), result.row_sum.zero_()
    targets = [call.by_row(x) for x in result]
    sinks = None if problem.sinks is None else call.by_row(problem.sinks[None, :, None])
    for step in steps_of(problem):
        _, _, s, _, hidden = call.scores(step, call.keys(step, call.k, mixed=False))
        peak = s.amax(-1, keepdim=True).clamp_(min=lowest)
        e = _exp_(s.sub_(peak))
        total = e.sum(-1, keepdim=True)
        if (kept := call.kept(step)) is not None:
            e *= kept
        whole = total if sinks is None else total + (call.rows(step, sinks) - peak).exp_()
        inverse = (dropout.rescale(problem.dropout) / whole).masked_fill_(total == 0, 0)
        out = _times(e, call.keys(step, call.v, mixed=True), hidden).mul_(inverse)
        for target, part in zip(targets, (out, peak, total), strict=True):
            step.place.put(target, part[..., None, :])
    return [result.out]


def backward(
    problem: Problem, result: Result, d_result: ResultGradient, gradients: Gradients
) -> None:
    d_k, d_v = [
        x if x.dtype == sum_dtype(x.dtype) else torch.empty_like(x, dtype=sum_dtype(x.dtype))
        for x in (gradients.k, gradients.v)
    ]
    sums = gradients._replace(k=d_k, v=d_v)
    _with_care_if_needed(problem, lambda call: _backward(call, result, d_result, sums))
    gradients.k.copy_(d_k), gradients.v.copy_(d_v)


def _backward(
    call: _Pass, result: Result, d_result: ResultGradient, gradients: Gradients
) -> list[Tensor]:
    filled = [x.zero_() for x in gradients[:4] if x is not None]
    saved = [call.by_row(x) for x in (result.row_max, d_result.out, d_result.inv_sum)]
    out, d_q, deltas = map(call.by_row, (result.out, gradients.q, gradients.delta))
    from_keys = unfused(call.problem.q, call.problem.v, call.problem.bias, call.problem.seed)
    for step in steps_of(call.problem):
        peak, flowing, inverse = [call.rows(step, x) for x in saved]
        d_out = flowing * (inverse * dropout.rescale(call.problem.dropout))
        q, k, s, tanh, hidden = call.scores(step, call.keys(step, call.k, mixed=True))
        e, kept = _clear(_exp_(s.sub_(peak)), hidden), call.kept(step)
        step.place.add(
            by_key(gradients.v), _per_key(e if kept is None else e * kept, d_out, hidden)
        )
        slope = _times(d_out, call.keys(step, call.v, mixed=False).mT)
        slope = slope if kept is None else slope.mul_(kept)
        if from_keys:
            delta = (_clear(slope, hidden) * e).sum(-1, keepdim=True)
        else:
            delta = (flowing * call.rows(step, out)).sum(-1, keepdim=True)
        step.place.put(deltas, delta[..., None])
        shift = delta * inverse
        if d_result.row_sum is not None:
            shift -= call.rows(step, call.by_row(d_result.row_sum))
        slope = _clear(slope.sub_(shift).mul_(e), hidden)
        if gradients.bias is not None:
            step.place.add(by_cell(gradients.bias, call.problem), slope)
        if tanh is not None:
            slope = _clear(slope.mul_(tanh.square_().neg_().add_(1)), hidden)
        step.place.put(d_q, _times(slope, k, hidden).mul_(call.problem.scale)[..., None, :])
        step.place.add(by_key(gradients.k), _per_key(slope, q, hidden))
    return filled[:3]
