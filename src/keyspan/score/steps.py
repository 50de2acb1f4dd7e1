"""The steps that a score function is made of. Each gives one value for each cell of the scores.

A back end implements the operations below, and nothing else. None of them can fail, whatever a cell
holds, and none converts a type but `cast`: the operands of a step have one type.

| operation | gives |
| --- | --- |
| `score` | the score, after `softcap` and `bias` |
| `batch`, `head`, `q_idx`, `kv_idx` | the cell's position, as int64 |
| `d_result` | the gradient of the function's result, which is 0 in hidden cells |
| `float`, `int` | entry `value` of the call's `floats` (as float64) or `ints` (as int64) |
| `constant` | `value` itself |
| `read` | the entry of tensor number `value` at the operands: one int64 per axis, each in range |
| `cast` | the operand in the step's type |
| `detach` | the operand, through which no gradient passes |
| `add`, `sub`, `mul`, `neg`, `abs`, `pow` | as in PyTorch, for integers and floats |
| `minimum`, `maximum` | as in PyTorch: NaN if either operand is |
| `fmod` | C's remainder. An integer divisor is never 0 or -1 |
| `quotient` | C's division of integers. The divisor is never 0 or -1 |
| `div`, `floor`, `sqrt`, `exp`, `exp2`, `log`, `sin`, `cos`, `tanh`, `sigmoid` | for floats only |
| `lt`, `le`, `eq`, `ne` | a bool, from integers or floats |
| `and`, `or`, `xor`, `not` | bitwise, for bools and integers |
| `where` | its second operand where its first is true, else its third |

A 16-bit float is only ever read or cast: arithmetic is in float32 or float64.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

import torch

POSITIONS = ("batch", "head", "q_idx", "kv_idx")
COMPARISONS = ("lt", "le", "eq", "ne")

Operand: TypeAlias = "Step | float"


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """One operation on the values of earlier steps. Python's operators make further steps."""

    op: str
    dtype: torch.dtype
    operands: tuple["Step", ...] = ()
    value: int | float = 0

    def to(self, dtype: torch.dtype) -> "Step":
        return self if dtype == self.dtype else Step("cast", dtype, (self,))

    def __add__(self, other: Operand) -> "Step":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Step":
        return apply("sub", self, other)

    def __mul__(self, other: Operand) -> "Step":
        return apply("mul", self, other)

    def __truediv__(self, other: Operand) -> "Step":
        return apply("div", self, other)

    def __neg__(self) -> "Step":
        return apply("neg", self)

    def __lt__(self, other: Operand) -> "Step":
        return apply("lt", self, other)

    def __gt__(self, other: Operand) -> "Step":
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> "Step":
        return apply("le", other, self)

    def __and__(self, other: "Step") -> "Step":
        return apply("and", self, other)

    def __or__(self, other: "Step") -> "Step":
        return apply("or", self, other)

    def __xor__(self, other: "Step") -> "Step":
        return apply("xor", self, other)

    def __invert__(self) -> "Step":
        return apply("not", self)


def constant(value: float, dtype: torch.dtype) -> Step:
    return Step("constant", dtype, value=float(value) if dtype.is_floating_point else int(value))


def _alike(operands: tuple[Operand, ...]) -> tuple[Step, ...]:
    """The operands, with each number as a constant in the type of the steps among them."""
    dtype = next(x.dtype for x in operands if isinstance(x, Step))
    return tuple(x if isinstance(x, Step) else constant(x, dtype) for x in operands)


def apply(op: str, *operands: Operand) -> Step:
    """The step that applies `op` to operands of one type."""
    steps = _alike(operands)
    return Step(op, torch.bool if op in COMPARISONS else steps[0].dtype, steps)


def where(condition: Step, chosen: Operand, other: Operand) -> Step:
    steps = _alike((chosen, other))
    return Step("where", steps[0].dtype, (condition, *steps))


def ordered(
    outputs: Iterable[Step], is_given: Callable[[Step], bool] = lambda step: False
) -> list[Step]:
    """All steps that `outputs` need, each after its operands. What `is_given` needs none."""
    done: dict[Step, None] = {}
    pending = list(outputs)[::-1]
    while pending:
        step = pending[-1]
        missing = [] if is_given(step) else [x for x in step.operands if x not in done]
        if missing:
            pending += missing[::-1]
        else:
            done[pending.pop()] = None
    return list(done)
