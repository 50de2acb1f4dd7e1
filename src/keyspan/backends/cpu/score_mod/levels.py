"""Finding what each step of a score function depends on, which is its *level*.

Most of a function depends on less than the whole cell. ALiBi and relative biases depend on
`kv_idx - q_idx` alone, so in a block of 64 × 64 cells they take only 127 values.
"""

import enum

import torch

from keyspan.score.steps import COMPARISONS, Step, ordered


class Level(enum.Enum):
    """What a step's value depends on, within one block."""

    UNIFORM = enum.auto()
    LANE = enum.auto()
    LINE = enum.auto()
    DIAGONAL = enum.auto()  # the lane less the line
    CELL = enum.auto()


STRIP_LEVELS = (Level.LANE, Level.LINE, Level.DIAGONAL)


class Levels:
    """Finds the level of any step."""

    def __init__(self, lane_op: str) -> None:
        self._lane_op = lane_op
        self._found: dict[Step, Level] = {}
        # For an int64 that is `a * lane + b * line` plus something uniform, `(a, b)`.
        self._coefficients: dict[Step, tuple[int, int]] = {}

    def __getitem__(self, step: Step) -> Level:
        for each in ordered([step], self._found.__contains__):
            if each not in self._found:
                self._found[each] = self._level(each)
        return self._found[step]

    def _level(self, step: Step) -> Level:
        if step.op in ("score", "d_result"):
            return Level.CELL
        if step.op in ("q_idx", "kv_idx"):
            self._coefficients[step] = (1, 0) if step.op == self._lane_op else (0, 1)
            return Level.LANE if step.op == self._lane_op else Level.LINE
        levels = {self._found[x] for x in step.operands} - {Level.UNIFORM}
        if not levels:
            if step.dtype == torch.int64:
                self._coefficients[step] = 0, 0
            return Level.UNIFORM
        coefficients = self._coefficients_of(step)
        if coefficients is not None and step.op not in COMPARISONS:
            self._coefficients[step] = coefficients
        if len(levels) == 1 and Level.CELL not in levels:
            return levels.pop()
        return Level.DIAGONAL if coefficients is not None and sum(coefficients) == 0 else Level.CELL

    def _coefficients_of(self, step: Step) -> tuple[int, int] | None:
        """Return `(a, b)` for a sum, a difference, or the difference that a comparison tests."""
        signs = {"add": (1, 1), "neg": (-1,)} | dict.fromkeys(("sub", *COMPARISONS), (1, -1))
        if step.op not in signs or not all(x in self._coefficients for x in step.operands):
            return None
        terms = [
            (sign, *self._coefficients[x])
            for sign, x in zip(signs[step.op], step.operands, strict=True)
        ]
        return sum(sign * a for sign, a, _ in terms), sum(sign * b for sign, _, b in terms)
