"""The gradient of a score function, as further steps.

It follows PyTorch's rules, with one addition: a gradient of 0 stays 0, even through a derivative
that is infinite or NaN. So nothing comes from a hidden cell, or from the side of a `where` that was
not chosen.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from keyspan.score.form import form_of
from keyspan.score.steps import Step, apply, constant, ordered, where


class Derivative(NamedTuple):
    """The gradients in one cell, given the step `d_result`."""

    d_result: Step
    d_score: Step  # `d_result` itself, if the function only adds to the score
    d_reads: dict[Step, Step]  # for each `read` of a trained tensor, what to add at its indices


def _sign(x: Step) -> Step:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _share(loses: Step, x: Step, y: Step) -> Step:
    """The derivative of a minimum or maximum. A tie is split."""
    return where(loses, 0, where(apply("eq", x, y), 0.5, constant(1, x.dtype)))


def _power(result: Step, x: Step, y: Step) -> tuple[Step, Step]:
    by_base = where(apply("eq", y, 0), 0, y * apply("pow", x, y - 1))
    by_exponent = where(apply("eq", x, 0) & (y >= 0), 0, result * apply("log", x))
    return by_base, by_exponent


# From an operation's result and operands, its derivative by each operand.
_PARTIALS: dict[str, Callable[..., tuple[Step, ...]]] = {
    "mul": lambda result, x, y: (y, x),
    "div": lambda result, x, y: (apply("div", 1, y), -(result / y)),
    "fmod": lambda result, x, y: (constant(1, x.dtype), (result - x) / y),
    "pow": _power,
    "abs": lambda result, x: (_sign(x),),
    "minimum": lambda result, x, y: (_share(x > y, x, y), _share(y > x, x, y)),
    "maximum": lambda result, x, y: (_share(x < y, x, y), _share(y < x, x, y)),
    "sqrt": lambda result, x: (apply("div", 0.5, result),),
    "exp": lambda result, x: (result,),
    "exp2": lambda result, x: (result * math.log(2),),
    "log": lambda result, x: (apply("div", 1, x),),
    "sin": lambda result, x: (apply("cos", x),),
    "cos": lambda result, x: (-apply("sin", x),),
    "tanh": lambda result, x: (apply("sub", 1, result) * (result + 1),),
    "sigmoid": lambda result, x: (result * apply("sub", 1, result),),
}


def _operand_gradients(step: Step, gradient: Step) -> tuple[Step | None, ...]:
    if step.op == "add":
        return gradient, gradient
    if step.op == "sub":
        return gradient, -gradient
    if step.op == "neg":
        return (-gradient,)
    if step.op == "cast":  # a gradient is never rounded to 16 bits
        source = step.operands[0].dtype
        return (gradient.to(source) if source.itemsize >= 4 else gradient,)
    if step.op == "where":
        condition = step.operands[0]
        return None, where(condition, gradient, 0), where(condition, 0, gradient)
    is_zero = apply("eq", gradient, 0)
    partials = _PARTIALS[step.op](step, *step.operands)
    return tuple(where(is_zero, 0, gradient * partial) for partial in partials)


def differentiable_steps(result: Step, trained: Collection[int]) -> set[Step]:
    """The steps through which a gradient reaches the score, or the tensors with these numbers."""
    found: set[Step] = set()
    for step in ordered([result]):
        is_source = step.op == "score" or (step.op == "read" and step.value in trained)
        passes = step.dtype.is_floating_point and step.op not in ("detach", "floor")
        if is_source or (passes and any(x in found for x in step.operands)):
            found.add(step)
    return found


def backpropagate(
    given: dict[Step, Step], wanted: Collection[Step], stops: Callable[[Step], bool]
) -> dict[Step, Step]:
    """Pass the `given` gradients of some steps back through the `wanted` ones.

    Returns the gradients where they end: at the score, at reads, and at each step that `stops`.
    """
    gradients, ends = dict(given), {}
    for step in reversed(ordered(given, stops)):
        if step not in gradients or step not in wanted:
            continue
        if step.op in ("score", "read") or stops(step):
            ends[step] = gradients[step]
            continue
        parts = _operand_gradients(step, gradients[step])
        for operand, part in zip(step.operands, parts, strict=True):
            if part is not None:
                gradients[operand] = gradients[operand] + part if operand in gradients else part
    return ends


@functools.lru_cache(maxsize=256)
def derivative_of(record: str, trained: tuple[int, ...] = ()) -> Derivative:
    """The gradients of the score, and of the tensors whose numbers are in `trained`."""
    form = form_of(record)
    d_result = Step("d_result", form.result.dtype)
    wanted = differentiable_steps(form.result, trained)
    ends = backpropagate({form.result: d_result}, wanted, lambda step: False)
    d_score = ends.pop(form.score, constant(0, form.score.dtype))
    return Derivative(d_result, d_score, ends)
