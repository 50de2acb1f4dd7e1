"""Score functions in plain PyTorch, on any part of the scores."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from keyspan.score.derivative import derivative_of
from keyspan.score.form import ScoreMod, any_fault, fault_error, form_of
from keyspan.score.steps import Step, ordered


class Positions(NamedTuple):
    """Where some cells are: int64 tensors that broadcast to their scores."""

    batch: Tensor
    head: Tensor
    q_idx: Tensor
    kv_idx: Tensor


def all_positions(scores: Tensor) -> Positions:
    """The positions of whole `(batch, heads, q_len, kv_len)` scores."""
    batch, head, q_idx, kv_idx = (torch.arange(n, device=scores.device) for n in scores.shape)
    return Positions(batch[:, None, None, None], head[:, None, None], q_idx[:, None], kv_idx)


# Every other operation is the function of its name in `torch`.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "quotient": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
}


def _widest_float(device: torch.device) -> torch.dtype:
    """Also the type in which to add at indices: in float32, a CPU's threads add in any order."""
    return torch.float32 if device.type == "mps" else torch.float64


def _evaluate(
    outputs: Sequence[Step],
    score_mod: ScoreMod,
    inputs: dict[str, Tensor],
    visible: Tensor | None = None,
) -> list[Tensor]:
    """The values of `outputs`. Given `visible`, autograd takes nothing from the other cells."""
    steps, device = ordered(outputs), inputs["score"].device
    last_use = {operand: step for step in steps for operand in step.operands}
    values: dict[Step, Tensor] = {}
    for step in steps:
        operands = [values[x] for x in step.operands]
        if step.op in inputs:
            value = inputs[step.op].to(step.dtype)
        elif step.op == "constant":
            value = torch.full((), step.value, dtype=step.dtype, device=device)
        elif step.op == "int":
            value = torch.full((), score_mod.ints[int(step.value)], dtype=step.dtype, device=device)
        elif step.op == "float":
            number = score_mod.floats[int(step.value)]
            value = torch.full((), number, dtype=_widest_float(device), device=device)
        elif step.op == "read":
            value = _read(score_mod.tensors[int(step.value)], operands, visible is not None)
        elif step.op == "cast":
            value = operands[0].to(step.dtype)
        else:
            function = _FUNCTIONS[step.op] if step.op in _FUNCTIONS else getattr(torch, step.op)
            value = function(*operands)
        if visible is not None and step.op in ("score", "read") and value.is_floating_point():
            value = torch.where(visible, value, value.detach())
        values[step] = value
        for operand in step.operands:
            if last_use[operand] is step and operand not in outputs:
                values.pop(operand, None)
    return [values[step] for step in outputs]


def _read(tensor: Tensor, indices: list[Tensor], for_autograd: bool) -> Tensor:
    source = tensor
    if for_autograd and tensor.requires_grad:
        source = tensor.to(_widest_float(tensor.device))
    # An index without axes would be read on the host.
    return source[tuple(torch.atleast_1d(x) for x in indices)].to(tensor.dtype)


def modify(score_mod: ScoreMod, scores: Tensor, positions: Positions, visible: Tensor) -> Tensor:
    """The function of `scores`, and `-inf` in the cells that are not `visible`."""
    form = form_of(score_mod.record)
    fault = any_fault(form)
    outputs = [form.result] if fault is None else [form.result, fault]
    result, *faults = _evaluate(outputs, score_mod, {"score": scores, **positions._asdict()})
    if faults and (faults[0] & visible).any():
        raise fault_error(score_mod)
    return torch.where(visible, result.to(scores.dtype).expand_as(scores), -math.inf)


def modify_for_autograd(
    score_mod: ScoreMod, scores: Tensor, visible: Tensor
) -> tuple[Tensor, Tensor]:
    """The function of whole scores, and the cells that it leaves visible."""
    positions = all_positions(scores)
    detached = score_mod._replace(tensors=[x.detach() for x in score_mod.tensors])
    visible = modify(detached, scores.detach(), positions, visible) != -math.inf
    inputs = {"score": scores, **positions._asdict()}
    (result,) = _evaluate([form_of(score_mod.record).result], score_mod, inputs, visible)
    return torch.where(visible, result.to(scores.dtype), -math.inf), visible


def zero_gradients(score_mod: ScoreMod, trained: Sequence[int]) -> dict[int, Tensor]:
    """For the tensors with these numbers, sums to which `differentiate` can add."""
    tensors = {number: score_mod.tensors[number] for number in trained}
    return {n: x.new_zeros(x.shape, dtype=_widest_float(x.device)) for n, x in tensors.items()}


def differentiate(
    score_mod: ScoreMod,
    scores: Tensor,
    positions: Positions,
    d_result: Tensor,
    d_tensors: dict[int, Tensor],
) -> Tensor:
    """The gradient of the `scores` that `modify` took. Those of tensors are added to `d_tensors`.

    `d_result` must be 0 in hidden cells, and so is what comes back.
    """
    derivative = derivative_of(score_mod.record, tuple(d_tensors))
    outputs = [derivative.d_score]
    for read, d_read in derivative.d_reads.items():
        outputs += [d_read, *read.operands]
    inputs = {"score": scores, "d_result": d_result, **positions._asdict()}
    values = dict(zip(outputs, _evaluate(outputs, score_mod, inputs), strict=True))
    for read, d_read in derivative.d_reads.items():
        total = d_tensors[int(read.value)]
        if read.operands:
            indices = torch.broadcast_tensors(*[torch.atleast_1d(values[x]) for x in read.operands])
            terms = values[d_read].sum_to_size(indices[0].shape)
            total.index_put_(indices, terms.to(total.dtype), accumulate=True)
        else:
            total += values[d_read].sum()
    return values[derivative.d_score].to(d_result.dtype).expand_as(d_result)
