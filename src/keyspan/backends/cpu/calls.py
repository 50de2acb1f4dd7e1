"""The back end's entry points: they cut a call into tasks and launch its kernel."""

import math

import torch

from keyspan.backends.contract import Gradients, Problem, Result, ResultGradient, unfused
from keyspan.backends.cpu.backward import backward_kernel
from keyspan.backends.cpu.decode import decode_kernel, task_bytes
from keyspan.backends.cpu.forward import forward_kernel
from keyspan.backends.cpu.host import LANES
from keyspan.backends.cpu.job import GRAIN, backward_fields, launch
from keyspan.backends.cpu.pages import will_be_filled
from keyspan.backends.cpu.threads import team_size
from keyspan.backends.plan import Plan, plan_of
from keyspan.backends.plan.layout import TILE

_FEW_QUERIES = (
    8  # up to here, keys fill the lanes better than queries do; more, if heads share them
)
_PART_KEYS, _MOST_PARTS = 2048, 16  # by the length alone, so that bits do not depend on the batch


def _team(problem: Problem) -> int:
    (batch, heads, q_len, dim), kv_len = problem.q.shape, problem.k.shape[2]
    return team_size(batch * heads * max(q_len, _FEW_QUERIES) * kv_len * dim)


def forward(problem: Problem, result: Result) -> None:
    plan = plan_of(problem.mask, GRAIN)
    (_, heads, q_len, _), kv_heads = problem.q.shape, problem.k.shape[1]
    if q_len <= (_FEW_QUERIES if heads == kv_heads else GRAIN) and problem.seed is None:
        _decode(problem, result, plan)
    else:
        will_be_filled(result.out)
        launch(forward_kernel, problem, result, plan, _team(problem))


def _decode(problem: Problem, result: Result, plan: Plan) -> None:
    (batch, heads, q_len, _), (_, kv_heads, kv_len, v_dim) = problem.q.shape, problem.v.shape
    group = heads // kv_heads if plan.shape[1] == 1 else 1
    folded = next(n for n in range(min(group, TILE // q_len), 0, -1) if group % n == 0)
    parts = min(math.ceil(kv_len / _PART_KEYS), _MOST_PARTS)
    size, team = task_bytes(folded * q_len, v_dim, parts), _team(problem)
    if parts == 1:
        launch(decode_kernel, problem, result, plan, team, (1, folded), spare=size)
    else:
        states = torch.empty(batch * heads // folded, size, dtype=torch.uint8, device="cpu")
        states[:, :8] = 0
        extra = parts, folded, states.data_ptr()
        launch(decode_kernel, problem, result, plan, team, extra, memory=states)


def backward(
    problem: Problem, result: Result, d_result: ResultGradient, gradients: Gradients
) -> None:
    plan, team, d_bias = plan_of(problem.mask, GRAIN), _team(problem), gradients.bias
    batch, kv_heads, kv_len, _ = problem.k.shape
    batch_span = batch if d_bias is not None and d_bias.shape[0] == 1 else 1
    head_span = kv_heads if d_bias is not None and d_bias.shape[1] == 1 else 1
    heads = batch // batch_span * (kv_heads // head_span)
    parts = 1 if heads >= team else min(math.ceil(2 * team / heads), math.ceil(kv_len / (2 * TILE)))
    order = plan.heaviest_first.ctypes.data if plan.shape[0] > 1 and batch_span == 1 else 0
    # Gradients that are not whole vectors of float32 are summed in spare room.
    dims = [x.shape[3] for x in gradients[1:3] if x.dtype != torch.float32 or x.shape[3] % LANES]
    spare = 64 * math.ceil(kv_len / parts) * sum(math.ceil(dim / 16) for dim in dims)
    will_be_filled(*gradients[:3])
    exact = unfused(problem.q, problem.v, problem.bias, problem.seed)
    extra = parts, 0, 0, order, batch_span, head_span, exact, *backward_fields(d_result, gradients)
    launch(backward_kernel, problem, result, plan, team, extra, spare, (d_result, gradients))
