"""A traced score function, and the graph of steps that its record stands for.

A record has one line for each operation of the user's function: its name, its type, and integers,
most of which are the numbers of earlier lines. It holds no value of a tensor or a number, so all
that is derived from it is cached, and serves every later call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from keyspan.score.steps import POSITIONS, Step, apply, constant, where
from keyspan.torch_internals import is_compiling


class ScoreMod(NamedTuple):
    """A score function, with the values that it has in one call."""

    record: str
    tensors: Sequence[Tensor]  # on the queries' device, with any strides and no empty axis
    floats: Sequence[float]
    ints: Sequence[int]


class Form(NamedTuple):
    """What a score function computes."""

    score: Step
    result: Step  # in the type of `score`
    faults: tuple[Step, ...]  # bools. If one is true in a visible cell, raise `fault_error`


class ScoreIndexError(IndexError, ValueError):
    """An `IndexError`, as PyTorch raises, and a `ValueError`, as every refusal here is."""


def fault_error(score_mod: ScoreMod) -> ScoreIndexError:
    """The error for a fault in a visible cell."""
    return ScoreIndexError(fault_message(score_mod))


def fault_message(score_mod: ScoreMod) -> str:
    indexed = [x for x in score_mod.tensors if x.ndim]
    causes = ["has an index out of range"] if indexed else []
    if indexed and not is_compiling():  # naming a size would fix it in the graph
        shapes = ", ".join(str(tuple(x.shape)) for x in indexed)
        causes[0] += f" (it reads tensors of shape {shapes})"
    if any(f"{op} " in score_mod.record for op in _DIVISIONS) or not causes:
        causes.append("divides an integer by zero")
    return (
        f"score_mod {' or '.join(causes)} in a visible cell. "
        "Clamp that value, or hide the cell with the mask."
    )


def _widened(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are computed."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _is_nonzero(x: Step) -> Step:
    return apply("ne", x, 0)


def _rounds_up(remainder: Step, divisor: Step) -> Step:
    """Where C's division, which rounds toward zero, is above Python's."""
    return _is_nonzero(remainder) & ((remainder < 0) ^ (divisor < 0))


def _divide_integers(op: str, x: Step, y: Step) -> Step:
    # A processor traps on a divisor of 0, and on the lowest integer over -1.
    negates = apply("eq", y, -1) if y.dtype.is_signed else constant(False, torch.bool)
    divisor = where(apply("eq", y, 0) | negates, 1, y)
    quotient = apply("quotient", x, divisor)
    remainder = x - quotient * divisor
    if op == "remainder":
        return where(_rounds_up(remainder, y), remainder + y, remainder)
    quotient = where(negates, -x, quotient)
    if op == "trunc_divide":
        return quotient
    return where(_rounds_up(remainder, y), quotient - 1, quotient)


def _divide_floats(op: str, x: Step, y: Step) -> Step:
    if op == "trunc_divide":
        ratio = x / y
        return where(ratio < 0, -apply("floor", -ratio), apply("floor", ratio))
    remainder = apply("fmod", x, y)
    if op == "remainder":
        return where(_rounds_up(remainder, y), remainder + y, remainder)
    # Not floor(x / y), whose division may round up to a whole number.
    nearly_whole = (x - remainder) / y
    nearly_whole = where(_rounds_up(remainder, y), nearly_whole - 1, nearly_whole)
    whole = apply("floor", nearly_whole)
    whole = where(nearly_whole - whole > 0.5, whole + 1, whole)
    return apply("detach", where(apply("eq", y, 0), x / y, whole))


_DIVISIONS = ("floor_divide", "trunc_divide", "remainder")

# Operations that are a few steps. A clamp is no `maximum`, which would halve a tie's gradient.
_COMPOSITES: dict[str, Callable[..., Step]] = {
    "clamp_min": lambda x, low: where((x < low) | apply("ne", low, low), low, x),
    "clamp_max": lambda x, high: where((x > high) | apply("ne", high, high), high, x),
    "where": where,
}
_ON_BOOLS: dict[str, Callable[..., Step]] = {
    "add": lambda x, y: x | y,
    "maximum": lambda x, y: x | y,
    "clamp_min": lambda x, y: x | y,
    "mul": lambda x, y: x & y,
    "minimum": lambda x, y: x & y,
    "clamp_max": lambda x, y: x & y,
    "eq": lambda x, y: ~(x ^ y),
    "ne": lambda x, y: x ^ y,
    "lt": lambda x, y: ~x & y,
    "le": lambda x, y: ~x | y,
}


class _Reader:
    """Turns the lines of a record into steps."""

    def __init__(self) -> None:
        self.lines: list[Step] = []
        self.faults: list[Step] = []
        self._checked: dict[tuple[int, int], Step] = {}

    def step(self, op: str, dtype: torch.dtype, numbers: list[int]) -> Step:
        if op == "score" or op in POSITIONS:
            return Step(op, dtype)
        if op in ("float", "int"):
            given = Step(op, torch.float64 if op == "float" else torch.int64, value=numbers[0])
            return given.to(_widened(dtype))
        if op == "read":
            tensor, sizes, *indices = numbers
            return self._read(dtype, tensor, self._in_range(sizes, indices))
        if op == "vector":  # `dot` fills in the index of its open axis
            tensor, sizes, axis, *indices = numbers
            before = self._in_range(sizes, indices[:axis])
            after = self._in_range(sizes + axis + 1, indices[axis:])
            return Step(op, dtype, (*before, Step("open", torch.int64), *after), tensor)
        if op == "dot":
            return self._dot(self.lines[numbers[0]], self.lines[numbers[1]], length=numbers[2])
        return self._compute(op, dtype, [self.lines[line] for line in numbers])

    def _compute(self, op: str, dtype: torch.dtype, operands: list[Step]) -> Step:
        if op == "promote":
            return operands[0].to(_widened(dtype))
        if op == "cast":
            return operands[0].to(dtype).to(_widened(dtype))
        if op in _DIVISIONS and dtype.is_floating_point:
            return _divide_floats(op, *operands)
        if op in _DIVISIONS:
            self.faults.append(apply("eq", operands[1], 0))
            return _divide_integers(op, *operands)
        if op in _ON_BOOLS and operands[0].dtype == torch.bool:
            return _ON_BOOLS[op](*operands)
        return _COMPOSITES[op](*operands) if op in _COMPOSITES else apply(op, *operands)

    def _in_range(self, sizes: int, indices: list[int]) -> list[Step]:
        """Indices for axes whose sizes are the `ints` from `sizes` on. A faulty one becomes 0."""
        keys = list(enumerate(indices, sizes))
        for slot, line in keys:
            if (slot, line) not in self._checked:
                size, index = Step("int", torch.int64, value=slot), self.lines[line]
                if index.op in POSITIONS:
                    outside = index >= size
                else:
                    index = where(index < 0, index + size, index)
                    outside = (index < 0) | (index >= size)
                self.faults.append(outside)
                self._checked[slot, line] = where(outside, 0, index)
        return [self._checked[key] for key in keys]

    def _read(self, dtype: torch.dtype, tensor: int, indices: list[Step]) -> Step:
        return Step("read", dtype, tuple(indices), tensor).to(_widened(dtype))

    def _entry(self, vector: Step, place: int) -> Step:
        indices = [constant(place, x.dtype) if x.op == "open" else x for x in vector.operands]
        return self._read(vector.dtype, int(vector.value), indices)

    def _dot(self, left: Step, right: Step, length: int) -> Step:
        terms = [self._entry(left, place) * self._entry(right, place) for place in range(length)]
        # Four sums side by side round less than one, and do not wait for each other.
        sums = [functools.reduce(Step.__add__, terms[start::4]) for start in range(min(length, 4))]
        return functools.reduce(Step.__add__, sums)


def form_of(record: str) -> Form:
    """The steps of a record, whose first line is the score and whose last is the result."""
    # The compiler would warn of the cache.
    return _parse(record) if torch.compiler.is_dynamo_compiling() else _parse_once(record)


def _parse(record: str) -> Form:
    reader = _Reader()
    for line in record.split(";"):
        op, dtype, *numbers = line.split()
        reader.lines.append(reader.step(op, getattr(torch, dtype), [int(x) for x in numbers]))
    return Form(reader.lines[0], reader.lines[-1], tuple(reader.faults))


_parse_once = functools.cache(_parse)


def any_fault(form: Form) -> Step | None:
    """The step that is true where any of the form's faults is, if it has some."""
    return functools.reduce(Step.__or__, form.faults) if form.faults else None
