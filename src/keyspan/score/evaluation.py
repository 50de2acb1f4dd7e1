"""Score functions in plain PyTorch, on any part of the scores."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from keyspan.mask.encoding import untraced
from keyspan.mask.onnx_forms import require_false
from keyspan.score.derivative import derivative_of
from keyspan.score.form import ScoreIndexError, ScoreMod, any_fault, fault_message, form_of
from keyspan.score.steps import POSITIONS, Step, ordered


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


def widest_float(device: torch.device) -> torch.dtype:
    """float64 where `device` has it. In float32, a CPU's threads add at indices in any order."""
    return torch.float32 if device.type == "mps" else torch.float64


def _inputs(scores: Tensor, positions: Positions) -> dict[str, Tensor]:
    return {"score": scores, **dict(zip(POSITIONS, positions, strict=True))}


def _evaluate(
    outputs: Sequence[Step],
    score_mod: ScoreMod,
    inputs: dict[str, Tensor],
    visible: Tensor | None = None,
) -> Iterator[Tensor]:
    """Yield the values of `outputs`. Given `visible`, autograd takes nothing from other cells.

    A value may be as large as the scores, so each is dropped after its last use.
    """
    uses: dict[Step, int] = {}
    for used in [*outputs, *[operand for step in ordered(outputs) for operand in step.operands]]:
        uses[used] = uses.get(used, 0) + 1
    values: dict[Step, Tensor] = {}

    def use(step: Step) -> Tensor:
        uses[step] -= 1
        return values[step] if uses[step] else values.pop(step)

    for output in outputs:
        for step in ordered([output], lambda step: step in values):
            if step in values:
                continue
            operands = [use(x) for x in step.operands]
            value = _compute(step, operands, score_mod, inputs, visible is not None)
            if visible is not None and step.op in ("score", "read") and value.is_floating_point():
                value = torch.where(visible, value, value.detach())
            values[step] = value
        yield use(output)


def _compute(
    step: Step,
    operands: list[Tensor],
    score_mod: ScoreMod,
    inputs: dict[str, Tensor],
    for_autograd: bool,
) -> Tensor:
    device = inputs["score"].device
    if step.op in inputs:
        return inputs[step.op].to(step.dtype)
    if step.op == "constant":
        return torch.full((), step.value, dtype=step.dtype, device=device)
    if step.op == "int":
        return torch.full((), score_mod.ints[int(step.value)], dtype=step.dtype, device=device)
    if step.op == "float":
        number = score_mod.floats[int(step.value)]
        return torch.full((), number, dtype=widest_float(device), device=device)
    if step.op == "read":
        return _read(score_mod.tensors[int(step.value)], operands, for_autograd)
    if step.op == "cast":
        return operands[0].to(step.dtype)
    function = _FUNCTIONS[step.op] if step.op in _FUNCTIONS else getattr(torch, step.op)
    return function(*operands)


def _read(tensor: Tensor, indices: list[Tensor], for_autograd: bool) -> Tensor:
    source = tensor
    if for_autograd and tensor.requires_grad:
        source = tensor.to(widest_float(tensor.device))
    # An index without axes would be read on the host.
    return source[tuple(torch.atleast_1d(x) for x in indices)].to(tensor.dtype)


@untraced(
    lambda visible, *_: torch.empty_like(visible),
    onnx=lambda visible, faulty, message: visible & ~require_false(faulty.any(), message),
)
def _unless_faulty(visible: Tensor, faulty: Tensor, message: str) -> Tensor:
    """A copy of `visible`, so that no tracer drops the check. It raises if any cell is `faulty`."""
    if not faulty.is_meta and faulty.any():
        raise ScoreIndexError(message)
    return visible.clone()


def modify(
    score_mod: ScoreMod, scores: Tensor, positions: Positions, visible: Tensor | None
) -> Tensor:
    """The function of `scores`, and `-inf` in the cells that are not `visible`."""
    form = form_of(score_mod.record)
    fault = any_fault(form)
    outputs = [form.result] if fault is None else [form.result, fault]
    result, *faults = _evaluate(outputs, score_mod, _inputs(scores, positions))
    if visible is None:
        visible = scores.new_ones((), dtype=torch.bool)
    if faults:
        faulty = faults[0] & visible if scores.numel() else scores.bool()
        visible = _unless_faulty(visible, faulty, fault_message(score_mod))
    return torch.where(visible, result.to(scores.dtype).expand_as(scores), -math.inf)


def defined_cells(score_mod: ScoreMod, scores: Tensor) -> Tensor:
    """Which cells of whole scores have no fault, and a result that is finite or `-inf`."""
    form = form_of(score_mod.record)
    inputs = _inputs(scores, all_positions(scores))
    result, *faults = _evaluate([form.result, *form.faults], score_mod, inputs)
    defined = (result < math.inf).expand_as(scores)
    for fault in faults:
        defined = defined & ~fault
    return defined


def visible_after(score_mod: ScoreMod, scores: Tensor, visible: Tensor) -> Tensor:
    """Which of the `visible` cells of whole scores the function does not hide."""
    detached = score_mod._replace(tensors=[x.detach() for x in score_mod.tensors])
    return modify(detached, scores, all_positions(scores), visible) != -math.inf


def modify_for_autograd(score_mod: ScoreMod, scores: Tensor, visible: Tensor) -> Tensor:
    """The function of whole scores, in operations that PyTorch can differentiate."""
    inputs = _inputs(scores, all_positions(scores))
    (result,) = _evaluate([form_of(score_mod.record).result], score_mod, inputs, visible)
    return torch.where(visible, result.to(scores.dtype), -math.inf)


def zero_gradients(tensors: Sequence[Tensor], trained: Sequence[int]) -> dict[int, Tensor]:
    """For the tensors with these numbers, sums to which `differentiate` can add."""
    chosen = {number: tensors[number] for number in trained}
    return {n: x.new_zeros(x.shape, dtype=widest_float(x.device)) for n, x in chosen.items()}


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
    outputs = [x for read, d_read in derivative.d_reads.items() for x in (d_read, *read.operands)]
    inputs = _inputs(scores, positions) | {"d_result": d_result}
    values = _evaluate([*outputs, derivative.d_score], score_mod, inputs)
    for read in derivative.d_reads:
        total, terms = d_tensors[int(read.value)], next(values)
        if read.operands:
            indices = torch.broadcast_tensors(
                *[torch.atleast_1d(next(values)) for _ in read.operands]
            )
            terms = terms.sum_to_size(indices[0].shape)
            total.index_put_(indices, terms.to(total.dtype), accumulate=True)
        else:
            total += terms.sum()
    return next(values).to(d_result.dtype).expand_as(d_result)
