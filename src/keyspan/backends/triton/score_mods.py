"""Score functions in the kernels: a Triton function is generated from the steps of the traced form.

The generated function takes a block's scores and positions, and returns three values for each cell:
the new score, its derivative by the old one, and whether the cell is faulty. `block_scores` calls
it. Nothing but the record is compiled in. All numbers arrive in one int64 vector:

    [fault flag | ints | the bits of floats | for each tensor, its storage offset and strides]

A visible cell that is faulty gets a score of NaN, so its program runs again in the NaN-safe launch.
Only that launch sets the fault flag, and the first one pays just a `where` for the check.
"""

import functools
import hashlib
import linecache
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

import keyspan.backends.triton.elementwise as elementwise
from keyspan.backends.triton.scores import ScoreModArguments
from keyspan.backends.upload import upload
from keyspan.score.derivative import derivative_of
from keyspan.score.form import ScoreMod, any_fault, fault_error, form_of
from keyspan.score.steps import POSITIONS, Step, constant, ordered

_FIRST_INT = 1  # the fault flag is at 0

_TEMPLATES = {
    "score": "scores.to({dtype})",
    "d_result": "tl.full((), 1, {dtype})",
    "batch": "block.batch.to(tl.int64)",
    "head": "block.head.to(tl.int64)",
    "q_idx": "block.row.to(tl.int64)",
    "kv_idx": "block.key.to(tl.int64)",
    "cast": "{0}.to({dtype})",
    "detach": "{0}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "quotient": "{0} // {1}",
    "lt": "as_bool({0} < {1})",
    "le": "as_bool({0} <= {1})",
    "eq": "as_bool({0} == {1})",
    "ne": "as_bool({0} != {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "where": "tl.where({0}, {1}, {2})",
    "minimum": "minimum({0}, {1})",
    "maximum": "maximum({0}, {1})",
    "neg": "negate({0})",
    "div": "divide({0}, {1})",
    "fmod": "fmod({0}, {1})",
    "pow": "power({0}, {1})",
    "sigmoid": "1 / (1 + exp({0} * -1))",
    **{name: name + "({0})" for name in ("exp", "sqrt", "tanh")},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "floor", "exp2", "log", "sin", "cos")},
}


def arguments_of(score_mod: ScoreMod, device: torch.device) -> ScoreModArguments:
    """Send the current numbers of a score function to the device."""
    layouts = [number for x in score_mod.tensors for number in (x.storage_offset(), *x.stride())]
    float_bits = np.array(score_mod.floats, np.float64).view(np.int64)
    numbers = np.array([0, *score_mod.ints, *float_bits, *layouts], np.int64)
    # A kernel gets the start of each storage, since it would be compiled for a view's alignment.
    storages = tuple(x.as_strided((1,), (1,), 0) for x in score_mod.tensors)
    return ScoreModArguments(numbers=upload(numbers, device), storages=storages or None)


def raise_if_faulty(
    score_mod: ScoreMod, arguments: ScoreModArguments, shape: Sequence[int]
) -> None:
    """Raise if the forward pass met a fault. It waits for the device unless there can be none."""
    faults = form_of(score_mod.record).faults
    if not all(_is_ruled_out(fault, score_mod, shape) for fault in faults) and arguments.numbers[0]:
        raise fault_error(score_mod)


def _is_ruled_out(fault: Step, score_mod: ScoreMod, shape: Sequence[int]) -> bool:
    """Return whether the host sees that no cell of `shape` has this fault."""
    number, other = fault.operands
    if number.op != "int":
        return False
    value = score_mod.ints[int(number.value)]
    if fault.op == "le" and other.op in POSITIONS:  # a tensor's size against a position
        return value >= shape[POSITIONS.index(other.op)]
    return fault.op == "eq" and other.op == "constant" and value != other.value  # a divisor


@functools.cache
def gathers_for_each_cell(record: str) -> bool:
    """Return whether a function reads a tensor at an index that may differ in every cell."""
    for step in ordered([form_of(record).result]):
        if step.op == "read":
            inputs = {source.op for source in ordered(step.operands)}
            if "score" in inputs or {"q_idx", "kv_idx"} <= inputs:
                return True
    return False


def function_of(score_mod: ScoreMod) -> Any:
    """Return the Triton function of `score_mod`. It is generated once for each record."""
    ranks = tuple(x.ndim for x in score_mod.tensors)
    return _generate(score_mod.record, len(score_mod.ints), len(score_mod.floats), ranks)


@functools.cache
def _generate(record: str, ints: int, floats: int, ranks: tuple[int, ...]) -> Any:
    form = form_of(record)
    fault = any_fault(form) or constant(False, torch.bool)
    outputs = [form.result, derivative_of(record).d_score, fault]
    first_float = _FIRST_INT + ints
    first_layouts = first_float + floats + np.cumsum([0, *(1 + rank for rank in ranks)])

    names: dict[Step, str] = {}
    lines = []
    for step in ordered(outputs):
        operands = [names[operand] for operand in step.operands]
        names[step] = f"value_{len(names)}"
        lines.append(f"{names[step]} = {_expression(step, operands, first_float, first_layouts)}")
    result, derivative, faulty = (names[step] for step in outputs)
    lines.append(f"return {result}.to(tl.float32), {derivative}.to(tl.float32), {faulty}")
    return _define("".join(f"    {line}\n" for line in lines))


def _expression(step: Step, operands: list[str], first_float: int, first_layouts: Any) -> str:
    """Return the source of one step, given the names of its operands."""
    dtype = "tl.int1" if step.dtype == torch.bool else str(step.dtype).replace("torch", "tl")
    if step.op == "constant":
        value = f'float("{step.value}")' if step.dtype.is_floating_point else step.value
        return f"tl.full((), {value}, {dtype})"
    if step.op == "cast" and step.dtype == torch.bool:
        return f"as_bool({operands[0]} != 0)"
    if step.op == "int":
        return f"tl.load(numbers + {_FIRST_INT + step.value})"
    if step.op == "float":
        return f"tl.load(numbers + {first_float + step.value}).to(tl.float64, bitcast=True)"
    if step.op == "read":  # the form has brought each index into range, in every cell
        first = first_layouts[step.value]
        terms = [f"storages[{step.value}]", f"tl.load(numbers + {first})"]
        terms += [f"{x} * tl.load(numbers + {slot})" for slot, x in enumerate(operands, first + 1)]
        return f"tl.load({' + '.join(terms)})"
    return _TEMPLATES[step.op].format(*operands, dtype=dtype)


def _define(body: str) -> Callable[..., Any]:
    """Make a Triton function of `body`."""
    # Triton's disk cache knows this function by its name alone, so that covers all that it runs.
    digest = hashlib.sha256(body.encode() + Path(elementwise.__file__).read_bytes()).hexdigest()
    name = f"score_mod_{digest[:24]}"
    source = f"def {name}(scores, block, numbers, storages):\n{body}"
    # Triton reads a function's source back through `inspect`.
    file_name = f"<keyspan {name}>"
    linecache.cache[file_name] = len(source), None, source.splitlines(keepends=True), file_name
    namespace = {name: getattr(elementwise, name) for name in elementwise.__all__}
    namespace |= {"__name__": __name__, "tl": tl}
    exec(compile(source, file_name, "exec"), namespace)
    return triton.jit(namespace[name])
